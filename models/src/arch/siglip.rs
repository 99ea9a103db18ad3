//! The SigLIP vision encoder, with the projectors of Idefics3 (SmolVLM) and of Gemma 3.

use std::path::Path;

use crate::blocks::{Attention, Bias, Builder, Config, Name, activation};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Graph, Op, ValueId};
use crate::image::Processor;
use crate::image::settings::{self, LONGEST_SIDE};
use crate::quant::Role;
use crate::source::Value;

const LAYERS: Name = Name("vision.block_count", "vision_config.num_hidden_layers");
const WIDTH: Name = Name("vision.embedding_length", "vision_config.hidden_size");
const HEADS: Name = Name("vision.attention.head_count", "vision_config.num_attention_heads");
const EPSILON: Name = Name("vision.attention.layer_norm_epsilon", "vision_config.layer_norm_eps");
const TILE: Name = Name("vision.image_size", "vision_config.image_size");
const PATCH: Name = Name("vision.patch_size", "vision_config.patch_size");
const ACTIVATION: Name = Name("vision.hidden_activation", "vision_config.hidden_act");
const FACTOR: Name = Name("vision.projector.scale_factor", "scale_factor");

const PATCHES: Name = Name("v.patch_embd", "embeddings.patch_embedding");
const POSITIONS: Name = Name("v.position_embd", "embeddings.position_embedding");
const QKV: [Name; 3] =
    [Name("attn_q", "self_attn.q_proj"), Name("attn_k", "self_attn.k_proj"), Name("attn_v", "self_attn.v_proj")];
const ATTENTION_OUTPUT: Name = Name("attn_out", "self_attn.out_proj");
const FEED_FORWARD: [Name; 2] = [Name("ffn_up", "mlp.fc1"), Name("ffn_down", "mlp.fc2")];
const SHUFFLE_PROJECTION: Name = Name("mm.model.fc", "projector.modality_projection.proj");
const POOL_NORM: Name = Name("mm.soft_emb_norm", "projector.mm_soft_emb_norm");
const POOL_PROJECTION: Name = Name("mm.input_projection", "projector.mm_input_projection");

/// Whether a transformers model has an encoder that [`build`] knows.
pub(crate) fn is_in(config: Config) -> bool {
    matches!(config.architecture, "idefics3" | "smolvlm" | "gemma3")
}

/// The graph from a tile's patches to its tokens, each of `text_width`. `path` is the folder or the GGUF file.
pub(crate) fn build(mut builder: Builder, path: &Path, text_width: usize) -> Result<(Graph, Processor)> {
    let (config, b) = (builder.config, &mut builder);
    b.layers = Name("v.blk", "encoder.layers");
    let pools = match if config.is_gguf { config.metadata.require("clip.projector_type")? } else { config.architecture }
    {
        "gemma3" => true,
        "idefics3" | "smolvlm" => false,
        other => {
            let what = format_args!("the projector {}", quoted(other));
            return Err(config.unsupported(what, "It runs those of SmolVLM, Idefics3 and Gemma 3."));
        }
    };
    activation(config, ACTIVATION, Activation::Gelu)?;
    // These are transformers' defaults for each kind.
    let (width, heads, patch) = if pools { (768, 12, 16) } else { (1152, 16, 32) };
    let (width, heads) = (config.size(WIDTH, Some(width))?, config.size(HEADS, Some(heads))?);
    let (tile, patch) = (config.size(TILE, Some(224))?, config.size(PATCH, Some(patch))?);
    let (side, layers) = (tile / patch, config.size(LAYERS, Some(12))?);
    let factor = match (pools, config.is_gguf) {
        (true, false) => side / config.size(Name("", "mm_tokens_per_image"), Some(256))?.isqrt(),
        _ => config.size(FACTOR, Some(if pools { 4 } else { 2 }))?,
    };
    if tile > LONGEST_SIDE || side == 0 || !side.is_multiple_of(factor) || !width.is_multiple_of(heads) {
        return Err(config.corrupt("the sizes of its encoder's image, patches and heads do not fit together"));
    }
    let epsilon = config.positive(&config.key(EPSILON), Some(1e-6))?;
    let attention = Attention::new(config, heads, heads, [width / heads; 2])?;

    let pixels = b.push(Op::Input, 3 * patch * patch);
    let weight = b.matrix(PATCHES, Role::Pixels, &[width, 3, patch, patch], 3)?;
    let x = b.project(PATCHES, weight, Bias::Required, pixels, width)?;
    let table = b.floats(POSITIONS, "weight", &[side * side, width])?;
    let mut x = b.push(Op::AddRows { x, table }, width);
    for layer in 0..layers {
        x = b.in_layer(layer, layers, |b| block(b, x, &attention, epsilon))?;
    }
    let x = b.layer_norm(Name("v.post_ln", "post_layernorm"), x, epsilon)?;

    let x = b.push(Op::Merge { x, side, factor, mean: pools }, if pools { width } else { width * factor * factor });
    if pools {
        let x = b.rms_norm(POOL_NORM, x, width, epsilon, true)?;
        let weight = b.transposed(POOL_PROJECTION, text_width, width)?;
        b.push(Op::MatMul { x, weight, bias: None }, text_width);
    } else {
        b.linear(SHUFFLE_PROJECTION, Role::Other, Bias::Optional, x, text_width)?;
    }
    let processor = settings::read(config, path, pools, [tile, patch, factor])?;
    let sizes = [(LAYERS, layers), (WIDTH, width), (HEADS, heads), (TILE, tile), (PATCH, patch), (FACTOR, factor)];
    b.note_sizes(sizes.into_iter().chain([(Name("vision.projection_dim", ""), text_width)]));
    settings::note(&processor, b);
    for (name, value) in [
        (EPSILON, epsilon.into()),
        (Name("projector_type", ""), Value::Text(if pools { "gemma3" } else { "idefics3" }.into())),
        (Name("has_vision_encoder", ""), Value::Bool(true)),
        (Name("use_gelu", ""), Value::Bool(true)),
    ] {
        b.note(name, value);
    }
    Ok((builder.finish()?, processor))
}

fn block(b: &mut Builder, x: ValueId, attention: &Attention, epsilon: f32) -> Result<ValueId> {
    let (width, normed) = (b.width(x), b.layer_norm(Name("ln1", "layer_norm1"), x, epsilon)?);
    let [q, k, v] = QKV.map(|module| b.linear(module, Role::Other, Bias::Required, normed, width));
    b.forget_keys();
    let mixed = b.attend(&attention.layers, q?, Some([k?, v?]), attention.scale)?;
    let out = b.linear(ATTENTION_OUTPUT, Role::Other, Bias::Required, mixed, width)?;
    let x = b.add(x, out);

    let normed = b.layer_norm(Name("ln2", "layer_norm2"), x, epsilon)?;
    let rows = |module| b.shape(module, "weight").map_or(1, |shape| shape.first().copied().unwrap_or(1));
    // Older GGUF files have the two names the wrong way round.
    let [up, down] = FEED_FORWARD;
    let (up, down) = if rows(up) == width && rows(down) > width { (down, up) } else { (up, down) };
    let inner_width = rows(up);
    b.note(Name("vision.feed_forward_length", ""), inner_width);
    let inner = b.linear(up, Role::Other, Bias::Required, normed, inner_width)?;
    let inner = b.push(Op::Activate { x: inner, activation: Activation::Gelu, up: None }, inner_width);
    let out = b.linear(down, Role::Down, Bias::Required, inner, width)?;
    Ok(b.add(x, out))
}
