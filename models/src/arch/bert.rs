//! BERT and its kin, which are all post-norm: each LayerNorm follows a residual sum.
//!
//! - RoBERTa and XLM-RoBERTa count their positions from after the padding token's id.
//! - MPNet does so too, and has a relative position bias in place of token types.
//! - Nomic BERT has RoPE and a gated feed-forward block.

use crate::blocks::{
    Attention, Bias, Builder, CONTEXT_LENGTH, HEADS, HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYERS, MAX_LAYERS, Module, Name,
    pooling, rope,
};
use crate::error::Result;
use crate::graph::{Activation, DISTANCES, Graph, Index, MAX_DISTANCE, Op, ScoreBias, ValueId, WeightId};
use crate::quant::Role;
use crate::source::{Metadata, Value};

const EPSILON: Name = Name("attention.layer_norm_epsilon", "layer_norm_eps");
/// The rows before the first position's in the table of positions. GGUF leaves them out.
const POSITION_OFFSET: Name = Name::transformers_only("position_offset");
/// Tallow's own key for a reranker whose score is a sigmoid. llama.cpp always gives the logit.
const SCORE_IS_SIGMOID: Name = Name::gguf_only("classifier.sigmoid");

const TOKENS: Name = Name("token_embd", "embeddings.word_embeddings");
pub(crate) const TOKEN_TYPES: Name = Name("token_types", "embeddings.token_type_embeddings");
pub(crate) const POSITIONS: Name = Name("position_embd", "embeddings.position_embeddings");
const DISTANCE_BIASES: Name = Name("attn_distance_bias", "encoder.relative_attention_bias");
const QUERY: Name = Name("attn_q", "attention.self.query");
const KEY: Name = Name("attn_k", "attention.self.key");
const VALUE: Name = Name("attn_v", "attention.self.value");
const FUSED_QKV: Name = Name::gguf_only("attn_qkv");
const POOLER: Name = Name("cls", "pooler.dense");

/// MPNet's bias is learned for so many buckets of distances, half of them on each side.
const BUCKETS: usize = 32;

/// Pieces of names as transformers spells them in some of these models, and as in BERT.
const SPELLINGS: [(&str, &str); 10] = [
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
    ("classifier.dense.", "pooler.dense."),
    ("classifier.out_proj.", "classifier."),
    (".attention.attn.q.", ".attention.self.query."),
    (".attention.attn.k.", ".attention.self.key."),
    (".attention.attn.v.", ".attention.self.value."),
    (".attention.attn.o.", ".attention.output.dense."),
    (".attention.LayerNorm.", ".attention.output.LayerNorm."),
    ("cls.predictions.", "lm_head."),
];

/// The name under which `build` looks for a folder's tensor. A checkpoint may be of the bare model, or of one with a head.
pub(crate) fn tensor_name(name: &str) -> String {
    let bare = ["bert.", "roberta.", "mpnet."].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
    SPELLINGS.iter().fold(bare.to_owned(), |name, (spelling, usual)| name.replace(spelling, usual))
}

/// Takes the rows that no position reaches out of the context length.
pub(super) fn offset_positions(settings: &mut Metadata) -> Result<()> {
    let offset = settings.get::<usize>("pad_token_id")?.unwrap_or(1).saturating_add(1);
    let rows: usize = settings.require(CONTEXT_LENGTH.transformers())?;
    settings.set(CONTEXT_LENGTH.transformers(), &rows.saturating_sub(offset).into());
    settings.set(POSITION_OFFSET.transformers(), &offset.into());
    Ok(())
}

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    b.layer_prefix = Name("blk", "encoder.layer");
    b.keep_no_cache();
    let is_nomic = config.architecture == "nomic-bert";
    config.check_choice(Name::transformers_only("hidden_act"), &["gelu"])?;
    config.check_choice(Name::transformers_only("position_embedding_type"), &["absolute"])?;
    let layers = config.size(LAYERS, None)?;
    if layers > MAX_LAYERS {
        return Err(config.corrupt(format_args!("it cannot have {layers} layers")));
    }
    let width = config.size(HIDDEN_SIZE, None)?;
    let heads = config.size(HEADS, None)?;
    let intermediate_size = config.size(INTERMEDIATE_SIZE, None)?;
    let epsilon = config.positive(&config.key(EPSILON), Some(1e-12))?;
    b.record_sizes([(LAYERS, layers), (HIDDEN_SIZE, width), (INTERMEDIATE_SIZE, intermediate_size)]);
    b.record_setting(EPSILON, epsilon);
    let mut attention = Attention::sized(b, 0, heads, [(width / heads).max(1); 2])?;
    if is_nomic {
        attention = attention.with_rope(b, rope::Kind::Full { base: 1e4 })?;
    }

    let embedded = embed(b, width, !is_nomic)?;
    let mut x = b.layer_norm(Name("token_embd_norm", "embeddings.LayerNorm"), embedded, epsilon)?;
    let bias =
        if config.architecture == "mpnet" { Some(ScoreBias::Distances(distance_biases(b, heads)?)) } else { None };
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| {
            let [q, k, v] = project_qkv(b, x)?;
            let attended = b.attend_with_bias(&attention.layers, q, Some([k, v]), attention.scale, bias)?;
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
    if b.shape(pooling::CLASSIFIER, "weight").is_some() {
        classifier_head(b, x)?;
    } else {
        pooling::dense_modules(b, x)?;
    }
    // A checkpoint from pretraining still has its heads.
    for unused in [POOLER, Name("lm_head", "lm_head"), Name("cls.seq_relationship", "cls.seq_relationship")] {
        b.allow_unused(unused);
    }
    builder.finish()
}

/// The sum of each token's rows for its id, its token type and its position.
fn embed(b: &mut Builder, width: usize, has_positions: bool) -> Result<ValueId> {
    // GGUF may leave out the first axis of a table that has one row.
    let rows_of = |b: &Builder, name| Some(b.shape(name, "weight")?.iter().product::<usize>() / width);
    let look_up = |b: &mut Builder, module: Module, rows: usize, by: Index| -> Result<ValueId> {
        let table = b.matrix(module, Role::Other, &[rows.max(1), width], 1)?;
        Ok(b.push(Op::Embed { table, scale: 1.0, by }, width))
    };
    let mut sum = look_up(b, TOKENS.into(), rows_of(b, TOKENS).unwrap_or(0), Index::Token)?;
    if let Some(rows) = rows_of(b, TOKEN_TYPES) {
        let types = look_up(b, TOKEN_TYPES.into(), rows, Index::Segment)?;
        sum = b.add(sum, types);
    }
    if !has_positions {
        return Ok(sum);
    }
    // A table with fewer rows than the context length fails the check of its shape.
    let context_length = b.config.size(CONTEXT_LENGTH, None)?;
    let positions = match b.config.get::<usize>(POSITION_OFFSET)? {
        None => look_up(b, POSITIONS.into(), rows_of(b, POSITIONS).unwrap_or(0).max(context_length), Index::Position)?,
        Some(_) => {
            let offset = b.config.size(POSITION_OFFSET, None)?;
            let stored_rows = offset + context_length;
            look_up(b, POSITIONS.with_rows(stored_rows, offset..stored_rows), context_length, Index::Position)?
        }
    };
    Ok(b.add(sum, positions))
}

/// MPNet's relative position bias, which all layers share. It runs, and is converted, with a row for each head and a
/// column for each distance.
fn distance_biases(b: &mut Builder, heads: usize) -> Result<WeightId> {
    let buckets = (0..DISTANCES).map(|entry| bucket(entry as isize - MAX_DISTANCE as isize));
    let module = DISTANCE_BIASES.with_rows(BUCKETS, buckets).stored_transposed();
    b.f32_matrix(module, [heads, DISTANCES])
}

/// T5's bucket for a key that is `distance` tokens after its query. The nearest 8 on a side have one each, and the other
/// buckets widen by √2.
fn bucket(distance: isize) -> usize {
    let tokens = distance.unsigned_abs();
    let on_its_side = if tokens < 8 { tokens } else { (2 + (tokens * tokens).ilog2() as usize).min(BUCKETS / 2 - 1) };
    if distance > 0 { BUCKETS / 2 + on_its_side } else { on_its_side }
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
fn classifier_head(b: &mut Builder, mut x: ValueId) -> Result<()> {
    let config = b.config;
    let labels = b.shape(pooling::CLASSIFIER, "weight").unwrap_or_default().iter().product::<usize>() / b.width(x);
    if labels > 1 {
        return Err(
            config.unsupported(format_args!("a classifier with {labels} labels"), "Use a reranker, which has one.")
        );
    }
    // llama.cpp's converter leaves BERT's pooler out.
    if !config.is_gguf || b.shape(POOLER, "weight").is_some() {
        x = b.linear(POOLER, x, b.width(x))?;
        // A soft cap of 1 is the pooler's tanh.
        x = b.push(Op::Cap { x, cap: 1.0 }, b.width(x));
    } else {
        tracing::warn!(
            "this file lacks the reranker's pooler, so its scores are not the model's. Use the model's folder"
        );
    }
    let x = b.linear(pooling::CLASSIFIER, x, 1)?;
    let activation = config.metadata.get::<&str>("sentence_transformers.activation_fn")?;
    let legacy_activation = config.metadata.get::<&str>("sbert_ce_default_activation_function")?;
    let is_identity = activation.or(legacy_activation).is_some_and(|name| name.ends_with("Identity"));
    let is_sigmoid = if config.is_gguf { config.get(SCORE_IS_SIGMOID)? == Some(true) } else { !is_identity };
    b.record_setting(SCORE_IS_SIGMOID, Value::Bool(is_sigmoid));
    if is_sigmoid {
        b.push(Op::Activate { x, activation: Activation::Sigmoid, up: None }, 1);
    }
    Ok(())
}
