//! ARM's NEON, with or without the dot-product extension. A vector is four registers.
//!
//! Its byte products are signed on both sides, so codes that use all 8 bits are centred on zero. Without `sdot`, a dot
//! product takes four instructions: two widening multiplications, and two additions of neighbours.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{LANES, Simd, intrinsics};

/// Proof that the processor has NEON, and with `DOTPROD` that it has `sdot` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Neon<const DOTPROD: bool>(());

impl<const DOTPROD: bool> Neon<DOTPROD> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon") && (!DOTPROD || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Neon(()))
    }
}

/// Proof that the processor has `smmla`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct I8mm(());

impl I8mm {
    pub fn detect() -> Option<I8mm> {
        is_aarch64_feature_detected!("i8mm").then_some(I8mm(()))
    }
}

/// Does an operation on each register of a vector.
macro_rules! each {
    ($op:expr, $($vector:ident),*) => {
        [$op($($vector[0]),*), $op($($vector[1]),*), $op($($vector[2]),*), $op($($vector[3]),*)]
    };
    (|$quarter:ident| $body:expr) => {
        [{ let $quarter = 0; $body }, { let $quarter = 1; $body }, { let $quarter = 2; $body }, { let $quarter = 3; $body }]
    };
}

/// Folds the 16 lanes of `$vector` into one, by halves.
macro_rules! fold {
    ($op:ident, $vector:ident) => {{
        let four = $op($op($vector[0], $vector[2]), $op($vector[1], $vector[3]));
        let two = $op(four, vextq_f32::<2>(four, four));
        vgetq_lane_f32::<0>($op(two, vdupq_laneq_f32::<1>(two)))
    }};
}

/// `fmax` would give NaN if either is NaN. This gives `b` then, as x86 does.
#[target_feature(enable = "neon")]
#[inline]
fn greater(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vbslq_f32(vcgtq_f32(a, b), a, b)
}

#[target_feature(enable = "neon")]
#[inline]
fn lesser(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vbslq_f32(vcltq_f32(a, b), a, b)
}

/// The lowest byte of each lane.
#[target_feature(enable = "neon")]
#[inline]
fn lowest_bytes(a: I) -> uint8x16_t {
    let first = vuzp1q_u16(vreinterpretq_u16_s32(a[0]), vreinterpretq_u16_s32(a[1]));
    let second = vuzp1q_u16(vreinterpretq_u16_s32(a[2]), vreinterpretq_u16_s32(a[3]));
    vuzp1q_u8(vreinterpretq_u8_u16(first), vreinterpretq_u8_u16(second))
}

/// What `sdot` does. Two products fit in 16 bits, since no activation, key or value is ever rounded to −128.
#[target_feature(enable = "neon")]
#[inline]
fn dot_by_widening(sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    let a = vreinterpretq_s8_s32(a);
    let b = vreinterpretq_s8_s32(b);
    let low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    let high = vmull_high_s8(a, b);
    vpadalq_s16(sums, vpaddq_s16(low, high))
}

/// Stable Rust has no intrinsic for this instruction.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is dotprod's, and touches only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.16b",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Like [`sdot`], with word `WORD` of `b` in every lane. It is not marked `pure`, so that a tile keeps the order of its
/// source. The compiler would otherwise load more weights ahead than it has registers for.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot_by_element<const WORD: usize>(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is dotprod's, and touches only these registers.
    unsafe {
        asm!(
            "sdot {sums:v}.4s, {a:v}.16b, {b:v}.4b[{word}]",
            sums = inout(vreg) sums,
            a = in(vreg) a,
            b = in(vreg) b,
            word = const WORD,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

type F = [float32x4_t; 4];
type I = [int32x4_t; 4];

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    type F = F;
    type I = I;

    const MANY_REGISTERS: bool = false;
    // Their integer sums and float totals take half of the 32 registers.
    const UNPACKED_TILE_TOKENS: usize = 2;
    const SIGNED_ONLY: bool = true;

    fn name(self) -> &'static str {
        if DOTPROD { "dotprod" } else { "neon" }
    }

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon")]
        fn with_neon<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "neon,dotprod")]
        fn with_dotprod<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only where the processor has these.
        unsafe { if const { DOTPROD } { with_dotprod(work) } else { with_neon(work) } }
    }

    intrinsics! {
        fn splat(value: f32) -> F = [vdupq_n_f32(value); 4];
        fn load(values: &[f32; LANES]) -> F = each!(|q| vld1q_f32(values.as_ptr().add(4 * q)));
        fn store(a: F, values: &mut [f32; LANES]) = _ = each!(|q| vst1q_f32(values.as_mut_ptr().add(4 * q), a[q]));
        fn load_f16(bytes: &[u8; 32]) -> F =
            each!(|q| vcvt_f32_f16(transmute::<uint8x8_t, float16x4_t>(vld1_u8(bytes.as_ptr().add(8 * q)))));
        fn load_bf16(bytes: &[u8; 32]) -> F = each!(|q| {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(bytes.as_ptr().add(8 * q)))))
        });
        fn store_f16(a: F, bits: &mut [u16; LANES]) = _ = each!(|q| {
            vst1_u16(bits.as_mut_ptr().add(4 * q), transmute::<float16x4_t, uint16x4_t>(vcvt_f16_f32(a[q])))
        });
        fn add(a: F, b: F) -> F = each!(vaddq_f32, a, b);
        fn sub(a: F, b: F) -> F = each!(vsubq_f32, a, b);
        fn mul(a: F, b: F) -> F = each!(vmulq_f32, a, b);
        fn div(a: F, b: F) -> F = each!(vdivq_f32, a, b);
        fn fma(a: F, b: F, c: F) -> F = each!(vfmaq_f32, c, a, b);
        fn max(a: F, b: F) -> F = each!(greater, a, b);
        fn min(a: F, b: F) -> F = each!(lesser, a, b);
        fn sum(a: F) -> f32 = fold!(vaddq_f32, a);
        fn greatest(a: F) -> f32 = fold!(greater, a);
        fn float(a: I) -> F = each!(vcvtq_f32_s32, a);
        fn round(a: F) -> I = each!(vcvtnq_s32_f32, a);
        fn bits(a: F) -> I = each!(vreinterpretq_s32_f32, a);
        fn with_bits(a: I) -> F = each!(vreinterpretq_f32_s32, a);
        fn splat_word(value: i32) -> I = [vdupq_n_s32(value); 4];
        fn load_words(bytes: &[u8; 64]) -> I = each!(|q| vreinterpretq_s32_u8(vld1q_u8(bytes.as_ptr().add(16 * q))));
        fn store_words(a: I, bytes: &mut [u8; 64]) =
            _ = each!(|q| vst1q_u8(bytes.as_mut_ptr().add(16 * q), vreinterpretq_u8_s32(a[q])));
        fn load_bytes(bytes: &[u8; LANES]) -> I = {
            let all = vld1q_u8(bytes.as_ptr());
            let low = vmovl_u8(vget_low_u8(all));
            let high = vmovl_high_u8(all);
            let words =
                [vmovl_u16(vget_low_u16(low)), vmovl_high_u16(low), vmovl_u16(vget_low_u16(high)), vmovl_high_u16(high)];
            each!(vreinterpretq_s32_u32, words)
        };
        fn store_bytes(a: I, bytes: &mut [u8; LANES]) = vst1q_u8(bytes.as_mut_ptr(), lowest_bytes(a));
        fn store_unsigned(a: I, bytes: &mut [u8; 2 * LANES]) =
            vst1q_u8(bytes.as_mut_ptr(), veorq_u8(lowest_bytes(a), vdupq_n_u8(128)));
        fn add_words(a: I, b: I) -> I = each!(vaddq_s32, a, b);
        fn and(a: I, b: I) -> I = each!(vandq_s32, a, b);
        fn or(a: I, b: I) -> I = each!(vorrq_s32, a, b);
        fn xor(a: I, b: I) -> I = each!(veorq_s32, a, b);
        fn shl(a: I, bits: usize) -> I = each!(|q| vshlq_s32(a[q], vdupq_n_s32(bits as i32)));
        fn shr(a: I, bits: usize) -> I =
            each!(|q| vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a[q]), vdupq_n_s32(-(bits as i32)))));
        fn lookup(table: &[u8; 16], a: I) -> I =
            each!(|q| vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(a[q]))));
        fn pair_sums(a: I) -> [i32; 2] = {
            let four = vaddq_s32(vaddq_s32(a[0], a[1]), vaddq_s32(a[2], a[3]));
            let two = vpaddq_s32(four, four);
            [vgetq_lane_s32::<0>(two), vgetq_lane_s32::<1>(two)]
        };
        fn dot(sums: I, codes: I, inputs: I) -> I =
            if const { DOTPROD } { each!(sdot, sums, codes, inputs) } else { each!(dot_by_widening, sums, codes, inputs) };
        fn dot_word(sums: I, codes: I, inputs: &[u8; 16], word: usize) -> I = {
            if const { !DOTPROD } {
                let inputs = [vdupq_n_s32(i32::from_le_bytes(inputs.as_chunks().0[word])); 4];
                return each!(dot_by_widening, sums, codes, inputs);
            }
            let inputs = [vreinterpretq_s32_u8(vld1q_u8(inputs.as_ptr())); 4];
            match word {
                0 => each!(sdot_by_element::<0>, sums, codes, inputs),
                1 => each!(sdot_by_element::<1>, sums, codes, inputs),
                2 => each!(sdot_by_element::<2>, sums, codes, inputs),
                _ => each!(sdot_by_element::<3>, sums, codes, inputs),
            }
        };
    }
}
