//! Gemma 3's text model: norms around each block and on each head, and five sliding layers for each full one.
//! EmbeddingGemma is the same, with attention both ways.

use crate::blocks::{Attention, Builder, Decoder, FeedForward, Name, SLIDING_WINDOW, rope};
use crate::error::Result;
use crate::graph::{Activation, Graph};
use crate::source::Value::{self, Bool, Float, Integer};

/// What transformers takes a missing setting to be. The published files leave most of them out.
pub(super) const DEFAULTS: &[(&str, Value)] = &[
    ("hidden_size", Integer(2304)),
    ("intermediate_size", Integer(9216)),
    ("num_hidden_layers", Integer(26)),
    ("num_attention_heads", Integer(8)),
    ("num_key_value_heads", Integer(4)),
    ("head_dim", Integer(256)),
    ("max_position_embeddings", Integer(131_072)),
    ("rms_norm_eps", Float(1e-6)),
    ("tie_word_embeddings", Bool(true)),
    ("query_pre_attn_scalar", Integer(256)),
    ("sliding_window", Integer(4096)),
];

pub(super) const SLIDING_PATTERN: Name = Name("attention.sliding_window_pattern", "sliding_window_pattern");
pub(super) const SLIDING_ROPE_BASE: Name = Name("rope.freq_base_swa", "rope_local_base_freq");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    let b = &mut builder;
    let mut decoder = Decoder::read(config, Activation::Gelu)?.with_post_norms();
    let feed_forward = FeedForward::read(b, None)?;
    decoder.zero_centered_norms = true;
    let attention = Attention::read(b, &decoder, 0)?;
    let scalar = match config.is_gguf {
        false => config.positive("query_pre_attn_scalar", None)?,
        // GGUF has no key for the scalar. It is a head's width in every model but the 27B, which has 62 layers.
        true if decoder.layers == 62 => (decoder.width / attention.layers.heads / attention.layers.group) as f32,
        true => attention.layers.key_width as f32,
    };
    let attention = Attention { qk_norm: true, scale: scalar.sqrt().recip(), ..attention };

    let sliding_window = config.size(SLIDING_WINDOW, None)?;
    // GGUF has either the period of the full layers, or a flag for each layer.
    let flags = config.get::<&[i64]>(SLIDING_PATTERN).ok().flatten();
    let pattern = if flags.is_some() { 6 } else { config.size(SLIDING_PATTERN, Some(6))? };
    let is_sliding = config.layers_of_type("sliding_attention", decoder.layers, |layer| {
        flags.and_then(|flags| flags.get(layer)).map_or((layer + 1) % pattern != 0, |&flag| flag != 0)
    })?;
    let first_full = is_sliding.iter().position(|is_sliding| !is_sliding).unwrap_or(decoder.layers.max(pattern - 1));
    b.record_setting(SLIDING_PATTERN, first_full + 1);
    let base = config.positive(&config.key(SLIDING_ROPE_BASE), Some(1e4))?;
    let full = attention.clone().with_rope(b, rope::Kind::Full { base: 1e6 })?;
    let mut sliding =
        attention.with_rope(b, rope::Kind::Sliding { base })?.with_sliding_window(b, Some(sliding_window));
    if super::is_bidirectional(config) {
        b.keep_no_cache();
        // The setting counts the keys on both sides of a token.
        sliding.layers.sliding_window = Some(sliding_window / 2 + 1);
        sliding.layers.window_is_symmetric = true;
    }
    decoder.build_with_attention(builder, &feed_forward, |layer| if is_sliding[layer] { &sliding } else { &full })
}
