//! The inner loop of quantized matmuls: one chunk of `P` panels by `T` tokens.
//!
//! For each group (or half of one) in the order of its columns, an output takes
//!
//! ```text
//! out = fma(Σ (code − offset) × input, scale × input scale, out)      the sum is an exact integer
//! out = fma(min, −input scale × Σ input, out)                         where the format has minimums
//! ```
//!
//! Where scales are [whole](Packed::INTEGER_SCALES), a chunk's groups are added up alone, and the chunk then takes its `d`:
//!
//! ```text
//! total = fma(Σ scale × (code − offset) × input, input scale, total)      the sum is exact here too
//! out = fma(total, d, out)
//! ```
//!
//! That is the same for any `P` and `T`, and for packed and unpacked codes.

use std::ops::Range;

use super::super::isa::{LANES, Simd, unroll};
use super::super::memory::{at, at_mut, prefetch};
use super::STRIP;
use super::input::{GROUP, InputEncoding, SCALE, SEED, SUM};
use super::packed::{PREFETCH_BYTES, PanelScales, GROUPS, Packed};
use super::planes::VECTOR;
use super::signs;

/// One chunk of one panel.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    /// Each group's packed codes; or, as one, all of its unpacked ones.
    pub codes: &'a [&'a [u8]],
    pub scales: &'a PanelScales,
}

/// One chunk of some panels, with every token's inputs.
pub(super) struct Tiles<'a, S, const FORMAT: usize, const UNPACKED: bool, const P: usize> {
    pub simd: S,
    pub panels: [Panel<'a>; P],
    /// The first one's index in its strip.
    pub first: usize,
    /// Those of the chunk to do: with signs, those of one half of it, and else all.
    pub groups: Range<usize>,
    pub x: &'a [u8],
}

/// How a format takes its inputs. Digits cost four operations for a vector, and signs three once they are unpacked.
pub(super) const fn encoding<S: Simd, const FORMAT: usize>(unpacked: bool) -> InputEncoding {
    match S::SATURATES && Packed::<FORMAT>::WIDE {
        false => InputEncoding::Plain,
        true if unpacked => InputEncoding::Signs,
        true => InputEncoding::Digits,
    }
}

/// The vectors that one of codes is unpacked to.
pub(super) const fn forms<S: Simd, const FORMAT: usize>() -> usize {
    if matches!(encoding::<S, FORMAT>(true), InputEncoding::Signs) { signs::FORMS } else { 1 }
}

/// Bytes in a group's unpacked codes.
pub(super) const fn unpacked_bytes<S: Simd, const FORMAT: usize>() -> usize {
    8 * forms::<S, FORMAT>() * VECTOR
}

impl<S: Simd, const FORMAT: usize, const UNPACKED: bool, const P: usize> Tiles<'_, S, FORMAT, UNPACKED, P> {
    const ENCODING: InputEncoding = encoding::<S, FORMAT>(UNPACKED);
    const DIGITS: bool = matches!(Self::ENCODING, InputEncoding::Digits);
    const SIGNS: bool = matches!(Self::ENCODING, InputEncoding::Signs);
    const INTEGER_SCALES: bool = Packed::<FORMAT>::INTEGER_SCALES;
    const RECORD: usize = Self::ENCODING.record_bytes();
    const PITCH: usize = GROUPS * Self::RECORD;
    const GROUP_BYTES: usize = if UNPACKED { unpacked_bytes::<S, FORMAT>() } else { Packed::<FORMAT>::CODES.bytes() };

    #[inline(always)]
    pub fn run(&self, out: &mut [[f32; STRIP]]) {
        let mut token = 0;
        while token < out.len() {
            token += match out.len() - token {
                8.. if const { S::MANY_REGISTERS && !UNPACKED } => self.tile::<8>(token, out),
                6.. if const { S::MANY_REGISTERS && UNPACKED } => self.tile::<6>(token, out),
                4.. if const { !Self::DIGITS && !Self::SIGNS } => self.tile::<4>(token, out),
                // With signs, tokens share no weights.
                2.. if const { !Self::SIGNS } => self.tile::<2>(token, out),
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
        unroll!(t < if Self::INTEGER_SCALES { 0 } else { T } => { unroll!(p < P => {
            totals[t][p] = simd.load(at(&out[t], (first + p) * LANES));
        }) });
        let end = if Self::INTEGER_SCALES { GROUPS } else { self.groups.end.min(GROUPS) };
        for group in if Self::SIGNS { self.groups.start } else { 0 }..end {
            // The remainder changes nothing, but spares checks of bounds.
            let group = if Self::SIGNS { group % GROUPS } else { group };
            totals = self.group(group, self.fetch::<T>(group, token, x), x, &totals);
            if const { !S::MANY_REGISTERS && T > 2 } {
                // The sums take the registers, so the totals are best left in memory and not moved in and out.
                std::hint::black_box(&mut totals);
            }
        }
        unroll!(t < T => { unroll!(p < P => {
            let (mut total, out) = (totals[t][p], at_mut(&mut out[t], (first + p) * LANES));
            if const { Self::INTEGER_SCALES } {
                total = simd.fma(total, simd.load(&self.panels[p].scales.d), simd.load(out));
            }
            simd.store(total, out);
        }) });
        T
    }

    /// A group's codes in each panel. It also asks memory for what comes later.
    #[inline(always)]
    fn fetch<const T: usize>(&self, group: usize, token: usize, x: &[u8]) -> [&[u8]; P] {
        let (mut codes, len) = ([&[][..]; P], Self::GROUP_BYTES);
        for (codes, panel) in codes.iter_mut().zip(self.panels) {
            *codes = if UNPACKED {
                // With a vector to spare, any byte is a form's place, and needs no check.
                &panel.codes[0][..GROUPS * len + VECTOR][group * len..][..len + VECTOR]
            } else {
                &panel.codes[group][..len]
            };
            if !UNPACKED && token == 0 {
                (0..len).step_by(64).for_each(|line| prefetch(codes.as_ptr(), PREFETCH_BYTES + line));
            }
        }
        if const { UNPACKED } {
            // Later tokens' inputs. Those of a large batch outgrow the core's caches.
            let next = T.max(4) * Self::PITCH + group * T * Self::RECORD;
            (0..T * Self::RECORD).step_by(64).for_each(|line| prefetch(x.as_ptr(), next + line));
        }
        codes
    }

    /// Adds one group's products. Each step is done for all outputs before the next, so that none waits for its last.
    #[inline(always)]
    fn group<const T: usize>(
        &self,
        group: usize,
        codes: [&[u8]; P],
        x: &[u8],
        before: &[[S::F; P]; T],
    ) -> [[S::F; P]; T] {
        let (simd, halves) = (self.simd, Packed::<FORMAT>::HALVES);
        let records = &x[group * Self::RECORD..][..(T - 1) * Self::PITCH + Self::RECORD];
        let float =
            |t: usize, offset: usize| f32::from_le_bytes(*at(records, t * Self::PITCH + Self::RECORD - 16 + offset));
        let mut totals = [[simd.splat(0.0); P]; T];
        let mut floats = totals;
        if const { Self::INTEGER_SCALES } {
            let sums = [self.sums::<T>(0, codes, records), self.sums::<T>(1, codes, records)];
            unroll!(t < T => { unroll!(p < P => {
                let [low, high]: &[_; 2] = at(&self.panels[p].scales.scales, 2 * group);
                floats[t][p] = simd.scale_and_add([sums[0][t][p], sums[1][t][p]], [simd.load(low), simd.load(high)]);
            }) });
            unroll!(t < T => { unroll!(p < P => {
                totals[t][p] = simd.fma(floats[t][p], simd.splat(float(t, SCALE)), before[t][p]);
            }) });
        }
        unroll!(half < if Self::INTEGER_SCALES { 0 } else { Packed::<FORMAT>::HALVES } => {
            let (sums, index) = (self.sums::<T>(half, codes, records), group * halves + half);
            unroll!(t < T => { unroll!(p < P => {
                floats[t][p] = simd.float(if Self::DIGITS || Self::SIGNS { sums[t][p] } else { simd.total(sums[t][p]) });
            }) });
            unroll!(t < T => { unroll!(p < P => {
                let scale = simd.mul(simd.load(&self.panels[p].scales.scales[index]), simd.splat(float(t, SCALE)));
                totals[t][p] = simd.accumulate(floats[t][p], scale, if half == 0 { before[t][p] } else { totals[t][p] });
            }) });
            unroll!(t < if Packed::<FORMAT>::CODING.has_min { T } else { 0 } => { unroll!(p < P => {
                let min = simd.load(&self.panels[p].scales.mins[index]);
                totals[t][p] = simd.fma(min, simd.splat(float(t, SUM + 4 * half)), totals[t][p]);
            }) });
        });
        totals
    }

    /// The integer sums of the columns that share one scale.
    #[inline(always)]
    fn sums<const T: usize>(&self, half: usize, codes: [&[u8]; P], records: &[u8]) -> [[S::I; P]; T] {
        let (simd, halves, meta) = (self.simd, Packed::<FORMAT>::HALVES, Self::RECORD - 16);
        let word = |t: usize, offset: usize| i32::from_le_bytes(*at(records, t * Self::PITCH + offset));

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
            let place = match Self::SIGNS {
                true => index * signs::FORMS * VECTOR + usize::from(records[signs::FORM_OFFSETS + index]),
                false => index * VECTOR,
            };
            let mut weights = [simd.splat_word(0); P];
            unroll!(p < P => {
                weights[p] = match UNPACKED {
                    true => simd.load_words(at(codes[p], place)),
                    false => Packed::<FORMAT>::levels(simd, codes[p], index),
                };
            });
            for (t, sums) in sums.iter_mut().enumerate() {
                let inputs = simd.splat_word(word(t, 4 * index));
                for (sum, &weights) in sums.iter_mut().zip(&weights) {
                    *sum = match Self::SIGNS {
                        true => simd.dot_signs(*sum, inputs, weights, simd.splat_word(word(t, signs::SIGNS + 4 * index))),
                        false => simd.dot(*sum, weights, inputs),
                    };
                }
            }
        });
        sums
    }
}
