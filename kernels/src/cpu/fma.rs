//! The float microkernel that float matmuls and both products of attention share.
//!
//! ```text
//! weights [k][32 columns]   x [row][STRIDE]   out[row][column] += Σ x[row][k] × weights[k][column]
//! ```
//!
//! Each output takes one fused multiply-add per `k`, in the order of `k`, so the shape of a tile changes no bit.

use super::isa::{LANES, Simd, unroll};
use super::memory::{at, at_mut, prefetch};

/// Columns in a row of weights.
pub(crate) const COLUMNS: usize = 2 * LANES;

/// The most values of `k` in one call.
pub(crate) const DEPTH: usize = 256;

/// Floats from one row of `x` to the next. The padding spreads a tile's rows over the cache's sets.
pub(crate) const STRIDE: usize = DEPTH + LANES;

/// How weights are stored.
pub(crate) trait Element: 'static {
    const BYTES: usize;
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::F;
}

impl Element for f32 {
    const BYTES: usize = 4;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::F {
        simd.with_bits(simd.load_words(at(bytes, 0)))
    }
}

impl Element for half::f16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::F {
        simd.load_f16(at(bytes, 0))
    }
}

impl Element for half::bf16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> S::F {
        simd.load_bf16(at(bytes, 0))
    }
}

/// The rows of the largest tile.
pub(crate) const fn tile_rows<S: Simd>() -> usize {
    if S::MANY_REGISTERS { 12 } else { 6 }
}

/// One small matrix product. Row `r` of `x` starts at `r × STRIDE`, and that of the output at `r × out_stride`.
#[derive(Clone, Copy)]
pub(crate) struct Gemm<'a> {
    pub weights: &'a [u8],
    pub x: &'a [f32],
    pub rows: usize,
    pub out_stride: usize,
    /// Whether the sums start from zero rather than from the output.
    pub from_zero: bool,
    /// Weights that are needed soon. They are prefetched at the pace at which these are read.
    pub next: *const u8,
}

impl Gemm<'_> {
    /// Computes the product, with the largest tiles that fit in the registers.
    #[inline(always)]
    pub fn run<S: Simd, E: Element>(&self, simd: S, out: &mut [f32]) {
        let mut row = 0;
        while row < self.rows {
            row += match self.rows - row {
                12.. if const { S::MANY_REGISTERS } => self.tile::<S, E, 2, 12>(simd, row, 0, out),
                6.. if const { S::MANY_REGISTERS } => self.tile::<S, E, 2, 6>(simd, row, 0, out),
                6.. if const { !S::MANY_REGISTERS } => {
                    self.tile::<S, E, 1, 6>(simd, row, 0, out);
                    self.tile::<S, E, 1, 6>(simd, row, 1, out)
                }
                3.. => self.tile::<S, E, 2, 3>(simd, row, 0, out),
                2 => self.tile::<S, E, 2, 2>(simd, row, 0, out),
                _ => self.tile::<S, E, 2, 1>(simd, row, 0, out),
            };
        }
    }

    /// Computes `T` rows from `row` on, by `P` vectors of columns from `vector` on. It returns `T`.
    #[inline(always)]
    fn tile<S: Simd, E: Element, const P: usize, const T: usize>(
        &self,
        simd: S,
        row: usize,
        vector: usize,
        out: &mut [f32],
    ) -> usize {
        let line = COLUMNS * E::BYTES;
        let depth = self.weights.len() / line;
        assert!(depth <= DEPTH);
        let x = &self.x[row * STRIDE..][..(T - 1) * STRIDE + depth];
        // Where registers are few, each vector gets an opaque copy of `x`. Otherwise the optimizer would keep the first
        // vector's inputs in registers for the second, and spill sums to make room.
        let x: [&[f32]; P] =
            std::array::from_fn(|p| if p > 0 && T > 2 && !S::MANY_REGISTERS { std::hint::black_box(x) } else { x });
        let place = |t: usize, p: usize| (row + t) * self.out_stride + (vector + p) * LANES;
        let mut sums = [[simd.splat(0.0); P]; T];
        if !self.from_zero {
            for (t, sums) in sums.iter_mut().enumerate() {
                unroll!(p < P => { sums[p] = simd.load(at(out, place(t, p))) });
            }
        }
        for (k, weights) in self.weights.chunks_exact(line).enumerate() {
            if vector == 0 {
                unroll!(part < E::BYTES / 2 => { prefetch(self.next, k * line + part * 64) });
            }
            let weights = |p: usize| &weights[(vector + p) * LANES * E::BYTES..];
            // SAFETY: `t < T` and `k < depth`, and `x` was cut to that length.
            let input = |p: usize, t: usize| unsafe { *x[p].get_unchecked(t * STRIDE + k) };
            if const { S::MANY_REGISTERS } {
                // Each input multiplies all the vectors at once. Keeping twelve inputs for a second vector would spill
                // sums.
                let mut vectors = [simd.splat(0.0); P];
                unroll!(p < P => { vectors[p] = E::load(simd, weights(p)) });
                for (t, sums) in sums.iter_mut().enumerate() {
                    let input = simd.splat(input(0, t));
                    unroll!(p < P => { sums[p] = simd.fma(vectors[p], input, sums[p]) });
                }
            } else {
                unroll!(p < P => {
                    let vector = E::load(simd, weights(p));
                    for (t, sums) in sums.iter_mut().enumerate() {
                        sums[p] = simd.fma(vector, simd.splat(input(p, t)), sums[p]);
                    }
                });
            }
        }
        for (t, sums) in sums.iter().enumerate() {
            unroll!(p < P => { simd.store(sums[p], at_mut(out, place(t, p))) });
        }
        T
    }
}
