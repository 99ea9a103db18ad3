//! Functions of vectors that several ops share.

use std::f32::consts::{LN_2, LOG2_E};

use super::isa::{LANES, Simd};
use crate::ops::Activation;

/// The first 16 of `values`, or all of them and then `fill`.
#[inline(always)]
pub(crate) fn load_some<S: Simd>(simd: S, values: &[f32], fill: f32) -> S::F {
    if let Some(whole) = values.first_chunk() {
        return simd.load(whole);
    }
    let mut lanes = [fill; LANES];
    lanes[..values.len()].copy_from_slice(values);
    simd.load(&lanes)
}

/// Stores as many lanes as `values` has room for.
#[inline(always)]
pub(crate) fn store_some<S: Simd>(simd: S, a: S::F, values: &mut [f32]) {
    if let Some(whole) = values.first_chunk_mut() {
        return simd.store(a, whole);
    }
    let mut lanes = [0.0; LANES];
    simd.store(a, &mut lanes);
    values.copy_from_slice(&lanes[..values.len()]);
}

/// 2ˣ for `x` below 127.5, with a relative error below 3 × 10⁻⁷. It is exactly 1 at 0, and 0 from −127 down.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(simd: S, x: S::F) -> S::F {
    // Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
    let rounder = simd.splat(12_582_912.0 + 127.0);
    let x = simd.max(simd.splat(-127.0), x);
    let rounded = simd.add(x, rounder);
    let fraction = simd.sub(x, simd.sub(rounded, rounder));
    let mut power = simd.splat(1.326_472_7e-3);
    // The linear term is fitted with the others, and so is a little below ln 2.
    for coefficient in [9.671_513e-3, 5.550_733_6e-2, 2.402_224_2e-1, LN_2 - 1.8e-7, 1.0] {
        power = simd.fma(power, fraction, simd.splat(coefficient));
    }
    simd.mul(power, simd.with_bits(simd.shl(simd.bits(rounded), 23)))
}

impl Activation {
    /// Each activation is a sigmoid, `1 / (1 + 2^(x × factor))`, and all but `Sigmoid` multiply that by `x`.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, simd: S, x: S::F) -> S::F {
        const SLOPE: f32 = -1.595_769_2 * LOG2_E;
        let x = if self == Activation::ClampedSilu { simd.min(simd.splat(Self::CLAMP_LIMIT), x) } else { x };
        let factor = match self {
            Activation::ClampedSilu => simd.splat(-Self::CLAMP_SLOPE * LOG2_E),
            Activation::Silu | Activation::Sigmoid => simd.splat(-LOG2_E),
            Activation::Gelu => simd.fma(simd.mul(x, x), simd.splat(0.044_715 * SLOPE), simd.splat(SLOPE)),
            Activation::ExactGelu => {
                // A fit of −log₂(Φ / (1 − Φ)) / x, as a polynomial in x².
                let square = simd.min(simd.splat(30.0), simd.mul(x, x));
                let mut fit = simd.splat(-3.217_331e-6);
                for coefficient in [8.794_115e-5, 3.625_274e-4, -0.105_232_67, -2.302_040_8] {
                    fit = simd.fma(fit, square, simd.splat(coefficient));
                }
                fit
            }
        };
        let power = exp2(simd, simd.min(simd.splat(126.0), simd.mul(x, factor)));
        let numerator = if self == Activation::Sigmoid { simd.splat(1.0) } else { x };
        simd.div(numerator, simd.add(power, simd.splat(1.0)))
    }

    /// What the activation is multiplied by in a gated block, given the up projection.
    #[inline(always)]
    pub(crate) fn gated<S: Simd>(self, simd: S, up: S::F) -> S::F {
        if self != Activation::ClampedSilu {
            return up;
        }
        let clamped = simd.max(simd.splat(-Self::CLAMP_LIMIT), simd.min(simd.splat(Self::CLAMP_LIMIT), up));
        simd.add(clamped, simd.splat(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::super::isa::vectorized;
    use super::super::testing::on_every_isa;
    use super::*;

    #[test]
    fn exp2_is_close_and_exact_at_its_ends() {
        let mut x: Vec<f32> = (0..4096).map(|step| step as f32 * 0.0613 - 125.0).collect();
        x[..3].copy_from_slice(&[0.0, -127.0, f32::NEG_INFINITY]);
        let out = on_every_isa(x.len(), |kernels, _, out| {
            for (x, out) in x.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                vectorized!(kernels.isa, |simd| simd.store(exp2(simd, simd.load(x)), out));
            }
        });
        assert_eq!(out[..3], [1.0, 0.0, 0.0]);
        for (&x, &out) in x.iter().zip(&out).skip(3) {
            assert!((f64::from(out) / f64::from(x).exp2() - 1.0).abs() < 3e-7, "2^{x} is not {out}");
        }
    }
}
