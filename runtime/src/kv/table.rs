//! What one stream holds of the KV cache. vLLM calls it a block table.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::SystemTime;

use super::states::State;
use super::{Owner, Prefix, Salt, Sharing, owner};
use crate::exec::{PAGE_TOKENS, PageId, pages_for};

/// A stream's pages. It must end in [`KvCache::close`](super::KvCache::close) or
/// [`KvCache::abandon`](super::KvCache::abandon), which give them back.
#[derive(Default)]
pub(crate) struct PageTable {
    pub(super) slot: usize,
    pub(super) salt: Salt,
    /// Its pages in the pool of the layers that see every token.
    pub(super) pages: Vec<PageId>,
    /// Its pages in the sliding-window pool. The same few come round again and again.
    pub(super) ring: Vec<PageId>,
    /// How many leading tokens have their keys and values in place.
    pub(super) len: usize,
    /// How many leading pages are in the prefix tree. The rest are this stream's alone.
    pub(super) published_pages: usize,
    /// How many leading pages came from the cache.
    pub(super) inherited_pages: usize,
    /// The first position that is approximate. All after it are too.
    pub(super) shifted_at: Option<usize>,
    /// Positions past `len` that cache reuse has filled. The gaps before them are still to be computed.
    pub(super) shifted_ahead: VecDeque<Range<usize>>,
    pub(super) sharing: Sharing,
    /// What it has in sliding-window and recurrent layers, if the model has any.
    pub(super) state: Option<State>,
    /// While drafts are being checked, the ids of the states that get the recurrent state after each of the step's first
    /// tokens.
    pub(super) snapshots: Vec<usize>,
    /// The ascending positions at which it is still to save a checkpoint.
    pub(super) checkpoints_due: VecDeque<usize>,
    /// Whether a step must end exactly at each of those, as a recurrent state cannot be cut back afterwards.
    pub(super) stops_at_checkpoints: bool,
    /// How many leading pages have been noted for the disk.
    pub(super) noted_pages: usize,
    /// The lengths of the checkpoints that it has saved, and that are to be noted once the pages up to them are in the tree.
    pub(super) unnoted_checkpoints: Vec<usize>,
    /// When its first note was made.
    pub(super) first_noted_at: Option<SystemTime>,
}

impl PageTable {
    pub(super) fn new(slot: usize) -> PageTable {
        PageTable { slot, ..PageTable::default() }
    }

    /// The owner of its page or checkpoint whose tokens end at `end`.
    pub(super) fn owner(&self, end: usize) -> Owner {
        owner(self.slot, self.shifted_at, self.salt, end)
    }

    /// Its pages in each [`Pool`](crate::exec::Pool).
    pub fn pages(&self) -> [&[PageId]; 2] {
        [&self.pages, &self.ring]
    }

    /// The index of its recurrent state. A model without states never looks at it.
    pub fn state_id(&self) -> usize {
        self.state.map_or(0, |state| state.id)
    }

    pub fn snapshots(&self) -> &[usize] {
        &self.snapshots
    }

    /// The tokens that its pages have room for.
    pub fn capacity(&self) -> usize {
        self.pages.len() * PAGE_TOKENS
    }

    /// The next position to compute.
    pub fn position(&self) -> usize {
        self.len
    }

    /// The tokens that are in place, including shifted ones beyond a gap.
    pub fn filled(&self) -> usize {
        self.len + self.shifted_ahead.iter().map(Range::len).sum::<usize>()
    }

    /// How many tokens the next step may compute, if it is to stop at position `end` at the latest.
    pub fn longest_chunk(&self, end: usize) -> usize {
        let stop = match (self.shifted_ahead.front(), self.checkpoints_due.front()) {
            (Some(shifted), _) => shifted.start,
            (None, Some(&checkpoint)) if self.stops_at_checkpoints => checkpoint.min(end),
            (None, _) => end,
        };
        stop - self.len
    }

    /// How many of its leading tokens other streams may share, now or once they are computed.
    pub fn shareable(&self) -> usize {
        match self.sharing {
            Sharing::WhileRunning => self.shifted_at.unwrap_or(usize::MAX),
            Sharing::AfterClosing => 0,
        }
    }

    /// What it has now of its first `len` tokens, for another stream to share.
    pub fn prefix(&self, len: usize) -> Prefix {
        let len = len.min(self.len).min(self.shareable());
        Prefix { pages: self.pages[..pages_for(len)].to_vec(), len }
    }

    /// Moves past `tokens` computed tokens, and then past any shifted ones that they have reached.
    pub(super) fn advance(&mut self, tokens: usize) {
        self.len += tokens;
        while let Some(shifted) = self.shifted_ahead.pop_front_if(|shifted| shifted.start == self.len) {
            self.len = shifted.end;
        }
    }
}
