//! The sampling settings. Flags and request fields share their names and their special values.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use serde::Deserialize;
use serde_json::Value;
use tallow::ollama::{Integer, Parameters, lenient};
use tallow::{Sampling, SamplingStep};

/// llama.cpp's samplers: the letter of each in `--sampler-seq`, and its names without their hyphens and underscores.
const SAMPLERS: [(char, &[&str], SamplingStep); 9] = [
    ('e', &["penalties"], SamplingStep::Penalties),
    ('d', &["dry"], SamplingStep::Dry),
    ('s', &["topnsigma"], SamplingStep::TopNSigma),
    ('k', &["topk"], SamplingStep::TopK),
    ('y', &["typp", "typ", "typical", "typicalp"], SamplingStep::TypicalP),
    ('p', &["topp", "nucleus"], SamplingStep::TopP),
    ('m', &["minp"], SamplingStep::MinP),
    ('x', &["xtc"], SamplingStep::Xtc),
    ('t', &["temperature", "temp"], SamplingStep::Temperature),
];

/// Further steps of an order are left out.
const MAX_STEPS: usize = 32;

#[derive(clap::Args, Default, Deserialize)]
#[command(next_help_heading = "Sampling (what is not given comes from the model's generation config)")]
pub struct SamplingFields {
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long = "temp", visible_alias = "temperature", value_name = "X")]
    pub temperature: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    pub top_k: Option<Integer>,
    /// Keep the fewest tokens whose probabilities add up to X; 1 keeps all
    #[arg(long, value_name = "X")]
    pub top_p: Option<f32>,
    /// Drop tokens less likely than X times the likeliest
    #[arg(long, value_name = "X")]
    pub min_p: Option<f32>,
    /// Penalize recent tokens by this factor; 1 is off
    #[arg(long, value_name = "X")]
    pub repeat_penalty: Option<f32>,
    /// vLLM's name for `repeat_penalty`. Not an alias, because some clients send both.
    #[arg(skip)]
    pub repetition_penalty: Option<f32>,
    /// How many tokens count as recent; -1 is all
    #[arg(long, value_name = "N")]
    pub repeat_last_n: Option<Integer>,
    /// Subtract X from the logit of each token already in the answer
    #[arg(long, value_name = "X")]
    pub presence_penalty: Option<f32>,
    /// Subtract X from a token's logit for each time it is in the answer
    #[arg(long, value_name = "X")]
    pub frequency_penalty: Option<f32>,
    /// Make answers repeatable; -1 is random
    #[arg(short, long, value_name = "N")]
    pub seed: Option<i128>,
    /// Keep the tokens whose surprise is nearest to the entropy, up to a probability of X; 1 keeps all
    #[arg(long, alias = "typical", value_name = "X")]
    #[serde(default, deserialize_with = "lenient")]
    pub typical_p: Option<f32>,
    /// Drop logits more than X standard deviations below the largest; -1 keeps all
    #[arg(long, alias = "top-nsigma", value_name = "X")]
    #[serde(default, deserialize_with = "lenient")]
    pub top_n_sigma: Option<f32>,
    /// The chance that XTC drops the likeliest tokens
    #[arg(long, value_name = "X")]
    #[serde(default, deserialize_with = "lenient")]
    pub xtc_probability: Option<f32>,
    /// The probability from which XTC counts a token among the likeliest
    #[arg(long, value_name = "X")]
    #[serde(default, deserialize_with = "lenient")]
    pub xtc_threshold: Option<f32>,
    /// DRY's penalty on a token that extends a repetition; 0 is off
    #[arg(long, value_name = "X")]
    #[serde(default, deserialize_with = "lenient")]
    pub dry_multiplier: Option<f32>,
    /// What each further token of a repetition multiplies that penalty by
    #[arg(long, value_name = "X")]
    #[serde(default, deserialize_with = "lenient")]
    pub dry_base: Option<f32>,
    /// The shortest repetition that DRY penalizes
    #[arg(long, value_name = "N")]
    #[serde(default, deserialize_with = "lenient")]
    pub dry_allowed_length: Option<Integer>,
    /// How many tokens DRY looks at; -1 is all
    #[arg(long, value_name = "N")]
    #[serde(default, deserialize_with = "lenient")]
    pub dry_penalty_last_n: Option<Integer>,
    /// A text across which DRY counts no repetition, in place of the usual four, or none; may be repeated
    #[arg(long = "dry-sequence-breaker", value_name = "TEXT", value_parser = breaker)]
    #[serde(default, deserialize_with = "lenient")]
    pub dry_sequence_breakers: Option<Vec<String>>,
    /// The samplers to run, in order, as in "top_k;min_p;temperature" or as their letters, "kmt"
    #[arg(long, aliases = ["sampler-seq", "sampling-seq"], value_name = "NAMES", value_parser = |text: &str| Ok::<_, String>(Value::from(text)))]
    pub samplers: Option<Value>,
    // The fields of the samplers that Tallow lacks. Their flags are refused.
    #[arg(skip)]
    #[serde(default, deserialize_with = "lenient")]
    pub mirostat: Option<f32>,
    #[arg(skip)]
    #[serde(default, deserialize_with = "lenient")]
    pub dynatemp_range: Option<f32>,
    #[arg(skip)]
    #[serde(default, deserialize_with = "lenient")]
    pub adaptive_target: Option<f32>,
    #[arg(skip)]
    #[serde(default, deserialize_with = "lenient")]
    pub tfs_z: Option<f32>,
    #[arg(skip)]
    #[serde(default, deserialize_with = "lenient")]
    pub top_a: Option<f32>,
    #[arg(skip)]
    #[serde(default, deserialize_with = "lenient")]
    pub min_keep: Option<f32>,
}

/// As in llama.cpp, `none` is no breaker, and `\n` is a line break.
fn breaker(text: &str) -> Result<String, String> {
    Ok(if text == "none" { String::new() } else { text.replace("\\n", "\n").replace("\\t", "\t") })
}

/// Logs that a sampler has no effect, the first time that it is asked for.
pub fn log_unsupported(sampler: &'static str) {
    static LOGGED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    if LOGGED.lock().unwrap_or_else(PoisonError::into_inner).insert(sampler) {
        tracing::warn!("Tallow does not support {sampler}, so that has no effect on any request");
    }
}

fn sampler_named(name: &str) -> Option<SamplingStep> {
    let name = name.trim().to_lowercase().replace(['-', '_'], "");
    SAMPLERS.iter().find(|(_, names, _)| names.contains(&name.as_str())).map(|&(.., step)| step)
}

/// An order is a list of names, a text of names with semicolons between them, or a text of letters. None if it names no
/// sampler that Tallow has.
fn order(given: &Value) -> Option<Vec<SamplingStep>> {
    let by_letter = |letter| SAMPLERS.iter().find(|(own, ..)| *own == letter).map(|&(.., step)| step);
    let steps: Vec<_> = match given {
        Value::Array(names) => names.iter().map(|name| sampler_named(name.as_str()?)).collect(),
        Value::String(text) if text.contains(';') || sampler_named(text).is_some() => {
            text.split_terminator(';').map(sampler_named).collect()
        }
        Value::String(letters) => letters.chars().map(by_letter).collect(),
        _ => return None,
    };
    if steps.contains(&None) {
        log_unsupported("one of the names in the order of samplers");
    }
    Some(Vec::from_iter(steps.into_iter().flatten().take(MAX_STEPS))).filter(|steps| !steps.is_empty())
}

impl SamplingFields {
    pub fn to_sampling(&self, logit_bias: Vec<(u32, f32)>) -> Sampling {
        let parameters = Parameters {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty,
            repetition_penalty: self.repetition_penalty,
            repeat_last_n: self.repeat_last_n,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
            typical_p: self.typical_p,
            ..Parameters::default()
        };
        let mut sampling = parameters.sampling();
        sampling.logit_bias = logit_bias;
        sampling.top_n_sigma = self.top_n_sigma;
        sampling.xtc_probability = self.xtc_probability;
        sampling.xtc_threshold = self.xtc_threshold;
        sampling.dry_multiplier = self.dry_multiplier;
        sampling.dry_base = self.dry_base;
        sampling.dry_allowed_length = self.dry_allowed_length.map(|length| length.positive().unwrap_or(0));
        sampling.dry_penalty_last_n = self.dry_penalty_last_n.map(|count| count.0.try_into().unwrap_or(usize::MAX));
        sampling.dry_sequence_breakers.clone_from(&self.dry_sequence_breakers);
        sampling.order = self.samplers.as_ref().and_then(order);
        self.log_unsupported_fields();
        sampling
    }

    /// Clients send these with the values that turn them off, which is nothing to log.
    fn log_unsupported_fields(&self) {
        let fields = [
            ("mirostat", self.mirostat.is_some_and(|version| version > 0.0)),
            ("dynatemp_range", self.dynatemp_range.is_some_and(|range| range > 0.0)),
            ("adaptive_target", self.adaptive_target.is_some_and(|target| target >= 0.0)),
            ("tfs_z", self.tfs_z.is_some_and(|z| z < 1.0)),
            ("top_a", self.top_a.is_some_and(|a| a > 0.0)),
            ("min_keep", self.min_keep.is_some_and(|count| count > 1.0)),
        ];
        for (name, is_on) in fields {
            if is_on {
                log_unsupported(name);
            }
        }
    }
}
