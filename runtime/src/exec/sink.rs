//! Where a step's logits go.

use std::ops::Range;

use tallow_kernels::ops::Candidates;

/// What a [`LogitsSink`] still needs of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    /// Its [`Candidates`] will probably do. If they do not, the need becomes [`Need::Row`].
    Candidates {
        with_mass: bool,
    },
    Row,
}

/// Receives a step's logits, some rows at a time and in order. A row is named by its index in
/// [`Batch::wanted`](super::Batch::wanted). An embedding model's rows are hidden states in place of logits.
///
/// The thread team is idle meanwhile, so the sink may sample on it.
pub(crate) trait LogitsSink {
    /// `rows` lie end to end. The sink may overwrite them, as penalties do.
    fn take_rows(&mut self, first_row: usize, rows: &mut [f32]);

    /// An executor whose logits are far from the host asks this, and brings no more than is needed. Any other just
    /// gives every row.
    fn need(&self, _row: usize) -> Need {
        Need::Row
    }

    /// There are candidates for each row from `first_row` on, whatever its need.
    fn take_candidates(&mut self, _first_row: usize, _candidates: &[Candidates]) {}

    fn wants_hidden(&self) -> bool {
        false
    }

    /// If it wants them or the model has an MTP head, it first gets the final hidden states behind `rows`, end to end.
    fn take_hidden(&mut self, _rows: Range<usize>, _hidden: &[f32]) {}
}

impl<F: FnMut(usize, &mut [f32])> LogitsSink for F {
    fn take_rows(&mut self, first_row: usize, rows: &mut [f32]) {
        self(first_row, rows);
    }
}
