//! One description of every quantized format, and the parser that takes a file's block apart.
//!
//! In all of them, a weight is `d × scale[group] × (level(code) − zero) − dmin × min[group]`.
//! Decoding and packing both start from these fields, so a format's bit layout is written once.

use half::f16;

use super::{Format, grid};

/// How a block's `d` is stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ScaleKind {
    F16,
    /// One byte `e`, meaning 2^(e − 128).
    Exponent,
}

/// What a format's fields mean.
#[derive(Clone, Copy)]
pub(crate) struct Coding {
    /// Weights in a block.
    pub len: usize,
    /// Bits in a code.
    pub bits: usize,
    /// Weights that share a scale: 16 or 32.
    pub group: usize,
    /// The level that means 0.
    pub zero: i32,
    /// The level of each code, where it is not the code itself.
    pub levels: Option<[u8; 16]>,
    pub d: ScaleKind,
    /// A power of two that multiplies `d`.
    pub unit: f32,
    /// Whether `dmin` exists.
    pub has_min: bool,
    /// Bits in a group's scale and in its min. It is 0 if the block is a single group, whose scale and min are 1.
    pub field_bits: usize,
    /// What is subtracted from a stored group scale to get the true one.
    pub scale_zero: i32,
}

const IQ4_LEVELS: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
const FP4_LEVELS: [u8; 16] = [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

impl Coding {
    pub const fn of(format: Format) -> Coding {
        let plain = Coding {
            len: format.block_len(),
            bits: 4,
            group: 32,
            zero: 0,
            levels: None,
            d: ScaleKind::F16,
            unit: 1.0,
            has_min: false,
            field_bits: 0,
            scale_zero: 0,
        };
        let gridded = Coding { group: 16, zero: 32, field_bits: 6, ..plain };
        match format {
            Format::Q4_0 => Coding { zero: 8, ..plain },
            Format::Q4_1 => Coding { has_min: true, ..plain },
            Format::Q5_0 => Coding { bits: 5, zero: 16, ..plain },
            Format::Q5_1 => Coding { bits: 5, has_min: true, ..plain },
            Format::Q8_0 => Coding { bits: 8, zero: 128, ..plain },
            Format::Q2_K => Coding { bits: 2, group: 16, has_min: true, field_bits: 4, ..plain },
            Format::Q3_K => Coding { bits: 3, group: 16, zero: 4, field_bits: 6, scale_zero: 32, ..plain },
            Format::Q4_K => Coding { has_min: true, field_bits: 6, ..plain },
            Format::Q5_K => Coding { bits: 5, has_min: true, field_bits: 6, ..plain },
            Format::Q6_K => Coding { bits: 6, group: 16, zero: 32, field_bits: 8, scale_zero: 128, ..plain },
            Format::IQ4_NL => Coding { zero: 128, levels: Some(IQ4_LEVELS), ..plain },
            Format::IQ4_XS => Coding { zero: 128, levels: Some(IQ4_LEVELS), field_bits: 8, scale_zero: 32, ..plain },
            Format::MXFP4 => Coding { zero: 16, levels: Some(FP4_LEVELS), d: ScaleKind::Exponent, ..plain },
            Format::IQ1_S | Format::IQ1_M => Coding { bits: 3, levels: Some(grid::IQ1_LEVELS), unit: 0.125, ..gridded },
            Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S => {
                Coding { bits: 3, zero: 128, levels: Some(grid::IQ2_LEVELS), unit: 0.125, ..gridded }
            }
            Format::IQ3_XXS => Coding { levels: Some(grid::IQ3_XXS_LEVELS), unit: 0.5, ..gridded },
            Format::IQ3_S => Coding { levels: Some(grid::IQ3_S_LEVELS), ..gridded },
            Format::F32 | Format::F16 | Format::BF16 => panic!("float formats have no blocks"),
        }
    }

    pub const fn groups(&self) -> usize {
        self.len / self.group
    }
}

/// A block's fields, with the codes in the order of their weights.
pub(crate) struct Block {
    pub codes: [u8; 256],
    pub d: u16,
    pub dmin: u16,
    pub scales: [u8; 16],
    pub mins: [u8; 16],
}

impl Block {
    pub fn new() -> Block {
        Block { codes: [0; 256], d: 0, dmin: 0, scales: [1; 16], mins: [1; 16] }
    }

    /// Takes apart one block of `format`. Inlined, so that a constant format leaves one arm.
    #[inline(always)]
    pub fn parse(&mut self, format: Format, raw: &[u8]) {
        let half = |at: usize| u16::from_le_bytes([raw[at], raw[at + 1]]);
        let codes = &mut self.codes[..format.block_len()];
        codes.fill(0);
        match format {
            Format::Q4_0 | Format::IQ4_NL | Format::Q4_1 | Format::Q5_0 | Format::Q5_1 => {
                let (head, nibbles) = raw.split_at(format.block_bytes() - 16);
                self.d = half(0);
                spread::<4, 16>(nibbles, codes, 0);
                if matches!(format, Format::Q4_1 | Format::Q5_1) {
                    // These two add their minimum; the others subtract it.
                    self.dmin = half(2) ^ 0x8000;
                }
                if matches!(format, Format::Q5_0 | Format::Q5_1) {
                    spread::<1, 1>(&head[head.len() - 4..], codes, 4);
                }
            }
            Format::MXFP4 => {
                self.d = raw[0].into();
                spread::<4, 16>(&raw[1..17], codes, 0);
            }
            Format::Q8_0 => {
                self.d = half(0);
                codes.iter_mut().zip(&raw[2..34]).for_each(|(code, signed)| *code = signed ^ 0x80);
            }
            Format::Q2_K => {
                self.d = half(80);
                self.dmin = half(82);
                self.scales = std::array::from_fn(|group| raw[group] & 15);
                self.mins = std::array::from_fn(|group| raw[group] >> 4);
                spread::<2, 32>(&raw[16..80], codes, 0);
            }
            Format::Q3_K => {
                self.d = half(108);
                spread::<1, 32>(&raw[..32], codes, 2);
                spread::<2, 32>(&raw[32..96], codes, 0);
                self.scales = [0; 16];
                spread::<4, 8>(&raw[96..104], &mut self.scales, 0);
                spread::<2, 4>(&raw[104..108], &mut self.scales, 4);
            }
            Format::Q4_K | Format::Q5_K => {
                self.d = half(0);
                self.dmin = half(2);
                // The first four groups have their six bits in the low bits of a byte. The last four have their low
                // four bits in a shared byte, and their top two in the spare bits of the first four.
                for i in 0..4 {
                    let scale = raw[4 + i];
                    let min = raw[8 + i];
                    let shared = raw[12 + i];
                    self.scales[i] = scale & 63;
                    self.mins[i] = min & 63;
                    self.scales[4 + i] = (shared & 15) | (scale >> 6 << 4);
                    self.mins[4 + i] = (shared >> 4) | (min >> 6 << 4);
                }
                if format == Format::Q5_K {
                    spread::<1, 32>(&raw[16..48], codes, 4);
                }
                spread::<4, 32>(&raw[format.block_bytes() - 128..][..128], codes, 0);
            }
            Format::Q6_K => {
                self.d = half(208);
                spread::<4, 64>(&raw[..128], codes, 0);
                spread::<2, 32>(&raw[128..192], codes, 4);
                self.scales = std::array::from_fn(|group| raw[192 + group] ^ 0x80);
            }
            Format::IQ4_XS => {
                self.d = half(0);
                self.scales = [0; 16];
                spread::<2, 1>(&raw[2..4], &mut self.scales, 4);
                spread::<4, 1>(&raw[4..8], &mut self.scales, 0);
                spread::<4, 16>(&raw[8..136], codes, 0);
            }
            Format::F32 | Format::F16 | Format::BF16 => unreachable!("float formats have no blocks"),
            _ => grid::parse(self, format, raw),
        }
    }

    pub fn decode(&self, coding: &Coding, out: &mut [f32]) {
        let d = match coding.d {
            ScaleKind::F16 => f16::from_bits(self.d).to_f32() * coding.unit,
            ScaleKind::Exponent => libm::ldexpf(1.0, i32::from(self.d) - 128),
        };
        let dmin = if coding.has_min { f16::from_bits(self.dmin).to_f32() } else { 0.0 };
        for (group, (values, codes)) in out.chunks_mut(coding.group).zip(self.codes.chunks(coding.group)).enumerate() {
            let scale = d * (i32::from(self.scales[group]) - coding.scale_zero) as f32;
            let min = dmin * f32::from(self.mins[group]);
            for (value, &code) in values.iter_mut().zip(codes) {
                let level = coding.levels.map_or(code, |levels| levels[usize::from(code)]);
                *value = scale * (i32::from(level) - coding.zero) as f32 - min;
            }
        }
    }
}

/// ORs `BITS`-wide fields into `out`, `shift` bits up. Each run of `RUN` bytes holds `8 / BITS` runs of fields:
/// the first in its bytes' lowest bits, the next above them.
#[inline(always)]
fn spread<const BITS: usize, const RUN: usize>(bytes: &[u8], out: &mut [u8], shift: u32) {
    for (run, out) in bytes.as_chunks::<RUN>().0.iter().zip(out.chunks_exact_mut(RUN * 8 / BITS)) {
        for (index, out) in out.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            let before = *out;
            *out = std::array::from_fn(|i| before[i] | ((run[i] >> (index * BITS)) & ((1 << BITS) - 1)) << shift);
        }
    }
}
