//! The tiled kernel for an 8-bit cache: both products of a segment are integer dot products.
//!
//! ```text
//! score    = (Σ query code × key code) × key scale              exact over a head's elements, then rounded
//! weight   = 2^(score × query scale − greatest)
//! code     = round(weight × value scale / page scale)           0 to 255, with a scale for each row and page
//! output   = fma(Σ code × value code, page scale, output)       exact over a page's tokens; pages in order
//! ```
//!
//! The sum of the weights is taken before they are rounded, by key modulo 16 and then across. A key that a row does not
//! see has the code 0 and changes no scale, so a row's result does not depend on the others in its tile.

use std::ops::Range;

use super::super::Isa;
use super::super::fma::{COLUMNS, DEPTH, STRIDE};
use super::super::isa::{LANES, Simd, unroll, vectorized};
use super::super::math::exp2;
use super::super::memory::{at, at_mut, prefetch};
use super::block::int8::{Offsets, ROW_BYTES, TINY, VALUE_GROUP_BYTES};
use super::queries::{CodeRow, ROUNDER};
use super::{GREATEST, PAGE_TOKENS, SEGMENT_PAGES, Segment, VALUES, WEIGHT_SUM};

/// The most rows in a tile. Its integer sums and its float totals then take 24 of AVX-512's 32 registers.
const TILE_ROWS: usize = 6;

/// Vectors in a row of 32 words.
const ROW_VECTORS: usize = COLUMNS / LANES;

/// What a tile keeps between its three passes.
struct Scratch<'a> {
    /// Each row's scores, which become its weights.
    scores: &'a mut [[f32; STRIDE]; TILE_ROWS],
    /// Each row's weights, rounded.
    codes: &'a mut [CodeRow; TILE_ROWS],
    /// The scale of each row's codes in each page.
    page_scales: &'a mut [[f32; LANES]; TILE_ROWS],
}

impl<'a> Scratch<'a> {
    fn new(floats: &'a mut [f32]) -> Scratch<'a> {
        let (scores, rest) = floats.split_at_mut(TILE_ROWS * STRIDE);
        let (page_scales, rest) = rest.split_at_mut(TILE_ROWS * LANES);
        let codes: &mut [u8] = bytemuck::cast_slice_mut(rest);
        Scratch {
            scores: at_mut(scores.as_chunks_mut().0, 0),
            codes: at_mut(codes.as_chunks_mut().0, 0),
            page_scales: at_mut(page_scales.as_chunks_mut().0, 0),
        }
    }
}

pub(super) fn attend(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    let scratch = &mut Scratch::new(scratch);
    let mut row = 0;
    while row < segment.visible.len() {
        let partials = &mut partials[row * segment.partial_len()..];
        row += match segment.visible.len() - row {
            TILE_ROWS.. => run_tile::<TILE_ROWS>(isa, segment, row, partials, scratch),
            4.. => run_tile::<4>(isa, segment, row, partials, scratch),
            3 => run_tile::<3>(isa, segment, row, partials, scratch),
            2 => run_tile::<2>(isa, segment, row, partials, scratch),
            _ => run_tile::<1>(isa, segment, row, partials, scratch),
        };
    }
}

/// Writes the partials of `T` rows from `first_row` on, and returns `T`.
#[inline(never)]
fn run_tile<const T: usize>(
    isa: Isa,
    segment: &Segment,
    first_row: usize,
    partials: &mut [f32],
    scratch: &mut Scratch,
) -> usize {
    let pages = segment.pages_seen(first_row..first_row + T);
    let tile = Tile::<T> { segment, offsets: Offsets::of(&segment.shape), first_row, pages };
    vectorized!(isa, |simd| tile.run(simd, partials, scratch));
    T
}

/// `T` rows against the pages of a segment that any of them sees.
struct Tile<'a, const T: usize> {
    segment: &'a Segment<'a>,
    offsets: Offsets,
    first_row: usize,
    pages: Range<usize>,
}

impl<const T: usize> Tile<'_, T> {
    /// Makes three passes: the scores, their softmax, and the weighted sum of the values.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, partials: &mut [f32], scratch: &mut Scratch) {
        // With few registers, the two vectors of a row are computed one after the other.
        for page in self.pages.clone() {
            if const { S::MANY_REGISTERS } {
                self.score::<S, ROW_VECTORS>(simd, page, 0, scratch);
            } else {
                for vector in 0..ROW_VECTORS {
                    self.score::<S, 1>(simd, page, vector, scratch);
                }
            }
        }
        for (row, partial) in partials.chunks_mut(self.segment.partial_len()).take(T).enumerate() {
            self.softmax(simd, row, at_mut(partial, 0), scratch);
        }
        for group in 0..self.segment.shape.value_width.div_ceil(COLUMNS) {
            if const { S::MANY_REGISTERS } {
                self.sum_values::<S, ROW_VECTORS>(simd, group, 0, partials, scratch);
            } else {
                for vector in 0..ROW_VECTORS {
                    self.sum_values::<S, 1>(simd, group, vector, partials, scratch);
                }
            }
        }
    }

    /// The address to prefetch, which is the same `offset` of the same page of the next segment. Bytes are read several
    /// times, but need prefetching only once. So it is None except in the first tile's first `visit`.
    #[inline(always)]
    fn ahead(&self, page: usize, visit: usize, offset: usize) -> Option<*const u8> {
        (self.first_row == 0 && visit == 0).then(|| self.segment.next[page].wrapping_add(offset))
    }

    /// Scores `P` vectors of a page's tokens.
    #[inline(always)]
    fn score<S: Simd, const P: usize>(&self, simd: S, page: usize, vector: usize, scratch: &mut Scratch) {
        let block = self.segment.blocks[page];
        let mut sums = [[simd.splat_word(0); P]; T];
        // The biases take back the 128 in each of a query's codes, which signed codes do not have.
        if const { !S::SIGNED_ONLY } {
            unroll!(p < P => {
                let biases = simd.load_words(at(block, self.offsets.key_biases + (vector + p) * 4 * LANES));
                unroll!(t < T => { sums[t][p] = biases });
            });
        }
        for (part, keys) in block[..self.offsets.key_biases].chunks(DEPTH * PAGE_TOKENS).enumerate() {
            let queries = at(self.segment.queries.codes(part, self.first_row), 0);
            let ahead = self.ahead(page, vector, part * DEPTH * PAGE_TOKENS);
            accumulate(simd, &mut sums, queries, 0, keys, vector, ahead);
        }
        unroll!(p < P => {
            let scales = simd.with_bits(simd.load_words(at(block, self.offsets.key_scales + (vector + p) * 4 * LANES)));
            let first_key = page * PAGE_TOKENS + (vector + p) * LANES;
            for (sums, scores) in sums.iter().zip(scratch.scores.iter_mut()) {
                simd.store(simd.mul(simd.float(sums[p]), scales), at_mut(scores, first_key));
            }
        });
    }

    /// Turns a row's scores into codes and their scales, and writes the head of its partial.
    #[inline(always)]
    fn softmax<S: Simd>(&self, simd: S, row: usize, head: &mut [f32; VALUES], scratch: &mut Scratch) {
        let visible = &self.segment.visible[self.first_row + row];
        let scores = &mut scratch.scores[row];
        let covered = self.pages.start * PAGE_TOKENS..self.pages.end * PAGE_TOKENS;
        *head = [0.0; VALUES];
        if visible.is_empty() {
            head[GREATEST] = f32::NEG_INFINITY;
            scratch.page_scales[row] = [0.0; LANES];
            return;
        }
        if *visible != covered {
            scores[covered.start..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..covered.end].fill(f32::NEG_INFINITY);
        }
        let pages: &mut [[[f32; LANES]; ROW_VECTORS]] = scores[covered].as_chunks_mut().0.as_chunks_mut().0;

        let mut greatest = simd.splat(f32::NEG_INFINITY);
        for [low, high] in pages.iter() {
            greatest = simd.max(simd.max(simd.load(low), simd.load(high)), greatest);
        }
        let query_scale = self.segment.queries.scale(self.first_row + row);
        let greatest = simd.greatest(greatest) * query_scale;

        let mut sum = simd.splat(0.0);
        // The values' scales are folded into the weights. The greatest such weight of a page then sets its scale.
        let mut heaviest = [[0.0; LANES]; SEGMENT_PAGES];
        for (page, vectors) in self.pages.clone().zip(pages.iter_mut()) {
            // The biases and scales are prefetched here, so that memory has work during this pass too.
            if let Some(ahead) = self.ahead(page, row, 0) {
                prefetch_lines(ahead, self.offsets.key_biases..self.offsets.values);
            }
            let value_scales: &[u8; ROW_BYTES] = at(self.segment.blocks[page], self.offsets.value_scales);
            let mut scaled = [simd.splat(0.0); ROW_VECTORS];
            for p in 0..ROW_VECTORS {
                let exponent = simd.fma(simd.load(&vectors[p]), simd.splat(query_scale), simd.splat(-greatest));
                let weights = exp2(simd, exponent);
                sum = simd.add(sum, weights);
                scaled[p] = simd.mul(weights, simd.with_bits(simd.load_words(at(value_scales, p * 4 * LANES))));
                simd.store(scaled[p], &mut vectors[p]);
            }
            simd.store(simd.max(scaled[0], scaled[1]), &mut heaviest[page]);
        }
        head[GREATEST] = greatest;
        head[WEIGHT_SUM] = simd.sum(sum);

        let heaviest = simd.max(simd.greatest_of_each(&heaviest), simd.splat(TINY));
        simd.store(simd.mul(heaviest, simd.splat(1.0 / 255.0)), &mut scratch.page_scales[row]);
        let mut factors = [0.0; LANES];
        simd.store(simd.div(simd.splat(255.0), heaviest), &mut factors);
        for (page, vectors) in self.pages.clone().zip(pages.iter()) {
            for (p, weights) in vectors.iter().enumerate() {
                let rounded = simd.fma(simd.load(weights), simd.splat(factors[page]), simd.splat(ROUNDER));
                let first_key = page * PAGE_TOKENS + p * LANES;
                simd.store_unsigned(simd.bits(rounded), at_mut(&mut scratch.codes[row], first_key * S::UNSIGNED_BYTES));
            }
        }
    }

    /// Sums the weighted values, for `P` vectors of one group of 32 elements.
    #[inline(always)]
    fn sum_values<S: Simd, const P: usize>(
        &self,
        simd: S,
        group: usize,
        vector: usize,
        partials: &mut [f32],
        scratch: &Scratch,
    ) {
        let mut totals = [[simd.splat(0.0); P]; T];
        for page in self.pages.start..self.pages.end.min(SEGMENT_PAGES) {
            let start = self.offsets.values + group * VALUE_GROUP_BYTES;
            let values: &[u8; VALUE_GROUP_BYTES] = at(self.segment.blocks[page], start);
            let mut sums = [[simd.splat_word(0); P]; T];
            if const { S::SIGNED_ONLY } {
                unroll!(p < P => {
                    let correction = correction_for_signed_weights(simd, values, vector + p);
                    unroll!(t < T => { sums[t][p] = correction });
                });
            }
            let ahead = self.ahead(page, vector, start);
            accumulate(simd, &mut sums, at(scratch.codes, 0), page * PAGE_TOKENS, values, vector, ahead);
            let page_scales: &[_; T] = at(scratch.page_scales, 0);
            unroll!(t < T => {
                let scale = simd.splat(page_scales[t][page]);
                unroll!(p < P => { totals[t][p] = simd.fma(simd.float(sums[t][p]), scale, totals[t][p]) });
            });
        }
        unroll!(t < T => {
            let start = t * self.segment.partial_len() + VALUES + group * COLUMNS + vector * LANES;
            unroll!(p < P => { simd.store(totals[t][p], at_mut(partials, start + p * LANES)) });
        });
    }
}

/// What a sum of weighted values lacks if each weight's code is 128 too small, for one vector of elements.
#[inline(always)]
fn correction_for_signed_weights<S: Simd>(simd: S, values: &[u8; VALUE_GROUP_BYTES], vector: usize) -> S::I {
    let ones = simd.splat_word(0x0101_0101);
    let mut sum = simd.splat_word(0);
    for row in values.as_chunks::<ROW_BYTES>().0 {
        sum = simd.dot(sum, ones, simd.load_words(at(row, vector * 4 * LANES)));
    }
    simd.shl(sum, 7)
}

#[inline(always)]
fn prefetch_lines(start: *const u8, bytes: Range<usize>) {
    for line in bytes.step_by(64) {
        prefetch(start, line);
    }
}

/// Adds the products of `T` rows of unsigned codes, from code `first` on, and `P` vectors of each row of `signed`.
///
/// With each row it prefetches one row from `ahead`. Prefetching a whole block at once would stall until most had come.
#[inline(always)]
fn accumulate<S: Simd, const P: usize, const T: usize>(
    simd: S,
    sums: &mut [[S::I; P]; T],
    unsigned: &[CodeRow; T],
    first: usize,
    signed: &[u8],
    vector: usize,
    ahead: Option<*const u8>,
) {
    let signed = signed.as_chunks::<ROW_BYTES>().0;
    // With this one check, the loop needs none.
    assert!(first <= DEPTH && signed.len() <= (DEPTH - first) / 4 && vector + P <= ROW_VECTORS);
    for (index, row) in signed.iter().enumerate() {
        if let Some(ahead) = ahead {
            prefetch_lines(ahead.wrapping_add(index * ROW_BYTES), 0..ROW_BYTES);
        }
        unroll!(word < S::UNSIGNED_BYTES => {
            let mut columns = [simd.splat_word(0); P];
            unroll!(p < P => { columns[p] = simd.widen(simd.load_words(at(row, (vector + p) * 4 * LANES)), word) });
            let offset = (first + 4 * index) * S::UNSIGNED_BYTES + 4 * word;
            unroll!(t < T => {
                // SAFETY: `first + 4 × index` is at most `DEPTH − 4`, and a row has room for `DEPTH` codes.
                let codes = unsafe { unsigned[t].as_ptr().add(offset).cast::<i32>().read_unaligned() };
                let codes = simd.splat_word(codes);
                unroll!(p < P => { sums[t][p] = simd.dot_full(sums[t][p], codes, columns[p]) });
            });
        });
    }
}
