//! What the cache has of an idle slot: saving, restoring and erasing it.

use super::saved::{self, MOST_STATES, Saved};
use super::{History, Kv, Prefix, Table, common_len, owner};
use crate::exec::{PAGE_TOKENS, Pool};
use crate::{Error, Result};

impl Kv {
    /// What the cache still has of a slot's history.
    pub(super) fn remains(&self, slot: usize) -> Prefix {
        let History { tokens, shifted_at } = &self.histories[slot];
        self.pages.find(tokens, |end| owner(slot, *shifted_at, end))
    }

    /// Drops a slot's history, and with it the pages that no other slot may use.
    pub(super) fn forget(&mut self, slot: usize) {
        if let Some(at) = self.histories[slot].shifted_at {
            let owned = self.remains(slot).pages.into_iter().skip(at / PAGE_TOKENS);
            owned.rev().for_each(|page| self.pages.discard(page));
        }
        self.histories[slot] = History::default();
    }

    /// What the cache still has of an idle slot, without the contents.
    fn describe(&self, slot: usize, remains: &Prefix) -> Saved {
        let History { tokens, shifted_at } = &self.histories[slot];
        let shifted_at = shifted_at.filter(|&at| at < remains.len);
        Saved { history: History { tokens: tokens[..remains.len].to_vec(), shifted_at }, ..Saved::default() }
    }

    /// Copies an idle slot out, at `token_bytes` a token.
    pub fn export(&self, slot: usize, token_bytes: usize) -> Result<Saved> {
        let remains = self.remains(slot);
        let mut saved = self.describe(slot, &remains);
        saved.pages = saved::buffer(remains.len * token_bytes)?;
        for (&page, tokens) in remains.pages.iter().zip(saved.history.tokens.chunks(PAGE_TOKENS)) {
            self.executor.export(Pool::Full, page, tokens.len(), &mut saved.pages)?;
        }
        let mut states = self.states.along(&saved.history.tokens, saved.history.shifted_at.map(|_| slot), |len| len);
        states.dedup_by_key(|found| found.0);
        for (len, state) in states.into_iter().take(MOST_STATES).rev() {
            saved.checkpoints.push(self.states.export(&*self.executor, state, len)?);
        }
        Ok(saved)
    }

    /// Makes `saved` an idle slot's history. Its pages must be [`available`](Kv::available).
    pub fn import(&mut self, slot: usize, saved: &Saved) -> Result<()> {
        let History { tokens, shifted_at } = &saved.history;
        let mut table = Table { len: tokens.len(), shifted_at: *shifted_at, ..Table::new(slot) };
        let page_bytes = saved.pages.len().checked_div(tokens.len()).unwrap_or(0).max(1) * PAGE_TOKENS;
        let filled = self.reserve(&mut table, tokens.len()).and_then(|reserved| {
            reserved.then_some(()).ok_or(Error::Busy)?;
            let mut pages = table.pages.iter().zip(saved.pages.chunks(page_bytes));
            pages.try_for_each(|(&page, bytes)| self.executor.import(Pool::Full, page, bytes))
        });
        filled.inspect_err(|_| self.release(&table))?;
        self.forget(slot);
        self.states.forget(slot);
        self.close(table, tokens);
        let owner = shifted_at.map(|_| slot);
        saved.checkpoints.iter().try_for_each(|state| self.states.import(&mut *self.executor, state, tokens, owner))
    }

    /// Frees an idle slot's pages, but for those that another slot or cached sequence builds on.
    pub fn erase(&mut self, slot: usize) -> Saved {
        let remains = self.remains(slot);
        let erased = self.describe(slot, &remains);
        let others = (0..self.histories.len()).filter(|&other| other != slot);
        let shared = others.map(|other| {
            // A history that only begins like one of these pages has no claim on it.
            let theirs = self.remains(other);
            if theirs.len == self.history(other).len() { common_len(&theirs.pages, &remains.pages) } else { 0 }
        });
        let shared = shared.max().unwrap_or(0);
        remains.pages[shared..].iter().rev().for_each(|&page| self.pages.discard(page));
        self.states.erase(slot, &self.histories[slot].tokens, shared * PAGE_TOKENS);
        self.histories[slot] = History::default();
        erased
    }
}
