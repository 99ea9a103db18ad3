//! A request while it has a slot.

use std::time::Instant;

use super::disk::DiskWait;
use super::draft::Drafts;
use super::job::Job;
use super::tiles::PromptTile;
use crate::kv::PageTable;
use crate::{Event, Finish, Prefill, Result, Slot, Snapshot, Summary};

pub(super) struct ActiveStream {
    pub job: Job,
    /// None while it waits for pages, for the disk, or for another stream to compute a prefix that they share.
    pub table: Option<PageTable>,
    pub disk: DiskWait,
    /// The tokens of its prompt that came from the cache. None until it first has a table.
    pub cached_tokens: Option<usize>,
    /// How many of its tokens are in the coming step, drafts aside.
    pub scheduled: usize,
    /// The steps in a row that it was ready for, and left out of.
    pub skipped_steps: usize,
    pub drafts: Drafts,
    /// Set while its reader is too far behind.
    pub paused_since: Option<Instant>,
    admitted_at: Instant,
    prefill_began_at: Option<Instant>,
    first_token_at: Option<Instant>,
    latest_token_at: Option<Instant>,
}

impl ActiveStream {
    pub fn new(job: Job, admitted_at: Instant) -> ActiveStream {
        ActiveStream {
            job,
            table: None,
            disk: DiskWait::NotAsked,
            cached_tokens: None,
            scheduled: 0,
            skipped_steps: 0,
            drafts: Drafts::default(),
            paused_since: None,
            admitted_at,
            prefill_began_at: None,
            first_token_at: None,
            latest_token_at: None,
        }
    }

    /// It rises in the order in which requests arrive.
    pub fn serial(&self) -> u64 {
        self.job.ticket.serial
    }

    /// The next position to compute.
    pub fn position(&self) -> usize {
        self.table.as_ref().map_or(0, PageTable::position)
    }

    /// Whether all that it has to compute is the token that it generated last.
    pub fn is_decoding(&self) -> bool {
        self.job.generated() > 0 && self.position() + 1 == self.job.tokens.len()
    }

    /// Whether it has had a page table before, which only a preemption or a context shift takes away.
    pub fn was_preempted(&self) -> bool {
        self.cached_tokens.is_some()
    }

    /// Whether its next page table may start with what is cached.
    pub fn takes_from_cache(&self) -> bool {
        !self.job.is_bidirectional() && (self.job.cache_prompt || self.was_preempted())
    }

    pub fn is_paused(&self) -> bool {
        self.paused_since.is_some()
    }

    /// Its table, if it has one and is not paused.
    pub fn ready_table(&self) -> Option<&PageTable> {
        self.table.as_ref().filter(|_| !self.is_paused())
    }

    /// The first tile ahead of it that the vision encoder has yet to encode.
    pub fn awaited_tile(&self) -> Option<&PromptTile> {
        let position = self.ready_table()?.position();
        self.job.images.tiles.iter().find(|tile| tile.positions.end > position && tile.embeddings.is_none())
    }

    /// Tells its reader that `done` tokens of the prompt are in place, if the request asked for that.
    pub fn report_prefill(&mut self, done: usize, now: Instant) -> Result<()> {
        if !self.job.reports_prefill || self.job.generated() > 0 {
            return Ok(());
        }
        let elapsed = now - *self.prefill_began_at.get_or_insert(now);
        let cached = self.cached_tokens.unwrap_or(0);
        let prefill = Prefill { total: self.job.prompt_len, cached, done: done.max(cached), elapsed };
        self.job.outbox.push(Event::Prefill(prefill))
    }

    /// Counts the tokens that a step has generated, and the time that they took.
    pub fn record_generated(&mut self, count: usize, now: Instant, stats: &mut Snapshot) {
        if count == 0 {
            return;
        }
        stats.generated_tokens += count as u64;
        if let Some(latest) = self.latest_token_at {
            for _ in 0..count {
                stats.inter_token_time.record((now - latest) / count as u32);
            }
        } else {
            stats.time_to_first_token.record(now - self.job.arrived);
            self.first_token_at = Some(now);
        }
        self.latest_token_at = Some(now);
    }

    pub fn describe(&self, id: usize) -> Slot {
        Slot {
            id,
            busy: true,
            request: Some(self.serial()),
            window: self.job.window,
            prompt_tokens: self.job.whole_prompt_len,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            position: self.position(),
            generated_tokens: self.job.generated(),
            max_tokens: self.job.max_tokens,
        }
    }

    pub fn summary(&mut self, slot: usize, finish: Finish, now: Instant) -> Summary {
        let first_token_at = self.first_token_at.unwrap_or(now);
        Summary {
            window_full: finish == Finish::Length && self.job.has_filled_window(),
            finish,
            prompt_tokens: self.job.whole_prompt_len,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            generated_tokens: self.job.generated(),
            reasoning_tokens: self.job.reasoning_tokens,
            drafted_tokens: self.drafts.drafted,
            accepted_tokens: self.drafts.accepted,
            discarded_tokens: self.job.sampler.discarded,
            pooled: self.job.pooled.take().map(|pooled| pooled.sum).unwrap_or_default(),
            window: self.job.window,
            slot,
            queue_time: self.admitted_at - self.job.arrived,
            prompt_time: first_token_at - self.admitted_at,
            generation_time: self.latest_token_at.unwrap_or(now) - first_token_at,
        }
    }
}
