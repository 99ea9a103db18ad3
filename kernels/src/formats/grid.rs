//! IQ1, IQ2 and IQ3, whose blocks hold indices into a *grid*: a table of runs of 8 or 4 magnitudes.
//!
//! Parsing looks the runs up, and gives each weight a code of 3 or 4 bits: its magnitude's index, and a sign above
//! that. So the kernels run these formats as they do the others, with nothing lost.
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

/// −1, 0 and 1, in eighths above a zero of 32. Each is raised by an eighth, or lowered by one if its sign bit is set.
pub(super) const IQ1_LEVELS: [u8; 16] = [25, 33, 41, 32, 23, 31, 39, 32, 32, 32, 32, 32, 32, 32, 32, 32];
pub(super) const IQ2_LEVELS: [u8; 16] = signed(128, &[8, 25, 43, 0]);
/// Half of the grid's own magnitudes.
pub(super) const IQ3_XXS_LEVELS: [u8; 16] = signed(32, &[2, 6, 10, 14, 18, 22, 26, 31]);
pub(super) const IQ3_S_LEVELS: [u8; 16] = signed(32, &[1, 3, 5, 7, 9, 11, 13, 15]);

/// The levels of these magnitudes, and then of their negatives.
const fn signed(zero: u8, magnitudes: &[u8]) -> [u8; 16] {
    let mut levels = [zero; 16];
    let mut index = 0;
    while index < magnitudes.len() {
        levels[index] = zero + magnitudes[index];
        levels[magnitudes.len() + index] = zero - magnitudes[index];
        index += 1;
    }
    levels
}

/// Adds an eighth sign bit to the low seven, such that an even number of them is set.
fn with_parity(bits: usize) -> usize {
    bits & 127 | ((bits & 127).count_ones() as usize & 1) << 7
}

/// What a block stores for eight consecutive weights.
struct Run {
    /// Where the magnitudes of the first four, and of the last four, are in [`GRIDS`].
    halves: [usize; 2],
    /// A bit for each weight.
    signs: usize,
    /// The stored scale `s`, which means `2s + 1`.
    scale: usize,
}

/// Takes apart one block of a format that has a grid.
pub(super) fn parse(block: &mut Block, format: Format, raw: &[u8]) {
    // Reads item `index` of an array of `bits`-wide fields that begins at byte `start`.
    let field = |start: usize, bits: usize, index: usize| {
        let byte = start + index * bits / 8;
        let shift = index * bits % 8;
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
        // Four runs make a group of 32 weights.
        let group = run / 4;
        let member = run % 4;
        let Run { halves, signs, scale } = match format {
            Format::IQ1_S => {
                let head = field(34, 16, group);
                let index = field(2, 8, run) | (head >> (3 * member) & 7) << 8;
                Run { halves: eight(IQ1, index), signs: 255 * (head >> 15), scale: head >> 12 & 7 }
            }
            Format::IQ1_M => {
                let high = field(32, 4, run);
                let index = field(0, 8, run) | (high & 7) << 8;
                let scale = field(48, 16, run / 8) >> (3 * (run / 2 % 4)) & 7;
                Run { halves: eight(IQ1, index), signs: 255 * (high >> 3), scale }
            }
            Format::IQ2_XXS => {
                let head = field(2, 32, 2 * group + 1);
                let index = field(2, 8, 8 * group + member);
                Run { halves: eight(IQ2_XXS, index), signs: with_parity(head >> (7 * member)), scale: head >> 28 }
            }
            Format::IQ2_XS => {
                let word = field(2, 16, run);
                Run { halves: eight(IQ2_XS, word & 511), signs: with_parity(word >> 9), scale: field(66, 4, run / 2) }
            }
            Format::IQ2_S => {
                let index = field(2, 8, run) | field(66, 2, run) << 8;
                Run { halves: eight(IQ2_S, index), signs: field(34, 8, run), scale: field(74, 4, run / 2) }
            }
            Format::IQ3_XXS => {
                let head = field(66, 32, group);
                let halves = [2 * run, 2 * run + 1].map(|half| IQ3_XXS + 4 * field(2, 8, half));
                Run { halves, signs: with_parity(head >> (7 * member)), scale: head >> 28 }
            }
            // Only IQ3_S is left.
            _ => {
                let four = |half| IQ3_S + 4 * (field(2, 8, half) | field(66, 1, half) << 8);
                Run { halves: [2 * run, 2 * run + 1].map(four), signs: field(74, 8, run), scale: field(106, 4, group) }
            }
        };
        let sign_bit = if matches!(format, Format::IQ3_XXS | Format::IQ3_S) { 3 } else { 2 };
        *codes = std::array::from_fn(|at| GRIDS[halves[at / 4] + at % 4] | (signs as u8 >> at & 1) << sign_bit);
        block.scales[run / 2] = 2 * scale as u8 + 1;
    }
}
