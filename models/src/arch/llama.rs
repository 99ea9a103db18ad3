//! Llama 2 and 3, SmolLM2 and Mistral.

use crate::blocks::{Attention, Bias, Builder, Config, Decoder, FeedForward, SLIDING_WINDOW, TRAINED_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph, Pairing};

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    let (decoder, mut feed_forward) = (Decoder::read(config, Activation::Silu)?, FeedForward::read(b, None)?);
    let mut attention =
        Attention::read(b, &decoder, 0)?.rotated(b, rope::Kind::Only)?.sliding(b, sliding_window(config)?);
    attention.layers.rope.pairing = Pairing::Adjacent;
    if config.metadata.get("attention_bias")? == Some(true) {
        (attention.qkv_bias, attention.output_bias) = (Bias::Required, Bias::Required);
    }
    if config.metadata.get("mlp_bias")? == Some(true) {
        feed_forward.bias = Bias::Required;
    }
    decoder.with_attention(builder, &feed_forward, |_| &attention)
}

fn sliding_window(config: Config) -> Result<Option<usize>> {
    let sliding_window = match (config.is_gguf, config.architecture) {
        // transformers' Llama ignores the setting, and its Mistral has a window unless the setting is null.
        (false, "llama") => None,
        (false, _) if config.metadata.value(SLIDING_WINDOW.1).is_none() => Some(4096),
        _ => config.get(SLIDING_WINDOW)?,
    };
    let trained = config.size(TRAINED_WINDOW, None)?;
    Ok(sliding_window.filter(|sliding_window| (1..trained).contains(sliding_window)))
}
