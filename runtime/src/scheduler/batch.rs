//! Which streams take part in a step, and with how many tokens.

use std::cmp::Reverse;

use tallow_models::graph::{Graph, Op};

/// A multiply-add of attention, which is in floats, against one of a quantized matmul.
const ATTENTION_WEIGHT: f64 = 3.0;
/// While somebody waits for each step, its prefill costs as much as this share of a prompt of `TYPICAL_PROMPT` tokens.
const SHARE: f64 = 1.0 / 40.0;
const TYPICAL_PROMPT: usize = 4000;
/// However dear its tokens are, a step prefills this many, or reading the weights would outweigh them.
const SHORTEST_CHUNK: usize = 8;
/// Steps in a row that the oldest prefill yields to shorter ones.
const PATIENCE: usize = 3;

/// What prefill costs, in multiply-adds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    pub(super) per_token: f64,
    /// For each key that a token sees.
    pub(super) per_key: f64,
}

impl Cost {
    pub fn of(graph: &Graph) -> Cost {
        let mut cost = Cost { per_token: 1.0, per_key: 0.0 };
        for node in &graph.nodes[..graph.first_selected()] {
            let (ids, share) = node.op.matrices();
            cost.per_token += ids
                .iter()
                .map(|id| &graph.weights[id.0])
                .map(|weight| (weight.rows * weight.cols) as f64 * share)
                .sum::<f64>();
            if let Op::Attention { .. } = node.op {
                cost.per_key += 2.0 * node.width as f64 * ATTENTION_WEIGHT;
            }
        }
        cost
    }

    /// The mean over `len` tokens from `position` on.
    fn mean(&self, position: usize, len: usize) -> f64 {
        self.per_token + self.per_key * (position as f64 + len as f64 / 2.0)
    }

    fn run(&self, position: usize, len: usize) -> f64 {
        len as f64 * self.mean(position, len)
    }

    /// How many tokens from `position` on cost at most `budget`.
    fn affordable(&self, position: usize, budget: f64) -> usize {
        let at_most = (budget / self.mean(position, 0)) as usize;
        (budget / self.mean(position, at_most)) as usize
    }
}

/// A stream that could take part.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bid {
    pub slot: usize,
    /// Lower is older.
    pub serial: u64,
    pub decoding: bool,
    pub position: usize,
    /// Tokens that it can take in one run.
    pub most: usize,
    /// Whether it takes all of those or none. The batch has room for one such run beyond its size.
    pub whole: bool,
    /// Tokens to compute before it gives the next.
    pub remaining: usize,
    /// Steps in a row that it was left out of.
    pub passed_over: usize,
    /// Set by [`share_out`].
    pub granted: usize,
}

/// Decoding streams go first, in turns if there are more than a batch holds. Prefills share the rest, shortest first.
pub(super) fn share_out(bids: &mut [Bid], batch_size: usize, cost: &Cost, awaited: bool) {
    let oldest = bids.iter().filter(|bid| !bid.decoding).min_by_key(|bid| bid.serial);
    let overdue = oldest.filter(|bid| bid.passed_over >= PATIENCE).map(|bid| bid.slot);
    bids.sort_unstable_by_key(|bid| match bid.decoding {
        true => (0, Reverse(bid.passed_over), 0, bid.serial),
        false => (1 + u8::from(overdue != Some(bid.slot)), Reverse(0), bid.remaining, bid.serial),
    });
    let (decoding, prefilling) = bids.split_at_mut(bids.partition_point(|bid| bid.decoding));
    let seats = decoding.len().min(batch_size - usize::from(overdue.is_some()));
    decoding[..seats].iter_mut().for_each(|bid| bid.granted = 1);

    let (mut room, mut least) = (batch_size - seats, SHORTEST_CHUNK);
    let mut budget = cost.run(0, TYPICAL_PROMPT) * SHARE;
    // A prompt that ends in this step waits for it just as a decoding stream does, and so does one that was overtaken.
    let mut awaited = awaited || !decoding.is_empty() || overdue.is_some();
    for bid in prefilling {
        let affordable = if awaited { cost.affordable(bid.position, budget.max(0.0)).max(least) } else { room };
        bid.granted = bid.most.min(room).min(affordable);
        if bid.whole && bid.granted > 0 {
            bid.granted = bid.most;
        }
        (room, least) = (room.saturating_sub(bid.granted), least.saturating_sub(bid.granted));
        budget -= cost.run(bid.position, bid.granted);
        awaited |= bid.granted == bid.remaining;
    }
}
