//! BERT, and Nomic BERT, which has RoPE and a gated feed-forward block. Both are post-norm: each LayerNorm follows a
//! residual sum.

use crate::blocks::{
    Attention, Bias, Builder, CONTEXT_LENGTH, HEADS, HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYERS, Name, rope,
};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Graph, Index, Op, ValueId};
use crate::quant::Role;

const EMBEDDING_TABLES: [(Name, Index); 3] = [
    (Name("token_embd", "embeddings.word_embeddings"), Index::Token),
    (Name("token_types", "embeddings.token_type_embeddings"), Index::Segment),
    (Name("position_embd", "embeddings.position_embeddings"), Index::Position),
];
const QUERY: Name = Name("attn_q", "attention.self.query");
const KEY: Name = Name("attn_k", "attention.self.key");
const VALUE: Name = Name("attn_v", "attention.self.value");
const FUSED_QKV: Name = Name::gguf_only("attn_qkv");
const POOLER: Name = Name("cls", "pooler.dense");
pub(crate) const CLASSIFIER: Name = Name("cls.output", "classifier");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    b.layer_prefix = Name("blk", "encoder.layer");
    let is_nomic = config.architecture == "nomic-bert";
    for (key, supported) in [("hidden_act", "gelu"), ("position_embedding_type", "absolute")] {
        if let Some(found) = config.get::<&str>(Name::transformers_only(key))?
            && found != supported
        {
            let what = format_args!("{key} {}", quoted(found));
            return Err(config.unsupported(what, format_args!("It runs {supported}.")));
        }
    }
    let width = config.size(HIDDEN_SIZE, None)?;
    let heads = config.size(HEADS, None)?;
    let intermediate_size = config.size(INTERMEDIATE_SIZE, None)?;
    let epsilon = config.positive(&config.key(Name("attention.layer_norm_epsilon", "layer_norm_eps")), Some(1e-12))?;
    let mut attention = Attention::sized(b, 0, heads, [(width / heads).max(1); 2])?;
    if is_nomic {
        attention = attention.with_rope(b, rope::Kind::Full { base: 1e4 })?;
    }

    let mut sum = None;
    for (name, by) in EMBEDDING_TABLES {
        if is_nomic && by == Index::Position {
            continue;
        }
        // A table with fewer rows than this fails the check of its shape.
        let min_rows = if by == Index::Position { config.size(CONTEXT_LENGTH, None)? } else { 2 };
        let rows = b.stored_rows(name).unwrap_or(0).max(min_rows);
        let table = b.matrix(name, Role::Other, &[rows, width], 1)?;
        let looked_up = b.push(Op::Embed { table, scale: 1.0, by }, width);
        sum = Some(sum.map_or(looked_up, |sum| b.add(sum, looked_up)));
    }
    let mut x = b.layer_norm(Name("token_embd_norm", "embeddings.LayerNorm"), sum.unwrap_or(ValueId(0)), epsilon)?;

    let layers = config.size(LAYERS, None)?;
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| {
            let [q, k, v] = project_qkv(b, x)?;
            b.reset_cache();
            let attended = attention.attend(b, q, Some([k, v]))?;
            let out = b.linear(Name("attn_output", "attention.output.dense"), attended, width)?;
            let x = b.add(x, out);
            let x = b.layer_norm(Name("attn_output_norm", "attention.output.LayerNorm"), x, epsilon)?;

            let gate = if is_nomic { Some(b.linear(Name::gguf_only("ffn_gate"), x, intermediate_size)?) } else { None };
            let up = b.linear(Name("ffn_up", "intermediate.dense"), x, intermediate_size)?;
            let inner = match gate {
                Some(gate) => b.gate(Activation::Silu, gate, up),
                None => b.push(Op::Activate { x: up, activation: Activation::ExactGelu, up: None }, intermediate_size),
            };
            let out = b.linear_with(Name("ffn_down", "output.dense"), Role::Down, Bias::Optional, inner, width)?;
            let x = b.add(x, out);
            b.layer_norm(Name("layer_output_norm", "output.LayerNorm"), x, epsilon)
        })?;
    }
    let x = b.select(x);
    if b.shape(CLASSIFIER, "weight").is_some() {
        classifier_head(b, x)?;
    }
    b.allow_unused(POOLER);
    builder.finish()
}

/// Q, K and V, from one fused projection if the files have that.
fn project_qkv(b: &mut Builder, x: ValueId) -> Result<[ValueId; 3]> {
    let width = b.width(x);
    if b.shape(FUSED_QKV, "weight").is_some() {
        let qkv = b.linear(FUSED_QKV, x, 3 * width)?;
        return Ok([0, 1, 2].map(|part| b.slice(qkv, 1, part * width..(part + 1) * width)));
    }
    let q = b.linear(QUERY, x, width)?;
    let k = b.linear(KEY, x, width)?;
    let v = b.linear(VALUE, x, width)?;
    Ok([q, k, v])
}

/// A cross-encoder's head. sentence-transformers ends it with a sigmoid unless its settings say otherwise.
fn classifier_head(b: &mut Builder, x: ValueId) -> Result<()> {
    let x = b.linear(POOLER, x, b.width(x))?;
    // A soft cap of 1 is the pooler's tanh.
    let x = b.push(Op::Cap { x, cap: 1.0 }, b.width(x));
    let x = b.linear(CLASSIFIER, x, 1)?;
    if b.config.is_gguf {
        return Ok(());
    }
    let activation = b.config.metadata.get::<&str>("sentence_transformers.activation_fn")?;
    let legacy_activation = b.config.metadata.get::<&str>("sbert_ce_default_activation_function")?;
    let is_identity = activation.or(legacy_activation).is_some_and(|name| name.ends_with("Identity"));
    if !is_identity {
        b.push(Op::Activate { x, activation: Activation::Sigmoid, up: None }, 1);
    }
    Ok(())
}
