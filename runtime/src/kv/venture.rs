//! Computing tokens that may be taken back.
//!
//! Keys and values past a table's end are simply written over. A recurrent state cannot go back, so it is copied first,
//! and if any token is taken back, those before it are computed again from the copy.

use super::{Kv, Table};
use crate::Result;

impl Kv {
    /// Prepares for up to `len` tokens after the next one, without taking from any stream. Returns how many.
    pub fn venture(&mut self, table: &mut Table, len: usize) -> usize {
        // Whatever fails here fails the step as well, if it matters.
        if len == 0 || self.reserve(table, table.len + 1 + len).is_err() || table.room() == table.len + 1 {
            return 0;
        }
        if self.states.layout.is_recurrent() {
            table.spare = self.states.take(&mut *self.executor).ok().flatten();
            if table.spare.is_none_or(|spare| self.executor.copy_state(table.state(), spare.id).is_err()) {
                table.spare.take().into_iter().for_each(|spare| self.states.release(spare));
                return 0;
            }
        }
        len.min(table.room() - table.len - 1)
    }

    /// Gives a table the recurrent state that it had before its venture.
    pub fn rewind(&mut self, table: &Table) -> Result<()> {
        table.spare.map_or(Ok(()), |spare| self.executor.copy_state(spare.id, table.state()))
    }

    /// Like [`Kv::commit`], after a step that has `written` tokens of which only the first `kept` count.
    pub fn settle_venture(&mut self, table: &mut Table, tokens: &[u32], kept: usize, written: usize) -> Result<()> {
        table.state = table.state.map(|state| self.states.layout.after(state, table.len + written));
        let replays = kept < written && table.spare.is_some();
        if replays {
            self.rewind(table)?;
        }
        table.spare.take().into_iter().for_each(|spare| self.states.release(spare));
        self.commit(table, tokens, if replays { 0 } else { kept });
        Ok(())
    }
}
