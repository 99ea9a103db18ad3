//! A model's paged KV cache: each stream's page table, and the prefix cache that the pages form afterwards.
//!
//! Only ids and counts are kept here. The contents are on the device, so a method that moves them borrows its
//! [`KvStorage`].

pub(crate) mod disk;
mod draft;
mod pages;
mod reuse;
mod salt;
pub(crate) mod saved;
pub(crate) mod shift;
mod slots;
mod states;
mod table;

use std::sync::Arc;

use pages::{Owner, PageAllocator};
pub(crate) use pages::{Prefix, common_len, image_token, is_image};
pub(crate) use reuse::{Reuse, Sharing};
pub(crate) use salt::{AdapterGains, AdapterKey, Salt};
use states::StatePool;
pub(crate) use table::PageTable;

use crate::Result;
use crate::exec::{KvStorage, PAGE_TOKENS, PageId, Pool, StateLayout};
use crate::memory::Allowance;

/// The tokens that a slot's last stream left in the cache. It holds no page, so any of them may have been evicted since.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct History {
    pub tokens: Vec<u32>,
    /// The first position whose keys and values are approximate.
    pub shifted_at: Option<usize>,
    pub salt: Salt,
}

/// The owner of the page or checkpoint whose tokens end at `end`. It includes the slot if any of them is approximate.
fn owner(slot: usize, shifted_at: Option<usize>, salt: Salt, end: usize) -> Owner {
    Owner { slot: shifted_at.is_some_and(|at| at < end).then_some(slot), salt }
}

/// How the pool's pages are used.
pub(crate) struct PageCounts {
    /// In the page table of a running stream.
    pub held: usize,
    /// Kept only for later requests, and evicted on demand.
    pub cached: usize,
    pub free: usize,
}

pub(crate) struct KvCache {
    allowance: Arc<Allowance>,
    pages: PageAllocator,
    states: StatePool,
    /// One per slot. A slot owns no pages but those of its history or its running stream.
    histories: Vec<History>,
    /// With a cache on disk, what has yet to be offered to that.
    notes: Option<Vec<disk::Note>>,
}

impl KvCache {
    /// `states` is how many sliding-window and recurrent states there is room for.
    pub fn new(allowance: Arc<Allowance>, slots: usize, layout: StateLayout, states: usize) -> KvCache {
        KvCache {
            allowance,
            pages: PageAllocator::default(),
            states: StatePool::new(layout, states),
            histories: vec![History::default(); slots],
            notes: None,
        }
    }

    /// Whether the model has sliding-window or recurrent layers, so that a stream can resume only from a checkpoint.
    pub fn has_states(&self) -> bool {
        self.states.layout.exists()
    }

    /// Whether one more stream can get a state, or needs none.
    pub fn can_start_stream(&self) -> bool {
        !self.has_states() || self.states.has_spare(0)
    }

    /// Forgets everything. No page table may be used afterwards.
    pub fn clear(&mut self) {
        self.pages = PageAllocator::default();
        self.states.clear();
        self.histories.fill(History::default());
    }

    pub fn history(&self, slot: usize) -> &[u32] {
        &self.histories[slot].tokens
    }

    pub fn page_counts(&self) -> PageCounts {
        let held = self.pages.held();
        let cached = self.pages.cached();
        PageCounts { held, cached, free: self.allowance.capacity() - held - cached }
    }

    /// The pages that can be had without preempting a stream: the free ones and the cached ones.
    pub fn available(&self) -> usize {
        self.allowance.capacity() - self.pages.held()
    }

    /// Takes a free page, else grows the pool by one, else evicts one. None means that streams hold them all.
    fn allocate(&mut self, storage: &mut dyn KvStorage) -> Result<Option<PageId>> {
        let grown = self.pages.len() + 1;
        if !self.pages.has_free() && grown <= self.allowance.capacity() && self.allowance.claim(grown).is_ok() {
            storage.grow(Pool::Full, grown)?;
            self.pages.grow();
        }
        Ok(self.pages.allocate())
    }

    /// Gives the table pages for `tokens` tokens. It returns false if other streams hold all the rest.
    ///
    /// However it ends, the table keeps the pages that it got, and can be written up to its [`PageTable::capacity`].
    pub fn reserve(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, tokens: usize) -> Result<bool> {
        self.extend_ring(table);
        while table.capacity() < tokens {
            let Some(page) = self.allocate(storage)? else { return Ok(false) };
            table.pages.push(page);
            self.extend_ring(table);
        }
        Ok(true)
    }

    /// Makes a table as long in the sliding pool as it is in the full one.
    fn extend_ring(&self, table: &mut PageTable) {
        if let Some(state) = table.state
            && self.states.layout.ring_pages > 0
        {
            let missing = table.ring.len()..table.pages.len();
            table.ring.extend(missing.map(|index| self.states.ring_page(state, index)));
        }
    }

    /// Notes that a step has computed the next `computed` of the stream's `tokens`. The pages that are now full enter
    /// the prefix tree, and a checkpoint is saved if one is due.
    pub fn commit(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, tokens: &[u32], computed: usize) {
        table.advance(computed);
        if table.sharing == Sharing::WhileRunning {
            let in_full_pages = table.len / PAGE_TOKENS * PAGE_TOKENS;
            self.publish(table, &tokens[..in_full_pages]);
        }
        self.save_due_checkpoints(storage, table, tokens);
        self.note(table, tokens);
    }

    fn save_due_checkpoints(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, tokens: &[u32]) {
        let owner = table.owner(table.len);
        table.state = table.state.map(|state| self.states.after_writing(state, table.len));
        let Some(state) = table.state else { return };
        while let Some(position) = table.checkpoints_due.pop_front_if(|position| *position <= table.len) {
            table.unnoted_checkpoints.push(position);
            if self.states.touch_checkpoint_for(&tokens[..position], owner) {
                continue;
            }
            // A copy that fails costs only a later cache hit. If the device is lost, the next step reports it.
            if let Ok(Some(copy)) = self.states.copy(storage, state, table.len) {
                self.states.add_checkpoint(copy, &tokens[..table.len], owner, Some(table.slot));
            }
        }
    }

    /// Puts the table's pages for these leading tokens into the prefix tree. Where the tree has an equal page, the table
    /// takes that in place of its own.
    fn publish(&mut self, table: &mut PageTable, tokens: &[u32]) {
        for (index, page_tokens) in tokens.chunks(PAGE_TOKENS).enumerate().skip(table.published_pages) {
            let parent = table.pages[..index].last().copied();
            let owner = table.owner(index * PAGE_TOKENS + page_tokens.len());
            table.pages[index] = self.pages.insert(table.pages[index], parent, page_tokens, owner);
            table.published_pages += 1;
        }
    }

    /// Lets go of a table's pages from last to first, so that they are evicted in that order.
    fn release(&mut self, table: &PageTable) {
        for &page in table.pages.iter().rev() {
            self.pages.release(page);
        }
    }

    /// Ends a table, and leaves what it has computed of `tokens` in the cache as its slot's history.
    pub fn close(&mut self, mut table: PageTable, tokens: &[u32]) {
        let tokens = &tokens[..table.len];
        self.publish(&mut table, tokens);
        self.release(&table);
        let shifted_at = table.shifted_at.filter(|&at| at < tokens.len());
        if let Some(state) = table.state {
            table.unnoted_checkpoints.push(tokens.len());
            self.states.add_checkpoint(state, tokens, table.owner(tokens.len()), None);
        }
        self.note(&mut table, tokens);
        self.states.confirm_checkpoints(table.slot);
        self.histories[table.slot] = History { tokens: tokens.to_vec(), shifted_at, salt: table.salt };
    }

    /// Ends a table, and keeps nothing that its stream computed or that only its slot could use.
    pub fn abandon(&mut self, table: PageTable) {
        self.release(&table);
        for id in table.state.iter().map(|state| state.id).chain(table.snapshots.iter().copied()) {
            self.states.release(id);
        }
        self.states.drop_unconfirmed_checkpoints(table.slot);
        let exact_pages = table.shifted_at.map_or(usize::MAX, |at| at / PAGE_TOKENS);
        self.pages.evict_chain(&table.pages[table.inherited_pages.min(exact_pages)..]);
    }

    /// Checks that these tables are all that hold pages, and that every other page is free or cached.
    #[cfg(test)]
    pub fn audit<'a>(&self, tables: impl Iterator<Item = &'a PageTable>) {
        let tables = Vec::from_iter(tables);
        assert_eq!(self.states.held(), tables.iter().filter_map(|table| table.state).count());
        self.pages.audit(tables.iter().flat_map(|table| table.pages.iter().copied()));
    }
}
