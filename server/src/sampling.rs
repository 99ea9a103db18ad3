//! The sampling settings, which flags and request fields spell alike and give the same special values.

use serde::Deserialize;
use tallow::Sampling;

/// An integer, which some clients write as `40.0`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Whole(pub i64);

impl Whole {
    pub fn positive(self) -> Option<usize> {
        usize::try_from(self.0).ok().filter(|&count| count > 0)
    }
}

impl TryFrom<f64> for Whole {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Whole, Self::Error> {
        if number.fract() == 0.0 { Ok(Whole(number as i64)) } else { Err("expected a whole number") }
    }
}

impl std::str::FromStr for Whole {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Whole, Self::Err> {
        text.parse().map(Whole)
    }
}

#[derive(clap::Args, Default, Deserialize)]
#[command(next_help_heading = "Sampling (what is not given comes from the model's generation config)")]
pub struct SamplingFields {
    /// Divides the logits; 0 always takes the likeliest token
    #[arg(long = "temp", visible_alias = "temperature", value_name = "X")]
    pub temperature: Option<f32>,
    /// Keep the N likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    pub top_k: Option<Whole>,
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
    pub repeat_last_n: Option<Whole>,
    /// Subtract X from the logit of each token already in the answer
    #[arg(long, value_name = "X")]
    pub presence_penalty: Option<f32>,
    /// Subtract X from a token's logit for each time it is in the answer
    #[arg(long, value_name = "X")]
    pub frequency_penalty: Option<f32>,
    /// Make answers repeatable; -1 is random
    #[arg(short, long, value_name = "N")]
    pub seed: Option<i128>,
}

impl SamplingFields {
    pub fn to_sampling(&self, logit_bias: Vec<(u32, f32)>) -> Sampling {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temperature;
        sampling.top_k = self.top_k.map(|count| count.positive().unwrap_or(0));
        sampling.top_p = self.top_p;
        sampling.min_p = self.min_p;
        sampling.repeat_penalty = self.repeat_penalty.or(self.repetition_penalty);
        sampling.repeat_last_n = self.repeat_last_n.map(|count| usize::try_from(count.0).unwrap_or(usize::MAX));
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.seed = self.seed.filter(|&seed| seed != -1).map(|seed| seed as u64);
        sampling.logit_bias = logit_bias;
        sampling
    }
}
