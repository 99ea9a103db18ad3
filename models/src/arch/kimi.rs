//! Kimi-Linear: three layers of Kimi Delta Attention (KDA) for each one of multi-head latent attention, with experts.

use super::deepseek::{Gating, read_experts};
use crate::blocks::{Builder, Decoder, FeedForward, KV_HEADS, KimiDelta, LatentAttention, Name};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value;

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = Decoder::read(config, Activation::Silu)?;
    let normalize = config.get(super::qwen3::NORM_TOPK_PROB)? != Some(false);
    let moe = read_experts(b, &decoder, Gating { sigmoid: true, normalize }, 1)?;
    let feed_forward = FeedForward::read(b, Some(moe))?;
    let delta = KimiDelta::read(b)?;
    let latent = LatentAttention::read(b)?;

    // GGUF marks a KDA layer by giving it 0 KV heads. The published config lists the KDA layers, counted from 1.
    let listed = config.get::<&[i64]>(Name(KV_HEADS.gguf(), "linear_attn_config.kda_layers"))?.unwrap_or_default();
    let is_linear = config.layers_of_type("linear_attention", decoder.layers, |layer| match config.is_gguf {
        true => listed.get(layer) == Some(&0),
        false => listed.contains(&(layer as i64 + 1)),
    })?;
    b.record_setting(KV_HEADS, Value::from_iter(is_linear.iter().map(|is_linear| usize::from(!is_linear))));
    decoder.build(builder, &feed_forward, |b, layer, x| {
        if is_linear[layer] { delta.build(b, &decoder, x) } else { latent.build(b, x) }
    })
}
