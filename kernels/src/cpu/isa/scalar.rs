//! Plain Rust: the definition of each vector operation, and the path for processors without another.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scalar;

fn fold(mut lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = join(lanes[lane], lanes[lane + half]);
        }
    }
    lanes[0]
}

fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Defines methods that are never inlined. With every lane inlined, unrolled tiles would take minutes to compile.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: $kind),*) $(-> $result)? {
            $body
        }
    )*};
}

type F = [f32; LANES];
type I = [i32; LANES];

impl Simd for Scalar {
    type F = F;
    type I = I;

    // The same tiles as AVX-512, so that they are tested on every machine.
    const MANY_REGISTERS: bool = true;

    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        fn name() -> &'static str = "scalar";
        fn splat(value: f32) -> F = [value; LANES];
        fn load(values: &F) -> F = *values;
        fn store(a: F, values: &mut F) = *values = a;
        fn load_f16(bytes: &[u8; 32]) -> F = from_fn(|i| f16::from_le_bytes([bytes[2 * i], bytes[2 * i + 1]]).to_f32());
        fn load_bf16(bytes: &[u8; 32]) -> F = from_fn(|i| f32::from_le_bytes([0, 0, bytes[2 * i], bytes[2 * i + 1]]));
        fn store_f16(a: F, bits: &mut [u16; LANES]) = *bits = a.map(|lane| f16::from_f32(lane).to_bits());
        fn add(a: F, b: F) -> F = from_fn(|i| a[i] + b[i]);
        fn sub(a: F, b: F) -> F = from_fn(|i| a[i] - b[i]);
        fn mul(a: F, b: F) -> F = from_fn(|i| a[i] * b[i]);
        fn div(a: F, b: F) -> F = from_fn(|i| a[i] / b[i]);
        fn fma(a: F, b: F, c: F) -> F = from_fn(|i| a[i].mul_add(b[i], c[i]));
        fn max(a: F, b: F) -> F = from_fn(|i| greater(a[i], b[i]));
        fn min(a: F, b: F) -> F = from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] });
        fn sum(a: F) -> f32 = fold(a, |a, b| a + b);
        fn greatest(a: F) -> f32 = fold(a, greater);
        fn float(a: I) -> F = a.map(|lane| lane as f32);
        fn round(a: F) -> I = a.map(|lane| lane.round_ties_even() as i32);
        fn bits(a: F) -> I = bytemuck::cast(a);
        fn with_bits(a: I) -> F = bytemuck::cast(a);
        fn splat_word(value: i32) -> I = [value; LANES];
        fn load_words(bytes: &[u8; 64]) -> I = bytemuck::cast(*bytes);
        fn store_words(a: I, bytes: &mut [u8; 64]) = *bytes = bytemuck::cast(a);
        fn load_bytes(bytes: &[u8; LANES]) -> I = bytes.map(i32::from);
        fn store_bytes(a: I, bytes: &mut [u8; LANES]) = *bytes = a.map(|lane| lane as u8);
        fn add_words(a: I, b: I) -> I = from_fn(|i| a[i].wrapping_add(b[i]));
        fn and(a: I, b: I) -> I = from_fn(|i| a[i] & b[i]);
        fn or(a: I, b: I) -> I = from_fn(|i| a[i] | b[i]);
        fn xor(a: I, b: I) -> I = from_fn(|i| a[i] ^ b[i]);
        fn shl(a: I, bits: usize) -> I = a.map(|lane| lane << bits);
        fn shr(a: I, bits: usize) -> I = a.map(|lane| (lane as u32 >> bits) as i32);
        fn lookup(table: &[u8; 16], a: I) -> I =
            bytemuck::cast(bytemuck::cast::<I, [u8; 64]>(a).map(|code| table[usize::from(code)]));
        fn pair_sums(a: I) -> [i32; 2] = [0, 2].map(|first| {
            a.chunks(4).fold(0, |sum: i32, four| sum.wrapping_add(four[first]).wrapping_add(four[first + 1]))
        });
        fn dot(sums: I, codes: I, inputs: I) -> I = {
            let codes: [u8; 64] = bytemuck::cast(codes);
            let inputs: [i8; 64] = bytemuck::cast(inputs);
            let products: [i16; 64] = from_fn(|i| i16::from(codes[i]) * i16::from(inputs[i]));
            from_fn(|i| products[4 * i..][..4].iter().fold(sums[i], |sum, &product| sum.wrapping_add(product.into())))
        };
    }
}
