//! Qwen2 and Qwen2.5: biases on Q, K and V, and an optional sliding window in the upper layers.

use crate::blocks::{Bias, Builder, Decoder};
use crate::error::Result;
use crate::graph::{Activation, Graph};

pub(super) fn build(builder: Builder) -> Result<Graph> {
    let mut decoder = Decoder::read(builder.config, Activation::Silu)?;
    decoder.qkv_bias = Bias::Required;
    with_windows(builder, &decoder)
}

pub(super) fn with_windows(builder: Builder, decoder: &Decoder) -> Result<Graph> {
    let (config, settings) = (builder.config, builder.config.metadata);
    // GGUF has no keys for the window.
    if settings.get("use_sliding_window")? != Some(true) {
        return decoder.build(builder, |_| None);
    }
    let span = settings.get::<usize>("sliding_window")?.filter(|&span| span > 0);
    // With experts, every layer slides.
    let first_sliding = if decoder.mixture.is_some() { 0 } else { settings.get("max_window_layers")?.unwrap_or(28) };
    let slides = decoder.sliding_layers(config, move |layer| layer >= first_sliding)?;
    decoder.build(builder, |layer| span.filter(|_| slides(layer)))
}
