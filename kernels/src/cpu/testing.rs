//! What the kernels' tests share.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::{Isa, Kernels, Team};

/// Seeded values within `±size`.
pub fn values(seed: u64, len: usize, size: f32) -> Vec<f32> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-size..size)).collect()
}

pub fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

/// What `op` writes, having checked that every instruction set and team gives the bits of the scalar code alone.
pub fn on_every_isa(len: usize, op: impl Fn(Kernels, &Team, &mut [f32])) -> Vec<f32> {
    let run = |(index, isa): (usize, Isa)| {
        let mut out = vec![f32::NAN; len];
        op(Kernels::new(isa), &Team::new(index + 1), &mut out);
        (isa, out)
    };
    let mut results = Isa::available().into_iter().enumerate().map(run);
    let (_, scalar) = results.next().expect("scalar code runs anywhere");
    for (isa, out) in results {
        assert!(bits(&out) == bits(&scalar), "{isa} differs from scalar");
    }
    scalar
}

/// Each value is within `tolerance` of the expected one, relative to it where that exceeds 1.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: impl IntoIterator<Item = f64>, tolerance: f64) {
    let expected: Vec<f64> = expected.into_iter().collect();
    assert_eq!(actual.len(), expected.len());
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected).abs() / expected.abs().max(1.0);
        assert!(error <= tolerance, "element {index} is {actual}, not {expected}");
    }
}
