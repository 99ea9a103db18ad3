//! Samplers as a chain in any order, as llama.cpp has them: each takes a list of candidates, and cuts or changes it.
//!
//! This sorts, and so is slower than the passes of `scan.rs`, which serve the default order of the usual samplers.

use super::{Context, GREEDY_TEMPERATURE, Sampler, SamplingStep, inverse_cdf};

/// With a threshold above this, at most one token can reach it, so XTC has nothing to remove.
const MAX_XTC_THRESHOLD: f32 = 0.5;

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

/// The tokens that are still possible. None has a logit of NaN or negative infinity.
struct CandidateList(Vec<Candidate>);

fn likeliest_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

impl CandidateList {
    fn of(logits: &[f32]) -> CandidateList {
        let possible = (0..).zip(logits).filter(|&(_, &logit)| logit > f32::NEG_INFINITY);
        CandidateList(possible.map(|(token, &logit)| Candidate { token, logit: logit.min(f32::MAX) }).collect())
    }

    fn max_logit(&self) -> f32 {
        self.0.iter().fold(f32::MIN, |max, candidate| max.max(candidate.logit))
    }

    /// Sorts the candidates, and returns their probabilities in that order.
    fn sorted_probabilities(&mut self) -> Vec<f64> {
        self.0.sort_unstable_by(likeliest_first);
        let max = f64::from(self.max_logit());
        let weights = Vec::from_iter(self.0.iter().map(|candidate| libm::exp(f64::from(candidate.logit) - max)));
        let sum: f64 = weights.iter().sum();
        weights.into_iter().map(|weight| weight / sum).collect()
    }

    /// Keeps those that are at most `gap` below the likeliest.
    fn keep_within(&mut self, gap: f32) {
        let floor = self.max_logit() - gap.max(0.0);
        self.0.retain(|candidate| candidate.logit >= floor);
    }

    /// Lets `change` rewrite the logits, as a row of `width`.
    fn rewrite(&mut self, width: usize, change: impl FnOnce(&mut [f32])) {
        let mut row = vec![f32::NEG_INFINITY; width];
        for candidate in &self.0 {
            row[candidate.token as usize] = candidate.logit;
        }
        change(&mut row);
        let changed = CandidateList::of(&row);
        if !changed.0.is_empty() {
            *self = changed;
        }
    }

    fn temperature(&mut self, temperature: f32) {
        if temperature <= GREEDY_TEMPERATURE {
            return self.top_k(1);
        }
        for candidate in &mut self.0 {
            candidate.logit = (candidate.logit / temperature).clamp(f32::MIN, f32::MAX);
        }
    }

    fn top_k(&mut self, k: usize) {
        if (1..self.0.len()).contains(&k) {
            self.0.select_nth_unstable_by(k, likeliest_first);
            self.0.truncate(k);
        }
    }

    fn top_p(&mut self, p: f32) {
        let mut mass = 0.0;
        let last = self.sorted_probabilities().into_iter().position(|probability| {
            mass += probability;
            mass >= f64::from(p)
        });
        self.0.truncate(last.map_or(usize::MAX, |last| last + 1));
    }

    /// Keeps the tokens whose surprise is nearest to the entropy, until they add up to more than `p`.
    fn typical(&mut self, p: f32) {
        let probabilities = self.sorted_probabilities();
        let surprise = |probability: f64| -libm::log(probability.max(f64::MIN_POSITIVE));
        let entropy: f64 = probabilities.iter().map(|&probability| probability * surprise(probability)).sum();
        let distances =
            Vec::from_iter(probabilities.iter().map(|&probability| (surprise(probability) - entropy).abs()));
        let mut order = Vec::from_iter(0..distances.len());
        order.sort_by(|&a, &b| distances[a].total_cmp(&distances[b]));
        let mut kept = Vec::new();
        let mut mass = 0.0;
        for index in order {
            kept.push(self.0[index]);
            mass += probabilities[index];
            if mass > f64::from(p) {
                break;
            }
        }
        self.0 = kept;
    }

    fn top_n_sigma(&mut self, n: f32) {
        let logits = || self.0.iter().map(|candidate| f64::from(candidate.logit));
        let count = self.0.len() as f64;
        let mean = logits().sum::<f64>() / count;
        let variance = logits().map(|logit| (logit - mean) * (logit - mean)).sum::<f64>() / count;
        self.keep_within(n * variance.sqrt() as f32);
    }

    /// XTC: removes all tokens that reach `threshold`, but for the least likely of them.
    fn exclude_top_choices(&mut self, threshold: f32) {
        let reaching = self.sorted_probabilities().partition_point(|&probability| probability >= f64::from(threshold));
        self.0.drain(..reaching.saturating_sub(1));
    }
}

/// The settings of the samplers that only a chain has.
pub(super) struct Chain {
    pub order: Vec<SamplingStep>,
    pub typical_p: f32,
    pub top_n_sigma: f32,
    pub xtc_probability: f32,
    pub xtc_threshold: f32,
}

impl Chain {
    /// Whether it does anything that the default order of the usual samplers does not.
    pub fn is_needed(&self) -> bool {
        self.order != SamplingStep::DEFAULT_ORDER || self.typical_p < 1.0 || self.top_n_sigma > 0.0 || self.has_xtc()
    }

    fn has_xtc(&self) -> bool {
        self.xtc_probability > 0.0 && self.xtc_threshold <= MAX_XTC_THRESHOLD
    }
}

impl Sampler {
    /// The tokens that the samplers leave, likeliest first, with their probabilities.
    pub fn distribution(&mut self, logits: &[f32], context: Context) -> Vec<(u32, f32)> {
        // The first draw is for the token itself.
        let xtc_draw = self.draws(context.len()).nth(1).unwrap_or_default();
        let Sampler { chain, penalties, .. } = self;
        let width = logits.len();
        let mut list = CandidateList::of(logits);
        list.rewrite(width, |row| penalties.add_bias(row));
        for step in &chain.order {
            match step {
                SamplingStep::Penalties if penalties.counts_tokens() => {
                    list.rewrite(width, |row| penalties.penalize_counts(row, context));
                }
                SamplingStep::Dry if penalties.dry.is_some() => {
                    list.rewrite(width, |row| penalties.penalize_repetitions(row, context));
                }
                SamplingStep::Temperature => list.temperature(self.temperature),
                SamplingStep::TopNSigma if chain.top_n_sigma > 0.0 => list.top_n_sigma(chain.top_n_sigma),
                SamplingStep::TopK => list.top_k(self.top_k),
                SamplingStep::TypicalP if chain.typical_p < 1.0 => list.typical(chain.typical_p),
                SamplingStep::TopP if self.top_p < 1.0 => list.top_p(self.top_p),
                SamplingStep::MinP => list.keep_within(-libm::logf(self.min_p)),
                SamplingStep::Xtc if chain.has_xtc() && xtc_draw < f64::from(chain.xtc_probability) => {
                    list.exclude_top_choices(chain.xtc_threshold);
                }
                _ => {}
            }
        }
        penalties.forget_changes();
        let probabilities = list.sorted_probabilities();
        list.0.iter().zip(probabilities).map(|(candidate, probability)| (candidate.token, probability as f32)).collect()
    }

    pub(super) fn pick_by_chain(&mut self, logits: &[f32], context: Context) -> u32 {
        let draw = self.draws(context.len()).next().unwrap_or_default();
        inverse_cdf(self.distribution(logits, context).into_iter(), draw).0
    }
}
