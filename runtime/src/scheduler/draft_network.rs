//! Drafting with a *draft network*: a smaller model, or the model's own head for multi-token prediction (MTP).
//!
//! It decodes one token of each stream in a round. It samples with each stream's own sampler, so where it agrees with
//! the model, so do their draws.

use std::ops::Range;

use tallow_kernels::grid::Grid;

use super::step::Step;
use super::stream::ActiveStream;
use crate::Result;
use crate::exec::{Batch, LogitsSink, Sequence};
use crate::sample::{Context, Sampler};

/// An image of no tokens, which makes RoPE give each token the position of the next.
const ONE_POSITION_ON: &[Grid] = &[Grid { start: 0, origin: 1, rows: 0, columns: 0, square: 1 }];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NetworkKind {
    /// A smaller model.
    Model,
    /// A head that stores keys of its own, so that each guess is at a later position and sees those before it.
    StoringHead,
    /// A head that reads the model's keys. All its guesses are at the position of the stream's last token, which has no
    /// keys yet.
    ReadingHead,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DraftNetwork {
    pub kind: NetworkKind,
    /// The time of one of its rounds, as a share of one of the model's steps.
    pub step_cost: f32,
    /// The logits in one of its rows.
    pub output_width: usize,
}

/// How many tokens it is to give a stream.
pub(super) struct DraftOrder {
    pub slot: usize,
    pub len: usize,
}

impl DraftNetwork {
    pub(super) fn fill(&self, step: &mut Step, orders: &[DraftOrder]) -> Result<()> {
        // A draft model goes through its tokens again in the step itself, so its recurrent state must go back. A snapshot
        // has no other use until then.
        let mut kept_states = Vec::new();
        for order in orders.iter().filter(|_| self.kind == NetworkKind::Model) {
            if let Some(ActiveStream { table: Some(table), .. }) = step.slots.get(order.slot)
                && let Some(&snapshot) = table.snapshots().first()
            {
                step.executor.copy_state(table.state_id(), snapshot)?;
                kept_states.push((snapshot, table.state_id()));
            }
        }
        for round in 0..orders.iter().map(|order| order.len).max().unwrap_or(0) {
            self.run_round(step, round, |slot| orders.iter().any(|order| order.slot == slot && round < order.len))?;
        }
        kept_states.into_iter().try_for_each(|(snapshot, state)| step.executor.copy_state(snapshot, state))
    }

    fn run_round(&self, step: &mut Step, round: usize, takes_part: impl Fn(usize) -> bool) -> Result<()> {
        let mut tokens = Vec::new();
        let mut sequences = Vec::new();
        let mut hidden = Vec::new();
        let mut sink =
            Guesses { streams: Vec::new(), width: self.output_width, row: vec![0.0; step.vocabulary.output_width()] };
        for (slot, stream) in step.slots.running_mut().filter(|(slot, _)| takes_part(*slot)) {
            let ActiveStream { job, drafts, table: Some(table), .. } = stream else { continue };
            tokens.extend(drafts.tokens.last().or(job.tokens.last()));
            hidden.extend(&drafts.hidden);
            let (position, grids) = match self.kind {
                NetworkKind::Model | NetworkKind::StoringHead => (table.position() + round, &job.images.grids[..]),
                // It stands one place back, so as to see only keys that are stored. RoPE is moved forward again.
                NetworkKind::ReadingHead => (table.position() - 1, ONE_POSITION_ON),
            };
            let sequence = Sequence::new(slot, position, 1, table.pages(), table.state_id());
            sequences.push(Sequence { grids, long_rope: job.long_rope, ..sequence });
            sink.streams.push(Guessing {
                sampler: &mut job.sampler,
                tokens: &job.tokens,
                prompt_len: job.prompt_len,
                drafts: &mut drafts.tokens,
                hidden: &mut drafts.hidden,
            });
        }
        let wanted = Vec::from_iter(0..sequences.len());
        let batch = &Batch { tokens: &tokens, sequences: &sequences, wanted: &wanted, images: &[] };
        match self.kind {
            NetworkKind::Model => step.executor.draft(step.team, batch, &mut sink),
            _ => step.executor.run_head(step.team, batch, &hidden, &mut sink),
        }
    }
}

/// A stream that takes part in a round.
struct Guessing<'a> {
    sampler: &'a mut Sampler,
    tokens: &'a [u32],
    prompt_len: usize,
    drafts: &'a mut Vec<u32>,
    hidden: &'a mut Vec<f32>,
}

/// Samples a round's rows.
struct Guesses<'a> {
    streams: Vec<Guessing<'a>>,
    /// The logits in one of the network's rows.
    width: usize,
    /// A row as long as the model's. A draft model's vocabulary may be padded to another length, and a head may guess
    /// among only the first tokens.
    row: Vec<f32>,
}

impl LogitsSink for Guesses<'_> {
    fn take_rows(&mut self, first_row: usize, rows: &mut [f32]) {
        let shared = self.width.min(self.row.len());
        for (stream, logits) in self.streams[first_row..].iter_mut().zip(rows.chunks_exact(self.width)) {
            self.row[..shared].copy_from_slice(&logits[..shared]);
            self.row[shared..].fill(f32::NEG_INFINITY);
            let context = Context { tokens: stream.tokens, drafts: stream.drafts, prompt_len: stream.prompt_len };
            let token = stream.sampler.pick(&mut self.row, context);
            stream.drafts.push(token);
        }
    }

    fn take_hidden(&mut self, rows: Range<usize>, hidden: &[f32]) {
        let width = hidden.len() / rows.len();
        for (stream, hidden) in self.streams[rows].iter_mut().zip(hidden.chunks_exact(width)) {
            stream.hidden.copy_from_slice(hidden);
        }
    }
}
