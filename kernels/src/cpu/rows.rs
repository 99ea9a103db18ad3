//! Ops that treat each token's row alone.

use std::ops::Range;

use super::isa::{LANES, Simd, vectorized};
use super::math::{load_some, store_some};
use super::{Kernels, Team};
use crate::ops::{Activation, Merge};

/// Elements in a task. Fewer are not worth another thread's cache misses.
pub(crate) const TASK_ELEMENTS: usize = 16 << 10;

impl Kernels {
    /// `out = x / sqrt(mean(x²) + epsilon)`, times `weight` if there is one, for rows of `len`.
    pub fn rms_norm(&self, team: &Team, x: &[f32], len: usize, weight: Option<&[f32]>, epsilon: f32, out: &mut [f32]) {
        assert!(x.len() == out.len() && x.len().is_multiple_of(len) && weight.is_none_or(|weight| weight.len() == len));
        by_rows(team, len, out, |row, out| {
            let x = &x[row * len..][..len];
            vectorized!(self.isa, |simd| rms_norm(simd, x, weight, epsilon, out));
        });
    }

    /// `out = x × factor(row)`, for rows of `width`.
    pub fn scale(&self, team: &Team, x: &[f32], width: usize, factor: impl Fn(usize) -> f32 + Sync, out: &mut [f32]) {
        by_rows(team, width, out, |row, out| {
            let factor = factor(row);
            out.iter_mut().zip(&x[row * width..]).for_each(|(out, x)| *out = x * factor);
        });
    }

    /// `out = cap × tanh(x / cap)`.
    pub fn cap(&self, team: &Team, x: &[f32], cap: f32, out: &mut [f32]) {
        pairwise(team, x, x, out, |x, _, out| {
            vectorized!(self.isa, |simd| {
                for (out, x) in out.chunks_mut(LANES).zip(x.chunks(LANES)) {
                    // tanh(y) = 2 × sigmoid(2y) − 1.
                    let scaled = simd.mul(load_some(simd, x, 0.0), simd.splat(2.0 / cap));
                    let sigmoid = Activation::Sigmoid.apply(simd, scaled);
                    store_some(simd, simd.fma(sigmoid, simd.splat(2.0 * cap), simd.splat(-cap)), out);
                }
            })
        });
    }

    /// `out = x`, but no less than `min` and no more than `max`. A NaN stays one.
    pub fn clamp(&self, team: &Team, x: &[f32], min: f32, max: f32, out: &mut [f32]) {
        pairwise(team, x, x, out, |x, _, out| out.iter_mut().zip(x).for_each(|(out, x)| *out = x.clamp(min, max)));
    }

    /// `out = (x − bias) × scale`, for rows as long as `bias`.
    pub fn standardize(&self, team: &Team, x: &[f32], bias: &[f32], scale: &[f32], out: &mut [f32]) {
        by_rows(team, bias.len(), out, |row, out| {
            for (((out, x), bias), scale) in out.iter_mut().zip(&x[row * bias.len()..]).zip(bias).zip(scale) {
                *out = (x - bias) * scale;
            }
        });
    }

    /// Cuts `x` into parts of `each` columns, and keeps the columns `kept` of every part.
    pub fn slice(&self, team: &Team, x: &[f32], each: usize, kept: Range<usize>, out: &mut [f32]) {
        by_rows(team, kept.len(), out, |part, out| out.copy_from_slice(&x[part * each..][kept.clone()]));
    }

    /// Interleaves `a` and `b`: `widths[0]` columns of `a`, then `widths[1]` columns of `b`, and so on.
    pub fn join(&self, team: &Team, [a, b]: [&[f32]; 2], widths: [usize; 2], out: &mut [f32]) {
        by_rows(team, widths[0] + widths[1], out, |part, out| {
            out[..widths[0]].copy_from_slice(&a[part * widths[0]..][..widths[0]]);
            out[widths[0]..].copy_from_slice(&b[part * widths[1]..][..widths[1]]);
        });
    }

    /// `out = a + b`.
    pub fn add(&self, team: &Team, a: &[f32], b: &[f32], out: &mut [f32]) {
        pairwise(team, a, b, out, |a, b, out| out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b));
    }

    /// `out = activation(x)`, times `up` if there is one.
    pub fn activate(&self, team: &Team, activation: Activation, x: &[f32], up: Option<&[f32]>, out: &mut [f32]) {
        pairwise(team, x, up.unwrap_or(x), out, |x, factors, out| {
            vectorized!(self.isa, |simd| {
                for ((out, x), factors) in out.chunks_mut(LANES).zip(x.chunks(LANES)).zip(factors.chunks(LANES)) {
                    let mut value = activation.apply(simd, load_some(simd, x, 0.0));
                    if up.is_some() {
                        value = simd.mul(value, activation.gated(simd, load_some(simd, factors, 0.0)));
                    }
                    store_some(simd, value, out);
                }
            })
        });
    }

    /// `out = (x − mean) / sqrt(variance + epsilon) × weight + bias`, for rows as long as `weight`.
    pub fn layer_norm(&self, team: &Team, x: &[f32], [weight, bias]: [&[f32]; 2], epsilon: f32, out: &mut [f32]) {
        assert!(x.len() == out.len() && x.len().is_multiple_of(weight.len()) && bias.len() == weight.len());
        by_rows(team, weight.len(), out, |row, out| {
            let x = &x[row * weight.len()..][..weight.len()];
            vectorized!(self.isa, |simd| layer_norm(simd, x, weight, bias, epsilon, out));
        });
    }

    /// Merges image patches, each of which is a row of `width`.
    pub fn merge(&self, team: &Team, x: &[f32], width: usize, Merge { side, factor, mean }: Merge, out: &mut [f32]) {
        let across = side / factor;
        let count = factor * factor;
        team.for_chunks(out, if mean { width } else { count * width }, |square, out| {
            out.fill(0.0);
            for index in 0..count {
                let row = square / across * factor + index / factor;
                let column = square % across * factor + index % factor;
                let patch = &x[(row * side + column) * width..][..width];
                let start = if mean { 0 } else { index * width };
                let share = if mean { 1.0 / count as f32 } else { 1.0 };
                out[start..].iter_mut().zip(patch).for_each(|(out, x)| *out += x * share);
            }
        });
    }
}

#[inline(always)]
fn layer_norm<S: Simd>(simd: S, x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]) {
    let mut sums = simd.splat(0.0);
    for lanes in x.chunks(LANES) {
        sums = simd.add(sums, load_some(simd, lanes, 0.0));
    }
    let mean = simd.sum(sums) / x.len() as f32;
    let mut squares = simd.splat(0.0);
    for lanes in x.chunks(LANES) {
        let centred = simd.sub(load_some(simd, lanes, mean), simd.splat(mean));
        squares = simd.fma(centred, centred, squares);
    }
    let scale = 1.0 / (simd.sum(squares) / x.len() as f32 + epsilon).sqrt();
    for (((out, x), weight), bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
        *out = (x - mean) * scale * weight + bias;
    }
}

/// Calls `op(index, row)` for each row of `out`, in parallel.
pub(crate) fn by_rows(team: &Team, width: usize, out: &mut [f32], op: impl Fn(usize, &mut [f32]) + Sync) {
    let rows = TASK_ELEMENTS.div_ceil(width);
    team.for_chunks(out, rows * width, |task, out| {
        (task * rows..).zip(out.chunks_mut(width)).for_each(|(row, out)| op(row, out))
    });
}

/// Calls `op(a, b, out)` for each task's part of `out`. The slices of `a` and `b` start there too, but may be longer.
fn pairwise(team: &Team, a: &[f32], b: &[f32], out: &mut [f32], op: impl Fn(&[f32], &[f32], &mut [f32]) + Sync) {
    assert!(a.len() == out.len() && b.len() == out.len());
    team.for_chunks(out, TASK_ELEMENTS, |task, out| op(&a[task * TASK_ELEMENTS..], &b[task * TASK_ELEMENTS..], out));
}

#[inline(always)]
fn rms_norm<S: Simd>(simd: S, x: &[f32], weight: Option<&[f32]>, epsilon: f32, out: &mut [f32]) {
    let mut squares = simd.splat(0.0);
    for lanes in x.chunks(LANES) {
        let lanes = load_some(simd, lanes, 0.0);
        squares = simd.fma(lanes, lanes, squares);
    }
    let scale = 1.0 / (simd.sum(squares) / x.len() as f32 + epsilon).sqrt();
    match weight {
        Some(weight) => out.iter_mut().zip(x).zip(weight).for_each(|((out, x), weight)| *out = x * scale * weight),
        None => out.iter_mut().zip(x).for_each(|(out, x)| *out = x * scale),
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_close, on_every_isa, values};
    use super::*;

    #[test]
    fn rms_norm_matches_its_formula() {
        for (width, rows) in [(1, 1), (23, 5), (576, 70)] {
            let x = values(1, width * rows, 3.0);
            let weight = values(2, width, 1.0);
            let expected = x.chunks(width).flat_map(|row| {
                let mean = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64;
                row.iter().zip(&weight).map(move |(&x, &weight)| f64::from(x * weight) / (mean + 0.25).sqrt())
            });
            let out =
                on_every_isa(x.len(), |kernels, team, out| kernels.rms_norm(team, &x, width, Some(&weight), 0.25, out));
            assert_close(&out, expected, 2e-6);
        }
    }

    #[test]
    fn layer_norm_matches_its_formula_far_from_zero() {
        let x = Vec::from_iter(values(1, 23 * 5, 3.0).iter().map(|x| x + 20.0));
        let weight = values(2, 23, 1.0);
        let bias = values(3, 23, 1.0);
        let expected = x.chunks(23).flat_map(|row| {
            let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / 23.0;
            let size = (row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / 23.0 + 0.25).sqrt();
            Vec::from_iter(
                (0..23).map(|at| (f64::from(row[at]) - mean) / size * f64::from(weight[at]) + f64::from(bias[at])),
            )
        });
        let out = on_every_isa(x.len(), |kernels, team, out| kernels.layer_norm(team, &x, [&weight, &bias], 0.25, out));
        assert_close(&out, expected, 1e-5);
    }

    #[test]
    fn squares_merge_in_reading_order() {
        let x = Vec::from_iter((0..16u8).map(f32::from));
        let merged = |mean, len| {
            on_every_isa(len, |kernels, team, out| kernels.merge(team, &x, 1, Merge { side: 4, factor: 2, mean }, out))
        };
        assert_eq!(merged(true, 4), [2.5, 4.5, 10.5, 12.5]);
        assert_eq!(merged(false, 16), [0u8, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15].map(f32::from));
    }

    #[test]
    fn activations_and_add_match_their_formulas_at_any_size() {
        let mut a = values(3, 2 * TASK_ELEMENTS + 5, 12.0);
        let b = values(4, 2 * TASK_ELEMENTS + 5, 1.0);
        a[..4].copy_from_slice(&[-1e4, 1e4, -100.0, 0.0]);
        let pairs = || a.iter().zip(&b).map(|(&a, &b)| (f64::from(a), f64::from(b)));
        let out =
            on_every_isa(a.len(), |kernels, team, out| kernels.activate(team, Activation::Silu, &a, Some(&b), out));
        assert_close(&out, pairs().map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up), 1e-6);
        let out = on_every_isa(a.len(), |kernels, team, out| kernels.activate(team, Activation::Gelu, &a, None, out));
        let gelu = |x: f64| x / 2.0 * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh());
        assert_close(&out, pairs().map(|(x, _)| gelu(x)), 1e-6);
        let out = on_every_isa(a.len(), |kernels, team, out| kernels.add(team, &a, &b, out));
        assert_close(&out, pairs().map(|(a, b)| a + b), 1e-6);
    }
}
