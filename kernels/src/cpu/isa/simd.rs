//! The trait of 16-lane vectors that every op is written over.

use super::LANES;

/// Vector operations. Code that uses them must be `#[inline(always)]` all the way up to [`Simd::vectorize`].
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// 16 floats.
    type F: Copy;
    /// 16 words, or 64 bytes.
    type I: Copy;

    /// Whether 32 of these 16-lane vectors fit in registers, rather than 8. It decides the shape of tiles.
    const MANY_REGISTERS: bool;
    /// The most tokens in a tile of a quantized matmul whose codes are unpacked.
    const UNPACKED_TILE_TOKENS: usize = 6;
    /// Whether [`Simd::dot`] takes its codes as signed bytes. Codes that use all 8 bits must then be centred on zero.
    const SIGNED_ONLY: bool = false;
    /// Whether [`Simd::dot`] saturates on *wide* codes: those that use all 8 bits. They are then multiplied by the
    /// inputs' digits, or go through [`Simd::dot_signs`], which `matmul/signs.rs` explains.
    const SATURATES: bool = false;
    /// Bytes that [`Simd::store_unsigned`] gives each code. They are 2 where codes must be widened to be exact.
    const UNSIGNED_BYTES: usize = 1;

    fn name(self) -> &'static str;
    /// Calls `work` in a function that has this instruction set's target features. Only inlined code gets them.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::F;
    fn load(self, values: &[f32; LANES]) -> Self::F;
    fn store(self, a: Self::F, values: &mut [f32; LANES]);
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::F;
    fn load_bf16(self, bytes: &[u8; 2 * LANES]) -> Self::F;
    fn store_f16(self, a: Self::F, bits: &mut [u16; LANES]);
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a × b + c`, rounded once.
    fn fma(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// `a` where it is greater, else `b`.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a` where it is less, else `b`.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Adds the upper half of the lanes to the lower, until one is left.
    fn sum(self, a: Self::F) -> f32;
    /// The greatest lane, found in the order of [`Simd::sum`].
    fn greatest(self, a: Self::F) -> f32;

    /// Converts each integer to a float.
    fn float(self, a: Self::I) -> Self::F;
    /// Converts each float to the nearest integer, with ties to even.
    fn round(self, a: Self::F) -> Self::I;
    /// Like [`f32::to_bits`].
    fn bits(self, a: Self::F) -> Self::I;
    /// Like [`f32::from_bits`].
    fn with_bits(self, a: Self::I) -> Self::F;

    fn splat_word(self, value: i32) -> Self::I;
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::I;
    fn store_words(self, a: Self::I, bytes: &mut [u8; 4 * LANES]);
    /// Each byte becomes a lane.
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::I;
    /// Each lane, which is within ±127, becomes a byte.
    fn store_bytes(self, a: Self::I, bytes: &mut [u8; LANES]);
    fn add_words(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn or(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shl(self, a: Self::I, bits: usize) -> Self::I;
    fn shr(self, a: Self::I, bits: usize) -> Self::I;
    /// Replaces each byte, which is below 16, by that entry of `table`.
    fn lookup(self, table: &[u8; 16], a: Self::I) -> Self::I;
    /// The sum of lanes 0 and 1 of every four, and that of lanes 2 and 3.
    fn pair_sums(self, a: Self::I) -> [i32; 2];

    /// Adds to each lane of `sums` the products of its four unsigned `codes` and four signed `inputs`. Where
    /// [`Simd::SIGNED_ONLY`], the codes are signed too.
    ///
    /// A lane may be two wrapping 16-bit sums, of the first two products and of the last two. So the sum of two
    /// products must fit in 16 bits, and each of those sums must end within 16 bits.
    fn dot(self, sums: Self::I, codes: Self::I, inputs: Self::I) -> Self::I;

    /// [`Simd::dot`] with one word of `inputs` in every lane. ARM needs no broadcast for that.
    #[inline(always)]
    fn dot_word(self, sums: Self::I, codes: Self::I, inputs: &[u8; 16], word: usize) -> Self::I {
        self.dot(sums, codes, self.splat_word(i32::from_le_bytes(inputs.as_chunks().0[word])))
    }

    /// [`Simd::fma`] for a sum that a loop carries, which then stays in its register.
    #[inline(always)]
    fn accumulate(self, a: Self::F, b: Self::F, sum: Self::F) -> Self::F {
        self.fma(a, b, sum)
    }

    /// Writes the lowest byte of each lane as an unsigned code of [`Simd::dot_full`]. Each four codes take
    /// [`Simd::UNSIGNED_BYTES`] words. Where [`Simd::SIGNED_ONLY`], it writes 128 less than each code.
    #[inline(always)]
    fn store_unsigned(self, a: Self::I, bytes: &mut [u8; 2 * LANES]) {
        self.store_bytes(a, bytes.first_chunk_mut().expect("it is twice as long"));
    }

    /// Makes signed codes ready for [`Simd::dot_full`]. Where four unsigned codes take two words, it picks from each
    /// lane the two signed codes that word `word` multiplies, and widens them to 16 bits.
    #[inline(always)]
    fn widen(self, signed: Self::I, _word: usize) -> Self::I {
        signed
    }

    /// Adds to each lane of `sums` the products of a word of unsigned codes and its [widened](Simd::widen) signed ones.
    /// Unlike [`Simd::dot`], it is exact for any codes.
    #[inline(always)]
    fn dot_full(self, sums: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I {
        self.dot(sums, unsigned, signed)
    }

    /// The greatest lane of each of eight vectors, in lanes 0 to 7 and again in lanes 8 to 15.
    #[inline(always)]
    fn greatest_of_each(self, vectors: &[[f32; LANES]; 8]) -> Self::F {
        let mut lanes = [0.0; LANES];
        for (index, vector) in vectors.iter().enumerate() {
            lanes[index] = self.greatest(self.load(vector));
            lanes[index + 8] = lanes[index];
        }
        self.load(&lanes)
    }

    /// Makes an initial lane for [`Simd::dot`] from two sums: that of the first two products, and that of the last two.
    #[inline(always)]
    fn seed(self, sums: [i32; 2]) -> i32 {
        sums[0].wrapping_add(sums[1])
    }

    /// Turns the sums of [`Simd::dot`] into ordinary words. A lane that is two 16-bit sums becomes their total.
    #[inline(always)]
    fn total(self, sums: Self::I) -> Self::I {
        sums
    }

    /// The integers `bytes − zero`, in a form that only [`Simd::scale_and_add`] reads.
    #[inline(always)]
    fn integer_scales(self, bytes: Self::I, zero: i32) -> Self::F {
        self.float(self.add_words(bytes, self.splat_word(-zero)))
    }

    /// `sums[0] × scales[0] + sums[1] × scales[1]`, for sums of [`Simd::dot`] and [`Simd::integer_scales`]. It is exact
    /// below 2²⁴.
    #[inline(always)]
    fn scale_and_add(self, sums: [Self::I; 2], scales: [Self::F; 2]) -> Self::F {
        self.fma(self.float(sums[1]), scales[1], self.mul(self.float(sums[0]), scales[0]))
    }

    /// Adds to each lane of `sums` the products of its four unsigned `magnitudes` and four signed `weights`. Each pair
    /// of products is first multiplied by one 16-bit half of `signs`. It is needed only where [`Simd::SATURATES`].
    #[inline(always)]
    fn dot_signs(self, _sums: Self::I, _magnitudes: Self::I, _weights: Self::I, _signs: Self::I) -> Self::I {
        unreachable!("wide codes need no signs here")
    }
}
