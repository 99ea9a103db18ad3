//! IQ1, IQ2 and IQ3, whose blocks hold indices into a *grid*: a table of runs of 8 or 4 magnitudes.
//!
//! Parsing looks the runs up, and leaves each weight a code of 3 or 4 bits: its magnitude's index, and a sign above that.
//! So the kernels run these formats as they do the others, with nothing lost.
//!
//! The grids are part of the formats, as ggml (MIT) defines them. `tests/oracles/block_formats.py` writes `grids.bin`
//! from the `gguf` package, with a byte for each magnitude's index.

use super::{Block, Format};

const GRIDS: &[u8] = include_bytes!("grids.bin");

/// Where each grid starts.
const IQ1: usize = 0;
const IQ2_XXS: usize = IQ1 + 2048 * 8;
const IQ2_XS: usize = IQ2_XXS + 256 * 8;
const IQ2_S: usize = IQ2_XS + 512 * 8;
const IQ3_XXS: usize = IQ2_S + 1024 * 8;
const IQ3_S: usize = IQ3_XXS + 256 * 4;

/// In eighths: −1, 0 and 1, shifted up by one eighth, or with the sign down.
pub(super) const IQ1_LEVELS: [u8; 16] = [25, 33, 41, 32, 23, 31, 39, 32, 32, 32, 32, 32, 32, 32, 32, 32];
pub(super) const IQ2_LEVELS: [u8; 16] = signed(128, &[8, 25, 43, 0]);
/// Half of the grid's own magnitudes.
pub(super) const IQ3_XXS_LEVELS: [u8; 16] = signed(32, &[2, 6, 10, 14, 18, 22, 26, 31]);
pub(super) const IQ3_S_LEVELS: [u8; 16] = signed(32, &[1, 3, 5, 7, 9, 11, 13, 15]);

const fn signed(zero: u8, magnitudes: &[u8]) -> [u8; 16] {
    let (mut levels, mut index) = ([zero; 16], 0);
    while index < magnitudes.len() {
        (levels[index], levels[magnitudes.len() + index]) = (zero + magnitudes[index], zero - magnitudes[index]);
        index += 1;
    }
    levels
}

/// Eight signs from seven: an even number of them is set.
fn with_parity(bits: usize) -> usize {
    bits & 127 | ((bits & 127).count_ones() as usize & 1) << 7
}

pub(super) fn parse(block: &mut Block, format: Format, raw: &[u8]) {
    // Field `index` of those of `bits` bits that begin at byte `start`.
    let field = |start: usize, bits: usize, index: usize| {
        let (byte, shift) = (start + index * bits / 8, index * bits % 8);
        let word = raw[byte..]
            .iter()
            .take((shift + bits).div_ceil(8))
            .rev()
            .fold(0, |word, &byte| word << 8 | u64::from(byte));
        (word >> shift & ((1 << bits) - 1)) as usize
    };
    let eight = |grid: usize, index: usize| [grid + 8 * index, grid + 8 * index + 4];
    block.d = match format {
        Format::IQ1_M => (0..4).map(|part| field(48, 4, 4 * part + 3) << (4 * part)).sum(),
        _ => field(0, 16, 0),
    } as u16;
    for (run, codes) in block.codes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        let (group, member) = (run / 4, run % 4);
        // Where each half of the run is in the grids, the run's signs, and its scale.
        let (halves, signs, scale) = match format {
            Format::IQ1_S => {
                let head = field(34, 16, group);
                (eight(IQ1, field(2, 8, run) | (head >> (3 * member) & 7) << 8), 255 * (head >> 15), head >> 12 & 7)
            }
            Format::IQ1_M => {
                let (high, scales) = (field(32, 4, run), field(48, 16, run / 8));
                (eight(IQ1, field(0, 8, run) | (high & 7) << 8), 255 * (high >> 3), scales >> (3 * (run / 2 % 4)) & 7)
            }
            Format::IQ2_XXS => {
                let head = field(2, 32, 2 * group + 1);
                (eight(IQ2_XXS, field(2, 8, 8 * group + member)), with_parity(head >> (7 * member)), head >> 28)
            }
            Format::IQ2_XS => {
                let word = field(2, 16, run);
                (eight(IQ2_XS, word & 511), with_parity(word >> 9), field(66, 4, run / 2))
            }
            Format::IQ2_S => {
                (eight(IQ2_S, field(2, 8, run) | field(66, 2, run) << 8), field(34, 8, run), field(74, 4, run / 2))
            }
            Format::IQ3_XXS => {
                let (head, four) = (field(66, 32, group), |half| IQ3_XXS + 4 * field(2, 8, half));
                ([2 * run, 2 * run + 1].map(four), with_parity(head >> (7 * member)), head >> 28)
            }
            _ => {
                let four = |half| IQ3_S + 4 * (field(2, 8, half) | field(66, 1, half) << 8);
                ([2 * run, 2 * run + 1].map(four), field(74, 8, run), field(106, 4, group))
            }
        };
        let sign_bit = if matches!(format, Format::IQ3_XXS | Format::IQ3_S) { 3 } else { 2 };
        *codes = std::array::from_fn(|at| GRIDS[halves[at / 4] + at % 4] | (signs as u8 >> at & 1) << sign_bit);
        block.scales[run / 2] = 2 * scale as u8 + 1;
    }
}
