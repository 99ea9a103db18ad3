//! From a row of logits to the next token.
//!
//! Nothing is sorted. Top-k and min-p each come down to a floor under the logits. Top-p is met by rejection: draw a
//! token, and if the likelier ones already add up to p, raise the floor above it and draw again. Each round is a
//! fair draw from a superset of the nucleus, so the token that is accepted is a fair draw from the nucleus.
//!
//! Another order, or a sampler that has no such floor, takes the slower way of `chain.rs`.

mod candidates;
mod chain;
mod dry;
mod penalties;
mod scan;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use candidates::logprobs_among;
use chain::Chain;
pub use dry::Breakers;
use penalties::Penalties;
use scan::Row;
pub use settings::{Sampling, SamplingStep};

/// At or below this temperature only the likeliest token has a chance, and dividing by it could overflow.
const GREEDY_TEMPERATURE: f32 = 1e-6;
/// Tokens this far below the likeliest, in units of the temperature, weigh under 10⁻¹³ each and are left out.
const NEGLIGIBLE_GAP: f32 = 30.0;

/// The tokens before the one that is to be sampled.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The prompt, and what the stream has generated.
    pub tokens: &'a [u32],
    /// The draft tokens after those, which are assumed to be accepted.
    pub drafts: &'a [u32],
    pub prompt_len: usize,
}

impl Context<'_> {
    fn len(&self) -> usize {
        self.tokens.len() + self.drafts.len()
    }

    /// The tokens from position `start` on.
    fn since(&self, start: usize) -> impl Iterator<Item = u32> + Clone {
        let tokens = self.tokens.get(start..).unwrap_or_default();
        let drafts = self.drafts.get(start.saturating_sub(self.tokens.len())..).unwrap_or_default();
        tokens.iter().chain(drafts).copied()
    }
}

/// One stream's sampler. It keeps buffers but no history, so a stream may be recomputed or rewound freely.
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    seed: u64,
    /// The tokens that context shifts have taken out of the stream. They still count towards the position of a draw.
    pub discarded: usize,
    penalties: Penalties,
    chain: Chain,
    /// A buffer for the largest logit of each block.
    peaks: Vec<f32>,
    scratch: Vec<f32>,
    /// A row into which candidates are spread. It is all −∞ between calls.
    sparse_row: Vec<f32>,
}

struct Choice {
    token: u32,
    /// Logits below this had no say in the choice.
    lowest_used: f32,
}

impl Sampler {
    /// A sampler for settings that passed [`Sampling::validate`].
    pub fn new(sampling: &Sampling) -> Self {
        let sampling = &sampling.clone().or(&Sampling::built_in());
        let chain = Chain {
            order: sampling.order.clone().unwrap_or_default(),
            typical_p: sampling.typical_p.unwrap_or_default(),
            top_n_sigma: sampling.top_n_sigma.unwrap_or_default(),
            xtc_probability: sampling.xtc_probability.unwrap_or_default(),
            xtc_threshold: sampling.xtc_threshold.unwrap_or_default(),
        };
        Self {
            temperature: sampling.temperature.unwrap_or_default(),
            top_k: sampling.top_k.unwrap_or_default(),
            top_p: sampling.top_p.unwrap_or_default(),
            min_p: sampling.min_p.unwrap_or_default(),
            seed: sampling.seed.unwrap_or_else(rand::random),
            discarded: 0,
            penalties: Penalties::new(sampling),
            chain,
            peaks: Vec::new(),
            scratch: Vec::new(),
            sparse_row: Vec::new(),
        }
    }

    /// Tells DRY which tokens spell [`Sampling::dry_sequence_breakers`].
    pub fn set_breakers(&mut self, breakers: Arc<Breakers>) {
        if let Some(dry) = &mut self.penalties.dry {
            dry.breakers = breakers;
        }
    }

    /// Uniform numbers from 0 up to 1. They depend only on the seed and the position, which batch invariance requires.
    fn draws(&self, position: usize) -> impl Iterator<Item = f64> + use<> {
        let mut state = splitmix64(splitmix64(self.seed) ^ (self.discarded + position) as u64);
        std::iter::repeat_with(move || {
            state = splitmix64(state);
            (state >> 11) as f64 / (1u64 << 53) as f64
        })
    }

    /// Picks the token that follows `context`.
    ///
    /// On return `logits` are the model's own again, ready for [`logprobs`].
    pub fn pick(&mut self, logits: &mut [f32], context: Context) -> u32 {
        if self.chain.is_needed() {
            return self.pick_by_chain(logits, context);
        }
        self.penalties.apply(logits, context);
        let token = self.choose(logits, context.len()).token;
        self.penalties.restore(logits);
        token
    }

    fn is_greedy(&self) -> bool {
        self.temperature <= GREEDY_TEMPERATURE || self.top_k == 1 || self.top_p == 0.0
    }

    fn choose(&mut self, logits: &[f32], position: usize) -> Choice {
        let is_greedy = self.is_greedy();
        let mut draws = self.draws(position);
        let row = Row::new(logits, &mut self.peaks);
        if is_greedy || !row.max.is_finite() {
            return Choice { token: row.best(), lowest_used: row.max };
        }
        let inverse_temperature = self.temperature.recip();
        let mut floor = (row.max - NEGLIGIBLE_GAP * self.temperature).max(f32::MIN);
        if (1..logits.len()).contains(&self.top_k) {
            floor = row.kth_largest(self.top_k, floor, &mut self.scratch);
        }
        let min_p_floor = row.max + self.temperature * libm::logf(self.min_p);
        let masses = &mut self.scratch;
        let mut draw_floor = floor.max(min_p_floor);
        let mut mass = fill_block_masses(&row, draw_floor, inverse_temperature, masses);
        // Top-p is a share of what top-k keeps, before min-p cuts it further.
        let top_k_mass =
            if self.top_p < 1.0 && min_p_floor > floor { row.mass(floor, inverse_temperature) } else { mass };
        let lowest_used = if self.top_p < 1.0 { floor } else { draw_floor };
        let nucleus_mass = top_k_mass * f64::from(self.top_p);

        loop {
            let uniform = draws.next().unwrap_or_default();
            // Draw a block by its mass, and then a token within that block.
            let (block, point_in_block) = inverse_cdf(masses.iter().copied().enumerate(), uniform * mass);
            let weights =
                row.block(block, draw_floor).map(|(token, logit)| (token, row.weight(logit, inverse_temperature)));
            let (token, _) = inverse_cdf(weights, point_in_block);
            // If all the candidates together are within the nucleus, so is the drawn token.
            if mass <= nucleus_mass {
                return Choice { token, lowest_used };
            }
            // Otherwise it is in the nucleus if the likelier tokens do not fill that. They are the next candidates.
            draw_floor = logits[token as usize].next_up();
            mass = fill_block_masses(&row, draw_floor, inverse_temperature, masses);
            if mass < nucleus_mass {
                return Choice { token, lowest_used };
            }
        }
    }
}

/// Notes the mass of each block from `floor` up, and returns their sum.
fn fill_block_masses(row: &Row, floor: f32, inverse_temperature: f32, masses: &mut Vec<f32>) -> f64 {
    masses.clear();
    masses.extend(row.masses(floor, inverse_temperature));
    masses.iter().copied().map(f64::from).sum()
}

/// Lays the weights end to end, and finds the item under `point` and how far into it that is. A point that rounding
/// has put past the end falls on the last item that has any weight.
fn inverse_cdf<T: Default>(weights: impl Iterator<Item = (T, f32)>, mut point: f64) -> (T, f64) {
    let mut found = Default::default();
    for (item, weight) in weights.filter(|&(_, weight)| weight > 0.0) {
        found = (item, point);
        point -= f64::from(weight);
        if point < 0.0 {
            break;
        }
    }
    found
}

/// One step of SplitMix64. It is written out so that no update of a dependency changes what a seed gives.
fn splitmix64(state: u64) -> u64 {
    let z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

fn logprob(logit: f32, greatest: f32, log_mass: f64) -> f32 {
    ((f64::from(logit) - f64::from(greatest) - log_mass) as f32).max(f32::MIN)
}

/// The log-probability of `token`, and the `top_n` likeliest tokens with theirs, likeliest first.
///
/// Every value is finite, so that JSON can carry it: an impossible token gets `f32::MIN`.
pub fn logprobs(logits: &[f32], token: u32, top_n: usize) -> (f32, Vec<(u32, f32)>) {
    let mut peaks = Vec::new();
    let row = Row::new(logits, &mut peaks);
    let log_mass = libm::log(row.mass(f32::MIN, 1.0));
    let logprob = |logit: f32| logprob(logit, row.max, log_mass);
    let mut top = Vec::new();
    if top_n > 0 {
        let floor = row.kth_largest(top_n, f32::NEG_INFINITY, &mut Vec::new());
        top.extend(row.reaching(floor));
        top.sort_by(|a, b| b.1.total_cmp(&a.1));
        top.truncate(top_n);
        for (_, value) in &mut top {
            *value = logprob(*value);
        }
    }
    let token_logprob = logits.get(token as usize).map_or(f32::MIN, |&logit| logprob(logit));
    (token_logprob, top)
}
