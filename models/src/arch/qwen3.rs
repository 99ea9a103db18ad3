//! Qwen3: a norm on each head of Q and K, and in its MoE, experts in place of the feed-forward block.

use crate::blocks::{Builder, Decoder, Mixture, Name};
use crate::error::Result;
use crate::graph::{Activation, Graph};

pub(super) fn dense(builder: Builder) -> Result<Graph> {
    build(builder, None)
}

pub(super) fn experts(builder: Builder) -> Result<Graph> {
    let config = builder.config;
    // GGUF has no key for it, and every published model does.
    let normalize = config.get(Name("expert_weights_norm", "norm_topk_prob"))?.unwrap_or(config.is_gguf);
    build(builder, Some(Mixture::read(config, normalize)?))
}

fn build(builder: Builder, mixture: Option<Mixture>) -> Result<Graph> {
    let mut decoder = Decoder::with_experts(builder.config, Activation::Silu, mixture)?;
    decoder.head_norms = true;
    super::qwen2::with_windows(builder, &decoder)
}
