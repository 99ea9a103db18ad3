//! Kimi-Linear: three layers of a finely gated delta rule for each one of latent attention, with experts.

use crate::blocks::{Builder, Decoder, FeedForward, KV_HEADS, KimiDelta, Latent, Mixture, Name};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value;

const SHARED: Name = Name("expert_shared_count", "num_shared_experts");
const SCALE: Name = Name("expert_weights_scale", "routed_scaling_factor");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    let decoder = Decoder::read(config, Activation::Silu)?;
    if config.size(Name("expert_group_count", "num_expert_group"), Some(1))? > 1 {
        return Err(config.unsupported("experts in groups", "Use another model."));
    }
    let (shared, scale) = (config.size(SHARED, Some(1))?, config.positive(&config.key(SCALE), None)?);
    let mut mixture = Mixture::read(b, config.get(super::qwen3::NORMALIZE)? != Some(false))?;
    (mixture.routing.sigmoid, mixture.routing.scale, mixture.shared) =
        (true, scale, Some((shared * mixture.inner_width, false)));
    let dense = (0..decoder.layers)
        .take_while(|&layer| !b.in_layer(layer, decoder.layers, |b| Mixture::is_in_layer(b)))
        .count();
    // 2 is the sigmoid.
    b.note_sizes([
        (SHARED, shared),
        (Name("leading_dense_block_count", ""), dense),
        (Name("expert_gating_func", ""), 2),
    ]);
    b.note(SCALE, scale);
    let (feed_forward, delta, latent) = (FeedForward::read(b, Some(mixture))?, KimiDelta::read(b)?, Latent::read(b)?);

    // GGUF marks them with no heads, and the published config counts layers from 1.
    let listed = config.get::<&[i64]>(Name(KV_HEADS.0, "linear_attn_config.kda_layers"))?.unwrap_or_default();
    let linear = config.layers_of("linear_attention", decoder.layers, |layer| match config.is_gguf {
        true => listed.get(layer) == Some(&0),
        false => listed.contains(&(layer as i64 + 1)),
    })?;
    b.note(KV_HEADS, Value::from_iter(linear.iter().map(|linear| usize::from(!linear))));
    decoder.build(
        builder,
        &feed_forward,
        |b, layer, x| if linear[layer] { delta.build(b, &decoder, x) } else { latent.build(b, x) },
    )
}
