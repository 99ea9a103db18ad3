//! A task's queries, in the forms that the kernels read. They are prepared once, and serve every segment.

use super::super::fma::{DEPTH, STRIDE};
use super::super::isa::{LANES, Simd};
use super::super::memory::at_mut;
use super::block::int8;
use super::{CacheFormat, ROWS, Shape, hadamard};

/// Up to 256 unsigned codes as [`Simd::store_unsigned`] writes them, and a cache line of padding, which keeps
/// successive rows out of the same cache sets.
pub(super) type CodeRow = [u8; 2 * DEPTH + 64];

/// Adding this to a float of at most 2²² leaves the nearest integer in the lowest bits of the sum.
pub(super) const ROUNDER: f32 = 12_582_912.0;

/// The queries of a task's rows. A wide head is cut into *parts* of 256 elements.
pub(super) struct Queries<'a> {
    rows: usize,
    /// `[part][row][STRIDE]`.
    floats: &'a mut [f32],
    /// `[part][row]`, only for an 8-bit cache. A code is 128 more than its element, after the Hadamard transform.
    codes: &'a mut [CodeRow],
    /// For each row, the scale of its codes. A score is this, times the key's scale, times the codes' dot product.
    scales: &'a mut [f32],
}

impl<'a> Queries<'a> {
    /// Takes room for `rows` queries from the start of `scratch`.
    #[inline(always)]
    pub fn new(shape: &Shape, rows: usize, scratch: &mut &'a mut [f32]) -> Queries<'a> {
        let mut take = |len: usize| scratch.split_off_mut(..len).expect("a task's rows fit in its scratch");
        let float_rows = shape.key_width.div_ceil(DEPTH) * rows;
        let code_rows = if shape.format == CacheFormat::Int8 { float_rows } else { 0 };
        let floats = take(float_rows * STRIDE);
        let code_bytes: &mut [u8] = bytemuck::cast_slice_mut(take(code_rows * size_of::<CodeRow>() / 4));
        Queries { rows, floats, codes: code_bytes.as_chunks_mut().0, scales: take(ROWS) }
    }

    /// Stores a row's query. `padded` has its elements and then zeros up to a whole vector, and is overwritten.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, simd: S, row: usize, padded: &mut [[f32; LANES]]) {
        for (part, vectors) in padded.chunks(DEPTH / LANES).enumerate() {
            let start = (part * self.rows + row) * STRIDE;
            for (index, vector) in vectors.iter().enumerate() {
                *at_mut(self.floats, start + index * LANES) = *vector;
            }
        }
        if !self.codes.is_empty() {
            self.quantize(simd, row, padded);
        }
    }

    #[inline(always)]
    fn quantize<S: Simd>(&mut self, simd: S, row: usize, padded: &mut [[f32; LANES]]) {
        hadamard::transform(simd, padded);
        let magnitude = int8::magnitude(simd, padded);
        self.scales[row] = magnitude / 127.0 / hadamard::order(padded.len()) as f32;
        let factor = simd.splat(127.0 / magnitude);
        for (part, vectors) in padded.chunks(DEPTH / LANES).enumerate() {
            let codes = &mut self.codes[part * self.rows + row];
            for (index, vector) in vectors.iter().enumerate() {
                let rounded = simd.fma(simd.load(vector), factor, simd.splat(ROUNDER + 128.0));
                simd.store_unsigned(simd.bits(rounded), at_mut(codes, index * LANES * S::UNSIGNED_BYTES));
            }
        }
    }

    /// One part of the rows from `first_row` on, `STRIDE` floats apart.
    #[inline(always)]
    pub fn floats(&self, part: usize, first_row: usize) -> &[f32] {
        &self.floats[(part * self.rows + first_row) * STRIDE..]
    }

    /// One part of the rows from `first_row` on.
    #[inline(always)]
    pub fn codes(&self, part: usize, first_row: usize) -> &[CodeRow] {
        &self.codes[part * self.rows + first_row..]
    }

    /// What multiplies a row's integer scores. It is never zero.
    #[inline(always)]
    pub fn scale(&self, row: usize) -> f32 {
        self.scales[row]
    }
}
