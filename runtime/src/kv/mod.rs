//! A model's KV pages: each stream's table of them, and the cache that they form afterwards.
//!
//! Only ids and counts are kept here. The executor has the contents.

mod budget;
mod pages;
mod reuse;
pub(crate) mod saved;
pub(crate) mod shift;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use budget::{Allowance, Budget, Room};
use pages::{Owner, Pages};
pub(crate) use pages::{Prefix, common_len};
pub(crate) use reuse::Reuse;
use saved::Saved;

use crate::exec::{Executor, PAGE_TOKENS, PageId};
use crate::{Error, Result};

/// The pages that this many tokens take.
pub(crate) fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}

/// The id of one of an image's tokens: 31 bits of its hash, and a bit that no token of a vocabulary has.
pub(crate) fn image_token(word: [u8; 4]) -> u32 {
    u32::from_le_bytes(word) | 1 << 31
}

pub(crate) fn is_image(token: &u32) -> bool {
    token >> 31 == 1
}

/// A stream's pages. It must go back through [`Kv::close`] or [`Kv::abandon`].
#[derive(Default)]
pub(crate) struct Table {
    slot: usize,
    pages: Vec<PageId>,
    /// Leading tokens whose keys and values are in place.
    len: usize,
    /// Leading pages that are in the tree. The rest are this stream's alone.
    listed: usize,
    /// Leading pages that came from the cache.
    inherited: usize,
    /// The first position that is approximate. All after it are too.
    shifted_at: Option<usize>,
    /// Shifted runs that lie past `len`, beyond tokens still to be computed.
    ahead: VecDeque<Range<usize>>,
    /// Keeps its pages out of the tree until it closes, and so never reads one that it did not compute.
    apart: bool,
}

impl Table {
    fn new(slot: usize) -> Table {
        Table { slot, ..Table::default() }
    }

    pub fn pages(&self) -> &[PageId] {
        &self.pages
    }

    /// Tokens that its pages have room for.
    pub fn room(&self) -> usize {
        self.pages.len() * PAGE_TOKENS
    }

    /// The next position to compute.
    pub fn position(&self) -> usize {
        self.len
    }

    /// Tokens in place, wherever they lie.
    pub fn filled(&self) -> usize {
        self.len + self.ahead.iter().map(Range::len).sum::<usize>()
    }

    /// How many tokens in a row can be computed next, in a sequence of `total`.
    pub fn run_limit(&self, total: usize) -> usize {
        self.ahead.front().map_or(total, |run| run.start) - self.len
    }

    /// How many of its leading tokens other streams may share, now or once they are computed.
    pub fn shareable(&self) -> usize {
        if self.apart { 0 } else { self.shifted_at.unwrap_or(usize::MAX) }
    }

    /// What it has now of its first `len` tokens, for another stream to share.
    pub fn prefix(&self, len: usize) -> Prefix {
        let len = len.min(self.len).min(self.shareable());
        Prefix { pages: self.pages[..pages_for(len)].to_vec(), len }
    }

    fn advance(&mut self, tokens: usize) {
        self.len += tokens;
        while let Some(run) = self.ahead.pop_front_if(|run| run.start == self.len) {
            self.len = run.end;
        }
    }
}

/// What a slot's last stream left in the cache. It holds no page, so some or all may have been evicted since.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    pub tokens: Vec<u32>,
    /// The first position that is approximate.
    pub shifted_at: Option<usize>,
}

/// Whose a page is, given where its tokens end.
fn owner(slot: usize, shifted_at: Option<usize>, end: usize) -> Owner {
    shifted_at.is_some_and(|at| at < end).then_some(slot)
}

pub(crate) struct Kv {
    pub executor: Box<dyn Executor>,
    allowance: Arc<Allowance>,
    pages: Pages,
    /// One per slot. A slot owns no pages but those of its history or its running stream.
    histories: Vec<History>,
}

impl Kv {
    pub fn new(executor: Box<dyn Executor>, allowance: Arc<Allowance>, slots: usize) -> Kv {
        Kv { executor, allowance, pages: Pages::default(), histories: vec![History::default(); slots] }
    }

    /// Forgets everything. No table may be used afterwards.
    pub fn clear(&mut self) {
        self.pages = Pages::default();
        self.histories.fill(History::default());
    }

    pub fn history(&self, slot: usize) -> &[u32] {
        &self.histories[slot].tokens
    }

    /// Pages that are held, cached and free.
    pub fn census(&self) -> (usize, usize, usize) {
        let (held, cached) = (self.pages.held(), self.pages.cached());
        (held, cached, self.allowance.capacity() - held - cached)
    }

    /// Pages that can be had without taking any from a stream.
    pub fn available(&self) -> usize {
        self.allowance.capacity() - self.pages.held()
    }

    /// A free page, else a new one, else an evicted one.
    fn allocate(&mut self) -> Result<Option<PageId>> {
        let grown = self.pages.len() + 1;
        if !self.pages.has_free() && grown <= self.allowance.capacity() && self.allowance.claim(grown).is_ok() {
            self.executor.grow(grown)?;
            self.pages.grow();
        }
        Ok(self.pages.take())
    }

    /// Gives the table pages for `tokens` tokens. False if streams hold all the rest.
    pub fn reserve(&mut self, table: &mut Table, tokens: usize) -> Result<bool> {
        while table.room() < tokens {
            let Some(page) = self.allocate()? else { return Ok(false) };
            table.pages.push(page);
        }
        Ok(true)
    }

    /// Notes that the next `computed` of `tokens` are in place, and offers the pages that are now full to others.
    pub fn commit(&mut self, table: &mut Table, tokens: &[u32], computed: usize) {
        table.advance(computed);
        if !table.apart {
            self.list(table, &tokens[..table.len / PAGE_TOKENS * PAGE_TOKENS]);
        }
    }

    fn list(&mut self, table: &mut Table, tokens: &[u32]) {
        for (index, tokens) in tokens.chunks(PAGE_TOKENS).enumerate().skip(table.listed) {
            let parent = table.pages[..index].last().copied();
            let owner = owner(table.slot, table.shifted_at, index * PAGE_TOKENS + tokens.len());
            table.pages[index] = self.pages.list(table.pages[index], parent, tokens, owner);
            table.listed += 1;
        }
    }

    fn release(&mut self, table: &Table) {
        table.pages.iter().rev().for_each(|&page| self.pages.release(page));
    }

    /// Leaves what the table has of `tokens` in the cache, as its slot's history.
    pub fn close(&mut self, mut table: Table, tokens: &[u32]) {
        let tokens = &tokens[..table.len];
        self.list(&mut table, tokens);
        self.release(&table);
        let shifted_at = table.shifted_at.filter(|&at| at < tokens.len());
        self.histories[table.slot] = History { tokens: tokens.to_vec(), shifted_at };
    }

    /// Gives the pages back, and keeps nothing that the stream computed or that only its slot could use.
    pub fn abandon(&mut self, table: Table) {
        self.release(&table);
        let kept = table.inherited.min(table.shifted_at.map_or(usize::MAX, |at| at / PAGE_TOKENS));
        table.pages[kept..].iter().rev().for_each(|&page| self.pages.discard(page));
    }

    /// What the cache still has of a slot's history.
    fn remains(&self, slot: usize) -> Prefix {
        let History { tokens, shifted_at } = &self.histories[slot];
        self.pages.find(tokens, |end| owner(slot, *shifted_at, end))
    }

    /// Drops a slot's history, and with it the pages that no other slot may use.
    fn forget(&mut self, slot: usize) {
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
        Saved { history: History { tokens: tokens[..remains.len].to_vec(), shifted_at }, state: Vec::new() }
    }

    /// Copies an idle slot out, at `token_bytes` a token.
    pub fn export(&self, slot: usize, token_bytes: usize) -> Result<Saved> {
        let remains = self.remains(slot);
        let mut saved = self.describe(slot, &remains);
        saved.state = saved::buffer(remains.len * token_bytes)?;
        for (&page, tokens) in remains.pages.iter().zip(saved.history.tokens.chunks(PAGE_TOKENS)) {
            self.executor.export(page, tokens.len(), &mut saved.state)?;
        }
        Ok(saved)
    }

    /// Makes `saved` an idle slot's history. Its pages must be [`available`](Kv::available).
    pub fn import(&mut self, slot: usize, saved: &Saved) -> Result<()> {
        let History { tokens, shifted_at } = &saved.history;
        let mut table = Table { len: tokens.len(), shifted_at: *shifted_at, ..Table::new(slot) };
        let page_bytes = saved.state.len().checked_div(tokens.len()).unwrap_or(1) * PAGE_TOKENS;
        let filled = self.reserve(&mut table, tokens.len()).and_then(|reserved| {
            reserved.then_some(()).ok_or(Error::Busy)?;
            let mut pages = table.pages.iter().zip(saved.state.chunks(page_bytes));
            pages.try_for_each(|(&page, bytes)| self.executor.import(page, bytes))
        });
        if filled.is_ok() {
            self.forget(slot);
            self.close(table, tokens);
        } else {
            self.release(&table);
        }
        filled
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
        self.histories[slot] = History::default();
        erased
    }

    /// Checks that these tables are all that hold pages, and that every other page is free or cached.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a Table>) {
        self.pages.audit(tables.flat_map(|table| table.pages.iter().copied()));
    }
}
