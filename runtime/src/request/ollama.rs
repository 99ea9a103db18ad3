//! Ollama's model parameters, which mean the same in a store's `params` layer and in a request's `options`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::Sampling;

/// An integer, which some clients write as `40.0`.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Integer(pub i64);

impl Integer {
    /// Itself, if it is above 0.
    pub fn positive(self) -> Option<usize> {
        usize::try_from(self.0).ok().filter(|&count| count > 0)
    }
}

impl TryFrom<f64> for Integer {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Integer, Self::Error> {
        if number.fract() == 0.0 { Ok(Integer(number as i64)) } else { Err("expected a whole number") }
    }
}

impl std::str::FromStr for Integer {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Integer, Self::Err> {
        text.parse().map(Integer)
    }
}

/// Reads a field that release 0.1.0 ignored. A value of another type is still ignored, so that no request which that
/// release answered is refused.
pub fn lenient<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<Option<T>, D::Error> {
    Ok(serde_json::from_value(serde_json::Value::deserialize(deserializer)?).ok())
}

/// The numeric parameters. The special values of those for sampling mean the same in llama.cpp.
#[derive(Debug, Default, Deserialize)]
#[allow(missing_docs)]
pub struct Parameters {
    pub temperature: Option<f32>,
    pub top_k: Option<Integer>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    /// vLLM's name for `repeat_penalty`. It is not a serde alias, because some clients send both.
    pub repetition_penalty: Option<f32>,
    pub repeat_last_n: Option<Integer>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub seed: Option<i128>,
    pub num_predict: Option<Integer>,
    pub num_ctx: Option<Integer>,
    #[serde(default, deserialize_with = "lenient")]
    pub typical_p: Option<f32>,
    #[serde(default, deserialize_with = "lenient")]
    pub num_keep: Option<Integer>,
}

impl Parameters {
    /// A `top_k` of 0 or less keeps all tokens, a negative `repeat_last_n` looks at all, and a `seed` of -1 is random.
    pub fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_k: self.top_k.map(|count| count.positive().unwrap_or(0)),
            top_p: self.top_p,
            min_p: self.min_p,
            repeat_penalty: self.repeat_penalty.or(self.repetition_penalty),
            repeat_last_n: self.repeat_last_n.map(|count| usize::try_from(count.0).unwrap_or(usize::MAX)),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
            // Go's clients write 0 for a value that they leave out.
            typical_p: self.typical_p.filter(|&p| p > 0.0),
            ..Sampling::default()
        }
    }

    /// A negative `num_predict` means until the window is full, and 0 is how Go's clients leave it out.
    pub fn max_tokens(&self) -> Option<usize> {
        let count = self.num_predict.filter(|count| count.0 != 0)?;
        Some(count.positive().unwrap_or(usize::MAX))
    }

    /// The context length.
    pub fn window(&self) -> Option<usize> {
        self.num_ctx?.positive()
    }
}
