//! Gemma 4's vision encoder. It takes a tile of any size, and its layers are like those of the language model, with RoPE
//! over columns and rows. Each square of patches is pooled into a token.

use std::path::Path;

use super::{HEADS, HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYERS, PATCH, TILE, record_projector};
use crate::blocks::{Attention, Builder, MAX_LAYERS, Name, check_activation, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph, Index, Op, ValueId};
use crate::image::settings::{self, EncoderShape};
use crate::image::{Bidirectional, Layout, Processor};
use crate::quant::Role;
use crate::source::Tensors;

pub(super) const NAMES: &[&str] = &["gemma4v", "gemma4"];

const EPSILON: Name = Name(super::EPSILON.gguf(), "vision_config.rms_norm_eps");
const FACTOR: Name = Name("vision.projector.scale_factor", "vision_config.pooling_kernel_size");
const ACTIVATION: Name = Name("vision.hidden_activation", "vision_config.hidden_activation");
const ROPE_BASE: Name = Name("vision.rope.freq_base", "vision_config.rope_parameters.rope_theta");
const BIDIRECTIONAL: Name = Name::transformers_only("text_config.use_bidirectional_attention");

const PATCHES: Name = Name("v.patch_embd", "patch_embedder.input_proj");
const POSITIONS: Name = Name("v.position_embd", "patch_embedder.position_embedding_table");
const QUERY: Name = Name("attn_q", "self_attn.q_proj");
const KEY: Name = Name("attn_k", "self_attn.k_proj");
const QUERY_NORM: Name = Name("attn_q_norm", "self_attn.q_norm");
const UP: Name = Name("ffn_up", "mlp.up_proj");
const LAYER_SCALE: Name = Name("out_scale.weight", "layer_scalar");
const STANDARD_BIAS: Name = Name("v.std_bias", "std_bias");
const STANDARD_SCALE: Name = Name("v.std_scale", "std_scale");
const PROJECTION: Name = Name("mm.input_projection", "embed_vision.embedding_projection");

/// The audio encoder's tensors, and Ollama's second copy of the projections' bounds.
const UNUSED: [&str; 4] = ["a.", "mm.a.", "embed_audio.", "v.clamp_data"];

pub(super) fn prepare(tensors: Tensors) -> Tensors {
    let rename =
        |name: &str| name.replace(".linear.weight", ".weight").replace("embedding_table", "embedding_table.weight");
    let mut tensors = tensors.without(|name| UNUSED.iter().any(|start| name.starts_with(start))).renamed(rename);
    // transformers has a patch's pixels along one axis.
    tensors.reshape(&format!("{}.weight", PATCHES.transformers()), |shape| {
        let [width, pixels] = *shape else { return None };
        let patch = (pixels / 3).isqrt();
        Some(vec![width, 3, patch, patch])
    });
    tensors
}

pub(super) fn build(mut builder: Builder, path: &Path, text: &Graph) -> Result<(Graph, Processor)> {
    let config = builder.config;
    let b = &mut builder;
    b.layer_prefix = Name("v.blk", "encoder.layers");
    check_activation(config, ACTIVATION, Activation::Gelu)?;
    let text_width = text.nodes[0].width;
    let width = config.size(HIDDEN_SIZE, Some(768))?;
    let patch = config.size(PATCH, Some(16))?;
    let layers = config.size(LAYERS, Some(16))?.min(MAX_LAYERS);
    let factor = config.size(FACTOR, Some(3))?;
    let epsilon = config.positive(&config.key(EPSILON), Some(1e-6))?;
    let table_len = b.shape(POSITIONS, "weight").and_then(|shape| shape.get(1)).map_or(1, |&len| len.max(1));
    let bidirectional = read_bidirectional(b, text)?;
    let shape = EncoderShape { layout: Layout::Gemma4 { table_len }, patch, factor, bidirectional };
    let processor = settings::read(config, path, shape)?;
    let attention = read_attention(b, layers)?;

    let mut x = embed_patches(b, width, patch, table_len)?;
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| encoder_layer(b, x, &attention, epsilon))?;
    }
    let pooled = b.push(Op::Merge { x, side: factor, factor, mean: true }, width);
    let mut x = b.scale(pooled, (width as f32).sqrt());
    if b.shape(STANDARD_BIAS, "").is_some() {
        let bias = b.f32_weight(STANDARD_BIAS, "", &[width])?;
        let scale = b.f32_weight(STANDARD_SCALE, "", &[width])?;
        x = b.push(Op::Standardize { x, bias, scale }, width);
    }
    let normed = b.push(Op::RmsNorm { x, len: width, weight: None, epsilon }, width);
    clipped_linear(b, PROJECTION, normed, text_width)?;

    settings::record(&processor, b);
    b.record_sizes([(LAYERS, layers), (HIDDEN_SIZE, width), (PATCH, patch), (FACTOR, factor)]);
    // llama.cpp requires the key, although no tile has this size.
    b.record_setting(TILE, 224);
    record_projector(b, NAMES[0], text_width, epsilon);
    Ok((builder.finish()?, processor))
}

/// GGUF has no key for it. Of the published models, the small ones with per-layer embeddings are causal throughout.
fn read_bidirectional(b: &Builder, text: &Graph) -> Result<Bidirectional> {
    let has_per_layer_embeddings = text.nodes[1..].iter().any(|node| matches!(node.op, Op::Embed { .. }));
    let is_bidirectional =
        if b.config.is_gguf { !has_per_layer_embeddings } else { b.config.get(BIDIRECTIONAL)? == Some("vision") };
    Ok(if is_bidirectional { Bidirectional::InSlidingLayers } else { Bidirectional::Nowhere })
}

/// GGUF has no keys for the width of a head or for the KV heads, so the sizes come from the first layer's tensors.
fn read_attention(b: &mut Builder, layers: usize) -> Result<Attention> {
    let config = b.config;
    let [head_width, query_rows, key_rows] =
        b.in_layer(0, layers, |b| [QUERY_NORM, QUERY, KEY].map(|module| b.stored_rows(module).unwrap_or(1).max(1)));
    let [heads, kv_heads] = [query_rows, key_rows].map(|rows| rows.div_ceil(head_width));
    let mut attention = Attention::new(config, heads, kv_heads, [head_width; 2])?;
    let base = config.positive(&config.key(ROPE_BASE), Some(100.0))?;
    attention.layers.rope = rope::axial(config, base, head_width, [rope::COLUMN, rope::ROW])?;
    b.record_setting(HEADS, heads);
    b.record_setting(Name::gguf_only("vision.attention.head_count_kv"), kv_heads);
    b.record_setting(ROPE_BASE, base);
    Ok(attention)
}

fn embed_patches(b: &mut Builder, width: usize, patch: usize, table_len: usize) -> Result<ValueId> {
    let area = patch * patch;
    let pixels = b.push(Op::Input, 3 * area);
    // transformers has each pixel's three colours together.
    let by_colour = PATCHES.with_cols((0..3 * area).map(|col| col % area * 3 + col / area));
    let weight = b.matrix(by_colour, Role::Pixels, &[width, 3, patch, patch], 3)?;
    let mut x = b.push(Op::MatMul { x: pixels, weight, bias: None }, width);
    let table = b.matrix(POSITIONS, Role::Positions, &[2, table_len, width], 1)?;
    for lookup in 0..2 {
        let position = b.push(Op::Embed { table, scale: 1.0, by: Index::Patch(lookup) }, width);
        x = b.add(x, position);
    }
    Ok(x)
}

fn encoder_layer(b: &mut Builder, x: ValueId, attention: &Attention, epsilon: f32) -> Result<ValueId> {
    let width = b.width(x);
    let norm = |b: &mut Builder, module, x| b.rms_norm(module, x, width, epsilon, false);
    let normed = norm(b, Name("ln1", "input_layernorm"), x)?;
    let out = attend(b, normed, attention, epsilon)?;
    let out = norm(b, Name("attn_post_norm", "post_attention_layernorm"), out)?;
    let x = b.add(x, out);

    let normed = norm(b, Name("ln2", "pre_feedforward_layernorm"), x)?;
    let intermediate_size = b.stored_rows(UP).unwrap_or(1);
    b.record_setting(INTERMEDIATE_SIZE, intermediate_size);
    let gate = clipped_linear(b, Name("ffn_gate", "mlp.gate_proj"), normed, intermediate_size)?;
    let up = clipped_linear(b, UP, normed, intermediate_size)?;
    let inner = b.gate(Activation::Gelu, gate, up);
    let out = clipped_linear(b, Name("ffn_down", "mlp.down_proj"), inner, width)?;
    let out = norm(b, Name("ffn_post_norm", "post_feedforward_layernorm"), out)?;
    let x = b.add(x, out);

    // Only some of the first GGUF files have it.
    if b.shape(LAYER_SCALE, "").is_none() {
        return Ok(x);
    }
    let weight = Some(b.f32_weight(LAYER_SCALE, "", &[1])?);
    Ok(b.push(Op::Scale { x, by: 1.0, weight }, width))
}

fn attend(b: &mut Builder, x: ValueId, attention: &Attention, epsilon: f32) -> Result<ValueId> {
    let head_width = attention.layers.key_width;
    let kv_width = attention.layers.heads * head_width;
    let q = clipped_linear(b, QUERY, x, attention.layers.group * kv_width)?;
    let k = clipped_linear(b, KEY, x, kv_width)?;
    let v = clipped_linear(b, Name("attn_v", "self_attn.v_proj"), x, kv_width)?;
    let q = b.rms_norm(QUERY_NORM, q, head_width, epsilon, false)?;
    let k = b.rms_norm(Name("attn_k_norm", "self_attn.k_norm"), k, head_width, epsilon, false)?;
    let [q, k] = [q, k].map(|heads| pair_halves(b, heads, head_width));
    let v = b.push(Op::RmsNorm { x: v, len: head_width, weight: None, epsilon }, kv_width);
    b.keep_no_cache();
    let attended = b.attend(&attention.layers, q, Some([k, v]), 1.0)?;
    clipped_linear(b, Name("attn_out", "self_attn.o_proj"), attended, b.width(x))
}

/// The model rotates each half of a head by itself, pairing its two quarters. Swapping the middle quarters of queries
/// and keys alike gives the same scores, and pairs the head's two halves as usual.
fn pair_halves(b: &mut Builder, x: ValueId, head_width: usize) -> ValueId {
    let heads = b.width(x) / head_width;
    let quarter = head_width / 4;
    let firsts = b.slice(x, 2 * heads, 0..quarter);
    let seconds = b.slice(x, 2 * heads, quarter..2 * quarter);
    b.join(firsts, seconds, heads)
}

/// A projection whose input and output are clamped, if the files have bounds for them.
fn clipped_linear(b: &mut Builder, module: Name, x: ValueId, width: usize) -> Result<ValueId> {
    let x = clamp(b, module, x, ["input_min", "input_max"])?;
    let out = b.linear(module, x, width)?;
    clamp(b, module, out, ["output_min", "output_max"])
}

fn clamp(b: &mut Builder, module: Name, x: ValueId, [min, max]: [&str; 2]) -> Result<ValueId> {
    let min = b.read_scalar(module, min)?.unwrap_or(f32::NEG_INFINITY);
    let max = b.read_scalar(module, max)?.unwrap_or(f32::INFINITY);
    if min > max || min.is_nan() || max.is_nan() {
        return Err(b.config.corrupt(format_args!("a projection's values cannot lie between {min} and {max}")));
    }
    if min == f32::NEG_INFINITY && max == f32::INFINITY {
        return Ok(x);
    }
    Ok(b.push(Op::Clamp { x, min, max }, b.width(x)))
}
