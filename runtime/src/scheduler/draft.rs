//! Speculation: a decoding stream brings guesses at its next tokens into the step.
//!
//! Each token is still picked from the model's own logits, by seed and position, and a guess only tells whether the
//! next row of logits is of use. So drafts change how many steps an answer takes, and nothing else.

use tallow_kernels::cpu::Team;

use super::lookup::Lookup;
use super::{End, Scheduler, Stream};
use crate::Result;
use crate::engine::contain;
use crate::exec::{Batch, Sequence};

/// The chance that a draft model's guess is taken at first, and what an unused estimate drifts back to.
const HOPE: f32 = 0.7;
const LEARNING: f32 = 0.15;
const FORGETTING: f32 = 0.01;

/// How a model's drafts are made, and what they cost in steps of one token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Drafting {
    /// The most tokens in one.
    pub most: usize,
    /// What one more token adds to a step.
    pub token_cost: f32,
    /// A step of the draft model, and its logits in a row. None to look drafts up in the context.
    pub model: Option<(f32, usize)>,
}

impl Drafting {
    /// The length that gives the most tokens for the time, if all of `streams` drafted alike.
    fn length(&self, chances: impl Iterator<Item = f32>, streams: usize) -> usize {
        let (mut best, mut reach, mut gain) = ((0, 1.0), 1.0, 1.0);
        let cost = |len: usize| {
            let drafting = self.model.map_or(0.0, |model| model.0 * len as f32);
            1.0 + self.token_cost * (streams * (1 + len) - 1) as f32 + drafting
        };
        for (len, chance) in (1..=self.most).zip(chances) {
            reach *= chance;
            gain += reach;
            let speedup = gain * cost(0) / cost(len);
            best = if speedup > best.1 { (len, speedup) } else { best };
        }
        best.0
    }
}

/// One stream's drafts.
#[derive(Default)]
pub(super) struct Drafts {
    /// The guesses in the coming step.
    pub tokens: Vec<u32>,
    pub made: usize,
    pub accepted: usize,
    lookup: Option<Lookup>,
    /// How much less often than hoped the draft model is right.
    doubt: f32,
}

impl Drafts {
    /// Notes how many of the guesses were right.
    pub fn settle(&mut self, accepted: usize) {
        for index in 0..self.tokens.len().min(accepted + 1) {
            self.doubt += LEARNING * (HOPE - f32::from(index < accepted) - self.doubt);
        }
        self.doubt -= FORGETTING * self.doubt;
        (self.made, self.accepted) = (self.made + self.tokens.len(), self.accepted + accepted);
        self.tokens.clear();
    }
}

impl Scheduler {
    /// Gives drafts to the decoding streams of the coming step, out of the room and the pages that nobody needs.
    pub(super) fn draft(&mut self, team: &Team) {
        let Some(drafting) = self.drafting else { return };
        let taken: usize = self.running().map(|(_, stream)| stream.granted).sum();
        let (mut room, mut lengths) = (self.batch_size.saturating_sub(taken), Vec::new());
        for slot in self.by_age(|stream| stream.granted == 1 && stream.decoding()) {
            let Some(Stream { job, drafts, table: Some(table), .. }) = &mut self.streams[slot] else { continue };
            let most = room.min(job.max_tokens - job.generated() - 1);
            let wanted = if drafting.model.is_some() {
                drafting.length(std::iter::repeat_n(HOPE - drafts.doubt, most), taken)
            } else {
                let lookup = drafts.lookup.get_or_insert_with(Lookup::new);
                lookup.follow(&job.tokens, job.prompt_len);
                drafting.length(lookup.expected(&job.tokens).map(|guess| guess.1).take(most), taken)
            };
            let len = self.kv.reserve_draft(&mut *self.executor, table, wanted);
            room -= len;
            match &drafts.lookup {
                Some(lookup) => drafts.tokens.extend(lookup.expected(&job.tokens).map(|guess| guess.0).take(len)),
                None => lengths.extend((len > 0).then_some((slot, len))),
            }
        }
        if let Some((_, width)) = drafting.model
            && let Err(error) = contain(|| self.ask_draft_model(team, &lengths, width))
        {
            lengths.into_iter().for_each(|(slot, _)| self.end(slot, End::Failed(error.clone())));
        }
    }

    /// It picks with each stream's own sampler, so where the models agree, so do their draws.
    fn ask_draft_model(&mut self, team: &Team, lengths: &[(usize, usize)], width: usize) -> Result<()> {
        let mut row = Vec::new();
        for round in 0..lengths.iter().map(|own| own.1).max().unwrap_or(0) {
            let (mut tokens, mut runs, mut askers) = (Vec::new(), Vec::new(), Vec::new());
            for (slot, stream) in self.streams.iter_mut().enumerate() {
                let Some(Stream { job, drafts, table: Some(table), .. }) = stream else { continue };
                if lengths.iter().any(|&(own, len)| own == slot && round < len) {
                    tokens.extend(drafts.tokens.last().or(job.tokens.last()));
                    runs.push(Sequence::new(slot, table.position() + round, 1, table.pages(), table.state_id()));
                    askers.push((job, &mut drafts.tokens));
                }
            }
            let batch =
                Batch { tokens: &tokens, sequences: &runs, wanted: &Vec::from_iter(0..runs.len()), images: &[] };
            self.executor.draft(team, &batch, &mut |first, logits| {
                for ((job, guesses), logits) in askers[first..].iter_mut().zip(logits.chunks_exact(width)) {
                    row.clear();
                    row.extend_from_slice(logits);
                    row.resize(self.vocabulary.logits(), f32::NEG_INFINITY);
                    job.tokens.extend_from_slice(guesses);
                    guesses.push(job.sampler.pick(&mut row, &job.tokens, job.prompt_len));
                    job.tokens.truncate(job.tokens.len() - round);
                }
            })?;
        }
        let mut tables = lengths.iter().filter_map(|own| self.streams[own.0].as_ref()?.table.as_ref());
        tables.try_for_each(|table| self.kv.roll_back(&mut *self.executor, table))
    }
}
