//! The KV cache's part in speculative decoding: computing draft tokens that may be rejected.
//!
//! The keys and values of rejected drafts lie past the table's end, and are simply written over. A recurrent state
//! cannot be cut back, so it is copied before the step. If any draft is rejected, the copy is restored, and the next
//! step computes the accepted tokens again.

use super::{KvCache, PageTable};
use crate::Result;
use crate::exec::KvStorage;

impl KvCache {
    /// Makes room for up to `wanted` drafts after the stream's next token, and returns how many fit. It may evict cached
    /// pages, but takes none from another stream.
    ///
    /// An error only means no drafts. If its cause matters, the step itself fails with it.
    pub fn reserve_draft(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable, wanted: usize) -> usize {
        let first_draft = table.len + 1;
        if wanted == 0 || self.reserve(storage, table, first_draft + wanted).is_err() {
            return 0;
        }
        let len = wanted.min(table.capacity() - first_draft);
        if len > 0 && self.states.layout.is_recurrent() && !self.save_rollback_state(storage, table) {
            return 0;
        }
        len
    }

    /// It returns false if there is no state to copy into, or the copy fails.
    fn save_rollback_state(&mut self, storage: &mut dyn KvStorage, table: &mut PageTable) -> bool {
        let Ok(Some(copy)) = self.states.allocate(storage) else { return false };
        if storage.copy_state(table.state_id(), copy.id).is_err() {
            self.states.release(copy);
            return false;
        }
        table.rollback_state = Some(copy);
        true
    }

    /// Gives a table the recurrent state that it had at [`KvCache::reserve_draft`].
    pub fn roll_back(&self, storage: &mut dyn KvStorage, table: &PageTable) -> Result<()> {
        match table.rollback_state {
            Some(saved) => storage.copy_state(saved.id, table.state_id()),
            None => Ok(()),
        }
    }

    /// Like [`KvCache::commit`], after a step that has `written` tokens, of which only the first `kept` were accepted.
    pub fn commit_step(
        &mut self,
        storage: &mut dyn KvStorage,
        table: &mut PageTable,
        tokens: &[u32],
        kept: usize,
        written: usize,
    ) -> Result<()> {
        // Rejected drafts, too, have overwritten the oldest pages of a sliding window.
        table.state = table.state.map(|state| self.states.after_writing(state, table.len + written));
        let must_recompute = kept < written && table.rollback_state.is_some();
        if must_recompute {
            self.roll_back(storage, table)?;
        }
        if let Some(saved) = table.rollback_state.take() {
            self.states.release(saved);
        }
        self.commit(storage, table, tokens, if must_recompute { 0 } else { kept });
        Ok(())
    }
}
