//! Ops that treat each token's row alone.

use super::isa::{LANES, Simd, vectorized};
use super::math::{self, load_some, store_some};
use super::{Kernels, Team};

/// Elements in a task. Fewer are not worth another thread's cache misses.
pub(crate) const TASK_ELEMENTS: usize = 16 << 10;

impl Kernels {
    /// `out = x / sqrt(mean(x²) + epsilon) × weight`, for rows as long as `weight`.
    pub fn rms_norm(&self, team: &Team, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
        assert!(x.len() == out.len() && x.len().is_multiple_of(weight.len()));
        let len = TASK_ELEMENTS.next_multiple_of(weight.len());
        team.for_chunks(out, len, |task, out| {
            for (x, out) in x[task * len..].chunks(weight.len()).zip(out.chunks_mut(weight.len())) {
                vectorized!(self.isa, |simd| rms_norm(simd, x, weight, epsilon, out));
            }
        });
    }

    /// `out = a + b`.
    pub fn add(&self, team: &Team, a: &[f32], b: &[f32], out: &mut [f32]) {
        pairwise(team, a, b, out, |a, b, out| out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b));
    }

    /// `out = silu(gate) × up`.
    pub fn swiglu(&self, team: &Team, gate: &[f32], up: &[f32], out: &mut [f32]) {
        pairwise(team, gate, up, out, |gate, up, out| {
            vectorized!(self.isa, |simd| {
                for ((out, gate), up) in out.chunks_mut(LANES).zip(gate.chunks(LANES)).zip(up.chunks(LANES)) {
                    store_some(simd, math::swiglu(simd, load_some(simd, gate, 0.0), load_some(simd, up, 0.0)), out);
                }
            })
        });
    }
}

fn pairwise(team: &Team, a: &[f32], b: &[f32], out: &mut [f32], op: impl Fn(&[f32], &[f32], &mut [f32]) + Sync) {
    assert!(a.len() == out.len() && b.len() == out.len());
    team.for_chunks(out, TASK_ELEMENTS, |task, out| op(&a[task * TASK_ELEMENTS..], &b[task * TASK_ELEMENTS..], out));
}

#[inline(always)]
fn rms_norm<S: Simd>(simd: S, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let mut squares = simd.splat(0.0);
    for lanes in x.chunks(LANES) {
        let lanes = load_some(simd, lanes, 0.0);
        squares = simd.fma(lanes, lanes, squares);
    }
    let scale = 1.0 / (simd.sum(squares) / x.len() as f32 + epsilon).sqrt();
    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
        *out = x * scale * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_close, on_every_isa, values};
    use super::*;

    #[test]
    fn rms_norm_matches_its_formula() {
        for (width, rows) in [(1, 1), (23, 5), (576, 70)] {
            let (x, weight) = (values(1, width * rows, 3.0), values(2, width, 1.0));
            let expected = x.chunks(width).flat_map(|row| {
                let mean = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / width as f64;
                row.iter().zip(&weight).map(move |(&x, &weight)| f64::from(x * weight) / (mean + 0.25).sqrt())
            });
            let out = on_every_isa(x.len(), |kernels, team, out| kernels.rms_norm(team, &x, &weight, 0.25, out));
            assert_close(&out, expected, 2e-6);
        }
    }

    #[test]
    fn swiglu_and_add_match_their_formulas_at_any_size() {
        let (mut a, b) = (values(3, 2 * TASK_ELEMENTS + 5, 12.0), values(4, 2 * TASK_ELEMENTS + 5, 1.0));
        a[..4].copy_from_slice(&[-1e4, 1e4, -100.0, 0.0]);
        let pairs = || a.iter().zip(&b).map(|(&a, &b)| (f64::from(a), f64::from(b)));
        let out = on_every_isa(a.len(), |kernels, team, out| kernels.swiglu(team, &a, &b, out));
        assert_close(&out, pairs().map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up), 1e-6);
        let out = on_every_isa(a.len(), |kernels, team, out| kernels.add(team, &a, &b, out));
        assert_close(&out, pairs().map(|(a, b)| a + b), 1e-6);
    }
}
