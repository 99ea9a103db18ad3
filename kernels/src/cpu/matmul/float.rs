//! The kernel of F32, F16 and BF16. A strip is `[column][32 rows]`, in the file's element type.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::super::Isa;
use super::super::fma::{Element, Gemm};
use super::super::isa::{Simd, with_simd};
use super::input::{CHUNK, Input, Prepared};
use super::{Kernel, PIECES, STRIP, Strip, StripMut};
use crate::formats::Format;

/// How far ahead of their use weights are fetched, in bytes.
const PREFETCH_BYTES: usize = 2048;

pub(super) fn bind(isa: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>> {
    with_simd!(isa, |simd| match format {
        Format::F32 => Some(Box::new(Float::<_, f32> { simd, format, cols, element: PhantomData })),
        Format::F16 => Some(Box::new(Float::<_, f16> { simd, format, cols, element: PhantomData })),
        Format::BF16 => Some(Box::new(Float::<_, bf16> { simd, format, cols, element: PhantomData })),
        _ => None,
    })
}

struct Float<S, E> {
    simd: S,
    format: Format,
    cols: usize,
    element: PhantomData<fn() -> E>,
}

impl<S: Simd, E: Element> Kernel for Float<S, E> {
    fn pieces(&self) -> [usize; PIECES] {
        [STRIP * self.cols * E::BYTES, 0, 0, 0, 0]
    }

    fn pack(&self, rows: &[u8], [strip, ..]: &mut StripMut) {
        for (chunk, strip) in strip.chunks_mut(CHUNK * STRIP * E::BYTES).enumerate() {
            for (row, raw) in rows.chunks_exact(self.cols * E::BYTES).enumerate() {
                let values = raw[chunk * CHUNK * E::BYTES..].chunks_exact(E::BYTES);
                for (column, value) in strip.chunks_exact_mut(STRIP * E::BYTES).zip(values) {
                    column[row * E::BYTES..][..E::BYTES].copy_from_slice(value);
                }
            }
        }
    }

    fn row(&self, [strip, ..]: &Strip, row: usize, out: &mut [f32]) {
        for (column, out) in strip.chunks_exact(STRIP * E::BYTES).zip(out.chunks_exact_mut(1)) {
            self.format.dequantize(&column[row * E::BYTES..][..E::BYTES], out);
        }
    }

    fn input(&self, _: usize) -> Input {
        Input::Floats
    }

    fn multiply(&self, [strip, ..]: &Strip, x: Prepared, out: &mut [[f32; STRIP]], _: &mut [f32]) {
        self.simd.vectorize(
            #[inline(always)]
            || {
                for (chunk, weights) in strip.chunks(CHUNK * STRIP * E::BYTES).enumerate() {
                    let x = bytemuck::cast_slice(x.chunk(chunk));
                    let next = weights.as_ptr().wrapping_add(PREFETCH_BYTES);
                    let gemm = Gemm { weights, x, rows: out.len(), out_stride: STRIP, from_zero: false, next };
                    gemm.run::<S, E>(self.simd, out.as_flattened_mut());
                }
            },
        );
    }
}
