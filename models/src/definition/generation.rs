//! The sampling that a model's publisher recommends.

use crate::error::Result;
use crate::source::{Metadata, Source};

/// From `generation_config.json` or GGUF's `general.sampling.*`. `None` where the model says nothing.
#[allow(missing_docs)]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generation {
    /// 0 if the model asks not to be sampled.
    pub temperature: Option<f32>,
    /// 0 for no limit.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    /// How many tokens the penalty looks back; -1 for all.
    pub repeat_last_n: Option<i64>,
    /// The tokens that it must never generate, such as the markers of images and audio.
    pub suppressed: Vec<u32>,
}

pub(crate) const SUPPRESSED_IN_GGUF: &str = "tokenizer.ggml.suppress_tokens";

fn token_ids(settings: &Metadata, key: &str) -> Result<Vec<u32>> {
    let ids = settings.get::<&[i64]>(key)?.unwrap_or_default();
    Ok(ids.iter().filter_map(|&id| id.try_into().ok()).collect())
}

impl Generation {
    pub(crate) fn read(source: &Source) -> Result<Generation> {
        if let Some(settings) = source.gguf() {
            let generation = Generation::read_keys(settings, "general.sampling.", "temp", "penalty_repeat")?;
            return Ok(Generation { suppressed: token_ids(settings, SUPPRESSED_IN_GGUF)?, ..generation });
        }
        let path = source.path().join("generation_config.json");
        if !path.exists() {
            return Ok(Generation::default());
        }
        let settings = Metadata::read_json(&path)?;
        let mut generation = Generation::read_keys(&settings, "", "temperature", "repetition_penalty")?;
        generation.suppressed = token_ids(&settings, "suppress_tokens")?;
        if settings.get("do_sample")? == Some(false) {
            generation.temperature = Some(0.0);
        }
        Ok(generation)
    }

    /// Reads the settings whose keys begin with `prefix`. The two kinds of file differ in the two keys that are passed.
    fn read_keys(settings: &Metadata, prefix: &str, temperature_key: &str, penalty_key: &str) -> Result<Generation> {
        let key = |name: &str| format!("{prefix}{name}");
        Ok(Generation {
            temperature: settings.get(&key(temperature_key))?,
            top_k: settings.get::<i64>(&key("top_k"))?.map(|count| count.try_into().unwrap_or(0)),
            top_p: settings.get(&key("top_p"))?,
            min_p: settings.get(&key("min_p"))?,
            repeat_penalty: settings.get(&key(penalty_key))?,
            repeat_last_n: settings.get(&key("penalty_last_n"))?,
            suppressed: Vec::new(),
        })
    }
}
