//! Activations in the form that a kernel reads.
//!
//! ```text
//! all       [chunk of 256 columns][token]
//! a chunk   as floats, 256 values and padding; as bytes, 8 records of 32 columns each
//! a record  [32 inputs, in one of three encodings][trailer]
//! trailer   [scale][seed][the second half's seed, or else a sum][the second half's sum]
//! ```
//!
//! A record is the counterpart of a block of ggml's Q8_1. Its *seed* is the value from which a tile starts an integer
//! sum, and corrects for the offset of the weights' codes. Its *sum* is `−scale × Σ inputs`, which multiplies a
//! group's minimum. Where the weights have a scale for each 16 columns, each half of the record has its own.
//!
//! Each 32 columns of a token are rounded to 8 bits by their own greatest magnitude, so the other tokens of the batch
//! do not matter. Coarser rounding, or one scale for 256 columns, would lose accuracy.

use super::super::fma::{DEPTH, STRIDE};
use super::super::isa::{LANES, Simd, vectorized};
use super::super::memory::{Disjoint, at, at_mut};
use super::super::rows::TASK_ELEMENTS;
use super::super::{Isa, Team};
use super::signs;

/// Columns in a chunk.
pub const CHUNK: usize = DEPTH;

/// Columns in a record.
pub(super) const GROUP: usize = 32;

/// Bytes in a record after its inputs.
pub(super) const TRAILER_BYTES: usize = 16;

/// Offsets in the trailer. The second half's seed or sum is in the word after the first half's.
pub(super) const SCALE: usize = 0;
pub(super) const SEED: usize = 4;
pub(super) const SUM: usize = 8;

/// A form of activations. Kernels that want the same one share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// Not rounded: see [`Prepared::floats`].
    Floats,
    /// Rounded to 8 bits.
    Bytes {
        /// Whether sums are kept for each 16 columns rather than each 32.
        halves: bool,
        /// What is subtracted from each weight's code. The seed is `−offset × Σ inputs`.
        offset: i32,
        /// How the inputs are written.
        encoding: InputEncoding,
    },
}

/// How a record's inputs are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InputEncoding {
    /// As signed bytes.
    Plain,
    /// As 32 low digits in base 16, and then 32 high ones. Each is within ±8, so no product with a code saturates.
    Digits,
    /// As magnitudes and signs, which is another way not to saturate: see `signs.rs`.
    Signs,
}

impl InputEncoding {
    pub(super) const fn record_bytes(self) -> usize {
        TRAILER_BYTES + if matches!(self, InputEncoding::Plain) { GROUP } else { signs::END }
    }
}

impl Input {
    /// Bytes in one token's chunk.
    fn pitch(self) -> usize {
        match self {
            Input::Floats => STRIDE * 4,
            Input::Bytes { encoding, .. } => CHUNK / GROUP * encoding.record_bytes(),
        }
    }

    pub(super) fn bytes(self, cols: usize, tokens: usize) -> usize {
        cols.div_ceil(CHUNK) * tokens * self.pitch()
    }

    /// Writes `x`, whose rows are `cols` long, to `bytes` in this form.
    pub(super) fn prepare<'a>(
        self,
        isa: Isa,
        team: &Team,
        x: &[f32],
        cols: usize,
        batch_len: usize,
        bytes: &'a mut [u8],
    ) -> Prepared<'a> {
        let tokens = x.len() / cols;
        let pitch = self.pitch();
        let tokens_per_task = TASK_ELEMENTS.div_ceil(cols);
        let out = Disjoint::new(bytes);
        team.run(tokens.div_ceil(tokens_per_task), |task, _| {
            for (token, row) in x.chunks_exact(cols).enumerate().skip(task * tokens_per_task).take(tokens_per_task) {
                for (chunk, values) in row.chunks(CHUNK).enumerate() {
                    // SAFETY: each token belongs to one task, and this part holds only that token's chunk.
                    let out = unsafe { out.part((chunk * tokens + token) * pitch, pitch) };
                    match self {
                        Input::Floats => out[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values)),
                        Input::Bytes { halves, offset, encoding } => vectorized!(isa, |simd| {
                            let records = out.chunks_exact_mut(encoding.record_bytes());
                            for (values, record) in values.as_chunks().0.iter().zip(records) {
                                write_record(simd, values, halves, offset, encoding, record);
                            }
                        }),
                    }
                }
            }
        });
        Prepared { bytes, pitch, stride: tokens * pitch, tokens, batch_len }
    }
}

/// Rounds 32 values to 8 bits, and writes their record.
#[inline(always)]
fn write_record<S: Simd>(
    simd: S,
    values: &[f32; GROUP],
    halves: bool,
    offset: i32,
    encoding: InputEncoding,
    record: &mut [u8],
) {
    let values = [simd.load(at(values, 0)), simd.load(at(values, LANES))];
    let without_sign = simd.splat_word(i32::MAX);
    let low = simd.with_bits(simd.and(simd.bits(values[0]), without_sign));
    let high = simd.with_bits(simd.and(simd.bits(values[1]), without_sign));
    let greatest = simd.greatest(simd.max(low, high));
    let scale = greatest / 127.0;
    // Below this bound the reciprocal could overflow. NaN fails the test too, and reaches the output through the scale.
    let factor = simd.splat(if greatest > 1e-30 { 127.0 / greatest } else { 0.0 });
    let inputs = [simd.round(simd.mul(values[0], factor)), simd.round(simd.mul(values[1], factor))];

    let (bytes, trailer) = record.split_at_mut(record.len() - TRAILER_BYTES);
    *at_mut(trailer, SCALE) = scale.to_le_bytes();
    let mut seeds = [0; 2];
    for (half, inputs) in inputs.into_iter().enumerate() {
        match encoding {
            InputEncoding::Plain => simd.store_bytes(inputs, at_mut(bytes, half * LANES)),
            InputEncoding::Digits => {
                // Adding 8 to both digits makes them unsigned, so that a mask and a shift can part them.
                let raised = simd.add_words(inputs, simd.splat_word(0x88));
                let lower = simd.splat_word(-8);
                let digits = [simd.and(raised, simd.splat_word(15)), simd.shr(raised, 4)];
                simd.store_bytes(simd.add_words(digits[0], lower), at_mut(bytes, half * LANES));
                simd.store_bytes(simd.add_words(digits[1], lower), at_mut(bytes, GROUP + half * LANES));
            }
            InputEncoding::Signs => {
                let mut plain = [0; LANES];
                simd.store_bytes(inputs, &mut plain);
                seeds[if halves { half } else { 0 }] += signs::store(plain, half, bytes);
            }
        }
    }
    if encoding == InputEncoding::Signs {
        // The forms of the codes are signed, so they have no offset, and no format with wide codes has minimums.
        *at_mut(trailer, SEED) = bytemuck::cast::<_, [u8; 8]>(seeds);
        return;
    }
    for half in 0..if halves { 2 } else { 1 } {
        let sums = simd.pair_sums(if halves { inputs[half] } else { simd.add_words(inputs[0], inputs[1]) });
        let sum = sums[0].wrapping_add(sums[1]);
        if offset != 0 {
            let seeds = [sums[0].wrapping_mul(-offset), sums[1].wrapping_mul(-offset)];
            let seed = if encoding == InputEncoding::Digits { sum.wrapping_mul(-offset) } else { simd.seed(seeds) };
            *at_mut(trailer, SEED + 4 * half) = seed.to_le_bytes();
        }
        // No format has halves, an offset and minimums together, so a sum never overwrites the second half's seed.
        if !halves || offset == 0 {
            *at_mut(trailer, SUM + 4 * half) = (-scale * sum as f32).to_le_bytes();
        }
    }
}

/// Some tokens' activations, in the form of an [`Input`].
#[derive(Clone, Copy)]
pub struct Prepared<'a> {
    bytes: &'a [u8],
    /// Bytes from one token to the next within a chunk.
    pitch: usize,
    /// Bytes from one chunk to the next.
    stride: usize,
    tokens: usize,
    batch_len: usize,
}

impl<'a> Prepared<'a> {
    pub(super) fn tokens(self, first: usize, tokens: usize) -> Prepared<'a> {
        Prepared { bytes: &self.bytes[first * self.pitch..], tokens, ..self }
    }

    /// How many tokens a strip gets on average. [`Kernel::input`](super::Kernel::input) chose the form by this number.
    pub fn batch_len(&self) -> usize {
        self.batch_len
    }

    /// One chunk of every token.
    #[inline(always)]
    pub fn chunk(&self, chunk: usize) -> &'a [u8] {
        &self.bytes[chunk * self.stride..][..self.tokens * self.pitch]
    }

    /// One chunk of one token, prepared as [`Input::Floats`]. Values past the last column are arbitrary.
    pub fn floats(&self, chunk: usize, token: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.chunk(chunk)[token * self.pitch..][..CHUNK * 4])
    }
}
