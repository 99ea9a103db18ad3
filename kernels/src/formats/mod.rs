//! The block formats of GGUF files: their sizes, and conversion from and to `f32`.

mod block;
mod grid;
mod quantize;

pub(crate) use block::{Block, Coding, ScaleKind};
pub use quantize::{CannotQuantize, quantize};

use half::{bf16, f16};

/// How a tensor's values are stored. Variants are spelled as GGUF spells them.
#[allow(non_camel_case_types, missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Format {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
}

/// Format, GGUF type id, values per block and bytes per block, in the enum's order.
const TABLE: [(Format, u32, usize, usize); 23] = [
    (Format::F32, 0, 1, 4),
    (Format::F16, 1, 1, 2),
    (Format::BF16, 30, 1, 2),
    (Format::Q4_0, 2, 32, 18),
    (Format::Q4_1, 3, 32, 20),
    (Format::Q5_0, 6, 32, 22),
    (Format::Q5_1, 7, 32, 24),
    (Format::Q8_0, 8, 32, 34),
    (Format::Q2_K, 10, 256, 84),
    (Format::Q3_K, 11, 256, 110),
    (Format::Q4_K, 12, 256, 144),
    (Format::Q5_K, 13, 256, 176),
    (Format::Q6_K, 14, 256, 210),
    (Format::IQ4_NL, 20, 32, 18),
    (Format::IQ4_XS, 23, 256, 136),
    (Format::MXFP4, 39, 32, 17),
    (Format::IQ1_S, 19, 256, 50),
    (Format::IQ1_M, 29, 256, 56),
    (Format::IQ2_XXS, 16, 256, 66),
    (Format::IQ2_XS, 17, 256, 74),
    (Format::IQ2_S, 22, 256, 82),
    (Format::IQ3_XXS, 18, 256, 98),
    (Format::IQ3_S, 21, 256, 110),
];

impl Format {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Format> {
        TABLE.iter().map(|row| row.0)
    }

    /// The reverse of `as usize`, which lets a format be a const generic.
    pub(crate) const fn at(index: usize) -> Format {
        TABLE[index].0
    }

    /// The format that a GGUF tensor type id names.
    pub fn from_gguf_id(id: u32) -> Option<Format> {
        TABLE.iter().find(|row| row.1 == id).map(|row| row.0)
    }

    /// The GGUF tensor type id.
    pub const fn gguf_id(self) -> u32 {
        TABLE[self as usize].1
    }

    /// Values in one block. A row holds whole blocks.
    pub const fn block_len(self) -> usize {
        TABLE[self as usize].2
    }

    /// Bytes in one block.
    pub const fn block_bytes(self) -> usize {
        TABLE[self as usize].3
    }

    /// Bytes that `values` values take, which must be whole blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block_len() * self.block_bytes()
    }

    /// Decodes whole blocks.
    ///
    /// # Panics
    /// If `bytes` does not hold exactly `out.len()` values.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        assert!(out.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes(out.len()));
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, raw)| *value = decode(*raw));
        }
        match self {
            Format::F32 => each(bytes, out, f32::from_le_bytes),
            Format::F16 => each(bytes, out, |raw| f16::from_le_bytes(raw).to_f32()),
            Format::BF16 => each(bytes, out, |raw| f32::from_bits(u32::from(bf16::from_le_bytes(raw).to_bits()) << 16)),
            _ => {
                let mut block = Block::new();
                let coding = Coding::of(self);
                for (raw, values) in bytes.chunks_exact(self.block_bytes()).zip(out.chunks_exact_mut(self.block_len()))
                {
                    block.parse(self, raw);
                    block.decode(&coding, values);
                }
            }
        }
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}
