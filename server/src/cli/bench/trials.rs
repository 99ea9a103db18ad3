//! One test of a model's speed, through the same scheduler and sampler as any request.

use std::fmt;

use anyhow::Result;
use rand::Rng;
use tallow::bench::Ceilings;
use tallow::{Inputs, Model, Request, Sampling, Stream, Task};

use super::profile::Profile;

#[derive(Clone, Copy)]
pub struct Test {
    pub tokens: usize,
    pub decode: bool,
    pub depth: usize,
    pub streams: usize,
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.decode { "tg" } else { "pp" }, self.tokens)?;
        if self.depth > 0 {
            write!(f, " @ d{}", self.depth)?;
        }
        if self.streams > 1 { write!(f, " x{}", self.streams) } else { Ok(()) }
    }
}

/// Embeds or ranks the prompts together. The model's own first and last tokens are added to each, and count as prefill.
fn embed(model: &Model, prompts: &[Vec<u32>]) -> Result<()> {
    let mut inputs = Inputs::new(prompts.iter().map(|_| ""));
    inputs.token_ids = prompts.iter().cloned().enumerate().collect();
    inputs.query = (model.info().task == Task::Rank).then(|| "a".to_owned());
    inputs.truncate = true;
    for vector in model.embed(inputs)? {
        vector?;
    }
    Ok(())
}

/// Runs the prompts together, and generates `tokens` tokens for each if the model generates.
fn complete(model: &Model, prompts: &[Vec<u32>], tokens: usize, cached: bool) -> Result<()> {
    if model.info().task != Task::Generate {
        return embed(model, prompts);
    }
    let mut streams: Vec<Stream> = Vec::new();
    for prompt in prompts {
        let mut request = Request::tokens(prompt.clone());
        request.sampling = Sampling::greedy();
        request.max_tokens = Some(tokens);
        request.ignore_eos = true;
        request.buffered = true;
        request.cache_prompt = cached;
        streams.push(model.generate(request)?);
    }
    for stream in streams {
        stream.text()?;
    }
    Ok(())
}

impl Test {
    /// Tokens a second in each run, slowest first.
    pub fn run(&self, model: &Model, runs: usize, profile: &Profile) -> Result<Vec<f64>> {
        let random = |len| (0..len).map(|_| rand::rng().random_range(0..model.info().vocabulary as u32));
        let prefixes = Vec::from_iter((0..self.streams).map(|_| Vec::from_iter(random(self.depth.max(1)))));
        // Put each stream's prefix in the cache. This also wakes the threads and touches the arena.
        complete(model, &prefixes, 1, true)?;
        let new_tokens = if self.decode { 1 } else { self.tokens };
        // Prefill yields the first token, so a decode test asks for one more than it times.
        let generated = if self.decode { self.tokens + 1 } else { 1 };
        let mut speeds = Vec::new();
        for run in 0..runs {
            let mut prompts = Vec::new();
            for prefix in &prefixes {
                let mut prompt = prefix[..self.depth].to_vec();
                prompt.extend(random(new_tokens));
                prompts.push(prompt);
            }
            let before = model.snapshot();
            let is_last = run + 1 == runs;
            profile.record(is_last, || complete(model, &prompts, generated, self.depth > 0))?;
            let after = model.snapshot();
            let speed = if self.decode {
                let time = after.generation_time - before.generation_time;
                (self.tokens * self.streams) as f64 / time.as_secs_f64()
            } else {
                let time = after.prompt_time - before.prompt_time;
                (after.prompt_tokens - before.prompt_tokens) as f64 / time.as_secs_f64()
            };
            speeds.push(speed);
        }
        speeds.sort_by(f64::total_cmp);
        Ok(speeds)
    }

    /// The tokens a second if every matmul and attention ran at the machine's limit, and all other ops took no time.
    pub fn ceiling(&self, model: &Model, ceilings: &Ceilings) -> f64 {
        let tokens = if self.decode { 1 } else { self.tokens };
        // Decoding is modelled by its middle step.
        let depth = if self.decode { self.depth + self.tokens / 2 } else { self.depth };
        (tokens * self.streams) as f64 / ceilings.step_seconds(model, self.streams, tokens, depth)
    }
}
