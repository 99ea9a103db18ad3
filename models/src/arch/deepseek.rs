//! DeepSeek V2 and V3, and GLM-4.7-Flash: multi-head latent attention, and shared experts beside the routed ones.

use super::qwen3::NORM_TOPK_PROB;
use crate::blocks::{Builder, Config, Decoder, FeedForward, KV_HEADS, LatentAttention, Moe, Name, SharedExpert};
use crate::error::{Result, quoted};
use crate::graph::{Activation, ExpertGroups, Graph};
use crate::source::Value;

const EXPERTS: Name = Name("expert_count", "num_experts");
const SHARED_EXPERTS: Name = Name("expert_shared_count", "num_shared_experts");
const ROUTED_SCALE: Name = Name("expert_weights_scale", "routed_scaling_factor");
const GROUPS: Name = Name("expert_group_count", "num_expert_group");
const USED_GROUPS: Name = Name("expert_group_used_count", "topk_group");
const GATING: Name = Name("expert_gating_func", "scoring_func");

/// The values of GGUF's `expert_gating_func`.
const SOFTMAX_GATING: usize = 1;
const SIGMOID_GATING: usize = 2;

/// How a router's scores become the experts' weights.
#[derive(Clone, Copy)]
pub(super) struct Gating {
    pub sigmoid: bool,
    pub normalize: bool,
}

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    // llama.cpp's converter writes Mistral Large 3 as this architecture.
    if config.get::<f32>(Name::gguf_only("attention.temperature_scale"))?.is_some_and(|scale| scale != 0.0) {
        return Err(config.unsupported("attention.temperature_scale with latent attention", "Use another model."));
    }
    let decoder = Decoder::read(config, Activation::Silu)?;
    let attention = LatentAttention::read(b)?.with_rope(b)?;
    b.record_setting(KV_HEADS, 1);
    let mut moe = None;
    if config.get::<usize>(EXPERTS)?.unwrap_or(0) > 0 {
        let gating = read_gating(b, &decoder)?;
        moe = Some(read_experts(b, &decoder, gating, 0)?);
    }
    let feed_forward = FeedForward::read(b, moe)?;
    decoder.build(builder, &feed_forward, |b, _, x| attention.build(b, x))
}

fn read_gating(b: &mut Builder, decoder: &Decoder) -> Result<Gating> {
    let config = b.config;
    let normalize = config.get(NORM_TOPK_PROB)?;
    if config.is_gguf {
        let sigmoid = match config.get::<usize>(GATING)? {
            Some(SOFTMAX_GATING) => false,
            Some(SIGMOID_GATING) => true,
            // Files of V2 and the first of GLM have no such key. Only a router with a sigmoid has biases.
            None | Some(0) => b.in_layer(decoder.layers - 1, decoder.layers, |b| Moe::has_router_biases(b)),
            Some(other) => {
                return Err(config.unsupported(format_args!("expert_gating_func {other}"), "Use another model."));
            }
        };
        return Ok(Gating { sigmoid, normalize: normalize == Some(true) });
    }
    let sigmoid = config.architecture != "deepseek_v2";
    let methods: &[&str] = if sigmoid { &["noaux_tc"] } else { &["greedy", "group_limited_greedy"] };
    config.check_choice(Name::transformers_only("topk_method"), methods)?;
    config.check_choice(GATING, &[if sigmoid { "sigmoid" } else { "softmax" }])?;
    // DeepSeek's own code, transformers and llama.cpp each do something else with it, and no published V2 has it.
    if !sigmoid && normalize == Some(true) {
        return Err(
            config.unsupported(format_args!("norm_topk_prob in {}", quoted(config.architecture)), "Use another model.")
        );
    }
    Ok(Gating { sigmoid, normalize: normalize.unwrap_or(sigmoid) })
}

/// The experts of DeepSeek, which Kimi-Linear has too. `default_shared` is the number of shared experts where the settings
/// give none.
pub(super) fn read_experts(b: &mut Builder, decoder: &Decoder, gating: Gating, default_shared: usize) -> Result<Moe> {
    let config = b.config;
    let mut moe = Moe::read(b, gating.normalize)?;
    moe.routing.sigmoid = gating.sigmoid;
    moe.routing.scale = config.positive(&config.key(ROUTED_SCALE), Some(1.0))?;
    moe.routing.groups = read_groups(config, &moe)?;
    let mut shared_experts = 0;
    if config.get(SHARED_EXPERTS)?.unwrap_or(default_shared) > 0 {
        shared_experts = config.size(SHARED_EXPERTS, Some(default_shared))?;
        moe.shared = Some(SharedExpert { intermediate_size: shared_experts * moe.intermediate_size, has_gate: false });
    }

    let has_experts = |&layer: &usize| b.in_layer(layer, decoder.layers, |b| Moe::is_in_layer(b));
    let leading_dense_layers = (0..decoder.layers).find(has_experts).unwrap_or(decoder.layers);
    b.record_setting(SHARED_EXPERTS, shared_experts);
    b.record_setting(Name::gguf_only("leading_dense_block_count"), leading_dense_layers);
    b.record_setting(GATING, if gating.sigmoid { SIGMOID_GATING } else { SOFTMAX_GATING });
    b.record_setting(NORM_TOPK_PROB, Value::Bool(gating.normalize));
    b.record_setting(ROUTED_SCALE, moe.routing.scale);
    if let Some(groups) = moe.routing.groups {
        b.record_sizes([(GROUPS, groups.count), (USED_GROUPS, groups.used)]);
    }
    Ok(moe)
}

/// None if a token may choose among all experts.
fn read_groups(config: Config, moe: &Moe) -> Result<Option<ExpertGroups>> {
    let count = config.get::<usize>(GROUPS)?.unwrap_or(1);
    if count <= 1 || config.get(Name::transformers_only("topk_method"))? == Some("greedy") {
        return Ok(None);
    }
    let used = config.size(USED_GROUPS, None)?;
    if used >= count {
        return Ok(None);
    }
    let group_len = moe.routing.count / count;
    if count > ExpertGroups::MAX
        || count * group_len != moe.routing.count
        || group_len < 2
        || used * group_len < moe.routing.used
    {
        let what = format_args!("{} of {} experts from {used} of {count} groups", moe.routing.used, moe.routing.count);
        let way_out = format_args!("It takes up to {} equal groups of two or more.", ExpertGroups::MAX);
        return Err(config.unsupported(what, way_out));
    }
    Ok(Some(ExpertGroups { count, used }))
}
