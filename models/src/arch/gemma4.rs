//! Gemma 4's text model. Its layers are Gemma 3's, with these changes:
//!
//! - The full attention layers have wider heads than the sliding ones.
//! - The upper layers share the KV cache of lower ones.
//! - Each layer takes in an embedding of its own.
//! - The A4B has experts beside the feed-forward block.

use super::gemma3::{SLIDING_PATTERN, SLIDING_ROPE_BASE};
use crate::blocks::{
    AFTER_FEED_FORWARD, Attention, BEFORE_FEED_FORWARD, Builder, Config, Decoder, FeedForward, INTERMEDIATE_SIZE,
    KEY_WIDTH, KV_HEADS, KvSource, Moe, Name, PerLayerInput, SLIDING_WINDOW, VALUE_WIDTH, rope,
};
use crate::error::Result;
use crate::graph::{Activation, Graph, Op, ValueId};
use crate::source::Value::{self, Bool, Integer};

pub(super) const DEFAULTS: &[(&str, Value)] =
    &[("head_dim", Integer(256)), ("hidden_size_per_layer_input", Integer(256)), ("tie_word_embeddings", Bool(true))];

/// The unified models have no embeddings for each layer.
pub(super) const UNIFIED_DEFAULTS: &[(&str, Value)] =
    &[("head_dim", Integer(256)), ("hidden_size_per_layer_input", Integer(0)), ("tie_word_embeddings", Bool(true))];

pub(super) const KV_SHARED_LAYERS: Name = Name("attention.shared_kv_layers", "num_kv_shared_layers");
const SLIDING_KEY_WIDTH: Name = Name("attention.key_length_swa", "head_dim");
const SLIDING_VALUE_WIDTH: Name = Name::gguf_only("attention.value_length_swa");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    if config.get(Name::transformers_only("use_bidirectional_attention"))? == Some("all") {
        return Err(config.unsupported("attention both ways", "Use a Gemma 4 chat model."));
    }
    let mut decoder = Decoder::read(config, Activation::Gelu)?.with_post_norms();
    let layers = decoder.layers;
    let kv_shared_layers = config.get(KV_SHARED_LAYERS)?.unwrap_or(0);
    decoder.caching_layers = layers.saturating_sub(kv_shared_layers);
    let attention = Attentions::read(b, layers)?;
    let intermediate_sizes = read_intermediate_sizes(config, &decoder)?;
    let enable_moe_block = config.get(Name::transformers_only("enable_moe_block"))?;
    let expert_count = config.get::<usize>(Name::gguf_only("expert_count"))?.unwrap_or(0);
    let has_experts = enable_moe_block.unwrap_or(expert_count > 0);
    let moe = if has_experts { Some(Moe::read(b, true)?) } else { None };
    b.record_setting(KV_SHARED_LAYERS, kv_shared_layers);
    b.record_setting(INTERMEDIATE_SIZE, Value::from_iter(intermediate_sizes.iter().copied()));

    let embeddings = decoder.embed_tokens(b)?;
    let per_layer_input = PerLayerInput::build(b, &decoder, embeddings)?;
    decoder.build_layers(builder, embeddings, |b, layer, x| {
        let kv_source = if layer < decoder.caching_layers { KvSource::Own } else { KvSource::Shared };
        let x = decoder.mixer_block(b, layer, x, |b, x| attention.of(layer).build(b, &decoder, x, kv_source))?;

        let normed = decoder.norm(b, BEFORE_FEED_FORWARD, x)?;
        let dense = FeedForward::dense(intermediate_sizes[layer]);
        let mut out = dense.build(b, decoder.activation, normed)?;
        if let Some(moe) = moe {
            out = add_experts(b, &decoder, moe, x, out)?;
        }
        let mut x = decoder.residual(b, AFTER_FEED_FORWARD, x, out)?;

        if let Some(per_layer_input) = per_layer_input {
            x = per_layer_input.add(b, &decoder, layer, x)?;
        }
        scale_layer_output(b, x)
    })
}

pub(super) fn scale_layer_output(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let weight = Some(b.f32_weight(Name("layer_output_scale.weight", "layer_scalar"), "", &[1])?);
    Ok(b.push(Op::Scale { x, by: 1.0, weight }, b.width(x)))
}

/// The two kinds of attention, and which layers have each.
pub(super) struct Attentions {
    full: Attention,
    sliding: Attention,
    is_sliding: Vec<bool>,
}

impl Attentions {
    pub fn read(b: &mut Builder, layers: usize) -> Result<Attentions> {
        let config = b.config;
        let is_sliding = match config.get::<&[i64]>(Name::gguf_only(SLIDING_PATTERN.gguf()))? {
            Some(flags) => Vec::from_iter((0..layers).map(|layer| flags.get(layer).is_some_and(|&flag| flag != 0))),
            None => config
                .layers_of_type("sliding_attention", layers, |layer| (layer + 1) % 6 != 0 && layer + 1 < layers)?,
        };
        let full = read_attention(b, &is_sliding, false)?;
        let sliding = read_attention(b, &is_sliding, true)?;
        b.record_setting(SLIDING_PATTERN, Value::Bools(is_sliding.clone()));
        let both = Attentions { full, sliding, is_sliding };
        b.record_setting(KV_HEADS, Value::from_iter((0..layers).map(|layer| both.of(layer).layers.heads)));
        Ok(both)
    }

    pub fn of(&self, layer: usize) -> &Attention {
        if self.is_sliding[layer] { &self.sliding } else { &self.full }
    }
}

/// Each layer's feed-forward width. `use_double_wide_mlp` doubles it in the layers that share a KV cache.
fn read_intermediate_sizes(config: Config, decoder: &Decoder) -> Result<Vec<usize>> {
    let mut sizes = Vec::new();
    for layer in 0..decoder.layers {
        let is_double_wide = layer >= decoder.caching_layers
            && config.get(Name::transformers_only("use_double_wide_mlp"))? == Some(true);
        let size = config.size_in_layer(INTERMEDIATE_SIZE, layer, None)?;
        sizes.push(if is_double_wide { 2 * size } else { size });
    }
    Ok(sizes)
}

/// A setting in the section that transformers 5 has for each full layer. The section's index may begin with zeros.
fn per_layer_setting(config: Config, layer: usize, key: &str) -> Result<Option<usize>> {
    for digits in 1..=3 {
        if let Some(value) = config.metadata.get(&format!("per_layer_config.{layer:0digits$}.{key}"))? {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

/// The attention of the sliding layers, or of the full ones. The first such layer's settings stand for all.
fn read_attention(b: &mut Builder, is_sliding: &[bool], sliding: bool) -> Result<Attention> {
    let config = b.config;
    let layer = is_sliding.iter().position(|&is_sliding| is_sliding == sliding).unwrap_or(0);
    let mut kv_heads = config.size_in_layer(KV_HEADS, layer, None)?;
    let k_eq_v = config.get(Name::transformers_only("attention_k_eq_v"))? == Some(true);
    let head_width;
    if sliding {
        head_width = config.size(SLIDING_KEY_WIDTH, None)?;
        b.record_sizes([(SLIDING_KEY_WIDTH, head_width), (SLIDING_VALUE_WIDTH, head_width)]);
    } else {
        let default_width = per_layer_setting(config, layer, "head_dim")?.unwrap_or(512);
        head_width = config.size(Name(KEY_WIDTH.gguf(), "global_head_dim"), Some(default_width))?;
        if k_eq_v {
            let default_heads = per_layer_setting(config, layer, "num_key_value_heads")?.unwrap_or(kv_heads);
            kv_heads = config.size(Name::transformers_only("num_global_key_value_heads"), Some(default_heads))?;
        }
        b.record_sizes([(KEY_WIDTH, head_width), (VALUE_WIDTH, head_width)]);
    }
    // A GGUF file shows that V is K's projection only by having no tensor for V.
    let lacks_values = b.in_layer(layer, is_sliding.len(), |b| {
        config.is_gguf && b.shape(Name::gguf_only("attn_v"), "weight").is_none()
    });
    let keys_are_values = !sliding && (k_eq_v || lacks_values);
    let attention = Attention {
        scale: 1.0,
        qk_norm: true,
        value_norm: true,
        keys_are_values,
        ..Attention::sized(b, layer, kv_heads, [head_width; 2])?
    };
    if !sliding {
        return attention.with_rope(b, rope::Kind::Full { base: 1e6 });
    }
    let base = config.positive(&config.key(SLIDING_ROPE_BASE), Some(1e4))?;
    let attention = attention.with_rope(b, rope::Kind::Sliding { base })?;
    let sliding_window = config.size(SLIDING_WINDOW, None)?;
    Ok(attention.with_sliding_window(b, Some(sliding_window)))
}

/// Adds the experts' output for `x` to `dense`, the feed-forward block's. Each has a norm of its own.
fn add_experts(b: &mut Builder, decoder: &Decoder, moe: Moe, x: ValueId, dense: ValueId) -> Result<ValueId> {
    let len = decoder.width;
    let epsilon = decoder.epsilon;
    let dense = decoder.norm(b, Name("post_ffw_norm_1", "post_feedforward_layernorm_1"), dense)?;
    let weight = Some(b.f32_weight(Name("ffn_gate_inp.scale", "router.scale"), "", &[len])?);
    let router_input = b.push(Op::RmsNorm { x, len, weight, epsilon }, len);
    let scores = moe.scores(b, router_input)?;
    let scores = b.scale(scores, (len as f32).sqrt().recip());
    let gains = b.f32_weight(Name("ffn_down_exps.scale", "router.per_expert_scale"), "", &[moe.routing.count])?;
    let normed = decoder.norm(b, Name("pre_ffw_norm_2", "pre_feedforward_layernorm_2"), x)?;
    let out = moe.routed_experts(b, decoder.activation, normed, scores, Some(gains))?;
    let out = decoder.norm(b, Name("post_ffw_norm_2", "post_feedforward_layernorm_2"), out)?;
    Ok(b.add(dense, out))
}
