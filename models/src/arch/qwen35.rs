//! Qwen3.5, its MoE and Qwen3-Next: three layers of the gated delta rule for each one of gated attention.

use crate::blocks::{
    Attention, Builder, Decoder, FeedForward, GatedDelta, KV_HEADS, KvSource, Moe, Name, SharedExpert, rope,
};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value;

const FULL_ATTENTION_INTERVAL: Name = Name("full_attention_interval", "full_attention_interval");
const SHARED_EXPERT_SIZE: Name = Name("expert_shared_feed_forward_length", "shared_expert_intermediate_size");

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    Dense,
    Moe,
    /// Qwen3-Next, a mixture of experts whose linear attention has fused projections.
    Next,
}

pub(super) fn dense(builder: Builder) -> Result<Graph> {
    build(builder, Variant::Dense)
}

pub(super) fn experts(builder: Builder) -> Result<Graph> {
    build(builder, Variant::Moe)
}

pub(super) fn next(builder: Builder) -> Result<Graph> {
    build(builder, Variant::Next)
}

fn build(mut builder: Builder, variant: Variant) -> Result<Graph> {
    let Parts { decoder, feed_forward, delta, attention, is_linear } = read_parts(&mut builder, variant)?;
    decoder.build(builder, &feed_forward, |b, layer, x| {
        if is_linear[layer] { delta.build(b, &decoder, x) } else { attention.build(b, &decoder, x, KvSource::Own) }
    })
}

/// The blocks of the model's layers. Its MTP head has the same.
pub(super) struct Parts {
    pub decoder: Decoder,
    pub feed_forward: FeedForward,
    pub attention: Attention,
    delta: GatedDelta,
    /// For each layer.
    is_linear: Vec<bool>,
}

pub(super) fn read_parts(b: &mut Builder, variant: Variant) -> Result<Parts> {
    let config = b.config;
    let is_next = variant == Variant::Next;
    let mut decoder = Decoder::read(config, Activation::Silu)?;
    decoder.zero_centered_norms = true;
    decoder.feed_forward_norm = Name("post_attention_norm", "post_attention_layernorm");
    let moe = if variant == Variant::Dense { None } else { Some(read_experts(b, is_next)?) };
    let feed_forward = FeedForward::read(b, moe)?;
    let delta = GatedDelta::read(b, is_next)?;

    let interval = config.size(FULL_ATTENTION_INTERVAL, Some(4))?;
    let is_linear = config.layers_of_type("linear_attention", decoder.layers, |layer| {
        match config.metadata.value(&config.key(KV_HEADS)) {
            // Ollama's files mark a linear attention layer by giving it 0 KV heads.
            Some(Value::Integers(heads)) if heads.contains(&0) => heads.get(layer) == Some(&0),
            _ => (layer + 1) % interval != 0,
        }
    })?;
    let first_full = is_linear.iter().position(|is_linear| !is_linear);
    b.record_setting(FULL_ATTENTION_INTERVAL, first_full.unwrap_or(decoder.layers) + 1);

    let attention = Attention::read(b, &decoder, first_full.unwrap_or(0))?;
    let attention = attention.with_rope(b, rope::Kind::Partial { rotary_factor: 0.25 })?;
    let mut attention = Attention { qk_norm: true, gated: true, ..attention };
    if !is_next {
        let rope = &mut attention.layers.rope;
        rope.axes = rope::interleaved_axes(b, rope.frequencies.len(), [11, 11, 10]);
    }
    Ok(Parts { decoder, feed_forward, attention, delta, is_linear })
}

fn read_experts(b: &mut Builder, is_next: bool) -> Result<Moe> {
    let shared = SharedExpert { intermediate_size: b.config.size(SHARED_EXPERT_SIZE, None)?, has_gate: true };
    let normalize = !is_next || b.config.get(super::qwen3::NORM_TOPK_PROB)? != Some(false);
    b.record_setting(SHARED_EXPERT_SIZE, shared.intermediate_size);
    Ok(Moe { shared: Some(shared), ..Moe::read(b, normalize)? })
}
