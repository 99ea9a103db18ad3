//! Llama 2 and 3, SmolLM2 and Mistral.

use crate::blocks::{Bias, Builder, Config, Decoder, SLIDING_WINDOW};
use crate::error::Result;
use crate::graph::{Activation, Graph, Pairing};

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let mut decoder = Decoder::read(config, Activation::Silu)?;
    builder.reordered_heads = Some(decoder.key_width).filter(|width| width.is_multiple_of(2));
    if config.is_gguf {
        decoder.pairing = Pairing::Adjacent;
    }
    if config.metadata.get("attention_bias")? == Some(true) {
        (decoder.qkv_bias, decoder.attention_output_bias) = (Bias::Required, Bias::Required);
    }
    if config.metadata.get("mlp_bias")? == Some(true) {
        decoder.feed_forward_bias = Bias::Required;
    }
    let span = sliding_window(config)?;
    decoder.build(builder, |_| span)
}

fn sliding_window(config: Config) -> Result<Option<usize>> {
    let span = match (config.is_gguf, config.architecture) {
        // transformers' Llama ignores the setting, and its Mistral has a window unless the setting is null.
        (false, "llama") => None,
        (false, _) if config.metadata.value(SLIDING_WINDOW.1).is_none() => Some(4096),
        _ => config.get(SLIDING_WINDOW)?,
    };
    Ok(span.filter(|&span| span > 0))
}
