//! Where a matrix's strips lie.
//!
//! ```text
//! matrix   [piece 0 of every strip][piece 1 of every strip] …
//! ```
//!
//! A strip is in pieces, far apart, so that a thread going through its strips reads several long runs of memory at
//! once. Hardware prefetchers keep only so many lines of one run in flight: four runs are a third faster than one.
//! Neither more runs nor fewer are faster throughout.

use std::ops::Range;

use super::{Kernel, STRIP};

/// Pieces in a strip.
pub const PIECES: usize = 5;

/// Padding after each run, in bytes. It keeps runs whose lengths are powers of two out of each other's cache sets.
const SKEW: usize = 13 * 64;

/// The pieces of a packed strip.
pub type Strip<'a> = [&'a [u8]; PIECES];

/// The pieces of a strip that is being packed.
pub type StripMut<'a> = [&'a mut [u8]; PIECES];

/// A matrix's shape and the kernel that packs and multiplies it.
pub struct Layout {
    pub(super) kernel: Box<dyn Kernel>,
    /// The matrices in a stack, or 1.
    pub(super) parts: usize,
    /// Rows in each of them.
    pub(super) rows: usize,
    pub(super) cols: usize,
    /// Bytes in each piece of a strip.
    pieces: [usize; PIECES],
    /// Where each run starts, and where the last ends.
    starts: [usize; PIECES + 1],
}

impl Layout {
    pub(super) fn new(kernel: Box<dyn Kernel>, parts: usize, rows: usize, cols: usize) -> Layout {
        let pieces = kernel.pieces();
        let strips = parts * rows.div_ceil(STRIP);
        let mut starts = [0; PIECES + 1];
        for (index, piece) in pieces.into_iter().enumerate() {
            let skew = if piece > 0 { SKEW } else { 0 };
            starts[index + 1] = starts[index] + (strips * piece + skew).next_multiple_of(64);
        }
        Layout { kernel, parts, rows, cols, pieces, starts }
    }

    /// Bytes in the packed matrix.
    pub fn bytes(&self) -> usize {
        self.starts[PIECES]
    }

    /// The rows that each strip holds, counted through all the parts of a stack.
    pub fn strip_rows(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Layout { parts, rows, .. } = *self;
        (0..parts).flat_map(move |part| {
            let end = (part + 1) * rows;
            (part * rows..end).step_by(STRIP).map(move |first| first..end.min(first + STRIP))
        })
    }

    /// Cuts a matrix's bytes into its strips, each with the rows that it holds.
    pub fn strips<'a>(&self, mut data: &'a mut [u8]) -> impl Iterator<Item = (Range<usize>, StripMut<'a>)> {
        let cut = |from: &mut &'a mut [u8], len: usize| from.split_off_mut(..len).expect("`data` holds the matrix");
        let mut runs: StripMut = std::array::from_fn(|run| cut(&mut data, self.starts[run + 1] - self.starts[run]));
        self.strip_rows().map(move |rows| (rows, std::array::from_fn(|run| cut(&mut runs[run], self.pieces[run]))))
    }

    /// The bytes that some consecutive strips have in each run.
    pub fn runs_of(&self, strips: Range<usize>) -> [Range<usize>; PIECES] {
        let at = |run: usize, strip: usize| self.starts[run] + strip * self.pieces[run];
        std::array::from_fn(|run| at(run, strips.start)..at(run, strips.end))
    }

    /// The strips of one part of a stack.
    pub(super) fn strips_of_part(&self, part: usize) -> Range<usize> {
        let each = self.rows.div_ceil(STRIP);
        part * each..(part + 1) * each
    }

    /// See [`Kernel::pack`].
    pub fn pack(&self, rows: &[u8], strip: &mut StripMut) {
        self.kernel.pack(rows, strip);
    }

    /// Bytes that [`Kernels::matmul`](super::Kernels::matmul) needs to prepare `tokens` for all of `layouts`.
    pub fn prepared_bytes<'a>(layouts: impl IntoIterator<Item = &'a Layout>, tokens: usize) -> usize {
        let mut seen = Vec::new();
        let bytes = |layout: &Layout| {
            let input = layout.kernel.input(tokens);
            let new = !seen.contains(&input);
            seen.push(input);
            if new { input.bytes(layout.cols, tokens) } else { 0 }
        };
        layouts.into_iter().map(bytes).sum()
    }
}

/// Packed weights.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// How they were packed.
    pub layout: &'a Layout,
    /// The layout's bytes.
    pub data: &'a [u8],
}

impl Matrix<'_> {
    pub(super) fn strip(&self, index: usize) -> Strip<'_> {
        let Layout { pieces, starts, .. } = self.layout;
        std::array::from_fn(|run| &self.data[starts[run] + index * pieces[run]..][..pieces[run]])
    }
}
