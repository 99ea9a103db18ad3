//! Qwen3: a norm on each head of Q and K, and in its MoE, experts in place of the feed-forward block.

use crate::blocks::{Attention, Builder, Moe, Name};
use crate::error::Result;
use crate::graph::Graph;

pub(super) const NORM_TOPK_PROB: Name = Name("expert_weights_norm", "norm_topk_prob");

pub(super) fn dense(builder: Builder) -> Result<Graph> {
    build(builder, None)
}

pub(super) fn experts(mut builder: Builder) -> Result<Graph> {
    // GGUF files leave the key out, and every published model normalizes.
    let normalize = builder.config.get(NORM_TOPK_PROB)?.unwrap_or(builder.config.is_gguf);
    let moe = Moe::read(&mut builder, normalize)?;
    build(builder, Some(moe))
}

fn build(builder: Builder, moe: Option<Moe>) -> Result<Graph> {
    super::qwen2::build_decoder(builder, moe, |attention| Attention { qk_norm: true, ..attention })
}
