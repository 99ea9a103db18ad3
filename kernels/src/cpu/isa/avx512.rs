//! AVX-512 with VNNI. A vector is one register, and `vpdpbusd` serves narrow and wide codes alike.

use std::arch::asm;
use std::arch::x86_64::*;

use super::avx2::{Avx2, fold, pair_sums};
use super::{LANES, Simd, intrinsics};

/// Proof that the processor has these instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Avx512> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().and(present.then_some(Avx512(())))
    }
}

/// Folds each of `a` and `b` to half as many 128-bit blocks, by taking the greater of the blocks that `FIRST` and
/// `SECOND` select. Those of `a` come first.
#[target_feature(enable = "avx512f")]
#[inline]
fn fold_blocks<const FIRST: i32, const SECOND: i32>(a: F, b: F) -> F {
    _mm512_max_ps(_mm512_shuffle_f32x4::<FIRST>(a, b), _mm512_shuffle_f32x4::<SECOND>(a, b))
}

/// Folds each of four vectors to one 128-bit block, which still holds that vector's greatest lane.
#[target_feature(enable = "avx512f")]
#[inline]
fn fold_four([a, b, c, d]: [F; 4]) -> F {
    let first = fold_blocks::<0b01_00_01_00, 0b11_10_11_10>(a, b);
    let second = fold_blocks::<0b01_00_01_00, 0b11_10_11_10>(c, d);
    fold_blocks::<0b10_00_10_00, 0b11_01_11_01>(first, second)
}

/// The form of FMA that overwrites its sum. Left alone, the optimizer picks another form, and then copies every sum
/// back in each iteration.
#[target_feature(enable = "avx512f")]
#[inline]
fn fma_in_place(a: F, b: F, mut sum: F) -> F {
    // SAFETY: the instruction is AVX-512F's, and touches only these registers.
    unsafe {
        asm!(
            "vfmadd231ps {sum}, {a}, {b}",
            sum = inout(zmm_reg) sum,
            a = in(zmm_reg) a,
            b = in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

type F = __m512;
type I = __m512i;

impl Simd for Avx512 {
    type F = F;
    type I = I;

    const MANY_REGISTERS: bool = true;

    fn name(self) -> &'static str {
        "avx512"
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where the processor has these.
        unsafe { enabled(work) }
    }

    intrinsics! {
        fn splat(value: f32) -> F = _mm512_set1_ps(value);
        fn load(values: &[f32; LANES]) -> F = _mm512_loadu_ps(values.as_ptr());
        fn store(a: F, values: &mut [f32; LANES]) = _mm512_storeu_ps(values.as_mut_ptr(), a);
        fn load_f16(bytes: &[u8; 32]) -> F = _mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast()));
        fn load_bf16(bytes: &[u8; 32]) -> F = {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        };
        fn store_f16(a: F, bits: &mut [u16; LANES]) =
            _mm256_storeu_si256(bits.as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a));
        fn add(a: F, b: F) -> F = _mm512_add_ps(a, b);
        fn sub(a: F, b: F) -> F = _mm512_sub_ps(a, b);
        fn mul(a: F, b: F) -> F = _mm512_mul_ps(a, b);
        fn div(a: F, b: F) -> F = _mm512_div_ps(a, b);
        fn fma(a: F, b: F, c: F) -> F = _mm512_fmadd_ps(a, b, c);
        fn max(a: F, b: F) -> F = _mm512_max_ps(a, b);
        fn min(a: F, b: F) -> F = _mm512_min_ps(a, b);
        fn sum(a: F) -> f32 =
            fold!(_mm_add_ps, _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)));
        fn greatest(a: F) -> f32 =
            fold!(_mm_max_ps, _mm256_max_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)));
        fn greatest_of_each(vectors: &[[f32; LANES]; 8]) -> F = {
            let [first, last] = vectors.as_ptr().cast::<[[F; 4]; 2]>().read_unaligned();
            let first = fold_four(first);
            let last = fold_four(last);
            let pairs = _mm512_max_ps(_mm512_unpacklo_ps(first, last), _mm512_unpackhi_ps(first, last));
            let each = _mm512_max_ps(pairs, _mm512_permute_ps::<0b01_00_11_10>(pairs));
            _mm512_permutexvar_ps(_mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 0, 4, 8, 12, 1, 5, 9, 13), each)
        };
        fn float(a: I) -> F = _mm512_cvtepi32_ps(a);
        fn round(a: F) -> I = _mm512_cvtps_epi32(a);
        fn bits(a: F) -> I = _mm512_castps_si512(a);
        fn with_bits(a: I) -> F = _mm512_castsi512_ps(a);
        fn splat_word(value: i32) -> I = _mm512_set1_epi32(value);
        fn load_words(bytes: &[u8; 64]) -> I = _mm512_loadu_si512(bytes.as_ptr().cast());
        fn store_words(a: I, bytes: &mut [u8; 64]) = _mm512_storeu_si512(bytes.as_mut_ptr().cast(), a);
        fn load_bytes(bytes: &[u8; LANES]) -> I = _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes.as_ptr().cast()));
        fn store_bytes(a: I, bytes: &mut [u8; LANES]) =
            _mm_storeu_si128(bytes.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(a));
        fn add_words(a: I, b: I) -> I = _mm512_add_epi32(a, b);
        fn and(a: I, b: I) -> I = _mm512_and_si512(a, b);
        fn or(a: I, b: I) -> I = _mm512_or_si512(a, b);
        fn xor(a: I, b: I) -> I = _mm512_xor_si512(a, b);
        fn shl(a: I, bits: usize) -> I = _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32));
        fn shr(a: I, bits: usize) -> I = _mm512_srlv_epi32(a, _mm512_set1_epi32(bits as i32));
        fn lookup(table: &[u8; 16], a: I) -> I =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a);
        fn pair_sums(a: I) -> [i32; 2] = pair_sums(_mm512_castsi512_si256(a), _mm512_extracti64x4_epi64::<1>(a));
        fn accumulate(a: F, b: F, sum: F) -> F = fma_in_place(a, b, sum);
        fn dot(sums: I, codes: I, inputs: I) -> I = _mm512_dpbusd_epi32(sums, codes, inputs);
    }
}
