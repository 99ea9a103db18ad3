//! A run of a tensor's bytes in a file, and how they are read. Safetensors have two encodings that GGUF lacks, and each
//! is read as a format that GGUF has: FP8 as F32, and MXFP4 as GGUF's blocks of it.

use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::Tensor;
use super::file::OpenFile;
use crate::error::Result;

/// Where a run of a tensor's bytes starts.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub file: Arc<OpenFile>,
    pub offset: u64,
    pub encoding: Encoding,
}

/// How a file's bytes differ from those of the tensor's format.
#[derive(Clone, Debug)]
pub(crate) enum Encoding {
    Plain,
    /// Unsigned bytes, which are half of an MXFP4 tensor. They are never read as a tensor of their own.
    Bytes,
    /// A byte for each value, in the E4M3 format.
    Fp8(Option<Arc<Fp8Scales>>),
    /// Two values in each byte, the first in its low half.
    Mxfp4(Arc<Mxfp4Exponents>),
}

/// The factors of the blocks of an FP8 matrix, or of a stack of matrices.
#[derive(Debug)]
pub(crate) struct Fp8Scales {
    /// The offset of the tensor's first value.
    pub start: u64,
    /// The size of one matrix.
    pub rows: usize,
    pub cols: usize,
    /// The size of a block. Those at a matrix's edges may be smaller.
    pub block_rows: usize,
    pub block_cols: usize,
    pub factors: Tensor,
}

/// The exponent of each 32 values of an MXFP4 tensor.
#[derive(Debug)]
pub(crate) struct Mxfp4Exponents {
    /// The offset of the tensor's first value.
    pub start: u64,
    pub bytes: Piece,
}

/// Bytes of codes in an MXFP4 block.
pub(super) const MXFP4_CODE_BYTES: usize = 16;

impl Piece {
    pub fn plain(file: Arc<OpenFile>, offset: u64) -> Piece {
        Piece { file, offset, encoding: Encoding::Plain }
    }

    /// The bytes of its file that one block of `format` takes.
    pub fn block_bytes(&self, format: Format) -> usize {
        match self.encoding {
            Encoding::Plain => format.block_bytes(),
            Encoding::Bytes | Encoding::Fp8(_) => 1,
            Encoding::Mxfp4(_) => MXFP4_CODE_BYTES,
        }
    }

    fn offset_after(&self, format: Format, values: usize) -> u64 {
        self.offset + (values / format.block_len() * self.block_bytes(format)) as u64
    }

    /// The piece that starts so many values later.
    pub fn skipping(&self, format: Format, values: usize) -> Piece {
        Piece { offset: self.offset_after(format, values), ..self.clone() }
    }

    /// Fills `out` with blocks of `format`, from the value with the index `first` on.
    pub fn read(&self, format: Format, first: usize, out: &mut [u8]) -> Result<()> {
        let offset = self.offset_after(format, first);
        let stored = || -> Result<Vec<u8>> {
            let mut stored = vec![0; out.len() / format.block_bytes() * self.block_bytes(format)];
            self.file.read_at(offset, &mut stored)?;
            Ok(stored)
        };
        match &self.encoding {
            Encoding::Plain | Encoding::Bytes => self.file.read_at(offset, out),
            Encoding::Fp8(scales) => {
                let mut values = Vec::from_iter(stored()?.into_iter().map(|byte| E4M3[usize::from(byte)]));
                if let Some(scales) = scales {
                    scales.apply((offset - scales.start) as usize, &mut values)?;
                }
                out.copy_from_slice(bytemuck::cast_slice(&values));
                Ok(())
            }
            Encoding::Mxfp4(exponents) => exponents.join(offset, &stored()?, out),
        }
    }
}

/// The value of each byte: a sign, 4 bits of exponent with a bias of 7, and 3 bits of fraction. It has no infinity.
static E4M3: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut byte = 0;
    while byte < 128 {
        let exponent = byte >> 3;
        let eighths = if exponent == 0 { 2 * byte } else { (8 + byte % 8) << exponent };
        values[byte] = if byte == 127 { f32::NAN } else { eighths as f32 / 1024.0 };
        values[128 + byte] = -values[byte];
        byte += 1;
    }
    values
};

impl Fp8Scales {
    /// Multiplies `values` by their blocks' factors. `first` is the index in the tensor of the first of them.
    fn apply(&self, mut first: usize, mut values: &mut [f32]) -> Result<()> {
        let blocks_across = self.cols.div_ceil(self.block_cols);
        let blocks_down = self.rows.div_ceil(self.block_rows);
        while !values.is_empty() {
            let row = first / self.cols;
            let block_row = row / self.rows * blocks_down + row % self.rows / self.block_rows;
            let factors = self.factors.values(block_row * blocks_across..(block_row + 1) * blocks_across)?;
            for (factor, block) in factors.into_iter().zip(1..).skip(first % self.cols / self.block_cols) {
                let end = row * self.cols + self.cols.min(block * self.block_cols);
                let len = values.len().min(end - first);
                let in_block = values.split_off_mut(..len).expect("there are that many");
                in_block.iter_mut().for_each(|value| *value *= factor);
                first += len;
            }
        }
        Ok(())
    }
}

impl Mxfp4Exponents {
    /// Writes GGUF's blocks for the `codes` at `offset`. Such a block is its exponent, and then 16 bytes of which byte
    /// `j` holds the values `j` and `j + 16`.
    fn join(&self, offset: u64, codes: &[u8], out: &mut [u8]) -> Result<()> {
        let codes = codes.as_chunks::<MXFP4_CODE_BYTES>().0;
        let first_block = (offset - self.start) / MXFP4_CODE_BYTES as u64;
        let mut exponents = vec![0; codes.len()];
        self.bytes.file.read_at(self.bytes.offset + first_block, &mut exponents)?;
        let blocks = out.as_chunks_mut::<{ 1 + MXFP4_CODE_BYTES }>().0;
        for (([exponent_byte, code_bytes @ ..], codes), exponent) in blocks.iter_mut().zip(codes).zip(exponents) {
            *exponent_byte = exponent;
            let (first_half, second_half) = codes.split_at(MXFP4_CODE_BYTES / 2);
            for (pair, (first, second)) in
                code_bytes.as_chunks_mut().0.iter_mut().zip(first_half.iter().zip(second_half))
            {
                *pair = [first & 0x0f | second << 4, first >> 4 | second & 0xf0];
            }
        }
        Ok(())
    }
}
