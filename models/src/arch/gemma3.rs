//! Gemma 3's text model: norms around each block and on each head, and five sliding layers for each full one.

use crate::blocks::{Builder, Decoder, Name, SLIDING_WINDOW, rope};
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

const PATTERN: Name = Name("attention.sliding_window_pattern", "sliding_window_pattern");
const LOCAL_BASE: Name = Name("rope.freq_base_swa", "rope_local_base_freq");
const SOFT_CAP: Name = Name("final_logit_softcapping", "final_logit_softcapping");
const BOTH_WAYS: Name = Name("", "use_bidirectional_attention");

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let config = builder.config;
    if config.get::<f32>(SOFT_CAP)?.is_some_and(|cap| cap > 0.0) || config.get(BOTH_WAYS)? == Some(true) {
        return Err(config.unsupported("soft-capped logits or attention both ways", "Use a Gemma 3 chat model."));
    }
    let mut decoder = Decoder::read(config, Activation::Gelu)?;
    (decoder.head_norms, decoder.outer_norms, decoder.norms_from_one) = (true, true, true);
    decoder.embedding_scale = (decoder.width as f32).sqrt();
    let scalar = match config.is_gguf {
        false => config.positive("query_pre_attn_scalar", None)?,
        // GGUF has no key for it. Only the 27B's is not a head's width.
        true if decoder.layers == 62 => (decoder.width / decoder.heads) as f32,
        true => decoder.key_width as f32,
    };
    decoder.scale = scalar.sqrt().recip();

    let (span, pattern) = (config.size(SLIDING_WINDOW, None)?, config.size(PATTERN, Some(6))?);
    let slides = decoder.sliding_layers(config, |layer| (layer + 1) % pattern != 0)?;
    let local_base = config.positive(&config.key(LOCAL_BASE), Some(1e4))?;
    let first_full = (0..decoder.layers).find(|&layer| !slides(layer));
    builder.note(PATTERN, first_full.unwrap_or(decoder.layers.max(pattern - 1)) + 1);
    let ropes = vec![
        rope::read(&mut builder, &decoder, rope::Kind::Full { base: 1e6 })?,
        rope::read(&mut builder, &decoder, rope::Kind::Sliding { base: local_base })?,
    ];
    decoder.build_with(builder, ropes, |layer| (slides(layer).then_some(span), slides(layer).into()))
}
