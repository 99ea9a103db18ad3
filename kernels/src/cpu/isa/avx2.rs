//! AVX2 with FMA and F16C. A vector is two registers.
//!
//! There is no instruction that sums byte products into words, so narrow codes take `vpmaddubsw` and stay in 16 bits
//! for a whole group. That would saturate on wide codes, which are multiplied by digits or by signs instead.

use std::arch::asm;
use std::arch::x86_64::*;

use super::{LANES, Simd, intrinsics};

/// Proof that the processor has these instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }
}

/// Does an operation on both registers of a vector.
macro_rules! both {
    ($op:expr, $($vector:ident),*) => {
        [$op($($vector[0]),*), $op($($vector[1]),*)]
    };
    (|$half:ident| $body:expr) => {
        [{ let $half = 0; $body }, { let $half = 1; $body }]
    };
}

/// Folds the eight lanes of `$lanes` into one, by halves.
macro_rules! fold {
    ($op:ident, $lanes:expr) => {{
        let eight = $lanes;
        let four = $op(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $op(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($op(two, _mm_movehdup_ps(two)))
    }};
}
pub(super) use fold;

/// See [`Simd::pair_sums`].
#[target_feature(enable = "avx2")]
#[inline]
pub(super) fn pair_sums(low: __m256i, high: __m256i) -> [i32; 2] {
    let eight = _mm256_add_epi32(low, high);
    let four = _mm_add_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
    let two = _mm_add_epi32(four, _mm_srli_epi64::<32>(four));
    [_mm_cvtsi128_si32(two), _mm_extract_epi32::<2>(two)]
}

/// Hides a vector from the optimizer, which would regroup a tile's integer additions and run out of registers.
///
/// It also keeps two multiplications together, and then two additions. Zen issues those a tenth faster than when they
/// alternate.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned([mut low, mut high]: I) -> I {
    // SAFETY: the assembly is only a comment, so it runs no instruction.
    unsafe { asm!("/* {0} {1} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nomem, nostack, preserves_flags)) };
    [low, high]
}

/// Like [`pinned`], for a tile that has only one register to spare.
#[target_feature(enable = "avx2")]
#[inline]
fn pinned_half(mut half: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment, so it runs no instruction.
    unsafe { asm!("/* {0} */", inout(ymm_reg) half, options(nomem, nostack, preserves_flags)) };
    half
}

type F = [__m256; 2];
type I = [__m256i; 2];

impl Simd for Avx2 {
    type F = F;
    type I = I;

    const MANY_REGISTERS: bool = false;
    const UNPACKED_TILE_TOKENS: usize = 4;
    const SATURATES: bool = true;
    const UNSIGNED_BYTES: usize = 2;

    fn name(self) -> &'static str {
        "avx2"
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where the processor has these.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn seed(self, sums: [i32; 2]) -> i32 {
        sums[0] & 0xffff | sums[1] << 16
    }

    intrinsics! {
        fn splat(value: f32) -> F = [_mm256_set1_ps(value); 2];
        fn load(values: &[f32; LANES]) -> F = both!(|h| _mm256_loadu_ps(values.as_ptr().add(8 * h)));
        fn store(a: F, values: &mut [f32; LANES]) =
            _ = both!(|h| _mm256_storeu_ps(values.as_mut_ptr().add(8 * h), a[h]));
        fn load_f16(bytes: &[u8; 32]) -> F =
            both!(|h| _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().add(16 * h).cast())));
        fn load_bf16(bytes: &[u8; 32]) -> F = both!(|h| {
            let words = _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes.as_ptr().add(16 * h).cast()));
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))
        });
        fn store_f16(a: F, bits: &mut [u16; LANES]) = _ = both!(|h| {
            _mm_storeu_si128(bits.as_mut_ptr().add(8 * h).cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[h]))
        });
        fn add(a: F, b: F) -> F = both!(_mm256_add_ps, a, b);
        fn sub(a: F, b: F) -> F = both!(_mm256_sub_ps, a, b);
        fn mul(a: F, b: F) -> F = both!(_mm256_mul_ps, a, b);
        fn div(a: F, b: F) -> F = both!(_mm256_div_ps, a, b);
        fn fma(a: F, b: F, c: F) -> F = both!(_mm256_fmadd_ps, a, b, c);
        fn max(a: F, b: F) -> F = both!(_mm256_max_ps, a, b);
        fn min(a: F, b: F) -> F = both!(_mm256_min_ps, a, b);
        fn sum(a: F) -> f32 = fold!(_mm_add_ps, _mm256_add_ps(a[0], a[1]));
        fn greatest(a: F) -> f32 = fold!(_mm_max_ps, _mm256_max_ps(a[0], a[1]));
        fn float(a: I) -> F = both!(_mm256_cvtepi32_ps, a);
        fn round(a: F) -> I = both!(_mm256_cvtps_epi32, a);
        fn bits(a: F) -> I = both!(_mm256_castps_si256, a);
        fn with_bits(a: I) -> F = both!(_mm256_castsi256_ps, a);
        fn splat_word(value: i32) -> I = [_mm256_set1_epi32(value); 2];
        fn load_words(bytes: &[u8; 64]) -> I = both!(|h| _mm256_loadu_si256(bytes.as_ptr().add(32 * h).cast()));
        fn store_words(a: I, bytes: &mut [u8; 64]) =
            _ = both!(|h| _mm256_storeu_si256(bytes.as_mut_ptr().add(32 * h).cast(), a[h]));
        fn load_bytes(bytes: &[u8; LANES]) -> I =
            both!(|h| _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.as_ptr().add(8 * h).cast())));
        fn store_bytes(a: I, bytes: &mut [u8; LANES]) = {
            let halves = _mm256_packs_epi32(a[0], a[1]);
            let mixed = _mm_packs_epi16(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), _mm_shuffle_epi32::<0b11_01_10_00>(mixed))
        };
        fn add_words(a: I, b: I) -> I = both!(_mm256_add_epi32, a, b);
        fn and(a: I, b: I) -> I = both!(_mm256_and_si256, a, b);
        fn or(a: I, b: I) -> I = both!(_mm256_or_si256, a, b);
        fn xor(a: I, b: I) -> I = both!(_mm256_xor_si256, a, b);
        fn shl(a: I, bits: usize) -> I = both!(|h| _mm256_sllv_epi32(a[h], _mm256_set1_epi32(bits as i32)));
        fn shr(a: I, bits: usize) -> I = both!(|h| _mm256_srlv_epi32(a[h], _mm256_set1_epi32(bits as i32)));
        fn lookup(table: &[u8; 16], a: I) -> I =
            both!(|h| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), a[h]));
        fn pair_sums(a: I) -> [i32; 2] = pair_sums(a[0], a[1]);
        fn dot(sums: I, codes: I, inputs: I) -> I = {
            let products = pinned(both!(_mm256_maddubs_epi16, codes, inputs));
            pinned(both!(_mm256_add_epi16, sums, products))
        };
        fn store_unsigned(a: I, bytes: &mut [u8; 2 * LANES]) = {
            // Each four codes become two words of 16-bit numbers: the even codes, and then the odd ones.
            let even_then_odd = _mm_setr_epi8(0, -1, 8, -1, 4, -1, 12, -1, -1, -1, -1, -1, -1, -1, -1, -1);
            let fours = both!(|h| _mm256_shuffle_epi8(a[h], _mm256_broadcastsi128_si256(even_then_odd)));
            let in_order = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_unpacklo_epi64(fours[0], fours[1]));
            _mm256_storeu_si256(bytes.as_mut_ptr().cast(), in_order)
        };
        fn widen(signed: I, word: usize) -> I = both!(|h| {
            let in_high_bytes = if word == 0 { _mm256_slli_epi16::<8>(signed[h]) } else { signed[h] };
            _mm256_srai_epi16::<8>(in_high_bytes)
        });
        fn dot_full(sums: I, unsigned: I, signed: I) -> I = both!(|h| {
            pinned_half(_mm256_add_epi32(sums[h], _mm256_madd_epi16(unsigned[h], signed[h])))
        });
        fn total(sums: I) -> I = both!(|h| _mm256_madd_epi16(sums[h], _mm256_set1_epi16(1)));
        fn integer_scales(bytes: I, zero: i32) -> F = both!(|h| {
            let twice = _mm256_blend_epi16::<0xaa>(bytes[h], _mm256_slli_epi32::<16>(bytes[h]));
            _mm256_castsi256_ps(_mm256_sub_epi16(twice, _mm256_set1_epi16(zero as i16)))
        });
        fn scale_and_add(sums: [I; 2], scales: [F; 2]) -> F = both!(|h| {
            let products = both!(|part| _mm256_madd_epi16(sums[part][h], _mm256_castps_si256(scales[part][h])));
            _mm256_cvtepi32_ps(_mm256_add_epi32(products[0], products[1]))
        });
        fn dot_signs(sums: I, magnitudes: I, weights: I, signs: I) -> I = {
            let pairs = pinned(both!(_mm256_maddubs_epi16, magnitudes, weights));
            let products = pinned(both!(_mm256_madd_epi16, pairs, signs));
            pinned(both!(_mm256_add_epi32, sums, products))
        };
    }
}
