//! What a variant of attention is given: some queries, and one segment of one KV head.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::super::Isa;
use super::super::fma::DEPTH;
use super::super::isa::LANES;
use super::block::Side;
use super::queries::Queries;
use super::{PAGE_TOKENS, Shape};
use crate::ops::{DISTANCES, MAX_DISTANCE};

/// Keys in a segment.
pub const SEGMENT: usize = DEPTH;

/// Pages in a segment.
pub const SEGMENT_PAGES: usize = SEGMENT / PAGE_TOKENS;

/// The index in a partial of the greatest score, which is −∞ if the row sees no key.
pub const GREATEST: usize = 0;

/// The index in a partial of the sum of the weights, each of which is `2^(score − greatest)`.
pub const WEIGHT_SUM: usize = 1;

/// The index in a partial from which it holds the weighted sum of the values.
pub const VALUES: usize = LANES;

/// Floats in a partial.
pub(super) fn partial_len(shape: &Shape) -> usize {
    VALUES + shape.padded_value_width()
}

/// The relative position bias of a segment's rows.
#[derive(Clone, Copy)]
pub(super) struct DistanceBiases<'a> {
    /// One for each query head of the KV head.
    pub tables: &'a [[f32; DISTANCES]],
    /// The index in its sequence of the segment's first row.
    pub first_row: usize,
    /// The position of the sequence's first token, counted from the segment's start.
    pub first_position: isize,
}

/// Some queries and one segment of one KV head. Keys are counted from the segment's start.
pub struct Segment<'a> {
    /// The layout of a block.
    pub shape: Shape,
    /// The head's block of each of the segment's pages. Those that no row sees may be empty.
    pub blocks: [&'a [u8]; SEGMENT_PAGES],
    /// For each row, the keys that it sees. Neither end of the range decreases from one row to the next.
    pub visible: &'a [Range<usize>],
    pub(super) queries: &'a Queries<'a>,
    pub(super) biases: Option<DistanceBiases<'a>>,
    /// The blocks that are likely to be needed next. They are only prefetched, and need not exist.
    pub(super) next: [*const u8; SEGMENT_PAGES],
}

impl Segment<'_> {
    /// A row's query, rotated, and scaled so that its product with a key is an exponent of 2, and not of e.
    pub fn query(&self, row: usize) -> impl Iterator<Item = f32> {
        (0..self.shape.key_width).map(move |element| self.queries.floats(element / DEPTH, row)[element % DEPTH])
    }

    /// Adds a row's relative position bias, if the layer has one, to the scores of the keys that it sees.
    #[inline(always)]
    pub fn add_biases(&self, row: usize, scores: &mut [f32]) {
        let Some(DistanceBiases { tables, first_row, first_position }) = self.biases else { return };
        let table = &tables[(first_row + row) % tables.len()];
        let position = first_position + ((first_row + row) / tables.len()) as isize;
        let visible = self.visible[row].clone();
        // The keys in `near` each have an entry of their own, and the others take that at one end of the table.
        let first_entry_key = position - MAX_DISTANCE as isize;
        let within_visible = |key: isize| key.clamp(visible.start as isize, visible.end as isize) as usize;
        let near = within_visible(first_entry_key)..within_visible(first_entry_key + DISTANCES as isize);
        let skipped = (near.start as isize - first_entry_key).clamp(0, DISTANCES as isize) as usize;
        scores[visible.start..near.start].iter_mut().for_each(|score| *score += table[0] * LOG2_E);
        scores[near.end..visible.end].iter_mut().for_each(|score| *score += table[DISTANCES - 1] * LOG2_E);
        scores[near].iter_mut().zip(&table[skipped..]).for_each(|(score, bias)| *score += bias * LOG2_E);
    }

    /// Decodes a key, in any format.
    pub fn read_key(&self, isa: Isa, token: usize, key: &mut [f32]) {
        self.read(isa, Side::Key, token, key);
    }

    /// Decodes a value, in any format.
    pub fn read_value(&self, isa: Isa, token: usize, value: &mut [f32]) {
        self.read(isa, Side::Value, token, value);
    }

    fn read(&self, isa: Isa, side: Side, token: usize, head: &mut [f32]) {
        let block = self.blocks[token / PAGE_TOKENS];
        self.shape.format.layout().read(isa, &self.shape, block, side, token % PAGE_TOKENS, head);
    }

    /// Floats in a partial.
    #[inline(always)]
    pub fn partial_len(&self) -> usize {
        partial_len(&self.shape)
    }

    /// The pages of which any of `rows` sees a key.
    #[inline(always)]
    pub(super) fn pages_seen(&self, rows: Range<usize>) -> Range<usize> {
        let keys = self.visible[rows.start].start..self.visible[rows.end - 1].end;
        if keys.is_empty() { 0..0 } else { keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS) }
    }
}
