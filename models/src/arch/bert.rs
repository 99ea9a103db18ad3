//! BERT, and Nomic's kind of it, with RoPE and a gated feed-forward block. Each layer's norms follow its sums.

use crate::blocks::{Attention, Bias, Builder, HEADS, INNER_WIDTH, LAYERS, Name, TRAINED_WINDOW, WIDTH, rope};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Graph, Index, Op, ValueId};
use crate::quant::Role;

const TABLES: [(Name, Index); 3] = [
    (Name("token_embd", "embeddings.word_embeddings"), Index::Token),
    (Name("token_types", "embeddings.token_type_embeddings"), Index::Segment),
    (Name("position_embd", "embeddings.position_embeddings"), Index::Position),
];
const QKV: [Name; 3] = [
    Name("attn_q", "attention.self.query"),
    Name("attn_k", "attention.self.key"),
    Name("attn_v", "attention.self.value"),
];
const FUSED: Name = Name("attn_qkv", "");
const POOLER: Name = Name("cls", "pooler.dense");
pub(crate) const CLASSIFIER: Name = Name("cls.output", "classifier");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    b.layers = Name("blk", "encoder.layer");
    let rotates = config.architecture == "nomic-bert";
    for (key, only) in [("hidden_act", "gelu"), ("position_embedding_type", "absolute")] {
        if let Some(other) = config.get::<&str>(Name("", key))?.filter(|own| *own != only) {
            return Err(config.unsupported(format_args!("{key} {}", quoted(other)), format_args!("It runs {only}.")));
        }
    }
    let width = config.size(WIDTH, None)?;
    let heads = config.size(HEADS, None)?;
    let inner_width = config.size(INNER_WIDTH, None)?;
    let epsilon = config.positive(&config.key(Name("attention.layer_norm_epsilon", "layer_norm_eps")), Some(1e-12))?;
    let mut attention = Attention::sized(b, 0, heads, [(width / heads).max(1); 2])?;
    if rotates {
        attention = attention.rotated(b, rope::Kind::Full { base: 1e4 })?;
    }

    let mut sum = None;
    for (name, by) in TABLES.into_iter().filter(|table| !rotates || table.1 != Index::Position) {
        let least = if by == Index::Position { config.size(TRAINED_WINDOW, None)? } else { 2 };
        let rows = b.shape(name, "weight").and_then(|shape| shape.first().copied()).unwrap_or(0).max(least);
        let table = b.matrix(name, Role::Other, &[rows, width], 1)?;
        let looked_up = b.push(Op::Embed { table, scale: 1.0, by }, width);
        sum = Some(sum.map_or(looked_up, |sum| b.add(sum, looked_up)));
    }
    let mut x = b.layer_norm(Name("token_embd_norm", "embeddings.LayerNorm"), sum.unwrap_or(ValueId(0)), epsilon)?;

    let layers = config.size(LAYERS, None)?;
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| {
            let fused = b.shape(FUSED, "weight").map(|_| b.plain(FUSED, x, 3 * width)).transpose()?;
            let [q, k, v] = [0, 1, 2].map(|part| match fused {
                Some(all) => Ok(b.slice(all, 1, part * width..(part + 1) * width)),
                None => b.plain(QKV[part], x, width),
            });
            b.forget_keys();
            let mixed = attention.attend(b, q?, Some([k?, v?]))?;
            let out = b.plain(Name("attn_output", "attention.output.dense"), mixed, width)?;
            let x = b.add(x, out);
            let x = b.layer_norm(Name("attn_output_norm", "attention.output.LayerNorm"), x, epsilon)?;

            let gate = rotates.then(|| b.plain(Name("ffn_gate", ""), x, inner_width)).transpose()?;
            let up = b.plain(Name("ffn_up", "intermediate.dense"), x, inner_width)?;
            let inner = match gate {
                Some(gate) => b.gate(Activation::Silu, gate, up),
                None => b.push(Op::Activate { x: up, activation: Activation::ExactGelu, up: None }, inner_width),
            };
            let out = b.linear(Name("ffn_down", "output.dense"), Role::Down, Bias::Optional, inner, width)?;
            let x = b.add(x, out);
            b.layer_norm(Name("layer_output_norm", "output.LayerNorm"), x, epsilon)
        })?;
    }
    let x = b.select(x);
    if b.shape(CLASSIFIER, "weight").is_some() {
        score(b, x)?;
    }
    b.skip(POOLER);
    builder.finish()
}

/// A cross-encoder's head. sentence-transformers ends it with a sigmoid unless its settings say otherwise.
fn score(b: &mut Builder, x: ValueId) -> Result<()> {
    let x = b.plain(POOLER, x, b.width(x))?;
    let x = b.push(Op::Cap { x, cap: 1.0 }, b.width(x));
    let x = b.plain(CLASSIFIER, x, 1)?;
    let keys = ["sbert_ce_default_activation_function", "sentence_transformers.activation_fn"];
    let [old, new] = keys.map(|key| b.config.metadata.get::<&str>(key));
    if !b.config.is_gguf && !new?.or(old?).is_some_and(|name| name.ends_with("Identity")) {
        b.push(Op::Activate { x, activation: Activation::Sigmoid, up: None }, 1);
    }
    Ok(())
}
