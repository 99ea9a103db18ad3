//! Handing an unpacked chunk to the instructions that multiply whole matrices: Intel's AMX, or ARM's i8mm.
//!
//! A unit takes as many tokens as fill its tiles, and `tile.rs` takes the rest. Both have one order of sums, so it
//! changes no bit which of them a token gets.

use super::super::isa::MatrixUnit;
use super::STRIP;
#[cfg(any(test, target_arch = "x86_64"))]
use super::amx;
#[cfg(target_arch = "aarch64")]
use super::i8mm;
use super::input::InputEncoding;
use super::packed::{GROUPS, PANELS, PanelScales};

/// A unit is only ever paired with vectors that take plain inputs.
pub(super) const RECORD_BYTES: usize = InputEncoding::Plain.record_bytes();

/// Bytes from one token's records to the next token's.
pub(super) const TOKEN_BYTES: usize = GROUPS * RECORD_BYTES;

/// One chunk of a strip's weights, a byte to a code.
pub(super) struct Unpacked<'a> {
    /// `[panel][group][vector]`, as `tile.rs` draws them.
    pub codes: &'a [u8],
    /// What must be subtracted from each code.
    pub offset: i32,
    pub scales: &'a [PanelScales; PANELS],
    /// How many groups it has. Only a row's last chunk can have fewer than [`GROUPS`].
    pub groups: usize,
    /// It is at least 32 KiB, aligned to a cache line.
    pub scratch: &'a mut [u8],
}

impl MatrixUnit {
    /// Tokens in one of its tiles.
    pub(super) fn tile_tokens(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            MatrixUnit::Amx(_) => amx::TOKENS,
            #[cfg(test)]
            MatrixUnit::AmxModel => amx::TOKENS,
            #[cfg(target_arch = "aarch64")]
            MatrixUnit::I8mm(_) => i8mm::TOKENS,
        }
    }

    /// Adds a chunk's products with the records `x` to `out`, whose tokens are a whole number of tiles.
    pub(super) fn multiply<const FORMAT: usize>(self, chunk: Unpacked, x: &[u8], out: &mut [[f32; STRIP]]) {
        match self {
            #[cfg(target_arch = "x86_64")]
            MatrixUnit::Amx(unit) => amx::multiply::<_, _, FORMAT>(unit.vectors, unit, chunk, x, out),
            #[cfg(test)]
            MatrixUnit::AmxModel => {
                use super::super::isa::{AmxModel, Scalar};
                amx::multiply::<_, _, FORMAT>(Scalar, AmxModel, chunk, x, out);
            }
            #[cfg(target_arch = "aarch64")]
            MatrixUnit::I8mm(unit) => i8mm::multiply::<FORMAT>(unit, chunk, x, out),
        }
    }
}
