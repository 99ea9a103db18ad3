//! Kimi-Linear: three layers of Kimi Delta Attention (KDA) for each one of multi-head latent attention, with experts.

use crate::blocks::{Builder, Decoder, FeedForward, KV_HEADS, KimiDelta, LatentAttention, Moe, Name, SharedExpert};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value;

const SHARED_EXPERTS: Name = Name("expert_shared_count", "num_shared_experts");
const ROUTED_SCALE: Name = Name("expert_weights_scale", "routed_scaling_factor");

/// The value of GGUF's `expert_gating_func` for a sigmoid.
const SIGMOID_GATING: usize = 2;

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = Decoder::read(config, Activation::Silu)?;
    if config.size(Name("expert_group_count", "num_expert_group"), Some(1))? > 1 {
        return Err(config.unsupported("experts in groups", "Use another model."));
    }
    let shared_experts = config.size(SHARED_EXPERTS, Some(1))?;
    let scale = config.positive(&config.key(ROUTED_SCALE), None)?;
    let normalize = config.get(super::qwen3::NORM_TOPK_PROB)? != Some(false);
    let mut moe = Moe::read(b, normalize)?;
    moe.routing.sigmoid = true;
    moe.routing.scale = scale;
    moe.shared = Some(SharedExpert { intermediate_size: shared_experts * moe.intermediate_size, has_gate: false });

    let has_experts = |&layer: &usize| b.in_layer(layer, decoder.layers, |b| Moe::is_in_layer(b));
    let leading_dense_layers = (0..decoder.layers).find(has_experts).unwrap_or(decoder.layers);
    b.record_setting(SHARED_EXPERTS, shared_experts);
    b.record_setting(Name::gguf_only("leading_dense_block_count"), leading_dense_layers);
    b.record_setting(Name::gguf_only("expert_gating_func"), SIGMOID_GATING);
    b.record_setting(ROUTED_SCALE, scale);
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
