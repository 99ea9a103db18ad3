//! The inner loop of quantized matmuls: one chunk of `P` panels by `T` tokens.
//!
//! For each group (or half of one) in the order of its columns, an output takes
//!
//! ```text
//! out = fma(Σ (code − offset) × input, scale × input scale, out)      the sum is an exact integer
//! out = fma(min, −input scale × Σ input, out)                         where the format has minimums
//! ```
//!
//! That is the same for any `P` and `T`, and for packed and unpacked codes.

use super::super::isa::{LANES, Simd, unroll};
use super::super::memory::{at, at_mut, prefetch};
use super::input::{GROUP, SCALE, SEED, SUM, record_bytes};
use super::packed::{AHEAD, Factors, GROUPS, Packed};
use super::planes::VECTOR;
use super::{STRIP, Strip};

/// One chunk of one panel.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    /// Its unpacked codes; or nothing, and the groups of the strip that come before its first.
    pub codes: &'a [u8],
    pub before: usize,
    pub factors: &'a Factors,
}

/// One chunk of some panels, with every token's inputs.
pub(super) struct Tiles<'a, S, const FORMAT: usize, const UNPACKED: bool, const P: usize> {
    pub simd: S,
    pub panels: [Panel<'a>; P],
    /// The first one's index in its strip.
    pub first: usize,
    pub groups: usize,
    pub x: &'a [u8],
    pub strip: &'a Strip<'a>,
}

/// Multiplications that a vector of codes takes.
pub(super) const fn parts<S: Simd, const FORMAT: usize>() -> usize {
    if Packed::<FORMAT>::WIDE { S::WIDE_PARTS } else { 1 }
}

/// Bytes in a group's unpacked codes.
pub(super) const fn unpacked_bytes<S: Simd, const FORMAT: usize>() -> usize {
    8 * parts::<S, FORMAT>() * VECTOR
}

/// What multiplication `part` takes of vector `index` of a group's packed codes.
#[inline(always)]
pub(super) fn operand<S: Simd, const FORMAT: usize>(simd: S, group: &[u8], index: usize, part: usize) -> S::I {
    let levels = Packed::<FORMAT>::levels(simd, group, index);
    if const { Packed::<FORMAT>::WIDE } { simd.wide_part(levels, part) } else { levels }
}

impl<S: Simd, const FORMAT: usize, const UNPACKED: bool, const P: usize> Tiles<'_, S, FORMAT, UNPACKED, P> {
    const PARTS: usize = parts::<S, FORMAT>();
    /// Where a wide code takes two multiplications, packed ones are cheaper to leave whole, and to multiply by each
    /// digit of the inputs. Those products are small enough for 16-bit sums.
    const DIGITS: bool = Self::PARTS > 1 && !UNPACKED;
    const RECORD: usize = record_bytes(Self::PARTS);
    const PITCH: usize = GROUPS * Self::RECORD;
    const UNPACKED_BYTES: usize = unpacked_bytes::<S, FORMAT>();

    #[inline(always)]
    pub fn run(&self, out: &mut [[f32; STRIP]]) {
        let mut token = 0;
        while token < out.len() {
            token += match out.len() - token {
                8.. if const { S::ROOMY && !UNPACKED } => self.tile::<8>(token, out),
                6.. if const { S::ROOMY && UNPACKED } => self.tile::<6>(token, out),
                4.. if const { !Self::DIGITS } => self.tile::<4>(token, out),
                2.. => self.tile::<2>(token, out),
                _ => self.tile::<1>(token, out),
            };
        }
    }

    /// Returns `T`.
    #[inline(always)]
    fn tile<const T: usize>(&self, token: usize, out: &mut [[f32; STRIP]]) -> usize {
        let simd = self.simd;
        let x = &self.x[token * Self::PITCH..][..T * Self::PITCH];
        let out: &mut [_; T] = at_mut(out, token);
        let first = self.first.min(STRIP / LANES - P);
        let mut totals = [[simd.splat(0.0); P]; T];
        unroll!(t < T => { unroll!(p < P => { totals[t][p] = simd.load(at(&out[t], (first + p) * LANES)) }) });
        for group in 0..self.groups.min(GROUPS) {
            let mut codes = [&[][..]; P];
            for (codes, panel) in codes.iter_mut().zip(self.panels) {
                if const { UNPACKED } {
                    *codes = &panel.codes[..GROUPS * Self::UNPACKED_BYTES][group * Self::UNPACKED_BYTES..]
                        [..Self::UNPACKED_BYTES];
                } else {
                    *codes = Packed::<FORMAT>::group(self.strip, panel.before + group);
                    (0..codes.len()).step_by(64).for_each(|line| prefetch(codes.as_ptr(), AHEAD + line));
                }
            }
            let records = &x[group * Self::RECORD..][..(T - 1) * Self::PITCH + Self::RECORD];
            unroll!(half < Packed::<FORMAT>::HALVES => { self.half(group, half, codes, records, &mut totals) });
        }
        unroll!(t < T => { unroll!(p < P => { simd.store(totals[t][p], at_mut(&mut out[t], (first + p) * LANES)) }) });
        T
    }

    /// Adds the columns that share one scale.
    #[inline(always)]
    fn half<const T: usize>(
        &self,
        group: usize,
        half: usize,
        codes: [&[u8]; P],
        records: &[u8],
        totals: &mut [[S::F; P]; T],
    ) {
        let (simd, halves, meta) = (self.simd, Packed::<FORMAT>::HALVES, Self::RECORD - 16);
        let word = |t: usize, offset: usize| i32::from_le_bytes(*at(records, t * Self::PITCH + offset));
        let float = |t: usize, offset: usize| f32::from_le_bytes(*at(records, t * Self::PITCH + offset));

        let mut sums = [[simd.splat_word(0); P]; T];
        if const { Packed::<FORMAT>::OFFSET != 0 } {
            unroll!(t < T => { sums[t] = [simd.splat_word(word(t, meta + SEED + 4 * half)); P] });
        }
        if const { Self::DIGITS } {
            let mut digits = [[[simd.splat_word(0); 2]; P]; T];
            unroll!(index < 8 / Packed::<FORMAT>::HALVES => { unroll!(p < P => {
                let index = half * 8 / halves + index;
                let weights = Packed::<FORMAT>::levels(simd, codes[p], index);
                unroll!(t < T => { for (digit, sum) in digits[t][p].iter_mut().enumerate() {
                    let inputs = simd.splat_word(word(t, digit * GROUP + 4 * index));
                    *sum = simd.dot(*sum, weights, inputs);
                } });
            }) });
            unroll!(t < T => { unroll!(p < P => {
                let [low, high] = digits[t][p];
                sums[t][p] = simd.add_words(simd.add_words(sums[t][p], simd.total(low)), simd.shl(simd.total(high), 4));
            }) });
        }
        unroll!(index < if Self::DIGITS { 0 } else { 8 / Packed::<FORMAT>::HALVES } => {
            let index = half * 8 / halves + index;
            unroll!(part < Self::PARTS => {
                let step = index * Self::PARTS + part;
                let mut weights = [simd.splat_word(0); P];
                unroll!(p < P => {
                    weights[p] = match UNPACKED {
                        true => simd.load_words(at(codes[p], step * VECTOR)),
                        false => operand::<S, FORMAT>(simd, codes[p], index, part),
                    };
                });
                for (t, sums) in sums.iter_mut().enumerate() {
                    let inputs = simd.splat_word(word(t, 4 * step));
                    for (sum, &weights) in sums.iter_mut().zip(&weights) {
                        *sum = match Packed::<FORMAT>::WIDE {
                            true => simd.dot_wide(*sum, weights, inputs),
                            false => simd.dot(*sum, weights, inputs),
                        };
                    }
                }
            });
        });

        for (p, panel) in self.panels.iter().enumerate() {
            let scale = simd.load(&panel.factors.scales[group * halves + half]);
            unroll!(t < T => {
                let sum = if Packed::<FORMAT>::WIDE { sums[t][p] } else { simd.total(sums[t][p]) };
                let scale = simd.mul(scale, simd.splat(float(t, meta + SCALE)));
                totals[t][p] = simd.fma(simd.float(sum), scale, totals[t][p]);
                if const { Packed::<FORMAT>::CODING.has_min } {
                    let min = simd.load(&panel.factors.mins[group * halves + half]);
                    totals[t][p] = simd.fma(min, simd.splat(float(t, meta + SUM + 4 * half)), totals[t][p]);
                }
            });
        }
    }
}
