//! Packing a matrix into the order of the tensor cores' fragments, which `kernels/cuda/formats.cuh` draws.
//!
//! It is as large as on the CPU, and so as in the file for all but the IQ formats. A float format's rows are padded to
//! whole groups.

use super::value::{GROUP, RECORD_BYTES};
use super::{Launch, Span, Value, WARP, WORD};
use crate::formats::{Block, Coding, Format, ScaleKind};

/// Rows in a strip.
pub const STRIP: usize = 32;

/// Quads in a warp. Row `r` of a strip is slot `r / QUADS` of quad `r % QUADS`.
const QUADS: usize = 8;

/// Bytes in a plane of one bit for each weight of a group.
const PLANE_BYTES: usize = STRIP * GROUP / 8;

/// The format and shape of a packed matrix, or of a *stack* of them, such as a layer's experts.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Layout {
    pub format: Format,
    /// The matrices in the stack, or 1. Each starts a new strip.
    pub parts: usize,
    /// Rows in each of them.
    pub rows: usize,
    pub cols: usize,
}

/// The case of `with_coding` that reads a format.
fn coding_index(format: Format) -> usize {
    match format {
        Format::F32 => 0,
        Format::F16 => 1,
        Format::BF16 => 2,
        Format::Q4_0 => 3,
        Format::Q4_1 => 4,
        Format::Q5_0 => 5,
        Format::Q5_1 => 6,
        Format::Q8_0 => 7,
        Format::Q2_K => 8,
        Format::Q3_K => 9,
        Format::Q4_K => 10,
        Format::Q5_K => 11,
        Format::Q6_K => 12,
        Format::IQ4_NL => 13,
        Format::IQ4_XS => 14,
        Format::MXFP4 => 15,
        Format::IQ1_S | Format::IQ1_M | Format::IQ2_XXS | Format::IQ2_XS | Format::IQ2_S => 16,
        Format::IQ3_XXS | Format::IQ3_S => 17,
    }
}

impl Layout {
    /// None for a float format.
    fn blocks(&self) -> Option<Blocks> {
        (self.format.block_len() > 1).then(|| Blocks(Coding::of(self.format)))
    }

    pub(super) fn groups(&self) -> usize {
        self.cols.div_ceil(GROUP)
    }

    /// Groups in a whole chunk.
    fn chunk_groups(&self) -> usize {
        if self.blocks().is_some() { 8 } else { 2 }
    }

    pub(super) fn chunks(&self) -> usize {
        self.groups().div_ceil(self.chunk_groups())
    }

    fn chunk_head_bytes(&self) -> usize {
        self.blocks().map_or(0, |blocks| blocks.chunk_head_bytes())
    }

    fn group_bytes(&self) -> usize {
        self.blocks().map_or(self.format.bytes(STRIP * GROUP), |blocks| blocks.group_bytes())
    }

    fn chunk_bytes(&self) -> usize {
        self.chunk_head_bytes() + self.chunk_groups() * self.group_bytes()
    }

    /// Strips in each part.
    pub fn strips(&self) -> usize {
        self.rows.div_ceil(STRIP)
    }

    /// Bytes in a packed strip.
    pub fn strip_bytes(&self) -> usize {
        self.chunks() * self.chunk_head_bytes() + self.groups() * self.group_bytes()
    }

    /// Bytes in the packed matrix.
    pub fn bytes(&self) -> usize {
        self.parts * self.strips() * self.strip_bytes()
    }

    /// Packs up to [`STRIP`] rows, as a GGUF file stores them, into a zeroed strip.
    pub fn pack(&self, rows: &[u8], strip: &mut [u8]) {
        for (row, stored) in rows.chunks_exact(self.format.bytes(self.cols)).enumerate() {
            match self.blocks() {
                Some(blocks) => self.pack_blocks(blocks, row, stored, strip),
                None => self.pack_floats(row, stored, strip),
            }
        }
    }

    fn pack_floats(&self, row: usize, stored: &[u8], strip: &mut [u8]) {
        // A lane takes runs of four columns: first one from the first half of a group, and then one from the second.
        let run_bytes = self.format.bytes(4);
        for (run, bytes) in stored.chunks(run_bytes).enumerate() {
            let group = run / 8;
            let half = run % 8 / 4;
            let lane = row % QUADS * 4 + run % 4;
            let in_lane = (row / QUADS * 2 + half) * run_bytes;
            let start = group * self.group_bytes() + (in_lane / 16 * WARP + lane) * 16 + in_lane % 16;
            strip[start..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    fn pack_blocks(&self, blocks: Blocks, row: usize, stored: &[u8], strip: &mut [u8]) {
        let groups_in_block = self.format.block_len() / GROUP;
        let mut block = Block::new();
        for (index, raw) in stored.chunks_exact(self.format.block_bytes()).enumerate() {
            block.parse(self.format, raw);
            // A block of 256 weights is a chunk, and a block of 32 is a group.
            let packed = &mut strip[index * (blocks.chunk_head_bytes() + groups_in_block * blocks.group_bytes())..];
            let (chunk_head, groups) = packed.split_at_mut(blocks.chunk_head_bytes());
            for (group, bytes) in groups.chunks_exact_mut(blocks.group_bytes()).take(groups_in_block).enumerate() {
                let (planes, after_codes) = bytes.split_at_mut(blocks.0.bits * PLANE_BYTES);
                blocks.pack_codes(&block.codes[group * GROUP..][..GROUP], row, planes);
                if blocks.has_fields() {
                    blocks.pack_fields(&block, group, row, after_codes);
                } else {
                    blocks.pack_head(&block, row, after_codes);
                }
            }
            if blocks.has_fields() {
                blocks.pack_head(&block, row, chunk_head);
            }
        }
    }

    /// Appends the struct `Matrix`, with `x` as its inputs.
    pub(super) fn append_to(&self, launch: Launch, weights: &Span, x: Option<&Value>) -> Launch {
        let is_prepared = Value::needs_preparing(self.format, self.cols);
        let inputs = x.map(|x| {
            assert_eq!(x.width, self.cols);
            if is_prepared { x.all_prepared().expect("a matmul's input has been prepared") } else { x.all_floats() }
        });
        let input_pitch = if is_prepared { Value::prepared_pitch(self.cols) } else { WORD * self.cols };
        let blocks = self.blocks();
        let input_group_bytes = if blocks.is_some() { RECORD_BYTES } else { WORD * GROUP };
        launch
            .reads(weights.first(self.bytes()))
            .reads(inputs)
            .ints([input_pitch, coding_index(self.format), self.strip_bytes(), self.chunk_bytes()])
            .ints([self.groups(), self.chunk_groups(), input_group_bytes])
            .float(blocks.map_or(1.0, |blocks| blocks.unit()))
            .ints([blocks.map_or(0, |blocks| blocks.0.scale_zero as usize), self.chunks()])
            .ints(blocks.map_or([0; 4], |blocks| blocks.levels()))
    }

    /// Appends a struct `Matrix` that stands for none.
    pub(super) fn append_none(launch: Launch) -> Launch {
        launch.reads(None).reads(None).ints([0; 14])
    }
}

/// A block format, as the struct `Blocks` of `formats.cuh` reads it.
#[derive(Clone, Copy)]
struct Blocks(Coding);

impl Blocks {
    /// Whether a block is a chunk, whose groups have scales of their own.
    fn has_fields(&self) -> bool {
        self.0.field_bits > 0
    }

    /// The parts of a group that each have a scale.
    fn halves(&self) -> usize {
        GROUP / self.0.group
    }

    fn fields(&self) -> usize {
        self.halves() * if self.0.has_min { 2 } else { 1 }
    }

    fn head_bytes(&self) -> usize {
        let d_bytes = if self.0.d == ScaleKind::Exponent { 1 } else { 2 };
        STRIP * (d_bytes + if self.0.has_min { 2 } else { 0 })
    }

    fn chunk_head_bytes(&self) -> usize {
        if self.has_fields() { self.head_bytes() } else { 0 }
    }

    fn group_bytes(&self) -> usize {
        let field_bytes = STRIP * self.fields() * self.0.field_bits / 8;
        self.0.bits * PLANE_BYTES + if self.has_fields() { field_bytes } else { self.head_bytes() }
    }

    /// Whether its codes are stored in two's complement, which the kernel moves to the top of a byte.
    fn is_signed(&self) -> bool {
        !self.0.has_min && self.0.levels.is_none()
    }

    fn unit(&self) -> f32 {
        let shift = if self.is_signed() { 8 - self.0.bits } else { 0 };
        self.0.unit / (1 << shift) as f32
    }

    /// Its table of levels as signed bytes, in four words.
    fn levels(&self) -> [usize; 4] {
        let signed = self.0.levels.unwrap_or_default().map(|level| level.wrapping_sub(self.0.zero as u8));
        std::array::from_fn(|word| u32::from_le_bytes(signed.as_chunks().0[word]) as usize)
    }

    /// Writes one row's 32 codes of a group.
    fn pack_codes(&self, codes: &[u8], row: usize, planes: &mut [u8]) {
        let slot = row / QUADS;
        for (run, &four) in codes.as_chunks::<4>().0.iter().enumerate() {
            let lane = row % QUADS * 4 + run % 4;
            let register = slot / 2 * 4 + run / 4 * 2 + slot % 2;
            let bytes = u32::from_le_bytes(four);
            if self.0.levels.is_some() {
                // Two registers make a set of eight nibbles.
                let pairs = bytes | bytes >> 4;
                let nibbles = (pairs & 0xff) | (pairs >> 8 & 0xff00);
                self.pack_set::<4>(nibbles << (register % 2 * 16), register / 2, lane, planes);
            } else {
                // The zero of a signed format is its top bit, so subtracting it flips that bit.
                self.pack_set::<8>(bytes ^ (self.0.zero as u32 * 0x0101_0101), register, lane, planes);
            }
        }
    }

    /// The reverse of `join_planes`: spreads a set of codes, each in `UNIT` bits, over a lane's words of each plane.
    fn pack_set<const UNIT: usize>(&self, codes: u32, set: usize, lane: usize, planes: &mut [u8]) {
        let mut merge = |start: usize, bits: u32| {
            let word = planes[start..].first_chunk_mut().expect("the planes have it");
            *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
        };
        if self.0.bits == 8 {
            return merge(set / 4 * 4 * PLANE_BYTES + WORD * (4 * lane + set % 4), codes);
        }
        let ones: u32 = if UNIT == 8 { 0x0101_0101 } else { 0x1111_1111 };
        let mut lower_bits = 0;
        for width in [4, 2, 1] {
            if self.0.bits & width == 0 {
                continue;
            }
            let fields = (codes >> lower_bits) & (ones * ((1 << width) - 1));
            let sets_in_word = UNIT / width;
            let word = width * lane + set / sets_in_word;
            merge(lower_bits * PLANE_BYTES + WORD * word, fields << (set % sets_in_word * width));
            lower_bits += width;
        }
    }

    fn pack_head(&self, block: &Block, row: usize, head: &mut [u8]) {
        let place = row % QUADS * 4 + row / QUADS;
        if self.0.d == ScaleKind::Exponent {
            head[place] = block.d as u8;
            return;
        }
        head[2 * place..][..2].copy_from_slice(&block.d.to_le_bytes());
        if self.0.has_min {
            head[2 * (STRIP + place)..][..2].copy_from_slice(&block.dmin.to_le_bytes());
        }
    }

    /// The reverse of `field_of`.
    fn pack_fields(&self, block: &Block, group: usize, row: usize, fields: &mut [u8]) {
        let quad = row % QUADS;
        let slot = row / QUADS;
        let halves = self.halves();
        for field in 0..self.fields() {
            let source = if field < halves { &block.scales } else { &block.mins };
            let value = source[group * halves + field % halves];
            if self.0.field_bits == 8 {
                fields[field * STRIP + 4 * quad + slot] = value;
                continue;
            }
            fields[field / 2 * STRIP + 4 * quad + slot] |= (value & 15) << (field % 2 * 4);
            if self.0.field_bits == 6 {
                fields[STRIP + 2 * quad + slot % 2] |= value >> 4 << (slot / 2 * 4 + 2 * field);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{Isa, Kernels};

    #[test]
    fn a_matrix_takes_no_more_room_than_on_the_cpu() {
        for format in Format::all() {
            for (parts, rows, cols) in [(1, 4096, 4096), (128, 768, 2048), (1, 1000, 576), (32, 2880, 2880), (3, 7, 96)]
            {
                if usize::is_multiple_of(cols, format.block_len()) {
                    let on_cpu = Kernels::new(Isa::best()).stacked_layout(format, parts, rows, cols).bytes();
                    assert!(Layout { format, parts, rows, cols }.bytes() <= on_cpu, "{format}, {rows} by {cols}");
                }
            }
        }
    }
}
