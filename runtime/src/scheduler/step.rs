//! One step: the chosen tokens go through the executor, and its logits become events.

use std::ops::Range;
use std::time::Instant;

use tallow_kernels::cpu::Team;
use tallow_models::Pooling;

use super::rows::{self, Ask, Rows};
use super::vision::Placed;
use super::{End, Job, Scheduler};
use crate::engine::contain;
use crate::exec::{Batch, ImageRows, Sequence};
use crate::kv::is_image;
use crate::{Finish, Result, Token};

/// The tokens that were scored or picked for a slot, or why there are none.
type Outcome = (usize, Result<Vec<Token>>);

impl Scheduler {
    pub(super) fn step(&mut self, team: &Team) {
        let slots: Vec<usize> = self.running().filter(|(_, stream)| stream.granted > 0).map(|(slot, _)| slot).collect();
        if slots.is_empty() {
            return;
        }
        let start = Instant::now();
        // For the length of the step, drafts count as tokens.
        self.streams.iter_mut().flatten().for_each(|stream| stream.job.tokens.extend(&stream.drafts.tokens));
        let outcomes = contain(|| self.execute(team));
        for stream in self.streams.iter_mut().flatten() {
            stream.job.tokens.truncate(stream.job.tokens.len() - stream.drafts.tokens.len());
        }
        match outcomes {
            Ok(outcomes) => self.settle(&slots, outcomes, start),
            Err(error) => slots.into_iter().for_each(|slot| self.end(slot, End::Failed(error.clone()))),
        }
    }

    fn execute(&mut self, team: &Team) -> Result<Vec<Outcome>> {
        let (mut batched, mut runs, mut wanted, mut all) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut embedded, tiles_are_mutual) = (Vec::new(), self.tiles_are_mutual());
        for (slot, stream) in self.streams.iter_mut().enumerate() {
            let Some(stream) = stream.as_mut().filter(|stream| stream.granted > 0) else { continue };
            let Some(table) = &stream.table else { continue };
            let Job { ref tokens, ref tiles, prompt_len, next, max_tokens, logprobs, .. } = stream.job;
            let (position, len) = (table.position(), stream.granted + stream.drafts.tokens.len());
            let mut run = Sequence::new(slot, position, len, table.pages(), table.state_id());
            run.mutual = tiles_are_mutual && is_image(&tokens[position]);
            let mut want = |positions: Range<usize>, ask, logprobs| {
                let range = wanted.len()..wanted.len() + positions.len();
                wanted.extend(positions.map(|own| batched.len() + own - position));
                all.push(Rows { slot, range, ask, logprobs, tokens: Vec::new(), failure: None });
            };
            // The logits at one position are about the token at the next.
            let scored = if stream.job.pooled.is_some() { 0 } else { prompt_len };
            for (index, &id) in tokens[..scored].iter().enumerate().take(position + len + 1).skip(next) {
                want(index - 1..index, Ask::Score(id), logprobs.or(Some(0)));
            }
            if let Some(pooled) = &mut stream.job.pooled {
                (run.mutual, run.second_segment) = (pooled.kind.mutual, Some(pooled.second));
                let taken = match pooled.kind.pooling {
                    Pooling::First => 0..1,
                    Pooling::Mean => 0..prompt_len,
                    Pooling::Last => prompt_len - 1..prompt_len,
                };
                // After a preemption, some have been added already.
                let now = taken.start.max(position).max(next - 1)..taken.end.min(position + len);
                if !now.is_empty() {
                    want(now, Ask::Pool(&mut pooled.sum, (taken.len() as f32).recip()), None);
                }
            } else if position + len == tokens.len() && max_tokens > 0 {
                let (sampler, constraint) = (&mut stream.job.sampler, stream.job.constraint.as_mut());
                want(
                    position + stream.granted - 1..tokens.len(),
                    Ask::Pick { sampler, constraint, tokens, prompt_len },
                    logprobs,
                );
            }
            for Placed { tokens: tile, encoded, .. } in tiles {
                let (start, end) = (tile.start.max(position), tile.end.min(position + len));
                if let Some(encoded) = encoded.as_ref().filter(|_| start < end) {
                    let at = |position: usize| (position - tile.start) * (encoded.len() / tile.len());
                    embedded.push(ImageRows {
                        first_token: batched.len() + start - position,
                        embeddings: &encoded[at(start)..at(end)],
                    });
                }
            }
            batched
                .extend(tokens[position..position + len].iter().map(|token| if is_image(token) { 0 } else { *token }));
            runs.push(run);
        }
        let width = self.vocabulary.logits();
        let batch = Batch { tokens: &batched, sequences: &runs, wanted: &wanted, images: &embedded };
        self.executor.step(team, &batch, &mut |first, logits| rows::share_out(&mut all, team, first, logits, width))?;
        Ok(all.into_iter().map(|rows| (rows.slot, rows.failure.map_or(Ok(rows.tokens), Err))).collect())
    }

    fn settle(&mut self, slots: &[usize], outcomes: Vec<Outcome>, start: Instant) {
        let now = Instant::now();
        let (mut prefilled, mut decoded) = (false, false);
        let mut outcomes = outcomes.into_iter().peekable();
        for &slot in slots {
            let own = std::iter::from_fn(|| Some(outcomes.next_if(|outcome| outcome.0 == slot)?.1));
            let decoding = self.streams[slot].as_ref().is_some_and(|stream| stream.decoding());
            (prefilled, decoded) = (prefilled || !decoding, decoded || decoding);
            match self.settle_stream(slot, Vec::from_iter(own), now) {
                Ok(None) => {}
                Ok(Some(finish)) => self.end(slot, End::Finished(finish)),
                Err(error) => self.end(slot, End::Failed(error)),
            }
        }
        self.stats.steps += 1;
        self.stats.stream_steps += slots.len() as u64;
        self.stats.prompt_time += (now - start) * u32::from(prefilled);
        self.stats.generation_time += (now - start) * u32::from(decoded);
    }

    fn settle_stream(
        &mut self,
        slot: usize,
        outcomes: Vec<Result<Vec<Token>>>,
        now: Instant,
    ) -> Result<Option<Finish>> {
        let Some(stream) = &mut self.streams[slot] else { return Ok(None) };
        let (granted, decoding) = (std::mem::take(&mut stream.granted), stream.decoding());
        let (job, stats) = (&mut stream.job, &mut self.stats);
        let Some(table) = &mut stream.table else { return Ok(None) };
        let (known, mut finish) = (job.tokens.len(), None);
        for tokens in outcomes {
            for token in tokens? {
                if finish.is_none() {
                    finish = job.accept(token, &*self.vocabulary)?;
                }
            }
        }
        let generated = job.tokens.len() - known;
        let (drafted, accepted) = (stream.drafts.tokens.len(), generated.saturating_sub(1));
        self.kv.commit_draft(&mut *self.executor, table, &job.tokens, granted + accepted, granted + drafted)?;
        stream.drafts.settle(accepted);
        stats.prompt_tokens += if decoding { 0 } else { granted as u64 };
        stats.generated_tokens += generated as u64;
        if generated > 0 {
            match stream.generating {
                Some((_, last)) => {
                    (0..generated).for_each(|_| stats.inter_token_time.record((now - last) / generated as u32))
                }
                None => stats.time_to_first_token.record(now - job.arrived),
            }
            stream.generating.get_or_insert((now, now)).1 = now;
        } else if table.position() == known {
            finish = Some(Finish::Length);
        } else if job.pooled.is_some() {
            job.next = job.next.max(table.position() + 1);
        }
        stats.longest_stream = stats.longest_stream.max(table.position());
        Ok(finish)
    }
}
