//! The logprobs and timings that go with an answer.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tallow::{Prefill, Summary, Token, Tokenizer};

use crate::metrics::ratio;

/// A token's logprob or probability. It is widened to `f64`, so that a client that reads doubles gets the model's `f32`
/// exactly.
#[derive(Serialize)]
struct Logprob<'a> {
    id: u32,
    token: Cow<'a, str>,
    bytes: &'a [u8],
    #[serde(flatten)]
    likelihood: Likelihood,
    #[serde(flatten)]
    alternatives: Option<Alternatives<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Likelihood {
    Logprob(f64),
    Prob(f64),
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Alternatives<'a> {
    TopLogprobs(Vec<Logprob<'a>>),
    TopProbs(Vec<Logprob<'a>>),
}

/// Serializes as an array with an entry for each token that has a logprob. An entry is far larger than its token, so
/// each is built only as it is written.
pub struct LogprobList<'a> {
    pub tokenizer: &'a Tokenizer,
    pub tokens: &'a [Token],
    /// Whether it has `prob` in place of `logprob`, as llama-server's has with `post_sampling_probs`.
    pub as_probabilities: bool,
}

impl LogprobList<'_> {
    pub fn is_empty(&self) -> bool {
        self.tokens.iter().all(|token| token.logprob.is_none())
    }

    fn entry<'a>(&self, id: u32, bytes: &'a [u8], logprob: f32) -> Logprob<'a> {
        let logprob = f64::from(logprob);
        let likelihood =
            if self.as_probabilities { Likelihood::Prob(logprob.exp()) } else { Likelihood::Logprob(logprob) };
        Logprob { id, token: String::from_utf8_lossy(bytes), bytes, likelihood, alternatives: None }
    }
}

impl Serialize for LogprobList<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = |id| self.tokenizer.token_bytes(id).unwrap_or_default();
        let entry = |token: &Token| {
            let top = token.top.iter().map(|&(id, logprob)| self.entry(id, bytes(id), logprob)).collect();
            // An end-of-turn token is given no bytes, so that the entries' bytes join up to exactly the answer's text.
            let chosen_bytes = if token.ends_turn { &[] } else { bytes(token.id) };
            let chosen = self.entry(token.id, chosen_bytes, token.logprob?);
            let top = if self.as_probabilities { Alternatives::TopProbs(top) } else { Alternatives::TopLogprobs(top) };
            Some(Logprob { alternatives: Some(top), ..chosen })
        };
        serializer.collect_seq(self.tokens.iter().filter_map(entry))
    }
}

/// llama-server's `prompt_progress` object.
#[derive(Serialize)]
pub struct PromptProgress {
    total: usize,
    cache: usize,
    processed: usize,
    time_ms: u128,
}

impl From<&Prefill> for PromptProgress {
    fn from(prefill: &Prefill) -> PromptProgress {
        let Prefill { total, cached, done, elapsed, .. } = *prefill;
        PromptProgress { total, cache: cached, processed: done, time_ms: elapsed.as_millis() }
    }
}

/// llama-server's `timings` object, for one choice.
#[derive(Default, Serialize)]
pub struct Timings {
    cache_n: usize,
    prompt_n: usize,
    prompt_ms: f64,
    prompt_per_token_ms: f64,
    prompt_per_second: f64,
    predicted_n: usize,
    predicted_ms: f64,
    predicted_per_token_ms: f64,
    predicted_per_second: f64,
    draft_n: usize,
    draft_n_accepted: usize,
}

impl Timings {
    fn of_prompt(tokens: usize, cached: usize, time: Duration) -> Timings {
        let prompt_n = tokens - cached;
        let prompt_ms = if prompt_n == 0 { 0.0 } else { time.as_secs_f64() * 1e3 };
        Timings {
            cache_n: cached,
            prompt_n,
            prompt_ms,
            prompt_per_token_ms: ratio(prompt_ms, prompt_n as f64),
            prompt_per_second: ratio(prompt_n as f64 * 1e3, prompt_ms),
            ..Timings::default()
        }
    }
}

impl From<&Prefill> for Timings {
    fn from(prefill: &Prefill) -> Timings {
        Timings::of_prompt(prefill.done, prefill.cached.min(prefill.done), prefill.elapsed)
    }
}

impl From<&Summary> for Timings {
    fn from(summary: &Summary) -> Timings {
        let predicted_ms = summary.generation_time.as_secs_f64() * 1e3;
        // Prefill yields the first token, so its time is part of `prompt_ms` and it is left out of the decode rate.
        let timed = summary.generated_tokens.saturating_sub(1) as f64;
        Timings {
            predicted_n: summary.generated_tokens,
            predicted_ms,
            predicted_per_token_ms: ratio(predicted_ms, timed),
            predicted_per_second: ratio(timed * 1e3, predicted_ms),
            draft_n: summary.drafted_tokens,
            draft_n_accepted: summary.accepted_tokens,
            ..Timings::of_prompt(summary.prompt_tokens, summary.cached_tokens, summary.prompt_time)
        }
    }
}
