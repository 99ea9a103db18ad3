//! What one stream holds.

use std::collections::VecDeque;
use std::ops::Range;

use super::states::State;
use super::{Prefix, pages_for};
use crate::exec::{PAGE_TOKENS, PageId};

/// A stream's pages. It must go back through [`Kv::close`](super::Kv::close) or [`Kv::abandon`](super::Kv::abandon).
#[derive(Default)]
pub(crate) struct Table {
    pub(super) slot: usize,
    pub(super) pages: Vec<PageId>,
    /// Leading tokens whose keys and values are in place.
    pub(super) len: usize,
    /// Leading pages that are in the tree. The rest are this stream's alone.
    pub(super) listed: usize,
    /// Leading pages that came from the cache.
    pub(super) inherited: usize,
    /// The first position that is approximate. All after it are too.
    pub(super) shifted_at: Option<usize>,
    /// Shifted runs that lie past `len`, beyond tokens still to be computed.
    pub(super) ahead: VecDeque<Range<usize>>,
    /// Keeps its pages out of the tree until it closes, and so never reads one that it did not compute.
    pub(super) apart: bool,
    pub(super) state: Option<State>,
    /// A copy of its recurrent state, during a venture.
    pub(super) spare: Option<State>,
    /// Its page table in the sliding pool, which goes round its state's ring.
    pub(super) ring: Vec<PageId>,
    /// Ascending positions at which it leaves a checkpoint.
    pub(super) marks: VecDeque<usize>,
    /// Whether a run must end at each.
    pub(super) stops_at_marks: bool,
}

impl Table {
    pub(super) fn new(slot: usize) -> Table {
        Table { slot, ..Table::default() }
    }

    /// Its pages in each pool.
    pub fn pages(&self) -> [&[PageId]; 2] {
        [&self.pages, &self.ring]
    }

    pub fn state(&self) -> usize {
        self.state.map_or(0, |state| state.id)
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
        let mark = self.marks.front().filter(|_| self.stops_at_marks).map_or(total, |&mark| mark.min(total));
        self.ahead.front().map_or(mark, |run| run.start) - self.len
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

    pub(super) fn advance(&mut self, tokens: usize) {
        self.len += tokens;
        while let Some(run) = self.ahead.pop_front_if(|run| run.start == self.len) {
            self.len = run.end;
        }
    }
}
