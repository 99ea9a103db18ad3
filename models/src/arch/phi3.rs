//! Phi-3 and Phi-4: a llama whose projections are fused, with LongRoPE in the models that have a long context.

use crate::blocks::{Attention, Builder, CONTEXT_LENGTH, Decoder, FeedForward, SLIDING_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let decoder = Decoder::read(config, Activation::Silu)?;
    let feed_forward = FeedForward { fused_gate_up: true, ..FeedForward::read(b, None)? };
    // GGUF has 0 for no sliding window, and some models have one that is longer than their context.
    let context_length = config.size(CONTEXT_LENGTH, None)?;
    let sliding_window = config.get(SLIDING_WINDOW)?.filter(|keys| (1..context_length).contains(keys));
    let attention = Attention::read(b, &decoder, 0)?.with_rope(b, rope::Kind::MaybeLong)?;
    let attention = Attention { fused_qkv: true, ..attention.with_sliding_window(b, sliding_window) };
    decoder.build_with_attention(builder, &feed_forward, |_| &attention)
}
