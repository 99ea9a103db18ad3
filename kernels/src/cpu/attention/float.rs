//! The tiled kernel for an f16 cache: two small matmuls for each tile of rows, with a softmax between them.
//!
//! A score sums over a head's elements in order, and an output over the keys in order. The weights are summed in 16
//! lanes, by key modulo 16, and then across the lanes. A key that a row does not see has the weight 0, which changes no
//! sum.

use half::f16;

use super::super::Isa;
use super::super::fma::{COLUMNS, DEPTH, Gemm, STRIDE, tile_rows};
use super::super::isa::{LANES, Simd, vectorized};
use super::super::math::exp2;
use super::block::Side;
use super::block::float16::index_of;
use super::{GREATEST, PAGE_TOKENS, Segment, VALUES, WEIGHT_SUM};

pub(super) fn attend(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    vectorized!(isa, |simd| tiles(simd, segment, partials, scratch));
}

#[inline(always)]
fn tiles<S: Simd>(simd: S, segment: &Segment, partials: &mut [f32], scores: &mut [f32]) {
    let shape = segment.shape;
    let len = segment.partial_len();
    let blocks: [&[u16]; _] =
        segment.blocks.map(|block| if block.is_empty() { &[] } else { bytemuck::cast_slice(block) });
    let tiles = segment.visible.chunks(tile_rows::<S>()).zip(partials.chunks_mut(tile_rows::<S>() * len));
    for (tile, (visible, partials)) in tiles.enumerate() {
        let rows = visible.len();
        let keys = visible[0].start..visible[rows - 1].end;
        let pages = keys.start / PAGE_TOKENS..if keys.is_empty() { 0 } else { keys.end.div_ceil(PAGE_TOKENS) };
        let values_at = index_of(&shape, Side::Value, 0, 0);

        // The scores are queries × keys. Each page prefetches the next one's keys, and the last the first one's values.
        for page in pages.clone() {
            let next = if page + 1 < pages.end { blocks[page + 1] } else { &blocks[pages.start][values_at..] };
            for (part, keys) in blocks[page][..values_at].chunks(DEPTH * PAGE_TOKENS).enumerate() {
                let x = segment.queries.floats(part, tile * tile_rows::<S>());
                let weights = bytemuck::cast_slice(keys);
                let next = next.as_ptr().wrapping_add(part * DEPTH * PAGE_TOKENS).cast();
                let gemm = Gemm { weights, x, rows, out_stride: STRIDE, from_zero: part == 0, next };
                gemm.run::<S, f16>(simd, &mut scores[page * PAGE_TOKENS..]);
            }
        }

        // Each row masks the keys that it does not see, and turns its scores into weights.
        for (row, (scores, partial)) in scores.chunks_mut(STRIDE).zip(partials.chunks_mut(len)).take(rows).enumerate() {
            let visible = &visible[row];
            let covered = pages.start * PAGE_TOKENS..pages.end.max(pages.start) * PAGE_TOKENS;
            partial[..VALUES].fill(0.0);
            if visible.is_empty() {
                partial[GREATEST] = f32::NEG_INFINITY;
                scores[covered].fill(0.0);
                continue;
            }
            segment.add_biases(tile * tile_rows::<S>() + row, scores);
            scores[covered.start..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..covered.end].fill(f32::NEG_INFINITY);
            softmax(simd, scores[covered].as_chunks_mut().0, partial);
        }

        // The outputs are weights × values. Each page prefetches the next one's values, and the last the next segment.
        for page in pages.clone() {
            let keys = PAGE_TOKENS.min(keys.end - page * PAGE_TOKENS);
            let next =
                if page + 1 < pages.end { blocks[page + 1][values_at..].as_ptr() } else { segment.next[0].cast() };
            for element in (0..shape.value_width).step_by(COLUMNS) {
                let values = &blocks[page][index_of(&shape, Side::Value, 0, element)..][..keys * COLUMNS];
                let gemm = Gemm {
                    weights: bytemuck::cast_slice(values),
                    x: &scores[page * PAGE_TOKENS..],
                    rows,
                    out_stride: len,
                    from_zero: page == pages.start,
                    next: next.wrapping_add(element * PAGE_TOKENS).cast(),
                };
                gemm.run::<S, f16>(simd, &mut partials[VALUES + element..]);
            }
        }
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
