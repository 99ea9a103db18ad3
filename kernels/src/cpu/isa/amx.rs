//! Intel's AMX. Stable Rust has no intrinsics for it, so each instruction is assembly.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;

use super::avx512::Avx512;
use super::tile_registers::{TileConfig, TileRegisters, TileUnit};

/// Proof that the processor has AMX's integer instructions, and that the system lets this process use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Amx {
    pub vectors: Avx512,
    proof: (),
}

impl Amx {
    pub fn detect() -> Option<Amx> {
        const TILE_AND_INT8: u32 = 0b11 << 24;
        // Any processor with AVX-512 has this leaf.
        let vectors = Avx512::detect()?;
        let present = __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8;
        (present && ask_for_tile_data()).then_some(Amx { vectors, proof: () })
    }
}

/// Linux kills a process that uses tile registers without having asked. The answer holds for all its threads.
#[cfg(target_os = "linux")]
fn ask_for_tile_data() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this call takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

/// Other systems need no asking, and say in XCR0 whether they save the registers.
#[cfg(not(target_os = "linux"))]
fn ask_for_tile_data() -> bool {
    const TILE_CONFIG_AND_DATA: u64 = 0b11 << 17;
    // SAFETY: AVX-512 has been detected, which implies `xgetbv`.
    unsafe { std::arch::x86_64::_xgetbv(0) & TILE_CONFIG_AND_DATA == TILE_CONFIG_AND_DATA }
}

impl TileUnit for Amx {
    #[inline(always)]
    fn configure(self, config: &'static TileConfig) -> impl TileRegisters {
        // SAFETY: `self` exists only where the instruction may run, and it reads the 64 bytes of `config`.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack, preserves_flags)) };
        Configured { config, this_thread: PhantomData }
    }
}

/// The compiler never uses tile registers, so they keep their contents from one block of assembly to the next.
struct Configured {
    config: &'static TileConfig,
    /// The configuration belongs to a thread, so this is not `Send`.
    this_thread: PhantomData<*const ()>,
}

impl TileRegisters for Configured {
    #[inline(always)]
    fn zero<const TILE: usize>(&mut self) {
        // SAFETY: the registers are configured, and the instruction touches nothing else.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn load<const TILE: usize>(&mut self, bytes: &[u8], stride: usize) {
        let start = bytes[..self.config.span(TILE, stride)].as_ptr();
        // SAFETY: the registers are configured, and all that the instruction reads is in the slice above.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}]",
                const TILE,
                in(reg) start,
                in(reg) stride,
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store<const TILE: usize>(&mut self, bytes: &mut [u8], stride: usize) {
        let start = bytes[..self.config.span(TILE, stride)].as_mut_ptr();
        // SAFETY: the registers are configured, and all that the instruction writes is in the slice above.
        unsafe {
            asm!(
                "tilestored [{} + {}], tmm{}",
                in(reg) start,
                in(reg) stride,
                const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn dot<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: the registers are configured, and the instruction touches nothing else.
        unsafe {
            asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nomem, nostack, preserves_flags));
        }
    }
}

impl Drop for Configured {
    /// Released registers need not be saved when the system switches threads.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the instruction touches only the tile registers.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
