//! Qwen2 and Qwen2.5: biases on Q, K and V, and an optional sliding window in the upper layers.

use crate::blocks::{Attention, Bias, Builder, Decoder, FeedForward, Mixture, SLIDING_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};

pub(super) fn build(builder: Builder) -> Result<Graph> {
    with_windows(builder, None, |attention| Attention { qkv_bias: Bias::Required, ..attention })
}

pub(super) fn with_windows(
    mut builder: Builder,
    mixture: Option<Mixture>,
    own: fn(Attention) -> Attention,
) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    let (decoder, feed_forward) = (Decoder::read(config, Activation::Silu)?, FeedForward::read(b, mixture)?);
    let full = own(Attention::read(b, &decoder, 0)?.rotated(b, rope::Kind::Only)?);
    // GGUF has no keys for the window.
    if config.metadata.get("use_sliding_window")? != Some(true) {
        return decoder.with_attention(builder, &feed_forward, |_| &full);
    }
    let sliding = full
        .clone()
        .sliding(b, config.get(SLIDING_WINDOW)?.map(|_: usize| config.size(SLIDING_WINDOW, None)).transpose()?);
    // With experts, every layer slides.
    let first_sliding = if mixture.is_some() { 0 } else { config.metadata.get("max_window_layers")?.unwrap_or(28) };
    let slides = config.layers_of("sliding_attention", decoder.layers, |layer| layer >= first_sliding)?;
    decoder.with_attention(builder, &feed_forward, |layer| if slides[layer] { &sliding } else { &full })
}
