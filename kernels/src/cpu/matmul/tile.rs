//! The microkernel of quantized matmuls. It multiplies one chunk of the weights by that chunk of every token's inputs,
//! and adds the products to the output.
//!
//! # Layout
//!
//! A *chunk* is 256 columns, in 8 *groups* of 32. A *panel* is 16 weight rows, one in each lane of a vector. A *tile*
//! is the outputs that are computed together, `T` tokens by `P` panels, each in a vector of its own:
//!
//! ```text
//!            inputs, in 8 bits                   weights of one panel                  the tile
//!            group 0   …  group 7                group 0    …  group 7                 panel 0    …  panel P−1
//! token 0    [record]  …  [record]      row 0    [32 codes] …  [32 codes]   token 0    [16 rows]  …  [16 rows]
//!   …                                ×    …                               →   …
//! token T−1  [record]  …  [record]      row 15   [32 codes] …  [32 codes]   token T−1  [16 rows]  …  [16 rows]
//! ```
//!
//! A group's codes are 8 vectors. Lane `r` of vector `j` holds columns `4j..4j + 4` of row `r`. So one step broadcasts
//! four of a token's inputs to all lanes, and one dot-product instruction adds their products to the sums of 16 rows.
//! Nothing is ever summed across lanes. `packed.rs` draws the codes, and `input.rs` the records.
//!
//! A *record* is one token's 32 inputs of a group, and then a *trailer*: their scale, their sum, and the *seed* from
//! which an integer sum starts. The caller works on a *strip* of two panels, and `out` has a strip's 32 rows.
//!
//! # Order of sums
//!
//! Groups are taken in the order of their columns. Some formats have a scale for each *half* of a group, and the halves
//! are taken in order too. Each `Σ` below is an exact integer. Most formats have float scales, and do this for each
//! group or half:
//!
//! ```text
//! out = fma(Σ (code − offset) × input, scale × input scale, out)
//! out = fma(min, −input scale × Σ input, out)                             only if the format has minimums
//! ```
//!
//! Formats with [integer scales](Packed::INTEGER_SCALES), such as Q6_K, start a total at zero for each chunk:
//!
//! ```text
//! total = fma(Σ scale × (code − offset) × input, input scale, total)      for each group
//! out = fma(total, d, out)                                                once, with the block's scale `d`
//! ```
//!
//! # Modes
//!
//! The scales' kind chooses between [`Tiles::tile_with_float_scales`] and [`Tiles::tile_with_integer_scales`]. The
//! inputs' [`encoding`] chooses how [`Tiles::sums`] gets its integers. Neither the encoding, nor `T`, nor `P`, nor
//! whether the codes were unpacked first, changes a bit of the result. That is what gives batch invariance.
//!
//! | Encoding | Each input is written as | Used |
//! |---|---|---|
//! | Plain | a signed byte | Wherever the dot product cannot saturate |
//! | Digits | `low + 16 × high` | Otherwise, as for Q8_0 on AVX2, with packed codes |
//! | Signs | a magnitude and a sign | Otherwise, with unpacked codes. These are kept in several *forms*, with different signs |

use std::ops::Range;

use super::super::isa::{LANES, Simd, unroll};
use super::super::memory::{at, at_mut, prefetch};
use super::STRIP;
use super::input::{GROUP, InputEncoding, SCALE, SEED, SUM, TRAILER_BYTES};
use super::packed::{GROUP_VECTORS, GROUPS, PANELS, PREFETCH_BYTES, Packed, PanelScales};
use super::planes::VECTOR;
use super::signs;

/// The weights of one panel in one chunk.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    /// Packed codes are a slice for each group. Unpacked codes are a single slice, which holds all the groups.
    pub codes: &'a [&'a [u8]],
    pub scales: &'a PanelScales,
}

/// The product of `P` panels and every token's inputs, over one chunk.
///
/// With `UNPACKED`, the codes are in scratch, a byte each. Otherwise each tile unpacks them in its registers.
pub(super) struct Tiles<'a, S, const FORMAT: usize, const UNPACKED: bool, const P: usize> {
    pub simd: S,
    pub panels: [Panel<'a>; P],
    /// The index of `panels[0]` in its strip, which says where its outputs go.
    pub first_panel: usize,
    /// The groups to multiply. The signs encoding takes half of a chunk at a time, and the others take all of it.
    /// A row's last chunk may have fewer than eight.
    pub groups: Range<usize>,
    /// The inputs, as `[token][group]` records.
    pub x: &'a [u8],
}

/// How the inputs must be written for a format.
///
/// Plain bytes will do unless the dot product would saturate on the format's codes. Then digits cost four operations
/// for a vector of codes. Signs cost three, but need the codes to be unpacked first.
pub(super) const fn encoding<S: Simd, const FORMAT: usize>(unpacked: bool) -> InputEncoding {
    match S::SATURATES && Packed::<FORMAT>::WIDE {
        false => InputEncoding::Plain,
        true if unpacked => InputEncoding::Signs,
        true => InputEncoding::Digits,
    }
}

/// How many vectors of scratch one vector of codes is unpacked to. Only the signs encoding needs more than one.
pub(super) const fn forms<S: Simd, const FORMAT: usize>() -> usize {
    if matches!(encoding::<S, FORMAT>(true), InputEncoding::Signs) { signs::FORMS } else { 1 }
}

/// Bytes in a group's unpacked codes.
pub(super) const fn unpacked_bytes<S: Simd, const FORMAT: usize>() -> usize {
    GROUP_VECTORS * forms::<S, FORMAT>() * VECTOR
}

impl<S: Simd, const FORMAT: usize, const UNPACKED: bool, const P: usize> Tiles<'_, S, FORMAT, UNPACKED, P> {
    const ENCODING: InputEncoding = encoding::<S, FORMAT>(UNPACKED);
    const DIGITS: bool = matches!(Self::ENCODING, InputEncoding::Digits);
    const SIGNS: bool = matches!(Self::ENCODING, InputEncoding::Signs);
    const RECORD_BYTES: usize = Self::ENCODING.record_bytes();
    /// Where the scale, seeds and sums start in a record.
    const TRAILER: usize = Self::RECORD_BYTES - TRAILER_BYTES;
    /// Bytes from one token's records to the next token's.
    const TOKEN_BYTES: usize = GROUPS * Self::RECORD_BYTES;
    /// Bytes in the codes of one group of one panel.
    const GROUP_BYTES: usize = if UNPACKED { unpacked_bytes::<S, FORMAT>() } else { Packed::<FORMAT>::CODES.bytes() };
    /// Vectors of codes that share a scale: those of a group, or of half of one.
    const VECTORS_PER_SCALE: usize = GROUP_VECTORS / Packed::<FORMAT>::HALVES;

    /// Adds the products to `out`, which has a row for each token. It covers the tokens with the largest tiles that fit
    /// in the registers, since a tile's tokens share each load of weights.
    #[inline(always)]
    pub fn run(&self, out: &mut [[f32; STRIP]]) {
        let mut token = 0;
        while token < out.len() {
            token += match out.len() - token {
                8.. if const { S::MANY_REGISTERS && !UNPACKED } => self.tile::<8>(token, out),
                // With integer scales, both halves of a group have their sums in registers at once.
                6.. if const { UNPACKED && S::UNPACKED_TILE_TOKENS >= 6 && !Packed::<FORMAT>::INTEGER_SCALES } => {
                    self.tile::<6>(token, out)
                }
                4.. if const { !Self::DIGITS && !Self::SIGNS && (!UNPACKED || S::UNPACKED_TILE_TOKENS >= 4) } => {
                    self.tile::<4>(token, out)
                }
                // With signs, each token loads its own form of the weights, so a tile is always one token.
                2.. if const { !Self::SIGNS } => self.tile::<2>(token, out),
                _ => self.tile::<1>(token, out),
            };
        }
    }

    /// Computes the tile of `T` tokens from `first_token` on, and returns `T`.
    #[inline(always)]
    fn tile<const T: usize>(&self, first_token: usize, out: &mut [[f32; STRIP]]) -> usize {
        let x = &self.x[first_token * Self::TOKEN_BYTES..][..T * Self::TOKEN_BYTES];
        let out: &mut [_; T] = at_mut(out, first_token);
        if const { Packed::<FORMAT>::INTEGER_SCALES } {
            self.tile_with_integer_scales(first_token, x, out);
        } else {
            self.tile_with_float_scales(first_token, x, out);
        }
        T
    }

    /// Loads the outputs, adds each group's products to them, and stores them.
    #[inline(always)]
    fn tile_with_float_scales<const T: usize>(&self, first_token: usize, x: &[u8], out: &mut [[f32; STRIP]; T]) {
        let simd = self.simd;
        // Neither a `min` nor the `%` in this function changes a value. They let the compiler drop bounds checks.
        let first_panel = self.first_panel.min(PANELS - P);
        let first_group = if Self::SIGNS { self.groups.start } else { 0 };
        let end_group = self.groups.end.min(GROUPS);

        let mut totals = [[simd.splat(0.0); P]; T];
        unroll!(t < T => { unroll!(p < P => {
            totals[t][p] = simd.load(at(&out[t], (first_panel + p) * LANES));
        }) });
        for group in first_group..end_group {
            let group = if Self::SIGNS { group % GROUPS } else { group };
            let codes = self.codes_and_prefetch::<T>(group, first_token, x);
            totals = self.add_group_with_float_scales(group, codes, x, &totals);
            Self::spill_if_registers_are_few(&mut totals);
        }
        unroll!(t < T => { unroll!(p < P => {
            simd.store(totals[t][p], at_mut(&mut out[t], (first_panel + p) * LANES));
        }) });
    }

    /// Adds up the chunk's groups from zero, and then adds that total, times the block's `d`, to the outputs. A block
    /// of these formats is a whole chunk, so no group is ever missing.
    #[inline(always)]
    fn tile_with_integer_scales<const T: usize>(&self, first_token: usize, x: &[u8], out: &mut [[f32; STRIP]; T]) {
        // The signs encoding would pass half a chunk, but no format with integer scales uses it.
        const { assert!(!(Self::SIGNS && Packed::<FORMAT>::INTEGER_SCALES)) };
        let simd = self.simd;
        // The `min` changes no value. It lets the compiler drop bounds checks.
        let first_panel = self.first_panel.min(PANELS - P);

        let mut totals = [[simd.splat(0.0); P]; T];
        for group in 0..GROUPS {
            let codes = self.codes_and_prefetch::<T>(group, first_token, x);
            totals = self.add_group_with_integer_scales(group, codes, x, &totals);
            Self::spill_if_registers_are_few(&mut totals);
        }
        unroll!(t < T => { unroll!(p < P => {
            let out = at_mut(&mut out[t], (first_panel + p) * LANES);
            let d = simd.load(&self.panels[p].scales.d);
            simd.store(simd.fma(totals[t][p], d, simd.load(out)), out);
        }) });
    }

    /// In a large tile on AVX2 or NEON, the integer sums need all the registers. This makes the compiler leave the float totals
    /// in memory, which is faster than moving them in and out.
    #[inline(always)]
    fn spill_if_registers_are_few<const T: usize>(totals: &mut [[S::F; P]; T]) {
        if const { !S::MANY_REGISTERS && T > 2 } {
            std::hint::black_box(totals);
        }
    }

    /// Returns a group's codes in each panel, and prefetches the operand that is likely to miss the cache.
    #[inline(always)]
    fn codes_and_prefetch<const T: usize>(&self, group: usize, first_token: usize, x: &[u8]) -> [&[u8]; P] {
        let len = Self::GROUP_BYTES;
        let mut codes = [&[][..]; P];
        for (codes, panel) in codes.iter_mut().zip(self.panels) {
            *codes = if UNPACKED {
                // The slice is one vector too long. So whatever byte a record gives as a form's offset, the load is in
                // bounds, and the compiler needs no check.
                &panel.codes[0][..GROUPS * len + VECTOR][group * len..][..len + VECTOR]
            } else {
                &panel.codes[group][..len]
            };
            // Packed weights come from memory. The first tile asks for later ones on behalf of all tiles.
            if !UNPACKED && first_token == 0 {
                (0..len).step_by(64).for_each(|line| prefetch(codes.as_ptr(), PREFETCH_BYTES + line));
            }
        }
        if const { UNPACKED } {
            // Unpacked weights are in the cache, but a large batch's inputs outgrow it. So each group asks for an
            // eighth of a later tile's inputs. Small tiles end too soon for the next one's to arrive, so it looks at
            // least four tokens ahead.
            let next = T.max(4) * Self::TOKEN_BYTES + group * T * Self::RECORD_BYTES;
            (0..T * Self::RECORD_BYTES).step_by(64).for_each(|line| prefetch(x.as_ptr(), next + line));
        }
        codes
    }

    /// Returns `before` plus one group's products.
    ///
    /// Each step is done for the whole tile before the next begins, so that no instruction waits for the one before it.
    #[inline(always)]
    fn add_group_with_float_scales<const T: usize>(
        &self,
        group: usize,
        codes: [&[u8]; P],
        x: &[u8],
        before: &[[S::F; P]; T],
    ) -> [[S::F; P]; T] {
        let simd = self.simd;
        let records = Self::records::<T>(x, group);
        let mut totals = [[simd.splat(0.0); P]; T];
        let mut float_sums = totals;
        unroll!(half < Packed::<FORMAT>::HALVES => {
            let sums = self.sums::<T>(half, codes, records);
            let scale_index = group * Packed::<FORMAT>::HALVES + half;
            unroll!(t < T => { unroll!(p < P => {
                let sum = if Self::DIGITS || Self::SIGNS { sums[t][p] } else { simd.total(sums[t][p]) };
                float_sums[t][p] = simd.float(sum);
            }) });
            unroll!(t < T => { unroll!(p < P => {
                let weight_scale = simd.load(&self.panels[p].scales.scales[scale_index]);
                let input_scale = simd.splat(Self::trailer_float(records, t, SCALE));
                let scale = simd.mul(weight_scale, input_scale);
                let so_far = if half == 0 { before[t][p] } else { totals[t][p] };
                totals[t][p] = simd.accumulate(float_sums[t][p], scale, so_far);
            }) });
            // The minimums are added with their group, since a pass of their own is no faster.
            if const { Packed::<FORMAT>::CODING.has_min } {
                unroll!(t < T => { unroll!(p < P => {
                    let min = simd.load(&self.panels[p].scales.mins[scale_index]);
                    let negated_input_sum = simd.splat(Self::trailer_float(records, t, SUM + 4 * half));
                    totals[t][p] = simd.fma(min, negated_input_sum, totals[t][p]);
                }) });
            }
        });
        totals
    }

    /// Returns `before` plus one group's products, without the block's `d`. The two halves are scaled and added
    /// exactly, so the group is rounded once. Here too, each step is done for the whole tile before the next.
    #[inline(always)]
    fn add_group_with_integer_scales<const T: usize>(
        &self,
        group: usize,
        codes: [&[u8]; P],
        x: &[u8],
        before: &[[S::F; P]; T],
    ) -> [[S::F; P]; T] {
        let simd = self.simd;
        let records = Self::records::<T>(x, group);
        let mut totals = [[simd.splat(0.0); P]; T];
        let mut scaled_sums = totals;
        let sums = [self.sums::<T>(0, codes, records), self.sums::<T>(1, codes, records)];
        unroll!(t < T => { unroll!(p < P => {
            let [first, second]: &[_; 2] = at(&self.panels[p].scales.scales, 2 * group);
            let scales = [simd.load(first), simd.load(second)];
            scaled_sums[t][p] = simd.scale_and_add([sums[0][t][p], sums[1][t][p]], scales);
        }) });
        unroll!(t < T => { unroll!(p < P => {
            let input_scale = simd.splat(Self::trailer_float(records, t, SCALE));
            totals[t][p] = simd.fma(scaled_sums[t][p], input_scale, before[t][p]);
        }) });
        totals
    }

    /// `Σ (code − offset) × input` over the columns that share one scale, for each token and panel. `half` is 0 if the
    /// whole group shares one.
    ///
    /// With plain inputs, the sums are as [`Simd::dot`] leaves them: on AVX2 a lane is two 16-bit sums, which
    /// [`Simd::total`] adds. With the other encodings, each lane is one 32-bit sum already.
    #[inline(always)]
    fn sums<const T: usize>(&self, half: usize, codes: [&[u8]; P], records: &[u8]) -> [[S::I; P]; T] {
        let simd = self.simd;
        let mut sums = [[simd.splat_word(0); P]; T];
        // A sum starts from the record's seed, which accounts for the offset. So the codes are multiplied as they are.
        if const { Packed::<FORMAT>::unpacked_offset::<S>() != 0 } {
            unroll!(t < T => {
                let seed = Self::word(records, t, Self::TRAILER + SEED + 4 * half);
                sums[t] = [simd.splat_word(seed); P];
            });
        }
        let first_vector = half * Self::VECTORS_PER_SCALE;
        if const { Self::DIGITS } {
            self.dot_digits(first_vector, codes, records, &mut sums);
        } else if const { Self::SIGNS } {
            self.dot_signs(first_vector, codes, records, &mut sums);
        } else {
            self.dot_plain(first_vector, codes, records, &mut sums);
        }
        sums
    }

    /// Adds the products with inputs that are signed bytes. It takes one [`Simd::dot`] for each vector of codes and
    /// token. Winograd's inner product needs fewer multiplications, but is no faster.
    #[inline(always)]
    fn dot_plain<const T: usize>(
        &self,
        first_vector: usize,
        codes: [&[u8]; P],
        records: &[u8],
        sums: &mut [[S::I; P]; T],
    ) {
        let simd = self.simd;
        unroll!(step < Self::VECTORS_PER_SCALE => {
            let vector = first_vector + step;
            let mut weights = [simd.splat_word(0); P];
            unroll!(p < P => {
                weights[p] = match UNPACKED {
                    true => simd.load_words(at(codes[p], vector * VECTOR)),
                    false => Packed::<FORMAT>::unpack_vector(simd, codes[p], vector),
                };
            });
            for (t, sums) in sums.iter_mut().enumerate() {
                let inputs = at(records, t * Self::TOKEN_BYTES + vector / 4 * 16);
                for (sum, &weights) in sums.iter_mut().zip(&weights) {
                    *sum = simd.dot_word(*sum, weights, inputs, vector % 4);
                }
            }
        });
    }

    /// Adds the products with inputs that are written as `low + 16 × high`. Each digit has a sum of its own, and is too
    /// small to saturate it. The codes are always packed.
    #[inline(always)]
    fn dot_digits<const T: usize>(
        &self,
        first_vector: usize,
        codes: [&[u8]; P],
        records: &[u8],
        sums: &mut [[S::I; P]; T],
    ) {
        let simd = self.simd;
        let mut digit_sums = [[[simd.splat_word(0); 2]; P]; T];
        unroll!(step < Self::VECTORS_PER_SCALE => { unroll!(p < P => {
            let vector = first_vector + step;
            let weights = Packed::<FORMAT>::unpack_vector(simd, codes[p], vector);
            unroll!(t < T => {
                for (digit, sum) in digit_sums[t][p].iter_mut().enumerate() {
                    let inputs = simd.splat_word(Self::word(records, t, digit * GROUP + 4 * vector));
                    *sum = simd.dot(*sum, weights, inputs);
                }
            });
        }) });
        unroll!(t < T => { unroll!(p < P => {
            let [low, high] = digit_sums[t][p];
            let with_low = simd.add_words(sums[t][p], simd.total(low));
            sums[t][p] = simd.add_words(with_low, simd.shl(simd.total(high), 4));
        }) });
    }

    /// Adds the products with inputs that are written as magnitudes and signs, as `signs.rs` explains. The codes are
    /// always unpacked. `T` must be 1, since the first token's record chooses the form of each vector of codes.
    #[inline(always)]
    fn dot_signs<const T: usize>(
        &self,
        first_vector: usize,
        codes: [&[u8]; P],
        records: &[u8],
        sums: &mut [[S::I; P]; T],
    ) {
        let simd = self.simd;
        unroll!(step < Self::VECTORS_PER_SCALE => {
            let vector = first_vector + step;
            let form_start = vector * signs::FORMS * VECTOR + usize::from(records[signs::FORM_OFFSETS + vector]);
            let mut weights = [simd.splat_word(0); P];
            unroll!(p < P => { weights[p] = simd.load_words(at(codes[p], form_start)) });
            for (t, sums) in sums.iter_mut().enumerate() {
                let magnitudes = simd.splat_word(Self::word(records, t, 4 * vector));
                for (sum, &weights) in sums.iter_mut().zip(&weights) {
                    let pair_signs = simd.splat_word(Self::word(records, t, signs::SIGNS + 4 * vector));
                    *sum = simd.dot_signs(*sum, magnitudes, weights, pair_signs);
                }
            }
        });
    }

    /// The bytes from the first token's record of `group` to the end of the last token's. Their length is a constant,
    /// so reads within them need no bounds check.
    #[inline(always)]
    fn records<const T: usize>(x: &[u8], group: usize) -> &[u8] {
        &x[group * Self::RECORD_BYTES..][..(T - 1) * Self::TOKEN_BYTES + Self::RECORD_BYTES]
    }

    /// The four bytes at `offset` in the record of the tile's token `t`.
    #[inline(always)]
    fn word(records: &[u8], t: usize, offset: usize) -> i32 {
        i32::from_le_bytes(*at(records, t * Self::TOKEN_BYTES + offset))
    }

    /// The float at `offset` in the trailer of that record.
    #[inline(always)]
    fn trailer_float(records: &[u8], t: usize, offset: usize) -> f32 {
        f32::from_le_bytes(*at(records, t * Self::TOKEN_BYTES + Self::TRAILER + offset))
    }
}
