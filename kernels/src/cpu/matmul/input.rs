//! Activations in the form that a kernel reads.
//!
//! ```text
//! [chunk of 256 columns][token]   floats: 256 values and padding
//!                                 bytes:  8 records, each of 32 columns:
//!                                         [32 inputs, in one of three encodings][scale][seed][seed or sum][sum]
//! ```
//!
//! A token is rounded to 8 bits by its own greatest value in each 32 columns, so its neighbours do not matter.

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

/// Offsets from the end of a record's inputs. The second half of a group has the word after the first's.
pub(super) const SCALE: usize = 0;
pub(super) const SEED: usize = 4;
pub(super) const SUM: usize = 8;

/// A form of activations. Kernels that want the same one share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// As they are: see [`Prepared::floats`].
    Floats,
    /// Rounded to 8 bits.
    Bytes {
        /// Whether sums are kept for each 16 columns rather than each 32.
        halves: bool,
        /// What is taken from each weight's code. The seed is `−offset × Σ inputs`.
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
    /// Their low digits in base 16 and then their high ones, each within ±8. With these, no code saturates.
    Digits,
    /// Their magnitudes and signs apart, for the same end.
    Signs,
}

impl InputEncoding {
    pub(super) const fn record_bytes(self) -> usize {
        16 + if matches!(self, InputEncoding::Plain) { GROUP } else { signs::END }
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

    pub(super) fn prepare<'a>(
        self,
        isa: Isa,
        team: &Team,
        (x, cols): (&[f32], usize),
        batch_len: usize,
        bytes: &'a mut [u8],
    ) -> Prepared<'a> {
        let (tokens, pitch, each) = (x.len() / cols, self.pitch(), TASK_ELEMENTS.div_ceil(cols));
        let out = Disjoint::new(bytes);
        team.run(tokens.div_ceil(each), |task, _| {
            for (token, row) in x.chunks_exact(cols).enumerate().skip(task * each).take(each) {
                for (chunk, values) in row.chunks(CHUNK).enumerate() {
                    // SAFETY: a token is one task's.
                    let out = unsafe { out.part((chunk * tokens + token) * pitch, pitch) };
                    match self {
                        Input::Floats => out[..size_of_val(values)].copy_from_slice(bytemuck::cast_slice(values)),
                        Input::Bytes { halves, offset, encoding } => vectorized!(isa, |simd| {
                            let records = out.chunks_exact_mut(encoding.record_bytes());
                            for (values, record) in values.as_chunks().0.iter().zip(records) {
                                round(simd, values, halves, offset, encoding, record);
                            }
                        }),
                    }
                }
            }
        });
        Prepared { bytes, pitch, stride: tokens * pitch, tokens, batch_len }
    }
}

#[inline(always)]
fn round<S: Simd>(
    simd: S,
    values: &[f32; GROUP],
    halves: bool,
    offset: i32,
    encoding: InputEncoding,
    record: &mut [u8],
) {
    let values = [simd.load(at(values, 0)), simd.load(at(values, LANES))];
    let unsigned = simd.splat_word(i32::MAX);
    let low = simd.with_bits(simd.and(simd.bits(values[0]), unsigned));
    let high = simd.with_bits(simd.and(simd.bits(values[1]), unsigned));
    let most = simd.greatest(simd.max(low, high));
    // Below this the reciprocal could overflow. NaN fails the test too, and reaches the output through the scale.
    let (scale, factor) = (most / 127.0, simd.splat(if most > 1e-30 { 127.0 / most } else { 0.0 }));
    let inputs = [simd.round(simd.mul(values[0], factor)), simd.round(simd.mul(values[1], factor))];

    let (bytes, meta) = record.split_at_mut(record.len() - 16);
    *at_mut(meta, SCALE) = scale.to_le_bytes();
    let mut seeds = [0; 2];
    for (half, inputs) in inputs.into_iter().enumerate() {
        match encoding {
            InputEncoding::Plain => simd.store_bytes(inputs, at_mut(bytes, half * LANES)),
            InputEncoding::Digits => {
                let (raised, lower) = (simd.add_words(inputs, simd.splat_word(0x88)), simd.splat_word(-8));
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
        *at_mut(meta, SEED) = bytemuck::cast::<_, [u8; 8]>(seeds);
        return;
    }
    for half in 0..if halves { 2 } else { 1 } {
        let sums = simd.pair_sums(if halves { inputs[half] } else { simd.add_words(inputs[0], inputs[1]) });
        let sum = sums[0].wrapping_add(sums[1]);
        if offset != 0 {
            let seeds = [sums[0].wrapping_mul(-offset), sums[1].wrapping_mul(-offset)];
            let seed = if encoding == InputEncoding::Digits { sum.wrapping_mul(-offset) } else { simd.seed(seeds) };
            *at_mut(meta, SEED + 4 * half) = seed.to_le_bytes();
        }
        // No format has halves, an offset and minimums together, so this never takes a seed's word.
        if !halves || offset == 0 {
            *at_mut(meta, SUM + 4 * half) = (-scale * sum as f32).to_le_bytes();
        }
    }
}

/// Some tokens' activations.
#[derive(Clone, Copy)]
pub struct Prepared<'a> {
    bytes: &'a [u8],
    pitch: usize,
    stride: usize,
    tokens: usize,
    batch_len: usize,
}

impl<'a> Prepared<'a> {
    pub(super) fn tokens(self, first: usize, tokens: usize) -> Prepared<'a> {
        Prepared { bytes: &self.bytes[first * self.pitch..], tokens, ..self }
    }

    /// What [`Kernel::input`](super::Kernel::input) was given: how many tokens a strip usually gets.
    pub fn batch_len(&self) -> usize {
        self.batch_len
    }

    /// One chunk of every token.
    #[inline(always)]
    pub fn chunk(&self, chunk: usize) -> &'a [u8] {
        &self.bytes[chunk * self.stride..][..self.tokens * self.pitch]
    }

    /// One chunk of one token, prepared as [`Input::Floats`]. Past the last column it holds anything.
    pub fn floats(&self, chunk: usize, token: usize) -> &'a [f32] {
        bytemuck::cast_slice(&self.chunk(chunk)[token * self.pitch..][..CHUNK * 4])
    }
}
