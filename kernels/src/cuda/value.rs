//! A value of the graph on the device. `kernels/cuda/output.cuh` explains its two forms.

use super::{Launch, Span, WARP, WORD};
use crate::formats::Format;

/// Columns in a group.
pub(super) const GROUP: usize = 32;

/// Bytes in the record of a group.
pub(super) const RECORD_BYTES: usize = 40;

/// Threads in a block of a kernel that writes each place of a value.
const THREADS: usize = 128;

/// Some rows of floats, and the same rows in the form that a matmul takes, if one needs that.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Value {
    pub floats: Span,
    pub prepared: Option<Span>,
    pub rows: usize,
    pub width: usize,
}

impl Value {
    /// Whether a matrix of this format takes inputs of this width in their prepared form, and not as they are.
    pub fn needs_preparing(format: Format, width: usize) -> bool {
        format.block_len() > 1 || !width.is_multiple_of(GROUP)
    }

    /// Bytes in a row of the prepared form.
    pub fn prepared_pitch(width: usize) -> usize {
        if width.is_multiple_of(GROUP) {
            (width / GROUP * RECORD_BYTES).next_multiple_of(16)
        } else {
            WORD * width.next_multiple_of(GROUP)
        }
    }

    /// Whether a kernel that writes `len` columns at a time can write the prepared form of a value of this width.
    pub fn can_be_prepared_in_parts(width: usize, len: usize) -> bool {
        len == width || len.is_multiple_of(GROUP)
    }

    /// The same floats, as rows of `width`.
    pub fn reshaped(&self, width: usize) -> Value {
        Value { floats: self.floats.clone(), prepared: None, rows: self.rows * self.width / width, width }
    }

    /// The floats of its rows, and no more.
    pub fn all_floats(&self) -> Span {
        self.floats.words(0..self.rows * self.width)
    }

    pub(super) fn all_prepared(&self) -> Option<Span> {
        self.prepared.as_ref().map(|prepared| prepared.first(self.rows * Value::prepared_pitch(self.width)))
    }

    /// Appends it as an `Output`.
    pub(super) fn append_to(&self, launch: Launch) -> Launch {
        launch
            .writes(self.all_floats())
            .writes(self.all_prepared())
            .ints([self.width, Value::prepared_pitch(self.width)])
    }

    /// A launch for a kernel that calls `write_each`, with no arguments yet.
    pub(super) fn grid_for(&self, kernel: &'static str) -> Launch {
        let threads = THREADS.min(self.width.next_multiple_of(WARP));
        Launch::new(kernel, [self.rows, self.width.div_ceil(threads), 1], threads)
    }

    /// The same, with this value as the first argument.
    pub(super) fn written_by(&self, kernel: &'static str) -> Launch {
        self.append_to(self.grid_for(kernel))
    }
}
