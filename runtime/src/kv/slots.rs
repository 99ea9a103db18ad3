//! What the cache has of an idle slot: saving, restoring and erasing it.

use super::saved::{self, MAX_CHECKPOINTS, Saved};
use super::{AdapterKey, History, KvCache, PageTable, Prefix, common_len, owner};
use crate::exec::{KvStorage, PAGE_TOKENS, Pool};
use crate::{Error, Result};

impl KvCache {
    /// The part of a slot's history that has not been evicted.
    pub(super) fn cached_history(&self, slot: usize) -> Prefix {
        let History { tokens, shifted_at, salt } = &self.histories[slot];
        self.pages.find(tokens, |end| owner(slot, *shifted_at, *salt, end))
    }

    /// Drops a slot's history, and with it the approximate pages and checkpoints that no other slot may use.
    pub(super) fn forget_history(&mut self, slot: usize) {
        if let Some(at) = self.histories[slot].shifted_at {
            let pages = self.cached_history(slot).pages;
            self.pages.evict_chain(pages.get(at / PAGE_TOKENS..).unwrap_or_default());
        }
        self.states.drop_checkpoints_owned_by(slot);
        self.histories[slot] = History::default();
    }

    /// The first `len` tokens of a slot's history, without their keys and values.
    fn describe(&self, slot: usize, len: usize) -> Saved {
        let &History { ref tokens, shifted_at, salt } = &self.histories[slot];
        let history = History { tokens: tokens[..len].to_vec(), shifted_at: shifted_at.filter(|&at| at < len), salt };
        Saved { history, ..Saved::default() }
    }

    /// Copies an idle slot out. Each token's keys and values take `token_bytes`.
    pub fn export(&self, storage: &dyn KvStorage, slot: usize, token_bytes: usize) -> Result<Saved> {
        // A file's fingerprint stands for the scales that the model was loaded with.
        if self.histories[slot].salt.adapters != AdapterKey::default() {
            return Err(Error::Invalid(format!(
                "slot {slot} last ran with other LoRA scales than the model was loaded with, so it cannot be saved. \
                 Load the model with those scales."
            )));
        }
        let cached = self.cached_history(slot);
        let mut saved = self.describe(slot, cached.len);
        saved.pages = saved::buffer(cached.len * token_bytes)?;
        for (&page, tokens) in cached.pages.iter().zip(saved.history.tokens.chunks(PAGE_TOKENS)) {
            storage.export(Pool::Full, page, tokens.len(), &mut saved.pages)?;
        }
        let owner = owner(slot, saved.history.shifted_at, saved.history.salt, usize::MAX);
        let mut points = self.states.resume_points(&saved.history.tokens, owner, |len| len);
        points.dedup_by_key(|point| point.len);
        // The furthest are kept. They are written last, so that a restore leaves them the most recently used.
        for point in points.into_iter().take(MAX_CHECKPOINTS).rev() {
            saved.checkpoints.push(self.states.export(storage, point)?);
        }
        Ok(saved)
    }

    /// Makes `saved` an idle slot's history. Its pages must be [`available`](KvCache::available).
    pub fn import(&mut self, storage: &mut dyn KvStorage, slot: usize, saved: &Saved) -> Result<()> {
        let History { tokens, shifted_at, salt } = &saved.history;
        let mut table = PageTable { len: tokens.len(), shifted_at: *shifted_at, salt: *salt, ..PageTable::new(slot) };
        if let Err(error) = self.import_pages(storage, &mut table, &saved.pages) {
            self.release(&table);
            return Err(error);
        }
        self.forget_history(slot);
        self.close(table, tokens);
        for checkpoint in &saved.checkpoints {
            self.states.import(storage, checkpoint, tokens, owner(slot, *shifted_at, *salt, usize::MAX))?;
        }
        Ok(())
    }

    fn import_pages(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, bytes: &[u8]) -> Result<()> {
        if !self.reserve(storage, table, table.len)? {
            return Err(Error::Busy);
        }
        // A model whose layers all slide has pages, but nothing in them.
        if !bytes.is_empty() {
            let page_bytes = bytes.len() / table.len * PAGE_TOKENS;
            for (&page, contents) in table.pages.iter().zip(bytes.chunks(page_bytes)) {
                storage.import(Pool::Full, page, contents)?;
            }
        }
        Ok(())
    }

    /// Frees an idle slot's pages, except those that another slot or cached sequence builds on. It returns the tokens
    /// that the slot had.
    pub fn erase(&mut self, slot: usize) -> Saved {
        let cached = self.cached_history(slot);
        let erased = self.describe(slot, cached.len);
        let mut shared_pages = 0;
        for other in (0..self.histories.len()).filter(|&other| other != slot) {
            let theirs = self.cached_history(other);
            // A history that only begins like one of these pages has no claim on it.
            if theirs.len == self.history(other).len() {
                shared_pages = shared_pages.max(common_len(&theirs.pages, &cached.pages));
            }
        }
        self.pages.evict_chain(&cached.pages[shared_pages..]);
        self.states.drop_checkpoints_owned_by(slot);
        self.states.drop_checkpoints_along(&self.histories[slot].tokens, shared_pages * PAGE_TOKENS);
        self.histories[slot] = History::default();
        erased
    }
}
