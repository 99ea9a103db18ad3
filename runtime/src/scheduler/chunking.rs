//! Chunked prefill: which streams take part in a step, and with how many tokens.
//!
//! Each decoding stream gets one token. Prefills share the rest of the batch, shortest first. While anybody waits for
//! the step to end, they share a budget of work too, so that one long prompt does not stall the others' answers.

use std::cmp::Reverse;

use tallow_models::graph::{Graph, Op};

use super::slots::Slots;
use super::stream::ActiveStream;
use crate::CacheType;
use crate::exec::work::AttentionLayer;

/// What a multiply-add of attention costs, in those of a quantized matmul.
const ATTENTION_MAC_COST: f64 = 3.0;
/// The budget of a step is this share of the work of prefilling [`TYPICAL_PROMPT`] tokens.
const BUDGET_SHARE: f64 = 1.0 / 40.0;
const TYPICAL_PROMPT: usize = 4000;
/// However costly its tokens are, a step prefills this many, or reading the weights would outweigh them.
const MIN_CHUNK: usize = 8;
/// The steps in a row in which the oldest prefill may be left out for shorter ones.
const MAX_SKIPPED_STEPS: usize = 3;

/// What prefill costs, in multiply-adds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PrefillCost {
    pub(super) per_token: f64,
    /// What a token costs besides, for each earlier key. This overestimates sliding-window layers, which see fewer.
    pub(super) per_key: f64,
}

impl PrefillCost {
    pub fn of(graph: &Graph, cache_type: CacheType) -> PrefillCost {
        // Starting from 1 keeps every division by a cost finite.
        let mut cost = PrefillCost { per_token: 1.0, per_key: 0.0 };
        for node in &graph.nodes[..graph.first_selected()] {
            let (matrices, share) = node.op.matrices();
            for weight in matrices.iter().map(|id| &graph.weights[id.0]) {
                cost.per_token += (weight.rows * weight.cols) as f64 * share;
            }
            if let Op::Attention { pool, .. } = node.op {
                let layer = AttentionLayer::of(graph.cache.layers(pool), cache_type);
                cost.per_key += layer.macs_per_key() as f64 * ATTENTION_MAC_COST;
            }
        }
        cost
    }

    /// The mean cost of the `len` tokens from `position` on.
    fn mean(&self, position: usize, len: usize) -> f64 {
        self.per_token + self.per_key * (position as f64 + len as f64 / 2.0)
    }

    fn of_chunk(&self, position: usize, len: usize) -> f64 {
        len as f64 * self.mean(position, len)
    }

    /// How many tokens from `position` on cost at most `budget`.
    fn affordable(&self, position: usize, budget: f64) -> usize {
        let upper_bound = (budget / self.mean(position, 0)) as usize;
        (budget / self.mean(position, upper_bound)) as usize
    }
}

/// A stream that is ready to take part in a step.
struct Candidate {
    slot: usize,
    /// Lower is older.
    serial: u64,
    is_decoding: bool,
    position: usize,
    /// The most tokens that it can take in this step.
    max_tokens: usize,
    /// Whether it takes all of those or none. The batch has room for one such sequence beyond its size.
    is_indivisible: bool,
    /// The tokens to compute before it can generate its next.
    remaining: usize,
    skipped_steps: usize,
    /// The tokens that it gets.
    scheduled: usize,
}

impl Candidate {
    fn of(slot: usize, stream: &ActiveStream) -> Option<Candidate> {
        let table = stream.ready_table()?;
        let job = &stream.job;
        let position = table.position();
        let mut end = stream.awaited_tile().map_or(job.tokens.len(), |tile| tile.positions.start);
        let mut is_indivisible = job.is_bidirectional();
        // A tile whose tokens see each other is a sequence of its own. The text before it stops at its start.
        if let Some(tile) = job.images.tiles.iter().find(|tile| tile.is_indivisible() && tile.positions.end > position)
        {
            let is_at_tile = tile.positions.start == position;
            end = end.min(if is_at_tile { tile.positions.end } else { tile.positions.start });
            is_indivisible |= is_at_tile;
        }
        (end > position).then(|| Candidate {
            slot,
            serial: stream.serial(),
            is_decoding: stream.is_decoding(),
            position,
            max_tokens: table.longest_chunk(end),
            is_indivisible,
            remaining: job.tokens.len() - table.filled(),
            skipped_steps: stream.skipped_steps,
            scheduled: 0,
        })
    }
}

pub(super) struct ChunkPolicy {
    pub batch_size: usize,
    pub cost: PrefillCost,
}

impl ChunkPolicy {
    /// Sets how many tokens each stream has in the next step. It returns false if no stream is ready.
    pub fn schedule(&self, slots: &mut Slots) -> bool {
        let candidates = slots.running().filter_map(|(slot, stream)| Candidate::of(slot, stream));
        let (mut decodes, mut prefills): (Vec<_>, Vec<_>) = candidates.partition(|candidate| candidate.is_decoding);
        let oldest_prefill = prefills.iter().min_by_key(|prefill| prefill.serial);
        let overdue =
            oldest_prefill.filter(|oldest| oldest.skipped_steps >= MAX_SKIPPED_STEPS).map(|oldest| oldest.slot);

        // If more streams decode than a batch holds, they take turns. An overdue prefill is left one token.
        decodes.sort_unstable_by_key(|decode| (Reverse(decode.skipped_steps), decode.serial));
        let decode_tokens = decodes.len().min(self.batch_size - usize::from(overdue.is_some()));
        for decode in &mut decodes[..decode_tokens] {
            decode.scheduled = 1;
        }

        prefills.sort_unstable_by_key(|prefill| (overdue != Some(prefill.slot), prefill.remaining, prefill.serial));
        // Decoding streams wait for every step. An embedder's step holds up the streams of other models. An overdue
        // prefill goes first, and so holds up the shorter prompts.
        let embeds = slots.running().any(|(_, stream)| stream.job.pooled.is_some());
        let is_awaited = !decodes.is_empty() || embeds || overdue.is_some();
        self.share_prefill(&mut prefills, self.batch_size - decode_tokens, is_awaited);

        for candidate in decodes.iter().chain(&prefills) {
            if let Some(stream) = slots.get_mut(candidate.slot) {
                stream.scheduled = candidate.scheduled;
                stream.skipped_steps = if candidate.scheduled > 0 { 0 } else { candidate.skipped_steps + 1 };
            }
        }
        !decodes.is_empty() || !prefills.is_empty()
    }

    /// Gives out `room` tokens to the prefills in order. The budget binds only once somebody awaits the step.
    fn share_prefill(&self, prefills: &mut [Candidate], mut room: usize, mut is_awaited: bool) {
        let mut budget = self.cost.of_chunk(0, TYPICAL_PROMPT) * BUDGET_SHARE;
        let mut guaranteed = MIN_CHUNK;
        for prefill in prefills {
            let mut tokens = prefill.max_tokens.min(room);
            if is_awaited {
                tokens = tokens.min(self.cost.affordable(prefill.position, budget.max(0.0)).max(guaranteed));
            }
            if prefill.is_indivisible && tokens > 0 {
                tokens = prefill.max_tokens;
            }
            prefill.scheduled = tokens;
            room = room.saturating_sub(tokens);
            guaranteed = guaranteed.saturating_sub(tokens);
            budget -= self.cost.of_chunk(prefill.position, tokens);
            // A prompt that ends in this step waits for it, just as a decoding stream does.
            is_awaited |= tokens == prefill.remaining;
        }
    }
}
