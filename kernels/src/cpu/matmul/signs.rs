//! Exact products of 8-bit weights and inputs in three AVX2 operations, where widening them takes four.
//!
//! `vpmaddubsw` adds two products of an unsigned and a signed byte, and is exact if the unsigned ones are at most 128.
//! So those are the inputs' magnitudes, and their signs go elsewhere. For a pair of columns:
//!
//! ```text
//! x₀w₀ + x₁w₁ = sign(x₀) × (|x₀|w₀ + |x₁|w₁)             if the signs are alike
//!             = sign(x₀) × (|x₀|w₀ + |x₁|·!w₁) − x₁      if not, since !w = −w − 1
//! ```
//!
//! The outer sign is free, in the multiplication that widens the sum. A lane has two pairs, so a vector of weights is
//! unpacked in four *forms*, and each token loads the one that suits its signs. The `−x₁` are its seed.
//!
//! ```text
//! inputs of a record   [32 magnitudes][16 signs, of 16 bits][where each of 8 vectors has its form]
//! ```

use super::super::isa::{LANES, Simd};
use super::input::GROUP;
use super::planes::VECTOR;

/// Forms of a vector.
pub(super) const FORMS: usize = 4;

/// Groups whose forms take half of the first-level cache, for a whole strip.
pub(super) const GROUPS_PER_PASS: usize = 4;

/// Offsets in a record.
pub(super) const SIGNS: usize = GROUP;
pub(super) const FORM_OFFSETS: usize = 2 * GROUP;
pub(super) const END: usize = FORM_OFFSETS + GROUP / 4;

/// One form of a vector of codes, in which 128 is zero.
#[inline(always)]
pub(super) fn form<S: Simd>(simd: S, codes: S::I, form: usize) -> S::I {
    let flipped = [0, 0xff00, 0xff00_0000, 0xff00_ff00_u32][form];
    simd.xor(codes, simd.splat_word((flipped ^ 0x8080_8080) as i32))
}

/// Writes one half of a record's inputs, and returns its seed.
#[inline(always)]
pub(super) fn store(inputs: [u8; LANES], half: usize, record: &mut [u8]) -> i32 {
    let pairs: [i16; LANES / 2] = bytemuck::cast(inputs);
    let flips = pairs.map(|pair| (pair ^ pair << 8) >> 15);
    let signs = pairs.map(|pair| pair << 8 >> 15 | 1);
    let places = bytemuck::cast::<_, [u32; LANES / 4]>(flips).map(|both| (both >> 15 & 3) as u8 * VECTOR as u8);
    record[half * LANES..][..LANES].copy_from_slice(&inputs.map(|input| (input as i8).unsigned_abs()));
    record[SIGNS + half * LANES..][..LANES].copy_from_slice(bytemuck::bytes_of(&signs));
    record[FORM_OFFSETS + half * LANES / 4..][..LANES / 4].copy_from_slice(&places);
    -i32::from(pairs.iter().zip(flips).map(|(pair, flip)| pair >> 8 & flip).sum::<i16>())
}
