//! The rotary frequencies, with the model's scaling folded in.

use std::f64::consts::TAU;

use super::{Builder, Config, Name};
use crate::error::{Error, Result, quoted};

use crate::source::Value;

/// What transformers and GGUF both take a missing base to be.
const DEFAULT_BASE: f32 = 10_000.0;

const FULL: &str = "rope_parameters.full_attention";
const SLIDING: &str = "rope_parameters.sliding_attention";

/// GGUF stores Llama 3's scaling as one divisor for each pair.
const DIVISORS: Name = Name("rope_freqs", "");
/// The divisor of a pair that does not turn.
const STILL: f32 = 1e30;

/// Which of a model's layers a rotation is for, and its base where the settings give none.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Only,
    /// Only this share of a head turns, unless the settings name another.
    Partial {
        share: f32,
    },
    Full {
        base: f32,
    },
    /// Unscaled, unless it has settings of its own.
    Sliding {
        base: f32,
    },
}

/// Also returns what its scaling multiplies the rotated part of an attention score by.
pub(super) fn read(builder: &mut Builder, head_width: usize, kind: Kind) -> Result<(Vec<f32>, f32)> {
    let config = builder.config;
    let has = |section: &str| config.metadata.value(section).is_some();
    // transformers 5 writes `rope_parameters`; 4 wrote `rope_scaling`, which wins in a file that has both.
    let old = config.metadata.keys().any(|key| key.starts_with("rope_scaling."));
    let shared = if old { "rope_scaling" } else { "rope_parameters" };
    let (frequencies, gain) = match kind {
        Kind::Sliding { base } if has(SLIDING) => from_json(builder, head_width, SLIDING, base, None)?,
        Kind::Sliding { base } => {
            builder.note(Name("rope.freq_base_swa", ""), base);
            (unscaled(config, base, head_width, head_width)?.collect(), 1.0)
        }
        Kind::Full { base } if config.is_gguf => from_gguf(builder, head_width, base)?,
        Kind::Full { base } => {
            from_json(builder, head_width, if has(FULL) && !old { FULL } else { shared }, base, None)?
        }
        Kind::Only | Kind::Partial { .. } if config.is_gguf => from_gguf(builder, head_width, DEFAULT_BASE)?,
        Kind::Only => from_json(builder, head_width, shared, DEFAULT_BASE, None)?,
        Kind::Partial { share } => from_json(builder, head_width, shared, DEFAULT_BASE, Some(share))?,
    };
    let frequencies: Vec<f32> = frequencies.into_iter().map(|frequency| frequency as f32).collect();
    if !frequencies.iter().all(|&frequency| frequency.is_finite() && frequency >= 0.0) {
        return Err(config.corrupt("its RoPE settings give a negative or infinite frequency"));
    }
    Ok((frequencies, gain.powi(2) as f32))
}

/// The frequencies, and a factor on the rotated part of both queries and keys.
type Scaled = (Vec<f64>, f64);

/// YaRN: a pair that turns over `fast` times in the original window is kept, one that turns under `slow` times slows by
/// `factor`, and those between blend by their index.
struct Yarn {
    base: f64,
    factor: f64,
    window: f64,
    fast: f64,
    slow: f64,
    /// Whether the blend begins and ends on whole pairs.
    whole: bool,
}

impl Yarn {
    fn gain(&self, weight: f64) -> f64 {
        0.1 * weight * self.factor.max(1.0).ln() + 1.0
    }

    fn scale(&self, frequencies: impl Iterator<Item = f64>, width: usize) -> Vec<f64> {
        let pair = |turns: f64| width as f64 * (self.window / (turns * TAU)).ln() / (2.0 * self.base.ln());
        let (low, high) = if self.whole {
            (pair(self.fast).floor(), pair(self.slow).ceil())
        } else {
            (pair(self.fast), pair(self.slow))
        };
        let (low, high) = (low.max(0.0), high.min(width as f64 - 1.0));
        let slowed = |pair: usize| ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
        frequencies
            .enumerate()
            .map(|(pair, frequency)| frequency * (1.0 - slowed(pair) + slowed(pair) / self.factor))
            .collect()
    }
}

fn unscaled(config: Config, base: f32, rotated: usize, head_width: usize) -> Result<impl Iterator<Item = f64> + use<>> {
    if !rotated.is_multiple_of(2) || rotated > head_width {
        return Err(config.corrupt(format_args!("RoPE cannot turn {rotated} elements of a head of {head_width}")));
    }
    Ok((0..rotated / 2).map(move |pair| f64::from(base).powf(-2.0 * pair as f64 / rotated as f64)))
}

fn unsupported(config: Config, kind: &str) -> Error {
    let way_out =
        "Use a version of the model with no RoPE scaling, or with the linear, llama3, proportional or yarn kind.";
    config.unsupported(format_args!("RoPE scaling of type {}", quoted(kind)), way_out)
}

fn from_gguf(builder: &mut Builder, head_width: usize, base: f32) -> Result<Scaled> {
    let config = builder.config;
    let name = |key| Name(key, "");
    let base = config.positive(&config.key(name("rope.freq_base")), Some(base))?;
    let rotated = config.size(name("rope.dimension_count"), Some(head_width))?;
    let frequencies = unscaled(config, base, rotated, head_width)?;
    let factor = match config.get(name("rope.scaling.type"))? {
        Some("none") => None,
        None | Some("linear") => config.get(name("rope.scaling.factor"))?.or(config.get(name("rope.scale_linear"))?),
        Some("yarn") => {
            let number = |key, absent| config.positive(&config.key(name(key)), absent).map(f64::from);
            let yarn = Yarn {
                base: base.into(),
                factor: number("rope.scaling.factor", None)?,
                window: number("rope.scaling.original_context_length", None)?,
                fast: number("rope.scaling.yarn_beta_fast", Some(32.0))?,
                slow: number("rope.scaling.yarn_beta_slow", Some(1.0))?,
                whole: true,
            };
            return Ok((
                yarn.scale(frequencies, rotated),
                yarn.gain(1.0) * number("rope.scaling.attn_factor", Some(1.0))?,
            ));
        }
        Some(other) => return Err(unsupported(config, other)),
    };
    // GGUF writes 0 for no factor.
    let factor = f64::from(factor.filter(|&factor: &f32| factor != 0.0).unwrap_or(1.0));
    let divisors = match builder.shape(DIVISORS, "weight") {
        Some(_) => builder.constants(DIVISORS, rotated / 2)?,
        None => vec![1.0; rotated / 2],
    };
    Ok((frequencies.zip(divisors).map(|(frequency, divisor)| frequency / factor / f64::from(divisor)).collect(), 1.0))
}

/// GGUF has divisors only for the layers that see everything.
fn note_divisors(builder: &mut Builder, section: &str, divisors: &[f32]) {
    if section != SLIDING {
        builder.notes.constants.push((format!("{}.weight", DIVISORS.0), divisors.to_vec()));
    }
}

fn from_json(
    builder: &mut Builder,
    head_width: usize,
    section: &str,
    base: f32,
    partial: Option<f32>,
) -> Result<Scaled> {
    let config = builder.config;
    let (settings, key) = (config.metadata, |field: &str| format!("{section}.{field}"));
    let number = |field: &str| config.positive(&key(field), None).map(f64::from);

    let kind = settings.get(&key("rope_type"))?.or(settings.get(&key("type"))?);
    let share = settings
        .get(&key("partial_rotary_factor"))?
        .or(settings.get("partial_rotary_factor")?)
        .or(partial)
        .unwrap_or(1.0);
    if share != 1.0 && partial.is_none() && kind != Some("proportional") {
        return Err(config.unsupported("partial_rotary_factor in this architecture", "Use another model."));
    }
    let outer_base = settings.get("rope_theta")?.or(settings.get("rope_parameters.rope_theta")?);
    let base = config.positive(&key("rope_theta"), outer_base.or(Some(base)))?;
    let turning = (head_width as f32 * share) as usize;
    let rotated = if kind == Some("proportional") { head_width } else { turning };
    let frequencies = unscaled(config, base, rotated, head_width)?;
    let names = if section == SLIDING {
        ["rope.freq_base_swa", "rope.dimension_count_swa"]
    } else {
        ["rope.freq_base", "rope.dimension_count"]
    };
    builder.note(Name(names[0], ""), base);
    builder.note(Name(names[1], ""), rotated);
    if let Some(kind @ ("linear" | "yarn")) = kind {
        builder.note(Name("rope.scaling.type", ""), Value::Text(kind.into()));
        builder.note(Name("rope.scaling.factor", ""), number("factor")? as f32);
    }
    match kind {
        None if settings.get::<f32>(&key("factor"))?.is_some() => {
            Err(config.corrupt(format_args!("it has {} but no {}", key("factor"), key("rope_type"))))
        }
        None | Some("default") => Ok((frequencies.collect(), 1.0)),
        Some("linear") => {
            let factor = number("factor")?;
            Ok((frequencies.map(|frequency| frequency / factor).collect(), 1.0))
        }
        Some("proportional") => {
            let factor = config.positive(&key("factor"), Some(1.0))?;
            let divisors = Vec::from_iter((0..rotated / 2).map(|pair| if pair < turning / 2 { factor } else { STILL }));
            note_divisors(builder, section, &divisors);
            Ok((frequencies.zip(divisors).map(|(frequency, divisor)| frequency / f64::from(divisor)).collect(), 1.0))
        }
        Some("llama3") => {
            let (factor, window) = (number("factor")?, number("original_max_position_embeddings")?);
            let (low, high) = (number("low_freq_factor")?, number("high_freq_factor")?);
            // A pair that turns under `low` times in the original window slows by `factor`, one that turns over
            // `high` times is kept, and those between blend.
            let scale = |frequency: f64| {
                let kept = ((window * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            let (scaled, divisors): (_, Vec<f32>) =
                frequencies.map(|own| (scale(own), (own / scale(own)) as f32)).unzip();
            note_divisors(builder, section, &divisors);
            Ok((scaled, 1.0))
        }
        Some("yarn") => {
            let given = |field: &str| {
                Ok::<_, Error>(settings.get::<f32>(&key(field))?.filter(|&value| value != 0.0).map(f64::from))
            };
            let yarn = Yarn {
                base: base.into(),
                factor: number("factor")?,
                window: number("original_max_position_embeddings")?,
                fast: given("beta_fast")?.unwrap_or(32.0),
                slow: given("beta_slow")?.unwrap_or(1.0),
                whole: settings.get(&key("truncate"))? != Some(false),
            };
            builder.note(Name("rope.scaling.original_context_length", ""), yarn.window as usize);
            let usual = given("mscale")?
                .zip(given("mscale_all_dim")?)
                .map_or(yarn.gain(1.0), |(own, all)| yarn.gain(own) / yarn.gain(all));
            Ok((yarn.scale(frequencies, rotated), given("attention_factor")?.unwrap_or(usual)))
        }
        Some(other) => Err(unsupported(config, other)),
    }
}
