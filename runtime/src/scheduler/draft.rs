//! Speculative decoding: a decoding stream brings drafts of its next tokens into the step.
//!
//! Each token is still sampled from the model's own logits, by seed and position. A draft only decides whether the next
//! row of logits is of use. So drafts change how many steps an answer takes, and nothing else.

use super::draft_network::{DraftNetwork, DraftOrder, NetworkKind};
use super::ngram::NgramLookup;
use super::slots::Ending;
use super::step::Step;
use super::stream::ActiveStream;
use crate::error::catch_panic;
use crate::exec::MAX_HEAD_STREAMS;

/// The acceptance rate that a stream expects of a draft network before it has tried it.
const INITIAL_ACCEPTANCE: f32 = 0.7;
/// The weight of the latest draft token in the estimate of that rate.
const LEARNING_RATE: f32 = 0.15;
/// How far each step moves the estimate back to the initial one, so that a stream which gave up tries again.
const FORGETTING_RATE: f32 = 0.01;

/// Makes a model's drafts. Its costs are in steps of the main model over one token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drafter {
    /// Whether it drafts what followed the same tokens earlier in the stream.
    pub uses_ngrams: bool,
    /// With both, each stream takes whichever promises more in that step.
    pub network: Option<DraftNetwork>,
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
    /// For an MTP head, the hidden state from which the stream's last token was picked. It is empty if unknown.
    pub hidden: Vec<f32>,
    lookup: Option<NgramLookup>,
    /// Whether `tokens` are from the draft network.
    are_from_network: bool,
    /// An estimate of how often that is right.
    acceptance_rate: f32,
}

impl Default for Drafts {
    fn default() -> Drafts {
        Drafts {
            tokens: Vec::new(),
            drafted: 0,
            accepted: 0,
            hidden: Vec::new(),
            lookup: None,
            are_from_network: false,
            acceptance_rate: INITIAL_ACCEPTANCE,
        }
    }
}

impl Drafts {
    /// For when the stream's tokens have moved.
    pub fn forget_tokens(&mut self) {
        self.lookup = None;
        self.hidden.clear();
    }

    /// Learns from a step in which the first `accepted` drafts were right.
    pub fn finish_step(&mut self, accepted: usize) {
        // The drafts after the first wrong one were never checked.
        let checked = self.tokens.len().min(accepted + 1);
        if self.are_from_network {
            for index in 0..checked {
                self.acceptance_rate += LEARNING_RATE * (f32::from(index < accepted) - self.acceptance_rate);
            }
        }
        self.acceptance_rate += FORGETTING_RATE * (INITIAL_ACCEPTANCE - self.acceptance_rate);
        self.drafted += self.tokens.len();
        self.accepted += accepted;
        self.tokens.clear();
    }
}

/// A length for a draft.
#[derive(Clone, Copy)]
struct Choice {
    len: usize,
    /// How many times faster it is expected to be than no draft.
    speedup: f32,
}

const NO_DRAFT: Choice = Choice { len: 0, speedup: 1.0 };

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
            let mut of_ngrams = NO_DRAFT;
            if self.uses_ngrams {
                let lookup = drafts.lookup.get_or_insert_with(NgramLookup::new);
                lookup.update(&job.tokens, job.prompt_len);
                let chances = lookup.guesses(&job.tokens).map(|guess| guess.chance).take(max_len);
                of_ngrams = self.best_len(chances, 0.0, batch_tokens);
            }
            let mut of_network = NO_DRAFT;
            if let Some(network) = self.network {
                let longest = match network.kind {
                    NetworkKind::Model => max_len,
                    _ if drafts.hidden.is_empty() || orders.len() == MAX_HEAD_STREAMS => 0,
                    _ => max_len.min(step.kv.longest_cheap_draft()),
                };
                let chances = std::iter::repeat_n(drafts.acceptance_rate, longest);
                of_network = self.best_len(chances, network.step_cost, batch_tokens);
            }

            drafts.are_from_network = of_network.speedup > of_ngrams.speedup;
            let wanted = if drafts.are_from_network { of_network.len } else { of_ngrams.len };
            let len = step.kv.reserve_draft(step.executor, table, wanted);
            room -= len;
            if drafts.are_from_network {
                orders.extend((len > 0).then_some(DraftOrder { slot, len }));
            } else if let Some(lookup) = &drafts.lookup {
                drafts.tokens.extend(lookup.guesses(&job.tokens).map(|guess| guess.token).take(len));
            }
        }
        if let Some(network) = self.network
            && let Err(error) = catch_panic(|| network.fill(step, &orders))
        {
            for order in orders {
                step.end(order.slot, Ending::Failed(error.clone()));
            }
        }
    }

    /// The draft length that gives the most tokens for the time, supposing that each of the step's `batch_tokens` were
    /// a stream that drafts as many. Each of `chances` is that of a token being accepted once those before it were, and
    /// making each token takes `drafting_cost`.
    fn best_len(&self, chances: impl Iterator<Item = f32>, drafting_cost: f32, batch_tokens: usize) -> Choice {
        let cost =
            |len: usize| 1.0 + self.token_cost * (batch_tokens * (1 + len) - 1) as f32 + drafting_cost * len as f32;
        let mut best = NO_DRAFT;
        let mut all_accepted = 1.0;
        let mut expected_tokens = 1.0;
        for (len, chance) in (1..=self.max_len).zip(chances) {
            all_accepted *= chance;
            expected_tokens += all_accepted;
            let speedup = expected_tokens * cost(0) / cost(len);
            if speedup > best.speedup {
                best = Choice { len, speedup };
            }
        }
        best
    }
}
