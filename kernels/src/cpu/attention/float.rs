//! The tiled kernel for an f16 cache: two small matmuls for each tile of rows, with a softmax between them.
//!
//! A score sums over a head's elements in order, and a value over the keys in order. The weights sum by key modulo 16,
//! then across. A key that a row does not see has the weight 0, which changes no sum.

use half::f16;

use super::super::Isa;
use super::super::fma::{COLUMNS, DEPTH, Gemm, STRIDE, tile_rows};
use super::super::isa::{LANES, Simd, vectorized};
use super::super::math::exp2;
use super::block::Side;
use super::block::float16::index_of;
use super::{PAGE_TOKENS, Segment, VALUES};

pub(super) fn attend(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    vectorized!(isa, |simd| tiles(simd, segment, partials, scratch));
}

#[inline(always)]
fn tiles<S: Simd>(simd: S, segment: &Segment, partials: &mut [f32], scores: &mut [f32]) {
    let (shape, len) = (segment.shape, segment.partial_len());
    let blocks: [&[u16]; _] =
        segment.blocks.map(|block| if block.is_empty() { &[] } else { bytemuck::cast_slice(block) });
    let tiles = segment.visible.chunks(tile_rows::<S>()).zip(partials.chunks_mut(tile_rows::<S>() * len));
    for (tile, (visible, partials)) in tiles.enumerate() {
        let (rows, keys) = (visible.len(), visible[0].start..visible[visible.len() - 1].end);
        let pages = keys.start / PAGE_TOKENS..if keys.is_empty() { 0 } else { keys.end.div_ceil(PAGE_TOKENS) };
        let values_at = index_of(&shape, Side::Value, 0, 0);

        for page in pages.clone() {
            let next = if page + 1 < pages.end { blocks[page + 1] } else { &blocks[pages.start][values_at..] };
            for (part, keys) in blocks[page][..values_at].chunks(DEPTH * PAGE_TOKENS).enumerate() {
                let x = segment.queries.floats(part, tile * tile_rows::<S>());
                let (weights, next) =
                    (bytemuck::cast_slice(keys), next.as_ptr().wrapping_add(part * DEPTH * PAGE_TOKENS).cast());
                let gemm = Gemm { weights, x, rows, out_stride: STRIDE, from_zero: part == 0, next };
                gemm.run::<S, f16>(simd, &mut scores[page * PAGE_TOKENS..]);
            }
        }
        for ((visible, scores), partial) in visible.iter().zip(scores.chunks_mut(STRIDE)).zip(partials.chunks_mut(len))
        {
            let covered = pages.start * PAGE_TOKENS..pages.end.max(pages.start) * PAGE_TOKENS;
            partial[..VALUES].fill(0.0);
            if visible.is_empty() {
                partial[0] = f32::NEG_INFINITY;
                scores[covered].fill(0.0);
                continue;
            }
            scores[covered.start..visible.start].fill(f32::NEG_INFINITY);
            scores[visible.end..covered.end].fill(f32::NEG_INFINITY);
            (partial[0], partial[1]) = softmax(simd, scores[covered].as_chunks_mut().0);
        }

        for page in pages.clone() {
            let keys = PAGE_TOKENS.min(keys.end - page * PAGE_TOKENS);
            let next =
                if page + 1 < pages.end { blocks[page + 1][values_at..].as_ptr() } else { segment.next[0].cast() };
            for element in (0..shape.value_width).step_by(COLUMNS) {
                let gemm = Gemm {
                    weights: bytemuck::cast_slice(
                        &blocks[page][index_of(&shape, Side::Value, 0, element)..][..keys * COLUMNS],
                    ),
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

/// Turns scores into weights. Returns the greatest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [[f32; LANES]]) -> (f32, f32) {
    let mut most = simd.splat(f32::NEG_INFINITY);
    for lanes in scores.iter() {
        most = simd.max(simd.load(lanes), most);
    }
    let most = simd.greatest(most);
    let mut sums = simd.splat(0.0);
    for lanes in scores {
        let weights = exp2(simd, simd.sub(simd.load(lanes), simd.splat(most)));
        simd.store(weights, lanes);
        sums = simd.add(sums, weights);
    }
    (most, simd.sum(sums))
}
