//! Llama 2 and 3, SmolLM2 and Mistral.

use crate::blocks::{Attention, Bias, Builder, CONTEXT_LENGTH, Config, Decoder, FeedForward, SLIDING_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph, Pairing};

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = Decoder::read(config, Activation::Silu)?;
    let mut feed_forward = FeedForward::read(b, None)?;
    let attention = Attention::read(b, &decoder, 0)?.with_rope(b, rope::Kind::Uniform)?;
    let mut attention = attention.with_sliding_window(b, sliding_window(config)?);
    attention.layers.rope.pairing = Pairing::Adjacent;
    if config.metadata.get("attention_bias")? == Some(true) {
        attention.qkv_bias = Bias::Required;
        attention.output_bias = Bias::Required;
    }
    if config.metadata.get("mlp_bias")? == Some(true) {
        feed_forward.bias = Bias::Required;
    }
    decoder.build_with_attention(builder, &feed_forward, |_| &attention)
}

fn sliding_window(config: Config) -> Result<Option<usize>> {
    let sliding_window = match (config.is_gguf, config.architecture) {
        // transformers' Llama ignores the setting, and its Mistral has a window unless the setting is null.
        (false, "llama") => None,
        (false, _) if config.metadata.value(SLIDING_WINDOW.transformers()).is_none() => Some(4096),
        _ => config.get(SLIDING_WINDOW)?,
    };
    let context_length = config.size(CONTEXT_LENGTH, None)?;
    Ok(sliding_window.filter(|sliding_window| (1..context_length).contains(sliding_window)))
}
