//! The KV cache's part in speculative decoding: computing draft tokens that may be rejected.
//!
//! The keys and values of rejected drafts lie past the table's end, and are simply written over. A recurrent state
//! cannot be cut back, so the step saves a *snapshot* of it after each of its first few tokens. If a draft is rejected,
//! the stream goes on from the snapshot of the last token that it keeps. Only a draft that is longer than its snapshots
//! can leave accepted tokens to be computed again.

use super::{KvCache, PageTable};
use crate::Result;
use crate::exec::{KvStorage, MAX_SNAPSHOTS};

impl KvCache {
    /// The longest draft that can be taken back with nothing to compute again.
    pub fn longest_cheap_draft(&self) -> usize {
        if self.states.layout.is_recurrent() { MAX_SNAPSHOTS } else { usize::MAX }
    }

    /// Makes room for up to `wanted` drafts after the stream's next token, and returns how many fit. It may evict cached
    /// pages and checkpoints, but takes none from another stream.
    ///
    /// An error only means no drafts. If its cause matters, the step itself fails with it.
    pub fn reserve_draft(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, wanted: usize) -> usize {
        let first_draft = table.len + 1;
        if wanted == 0 || self.reserve(storage, table, first_draft + wanted).is_err() {
            return 0;
        }
        let len = wanted.min(table.capacity() - first_draft);
        if !self.states.layout.is_recurrent() {
            return len;
        }
        while table.snapshots.len() < len.min(MAX_SNAPSHOTS) {
            // Only the first snapshot is worth a checkpoint that may be a slot's last.
            if !table.snapshots.is_empty() && !self.states.has_spare(self.histories.len()) {
                return table.snapshots.len();
            }
            let Ok(Some(snapshot)) = self.states.allocate(storage) else { return table.snapshots.len() };
            table.snapshots.push(snapshot.id);
        }
        len
    }

    /// Like [`KvCache::commit`], after a step that has `written` tokens, of which only the first `kept` were accepted.
    pub fn commit_step(
        &mut self,
        storage: &mut dyn KvStorage,
        table: &mut PageTable,
        tokens: &[u32],
        mut kept: usize,
        written: usize,
    ) -> Result<()> {
        // Rejected drafts, too, have overwritten the oldest pages of a sliding window.
        table.state = table.state.map(|state| self.states.after_writing(state, table.len + written));
        if kept < written
            && !table.snapshots.is_empty()
            && let Some(state) = &mut table.state
        {
            kept = kept.min(table.snapshots.len());
            let snapshot = &mut table.snapshots[kept - 1];
            // A snapshot can take the state's place, unless the state has a ring too.
            if table.ring.is_empty() {
                std::mem::swap(&mut state.id, snapshot);
            } else {
                storage.copy_state(*snapshot, state.id)?;
            }
        }
        for snapshot in table.snapshots.drain(..) {
            self.states.release(snapshot);
        }
        self.commit(storage, table, tokens, kept);
        Ok(())
    }
}
