//! Qwen3.5, its MoE and Qwen3-Next: three layers of the gated delta rule for each one of gated attention.

use crate::blocks::{Attention, Builder, Decoder, FeedForward, GatedDelta, KV_HEADS, Mixture, Name, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value;

const INTERVAL: Name = Name("full_attention_interval", "full_attention_interval");
const SHARED_WIDTH: Name = Name("expert_shared_feed_forward_length", "shared_expert_intermediate_size");

pub(super) fn dense(builder: Builder) -> Result<Graph> {
    build(builder, false, false)
}

pub(super) fn experts(builder: Builder) -> Result<Graph> {
    build(builder, true, false)
}

pub(super) fn next(builder: Builder) -> Result<Graph> {
    build(builder, true, true)
}

fn build(mut builder: Builder, has_experts: bool, is_next: bool) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    let mut decoder = Decoder::read(config, Activation::Silu)?;
    (decoder.norms_from_one, decoder.feed_forward_norm.0) = (true, "post_attention_norm");
    let mut mixture = None;
    if has_experts {
        let (shared, normalize) =
            (config.size(SHARED_WIDTH, None)?, !is_next || config.get(super::qwen3::NORMALIZE)? != Some(false));
        b.note(SHARED_WIDTH, shared);
        mixture = Some(Mixture { shared: Some((shared, true)), ..Mixture::read(b, normalize)? });
    }
    let (feed_forward, delta) = (FeedForward::read(b, mixture)?, GatedDelta::read(b, is_next)?);

    let interval = config.size(INTERVAL, Some(4))?;
    let linear = config.layers_of("linear_attention", decoder.layers, |layer| {
        match config.metadata.value(&config.key(KV_HEADS)) {
            // Ollama marks them with no heads.
            Some(Value::Integers(heads)) if heads.contains(&0) => heads.get(layer) == Some(&0),
            _ => (layer + 1) % interval != 0,
        }
    })?;
    let first_full = linear.iter().position(|linear| !linear);
    b.note(INTERVAL, first_full.unwrap_or(decoder.layers) + 1);
    let attention =
        Attention::read(b, &decoder, first_full.unwrap_or(0))?.rotated(b, rope::Kind::Partial { share: 0.25 })?;
    let attention = Attention { head_norms: true, gated: true, ..attention };
    if !is_next {
        // They divide the pairs among an image's axes, and change nothing for text.
        let pairs = attention.layers.rope.frequencies.len();
        b.note(
            Name("rope.dimension_sections", ""),
            Value::from_iter([pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0]),
        );
    }
    decoder.build(builder, &feed_forward, |b, layer, x| match linear[layer] {
        true => delta.build(b, &decoder, x),
        false => attention.build(b, &decoder, x, true),
    })
}
