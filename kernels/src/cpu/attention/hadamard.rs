//! The Walsh–Hadamard transform, which queries and keys take before they are rounded to 8 bits.
//!
//! Keys have a few elements that are far larger than the rest, and would leave the rest few levels. The transform
//! spreads each element over all the others. It is orthogonal but for a factor of its [`order`], so it changes no
//! score, and applying it twice multiplies by that factor.

use super::super::isa::{LANES, Simd};

/// The matrix of order 16, in Sylvester's form.
const MATRIX: [[f32; LANES]; LANES] = {
    let mut matrix = [[1.0; LANES]; LANES];
    let mut index = 0;
    while index < LANES * LANES {
        let row = index / LANES;
        let column = index % LANES;
        if (row & column).count_ones() % 2 == 1 {
            matrix[row][column] = -1.0;
        }
        index += 1;
    }
    matrix
};

/// How many elements are mixed, in a head of this many vectors: the largest power of two that divides its length.
#[inline(always)]
pub(super) fn order(vectors: usize) -> usize {
    LANES << vectors.trailing_zeros()
}

/// Transforms each [`order`] elements of a head in place.
#[inline(always)]
pub(super) fn transform<S: Simd>(simd: S, head: &mut [[f32; LANES]]) {
    // Elements mix within a vector by a product with the matrix, and then between vectors by butterflies.
    for vector in head.iter_mut() {
        let mut sum = simd.splat(0.0);
        for (row, &element) in MATRIX.iter().zip(&*vector) {
            sum = simd.fma(simd.load(row), simd.splat(element), sum);
        }
        simd.store(sum, vector);
    }
    for level in 0..head.len().trailing_zeros() {
        let distance = 1 << level;
        for low in (0..head.len()).filter(|index| index & distance == 0) {
            let a = simd.load(&head[low]);
            let b = simd.load(&head[low + distance]);
            simd.store(simd.add(a, b), &mut head[low]);
            simd.store(simd.sub(a, b), &mut head[low + distance]);
        }
    }
}
