//! The vision encoder of Qwen3-VL and Qwen3.5. It takes a tile of any size, and its attention has RoPE over rows and
//! columns.
//!
//! A *merger* makes a token of each square of patches. With DeepStack, some inner layers have a merger too, whose tokens
//! the language model adds to its first layers.

use std::path::Path;

use super::{HIDDEN_SIZE, INTERMEDIATE_SIZE, PATCH, TILE, record_projector};
use crate::arch::qwen3vl::DEEPSTACK_LAYERS;
use crate::blocks::{Attention, Bias, Builder, Config, MAX_LAYERS, Name, check_activation, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph, Index, Op, PATCH_LOOKUPS, ValueId};
use crate::image::settings::{self, EncoderShape};
use crate::image::{Bidirectional, Layout, Processor};
use crate::quant::Role;
use crate::source::{Tensors, Value};

pub(super) const NAMES: &[&str] = &["qwen3vl_merger", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"];

const LAYERS: Name = Name(super::LAYERS.gguf(), "vision_config.depth");
const HEADS: Name = Name(super::HEADS.gguf(), "vision_config.num_heads");
const FACTOR: Name = Name("vision.spatial_merge_size", "vision_config.spatial_merge_size");
const ACTIVATION: Name = Name("vision.hidden_activation", "vision_config.hidden_act");
const ROPE_BASE: Name = Name("vision.rope.freq_base", "vision_config.rope_parameters.rope_theta");
const DEEPSTACK_FLAGS: Name = Name::gguf_only("vision.is_deepstack_layers");
/// transformers has no setting for it. llama.cpp's converter writes the language model's in its place.
const EPSILON: f32 = 1e-6;

const PATCHES: Name = Name("v.patch_embd", "visual.patch_embed.proj");
const POSITIONS: Name = Name("v.position_embd", "visual.pos_embed");
const FUSED_QKV: Name = Name("attn_qkv", "attn.qkv");
/// The norm and the two projections of the last merger, and of a DeepStack merger.
const MERGER: [Name; 3] = [
    Name("v.post_ln", "visual.merger.norm"),
    Name("mm.0", "visual.merger.linear_fc1"),
    Name("mm.2", "visual.merger.linear_fc2"),
];
const DEEPSTACK_MERGER: [Name; 3] = [Name("norm", "norm"), Name("fc1", "linear_fc1"), Name("fc2", "linear_fc2")];

/// The patch embedding is a convolution over two frames of a video. GGUF has a tensor for each frame.
pub(super) fn prepare(mut tensors: Tensors) -> Tensors {
    for module in [PATCHES.gguf(), PATCHES.transformers()] {
        tensors.split_frames(&format!("{module}.weight"));
    }
    tensors
}

pub(super) fn build(mut builder: Builder, path: &Path, text: &Graph) -> Result<(Graph, Processor)> {
    let config = builder.config;
    let b = &mut builder;
    check_activation(config, ACTIVATION, Activation::Gelu)?;
    let text_width = text.nodes[0].width;
    let width = config.size(HIDDEN_SIZE, Some(1152))?;
    let heads = config.size(HEADS, Some(16))?;
    let patch = config.size(PATCH, Some(16))?;
    let layers = config.size(LAYERS, Some(27))?.min(MAX_LAYERS);
    let factor = config.size(FACTOR, Some(2))?;
    let table_side = b.stored_rows(POSITIONS).unwrap_or(1).isqrt().max(1);
    let layout = Layout::Qwen { table_side };
    let shape = EncoderShape { layout, patch, factor, bidirectional: Bidirectional::Nowhere };
    let processor = settings::read(config, path, shape)?;
    if !width.is_multiple_of(heads) {
        return Err(config.corrupt("its encoder's width is no multiple of its heads"));
    }
    let mut attention = Attention::new(config, heads, heads, [width / heads; 2])?;
    let base = config.positive(&config.key(ROPE_BASE), Some(1e4))?;
    attention.layers.rope = rope::axial(config, base, width / heads, [rope::ROW, rope::COLUMN])?;
    let deepstack_layers = read_deepstack_layers(config, layers)?;

    b.layer_prefix = Name("v.blk", "visual.blocks");
    let mut x = embed_patches(b, width, patch, table_side)?;
    let mut outputs = Vec::new();
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| encoder_layer(b, x, &attention))?;
        outputs.push(x);
    }

    let [norm, ..] = MERGER;
    let normed = b.layer_norm(norm, x, EPSILON)?;
    let merged = merge(b, normed, factor);
    let mut tokens = project(b, MERGER, merged, text_width)?;
    b.layer_prefix = Name("v.deepstack", "visual.deepstack_merger_list");
    for (index, &layer) in deepstack_layers.iter().enumerate() {
        let merged = merge(b, outputs[layer], factor);
        // GGUF numbers these mergers by their layers, and transformers in turn.
        let part = b.in_renumbered_layer(layer, index, layers, |b| {
            let [norm, ..] = DEEPSTACK_MERGER;
            let normed = b.layer_norm(norm, merged, EPSILON)?;
            project(b, DEEPSTACK_MERGER, normed, text_width)
        })?;
        tokens = b.join(tokens, part, 1);
    }

    settings::record(&processor, b);
    b.record_sizes([(LAYERS, layers), (HIDDEN_SIZE, width), (HEADS, heads), (PATCH, patch), (FACTOR, factor)]);
    b.record_setting(TILE, table_side * patch);
    b.record_setting(ROPE_BASE, base);
    b.record_setting(
        DEEPSTACK_FLAGS,
        Value::Bools((0..layers).map(|layer| deepstack_layers.contains(&layer)).collect()),
    );
    record_projector(b, NAMES[0], text_width, EPSILON);
    Ok((builder.finish()?, processor))
}

/// The layers whose outputs have a merger of their own, in order.
fn read_deepstack_layers(config: Config, layers: usize) -> Result<Vec<usize>> {
    if let Some(flags) = config.get::<&[i64]>(DEEPSTACK_FLAGS)? {
        return Ok((0..layers).filter(|&layer| flags.get(layer).is_some_and(|&flag| flag != 0)).collect());
    }
    // Qwen3.5 has no DeepStack, whatever its settings list.
    let listed =
        if config.architecture.starts_with("qwen3_5") { None } else { config.get::<&[i64]>(DEEPSTACK_LAYERS)? };
    let is_listed = |&layer: &usize| listed.unwrap_or_default().contains(&(layer as i64));
    Ok((0..layers).filter(is_listed).collect())
}

/// An image stands for both frames. Each patch's position is a weighted sum of four rows of a table.
fn embed_patches(b: &mut Builder, width: usize, patch: usize, table_side: usize) -> Result<ValueId> {
    let pixel_count = 3 * patch * patch;
    let input = b.push(Op::Input, pixel_count + PATCH_LOOKUPS);
    let pixels = b.slice(input, 1, 0..pixel_count);
    let shape = [width, 3, patch, patch];
    let first_frame = b.matrix(PATCHES, Role::Pixels, &shape, 3)?;
    let second_frame = b.matrix_named(PATCHES, "weight.1", Role::Pixels, &shape, 3)?;
    let first = b.linear_using(PATCHES, first_frame, Bias::Required, pixels, width)?;
    let second = b.push(Op::MatMul { x: pixels, weight: second_frame, bias: None }, width);
    let mut x = b.add(first, second);

    let table = b.matrix(POSITIONS, Role::Positions, &[table_side * table_side, width], 1)?;
    for lookup in 0..PATCH_LOOKUPS {
        let row = b.push(Op::Embed { table, scale: 1.0, by: Index::Patch(lookup) }, width);
        let weight = b.slice(input, 1, pixel_count + lookup..pixel_count + lookup + 1);
        let weighted = b.push(Op::Weigh { x: row, gate: weight }, width);
        x = b.add(x, weighted);
    }
    Ok(x)
}

fn encoder_layer(b: &mut Builder, x: ValueId, attention: &Attention) -> Result<ValueId> {
    let width = b.width(x);
    let normed = b.layer_norm(Name("ln1", "norm1"), x, EPSILON)?;
    let [q, k, v] = project_qkv(b, normed)?;
    b.keep_no_cache();
    let attended = b.attend(&attention.layers, q, Some([k, v]), attention.scale)?;
    let out = b.linear_with(Name("attn_out", "attn.proj"), Role::Other, Bias::Required, attended, width)?;
    let x = b.add(x, out);

    let normed = b.layer_norm(Name("ln2", "norm2"), x, EPSILON)?;
    let up = Name("ffn_up", "mlp.linear_fc1");
    let intermediate_size = b.stored_rows(up).unwrap_or(1);
    b.record_setting(INTERMEDIATE_SIZE, intermediate_size);
    let inner = b.linear_with(up, Role::Other, Bias::Required, normed, intermediate_size)?;
    let inner = b.push(Op::Activate { x: inner, activation: Activation::Gelu, up: None }, intermediate_size);
    let out = b.linear_with(Name("ffn_down", "mlp.linear_fc2"), Role::Down, Bias::Required, inner, width)?;
    Ok(b.add(x, out))
}

/// Ollama's files have a tensor for each of the three, and all others one for all.
fn project_qkv(b: &mut Builder, x: ValueId) -> Result<[ValueId; 3]> {
    let width = b.width(x);
    if b.config.is_gguf && b.shape(FUSED_QKV, "weight").is_none() {
        let mut project = |name| b.linear_with(Name::gguf_only(name), Role::Other, Bias::Required, x, width);
        return Ok([project("attn_q")?, project("attn_k")?, project("attn_v")?]);
    }
    let fused = b.linear_with(FUSED_QKV, Role::Other, Bias::Required, x, 3 * width)?;
    Ok([0, 1, 2].map(|part| b.slice(fused, 1, part * width..(part + 1) * width)))
}

/// Puts the patches of each token end to end.
fn merge(b: &mut Builder, x: ValueId, factor: usize) -> ValueId {
    b.push(Op::Merge { x, side: factor, factor, mean: false }, b.width(x) * factor * factor)
}

fn project(b: &mut Builder, [_, up, down]: [Name; 3], x: ValueId, text_width: usize) -> Result<ValueId> {
    let width = b.width(x);
    let inner = b.linear_with(up, Role::Other, Bias::Required, x, width)?;
    let inner = b.push(Op::Activate { x: inner, activation: Activation::ExactGelu, up: None }, width);
    b.linear_with(down, Role::Other, Bias::Required, inner, text_width)
}
