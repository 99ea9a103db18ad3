//! Qwen2 and Qwen2.5: biases on Q, K and V, and an optional sliding window in the upper layers.

use crate::blocks::{Bias, Builder, Decoder};
use crate::error::Result;
use crate::graph::Graph;

pub(super) fn build(builder: Builder) -> Result<Graph> {
    let (config, settings) = (builder.config, builder.config.metadata);
    let mut decoder = Decoder::read(config)?;
    decoder.qkv_bias = Bias::Required;
    // GGUF has no keys for the window.
    if settings.get("use_sliding_window")? != Some(true) {
        return decoder.build(builder, |_| None);
    }
    let span = settings.get::<usize>("sliding_window")?.filter(|&span| span > 0);
    match settings.get::<&[String]>("layer_types")? {
        Some(kinds) if kinds.len() != decoder.layers => {
            Err(config.corrupt(format_args!("layer_types lists {} of {} layers", kinds.len(), decoder.layers)))
        }
        Some(kinds) => decoder.build(builder, |layer| span.filter(|_| kinds[layer] == "sliding_attention")),
        None => {
            let first_sliding: usize = settings.require("max_window_layers")?;
            decoder.build(builder, |layer| span.filter(|_| layer >= first_sliding))
        }
    }
}
