//! The language model of Qwen3-VL and its MoE: Qwen3 with M-RoPE, whose first layers take in more of an image
//! (DeepStack).

use crate::blocks::{Attention, Builder, Decoder, FeedForward, Moe, Name, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};

const DEEPSTACK_COUNT: Name = Name::gguf_only("n_deepstack_layers");
/// The vision encoder's layers that give those parts. Of GGUF files, only Ollama's have the key.
pub(super) const DEEPSTACK_LAYERS: Name =
    Name("vision.deepstack_visual_indexes", "vision_config.deepstack_visual_indexes");

pub(super) fn dense(builder: Builder) -> Result<Graph> {
    build(builder, None)
}

pub(super) fn experts(mut builder: Builder) -> Result<Graph> {
    let moe = Moe::read(&mut builder, true)?;
    build(builder, Some(moe))
}

fn build(mut builder: Builder, moe: Option<Moe>) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let mut decoder = Decoder::read(config, Activation::Silu)?;
    let listed = config.get::<&[i64]>(DEEPSTACK_LAYERS)?.unwrap_or_default();
    decoder.deepstack_layers = config.get(DEEPSTACK_COUNT)?.unwrap_or(listed.len());
    if decoder.deepstack_layers >= decoder.layers {
        return Err(config.corrupt(format_args!("its {} layers cannot all take in an image", decoder.layers)));
    }
    b.record_setting(DEEPSTACK_COUNT, decoder.deepstack_layers);
    let feed_forward = FeedForward::read(b, moe)?;

    let mut attention = Attention::read(b, &decoder, 0)?.with_rope(b, rope::Kind::Uniform)?;
    attention.qk_norm = true;
    let rope = &mut attention.layers.rope;
    rope.axes = rope::interleaved_axes(b, rope.frequencies.len(), [24, 20, 20]);
    decoder.build_with_attention(builder, &feed_forward, |_| &attention)
}
