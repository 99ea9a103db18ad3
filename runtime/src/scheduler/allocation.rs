//! Which streams get KV pages when there are not enough for all.
//!
//! A stream starts only once the pages of its whole prompt can be had. To grow, it evicts from the prefix cache, and
//! then preempts the newest stream, which may be itself. The pool holds any one window, so the oldest always finishes.

use std::time::Instant;

use super::disk::{DiskCache, DiskWait};
use super::job::{ApproximateReuse, Job, Vocabulary};
use super::slots::{Ending, Slots};
use super::stream::ActiveStream;
use crate::exec::KvStorage;
use crate::kv::{KvCache, Reuse, Sharing, common_len};
use crate::{Error, Result, Snapshot};

/// A stream waits for another to compute their common prefix only if that saves this many tokens.
const MIN_TOKENS_TO_WAIT_FOR: usize = 8;

pub(super) struct Allocator<'a> {
    pub kv: &'a mut KvCache,
    pub storage: &'a mut dyn KvStorage,
    pub slots: &'a mut Slots,
    pub stats: &'a mut Snapshot,
    pub vocabulary: &'a dyn Vocabulary,
    pub disk: Option<&'a DiskCache>,
}

/// What came of trying to give a stream its page table.
#[derive(PartialEq, Eq)]
enum Opening {
    Opened,
    /// Its prefix is being read from the disk, or another stream is computing it.
    AwaitsPrefix,
    OutOfPages,
}

impl Allocator<'_> {
    /// Gives page tables to the streams that have none, oldest first. Once one lacks pages, no newer one may take any.
    pub fn open_tables(&mut self) {
        for slot in self.slots.oldest_first(|stream| stream.table.is_none() && !stream.is_paused()) {
            match self.open_table(slot) {
                Ok(Opening::Opened | Opening::AwaitsPrefix) => {}
                Ok(Opening::OutOfPages) => return,
                Err(error) => self.fail(slot, error),
            }
        }
    }

    fn open_table(&mut self, slot: usize) -> Result<Opening> {
        // A preemption changes what is cached, so the reuse is worked out anew after each.
        let reuse = loop {
            let stream = self.slots.get(slot).expect("only running streams are opened");
            let Some(reuse) = self.find_reuse(slot, stream) else { return Ok(Opening::AwaitsPrefix) };
            if self.has_room_for(&stream.job, &reuse) {
                break reuse;
            }
            // A stream that is starting may take pages only from one whose reader is behind.
            match self.victim().filter(|&victim| self.slots.get(victim).is_some_and(ActiveStream::is_paused)) {
                Some(victim) => self.preempt(victim),
                None => return Ok(Opening::OutOfPages),
            }
        };
        if self.disk.is_some_and(|disk| disk.holds_up(slot, reuse.prefix_len(), self.kv, self.slots)) {
            return Ok(Opening::AwaitsPrefix);
        }
        let stream = self.slots.get_mut(slot).expect("only running streams are opened");
        stream.disk = DiskWait::NotAsked;
        let tokens = &stream.job.tokens;
        let is_first_table = stream.cached_tokens.is_none();
        let sharing = if stream.job.cache_prompt { Sharing::WhileRunning } else { Sharing::AfterClosing };
        let table = stream.table.insert(self.kv.open(self.storage, slot, &reuse, tokens, sharing)?);
        if is_first_table {
            let cached = table.filled();
            stream.cached_tokens = Some(cached);
            self.stats.cache_hits += u64::from(cached > 0);
            self.stats.cached_tokens += cached as u64;
            self.stats.shifted_tokens += cached.saturating_sub(reuse.prefix_len()) as u64;
        }
        // Another model may have taken shared memory since `has_room_for`. The stream then keeps its table, and gets the
        // remaining pages as it grows.
        let has_all_pages = self.kv.reserve(self.storage, table, tokens.len())?;
        if is_first_table {
            stream.report_prefill(0, Instant::now())?;
        }
        Ok(if has_all_pages { Opening::Opened } else { Opening::OutOfPages })
    }

    fn has_room_for(&self, job: &Job, reuse: &Reuse) -> bool {
        // Each running stream is left a page to grow into, so that this one is not preempted at once.
        let headroom = self.slots.running().filter(|(_, other)| other.ready_table().is_some()).count();
        self.kv.pages_needed(reuse, job.tokens.len()) + headroom <= self.kv.available() && self.kv.can_start_stream()
    }

    /// What the stream can take from the cache and from other streams. None if it does better to wait for one of them.
    fn find_reuse(&self, slot: usize, stream: &ActiveStream) -> Option<Reuse> {
        let job = &stream.job;
        if !stream.takes_from_cache() {
            return Some(Reuse::nothing(job.salt()));
        }
        // The tokens from `next_output` on must be computed, because their outputs are needed.
        let reusable = &job.tokens[..job.next_output];
        let mut reuse = self.kv.find_exact(reusable, job.salt());
        let mut being_computed = 0;
        for (_, other) in self.slots.running().filter(|(_, other)| other.job.salt() == job.salt()) {
            let Some(table) = &other.table else { continue };
            let common = job.round_down_to_tile(common_len(&other.job.tokens, reusable).min(table.shareable()));
            reuse.offer(table.prefix(common));
            let is_prefilling = !other.is_paused() && !other.is_decoding();
            if is_prefilling && common >= other.cached_tokens.unwrap_or(0) + MIN_TOKENS_TO_WAIT_FOR {
                being_computed = being_computed.max(common);
            }
        }
        // After a preemption the slot's history is the stream's own, and nothing in it has moved.
        let approximate = if stream.was_preempted() { ApproximateReuse::SlotPrefix } else { job.approximate_reuse };
        if approximate != ApproximateReuse::Never {
            self.kv.find_in_slot(&mut reuse, slot, &job.tokens, reusable.len(), approximate.min_chunk());
        }
        reuse.truncate(job.round_down_to_tile(reuse.prefix_len()));
        if being_computed > reuse.prefix_len() {
            return None;
        }
        if self.kv.has_states() {
            let wanted = self.checkpoint_positions(job);
            self.kv.find_checkpoint(&mut reuse, slot, &job.tokens, wanted, |len| job.round_down_to_tile(len));
        }
        Some(reuse)
    }

    /// Where later prompts are likeliest to part from this one: after its first turn, after its last two, and before its
    /// last token.
    fn checkpoint_positions(&self, job: &Job) -> Vec<usize> {
        let prompt = &job.tokens[..job.prompt_len - 1];
        let mut turn_ends = (1..=prompt.len()).filter(|&len| self.vocabulary.ends_turn(prompt[len - 1]));
        let mut positions = vec![prompt.len()];
        positions.extend(turn_ends.next());
        positions.extend(turn_ends.rev().take(2));
        positions
    }

    /// Gives every stream in the coming step the pages that it will write, and preempts others where it must.
    pub fn reserve_pages(&mut self) {
        let len_after_step = |stream: &ActiveStream| stream.position() + stream.scheduled;
        let lacks_pages = |stream: &ActiveStream| {
            stream.table.as_ref().is_some_and(|table| table.capacity() < len_after_step(stream))
        };
        for slot in self.slots.oldest_first(lacks_pages) {
            // This also ends when the stream has failed, or has been preempted itself.
            while let Some(stream) = self.slots.get_mut(slot)
                && let tokens = len_after_step(stream)
                && let Some(table) = &mut stream.table
            {
                match self.kv.reserve(self.storage, table, tokens) {
                    Ok(true) => break,
                    Ok(false) => self.preempt(self.victim().unwrap_or(slot)),
                    Err(error) => self.fail(slot, error),
                }
            }
        }
    }

    /// The slot of the next stream to preempt: the newest of the paused ones, or else the newest of all.
    fn victim(&self) -> Option<usize> {
        let holders = self.slots.running().filter(|(_, stream)| stream.table.is_some());
        holders.max_by_key(|(_, stream)| (stream.is_paused(), stream.serial())).map(|(slot, _)| slot)
    }

    /// The stream keeps its slot, and its pages join the prefix cache. It recomputes only those that are then evicted.
    fn preempt(&mut self, slot: usize) {
        if let Some(stream) = self.slots.get_mut(slot)
            && let Some(table) = stream.table.take()
        {
            stream.scheduled = 0;
            self.kv.close(table, &stream.job.tokens);
            self.stats.preemptions += 1;
        }
    }

    fn fail(&mut self, slot: usize, error: Error) {
        self.slots.end(slot, Ending::Failed(error), self.kv, self.stats);
    }
}
