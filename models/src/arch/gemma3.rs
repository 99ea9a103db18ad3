//! Gemma 3's text model: norms around each block and on each head, and five sliding layers for each full one.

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

pub(super) const PATTERN: Name = Name("attention.sliding_window_pattern", "sliding_window_pattern");
pub(super) const LOCAL_BASE: Name = Name("rope.freq_base_swa", "rope_local_base_freq");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let (config, b) = (builder.config, &mut builder);
    if config.get(Name("", "use_bidirectional_attention"))? == Some(true) {
        return Err(config.unsupported("attention both ways", "Use a Gemma 3 chat model."));
    }
    let (mut decoder, feed_forward) =
        (Decoder::read(config, Activation::Gelu)?.with_outer_norms(), FeedForward::read(b, None)?);
    decoder.norms_from_one = true;
    let attention = Attention::read(b, &decoder, 0)?;
    let scalar = match config.is_gguf {
        false => config.positive("query_pre_attn_scalar", None)?,
        // GGUF has no key for it. Only the 27B's is not a head's width.
        true if decoder.layers == 62 => (decoder.width / attention.layers.heads / attention.layers.group) as f32,
        true => attention.layers.key_width as f32,
    };
    let attention = Attention { head_norms: true, scale: scalar.sqrt().recip(), ..attention };

    let (sliding_window, pattern) = (config.size(SLIDING_WINDOW, None)?, config.size(PATTERN, Some(6))?);
    let slides = config.layers_of("sliding_attention", decoder.layers, |layer| (layer + 1) % pattern != 0)?;
    b.note(PATTERN, slides.iter().position(|slides| !slides).unwrap_or(decoder.layers.max(pattern - 1)) + 1);
    let base = config.positive(&config.key(LOCAL_BASE), Some(1e4))?;
    let full = attention.clone().rotated(b, rope::Kind::Full { base: 1e6 })?;
    let sliding = attention.rotated(b, rope::Kind::Sliding { base })?.sliding(b, Some(sliding_window));
    decoder.with_attention(builder, &feed_forward, |layer| if slides[layer] { &sliding } else { &full })
}
