//! One step: the scheduled tokens go through the model, and what comes out is added to their streams.
//!
//! A row of output is used in one of three ways. It is *sampled* for the next token, *scored* for the logprob of a
//! prompt's token, or *pooled* into an embedding.

use std::time::Instant;

use tallow_kernels::cpu::Team;

use super::batch::BatchBuilder;
use super::job::Vocabulary;
use super::outputs::{Consumer, Consumers, Outcome};
use super::slots::{Ending, Slots};
use super::stream::ActiveStream;
use crate::error::catch_panic;
use crate::exec::Executor;
use crate::kv::KvCache;
use crate::{Event, Finish, Result, Snapshot};

/// What a step works with. Each scheduled stream has the pages that it will write.
pub(super) struct Step<'a> {
    pub team: &'a Team,
    pub executor: &'a mut dyn Executor,
    pub kv: &'a mut KvCache,
    pub slots: &'a mut Slots,
    pub stats: &'a mut Snapshot,
    pub vocabulary: &'a dyn Vocabulary,
}

impl Step<'_> {
    /// A failure of the forward pass ends every stream in it. Any other failure ends only its own stream.
    pub fn run(mut self) {
        let slots = Vec::from_iter(self.scheduled_streams().map(|(slot, _)| slot));
        if slots.is_empty() {
            return;
        }
        let has_decode = self.scheduled_streams().any(|(_, stream)| stream.is_decoding());
        let has_prefill = self.scheduled_streams().any(|(_, stream)| !stream.is_decoding());
        let start = Instant::now();
        let outcomes = match catch_panic(|| self.forward()) {
            Ok(outcomes) => outcomes,
            Err(error) => {
                for slot in slots {
                    self.end(slot, Ending::Failed(error.clone()));
                }
                return;
            }
        };
        let now = Instant::now();

        // The outcomes are in the order of the slots too. A stream may have none, or one for each token that it scores.
        let mut outcomes = outcomes.into_iter().peekable();
        for &slot in &slots {
            let own = Vec::from_iter(std::iter::from_fn(|| outcomes.next_if(|outcome| outcome.slot == slot)));
            match self.advance_stream(slot, own, now) {
                Ok(None) => {}
                Ok(Some(finish)) => self.end(slot, Ending::Finished(finish)),
                Err(error) => self.end(slot, Ending::Failed(error)),
            }
        }

        self.stats.steps += 1;
        self.stats.stream_steps += slots.len() as u64;
        // A mixed step counts in full towards both times.
        if has_prefill {
            self.stats.prompt_time += now - start;
        }
        if has_decode {
            self.stats.generation_time += now - start;
        }
    }

    pub fn end(&mut self, slot: usize, ending: Ending) {
        self.slots.end(slot, ending, self.kv, self.stats);
    }

    fn scheduled_streams(&self) -> impl Iterator<Item = (usize, &ActiveStream)> {
        self.slots.running().filter(|(_, stream)| stream.scheduled > 0)
    }

    /// Builds the batch, runs the model over it, and samples, scores or pools the rows as they come.
    fn forward(&mut self) -> Result<Vec<Outcome>> {
        let mut builder = BatchBuilder::default();
        for (slot, stream) in self.slots.running_mut().filter(|(_, stream)| stream.scheduled > 0) {
            builder.add(slot, stream);
        }
        let BatchBuilder { inputs, consumers } = builder;
        let mut sink = Consumers { all: consumers, team: self.team, width: self.vocabulary.output_width() };
        self.executor.step(self.team, &inputs.batch(), &mut sink)?;
        Ok(sink.all.into_iter().map(Consumer::into_outcome).collect())
    }

    /// Hands a stream's job its outcomes: the logprobs of scored tokens, and sampled tokens, which it appends. Then
    /// commits to the KV cache what the stream keeps. It returns why the answer ends, if it does.
    fn advance_stream(&mut self, slot: usize, outcomes: Vec<Outcome>, now: Instant) -> Result<Option<Finish>> {
        let stream = self.slots.get_mut(slot).expect("a scheduled stream is running");
        let was_decoding = stream.is_decoding();
        let scheduled = std::mem::take(&mut stream.scheduled);
        stream.report_prefill(stream.position() + scheduled, now)?;
        let job = &mut stream.job;
        let len_before = job.tokens.len();

        let mut finish = None;
        for outcome in outcomes {
            let mut hidden = outcome.hidden.into_iter();
            let mut captured = outcome.captured.into_iter().peekable();
            let mut tokens = outcome.tokens?.into_iter();
            while finish.is_none() {
                if let Some(row) = captured.next_if(|row| row.position == job.next_output) {
                    job.outbox.push(Event::Row(row))?;
                }
                let Some(token) = tokens.next() else { break };
                finish = job.accept(token, self.vocabulary)?;
                stream.drafts.hidden = hidden.next().unwrap_or_default();
            }
        }
        let generated = job.tokens.len() - len_before;

        // Every generated token but the last is a draft that was right, and so has its keys and values already.
        let accepted_drafts = generated.saturating_sub(1);
        let kept = scheduled + accepted_drafts;
        let written = scheduled + stream.drafts.tokens.len();
        let table = stream.table.as_mut().expect("a scheduled stream has a page table");
        self.kv.commit_step(self.executor, table, &job.tokens, kept, written)?;
        self.stats.drafts += u64::from(written > scheduled);
        self.stats.drafted_tokens += (written - scheduled) as u64;
        self.stats.accepted_tokens += accepted_drafts as u64;
        stream.drafts.finish_step(accepted_drafts);
        let position = table.position();
        // Pooling yields no tokens, so `accept` has not recorded that these rows were used.
        if job.pooled.is_some() {
            job.next_output = job.next_output.max(position);
        }
        // A request that only scores or embeds is done once all its tokens are computed.
        if generated == 0 && position == job.tokens.len() {
            finish = Some(Finish::Length);
        }

        if !was_decoding {
            self.stats.prompt_tokens += scheduled as u64;
        }
        self.stats.longest_stream = self.stats.longest_stream.max(position);
        stream.record_generated(generated, now, self.stats);
        Ok(finish)
    }
}
