//! Qwen2 and Qwen2.5: biases on Q, K and V, and an optional sliding window in the upper layers.

use crate::blocks::{Attention, Bias, Builder, Decoder, FeedForward, Moe, SLIDING_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};

pub(super) fn build(builder: Builder) -> Result<Graph> {
    build_decoder(builder, None, |attention| Attention { qkv_bias: Bias::Required, ..attention })
}

/// The decoder that Qwen2 and Qwen3 share. `customize` gives the attention what is particular to either.
pub(super) fn build_decoder(
    mut builder: Builder,
    moe: Option<Moe>,
    customize: fn(Attention) -> Attention,
) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = Decoder::read(config, Activation::Silu)?;
    let feed_forward = FeedForward::read(b, moe)?;
    let full = customize(Attention::read(b, &decoder, 0)?.with_rope(b, rope::Kind::Uniform)?);
    // GGUF has no keys for this architecture's sliding window, so a GGUF file always returns here.
    if config.metadata.get("use_sliding_window")? != Some(true) {
        return decoder.build_with_attention(builder, &feed_forward, |_| &full);
    }

    let sliding_window = match config.get::<usize>(SLIDING_WINDOW)? {
        Some(_) => Some(config.size(SLIDING_WINDOW, None)?),
        None => None,
    };
    let sliding = full.clone().with_sliding_window(b, sliding_window);
    // In a mixture of experts, every layer has the sliding window.
    let first_sliding = if moe.is_some() { 0 } else { config.metadata.get("max_window_layers")?.unwrap_or(28) };
    let is_sliding = config.layers_of_type("sliding_attention", decoder.layers, |layer| layer >= first_sliding)?;
    decoder.build_with_attention(builder, &feed_forward, |layer| if is_sliding[layer] { &sliding } else { &full })
}
