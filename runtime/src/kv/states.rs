//! What a stream of a sliding-window or recurrent model has besides its pages, and the copies that it can resume from.
//!
//! A *state* is the recurrent layers' floats, and a *ring* of pages in which the sliding layers write each new page over
//! their oldest. A *checkpoint* is a state that no stream holds, with the tokens that made it. Recurrent layers can go
//! on only from its very end, and a ring from wherever it still has a whole window.

use std::collections::VecDeque;

use super::pages::Owner;
use super::saved::SavedState;
use super::{common_len, pages_for, saved};
use crate::Result;
use crate::exec::{Executor, PAGE_TOKENS, PageId, Place, Pool};

/// What is in a model's states. All zeros, if it has none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StateLayout {
    pub ring_pages: usize,
    pub span: usize,
    pub ring_token_bytes: usize,
    pub recurrent_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct State {
    pub id: usize,
    /// Leading pages of the stream that its ring has written over.
    pub lost: usize,
}

impl StateLayout {
    pub fn exists(&self) -> bool {
        self.ring_pages > 0 || self.is_recurrent()
    }

    pub fn is_recurrent(&self) -> bool {
        self.recurrent_bytes > 0
    }

    /// The page of a state's ring that stands for a stream's page `index`.
    pub(super) fn page(&self, state: State, index: usize) -> PageId {
        (state.id * self.ring_pages + index % self.ring_pages) as PageId
    }

    /// A state once its stream has written this many tokens.
    pub(super) fn after(&self, state: State, tokens: usize) -> State {
        let lost = if self.ring_pages > 0 { pages_for(tokens).saturating_sub(self.ring_pages) } else { 0 };
        State { lost: state.lost.max(lost), ..state }
    }

    /// Each of a stream's first `len` tokens' pages from index `first` on, with its tokens. None without a ring.
    fn ring(&self, first: usize, len: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let end = if self.ring_pages > 0 { pages_for(len) } else { 0 };
        (first..end).map(move |index| (index, PAGE_TOKENS.min(len - index * PAGE_TOKENS)))
    }

    /// The size of a saved state.
    pub(super) fn bytes(&self, lost: usize, len: usize) -> usize {
        self.recurrent_bytes + (len - lost * PAGE_TOKENS) * self.ring_token_bytes
    }
}

struct Checkpoint {
    state: State,
    tokens: Vec<u32>,
    owner: Owner,
    /// The slot whose running stream made it.
    maker: Option<usize>,
}

#[derive(Default)]
pub(super) struct States {
    pub layout: StateLayout,
    capacity: usize,
    /// The lowest last, so that the memory touched follows the most that was ever in use.
    free: Vec<usize>,
    /// The most recently used last.
    checkpoints: VecDeque<Checkpoint>,
}

impl States {
    pub fn new(layout: StateLayout, capacity: usize) -> States {
        States { layout, capacity, free: (0..capacity).rev().collect(), checkpoints: VecDeque::new() }
    }

    pub fn clear(&mut self) {
        *self = States::new(self.layout, self.capacity);
    }

    /// Whether one more stream can run.
    pub fn has_room(&self) -> bool {
        !self.layout.exists() || self.held() < self.capacity
    }

    pub fn held(&self) -> usize {
        self.capacity - self.free.len() - self.checkpoints.len()
    }

    /// A free state, or else that of the checkpoint that was used longest ago. Its contents do not change.
    pub fn take(&mut self, executor: &mut dyn Executor) -> Result<Option<State>> {
        let Some(id) = self.free.pop().or_else(|| Some(self.checkpoints.pop_front()?.state.id)) else {
            return Ok(None);
        };
        executor.grow(Pool::Sliding, (id + 1) * self.layout.ring_pages).inspect_err(|_| self.free.push(id))?;
        Ok(Some(State { id, lost: 0 }))
    }

    pub fn release(&mut self, state: State) {
        self.free.insert(self.free.partition_point(|&id| id > state.id), state.id);
    }

    /// Whether a stream that shares a checkpoint's first `len` tokens can go on from there.
    fn serves(&self, checkpoint: &Checkpoint, len: usize) -> bool {
        let has_window =
            checkpoint.state.lost == 0 || len + 1 >= checkpoint.state.lost * PAGE_TOKENS + self.layout.span;
        len > 0 && has_window && (!self.layout.is_recurrent() || len == checkpoint.tokens.len())
    }

    /// Each checkpoint that `owner` may use and that serves a prefix of `tokens`, with the longest such prefix.
    /// `whole` cuts a prefix back to where it may end.
    pub fn along(&self, tokens: &[u32], owner: Owner, whole: impl Fn(usize) -> usize) -> Vec<(usize, State)> {
        let usable = self.checkpoints.iter().filter(|one| one.owner.is_none() || one.owner == owner);
        let shared = usable.map(|one| (whole(common_len(&one.tokens, tokens)), one));
        let mut found =
            Vec::from_iter(shared.filter(|(len, one)| self.serves(one, *len)).map(|(len, one)| (len, one.state)));
        found.sort_by_key(|&(len, state)| std::cmp::Reverse((len, state.id)));
        found
    }

    /// A new state with the first `len` tokens of `from`. It may be `from` itself, if that is the last checkpoint.
    pub fn copy(&mut self, executor: &mut dyn Executor, from: State, len: usize) -> Result<Option<State>> {
        self.touch(from);
        let Some(to) = self.take(executor)?.map(|to| State { lost: from.lost, ..to }) else { return Ok(None) };
        if to.id != from.id {
            let place = |state, index| Place { page: self.layout.page(state, index), offset: 0 };
            let mut ring = self.layout.ring(from.lost, len);
            let copied = ring.try_for_each(|(index, len)| {
                executor.copy_tokens(Pool::Sliding, place(from, index), place(to, index), len, 0)
            });
            copied.and_then(|()| executor.copy_state(from.id, to.id)).inspect_err(|_| self.release(to))?;
        }
        Ok(Some(to))
    }

    fn touch(&mut self, state: State) {
        let index = self.checkpoints.iter().position(|one| one.state.id == state.id);
        let used = index.and_then(|index| self.checkpoints.remove(index));
        self.checkpoints.extend(used);
    }

    /// Whether a checkpoint serves all of `tokens` already. That counts as using it.
    pub fn has(&mut self, tokens: &[u32], owner: Owner) -> bool {
        let known = self.along(tokens, owner, |len| len).first().copied().filter(|found| found.0 == tokens.len());
        known.inspect(|found| self.touch(found.1)).is_some()
    }

    /// Makes a held state a checkpoint, in place of those that it makes needless.
    pub fn keep(&mut self, state: State, tokens: &[u32], owner: Owner, maker: Option<usize>) {
        let new = Checkpoint { state, tokens: tokens.to_vec(), owner, maker };
        let recurrent = self.layout.is_recurrent();
        let covers = |a: &Checkpoint, b: &Checkpoint| {
            let reaches = a.tokens.starts_with(&b.tokens) && (!recurrent || a.tokens.len() == b.tokens.len());
            a.owner == b.owner && a.state.lost <= b.state.lost && reaches
        };
        if tokens.is_empty() || self.checkpoints.iter().any(|old| covers(old, &new)) {
            return self.release(state);
        }
        self.discard(|old| covers(&new, old));
        self.checkpoints.push_back(new);
    }

    fn discard(&mut self, unwanted: impl Fn(&Checkpoint) -> bool) {
        let (gone, kept): (VecDeque<_>, _) = std::mem::take(&mut self.checkpoints).into_iter().partition(unwanted);
        self.checkpoints = kept;
        gone.into_iter().for_each(|one| self.release(one.state));
    }

    /// Drops the approximate checkpoints of a slot.
    pub fn forget(&mut self, slot: usize) {
        self.discard(|one| one.owner == Some(slot));
    }

    /// Drops those that are prefixes of a slot's `history`, but not of its first `shared` tokens.
    pub fn erase(&mut self, slot: usize, history: &[u32], shared: usize) {
        self.discard(|one| one.owner == Some(slot) || one.tokens.len() > shared && history.starts_with(&one.tokens));
    }

    /// Notes that a slot's stream has ended. Unless it is `trusted`, what it made is dropped.
    pub fn settle(&mut self, slot: usize, trusted: bool) {
        self.discard(|one| !trusted && one.maker == Some(slot));
        self.checkpoints.iter_mut().for_each(|one| _ = one.maker.take_if(|maker| *maker == slot));
    }

    pub fn export(&self, executor: &dyn Executor, state: State, len: usize) -> Result<SavedState> {
        let mut bytes = saved::buffer(self.layout.bytes(state.lost, len))?;
        executor.export_state(state.id, &mut bytes)?;
        for (index, len) in self.layout.ring(state.lost, len) {
            executor.export(Pool::Sliding, self.layout.page(state, index), len, &mut bytes)?;
        }
        Ok(SavedState { len, lost: state.lost, bytes })
    }

    /// Makes a checkpoint of a saved state. A shorter ring than it came from keeps the last of its pages.
    pub fn import(
        &mut self,
        executor: &mut dyn Executor,
        saved: &SavedState,
        tokens: &[u32],
        owner: Owner,
    ) -> Result<()> {
        let Some(state) = self.take(executor)?.map(|state| State { lost: saved.lost, ..state }) else { return Ok(()) };
        let (layout, (floats, ring)) = (self.layout, saved.bytes.split_at(self.layout.recurrent_bytes));
        let mut pages = (saved.lost..).zip(ring.chunks((PAGE_TOKENS * layout.ring_token_bytes).max(1)));
        let filled =
            pages.try_for_each(|(index, bytes)| executor.import(Pool::Sliding, layout.page(state, index), bytes));
        filled.and_then(|()| executor.import_state(state.id, floats)).inspect_err(|_| self.release(state))?;
        self.keep(layout.after(state, saved.len), &tokens[..saved.len], owner, None);
        Ok(())
    }
}
