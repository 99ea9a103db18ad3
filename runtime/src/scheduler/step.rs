//! One step: the chosen tokens go through the executor, and its logits become events.

use std::time::Instant;

use tallow_kernels::cpu::Team;

use super::vision::Placed;
use super::{End, Job, Scheduler};
use crate::engine::contain;
use crate::exec::{Batch, Run};
use crate::kv::is_image;
use crate::sample::{self, Sampler};
use crate::{Error, Finish, Result, Token};

/// A row of logits that a stream waits for.
struct Row<'a> {
    slot: usize,
    ask: Ask<'a>,
    logprobs: Option<usize>,
    token: Option<Token>,
}

enum Ask<'a> {
    Score(u32),
    Pick { sampler: &'a mut Sampler, tokens: &'a [u32], prompt_len: usize },
}

impl Row<'_> {
    fn read(&mut self, logits: &mut [f32]) {
        let id = match &mut self.ask {
            Ask::Score(id) => *id,
            Ask::Pick { sampler, tokens, prompt_len } => sampler.pick(logits, tokens, *prompt_len),
        };
        let (logprob, top) = self.logprobs.map(|top| sample::logprobs(logits, id, top)).unzip();
        self.token = Some(Token { id, text: String::new(), ends_turn: false, logprob, top: top.unwrap_or_default() });
    }
}

impl Scheduler {
    pub(super) fn step(&mut self, team: &Team) {
        let slots: Vec<usize> = self.running().filter(|(_, stream)| stream.granted > 0).map(|(slot, _)| slot).collect();
        if slots.is_empty() {
            return;
        }
        let start = Instant::now();
        match contain(|| self.execute(team)) {
            Ok(tokens) => self.settle(&slots, tokens, start),
            Err(error) => slots.into_iter().for_each(|slot| self.end(slot, End::Failed(error.clone()))),
        }
    }

    /// Returns each scored or picked token with its slot. No stream changes until the whole step has succeeded.
    fn execute(&mut self, team: &Team) -> Result<Vec<(usize, Token)>> {
        let (mut batched, mut runs, mut wanted, mut rows) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut embedded, tiles_are_mutual) = (Vec::new(), self.tiles_are_mutual());
        for (slot, stream) in self.streams.iter_mut().enumerate() {
            let Some(stream) = stream.as_mut().filter(|stream| stream.granted > 0) else { continue };
            let Some(table) = &stream.table else { continue };
            let Job { ref tokens, ref tiles, ref mut sampler, prompt_len, next, max_tokens, logprobs, .. } = stream.job;
            let (position, len) = (table.position(), stream.granted);
            // The logits at one position are about the token at the next.
            let mut want = |index: usize, ask, logprobs| {
                wanted.push(batched.len() + index - 1 - position);
                rows.push(Row { slot, ask, logprobs, token: None });
            };
            for (index, &id) in tokens.iter().enumerate().take(position + len + 1).skip(next) {
                want(index, Ask::Score(id), logprobs.or(Some(0)));
            }
            if position + len == tokens.len() && max_tokens > 0 {
                want(tokens.len(), Ask::Pick { sampler, tokens, prompt_len }, logprobs);
            }
            for Placed { tokens: tile, encoded, .. } in tiles {
                let (start, end) = (tile.start.max(position), tile.end.min(position + len));
                if let Some(encoded) = encoded.as_ref().filter(|_| start < end) {
                    let at = |position: usize| (position - tile.start) * (encoded.len() / tile.len());
                    embedded.push((batched.len() + start - position, &encoded[at(start)..at(end)]));
                }
            }
            batched
                .extend(tokens[position..position + len].iter().map(|token| if is_image(token) { 0 } else { *token }));
            let mutual = tiles_are_mutual && is_image(&tokens[position]);
            runs.push(Run { slot, position, len, pages: table.pages(), state: table.state(), mutual });
        }
        let width = self.vocabulary.logits();
        let batch = Batch { tokens: &batched, runs: &runs, wanted: &wanted, embedded: &embedded };
        self.kv.executor.step(team, &batch, &mut |first, logits| {
            let mut pairs: Vec<_> = rows[first..].iter_mut().zip(logits.chunks_exact_mut(width)).collect();
            team.for_each(&mut pairs, |_, (row, logits)| row.read(logits));
        })?;
        let tokens: Option<_> = rows.into_iter().map(|row| Some((row.slot, row.token?))).collect();
        tokens.ok_or_else(|| Error::Engine("the device left out logits that a step asked for.".into()))
    }

    fn settle(&mut self, slots: &[usize], tokens: Vec<(usize, Token)>, start: Instant) {
        let now = Instant::now();
        let (mut prefilled, mut decoded) = (false, false);
        let mut tokens = tokens.into_iter().peekable();
        for &slot in slots {
            let Some(stream) = &mut self.streams[slot] else { continue };
            let (computed, decoding) = (std::mem::take(&mut stream.granted), stream.decoding());
            let (job, stats) = (&mut stream.job, &mut self.stats);
            let Some(table) = &mut stream.table else { continue };
            self.kv.commit(table, &job.tokens, computed);
            (prefilled, decoded) = (prefilled || !decoding, decoded || decoding);
            stats.prompt_tokens += if decoding { 0 } else { computed as u64 };

            let known = job.tokens.len();
            let mut finish = None;
            while let Some((_, token)) = tokens.next_if(|token| token.0 == slot) {
                finish = job.accept(token, &*self.vocabulary);
            }
            if job.tokens.len() > known {
                stats.generated_tokens += 1;
                match stream.generating {
                    Some((_, last)) => stats.inter_token_time.record(now - last),
                    None => stats.time_to_first_token.record(now - job.arrived),
                }
                stream.generating.get_or_insert((now, now)).1 = now;
            } else if table.position() == known {
                finish = Some(Finish::Length);
            }
            stats.longest_stream = stats.longest_stream.max(table.position());
            if let Some(finish) = finish {
                self.end(slot, End::Finished(finish));
            }
        }
        self.stats.steps += 1;
        self.stats.stream_steps += slots.len() as u64;
        self.stats.prompt_time += (now - start) * u32::from(prefilled);
        self.stats.generation_time += (now - start) * u32::from(decoded);
    }
}
