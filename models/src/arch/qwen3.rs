//! Qwen3: a norm on each head of Q and K, and in its MoE, experts in place of the feed-forward block.

use crate::blocks::{Attention, Builder, Mixture, Name};
use crate::error::Result;
use crate::graph::Graph;

pub(super) const NORMALIZE: Name = Name("expert_weights_norm", "norm_topk_prob");

pub(super) fn dense(builder: Builder) -> Result<Graph> {
    build(builder, None)
}

pub(super) fn experts(mut builder: Builder) -> Result<Graph> {
    // GGUF files leave the key out, and every published model normalizes.
    let normalize = builder.config.get(NORMALIZE)?.unwrap_or(builder.config.is_gguf);
    let mixture = Mixture::read(&mut builder, normalize)?;
    build(builder, Some(mixture))
}

fn build(builder: Builder, mixture: Option<Mixture>) -> Result<Graph> {
    super::qwen2::with_windows(builder, mixture, |attention| Attention { head_norms: true, ..attention })
}
