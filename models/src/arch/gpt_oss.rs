//! gpt-oss: attention sinks, a sliding window in every second layer, and experts with biases and a clamped SwiGLU.

use crate::blocks::{Attention, Builder, Decoder, FeedForward, Moe, Name, SLIDING_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value::{self, Float, Integer};

pub(super) const DEFAULTS: &[(&str, Value)] = &[("head_dim", Integer(64)), ("rms_norm_eps", Float(1e-5))];

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    for (key, supported) in [("swiglu_limit", Activation::CLAMP_LIMIT), ("swiglu_alpha", Activation::CLAMP_SLOPE)] {
        if let Some(found) = config.get::<f32>(Name::transformers_only(key))?.filter(|&found| found != supported) {
            return Err(config.unsupported(format_args!("a {key} of {found}"), format_args!("It runs {supported}.")));
        }
    }
    let mut decoder = Decoder::read(config, Activation::Silu)?;
    decoder.activation = Activation::ClampedSilu;
    decoder.feed_forward_norm = Name("post_attention_norm", "post_attention_layernorm");
    let moe = Moe { is_gpt_oss: true, ..Moe::read_with_size(b, true, "intermediate_size")? };
    let feed_forward = FeedForward::read(b, Some(moe))?;

    let full = Attention::read(b, &decoder, 0)?.with_rope(b, rope::Kind::Full { base: 150_000.0 })?;
    let full = Attention { has_sinks: true, ..full };
    let sliding_window = config.size(SLIDING_WINDOW, None)?;
    let sliding = full.clone().with_sliding_window(b, Some(sliding_window));
    let is_sliding = config.layers_of_type("sliding_attention", decoder.layers, |layer| layer % 2 == 0)?;
    decoder.build_with_attention(builder, &feed_forward, |layer| if is_sliding[layer] { &sliding } else { &full })
}
