//! A request in its slot.

use std::time::Instant;

use super::batch::Bid;
use super::draft::Drafts;
use super::job::Job;
use crate::kv::PageTable;
use crate::{Finish, Slot, Summary};

pub(super) struct Stream {
    pub job: Job,
    /// None while it waits for pages, or for another stream to compute a prefix that they share.
    pub table: Option<PageTable>,
    /// Prompt tokens that came from the cache. None until it first has a table.
    pub cached: Option<usize>,
    /// Its tokens in the coming step.
    pub granted: usize,
    pub passed_over: usize,
    pub drafts: Drafts,
    /// Since when its reader has been too far behind.
    pub paused: Option<Instant>,
    pub admitted: Instant,
    /// When its first and its latest token were generated.
    pub generating: Option<(Instant, Instant)>,
}

impl Stream {
    pub fn new(job: Job, admitted: Instant) -> Stream {
        Stream {
            job,
            table: None,
            cached: None,
            granted: 0,
            passed_over: 0,
            drafts: Drafts::default(),
            paused: None,
            admitted,
            generating: None,
        }
    }

    pub fn serial(&self) -> u64 {
        self.job.ticket.serial
    }

    pub fn position(&self) -> usize {
        self.table.as_ref().map_or(0, PageTable::position)
    }

    pub fn decoding(&self) -> bool {
        self.job.generated() > 0 && self.position() + 1 == self.job.tokens.len()
    }

    /// Its table, unless it is paused.
    pub fn ready(&self) -> Option<&PageTable> {
        self.table.as_ref().filter(|_| self.paused.is_none())
    }

    /// With `mutual`, a tile is a run of its own.
    pub fn bid(&self, slot: usize, mutual: bool) -> Option<Bid> {
        let (table, total) = (self.ready()?, self.job.tokens.len());
        let (position, mut end) = (table.position(), self.awaited_tile().map_or(total, |placed| placed.tokens.start));
        let tile = self.job.tiles.iter().map(|placed| &placed.tokens).find(|tokens| mutual && tokens.end > position);
        if let Some(tile) = tile {
            end = end.min(if tile.start == position { tile.end } else { tile.start });
        }
        (end > position).then(|| Bid {
            slot,
            serial: self.serial(),
            decoding: self.decoding(),
            position,
            most: table.longest_chunk(end),
            whole: self.job.is_mutual() || tile.is_some_and(|tile| tile.start == position),
            remaining: total - table.filled(),
            passed_over: self.passed_over,
            granted: 0,
        })
    }

    pub fn describe(&self, id: usize) -> Slot {
        Slot {
            id,
            busy: true,
            request: Some(self.serial()),
            window: self.job.window,
            prompt_tokens: self.job.prompt_len,
            cached_tokens: self.cached.unwrap_or(0),
            position: self.position(),
            generated_tokens: self.job.generated(),
            max_tokens: self.job.max_tokens,
        }
    }

    pub fn summary(&mut self, slot: usize, finish: Finish, now: Instant) -> Summary {
        let (first, last) = self.generating.unwrap_or((now, now));
        Summary {
            finish,
            prompt_tokens: self.job.prompt_len,
            cached_tokens: self.cached.unwrap_or(0),
            generated_tokens: self.job.generated(),
            reasoning_tokens: self.job.reasoning_tokens,
            drafted_tokens: self.drafts.made,
            accepted_tokens: self.drafts.accepted,
            pooled: self.job.pooled.take().map(|pooled| pooled.sum).unwrap_or_default(),
            window: self.job.window,
            slot,
            queue_time: self.admitted - self.job.arrived,
            prompt_time: first - self.admitted,
            generation_time: last - first,
        }
    }
}
