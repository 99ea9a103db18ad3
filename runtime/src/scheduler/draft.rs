//! Speculative decoding: a decoding stream brings drafts of its next tokens into the step.
//!
//! Each token is still sampled from the model's own logits, by seed and position. A draft only decides whether the next
//! row of logits is of use. So drafts change how many steps an answer takes, and nothing else.

use super::ngram::NgramLookup;
use super::slots::Ending;
use super::step::Step;
use super::stream::ActiveStream;
use crate::Result;
use crate::error::catch_panic;
use crate::exec::{Batch, Sequence};
use crate::sample::Context;

/// The acceptance rate that a stream expects of a draft model before it has tried it.
const INITIAL_ACCEPTANCE: f32 = 0.7;
/// The weight of the latest draft token in the estimate of that rate.
const LEARNING_RATE: f32 = 0.15;
/// How far each step moves the estimate back to the initial one, so that a stream which gave up tries again.
const FORGETTING_RATE: f32 = 0.01;

#[derive(Clone, Copy, Debug)]
pub(crate) enum DraftSource {
    /// What followed the same tokens earlier in the stream.
    Ngram,
    /// A smaller model.
    Model {
        /// The time of one of its steps, as a share of one of the main model's.
        step_cost: f32,
        /// The logits in one of its rows.
        output_width: usize,
    },
}

/// Makes a model's drafts. Its costs are in steps of the main model over one token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drafter {
    pub source: DraftSource,
    /// The most tokens in one stream's draft.
    pub max_len: usize,
    /// What one more token adds to a step.
    pub token_cost: f32,
}

/// One stream's drafts.
pub(super) struct Drafts {
    /// Those in the coming step.
    pub tokens: Vec<u32>,
    /// How many it has had in all.
    pub drafted: usize,
    pub accepted: usize,
    lookup: Option<NgramLookup>,
    /// An estimate of how often the draft model is right.
    acceptance_rate: f32,
}

impl Default for Drafts {
    fn default() -> Drafts {
        Drafts { tokens: Vec::new(), drafted: 0, accepted: 0, lookup: None, acceptance_rate: INITIAL_ACCEPTANCE }
    }
}

impl Drafts {
    /// For when the stream's tokens have moved.
    pub fn forget_tokens(&mut self) {
        self.lookup = None;
    }

    /// Learns from a step in which the first `accepted` drafts were right.
    pub fn finish_step(&mut self, accepted: usize) {
        // The drafts after the first wrong one were never checked.
        for index in 0..self.tokens.len().min(accepted + 1) {
            self.acceptance_rate += LEARNING_RATE * (f32::from(index < accepted) - self.acceptance_rate);
        }
        self.acceptance_rate += FORGETTING_RATE * (INITIAL_ACCEPTANCE - self.acceptance_rate);
        self.drafted += self.tokens.len();
        self.accepted += accepted;
        self.tokens.clear();
    }
}

/// How many tokens the draft model is to give a stream.
struct DraftOrder {
    slot: usize,
    len: usize,
}

impl Drafter {
    /// Gives drafts to the decoding streams of the coming step, out of the batch room and the pages that nobody needs.
    pub(super) fn propose(&self, step: &mut Step, batch_size: usize) {
        let batch_tokens: usize = step.slots.running().map(|(_, stream)| stream.scheduled).sum();
        let mut room = batch_size.saturating_sub(batch_tokens);
        let mut orders = Vec::new();
        for slot in step.slots.oldest_first(|stream| stream.scheduled == 1 && stream.is_decoding()) {
            let Some(ActiveStream { job, drafts, table: Some(table), .. }) = step.slots.get_mut(slot) else { continue };
            // The step gives one token besides the accepted drafts.
            let max_len = room.min(job.room() - 1);
            match self.source {
                DraftSource::Ngram => {
                    let lookup = drafts.lookup.get_or_insert_with(NgramLookup::new);
                    lookup.update(&job.tokens, job.prompt_len);
                    let chances = lookup.guesses(&job.tokens).map(|guess| guess.chance).take(max_len);
                    let len = step.kv.reserve_draft(step.executor, table, self.best_len(chances, batch_tokens));
                    drafts.tokens.extend(lookup.guesses(&job.tokens).map(|guess| guess.token).take(len));
                    room -= len;
                }
                DraftSource::Model { .. } => {
                    let chances = std::iter::repeat_n(drafts.acceptance_rate, max_len);
                    let len = step.kv.reserve_draft(step.executor, table, self.best_len(chances, batch_tokens));
                    orders.extend((len > 0).then_some(DraftOrder { slot, len }));
                    room -= len;
                }
            }
        }
        if let DraftSource::Model { output_width, .. } = self.source
            && let Err(error) = catch_panic(|| run_draft_model(step, &orders, output_width))
        {
            for order in orders {
                step.end(order.slot, Ending::Failed(error.clone()));
            }
        }
    }

    /// The draft length that gives the most tokens for the time, supposing that each of the step's `batch_tokens` were
    /// a stream that drafts as many. Each of `chances` is that of a token being accepted once those before it were.
    fn best_len(&self, chances: impl Iterator<Item = f32>, batch_tokens: usize) -> usize {
        let drafting_cost = match self.source {
            DraftSource::Ngram => 0.0,
            DraftSource::Model { step_cost, .. } => step_cost,
        };
        let cost =
            |len: usize| 1.0 + self.token_cost * (batch_tokens * (1 + len) - 1) as f32 + drafting_cost * len as f32;
        let mut best_len = 0;
        let mut best_speedup = 1.0;
        let mut all_accepted = 1.0;
        let mut expected_tokens = 1.0;
        for (len, chance) in (1..=self.max_len).zip(chances) {
            all_accepted *= chance;
            expected_tokens += all_accepted;
            let speedup = expected_tokens * cost(0) / cost(len);
            if speedup > best_speedup {
                best_len = len;
                best_speedup = speedup;
            }
        }
        best_len
    }
}

/// Decodes the orders with the draft model, one token of each in a round. It samples with each stream's own sampler,
/// so where the two models agree, so do their draws.
fn run_draft_model(step: &mut Step, orders: &[DraftOrder], output_width: usize) -> Result<()> {
    let mut row = Vec::new();
    let rounds = orders.iter().map(|order| order.len).max().unwrap_or(0);
    for round in 0..rounds {
        let mut tokens = Vec::new();
        let mut sequences = Vec::new();
        let mut streams = Vec::new();
        for (slot, stream) in step.slots.running_mut() {
            let ActiveStream { job, drafts, table: Some(table), .. } = stream else { continue };
            if orders.iter().any(|order| order.slot == slot && round < order.len) {
                tokens.extend(drafts.tokens.last().or(job.tokens.last()));
                sequences.push(Sequence::new(slot, table.position() + round, 1, table.pages(), table.state_id()));
                streams.push((job, drafts));
            }
        }
        let wanted = Vec::from_iter(0..sequences.len());
        let batch = Batch { tokens: &tokens, sequences: &sequences, wanted: &wanted, images: &[] };
        step.executor.draft(step.team, &batch, &mut |first_row: usize, rows: &mut [f32]| {
            for ((job, drafts), logits) in streams[first_row..].iter_mut().zip(rows.chunks_exact(output_width)) {
                // The two vocabularies may be padded to different lengths.
                row.clear();
                row.extend_from_slice(logits);
                row.resize(step.vocabulary.output_width(), f32::NEG_INFINITY);
                let context = Context { tokens: &job.tokens, drafts: &drafts.tokens, prompt_len: job.prompt_len };
                let token = job.sampler.pick(&mut row, context);
                drafts.tokens.push(token);
            }
        })?;
    }
    // The draft model goes through these tokens again in the step itself, so its recurrent state must go back.
    for order in orders {
        if let Some(ActiveStream { table: Some(table), .. }) = step.slots.get(order.slot) {
            step.kv.roll_back(step.executor, table)?;
        }
    }
    Ok(())
}
