//! The rotary frequencies, with the model's scaling folded in.

use std::f64::consts::TAU;

use super::{Builder, Config, Name, long_rope};
use crate::arch;
use crate::error::{Error, Result, quoted};
use crate::graph::{Pairing, Rope};
use crate::source::Value;

/// What transformers and GGUF both take a missing base to be.
const DEFAULT_BASE: f32 = 10_000.0;

const FULL: &str = "rope_parameters.full_attention";
const SLIDING: &str = "rope_parameters.sliding_attention";

/// M-RoPE's sections. The later name wins, and the first is Ollama's.
const SECTIONS: [Name; 2] = [
    Name("rope.mrope_section", "rope_parameters.mrope_section"),
    Name("rope.dimension_sections", "rope_scaling.mrope_section"),
];

/// GGUF stores Llama 3's scaling as one divisor for each pair.
const DIVISORS: Name = Name::gguf_only("rope_freqs");
/// The divisor of a pair that is not rotated. It makes the frequency as good as zero.
const UNROTATED_DIVISOR: f32 = 1e30;

/// YaRN's `mscale_all_dim` in Mistral's files, and a tenth of that in DeepSeek's.
const LOG_MULTIPLIER: Name = Name::gguf_only("rope.scaling.yarn_log_multiplier");

/// Which of a model's layers a rotation is for, and its base where the settings give none.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// All layers have the same RoPE.
    Uniform,
    /// All layers rotate only this fraction of a head, unless the settings name another.
    Partial { rotary_factor: f32 },
    /// Like [`Kind::Uniform`], but the settings may ask for LongRoPE, or name a fraction of a head.
    MaybeLong,
    /// The full attention layers of a model that has sliding ones too.
    Full { base: f32 },
    /// The sliding-window layers. Their RoPE is not scaled, unless it has settings of its own.
    Sliding { base: f32 },
}

/// The RoPE of one kind of layer, and what its scaling does to attention's scores.
pub(super) struct ScaledRope {
    pub rope: Rope,
    /// Multiplies the rotated part of a score.
    pub rotated_gain: f32,
    /// Multiplies a whole score.
    pub score_gain: f32,
}

/// The section of a `config.json` with the RoPE of a model whose layers all have the same. transformers 5 writes
/// `rope_parameters`; 4 wrote `rope_scaling`, which wins in a file that has both.
pub(crate) fn common_section(config: Config) -> &'static str {
    let has_rope_scaling = config.metadata.keys().any(|key| key.starts_with("rope_scaling."));
    if has_rope_scaling { "rope_scaling" } else { "rope_parameters" }
}

pub(super) fn read(b: &mut Builder, head_width: usize, kind: Kind) -> Result<ScaledRope> {
    let config = b.config;
    let has_section = |section: &str| config.metadata.value(section).is_some();
    let common_section = common_section(config);
    let has_rope_scaling = common_section == "rope_scaling";
    let scaled = match kind {
        Kind::MaybeLong if long_rope::is_used(b) => return long_rope::read(b, head_width),
        Kind::MaybeLong => {
            long_rope::allow_empty_factors(b);
            return read(b, head_width, Kind::Partial { rotary_factor: 1.0 });
        }
        Kind::Sliding { base } if has_section(SLIDING) => from_json(b, head_width, SLIDING, base, None)?,
        Kind::Sliding { base } => {
            b.record_setting(Name::gguf_only("rope.freq_base_swa"), base);
            Scaled::without_factor(unscaled(config, base, head_width, head_width)?)
        }
        Kind::Full { base } if config.is_gguf => from_gguf(b, head_width, base)?,
        Kind::Full { base } => {
            let section = if has_section(FULL) && !has_rope_scaling { FULL } else { common_section };
            from_json(b, head_width, section, base, None)?
        }
        Kind::Uniform | Kind::Partial { .. } if config.is_gguf => from_gguf(b, head_width, DEFAULT_BASE)?,
        Kind::Uniform => from_json(b, head_width, common_section, DEFAULT_BASE, None)?,
        Kind::Partial { rotary_factor } => from_json(b, head_width, common_section, DEFAULT_BASE, Some(rotary_factor))?,
    };
    Ok(ScaledRope {
        rope: Rope::new(Pairing::Halves, checked(config, scaled.frequencies)?),
        rotated_gain: (scaled.attention_factor * scaled.attention_factor) as f32,
        score_gain: (scaled.score_factor * scaled.score_factor) as f32,
    })
}

pub(super) fn checked(config: Config, frequencies: impl IntoIterator<Item = f64>) -> Result<Vec<f32>> {
    let frequencies = Vec::from_iter(frequencies.into_iter().map(|frequency| frequency as f32));
    if !frequencies.iter().all(|&frequency| frequency.is_finite() && frequency >= 0.0) {
        return Err(config.corrupt("its RoPE settings give a negative or infinite frequency"));
    }
    Ok(frequencies)
}

/// The axes of a position on an image's grid, after time.
pub(crate) const ROW: u8 = 1;
pub(crate) const COLUMN: u8 = 2;

/// A vision encoder's RoPE, in which each half of the pairs follows one of `axes`, with the same frequencies.
pub(crate) fn axial(config: Config, base: f32, head_width: usize, axes: [u8; 2]) -> Result<Rope> {
    if !head_width.is_multiple_of(4) {
        return Err(config.corrupt(format_args!("RoPE cannot turn a head of {head_width} along two axes")));
    }
    let half = Vec::from_iter(unscaled(config, base, head_width / 2, head_width)?.map(|frequency| frequency as f32));
    let axes = axes.iter().flat_map(|&axis| std::iter::repeat_n(axis, half.len())).collect();
    Ok(Rope { axes, ..Rope::new(Pairing::Halves, half.repeat(2)) })
}

/// The axis of each of `pairs` in Qwen's interleaved M-RoPE. The axes take turns, until the row and the column have as
/// many pairs as their *sections* say. Time has the rest.
pub(crate) fn interleaved_axes(b: &mut Builder, pairs: usize, default_sections: [i64; 3]) -> Vec<u8> {
    let mut sections = &default_sections[..];
    for name in SECTIONS {
        if let Some(Value::Integers(given)) = b.config.metadata.value(&b.config.key(name)) {
            sections = given;
        }
    }
    let axis_of = |pair: usize| {
        let is_in_section = sections.get(pair % 3).is_some_and(|&len| ((pair / 3) as i64) < len);
        if is_in_section { (pair % 3) as u8 } else { 0 }
    };
    let axes = Vec::from_iter((0..pairs).map(axis_of));
    // GGUF has a fourth section, which no model uses.
    let counts = [0, ROW, COLUMN, 3].map(|axis| axes.iter().filter(|&&own| own == axis).count());
    b.record_setting(SECTIONS[1], Value::from_iter(counts));
    axes
}

/// The result of RoPE scaling.
struct Scaled {
    frequencies: Vec<f64>,
    /// Multiplies the rotated part of both queries and keys.
    attention_factor: f64,
    /// Multiplies the whole of both.
    score_factor: f64,
}

impl Scaled {
    fn without_factor(frequencies: impl Iterator<Item = f64>) -> Scaled {
        Scaled { frequencies: frequencies.collect(), attention_factor: 1.0, score_factor: 1.0 }
    }
}

/// YaRN. A pair that makes more than `beta_fast` full turns in the original context keeps its frequency, and one that
/// makes fewer than `beta_slow` is slowed by `factor`. Those between are blended by their index.
struct Yarn {
    base: f64,
    factor: f64,
    original_context: f64,
    beta_fast: f64,
    beta_slow: f64,
    /// Whether the blend begins and ends on whole pairs.
    truncate: bool,
}

impl Yarn {
    /// transformers' `get_mscale`.
    fn attention_factor(&self, mscale: f64) -> f64 {
        0.1 * mscale * libm::log(self.factor.max(1.0)) + 1.0
    }

    /// DeepSeek's factor for whole queries and keys, from its `yarn_log_multiplier`.
    fn score_factor(&self, log_multiplier: f32) -> f64 {
        self.attention_factor(10.0 * f64::from(log_multiplier))
    }

    fn scale(&self, frequencies: impl Iterator<Item = f64>, width: usize) -> Vec<f64> {
        // The fractional index of the pair that makes so many turns in the original context.
        let pair_with =
            |turns: f64| width as f64 * libm::log(self.original_context / (turns * TAU)) / (2.0 * libm::log(self.base));
        let mut low = pair_with(self.beta_fast);
        let mut high = pair_with(self.beta_slow);
        if self.truncate {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0);
        let high = high.min(width as f64 - 1.0);

        let mut scaled = Vec::new();
        for (pair, frequency) in frequencies.enumerate() {
            let ramp = ((pair as f64 - low) / (high - low).max(1e-3)).clamp(0.0, 1.0);
            scaled.push(frequency * (1.0 - ramp + ramp / self.factor));
        }
        scaled
    }
}

pub(super) fn unscaled(
    config: Config,
    base: f32,
    rotated: usize,
    head_width: usize,
) -> Result<impl Iterator<Item = f64> + use<>> {
    if !rotated.is_multiple_of(2) || rotated > head_width {
        return Err(config.corrupt(format_args!("RoPE cannot turn {rotated} elements of a head of {head_width}")));
    }
    Ok((0..rotated / 2).map(move |pair| libm::pow(f64::from(base), -2.0 * pair as f64 / rotated as f64)))
}

fn unsupported(config: Config, kind: &str) -> Error {
    let way_out =
        "Use a version of the model with no RoPE scaling, or with the linear, llama3, proportional or yarn kind.";
    config.unsupported(format_args!("RoPE scaling of type {}", quoted(kind)), way_out)
}

fn from_gguf(b: &mut Builder, head_width: usize, base: f32) -> Result<Scaled> {
    let config = b.config;
    let name = Name::gguf_only;
    let base = config.positive(&config.key(name("rope.freq_base")), Some(base))?;
    let rotated = config.size(name("rope.dimension_count"), Some(head_width))?;
    let frequencies = unscaled(config, base, rotated, head_width)?;
    let factor = match config.get(name("rope.scaling.type"))? {
        Some("none") => None,
        None | Some("linear") => config.get(name("rope.scaling.factor"))?.or(config.get(name("rope.scale_linear"))?),
        Some("yarn") => {
            let number = |key, default| config.positive(&config.key(name(key)), default).map(f64::from);
            let yarn = Yarn {
                base: base.into(),
                factor: number("rope.scaling.factor", None)?,
                original_context: number("rope.scaling.original_context_length", None)?,
                beta_fast: number("rope.scaling.yarn_beta_fast", Some(32.0))?,
                beta_slow: number("rope.scaling.yarn_beta_slow", Some(1.0))?,
                // llama.cpp reads no key for this, and gpt-oss is the one family that does not truncate.
                truncate: arch::gguf_name(config.architecture) != "gpt-oss",
            };
            let mut attention_factor = yarn.attention_factor(1.0);
            let mut score_factor = 1.0;
            let log_multiplier = config.get::<f32>(LOG_MULTIPLIER)?.filter(|&multiplier| multiplier > 0.0);
            match (arch::gguf_name(config.architecture), log_multiplier) {
                ("mistral3", Some(all_dim)) => attention_factor /= yarn.attention_factor(all_dim.into()),
                // GGUF has no key for `mscale`, which equals `mscale_all_dim` in these models.
                ("deepseek2", Some(multiplier)) => {
                    attention_factor = 1.0;
                    score_factor = yarn.score_factor(multiplier);
                }
                _ => {}
            }
            attention_factor *= number("rope.scaling.attn_factor", Some(1.0))?;
            return Ok(Scaled { frequencies: yarn.scale(frequencies, rotated), attention_factor, score_factor });
        }
        Some(other) => return Err(unsupported(config, other)),
    };
    // GGUF writes 0 for no factor.
    let factor = f64::from(factor.filter(|&factor: &f32| factor != 0.0).unwrap_or(1.0));
    let divisors = match b.shape(DIVISORS, "weight") {
        Some(_) => b.read_vector(DIVISORS, rotated / 2)?,
        None => vec![1.0; rotated / 2],
    };
    let scaled = frequencies.zip(divisors).map(|(frequency, divisor)| frequency / factor / f64::from(divisor));
    Ok(Scaled::without_factor(scaled))
}

/// Records the tensor of divisors for a conversion. GGUF has one only for the full attention layers.
fn record_divisors(b: &mut Builder, section: &str, divisors: &[f32]) {
    if section != SLIDING {
        b.record.constants.push((format!("{}.weight", DIVISORS.gguf()), divisors.to_vec()));
    }
}

/// Reads the RoPE settings under `section` of a `config.json`. `default_rotary_factor` is None in an architecture that
/// always rotates whole heads.
fn from_json(
    b: &mut Builder,
    head_width: usize,
    section: &str,
    base: f32,
    default_rotary_factor: Option<f32>,
) -> Result<Scaled> {
    let config = b.config;
    let settings = config.metadata;
    let key = |field: &str| format!("{section}.{field}");
    let number = |field: &str| config.positive(&key(field), None).map(f64::from);

    let kind = settings.get(&key("rope_type"))?.or(settings.get(&key("type"))?);
    let inner_rotary_factor = settings.get(&key("partial_rotary_factor"))?;
    let outer_rotary_factor = settings.get("partial_rotary_factor")?;
    let rotary_factor = inner_rotary_factor.or(outer_rotary_factor).or(default_rotary_factor).unwrap_or(1.0);
    if rotary_factor != 1.0 && default_rotary_factor.is_none() && kind != Some("proportional") {
        return Err(config.unsupported("partial_rotary_factor in this architecture", "Use another model."));
    }
    let outer_base = settings.get("rope_theta")?.or(settings.get("rope_parameters.rope_theta")?);
    let base = config.positive(&key("rope_theta"), outer_base.or(Some(base)))?;
    let rotary_width = (head_width as f32 * rotary_factor) as usize;
    // Proportional RoPE spreads its frequencies over the whole head, and then stops the pairs beyond `rotary_width`.
    let rotated = if kind == Some("proportional") { head_width } else { rotary_width };
    let frequencies = unscaled(config, base, rotated, head_width)?;
    if section == SLIDING {
        b.record_setting(Name::gguf_only("rope.freq_base_swa"), base);
        b.record_setting(Name::gguf_only("rope.dimension_count_swa"), rotated);
    } else {
        b.record_setting(Name::gguf_only("rope.freq_base"), base);
        b.record_setting(Name::gguf_only("rope.dimension_count"), rotated);
    }
    if let Some(kind @ ("linear" | "yarn")) = kind {
        b.record_setting(Name::gguf_only("rope.scaling.type"), Value::Text(kind.into()));
        b.record_setting(Name::gguf_only("rope.scaling.factor"), number("factor")? as f32);
    }
    match kind {
        None if settings.get::<f32>(&key("factor"))?.is_some() => {
            Err(config.corrupt(format_args!("it has {} but no {}", key("factor"), key("rope_type"))))
        }
        None | Some("default" | "mrope") => Ok(Scaled::without_factor(frequencies)),
        Some("linear") => {
            let factor = number("factor")?;
            Ok(Scaled::without_factor(frequencies.map(|frequency| frequency / factor)))
        }
        Some("proportional") => {
            let factor = config.positive(&key("factor"), Some(1.0))?;
            let divisor_of = |pair: usize| if pair < rotary_width / 2 { factor } else { UNROTATED_DIVISOR };
            let divisors = Vec::from_iter((0..rotated / 2).map(divisor_of));
            record_divisors(b, section, &divisors);
            let scaled = frequencies.zip(divisors).map(|(frequency, divisor)| frequency / f64::from(divisor));
            Ok(Scaled::without_factor(scaled))
        }
        Some("llama3") => {
            let factor = number("factor")?;
            let original_context = number("original_max_position_embeddings")?;
            let low = number("low_freq_factor")?;
            let high = number("high_freq_factor")?;
            // A pair that makes fewer than `low` full turns in the original context is slowed by `factor`, and one
            // that makes more than `high` keeps its frequency. Those between are blended.
            let mut scaled = Vec::new();
            let mut divisors = Vec::new();
            for frequency in frequencies {
                let kept = ((original_context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                let slowed = frequency * (kept + (1.0 - kept) / factor);
                scaled.push(slowed);
                divisors.push((frequency / slowed) as f32);
            }
            record_divisors(b, section, &divisors);
            Ok(Scaled::without_factor(scaled.into_iter()))
        }
        Some("yarn") => {
            // A value of 0 counts as absent.
            let given = |field: &str| -> Result<Option<f64>> {
                Ok(settings.get::<f32>(&key(field))?.filter(|&value| value != 0.0).map(f64::from))
            };
            let yarn = Yarn {
                base: base.into(),
                factor: number("factor")?,
                original_context: number("original_max_position_embeddings")?,
                beta_fast: given("beta_fast")?.unwrap_or(32.0),
                beta_slow: given("beta_slow")?.unwrap_or(1.0),
                truncate: settings.get(&key("truncate"))? != Some(false),
            };
            b.record_setting(Name::gguf_only("rope.scaling.original_context_length"), yarn.original_context as usize);
            b.record_setting(Name::gguf_only("rope.scaling.yarn_beta_fast"), yarn.beta_fast as f32);
            b.record_setting(Name::gguf_only("rope.scaling.yarn_beta_slow"), yarn.beta_slow as f32);
            let default_factor = match (given("mscale")?, given("mscale_all_dim")?) {
                (Some(mscale), Some(all_dim)) => yarn.attention_factor(mscale) / yarn.attention_factor(all_dim),
                _ => yarn.attention_factor(1.0),
            };
            let attention_factor = given("attention_factor")?.unwrap_or(default_factor);
            let mut score_factor = 1.0;
            match (arch::gguf_name(config.architecture), given("mscale_all_dim")?) {
                ("mistral3", Some(all_dim)) => b.record_setting(LOG_MULTIPLIER, all_dim as f32),
                ("deepseek2", Some(all_dim)) => {
                    let multiplier = (0.1 * all_dim) as f32;
                    b.record_setting(LOG_MULTIPLIER, multiplier);
                    score_factor = yarn.score_factor(multiplier);
                }
                _ => {}
            }
            Ok(Scaled { frequencies: yarn.scale(frequencies, rotated), attention_factor, score_factor })
        }
        Some(other) => Err(unsupported(config, other)),
    }
}
