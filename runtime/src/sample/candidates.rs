//! Sampling from a row's greatest logits, which is all that a GPU need send. The token is the one that the whole row
//! would give, or else there is none.

use tallow_kernels::ops::Candidates;

use super::{Context, Sampler, logprob};

/// The largest top-k that leaves some candidates to spare for penalties.
const MAX_TOP_K: usize = Candidates::FEWEST * 3 / 4;
/// A min-p from here up seldom keeps more tokens than there are candidates.
const MIN_MIN_P: f32 = 0.01;

impl Sampler {
    /// Whether [`Sampler::pick_among`] is likely to give a token.
    pub fn may_pick_among_candidates(&self) -> bool {
        // Top-p is a share of all that top-k keeps, so with it min-p alone does not bound what matters.
        let min_p_bounds = self.top_p >= 1.0 && self.min_p >= MIN_MIN_P;
        let keeps_few = self.is_greedy() || (1..=MAX_TOP_K).contains(&self.top_k) || min_p_bounds;
        keeps_few && self.penalties.only_lower() && !self.chain.is_needed()
    }

    /// What [`Sampler::pick`] would give for the row of `width` logits. None if that could depend on a logit that is no
    /// candidate.
    pub fn pick_among(&mut self, candidates: &Candidates, width: usize, context: Context) -> Option<u32> {
        let listed = candidates.listed().filter(|_| self.penalties.only_lower())?;
        // The candidates keep their places, so that their weights are added in the same order as in the whole row.
        let mut row = std::mem::take(&mut self.sparse_row);
        row.resize(width, f32::NEG_INFINITY);
        for (token, logit) in listed.clone() {
            row[token as usize] = logit;
        }
        self.penalties.apply(&mut row, context);
        let choice = self.choose(&row, context.len());
        self.penalties.restore(&mut row);
        for (token, _) in listed {
            row[token as usize] = f32::NEG_INFINITY;
        }
        self.sparse_row = row;
        (choice.lowest_used >= candidates.floor).then_some(choice.token)
    }
}

/// Like [`logprobs`](super::logprobs), for a token that was picked among `candidates`. They must have their mass, and
/// `top_n` is at most [`Candidates::FEWEST`].
pub fn logprobs_among(candidates: &Candidates, token: u32, top_n: usize) -> (f32, Vec<(u32, f32)>) {
    let mut top = Vec::from_iter(candidates.listed().into_iter().flatten());
    top.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
    let greatest = top.first().map_or(0.0, |best| best.1);
    let log_mass = libm::log(candidates.mass);
    for (_, value) in &mut top {
        *value = logprob(*value, greatest, log_mass);
    }
    let token_logprob = top.iter().find(|entry| entry.0 == token).map_or(f32::MIN, |entry| entry.1);
    top.truncate(top_n);
    top.shrink_to_fit();
    (token_logprob, top)
}
