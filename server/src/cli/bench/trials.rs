//! One test of a model's speed, through the same scheduler and sampler as any request.

use std::fmt;

use anyhow::Result;
use rand::Rng;
use tallow::bench::Ceilings;
use tallow::{Model, Request, Sampling, Stream};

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

/// Runs the prompts together, each for `tokens` more.
fn complete(model: &Model, prompts: &[Vec<u32>], tokens: usize, cached: bool) -> Result<()> {
    let start = |prompt: &Vec<u32>| {
        let mut request = Request::tokens(prompt.clone());
        (request.sampling, request.max_tokens) = (Sampling::greedy(), Some(tokens));
        (request.ignore_eos, request.buffered, request.cache_prompt) = (true, true, cached);
        model.generate(request)
    };
    let streams: Vec<Stream> = prompts.iter().map(start).collect::<tallow::Result<_>>()?;
    Ok(streams.into_iter().try_for_each(|stream| stream.text().map(drop))?)
}

impl Test {
    /// Tokens a second in each run, slowest first.
    pub fn run(&self, model: &Model, runs: usize, profile: &Profile) -> Result<Vec<f64>> {
        let random = |len| (0..len).map(|_| rand::rng().random_range(0..model.info().vocabulary as u32));
        let pasts = Vec::from_iter((0..self.streams).map(|_| Vec::from_iter(random(self.depth.max(1)))));
        // This also wakes the threads and touches the arena.
        complete(model, &pasts, 1, true)?;
        let mut speeds = Vec::new();
        for run in 0..runs {
            let (new, generated) = if self.decode { (1, self.tokens + 1) } else { (self.tokens, 1) };
            let prompts = pasts.iter().map(|past| past[..self.depth].iter().copied().chain(random(new)).collect());
            let (prompts, before) = (Vec::from_iter(prompts), model.snapshot());
            profile.record(run + 1 == runs, || complete(model, &prompts, generated, self.depth > 0))?;
            let after = model.snapshot();
            let (tokens, time) = match self.decode {
                true => ((self.tokens * self.streams) as u64, after.generation_time - before.generation_time),
                false => (after.prompt_tokens - before.prompt_tokens, after.prompt_time - before.prompt_time),
            };
            speeds.push(tokens as f64 / time.as_secs_f64());
        }
        speeds.sort_by(f64::total_cmp);
        Ok(speeds)
    }

    /// Tokens a second, were each matmul and attention to run at the machine's limit and all else take no time.
    pub fn ceiling(&self, model: &Model, ceilings: &Ceilings) -> f64 {
        let (tokens, depth) = if self.decode { (1, self.depth + self.tokens / 2) } else { (self.tokens, self.depth) };
        (tokens * self.streams) as f64 / ceilings.step_seconds(model, self.streams, tokens, depth)
    }
}
