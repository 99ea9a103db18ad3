//! LongRoPE, which divides each frequency by a factor of its own. It has one set of factors for windows up to the length
//! that the model was first trained with, and another for longer ones.

use super::rope::{ScaledRope, checked, common_section, unscaled};
use super::{Builder, CONTEXT_LENGTH, Name};
use crate::error::Result;
use crate::graph::{LongRope, Pairing, Rope};
use crate::source::Value;

const SHORT_FACTORS: Name = Name("rope_factors_short", "short_factor");
const LONG_FACTORS: Name = Name("rope_factors_long", "long_factor");
const BASE: Name = Name("rope.freq_base", "rope_theta");
const ROTATED: Name = Name::gguf_only("rope.dimension_count");
const ORIGINAL_WINDOW: Name = Name("rope.scaling.original_context_length", "original_max_position_embeddings");
const ATTENTION_FACTOR: Name = Name("rope.scaling.attn_factor", "attention_factor");

/// A setting's full key. In a `config.json`, it may be in RoPE's section or beside it.
fn key(b: &Builder, name: Name) -> String {
    let in_section = format!("{}.{}", common_section(b.config), name.transformers());
    if b.config.metadata.value(&in_section).is_some() { in_section } else { b.config.key(name) }
}

pub(super) fn is_used(b: &Builder) -> bool {
    match b.config.is_gguf {
        true => b.stored_rows(LONG_FACTORS).is_some_and(|factors| factors > 0),
        false => b.config.metadata.value(&key(b, LONG_FACTORS)).is_some(),
    }
}

/// Ollama writes both lists of factors, empty, for a model that has none.
pub(super) fn allow_empty_factors(b: &mut Builder) {
    for factors in [SHORT_FACTORS, LONG_FACTORS] {
        if b.stored_rows(factors) == Some(0) {
            b.allow_unused(factors);
        }
    }
}

pub(super) fn read(b: &mut Builder, head_width: usize) -> Result<ScaledRope> {
    let config = b.config;
    let base = config.positive(&key(b, BASE), Some(1e4))?;
    let rotary_factor = config.positive(&key(b, Name::transformers_only("partial_rotary_factor")), Some(1.0))?;
    let rotated = config.size(ROTATED, Some((head_width as f32 * rotary_factor) as usize))?;
    let original_window = config.size_at(&key(b, ORIGINAL_WINDOW), None)?;
    let stretch = config.size(CONTEXT_LENGTH, None)? as f32 / original_window as f32;
    let stretch = config.positive(&key(b, Name::transformers_only("factor")), Some(stretch))?.max(1.0);
    let usual_factor = (1.0 + libm::log(stretch.into()) / libm::log(original_window.max(2) as f64)).sqrt();
    let attention_factor = config.positive(&key(b, ATTENTION_FACTOR), Some(usual_factor as f32))?;
    b.record_setting(BASE, base);
    b.record_sizes([(ROTATED, rotated), (ORIGINAL_WINDOW, original_window)]);
    b.record_setting(ATTENTION_FACTOR, attention_factor);

    let mut frequencies = |name| {
        let plain = unscaled(config, base, rotated, head_width)?;
        let factors = read_factors(b, name, rotated / 2)?;
        checked(config, plain.zip(factors).map(|(frequency, factor)| frequency / f64::from(factor)))
    };
    let mut rope = Rope::new(Pairing::Halves, frequencies(SHORT_FACTORS)?);
    rope.long = Some(LongRope { original_window, frequencies: frequencies(LONG_FACTORS)? });
    Ok(ScaledRope { rope, rotated_gain: attention_factor * attention_factor, score_gain: 1.0 })
}

fn read_factors(b: &mut Builder, name: Name, pairs: usize) -> Result<Vec<f32>> {
    if b.config.is_gguf {
        return b.read_vector(name, pairs);
    }
    let key = key(b, name);
    let factors = match b.config.metadata.value(&key) {
        Some(Value::Floats(factors)) if factors.len() == pairs => factors.clone(),
        Some(Value::Integers(factors)) if factors.len() == pairs => {
            factors.iter().map(|&factor| factor as f32).collect()
        }
        _ => return Err(b.config.corrupt(format_args!("{key} is not a list of {pairs} numbers"))),
    };
    b.record.constants.push((format!("{}.weight", name.gguf()), factors.clone()));
    Ok(factors)
}
