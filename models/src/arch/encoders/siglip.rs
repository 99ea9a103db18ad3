//! The SigLIP vision encoder, with the projectors of Idefics3 (SmolVLM) and of Gemma 3.

use std::path::Path;

use super::{EPSILON, HEADS, HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYERS, PATCH, TILE, name_in, record_projector};
use crate::blocks::{Attention, Bias, Builder, Name, check_activation};
use crate::error::Result;
use crate::graph::{Activation, Graph, Op, ValueId};
use crate::image::settings::{self, EncoderShape, LONGEST_SIDE};
use crate::image::{Bidirectional, Layout, Processor};
use crate::quant::Role;

const ACTIVATION: Name = Name("vision.hidden_activation", "vision_config.hidden_act");
const FACTOR: Name = Name("vision.projector.scale_factor", "scale_factor");

const PATCHES: Name = Name("v.patch_embd", "embeddings.patch_embedding");
const POSITIONS: Name = Name("v.position_embd", "embeddings.position_embedding");
const QUERY: Name = Name("attn_q", "self_attn.q_proj");
const KEY: Name = Name("attn_k", "self_attn.k_proj");
const VALUE: Name = Name("attn_v", "self_attn.v_proj");
const ATTENTION_OUTPUT: Name = Name("attn_out", "self_attn.out_proj");
const UP: Name = Name("ffn_up", "mlp.fc1");
const DOWN: Name = Name("ffn_down", "mlp.fc2");
const SHUFFLE_PROJECTION: Name = Name("mm.model.fc", "projector.modality_projection.proj");
const POOL_NORM: Name = Name("mm.soft_emb_norm", "projector.mm_soft_emb_norm");
const POOL_PROJECTION: Name = Name("mm.input_projection", "projector.mm_input_projection");

/// How a model turns the encoder's patches into tokens. Each kind has its own image processor too.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Projector {
    /// Average pooling.
    Gemma3,
    /// Pixel shuffle.
    Idefics3,
}

impl Projector {
    /// The value of `clip.projector_type`.
    fn gguf_name(self) -> &'static str {
        match self {
            Projector::Gemma3 => "gemma3",
            Projector::Idefics3 => "idefics3",
        }
    }

    fn shape(self, tile: u32, patch: usize, factor: usize) -> EncoderShape {
        let (layout, bidirectional) = match self {
            Projector::Gemma3 => (Layout::Gemma3 { tile }, Bidirectional::Everywhere),
            Projector::Idefics3 => (Layout::Idefics3 { tile, longest_edge: tile }, Bidirectional::Nowhere),
        };
        EncoderShape { layout, patch, factor, bidirectional }
    }
}

/// What transformers takes a missing setting to be.
struct Defaults {
    width: usize,
    heads: usize,
    patch: usize,
    factor: usize,
}

impl Defaults {
    fn of(projector: Projector) -> Defaults {
        match projector {
            Projector::Gemma3 => Defaults { width: 768, heads: 12, patch: 16, factor: 4 },
            Projector::Idefics3 => Defaults { width: 1152, heads: 16, patch: 32, factor: 2 },
        }
    }
}

pub(super) fn build(mut builder: Builder, path: &Path, text: &Graph) -> Result<(Graph, Processor)> {
    let text_width = text.nodes[0].width;
    let config = builder.config;
    let b = &mut builder;
    b.layer_prefix = Name("v.blk", "encoder.layers");
    let projector =
        if name_in(config)? == Projector::Gemma3.gguf_name() { Projector::Gemma3 } else { Projector::Idefics3 };
    check_activation(config, ACTIVATION, Activation::Gelu)?;
    let defaults = Defaults::of(projector);
    let width = config.size(HIDDEN_SIZE, Some(defaults.width))?;
    let heads = config.size(HEADS, Some(defaults.heads))?;
    let tile = config.size(TILE, Some(224))?;
    let patch = config.size(PATCH, Some(defaults.patch))?;
    let layers = config.size(LAYERS, Some(12))?;
    // A tile has `side` × `side` patches, and each `factor` × `factor` of them become one token.
    let side = tile / patch;
    let factor = if projector == Projector::Gemma3 && !config.is_gguf {
        let tokens_per_image = config.size(Name::transformers_only("mm_tokens_per_image"), Some(256))?;
        side / tokens_per_image.isqrt()
    } else {
        config.size(FACTOR, Some(defaults.factor))?
    };
    if tile > LONGEST_SIDE || side == 0 || !side.is_multiple_of(factor) || !width.is_multiple_of(heads) {
        return Err(config.corrupt("the sizes of its encoder's image, patches and heads do not fit together"));
    }
    let epsilon = config.positive(&config.key(EPSILON), Some(1e-6))?;
    let attention = Attention::new(config, heads, heads, [width / heads; 2])?;

    let pixels = b.push(Op::Input, 3 * patch * patch);
    let weight = b.matrix(PATCHES, Role::Pixels, &[width, 3, patch, patch], 3)?;
    let x = b.linear_using(PATCHES, weight, Bias::Required, pixels, width)?;
    let table = b.f32_weight(POSITIONS, "weight", &[side * side, width])?;
    let mut x = b.push(Op::AddRows { x, table }, width);
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| encoder_layer(b, x, &attention, epsilon))?;
    }
    let x = b.layer_norm(Name("v.post_ln", "post_layernorm"), x, epsilon)?;

    match projector {
        Projector::Gemma3 => {
            let pooled = b.push(Op::Merge { x, side, factor, mean: true }, width);
            let normed = b.rms_norm(POOL_NORM, pooled, width, epsilon, true)?;
            let weight = b.transposed(POOL_PROJECTION, text_width, width)?;
            b.push(Op::MatMul { x: normed, weight, bias: None }, text_width);
        }
        Projector::Idefics3 => {
            let shuffled = b.push(Op::Merge { x, side, factor, mean: false }, width * factor * factor);
            b.linear(SHUFFLE_PROJECTION, shuffled, text_width)?;
        }
    }

    let processor = settings::read(config, path, projector.shape(tile as u32, patch, factor))?;
    settings::record(&processor, b);
    b.record_sizes([
        (LAYERS, layers),
        (HIDDEN_SIZE, width),
        (HEADS, heads),
        (TILE, tile),
        (PATCH, patch),
        (FACTOR, factor),
    ]);
    record_projector(b, projector.gguf_name(), text_width, epsilon);
    Ok((builder.finish()?, processor))
}

fn encoder_layer(b: &mut Builder, x: ValueId, attention: &Attention, epsilon: f32) -> Result<ValueId> {
    let width = b.width(x);
    let normed = b.layer_norm(Name("ln1", "layer_norm1"), x, epsilon)?;
    let q = b.linear_with(QUERY, Role::Other, Bias::Required, normed, width)?;
    let k = b.linear_with(KEY, Role::Other, Bias::Required, normed, width)?;
    let v = b.linear_with(VALUE, Role::Other, Bias::Required, normed, width)?;
    b.keep_no_cache();
    let attended = b.attend(&attention.layers, q, Some([k, v]), attention.scale)?;
    let out = b.linear_with(ATTENTION_OUTPUT, Role::Other, Bias::Required, attended, width)?;
    let x = b.add(x, out);

    let normed = b.layer_norm(Name("ln2", "layer_norm2"), x, epsilon)?;
    let rows = |module| b.stored_rows(module).unwrap_or(1);
    let mut up = UP;
    let mut down = DOWN;
    // Older GGUF files have the two names the wrong way round.
    if rows(up) == width && rows(down) > width {
        std::mem::swap(&mut up, &mut down);
    }
    let intermediate_size = rows(up);
    b.record_setting(INTERMEDIATE_SIZE, intermediate_size);
    let inner = b.linear_with(up, Role::Other, Bias::Required, normed, intermediate_size)?;
    let inner = b.push(Op::Activate { x: inner, activation: Activation::Gelu, up: None }, intermediate_size);
    let out = b.linear_with(down, Role::Down, Bias::Required, inner, width)?;
    Ok(b.add(x, out))
}
