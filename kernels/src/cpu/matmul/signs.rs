//! Exact products of 8-bit weights and inputs in three AVX2 operations, where widening them takes four.
//!
//! `vpmaddubsw` adds two products of an unsigned and a signed byte, and is exact if the unsigned ones are at most 128.
//! So the inputs' magnitudes are the unsigned operand, and their signs are applied separately. For a pair of columns:
//!
//! ```text
//! x₀w₀ + x₁w₁ = sign(x₀) × (|x₀|w₀ + |x₁|w₁)             if the signs are alike
//!             = sign(x₀) × (|x₀|w₀ + |x₁|·!w₁) − x₁      if not, since !w = −w − 1
//! ```
//!
//! The outer sign costs nothing, since `vpmaddwd` widens the sum by a multiplication anyway. A lane has two pairs, and
//! each needs either `w₁` or `!w₁`. So a vector of weights is unpacked in four *forms*, and each token loads the one
//! that suits its signs. The terms `−x₁` do not depend on the weights, so their sum is the record's seed.
//!
//! ```text
//! inputs of a record   [32 magnitudes][16 outer signs, as i16][for each of 8 vectors, its form's offset in bytes]
//! ```

use super::super::isa::{LANES, Simd};
use super::input::GROUP;
use super::planes::VECTOR;

/// Forms of a vector.
pub(super) const FORMS: usize = 4;

/// Groups that all tokens pass before the next ones. For a whole strip, their forms fill half of the first-level cache.
pub(super) const GROUPS_PER_PASS: usize = 4;

/// Offsets in a record.
pub(super) const SIGNS: usize = GROUP;
pub(super) const FORM_OFFSETS: usize = 2 * GROUP;
pub(super) const END: usize = FORM_OFFSETS + GROUP / 4;

/// Makes signed weights of codes in which 128 means zero. Bit `i` of `form` inverts the second weight of pair `i`.
#[inline(always)]
pub(super) fn form<S: Simd>(simd: S, codes: S::I, form: usize) -> S::I {
    let flipped = [0, 0xff00, 0xff00_0000, 0xff00_ff00_u32][form];
    simd.xor(codes, simd.splat_word((flipped ^ 0x8080_8080) as i32))
}

/// Writes one half of a record's inputs, and returns its seed.
#[inline(always)]
pub(super) fn store(inputs: [u8; LANES], half: usize, record: &mut [u8]) -> i32 {
    // A pair's first input is its low byte.
    let pairs: [i16; LANES / 2] = bytemuck::cast(inputs);
    // All ones if a pair's signs differ, and else zero.
    let flips = pairs.map(|pair| (pair ^ pair << 8) >> 15);
    // The sign of a pair's first input, as 1 or −1.
    let signs = pairs.map(|pair| pair << 8 >> 15 | 1);
    // Bits 15 and 16 of a word have one bit from each of its two flips, and so are the form's index.
    let offsets = bytemuck::cast::<_, [u32; LANES / 4]>(flips).map(|both| (both >> 15 & 3) as u8 * VECTOR as u8);
    record[half * LANES..][..LANES].copy_from_slice(&inputs.map(|input| (input as i8).unsigned_abs()));
    record[SIGNS + half * LANES..][..LANES].copy_from_slice(bytemuck::bytes_of(&signs));
    record[FORM_OFFSETS + half * LANES / 4..][..LANES / 4].copy_from_slice(&offsets);
    // The seed takes away the second input of each pair whose signs differ.
    -i32::from(pairs.iter().zip(flips).map(|(pair, flip)| pair >> 8 & flip).sum::<i16>())
}
