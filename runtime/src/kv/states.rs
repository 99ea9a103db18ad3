//! Prefix caching for sliding-window and recurrent layers, whose past cannot be shared page by page.
//!
//! In such a model each running stream holds a *state* besides its pages: the floats of the recurrent layers, and a
//! *ring* of pages in which the sliding-window layers write each new page over their oldest.
//!
//! A *checkpoint* is a state that no stream holds, kept with the tokens that made it. A later stream resumes from a copy.
//! Recurrent layers can resume only at the checkpoint's very end. A ring can resume wherever it still has the whole
//! sliding window that the next token sees.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::common_len;
use super::pages::Owner;
use super::saved::{self, SavedState};
use crate::Result;
use crate::exec::{KvPart, KvStorage, PAGE_TOKENS, PageId, Place, Pool, StateLayout, pages_for};

#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    /// Its index in the device's storage.
    pub id: usize,
    /// How many of the stream's leading pages its ring no longer has.
    pub overwritten_pages: usize,
}

struct Checkpoint {
    state: State,
    tokens: Vec<u32>,
    owner: Owner,
    /// The slot whose stream saved it, for as long as that stream runs. If the stream fails, the checkpoint is dropped.
    unconfirmed_in: Option<usize>,
}

/// A checkpoint's state, and how many of some tokens it spares a stream from computing.
#[derive(Clone, Copy)]
pub(super) struct ResumePoint {
    pub state: State,
    pub len: usize,
}

/// A page of a ring that has tokens in it.
struct RingPage {
    /// Its index in the stream's page table.
    index: usize,
    tokens: usize,
}

/// All of a model's states. Each is free, held by a stream, or a checkpoint.
pub(super) struct StatePool {
    pub layout: StateLayout,
    capacity: usize,
    /// In descending order. The lowest is taken first, so that the memory touched follows the most that was ever in use.
    free: Vec<usize>,
    /// From the least to the most recently used.
    checkpoints: VecDeque<Checkpoint>,
}

impl StatePool {
    pub fn new(layout: StateLayout, capacity: usize) -> StatePool {
        StatePool { layout, capacity, free: (0..capacity).rev().collect(), checkpoints: VecDeque::new() }
    }

    pub fn clear(&mut self) {
        *self = StatePool::new(self.layout, self.capacity);
    }

    /// The states that streams hold.
    #[cfg(test)]
    pub fn held(&self) -> usize {
        self.capacity - self.free.len() - self.checkpoints.len()
    }

    /// Whether [`StatePool::allocate`] would find a state without leaving fewer than `kept` checkpoints.
    pub fn has_spare(&self, kept: usize) -> bool {
        !self.free.is_empty() || self.checkpoints.len() > kept
    }

    /// Takes a free state, or else evicts the least recently used checkpoint. The state's contents do not change.
    pub fn allocate(&mut self, storage: &mut dyn KvStorage) -> Result<Option<State>> {
        let evict = || self.checkpoints.pop_front().map(|oldest| oldest.state.id);
        let Some(id) = self.free.pop().or_else(evict) else { return Ok(None) };
        if let Err(error) = storage.grow(Pool::Sliding, (id + 1) * self.layout.ring_pages) {
            self.free.push(id);
            return Err(error);
        }
        Ok(Some(State { id, overwritten_pages: 0 }))
    }

    pub fn release(&mut self, id: usize) {
        let place = self.free.partition_point(|&free| free > id);
        self.free.insert(place, id);
    }

    /// The page of a state's ring that stands at `index` in its stream's page table.
    pub fn ring_page(&self, state: State, index: usize) -> PageId {
        let ring_pages = self.layout.ring_pages;
        (state.id * ring_pages + index % ring_pages) as PageId
    }

    /// The pages that a state's ring still has of its first `len` tokens.
    fn ring_contents(&self, state: State, len: usize) -> impl Iterator<Item = RingPage> + use<> {
        let end = if self.layout.ring_pages > 0 { pages_for(len) } else { 0 };
        let page = move |index| RingPage { index, tokens: PAGE_TOKENS.min(len - index * PAGE_TOKENS) };
        (state.overwritten_pages..end).map(page)
    }

    /// What a state is once its stream has written `len` tokens in all.
    pub fn after_writing(&self, state: State, len: usize) -> State {
        if self.layout.ring_pages == 0 {
            return state;
        }
        let overwritten_pages = pages_for(len).saturating_sub(self.layout.ring_pages);
        State { overwritten_pages: state.overwritten_pages.max(overwritten_pages), ..state }
    }

    /// Allocates a state with the first `len` tokens of `from`.
    pub fn copy(&mut self, storage: &mut dyn KvStorage, from: State, len: usize) -> Result<Option<State>> {
        // This makes `from` the last checkpoint to be evicted. If it is evicted all the same, `allocate` returns its
        // id, and the contents are in place already.
        self.touch(from);
        let Some(State { id, .. }) = self.allocate(storage)? else { return Ok(None) };
        let to = State { id, ..from };
        if to.id != from.id {
            self.copy_contents(storage, from, to, len).inspect_err(|_| self.release(to.id))?;
        }
        Ok(Some(to))
    }

    fn copy_contents(&self, storage: &mut dyn KvStorage, from: State, to: State, len: usize) -> Result<()> {
        for page in self.ring_contents(from, len) {
            let start_in = |state| Place { page: self.ring_page(state, page.index), offset: 0 };
            storage.copy_tokens(Pool::Sliding, start_in(from), start_in(to), page.tokens, 0)?;
        }
        storage.copy_state(from.id, to.id)
    }

    /// Whether a stream that shares a checkpoint's first `len` tokens can resume after them.
    fn can_resume(&self, checkpoint: &Checkpoint, len: usize) -> bool {
        // The token at position `len` sees itself and `sliding_window - 1` earlier ones.
        let oldest_seen = (len + 1).saturating_sub(self.layout.sliding_window);
        let has_sliding_window = oldest_seen >= checkpoint.state.overwritten_pages * PAGE_TOKENS;
        let has_recurrent_state = !self.layout.is_recurrent() || len == checkpoint.tokens.len();
        len > 0 && has_sliding_window && has_recurrent_state
    }

    /// Where a stream of these `tokens` can resume, furthest first. It may use exact checkpoints, and those of `owner`.
    /// `round_down` shortens a prefix to a length at which the stream may start, such as one outside any image.
    pub fn resume_points(&self, tokens: &[u32], owner: Owner, round_down: impl Fn(usize) -> usize) -> Vec<ResumePoint> {
        let mut points = Vec::new();
        for checkpoint in &self.checkpoints {
            if checkpoint.owner != owner && checkpoint.owner != (Owner { slot: None, ..owner }) {
                continue;
            }
            let len = round_down(common_len(&checkpoint.tokens, tokens));
            if self.can_resume(checkpoint, len) {
                points.push(ResumePoint { state: checkpoint.state, len });
            }
        }
        points.sort_by_key(|point| Reverse((point.len, point.state.id)));
        points
    }

    /// Makes a state the most recently used checkpoint, if it is one.
    fn touch(&mut self, state: State) {
        if let Some(index) = self.checkpoints.iter().position(|checkpoint| checkpoint.state.id == state.id) {
            let used = self.checkpoints.remove(index);
            self.checkpoints.extend(used);
        }
    }

    /// Tells whether a checkpoint already lets a stream resume after all of `tokens`, and if so counts that as a use.
    pub fn touch_checkpoint_for(&mut self, tokens: &[u32], owner: Owner) -> bool {
        match self.resume_points(tokens, owner, |len| len).first() {
            Some(furthest) if furthest.len == tokens.len() => {
                self.touch(furthest.state);
                true
            }
            _ => false,
        }
    }

    /// Turns a held state into a checkpoint, and drops those that it makes redundant. If it is redundant itself, it is
    /// freed. `unconfirmed_in` is the slot of the stream that computed it, if that is still running.
    pub fn add_checkpoint(&mut self, state: State, tokens: &[u32], owner: Owner, unconfirmed_in: Option<usize>) {
        let new = Checkpoint { state, tokens: tokens.to_vec(), owner, unconfirmed_in };
        let is_recurrent = self.layout.is_recurrent();
        // One checkpoint covers another if streams can resume from it wherever they can from the other.
        let covers = |one: &Checkpoint, other: &Checkpoint| {
            let has_tokens =
                if is_recurrent { one.tokens == other.tokens } else { one.tokens.starts_with(&other.tokens) };
            let has_ring = one.state.overwritten_pages <= other.state.overwritten_pages;
            one.owner == other.owner && has_tokens && has_ring
        };
        if tokens.is_empty() || self.checkpoints.iter().any(|old| covers(old, &new)) {
            self.release(state.id);
            return;
        }
        self.drop_checkpoints(|old| covers(&new, old));
        self.checkpoints.push_back(new);
    }

    fn drop_checkpoints(&mut self, is_unwanted: impl Fn(&Checkpoint) -> bool) {
        for checkpoint in std::mem::take(&mut self.checkpoints) {
            if is_unwanted(&checkpoint) {
                self.release(checkpoint.state.id);
            } else {
                self.checkpoints.push_back(checkpoint);
            }
        }
    }

    /// Drops the approximate checkpoints of a slot.
    pub fn drop_checkpoints_owned_by(&mut self, slot: usize) {
        self.drop_checkpoints(|checkpoint| checkpoint.owner.slot == Some(slot));
    }

    /// Drops the checkpoints whose tokens are a prefix of `tokens` that is longer than `kept_len`.
    pub fn drop_checkpoints_along(&mut self, tokens: &[u32], kept_len: usize) {
        self.drop_checkpoints(|checkpoint| {
            checkpoint.tokens.len() > kept_len && tokens.starts_with(&checkpoint.tokens)
        });
    }

    /// Drops what the stream in this slot has saved, since it failed and its results are not to be trusted.
    pub fn drop_unconfirmed_checkpoints(&mut self, slot: usize) {
        self.drop_checkpoints(|checkpoint| checkpoint.unconfirmed_in == Some(slot));
    }

    /// Keeps what the stream in this slot has saved, whatever becomes of the slot's next stream.
    pub fn confirm_checkpoints(&mut self, slot: usize) {
        for checkpoint in &mut self.checkpoints {
            if checkpoint.unconfirmed_in == Some(slot) {
                checkpoint.unconfirmed_in = None;
            }
        }
    }

    /// The least of a state that lets a stream resume after `len` tokens.
    fn without_unseen_pages(&self, state: State, len: usize) -> State {
        let oldest_seen = (len + 1).saturating_sub(self.layout.sliding_window);
        State { overwritten_pages: if self.layout.ring_pages > 0 { oldest_seen / PAGE_TOKENS } else { 0 }, ..state }
    }

    /// The parts of a state that a stream needs to resume after `len` tokens. They are the same for any size of ring.
    pub fn needed_parts(&self, state: State, len: usize) -> Vec<KvPart> {
        let ring = self.ring_contents(self.without_unseen_pages(state, len), len);
        let ring = ring.map(|page| KvPart::Page(Pool::Sliding, self.ring_page(state, page.index)));
        ring.chain([KvPart::State(state.id)]).collect()
    }

    /// Makes a checkpoint after `tokens` from the `bytes` of its [`StatePool::needed_parts`], unless streams hold every state.
    pub fn copy_in(
        &mut self,
        storage: &mut dyn KvStorage,
        bytes: &mut &[u8],
        tokens: &[u32],
        owner: Owner,
    ) -> Result<()> {
        let Some(state) = self.allocate(storage)? else { return Ok(()) };
        let copied =
            self.needed_parts(state, tokens.len()).into_iter().try_for_each(|part| storage.copy_in(part, bytes));
        copied.inspect_err(|_| self.release(state.id))?;
        self.add_checkpoint(self.without_unseen_pages(state, tokens.len()), tokens, owner, None);
        Ok(())
    }

    /// Copies a checkpoint out for a saved slot: its recurrent state, and then its ring from the oldest page on.
    pub fn export(&self, storage: &dyn KvStorage, ResumePoint { state, len }: ResumePoint) -> Result<SavedState> {
        let mut bytes = saved::buffer(self.layout.exported_bytes(state.overwritten_pages, len))?;
        storage.export_state(state.id, &mut bytes)?;
        for page in self.ring_contents(state, len) {
            storage.export(Pool::Sliding, self.ring_page(state, page.index), page.tokens, &mut bytes)?;
        }
        Ok(SavedState { len, overwritten_pages: state.overwritten_pages, bytes })
    }

    /// Makes a checkpoint of a saved state, unless streams hold every state. A ring that is shorter than the one it was
    /// saved from keeps the last of its pages.
    pub fn import(
        &mut self,
        storage: &mut dyn KvStorage,
        saved: &SavedState,
        tokens: &[u32],
        owner: Owner,
    ) -> Result<()> {
        let Some(State { id, .. }) = self.allocate(storage)? else { return Ok(()) };
        let state = State { id, overwritten_pages: saved.overwritten_pages };
        self.import_contents(storage, state, &saved.bytes).inspect_err(|_| self.release(state.id))?;
        self.add_checkpoint(self.after_writing(state, saved.len), &tokens[..saved.len], owner, None);
        Ok(())
    }

    fn import_contents(&self, storage: &mut dyn KvStorage, state: State, bytes: &[u8]) -> Result<()> {
        let (recurrent, ring) = bytes.split_at(self.layout.recurrent_bytes);
        if !ring.is_empty() {
            let pages = ring.chunks(PAGE_TOKENS * self.layout.ring_token_bytes);
            for (index, page) in (state.overwritten_pages..).zip(pages) {
                storage.import(Pool::Sliding, self.ring_page(state, index), page)?;
            }
        }
        storage.import_state(state.id, recurrent)
    }
}
