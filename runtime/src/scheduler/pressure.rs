//! Who gets pages when there are not enough for all.
//!
//! A stream starts only once the pages of its whole prompt can be had. To grow, it evicts from the cache, and then
//! preempts the newest stream, which may be itself. The pool holds any one window, so the oldest always finishes.

use super::{End, Job, Scheduler, Stream};
use crate::Result;
use crate::kv::{PageTable, Reuse, Sharing, common_len};

/// A stream waits for another to compute their common prefix only if that saves this many tokens.
const WORTH_WAITING: usize = 8;

impl Scheduler {
    /// Gives tables to the streams that have none, oldest first.
    pub(super) fn open_tables(&mut self) {
        for slot in self.by_age(|stream| stream.table.is_none() && stream.paused.is_none()) {
            match self.open_table(slot) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => self.end(slot, End::Failed(error)),
            }
        }
    }

    /// False if the stream lacks pages, in which case no newer one may take any.
    fn open_table(&mut self, slot: usize) -> Result<bool> {
        let reuse = loop {
            let Some(stream) = &self.streams[slot] else { return Ok(true) };
            let Some(reuse) = self.find_reuse(slot, stream) else { return Ok(true) };
            // Each running stream is left a page to grow into, so that this one is not preempted at once.
            let headroom = self.running().filter(|(_, other)| other.ready().is_some()).count();
            if self.kv.pages_needed(&reuse, stream.job.tokens.len()) + headroom <= self.kv.available()
                && self.kv.can_start_stream()
            {
                break reuse;
            }
            match self.victim().filter(|&(paused, _)| paused) {
                Some((_, victim)) => self.preempt(victim),
                None => return Ok(false),
            }
        };
        let Some(stream) = &mut self.streams[slot] else { return Ok(true) };
        let tokens = &stream.job.tokens;
        let table = stream.table.insert(self.kv.open(
            &mut *self.executor,
            slot,
            &reuse,
            tokens,
            if stream.job.cache_prompt { Sharing::WhileRunning } else { Sharing::AfterClosing },
        )?);
        if stream.cached.is_none() {
            let cached = *stream.cached.insert(table.filled());
            self.stats.cache_hits += u64::from(cached > 0);
            self.stats.cached_tokens += cached as u64;
            self.stats.shifted_tokens += cached.saturating_sub(reuse.prefix_len()) as u64;
        }
        self.kv.reserve(&mut *self.executor, table, tokens.len())
    }

    /// What the stream can take from the cache and from other streams. None if it does better to wait for one of them.
    fn find_reuse(&self, slot: usize, stream: &Stream) -> Option<Reuse> {
        let (job, resumed) = (&stream.job, stream.cached.is_some());
        if !job.cache_prompt && !resumed || job.is_mutual() {
            return Some(Reuse::default());
        }
        let wanted = &job.tokens[..job.reusable()];
        let (mut reuse, mut coming) = (self.kv.find_exact(wanted), 0);
        for (_, other) in self.running() {
            let Some(table) = &other.table else { continue };
            let common = job.before_tile(common_len(&other.job.tokens, wanted).min(table.shareable()));
            reuse.offer(table.prefix(common));
            if other.paused.is_none() && !other.decoding() && common >= other.cached.unwrap_or(0) + WORTH_WAITING {
                coming = coming.max(common);
            }
        }
        // After a preemption the slot's history is the stream's own, and nothing in it has moved.
        if let Some(shortest) = if resumed { Some(0) } else { job.cache_reuse } {
            self.kv.find_in_slot(&mut reuse, slot, &job.tokens, wanted.len(), Some(shortest).filter(|&len| len > 0));
        }
        reuse.truncate(job.before_tile(reuse.prefix_len()));
        if coming > reuse.prefix_len() {
            return None;
        }
        if self.kv.has_states() {
            self.kv
                .find_checkpoint(&mut reuse, slot, &job.tokens, self.marks(job).collect(), |len| job.before_tile(len));
        }
        Some(reuse)
    }

    /// Where later prompts are likeliest to part from this one: after its first turn, after its last two, and before its
    /// last token.
    fn marks(&self, job: &Job) -> impl Iterator<Item = usize> {
        let prompt = &job.tokens[..job.prompt_len - 1];
        let mut ends = (1..=prompt.len()).filter(|&len| self.vocabulary.ends_turn(prompt[len - 1]));
        ends.next().into_iter().chain(ends.rev().take(2)).chain([prompt.len()])
    }

    /// Gives every stream in the coming step the pages that it will write.
    pub(super) fn reserve_pages(&mut self) {
        let needs = |stream: &Stream| stream.position() + stream.granted;
        let short =
            |stream: &Stream| stream.table.as_ref().is_some_and(|table: &PageTable| table.capacity() < needs(stream));
        for slot in self.by_age(short) {
            while let Some(stream) = &mut self.streams[slot]
                && let tokens = needs(stream)
                && let Some(table) = &mut stream.table
            {
                match self.kv.reserve(&mut *self.executor, table, tokens) {
                    Ok(true) => break,
                    Ok(false) => self.preempt(self.victim().map_or(slot, |(_, victim)| victim)),
                    Err(error) => self.end(slot, End::Failed(error)),
                }
            }
        }
    }

    /// The next stream to preempt, and whether it is paused: those go first.
    fn victim(&self) -> Option<(bool, usize)> {
        let holders = self.running().filter(|(_, stream)| stream.table.is_some());
        let (slot, stream) = holders.max_by_key(|(_, stream)| (stream.paused.is_some(), stream.serial()))?;
        Some((stream.paused.is_some(), slot))
    }

    /// The stream keeps its slot, and its pages join the cache. It recomputes only those that are then evicted.
    fn preempt(&mut self, slot: usize) {
        if let Some(stream) = &mut self.streams[slot]
            && let Some(table) = stream.table.take()
        {
            stream.granted = 0;
            self.kv.close(table, &stream.job.tokens);
            self.stats.preemptions += 1;
        }
    }
}
