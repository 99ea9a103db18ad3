//! The tiled kernel for an f16 cache: two small matmuls for each tile of rows, with a softmax between them.
//!
//! A score sums over a head's elements in order, and an output over the keys in order. The weights are summed in 16
//! lanes, by key modulo 16, and then across the lanes. A key that a row does not see has the weight 0, which changes no
//! sum.

use std::ops::Range;

use half::f16;

use super::super::Isa;
use super::super::fma::{COLUMNS, DEPTH, Gemm, STRIDE, tile_rows};
use super::super::isa::{LANES, Simd, vectorized};
use super::super::math::exp2;
use super::super::memory::at_mut;
use super::block::Side;
use super::block::float16::{VALUE_GROUP, index_of, latent_values};
use super::{GREATEST, PAGE_TOKENS, SEGMENT_PAGES, Segment, VALUES, WEIGHT_SUM};

pub(super) fn attend(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    if segment.shape.latent {
        vectorized!(isa, |simd| latent_tiles(simd, segment, partials, scratch));
    } else {
        vectorized!(isa, |simd| tiles(simd, segment, partials, scratch));
    }
}

type Blocks<'a> = [&'a [u16]; SEGMENT_PAGES];

#[inline(always)]
fn blocks_of<'a>(segment: &Segment<'a>) -> Blocks<'a> {
    segment.blocks.map(|block| if block.is_empty() { &[] } else { bytemuck::cast_slice(block) })
}

/// The rows of each tile.
#[inline(always)]
fn tiles_of<S: Simd>(segment: &Segment) -> impl Iterator<Item = Range<usize>> + use<S> {
    let rows = segment.visible.len();
    (0..rows).step_by(tile_rows::<S>()).map(move |first| first..rows.min(first + tile_rows::<S>()))
}

#[inline(always)]
fn tiles<S: Simd>(simd: S, segment: &Segment, partials: &mut [f32], scores: &mut [f32]) {
    let shape = segment.shape;
    let len = segment.partial_len();
    let blocks = blocks_of(segment);
    let values_at = index_of(&shape, Side::Value, 0, 0);
    for rows in tiles_of::<S>(segment) {
        let partials = &mut partials[rows.start * len..];
        let pages = segment.pages_seen(rows.clone());
        weigh(simd, segment, &blocks, rows.clone(), partials, scores);

        // The outputs are weights × values. Each page prefetches the next one's values, and the last the next segment.
        for page in pages.clone() {
            let keys = PAGE_TOKENS.min(segment.visible[rows.end - 1].end - page * PAGE_TOKENS);
            let next =
                if page + 1 < pages.end { blocks[page + 1][values_at..].as_ptr() } else { segment.next[0].cast() };
            for element in (0..shape.value_width).step_by(COLUMNS) {
                let values = &blocks[page][index_of(&shape, Side::Value, 0, element)..][..keys * COLUMNS];
                let gemm = Gemm {
                    weights: bytemuck::cast_slice(values),
                    x: &scores[page * PAGE_TOKENS..],
                    rows: rows.len(),
                    out_stride: len,
                    from_zero: page == pages.start,
                    next: next.wrapping_add(element * PAGE_TOKENS).cast(),
                };
                gemm.run::<S, f16>(simd, &mut partials[VALUES + element..]);
            }
        }
    }
}

/// The same sums where values are the ends of keys. All tiles get their weights first, so that the keys are turned into
/// values only once.
#[inline(always)]
fn latent_tiles<S: Simd>(simd: S, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    let shape = segment.shape;
    let len = segment.partial_len();
    let blocks = blocks_of(segment);
    let (scores, scratch) = scratch.split_at_mut(segment.visible.len() * STRIDE);
    let turned = at_mut(bytemuck::cast_slice_mut::<f32, u16>(scratch).as_chunks_mut::<VALUE_GROUP>().0, 0);
    for rows in tiles_of::<S>(segment) {
        weigh(
            simd,
            segment,
            &blocks,
            rows.clone(),
            &mut partials[rows.start * len..],
            &mut scores[rows.start * STRIDE..],
        );
    }
    for page in segment.pages_seen(0..segment.visible.len()) {
        for element in (0..shape.value_width).step_by(COLUMNS) {
            let values = latent_values(&shape, blocks[page], element, turned);
            for rows in tiles_of::<S>(segment) {
                let pages = segment.pages_seen(rows.clone());
                if !pages.contains(&page) {
                    continue;
                }
                let keys = PAGE_TOKENS.min(segment.visible[rows.end - 1].end - page * PAGE_TOKENS);
                let gemm = Gemm {
                    weights: bytemuck::cast_slice(&values[..keys * COLUMNS]),
                    x: &scores[rows.start * STRIDE + page * PAGE_TOKENS..],
                    rows: rows.len(),
                    out_stride: len,
                    from_zero: page == pages.start,
                    next: blocks[page]
                        .as_ptr()
                        .wrapping_add(index_of(&shape, Side::Value, 0, element + COLUMNS))
                        .cast(),
                };
                gemm.run::<S, f16>(simd, &mut partials[rows.start * len + VALUES + element..]);
            }
        }
    }
}

/// Writes the weights of one tile's `rows` to `scores`, and the heads of their partials. Both start with the tile's first row.
#[inline(always)]
fn weigh<S: Simd>(
    simd: S,
    segment: &Segment,
    blocks: &Blocks,
    rows: Range<usize>,
    partials: &mut [f32],
    scores: &mut [f32],
) {
    let pages = segment.pages_seen(rows.clone());
    let keys_len = segment.shape.key_width * PAGE_TOKENS;

    // The scores are queries × keys. Each page prefetches the next one's keys, and the last the first one's values.
    for page in pages.clone() {
        let next = if page + 1 < pages.end { blocks[page + 1] } else { &blocks[pages.start][keys_len..] };
        for (part, keys) in blocks[page][..keys_len].chunks(DEPTH * PAGE_TOKENS).enumerate() {
            let x = segment.queries.floats(part, rows.start);
            let weights = bytemuck::cast_slice(keys);
            let next = next.as_ptr().wrapping_add(part * DEPTH * PAGE_TOKENS).cast();
            let gemm = Gemm { weights, x, rows: rows.len(), out_stride: STRIDE, from_zero: part == 0, next };
            gemm.run::<S, f16>(simd, &mut scores[page * PAGE_TOKENS..]);
        }
    }

    // Each row masks the keys that it does not see, and turns its scores into weights.
    let covered = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
    for ((row, scores), partial) in rows.zip(scores.chunks_mut(STRIDE)).zip(partials.chunks_mut(segment.partial_len()))
    {
        let visible = &segment.visible[row];
        partial[..VALUES].fill(0.0);
        if visible.is_empty() {
            partial[GREATEST] = f32::NEG_INFINITY;
            scores[covered.clone()].fill(0.0);
            continue;
        }
        segment.add_biases(row, scores);
        scores[covered.start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..covered.end].fill(f32::NEG_INFINITY);
        softmax(simd, scores[covered.clone()].as_chunks_mut().0, partial);
    }
}

/// Turns scores into weights, which are not yet normalized. The greatest score and the weights' sum go to `partial`.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [[f32; LANES]], partial: &mut [f32]) {
    let mut greatest = simd.splat(f32::NEG_INFINITY);
    for lanes in scores.iter() {
        greatest = simd.max(simd.load(lanes), greatest);
    }
    let greatest = simd.greatest(greatest);
    let mut sums = simd.splat(0.0);
    for lanes in scores {
        let weights = exp2(simd, simd.sub(simd.load(lanes), simd.splat(greatest)));
        simd.store(weights, lanes);
        sums = simd.add(sums, weights);
    }
    partial[GREATEST] = greatest;
    partial[WEIGHT_SUM] = simd.sum(sums);
}
