//! The microkernel for ARM's `smmla`, which multiplies 2 tokens by 2 rows over 8 columns: twice the work of an `sdot`.
//!
//! ```text
//! inputs   [token 0: 8 columns][token 1: 8 columns]
//! codes    [row 0: 8 columns][row 1: 8 columns]
//! sums     [token 0 × row 0][token 0 × row 1][token 1 × row 0][token 1 × row 1]
//! ```
//!
//! A tile is two tokens by a whole strip, so its totals take 16 registers. They keep the layout of the sums until the
//! chunk ends, and the scales are laid out to match. The order of sums is that of `tile.rs`, and so are the bits.

#![allow(unconditional_panic, reason = "the lint also sees the copies that `unroll!` switches off")]

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{Pod, Zeroable, cast, pod_read_unaligned};

use super::super::isa::{I8mm, LANES, unroll};
use super::super::memory::{at, prefetch};
use super::STRIP;
use super::input::{GROUP, SCALE, SUM};
use super::matrix_unit::{RECORD_BYTES, TOKEN_BYTES, Unpacked};
use super::packed::{GROUPS, PANELS, Packed};
use super::planes::VECTOR;

/// Tokens in a tile.
pub(super) const TOKENS: usize = 2;

/// Pairs of rows in a panel.
const PAIRS: usize = LANES / 2;

/// The instructions that one group takes for one pair of rows.
const STEPS: usize = GROUP / 8;

/// How many tokens ahead the inputs are prefetched.
const PREFETCH_TOKENS: usize = 4;

/// One group of two rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowPair {
    /// They are centred on zero.
    codes: [int8x16_t; STEPS],
    /// For each half of the group, the two rows' scales and then the same again.
    scales: [float32x4_t; 2],
    mins: [float32x4_t; 2],
}

type Group = [[RowPair; PAIRS]; PANELS];

/// A float for each of a tile's outputs, in the layout of the sums.
type Totals = [[float32x4_t; PAIRS]; PANELS];

/// The two tokens' records of one group.
struct Inputs {
    codes: [int8x16_t; STEPS],
    /// Each token's value is here twice, once for each row of a pair.
    scale: float32x4_t,
    /// For each half of the group, `−scale × Σ inputs`.
    negated_sums: [float32x4_t; 2],
}

/// Adds a chunk's products to `out`, which has an even number of tokens.
#[inline(never)]
pub(super) fn multiply<const FORMAT: usize>(_: I8mm, chunk: Unpacked, x: &[u8], out: &mut [[f32; STRIP]]) {
    // SAFETY: an `I8mm` exists only where the processor has the instructions.
    unsafe { multiply_tiles::<FORMAT>(chunk, x, out) }
}

#[target_feature(enable = "neon,i8mm")]
fn multiply_tiles<const FORMAT: usize>(chunk: Unpacked, x: &[u8], out: &mut [[f32; STRIP]]) {
    let groups: &mut [Group] = bytemuck::cast_slice_mut(&mut chunk.scratch[..chunk.groups * size_of::<Group>()]);
    for (index, group) in groups.iter_mut().enumerate() {
        for (panel, pairs) in group.iter_mut().enumerate() {
            let codes = at(chunk.codes, (panel * GROUPS + index) * GROUP * LANES);
            pair_codes(codes, chunk.offset, pairs);
            for half in 0..Packed::<FORMAT>::HALVES {
                let scale_index = index * Packed::<FORMAT>::HALVES + half;
                for (pair, rows) in pairs.iter_mut().enumerate() {
                    rows.scales[half] = for_both_tokens(&chunk.scales[panel].scales[scale_index], pair);
                    if const { Packed::<FORMAT>::CODING.has_min } {
                        rows.mins[half] = for_both_tokens(&chunk.scales[panel].mins[scale_index], pair);
                    }
                }
            }
        }
    }
    for (x, out) in x.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        if const { Packed::<FORMAT>::INTEGER_SCALES } {
            let mut totals = add_groups::<FORMAT>(groups, x, Zeroable::zeroed());
            let before = load_totals(out);
            unroll!(panel < PANELS => { unroll!(pair < PAIRS => {
                let d = for_both_tokens(&chunk.scales[panel].d, pair);
                totals[panel][pair] = vfmaq_f32(before[panel][pair], totals[panel][pair], d);
            }) });
            store_totals(totals, out);
        } else {
            store_totals(add_groups::<FORMAT>(groups, x, load_totals(out)), out);
        }
    }
}

/// Rearranges one group of a panel from four columns of each row at a time to eight, and subtracts `offset`.
#[target_feature(enable = "neon")]
#[inline]
fn pair_codes(codes: &[u8; GROUP * LANES], offset: i32, pairs: &mut [RowPair; PAIRS]) {
    let offset = vdupq_n_s8(offset as i8);
    for step in 0..STEPS {
        for quarter in 0..4 {
            let four_rows = |vector: usize| pod_read_unaligned(&codes[vector * VECTOR + 16 * quarter..][..16]);
            let first: int32x4_t = four_rows(2 * step);
            let second: int32x4_t = four_rows(2 * step + 1);
            pairs[2 * quarter].codes[step] = vsubq_s8(cast(vzip1q_s32(first, second)), offset);
            pairs[2 * quarter + 1].codes[step] = vsubq_s8(cast(vzip2q_s32(first, second)), offset);
        }
    }
}

/// The values of one pair of a panel's rows, twice.
#[inline(always)]
fn for_both_tokens(rows: &[f32; LANES], pair: usize) -> float32x4_t {
    let values: [f32; 2] = *at(rows, 2 * pair);
    cast([values, values])
}

/// The low halves of two registers, and then their high halves.
#[target_feature(enable = "neon")]
#[inline]
fn transpose<T: Pod>(a: T, b: T) -> [T; 2] {
    [cast(vzip1q_u64(cast(a), cast(b))), cast(vzip2q_u64(cast(a), cast(b)))]
}

#[target_feature(enable = "neon")]
#[inline]
fn load_totals(out: &[[f32; STRIP]; TOKENS]) -> Totals {
    let mut totals = [[vdupq_n_f32(0.0); 2]; STRIP / 4];
    unroll!(quarter < STRIP / 4 => {
        let four_rows = |token: usize| cast::<[f32; 4], _>(*at(&out[token], 4 * quarter));
        totals[quarter] = transpose(four_rows(0), four_rows(1));
    });
    cast(totals)
}

#[target_feature(enable = "neon")]
#[inline]
fn store_totals(totals: Totals, out: &mut [[f32; STRIP]; TOKENS]) {
    let totals: [[float32x4_t; 2]; STRIP / 4] = cast(totals);
    unroll!(quarter < STRIP / 4 => {
        let [first, second] = transpose(totals[quarter][0], totals[quarter][1]);
        out[0].as_chunks_mut::<4>().0[quarter] = cast(first);
        out[1].as_chunks_mut::<4>().0[quarter] = cast(second);
    });
}

#[target_feature(enable = "neon")]
#[inline]
fn load_inputs(x: &[u8; TOKENS * TOKEN_BYTES], group: usize) -> Inputs {
    let records: [&[u8; RECORD_BYTES]; TOKENS] =
        [at(x, group * RECORD_BYTES), at(x, TOKEN_BYTES + group * RECORD_BYTES)];
    let codes = |token: usize, half: usize| cast::<[u8; 16], int8x16_t>(*at(records[token], 16 * half));
    let float = |token: usize, offset: usize| vdup_n_f32(f32::from_le_bytes(*at(records[token], GROUP + offset)));
    let floats = |offset: usize| vcombine_f32(float(0, offset), float(1, offset));
    Inputs {
        codes: cast([transpose(codes(0, 0), codes(1, 0)), transpose(codes(0, 1), codes(1, 1))]),
        scale: floats(SCALE),
        negated_sums: [floats(SUM), floats(SUM + 4)],
    }
}

/// Returns `totals` plus the products of two tokens with each of `groups`.
#[target_feature(enable = "neon,i8mm")]
#[inline]
#[allow(unused_assignments, reason = "the last pair of rows has none after it")]
fn add_groups<const FORMAT: usize>(groups: &[Group], x: &[u8; TOKENS * TOKEN_BYTES], mut totals: Totals) -> Totals {
    for (index, group) in groups[..groups.len().min(GROUPS)].iter().enumerate() {
        unroll!(line < 2 => {
            prefetch(x.as_ptr(), PREFETCH_TOKENS * TOKEN_BYTES + index * TOKENS * RECORD_BYTES + 64 * line);
        });
        let inputs = load_inputs(x, index);
        let mut group = group;
        unroll!(panel < PANELS => { unroll!(pair < PAIRS => {
            totals[panel][pair] = add_pair::<FORMAT>(&group[panel][pair], &inputs, totals[panel][pair]);
            group = not_before(totals[panel][pair], group);
        }) });
    }
    totals
}

/// Returns `group`, which the compiler then reads only once it has computed `total`. It would otherwise begin more pairs
/// of rows at once than it has registers for. The processor still overlaps them, since no instruction links the two.
#[target_feature(enable = "neon")]
#[inline]
fn not_before(total: float32x4_t, group: &Group) -> &Group {
    let mut address = std::ptr::from_ref(group);
    // SAFETY: the assembly is only a comment, so the address stays that of `group`.
    unsafe {
        asm!("/* {0} {1:v} */", inout(reg) address, in(vreg) total, options(pure, readonly, nostack, preserves_flags));
        &*address
    }
}

/// Returns `total` plus one group's products of two tokens and two rows.
#[target_feature(enable = "neon,i8mm")]
#[inline]
fn add_pair<const FORMAT: usize>(rows: &RowPair, inputs: &Inputs, mut total: float32x4_t) -> float32x4_t {
    let mut sums = [vdupq_n_s32(0); 2];
    unroll!(half < 2 => {
        // Unless each half has its own scale, both go to the first sum.
        let sum = &mut sums[half % Packed::<FORMAT>::HALVES];
        *sum = smmla_twice(*sum, at(&inputs.codes, 2 * half), at(&rows.codes, 2 * half));
    });
    if const { Packed::<FORMAT>::INTEGER_SCALES } {
        let first = vmulq_f32(vcvtq_f32_s32(sums[0]), rows.scales[0]);
        let both = vfmaq_f32(first, vcvtq_f32_s32(sums[1]), rows.scales[1]);
        return vfmaq_f32(total, both, inputs.scale);
    }
    unroll!(half < Packed::<FORMAT>::HALVES => {
        total = vfmaq_f32(total, vcvtq_f32_s32(sums[half]), vmulq_f32(rows.scales[half], inputs.scale));
        if const { Packed::<FORMAT>::CODING.has_min } {
            total = vfmaq_f32(total, rows.mins[half], inputs.negated_sums[half]);
        }
    });
    total
}

/// Adds the products of 16 columns. Stable Rust has no intrinsic for the instruction.
#[target_feature(enable = "i8mm")]
#[inline]
fn smmla_twice(mut sums: int32x4_t, tokens: &[int8x16_t; 2], rows: &[int8x16_t; 2]) -> int32x4_t {
    // SAFETY: the instruction is i8mm's, and touches only these registers.
    unsafe {
        asm!(
            "smmla {sums:v}.4s, {first_tokens:v}.16b, {first_rows:v}.16b",
            "smmla {sums:v}.4s, {second_tokens:v}.16b, {second_rows:v}.16b",
            sums = inout(vreg) sums,
            first_tokens = in(vreg) tokens[0],
            first_rows = in(vreg) rows[0],
            second_tokens = in(vreg) tokens[1],
            second_rows = in(vreg) rows[1],
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
