//! The inner loop of quantized matmuls: one chunk of `P` panels by `T` tokens.
//!
//! For each group (or half of one) in the order of its columns, an output takes
//!
//! ```text
//! out = fma(Σ (code − offset) × input, scale × input scale, out)      the sum is an exact integer
//! out = fma(min, −input scale × Σ input, out)                         where the format has minimums
//! ```
//!
//! Where scales are [whole](Packed::WHOLE), a chunk's groups are added up alone, and the chunk then takes its `d`:
//!
//! ```text
//! total = fma(Σ scale × (code − offset) × input, input scale, total)      the sum is exact here too
//! out = fma(total, d, out)
//! ```
//!
//! That is the same for any `P` and `T`, and for packed and unpacked codes.

use super::super::isa::{LANES, Simd, unroll};
use super::super::memory::{at, at_mut, prefetch};
use super::STRIP;
use super::input::{GROUP, SCALE, SEED, SUM, record_bytes};
use super::packed::{AHEAD, Factors, GROUPS, Packed};
use super::planes::VECTOR;

/// One chunk of one panel.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    /// Each group's packed codes; or, as one, all of its unpacked ones.
    pub codes: &'a [&'a [u8]],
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
    const WHOLE: bool = Packed::<FORMAT>::WHOLE;
    const RECORD: usize = record_bytes(Self::PARTS);
    const PITCH: usize = GROUPS * Self::RECORD;
    const GROUP_BYTES: usize = if UNPACKED { unpacked_bytes::<S, FORMAT>() } else { Packed::<FORMAT>::CODES.bytes() };

    #[inline(always)]
    pub fn run(&self, out: &mut [[f32; STRIP]]) {
        let mut token = 0;
        while token < out.len() {
            token += match out.len() - token {
                8.. if const { S::ROOMY && !UNPACKED } => self.tile::<8>(token, out),
                6.. if const { S::ROOMY && UNPACKED } => self.tile::<6>(token, out),
                4.. if const { Self::PARTS == 1 } => self.tile::<4>(token, out),
                // Split codes go a token at a time: each multiplication loads its own, and all else stays in registers.
                2.. if const { Self::PARTS == 1 || Self::DIGITS } => self.tile::<2>(token, out),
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
        unroll!(t < if Self::WHOLE { 0 } else { T } => { unroll!(p < P => {
            totals[t][p] = simd.load(at(&out[t], (first + p) * LANES));
        }) });
        for group in 0..if Self::WHOLE { GROUPS } else { self.groups.min(GROUPS) } {
            let (mut codes, len) = ([&[][..]; P], Self::GROUP_BYTES);
            for (codes, panel) in codes.iter_mut().zip(self.panels) {
                *codes = if UNPACKED {
                    &panel.codes[0][..GROUPS * len][group * len..][..len]
                } else {
                    &panel.codes[group][..len]
                };
                if !UNPACKED && token == 0 {
                    (0..len).step_by(64).for_each(|line| prefetch(codes.as_ptr(), AHEAD + line));
                }
            }
            if const { UNPACKED } {
                // The next tile's inputs. Those of a large batch outgrow the core's caches.
                let next = T * Self::PITCH + group * T * Self::RECORD;
                (0..T * Self::RECORD).step_by(64).for_each(|line| prefetch(x.as_ptr(), next + line));
            }
            let records = &x[group * Self::RECORD..][..(T - 1) * Self::PITCH + Self::RECORD];
            totals = self.group(group, codes, records, &totals);
            if const { !S::ROOMY && T > 2 && !Packed::<FORMAT>::CODING.has_min } {
                // The sums take the registers, so the totals are best left in memory and not moved in and out.
                // With minimums, that measures slower.
                std::hint::black_box(&mut totals);
            }
        }
        unroll!(t < T => { unroll!(p < P => {
            let (mut total, out) = (totals[t][p], at_mut(&mut out[t], (first + p) * LANES));
            if const { Self::WHOLE } {
                total = simd.fma(total, simd.load(&self.panels[p].factors.d), simd.load(out));
            }
            simd.store(total, out);
        }) });
        T
    }

    /// Adds one group's products. Each step is done for all outputs before the next, so that none waits for its last.
    #[inline(always)]
    fn group<const T: usize>(
        &self,
        group: usize,
        codes: [&[u8]; P],
        records: &[u8],
        before: &[[S::F; P]; T],
    ) -> [[S::F; P]; T] {
        let (simd, halves) = (self.simd, Packed::<FORMAT>::HALVES);
        let float =
            |t: usize, offset: usize| f32::from_le_bytes(*at(records, t * Self::PITCH + Self::RECORD - 16 + offset));
        let mut totals = [[simd.splat(0.0); P]; T];
        let mut floats = totals;
        if const { Self::WHOLE } {
            let sums = [self.sums::<T>(0, codes, records), self.sums::<T>(1, codes, records)];
            unroll!(t < T => { unroll!(p < P => {
                let [low, high]: &[_; 2] = at(&self.panels[p].factors.scales, 2 * group);
                floats[t][p] = simd.weigh([sums[0][t][p], sums[1][t][p]], [simd.load(low), simd.load(high)]);
            }) });
            unroll!(t < T => { unroll!(p < P => {
                totals[t][p] = simd.fma(floats[t][p], simd.splat(float(t, SCALE)), before[t][p]);
            }) });
        }
        unroll!(half < if Self::WHOLE { 0 } else { Packed::<FORMAT>::HALVES } => {
            let (sums, index) = (self.sums::<T>(half, codes, records), group * halves + half);
            unroll!(t < T => { unroll!(p < P => {
                floats[t][p] = simd.float(if Packed::<FORMAT>::WIDE { sums[t][p] } else { simd.total(sums[t][p]) });
            }) });
            unroll!(t < T => { unroll!(p < P => {
                let scale = simd.mul(simd.load(&self.panels[p].factors.scales[index]), simd.splat(float(t, SCALE)));
                totals[t][p] = simd.fma(floats[t][p], scale, if half == 0 { before[t][p] } else { totals[t][p] });
            }) });
            unroll!(t < if Packed::<FORMAT>::CODING.has_min { T } else { 0 } => { unroll!(p < P => {
                let min = simd.load(&self.panels[p].factors.mins[index]);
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
        if const { Packed::<FORMAT>::OFFSET != 0 && (Self::PARTS == 1 || Self::DIGITS) } {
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
        sums
    }
}
