//! A model's KV pages: each stream's table of them, and the cache that they form afterwards.
//!
//! Only ids and counts are kept here. The executor has the contents.

mod budget;
mod pages;
mod reuse;
pub(crate) mod saved;
pub(crate) mod shift;
mod slots;
mod states;
mod table;
mod venture;

use std::sync::Arc;

pub(crate) use budget::{Allowance, Budget, Room};
use pages::{Owner, Pages};
pub(crate) use pages::{Prefix, common_len};
pub(crate) use reuse::Reuse;
pub(crate) use states::StateLayout;
use states::States;
pub(crate) use table::Table;

use crate::Result;
pub(crate) use crate::exec::pages_for;
use crate::exec::{Executor, PAGE_TOKENS, PageId, Pool};

/// The id of one of an image's tokens: 31 bits of its hash, and a bit that no token of a vocabulary has.
pub(crate) fn image_token(word: [u8; 4]) -> u32 {
    u32::from_le_bytes(word) | 1 << 31
}

pub(crate) fn is_image(token: &u32) -> bool {
    token >> 31 == 1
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
    states: States,
    /// One per slot. A slot owns no pages but those of its history or its running stream.
    histories: Vec<History>,
}

impl Kv {
    pub fn new(
        executor: Box<dyn Executor>,
        allowance: Arc<Allowance>,
        slots: usize,
        layout: StateLayout,
        states: usize,
    ) -> Kv {
        let (pages, states) = (Pages::default(), States::new(layout, states));
        Kv { executor, allowance, pages, states, histories: vec![History::default(); slots] }
    }

    /// Whether streams have states, and so can resume only from a checkpoint.
    pub fn has_states(&self) -> bool {
        self.states.layout.exists()
    }

    /// Forgets everything. No table may be used afterwards.
    pub fn clear(&mut self) {
        self.pages = Pages::default();
        self.states.clear();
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
            self.executor.grow(Pool::Full, grown)?;
            self.pages.grow();
        }
        Ok(self.pages.take())
    }

    /// Gives the table pages for `tokens` tokens. False if streams hold all the rest.
    ///
    /// However it ends, the table keeps the pages that it got, and can be written up to its [`Table::room`].
    pub fn reserve(&mut self, table: &mut Table, tokens: usize) -> Result<bool> {
        self.extend_ring(table);
        while table.room() < tokens {
            let Some(page) = self.allocate()? else { return Ok(false) };
            table.pages.push(page);
            self.extend_ring(table);
        }
        Ok(true)
    }

    /// Makes a table as long in the sliding pool as it is in the full one.
    fn extend_ring(&self, table: &mut Table) {
        if let Some(state) = table.state.filter(|_| self.states.layout.ring_pages > 0) {
            let missing = table.ring.len()..table.pages.len();
            table.ring.extend(missing.map(|index| self.states.layout.page(state, index)));
        }
    }

    /// Notes that the next `computed` of `tokens` are in place, and offers the pages that are now full to others. A table
    /// that has come to a mark leaves a checkpoint.
    pub fn commit(&mut self, table: &mut Table, tokens: &[u32], computed: usize) {
        table.advance(computed);
        if !table.apart {
            self.list(table, &tokens[..table.len / PAGE_TOKENS * PAGE_TOKENS]);
        }
        let Some(state) = &mut table.state else { return };
        *state = self.states.layout.after(*state, table.len);
        let owner = owner(table.slot, table.shifted_at, table.len);
        while let Some(mark) = table.marks.pop_front_if(|mark| *mark <= table.len) {
            // A copy that fails costs only a later hit. If the device is lost, the next step tells.
            if !self.states.has(&tokens[..mark], owner)
                && let Ok(Some(copy)) = self.states.copy(&mut *self.executor, *state, table.len)
            {
                self.states.keep(copy, &tokens[..table.len], owner, Some(table.slot));
            }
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
        if let Some(state) = table.state {
            self.states.keep(state, tokens, shifted_at.map(|_| table.slot), None);
        }
        self.states.settle(table.slot, true);
        self.histories[table.slot] = History { tokens: tokens.to_vec(), shifted_at };
    }

    /// Gives the pages back, and keeps nothing that the stream computed or that only its slot could use.
    pub fn abandon(&mut self, table: Table) {
        self.release(&table);
        table.state.into_iter().chain(table.spare).for_each(|state| self.states.release(state));
        self.states.settle(table.slot, false);
        let kept = table.inherited.min(table.shifted_at.map_or(usize::MAX, |at| at / PAGE_TOKENS));
        table.pages[kept..].iter().rev().for_each(|&page| self.pages.discard(page));
    }

    /// Checks that these tables are all that hold pages, and that every other page is free or cached.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a Table>) {
        let tables = Vec::from_iter(tables);
        assert_eq!(self.states.held(), tables.iter().filter_map(|table| table.state).count());
        self.pages.audit(tables.iter().flat_map(|table| table.pages.iter().copied()));
    }
}
