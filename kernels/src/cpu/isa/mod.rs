//! The instruction sets, and choosing one at run time.
//!
//! A vector always has 16 lanes: one AVX-512 register, two of AVX2, four of NEON, or an array. So weights are packed the
//! same way for all of them, sums have the same order, and all give the same bits.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(test)]
mod amx_model;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
mod simd;
#[cfg(any(test, target_arch = "x86_64"))]
pub(crate) mod tile_registers;

use std::fmt;

#[cfg(test)]
pub(crate) use amx_model::AmxModel;
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::I8mm;
pub(crate) use scalar::Scalar;
pub(crate) use simd::Simd;

/// Lanes in a vector.
pub(crate) const LANES: usize = 16;

/// An instruction set that this processor has. Only detection makes one, so holding it proves that it is safe to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    pub(crate) vectors: Vectors,
    pub(crate) matrix_unit: Option<MatrixUnit>,
}

/// The instructions behind [`Simd`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vectors {
    Scalar(Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    Dotprod(neon::Neon<true>),
}

/// Instructions that multiply whole matrices. They serve only quantized matmuls of many tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MatrixUnit {
    #[cfg(target_arch = "x86_64")]
    Amx(amx::Amx),
    #[cfg(test)]
    AmxModel,
    #[cfg(target_arch = "aarch64")]
    I8mm(I8mm),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] value of `$isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa.vectors {
            $crate::cpu::isa::Vectors::Scalar($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Vectors::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::isa::Vectors::Avx512($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::isa::Vectors::Neon($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::isa::Vectors::Dotprod($simd) => $body,
        }
    };
}

/// Like [`with_simd`], and compiles `$body` for that instruction set.
macro_rules! vectorized {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::cpu::isa::with_simd!($isa, |$simd| $simd.vectorize(
            #[inline(always)]
            || $body
        ))
    };
}

/// Repeats `$body` for each `$index` below `$count`, at most 8, so that what depends on the index is a constant.
macro_rules! unroll {
    ($index:ident < $count:expr => $body:block) => {
        unroll!(@ $index, $count, $body, 0 1 2 3 4 5 6 7)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {{$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body
        }
    )*}};
}

/// Defines methods whose bodies are intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) $(-> $result)? {
            // SAFETY: `self` exists only where the processor has the instructions, and each load or store is
            // unaligned and exactly covers the array that it is given.
            unsafe { $body }
        }
    )*};
}

use intrinsics;
pub(crate) use {unroll, vectorized, with_simd};

impl Isa {
    fn of(vectors: Vectors) -> Isa {
        Isa { vectors, matrix_unit: None }
    }

    /// The instruction sets that this processor has and that may be chosen unasked, the fastest last.
    pub(super) fn automatic() -> impl Iterator<Item = Isa> {
        let detected = [
            Some(Isa::of(Vectors::Scalar(Scalar))),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Vectors::Avx2).map(Isa::of),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Vectors::Avx512).map(Isa::of),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Vectors::Neon).map(Isa::of),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Vectors::Dotprod).map(Isa::of),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().zip(I8mm::detect()).map(|(vectors, unit)| Isa {
                vectors: Vectors::Dotprod(vectors),
                matrix_unit: Some(MatrixUnit::I8mm(unit)),
            }),
        ];
        detected.into_iter().flatten()
    }

    /// The instruction sets that this processor has, scalar code first. Tests get the model of AMX too.
    pub fn available() -> Vec<Isa> {
        let on_request: [Option<Isa>; _] = [
            // It joins the automatic ones once its tests have passed on real AMX.
            #[cfg(target_arch = "x86_64")]
            amx::Amx::detect()
                .map(|unit| Isa { vectors: Vectors::Avx512(unit.vectors), matrix_unit: Some(MatrixUnit::Amx(unit)) }),
            #[cfg(test)]
            Some(Isa { vectors: Vectors::Scalar(Scalar), matrix_unit: Some(MatrixUnit::AmxModel) }),
        ];
        Isa::automatic().chain(on_request.into_iter().flatten()).collect()
    }

    /// The one that is used unless another is asked for.
    pub fn best() -> Isa {
        Isa::automatic().last().expect("scalar code runs anywhere")
    }

    /// What `TALLOW_ISA` calls it.
    pub fn name(self) -> &'static str {
        match self.matrix_unit {
            None => with_simd!(self, |simd| simd.name()),
            #[cfg(target_arch = "x86_64")]
            Some(MatrixUnit::Amx(_)) => "amx",
            #[cfg(test)]
            Some(MatrixUnit::AmxModel) => "amx-model",
            #[cfg(target_arch = "aarch64")]
            Some(MatrixUnit::I8mm(_)) => "i8mm",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
