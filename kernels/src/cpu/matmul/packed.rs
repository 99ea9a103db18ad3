//! How a strip of a quantized matrix lies in memory, after it is repacked at load.
//!
//! A strip's 32 rows are two *panels* of 16, and its columns are *chunks* of 256. One panel of one chunk has a *head*,
//! which holds its scales, and up to 8 *groups* of 32 columns, which hold its codes. The order is `[chunk][panel]`, and
//! the heads and groups go to different [pieces](super::layout) of the strip:
//!
//! ```text
//! piece 0       each head:   [d of each block][dmin of each block][fields: the groups' scales, then their minimums]
//! pieces 1–4    each group:  8 vectors of codes, as bit planes. The strip's group g is in piece 1 + g % 4
//! ```
//!
//! Lane `r` of a group's vector `j` holds columns `4j..4j + 4` of row `r`. A lane is a row in the head too, so a
//! product needs no sum across lanes.
//!
//! A strip is as large as its rows are in the file, except in IQ4_XS (1.5% larger), IQ1 and IQ2 (3.4 bits a weight) and
//! IQ3 (4.4 bits).

use super::super::isa::{LANES, Simd, unroll};
use super::super::memory::{at, prefetch};
use super::input::{CHUNK, GROUP};
use super::planes::Planes;
use super::{PIECES, STRIP, Strip, StripMut};
use crate::formats::{Block, Coding, Format, ScaleKind};

/// Panels in a strip.
pub(super) const PANELS: usize = STRIP / LANES;

/// Groups in a whole chunk.
pub(super) const GROUPS: usize = CHUNK / GROUP;

/// Vectors in a group's codes, each of which has four columns.
pub(super) const GROUP_VECTORS: usize = GROUP / 4;

/// How far ahead of its use each piece is prefetched. No other distance or cache hint is faster throughout.
pub(super) const PREFETCH_BYTES: usize = 1024;

/// Pieces that hold codes.
pub(super) const CODE_PIECES: usize = PIECES - 1;

/// Where a panel's chunk is in its strip.
#[derive(Clone, Copy)]
pub(super) struct ChunkLocation {
    /// How many groups it has. Only a row's last chunk can have fewer than [`GROUPS`].
    pub groups: usize,
    /// The index of its first group among all those of the strip.
    pub first_group: usize,
    /// Where its head starts in piece 0.
    pub head: usize,
}

/// A quantized format, as a type, so that its layout is constant.
pub(super) struct Packed<const FORMAT: usize>;

/// The decoded head of a panel's chunk. A weight is `scale × (code − OFFSET) − min`, where each group, or each half of
/// a group, has a scale and a minimum for each row.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct PanelScales {
    pub scales: [[f32; LANES]; 2 * GROUPS],
    pub mins: [[f32; LANES]; 2 * GROUPS],
    /// The block's own scale. It is set only with [integer scales](Packed::INTEGER_SCALES), which do not include it,
    /// and which are stored in the form that [`Simd::integer_scales`] gives.
    pub d: [f32; LANES],
}

impl<const FORMAT: usize> Packed<FORMAT> {
    const FORMAT: Format = Format::at(FORMAT);
    pub const CODING: Coding = Coding::of(Self::FORMAT);
    /// Scales in a group: 2 if each 16 columns have their own, and else 1.
    pub const HALVES: usize = GROUP / Self::CODING.group;
    /// What the kernel subtracts from each code. Five-bit codes are centred even where the format does not centre them,
    /// to keep their sums within 16 bits.
    pub const OFFSET: i32 = if Self::CODING.bits == 5 { 16 } else { Self::CODING.zero };
    /// Whether a code, once looked up, can reach 128.
    pub const WIDE: bool = Self::CODING.zero == 128;
    /// Whether the halves of a group are multiplied by their integer scales and added, before any rounding. Q4_K's
    /// scales could be applied as integers too, but that is no faster.
    pub const INTEGER_SCALES: bool = Self::HALVES == 2 && !Self::CODING.has_min && !Self::WIDE;
    pub const CODES: Planes = Planes { bits: Self::CODING.bits, count: GROUP_VECTORS };
    /// How many floats scale a block: `d`, and `dmin` if the format has minimums.
    const TERMS: usize = 1 + Self::CODING.has_min as usize;
    /// A block's group scales, then its minimums.
    const FIELDS: Planes = Planes { bits: Self::CODING.field_bits, count: Self::CODING.groups() * Self::TERMS / 4 };
    const D_BYTES: usize = if matches!(Self::CODING.d, ScaleKind::F16) { 2 } else { 1 };

    /// What is still to be subtracted from a code that [`Packed::unpack_vector`] gives.
    pub const fn unpacked_offset<S: Simd>() -> i32 {
        if S::SIGNED_ONLY && Self::WIDE { 0 } else { Self::OFFSET }
    }

    /// How many of the file's blocks make up this many groups of a row.
    const fn blocks(groups: usize) -> usize {
        groups * GROUP / Self::CODING.len
    }

    /// Where the fields start in a panel's chunk of `groups`.
    const fn fields_at(groups: usize) -> usize {
        Self::blocks(groups) * Self::TERMS * Self::D_BYTES * LANES
    }

    const fn head_bytes(groups: usize) -> usize {
        if groups == 0 { 0 } else { Self::fields_at(groups) + Self::FIELDS.bytes() }
    }

    /// Bytes in each piece of a strip.
    pub fn pieces(cols: usize) -> [usize; PIECES] {
        let mut pieces = [(PANELS * cols / GROUP).div_ceil(CODE_PIECES) * Self::CODES.bytes(); PIECES];
        pieces[0] = PANELS * (cols / CHUNK * Self::head_bytes(GROUPS) + Self::head_bytes(cols % CHUNK / GROUP));
        pieces
    }

    #[inline(always)]
    pub fn locate(cols: usize, chunk: usize, panel: usize) -> ChunkLocation {
        let groups =
            if const { Self::CODING.len == CHUNK } { GROUPS } else { GROUPS.min(cols / GROUP - chunk * GROUPS) };
        let head = chunk * PANELS * Self::head_bytes(GROUPS) + panel * Self::head_bytes(groups);
        ChunkLocation { groups, first_group: chunk * PANELS * GROUPS + panel * groups, head }
    }

    /// The piece that holds a strip's group, and where in it.
    #[inline(always)]
    fn group_at(group: usize) -> (usize, std::ops::Range<usize>) {
        let start = group / CODE_PIECES * Self::CODES.bytes();
        (1 + group % CODE_PIECES, start..start + Self::CODES.bytes())
    }

    /// The codes of a strip's group.
    #[inline(always)]
    pub fn group<'a>(strip: &Strip<'a>, group: usize) -> &'a [u8] {
        let (piece, range) = Self::group_at(group);
        &strip[piece][range]
    }

    /// Where a lane's `d` (term 0) or `dmin` (term 1) is.
    const fn d_at(groups: usize, term: usize, block: usize, lane: usize) -> usize {
        ((term * Self::blocks(groups) + block) * LANES + lane) * Self::D_BYTES
    }

    #[inline(always)]
    pub fn pack(format: Format, cols: usize, rows: &[u8], strip: &mut StripMut) {
        let coding = Self::CODING;
        // A constant format leaves only one arm of the parser. IQ1_S and IQ2_S each stand for several formats, which
        // differ in the file, so there it cannot be a constant.
        let format = if matches!(Self::FORMAT, Format::IQ1_S | Format::IQ2_S) { format } else { Self::FORMAT };
        let mut block = Block::new();
        for chunk in 0..cols.div_ceil(CHUNK) {
            for (row, raw) in rows.chunks_exact(format.bytes(cols)).enumerate() {
                let ChunkLocation { groups, first_group, head } = Self::locate(cols, chunk, row / LANES);
                let lane = row % LANES;
                let blocks = raw[format.bytes(chunk * CHUNK)..].chunks_exact(format.block_bytes());
                for (index, raw) in blocks.take(Self::blocks(groups)).enumerate() {
                    block.parse(format, raw);
                    let head = &mut strip[0][head..];
                    for (term, d) in [block.d, block.dmin][..Self::TERMS].iter().enumerate() {
                        head[Self::d_at(groups, term, index, lane)..][..Self::D_BYTES]
                            .copy_from_slice(&d.to_le_bytes()[..Self::D_BYTES]);
                    }
                    if coding.field_bits > 0 {
                        let mut fields = [0; 32];
                        fields[..16].copy_from_slice(&block.scales);
                        fields[coding.groups()..][..16].copy_from_slice(&block.mins);
                        Self::FIELDS.write(&fields, lane, &mut head[Self::fields_at(groups)..]);
                    }
                    for (group, codes) in (first_group + index..).zip(block.codes[..coding.len].chunks_exact(GROUP)) {
                        let (piece, range) = Self::group_at(group);
                        Self::CODES.write(codes, lane, &mut strip[piece][range]);
                    }
                }
            }
        }
    }

    /// Dequantizes one row: it reverses [`Packed::pack`] for each block, and then decodes the block.
    pub fn row(strip: &Strip, row: usize, out: &mut [f32]) {
        let coding = Self::CODING;
        let cols = out.len();
        let lane = row % LANES;
        let mut block = Block::new();
        for (chunk, out) in out.chunks_mut(CHUNK).enumerate() {
            let ChunkLocation { groups, first_group, head } = Self::locate(cols, chunk, row / LANES);
            let head = &strip[0][head..];
            for (index, out) in out.chunks_exact_mut(coding.len).enumerate() {
                for (term, d) in [&mut block.d, &mut block.dmin].into_iter().enumerate().take(Self::TERMS) {
                    let bytes = &head[Self::d_at(groups, term, index, lane)..][..Self::D_BYTES];
                    *d = bytes.iter().rev().fold(0, |d, &byte| d << 8 | u16::from(byte));
                }
                let scale_words = block.scales.as_chunks_mut().0[..coding.groups() / 4].iter_mut();
                let field_words = scale_words.chain(block.mins.as_chunks_mut().0);
                for (word, fields) in field_words.enumerate().take(Self::FIELDS.count) {
                    *fields = Self::FIELDS.word(&head[Self::fields_at(groups)..], word, lane);
                }
                for (group, codes) in (first_group + index..).zip(block.codes[..coding.len].chunks_exact_mut(GROUP)) {
                    for (word, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                        *codes = Self::CODES.word(Self::group(strip, group), word, lane);
                    }
                }
                block.decode(&coding, out);
            }
        }
    }

    /// A block's `d` (term 0) or `dmin` (term 1) for each row of a panel.
    #[inline(always)]
    fn d<S: Simd>(simd: S, head: &[u8], groups: usize, term: usize, block: usize) -> S::F {
        let place = Self::d_at(groups, term, block, 0);
        match Self::CODING.d {
            ScaleKind::F16 if const { Self::CODING.unit == 1.0 } => simd.load_f16(at(head, place)),
            ScaleKind::F16 => simd.mul(simd.load_f16(at(head, place)), simd.splat(Self::CODING.unit)),
            ScaleKind::Exponent => {
                simd.mul(simd.with_bits(simd.shl(simd.load_bytes(at(head, place)), 23)), simd.splat(0.5))
            }
        }
    }

    /// Decodes the head of a panel's chunk, and prefetches a later one.
    #[inline(always)]
    #[allow(unconditional_panic, reason = "the lint also sees the copies that `unroll!` switches off")]
    pub fn decode_scales<S: Simd>(simd: S, head: &[u8], groups: usize, out: &mut PanelScales) {
        for line in 0..Self::head_bytes(GROUPS).div_ceil(64) {
            prefetch(head.as_ptr(), PREFETCH_BYTES + 64 * line);
        }
        if const { Self::CODING.field_bits == 0 } {
            // In formats such as Q4_0, each group is a block, so `d` is its scale and `dmin` its minimum.
            for group in 0..groups.min(GROUPS) {
                let scale = Self::d(simd, head, groups, 0, group);
                simd.store(scale, &mut out.scales[group]);
                let min = Self::d(simd, head, groups, Self::TERMS - 1, group);
                Self::set_min(simd, scale, min, &mut out.mins[group]);
            }
            return;
        }
        // In formats such as Q4_K, the chunk is one block, whose `d` and `dmin` multiply the groups' integer fields.
        let head = &head[..Self::head_bytes(GROUPS)];
        let d = Self::d(simd, head, GROUPS, 0, 0);
        let dmin = Self::d(simd, head, GROUPS, Self::TERMS - 1, 0);
        let fields = &head[Self::fields_at(GROUPS)..];
        let scale_words = Self::CODING.groups() / 4;
        if const { Self::INTEGER_SCALES } {
            simd.store(d, &mut out.d);
        }
        unroll!(word < Self::CODING.groups() / 4 => {
            let scales = Self::FIELDS.vector(simd, fields, word);
            let mins = Self::FIELDS.vector(simd, fields, (Self::TERMS - 1) * scale_words + word);
            unroll!(byte < 4 => {
                let index = 4 * word + byte;
                let field = simd.and(simd.shr(scales, 8 * byte), simd.splat_word(255));
                let centred = simd.add_words(field, simd.splat_word(-Self::CODING.scale_zero));
                let scale = simd.mul(d, simd.float(centred));
                let integer_scale = simd.integer_scales(field, Self::CODING.scale_zero);
                simd.store(if Self::INTEGER_SCALES { integer_scale } else { scale }, &mut out.scales[index]);
                let min = simd.float(simd.and(simd.shr(mins, 8 * byte), simd.splat_word(255)));
                Self::set_min(simd, scale, simd.mul(dmin, min), &mut out.mins[index]);
            });
        });
    }

    /// Stores a group's minimum, if the format has them. It is adjusted to make up for [`Packed::OFFSET`].
    #[inline(always)]
    fn set_min<S: Simd>(simd: S, scale: S::F, mut min: S::F, out: &mut [f32; LANES]) {
        if const { Self::CODING.has_min } {
            if const { Self::OFFSET != 0 } {
                min = simd.fma(scale, simd.splat(-Self::OFFSET as f32), min);
            }
            simd.store(min, out);
        }
    }

    /// Unpacks vector `index` of a group's codes to bytes. In a format with a table of levels, it looks them up too.
    #[inline(always)]
    pub fn unpack_vector<S: Simd>(simd: S, group: &[u8], index: usize) -> S::I {
        let codes = Self::CODES.vector(simd, group, index);
        let levels = match const { &Self::CODING.levels } {
            Some(levels) => simd.lookup(levels, codes),
            None => codes,
        };
        if const { S::SIGNED_ONLY && Self::WIDE } {
            // Flipping a byte's top bit subtracts 128 from it.
            return simd.xor(levels, simd.splat_word(0x8080_8080_u32 as i32));
        }
        levels
    }
}
