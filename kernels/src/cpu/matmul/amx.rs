//! The microkernel for Intel's AMX. Tile registers give the integer sums, and vectors scale them.
//!
//! One instruction multiplies the columns that share a scale, which are a group or half of one:
//!
//! ```text
//! inputs, 16 tokens × 32 bytes   ×   one panel's codes, 8 vectors of 64 bytes   →   sums, 16 tokens × 16 rows
//! ```
//!
//! A *block* is 16 tokens by one panel, over the chunk, and its totals stay in 16 vector registers. Sums reach those
//! only through memory, and reading them straight after they are stored would stall. So while one block scales a
//! group's sums, the next block's sums of that group are computed into their place.
//!
//! The order of sums is that of `tile.rs`, and so are the bits.

use super::super::isa::tile_registers::{TileConfig, TileRegisters, TileShape, TileUnit};
use super::super::isa::{LANES, Simd, unroll};
use super::super::memory::{at, at_mut, prefetch};
use super::STRIP;
use super::input::{GROUP, SCALE, SUM};
use super::matrix_unit::{RECORD_BYTES, TOKEN_BYTES, Unpacked};
use super::packed::{GROUPS, PANELS, Packed, PanelScales};
use super::planes::VECTOR;

/// Tokens in a block.
pub(super) const TOKENS: usize = 16;

/// Bytes in one group of one panel.
const GROUP_BYTES: usize = GROUP * LANES;

/// The stored result of one instruction: a vector for each token.
type Sums = [[u8; VECTOR]; TOKENS];

/// Registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 codes. They are not renamed, so products take them in turn.
const fn config(columns: usize) -> TileConfig {
    let sums = TileShape { rows: TOKENS, row_bytes: VECTOR };
    let inputs = TileShape { rows: TOKENS, row_bytes: columns };
    let codes = TileShape { rows: columns / 4, row_bytes: VECTOR };
    TileConfig::new([sums, sums, sums, sums, inputs, inputs, codes, codes])
}

/// Adds a chunk's products to `out`, which has a multiple of 16 tokens.
#[inline(never)]
pub(super) fn multiply<S: Simd, U: TileUnit, const FORMAT: usize>(
    simd: S,
    unit: U,
    chunk: Unpacked,
    x: &[u8],
    out: &mut [[f32; STRIP]],
) {
    let (codes, sums) = chunk.scratch.split_at_mut(PANELS * GROUPS * GROUP_BYTES);
    let sums = at_mut(sums.as_chunks_mut().0.as_chunks_mut().0, 0);
    let registers = unit.configure(const { &config(GROUP / Packed::<FORMAT>::HALVES) });
    simd.vectorize(
        #[inline(always)]
        || {
            centre(simd, chunk.codes, chunk.offset, codes);
            let groups = chunk.groups.min(GROUPS);
            Blocks::<S, _, FORMAT> { simd, registers, codes, groups, sums }.run(chunk.scales, x.as_chunks().0, out);
        },
    );
}

/// Writes each code minus `offset` as a signed byte, so that a sum needs no seed.
#[inline(always)]
fn centre<S: Simd>(simd: S, codes: &[u8], offset: i32, centred: &mut [u8]) {
    // No code is 128 or more above its offset, so this addition carries into no other byte.
    let raise = simd.splat_word((128 - offset).wrapping_mul(0x0101_0101));
    let top_bits = simd.splat_word(0x8080_8080_u32 as i32);
    for (from, to) in codes.as_chunks().0.iter().zip(centred.as_chunks_mut().0) {
        simd.store_words(simd.xor(simd.add_words(simd.load_words(from), raise), top_bits), to);
    }
}

/// The records of a block's tokens.
type Records = [u8; TOKENS * TOKEN_BYTES];

struct Blocks<'a, S, R, const FORMAT: usize> {
    simd: S,
    registers: R,
    /// `[panel][group][vector]`, centred.
    codes: &'a [u8],
    groups: usize,
    /// For each group, or each half of one, the sums that wait to be scaled.
    sums: &'a mut [Sums; 2 * GROUPS],
}

impl<S: Simd, R: TileRegisters, const FORMAT: usize> Blocks<'_, S, R, FORMAT> {
    const HALVES: usize = Packed::<FORMAT>::HALVES;

    #[inline(always)]
    fn run(mut self, scales: &[PanelScales; PANELS], x: &[Records], out: &mut [[f32; STRIP]]) {
        let simd = self.simd;
        let out: &mut [[_; TOKENS]] = out.as_chunks_mut().0;
        let blocks = out.len() * PANELS;
        for group in 0..self.groups {
            self.compute_sums(&x[0], 0, group);
        }
        for block in 0..blocks {
            let panel = block % PANELS;
            let records = &x[block / PANELS];
            let out = &mut out[block / PANELS];
            let mut totals = [simd.splat(0.0); TOKENS];
            if const { !Packed::<FORMAT>::INTEGER_SCALES } {
                for (total, out) in totals.iter_mut().zip(&*out) {
                    *total = simd.load(at(out, panel * LANES));
                }
            }
            for group in 0..self.groups {
                self.add_group(&scales[panel], records, group, &mut totals);
                let next = block + 1;
                if next < blocks {
                    self.compute_sums(&x[next / PANELS], next % PANELS, group);
                }
                // A large batch's inputs outgrow the cache, so the first panel asks for those of the next tokens.
                if panel == 0 {
                    let share = size_of::<Records>() / GROUPS;
                    let start = size_of::<Records>() + group * share;
                    (0..share).step_by(64).for_each(|line| prefetch(records.as_ptr(), start + line));
                }
            }
            for (&total, out) in totals.iter().zip(out) {
                let out = at_mut(out, panel * LANES);
                if const { Packed::<FORMAT>::INTEGER_SCALES } {
                    simd.store(simd.fma(total, simd.load(&scales[panel].d), simd.load(out)), out);
                } else {
                    simd.store(total, out);
                }
            }
        }
    }

    /// Multiplies one group of a panel by that group of 16 tokens, and stores the sums.
    #[inline(always)]
    fn compute_sums(&mut self, records: &Records, panel: usize, group: usize) {
        unroll!(half < Self::HALVES => {
            let columns = half * GROUP / Self::HALVES;
            let inputs = &records[group * RECORD_BYTES + columns..];
            let codes = &self.codes[(panel * GROUPS + group) * GROUP_BYTES + columns * LANES..];
            let index = group * Self::HALVES + half;
            let sums = &mut self.sums[index];
            match index % 4 {
                0 => product::<R, 0, 4, 6>(&mut self.registers, inputs, codes, sums),
                1 => product::<R, 1, 5, 7>(&mut self.registers, inputs, codes, sums),
                2 => product::<R, 2, 4, 6>(&mut self.registers, inputs, codes, sums),
                _ => product::<R, 3, 5, 7>(&mut self.registers, inputs, codes, sums),
            }
        });
    }

    /// Scales a group's stored sums, and adds them to each token's total.
    #[inline(always)]
    fn add_group(&self, scales: &PanelScales, records: &Records, group: usize, totals: &mut [S::F; TOKENS]) {
        let simd = self.simd;
        let first = group * Self::HALVES;
        for (token, total) in totals.iter_mut().enumerate() {
            let trailer = token * TOKEN_BYTES + group * RECORD_BYTES + GROUP;
            let input_scale = simd.splat(f32::from_le_bytes(*at(records, trailer + SCALE)));
            if const { Packed::<FORMAT>::INTEGER_SCALES } {
                let sums = [simd.load_words(&self.sums[first][token]), simd.load_words(&self.sums[first + 1][token])];
                let integer_scales = [simd.load(&scales.scales[first]), simd.load(&scales.scales[first + 1])];
                *total = simd.fma(simd.scale_and_add(sums, integer_scales), input_scale, *total);
                continue;
            }
            unroll!(half < Self::HALVES => {
                let sum = simd.float(simd.load_words(&self.sums[first + half][token]));
                let scale = simd.mul(simd.load(&scales.scales[first + half]), input_scale);
                *total = simd.accumulate(sum, scale, *total);
                if const { Packed::<FORMAT>::CODING.has_min } {
                    let negated_input_sum = simd.splat(f32::from_le_bytes(*at(records, trailer + SUM + 4 * half)));
                    *total = simd.fma(simd.load(&scales.mins[first + half]), negated_input_sum, *total);
                }
            });
        }
    }
}

/// One product, through the tile registers with these numbers.
#[inline(always)]
fn product<R: TileRegisters, const SUMS: usize, const INPUTS: usize, const CODES: usize>(
    registers: &mut R,
    inputs: &[u8],
    codes: &[u8],
    sums: &mut Sums,
) {
    registers.zero::<SUMS>();
    registers.load::<INPUTS>(inputs, TOKEN_BYTES);
    registers.load::<CODES>(codes, VECTOR);
    registers.dot::<SUMS, INPUTS, CODES>();
    registers.store::<SUMS>(sums.as_flattened_mut(), VECTOR);
}
