//! Llama 2 and 3, SmolLM2 and Mistral. Ministral 3 also has an attention temperature.

use crate::blocks::{
    Attention, Bias, Builder, CONTEXT_LENGTH, Config, Decoder, FeedForward, Name, SLIDING_WINDOW, rope,
};
use crate::error::Result;
use crate::graph::{Activation, Graph, Pairing, Temperature};
use crate::source::Value;

pub(super) const MINISTRAL_DEFAULTS: &[(&str, Value)] = &[("head_dim", Value::Integer(128))];

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = Decoder::read(config, Activation::Silu)?;
    let mut feed_forward = FeedForward::read(b, None)?;
    let attention = Attention::read(b, &decoder, 0)?.with_rope(b, rope::Kind::Uniform)?;
    let mut attention = attention.with_sliding_window(b, sliding_window(config)?);
    attention.layers.rope.pairing = Pairing::Adjacent;
    if super::gguf_name(config.architecture) == "mistral3" {
        attention.layers.temperature = read_temperature(b)?;
    }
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
        (false, "mistral") if config.metadata.value(SLIDING_WINDOW.transformers()).is_none() => Some(4096),
        _ => config.get(SLIDING_WINDOW)?,
    };
    let context_length = config.size(CONTEXT_LENGTH, None)?;
    Ok(sliding_window.filter(|sliding_window| (1..context_length).contains(sliding_window)))
}

fn read_temperature(b: &mut Builder) -> Result<Option<Temperature>> {
    const BETA: Name = Name::gguf_only("attention.temperature_scale");
    const PERIOD: Name = Name::gguf_only("rope.scaling.original_context_length");
    let config = b.config;
    let section = rope::common_section(config);
    let key = |name: Name, field: &str| if config.is_gguf { config.key(name) } else { format!("{section}.{field}") };
    let beta = config.metadata.get::<f32>(&key(BETA, "llama_4_scaling_beta"))?;
    let Some(beta) = beta.filter(|&beta| beta != 0.0) else { return Ok(None) };
    let period = config.size_at(&key(PERIOD, "original_max_position_embeddings"), None)?;
    b.record_setting(BETA, beta);
    b.record_setting(PERIOD, period);
    Ok(Some(Temperature { beta, period }))
}
