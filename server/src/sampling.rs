//! The sampling settings. Flags and request fields share their names and their special values.

use serde::Deserialize;
use tallow::Sampling;
use tallow::ollama::{Integer, Parameters};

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
            ..Parameters::default()
        };
        let mut sampling = parameters.sampling();
        sampling.logit_bias = logit_bias;
        sampling
    }
}
