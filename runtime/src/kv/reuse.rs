//! Starting a stream's page table from what is cached.
//!
//! First a [`Reuse`] is worked out, which changes nothing. Then [`KvCache::open`] carries it out:
//!
//! ```text
//! | full pages of the prefix | its partial page | gap | shifted chunk | gap | shifted chunk | the rest of the prompt
//!   shared                     copied                   copied, with RoPE moved to its new place
//! ```
//!
//! The prefix is ordinary prefix caching. The chunks are llama.cpp's `--cache-reuse`: they come from the slot's last
//! stream, and make the table approximate from the first of them on. The gaps and the rest are left to prefill.

use super::shift::{self, Chunk};
use super::states::State;
use super::{KvCache, Owner, PageTable, Prefix, Salt, common_len};
use crate::Result;
use crate::exec::{KvStorage, PAGE_TOKENS, PageId, Place, Pool, pages_for};

/// When a table's pages enter the prefix tree.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Sharing {
    /// Each as soon as it is full.
    #[default]
    WhileRunning,
    /// All at the end. So a stream that asked for no cache never has a page swapped for an equal, cached one.
    AfterClosing,
}

/// What a stream can take from the cache. It holds no page, so it is good only until the cache next changes.
#[derive(Default)]
pub(crate) struct Reuse {
    salt: Salt,
    prefix: Prefix,
    /// Where the prefix turns approximate, if it does.
    shifted_at: Option<usize>,
    /// What to shift from the slot's history to places after the prefix.
    chunks: Vec<Chunk>,
    /// The pages of that history, if there are chunks.
    source_pages: Vec<PageId>,
    /// In a model with states, the checkpoint at the prefix's end.
    checkpoint: Option<State>,
    /// The ascending positions at which the stream is to save checkpoints of its own.
    checkpoints_due: Vec<usize>,
}

impl Reuse {
    /// For a stream that takes nothing from the cache.
    pub fn nothing(salt: Salt) -> Reuse {
        Reuse { salt, ..Reuse::default() }
    }

    /// How many leading tokens need no computing.
    pub fn prefix_len(&self) -> usize {
        self.prefix.len
    }

    /// Shortens the prefix to `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.prefix.pages.truncate(pages_for(len));
        self.prefix.len = len;
        self.shifted_at = self.shifted_at.filter(|&at| at < len);
    }

    /// Takes an exact prefix in place of its own, if that is longer. All offers come before
    /// [`KvCache::find_in_slot`], which builds on the longest.
    pub fn offer(&mut self, prefix: Prefix) {
        debug_assert!(self.shifted_at.is_none() && self.chunks.is_empty());
        if prefix.len > self.prefix.len {
            self.prefix = prefix;
        }
    }

    /// The full pages of the prefix, which are shared and not copied.
    fn shared_pages(&self) -> &[PageId] {
        &self.prefix.pages[..self.prefix.len / PAGE_TOKENS]
    }
}

impl KvCache {
    /// The longest exact prefix of `tokens` in the tree.
    pub fn find_exact(&self, tokens: &[u32], salt: Salt) -> Reuse {
        Reuse { prefix: self.pages.find(tokens, |_| Owner { slot: None, salt }), ..Reuse::nothing(salt) }
    }

    /// Adds what only `slot` may use of the first `limit` of `tokens`: its history's prefix, even where that is
    /// approximate, and with `min_chunk`, chunks of at least so many tokens that have moved.
    pub fn find_in_slot(&self, reuse: &mut Reuse, slot: usize, tokens: &[u32], limit: usize, min_chunk: Option<usize>) {
        if self.histories[slot].salt != reuse.salt {
            return;
        }
        let cached = self.cached_history(slot);
        let history = &self.history(slot)[..cached.len];
        let len = common_len(history, &tokens[..limit]);
        if len > reuse.prefix.len {
            reuse.prefix = Prefix { pages: cached.pages[..pages_for(len)].to_vec(), len };
            reuse.shifted_at = self.histories[slot].shifted_at.filter(|&at| at < len);
        }
        let Some(min_chunk) = min_chunk else { return };
        for chunk in shift::chunks(history, tokens, reuse.prefix.len, min_chunk) {
            if chunk.to < limit {
                reuse.chunks.push(Chunk { len: chunk.len.min(limit - chunk.to), ..chunk });
            }
        }
        if !reuse.chunks.is_empty() {
            reuse.source_pages = cached.pages;
        }
    }

    /// For a model with states: shortens the prefix to the furthest checkpoint in it, and plans the stream's own
    /// checkpoints, at the `wanted` positions and where it leaves the cached tokens. `round_down` shortens a prefix to a
    /// length at which the stream may start.
    pub fn find_checkpoint(
        &self,
        reuse: &mut Reuse,
        slot: usize,
        tokens: &[u32],
        wanted: Vec<usize>,
        round_down: impl Fn(usize) -> usize,
    ) {
        let branch_point = reuse.prefix.len;
        // Only a prefix that is approximate already may use this slot's approximate checkpoints.
        let owner = Owner { slot: reuse.shifted_at.map(|_| slot), salt: reuse.salt };
        let furthest = self.states.resume_points(&tokens[..branch_point], owner, round_down).first().copied();
        reuse.truncate(furthest.map_or(0, |point| point.len));
        reuse.checkpoint = furthest.map(|point| point.state);

        let mut due = wanted;
        // Two prompts have parted here, so a third may too. That is worth a checkpoint if it would save a page of work.
        if branch_point >= reuse.prefix.len + PAGE_TOKENS {
            due.push(branch_point);
        }
        due.retain(|&position| position > reuse.prefix.len);
        due.sort_unstable();
        due.dedup();
        reuse.checkpoints_due = due;
    }

    /// How many of the [`available`](KvCache::available) pages a stream of `tokens` tokens would take. Only a page that
    /// another stream holds already costs nothing.
    pub fn pages_needed(&self, reuse: &Reuse, tokens: usize) -> usize {
        let held_already = reuse.shared_pages().iter().filter(|&&page| self.pages.ref_count(page) > 0).count();
        pages_for(tokens) - held_already
    }

    /// Makes a table for `slot` that starts with what `reuse` found, and forgets the slot's history. If pages run out,
    /// the table starts with less. [`KvCache::can_start_stream`] must be true.
    pub fn open(
        &mut self,
        storage: &mut dyn KvStorage,
        slot: usize,
        reuse: &Reuse,
        tokens: &[u32],
        sharing: Sharing,
    ) -> Result<PageTable> {
        let shared = reuse.shared_pages();
        let mut table = PageTable {
            pages: shared.to_vec(),
            len: shared.len() * PAGE_TOKENS,
            published_pages: shared.len(),
            inherited_pages: shared.len(),
            shifted_at: reuse.shifted_at,
            salt: reuse.salt,
            sharing,
            // The checkpoint that it resumes from counts as used.
            unnoted_checkpoints: Vec::from_iter(reuse.checkpoint.map(|_| reuse.prefix.len)),
            checkpoints_due: reuse.checkpoints_due.iter().copied().collect(),
            stops_at_checkpoints: self.states.layout.is_recurrent(),
            ..PageTable::new(slot)
        };
        for &page in shared {
            self.pages.acquire(page);
        }
        let mut copier = Copier::new(self, storage, &mut table, reuse);
        let copied = copier.copy_all();
        copier.release_source();
        let started = copied.and_then(|()| self.give_state(storage, &mut table, reuse));
        self.forget_history(slot);
        if let Err(error) = started {
            self.abandon(table);
            return Err(error);
        }
        // Nothing has been computed yet. This publishes the pages that copying has filled.
        self.commit(storage, &mut table, tokens, 0);
        Ok(table)
    }

    /// Gives the table its state, if the model has states: a copy of the checkpoint, or else any unused one.
    /// That need not be cleared, because the kernels ignore a state's contents at position 0.
    fn give_state(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, reuse: &Reuse) -> Result<()> {
        let mut checkpoint = reuse.checkpoint;
        if checkpoint.is_some() && table.len < reuse.prefix.len {
            // There was no page to copy the prefix's partial one to. That can happen after admission, since all loaded
            // models share one memory budget. A checkpoint cannot go back to where the full pages end, so the stream
            // starts from nothing.
            self.release(table);
            table.pages.clear();
            table.len = 0;
            table.published_pages = 0;
            table.inherited_pages = 0;
            table.shifted_at = None;
            table.unnoted_checkpoints.clear();
            checkpoint = None;
        }
        table.state = match checkpoint {
            Some(checkpoint) => self.states.copy(storage, checkpoint, table.len)?,
            None => self.states.allocate(storage)?,
        };
        Ok(())
    }
}

/// Copies a prefix's partial page and the shifted chunks into a new table.
///
/// A chat drops its oldest messages when its context is full, and then the pool is often full too. So this must work
/// without room for both the old and the new sequence, and it frees the old one's pages as it needs them.
struct Copier<'a> {
    cache: &'a mut KvCache,
    storage: &'a mut dyn KvStorage,
    table: &'a mut PageTable,
    reuse: &'a Reuse,
    /// The pages that the chunks come from, held so that they are not evicted. One that has been freed is None.
    source: Vec<Option<PageId>>,
}

impl<'a> Copier<'a> {
    fn new(
        cache: &'a mut KvCache,
        storage: &'a mut dyn KvStorage,
        table: &'a mut PageTable,
        reuse: &'a Reuse,
    ) -> Copier<'a> {
        for &page in &reuse.source_pages {
            cache.pages.acquire(page);
        }
        let source = reuse.source_pages.iter().copied().map(Some).collect();
        Copier { cache, storage, table, reuse, source }
    }

    fn release_source(self) {
        for page in self.source.into_iter().rev().flatten() {
            self.cache.pages.release(page);
        }
    }

    /// Running out of pages is no error. It only ends the copying.
    fn copy_all(&mut self) -> Result<()> {
        if self.copy_partial_page()? {
            for &chunk in &self.reuse.chunks {
                if !self.copy_chunk(chunk)? {
                    break;
                }
            }
        }
        Ok(())
    }

    /// It returns false if pages ran out.
    fn copy_partial_page(&mut self) -> Result<bool> {
        let len = self.reuse.prefix.len - self.table.len;
        if len == 0 {
            return Ok(true);
        }
        let first_unread = self.reuse.chunks.first().map_or(0, |chunk| chunk.from);
        let Some(to) = self.allocate_place(self.table.len, first_unread)? else { return Ok(false) };
        let from = Place { page: self.reuse.prefix.pages[self.table.len / PAGE_TOKENS], offset: 0 };
        // The page to copy is not held, so it may be the very one that was evicted to make room.
        if from != to {
            self.storage.copy_tokens(Pool::Full, from, to, len, 0)?;
        }
        self.table.advance(len);
        Ok(true)
    }

    /// Copies a chunk in pieces that cross no page's end on either side. It returns false if pages ran out.
    fn copy_chunk(&mut self, chunk: Chunk) -> Result<bool> {
        let shift = chunk.to as isize - chunk.from as isize;
        let mut copied = 0;
        while copied < chunk.len {
            let old_position = chunk.from + copied;
            let new_position = chunk.to + copied;
            let Some(to) = self.allocate_place(new_position, old_position)? else { return Ok(false) };
            let Some(page) = self.source[old_position / PAGE_TOKENS] else { return Ok(false) };
            let from = Place { page, offset: old_position % PAGE_TOKENS };
            let len = (chunk.len - copied).min(PAGE_TOKENS - from.offset.max(to.offset));
            self.storage.copy_tokens(Pool::Full, from, to, len, shift)?;
            self.table.shifted_at.get_or_insert(new_position);
            self.table.shifted_ahead.push_back(new_position..new_position + len);
            // If there is no gap before the piece, this moves the table's position past it.
            self.table.advance(0);
            copied += len;
        }
        Ok(true)
    }

    /// Gives the table a page for `position`, and returns that position's place, or None if pages ran out. Source tokens
    /// before `first_unread` are no longer needed.
    fn allocate_place(&mut self, position: usize, first_unread: usize) -> Result<Option<Place>> {
        while !self.cache.reserve(self.storage, self.table, position + 1)? {
            if !self.free_source_page(first_unread / PAGE_TOKENS) {
                return Ok(None);
            }
        }
        Ok(Some(Place { page: self.table.pages[position / PAGE_TOKENS], offset: position % PAGE_TOKENS }))
    }

    /// Frees a source page that nobody else holds, and returns false if there is none. It prefers one that has been
    /// read. Otherwise it takes the last, which loses the least of the reuse. All such pages leave the prefix tree.
    fn free_source_page(&mut self, first_unread_page: usize) -> bool {
        let pages = &mut self.cache.pages;
        let is_ours_alone = |index: &usize| self.source[*index].is_some_and(|page| pages.ref_count(page) == 1);
        let candidates = Vec::from_iter((0..self.source.len()).filter(is_ours_alone));
        // Only a leaf can leave the tree. Pages have run out, so each one that nobody holds has been evicted. That
        // leaves these as a chain without branches, and they can all leave from its end.
        for page in candidates.iter().rev().filter_map(|&index| self.source[index]) {
            pages.remove(page);
        }
        let already_read = candidates.first().filter(|&&index| index < first_unread_page);
        let Some(page) = already_read.or(candidates.last()).and_then(|&index| self.source[index].take()) else {
            return false;
        };
        pages.release(page);
        true
    }
}
