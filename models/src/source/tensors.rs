//! Where each tensor of a model lies, whatever kind of file holds it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::file::OpenFile;
use crate::error::{Error, Result, grouped, quoted};

/// A tensor that lies wholly inside its file.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub file: Arc<OpenFile>,
    pub offset: u64,
    /// The slowest axis first, as PyTorch has it.
    pub shape: Vec<usize>,
    pub format: Format,
}

impl Tensor {
    /// The bytes of the file that it takes.
    fn extent(&self) -> Range<u128> {
        let values = self.shape.iter().fold(1u128, |product, &axis| product.saturating_mul(axis as u128));
        let bytes = (values / self.format.block_len() as u128).saturating_mul(self.format.block_bytes() as u128);
        self.offset.into()..bytes.saturating_add(self.offset.into())
    }

    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Appends rows as the file stores them.
    pub fn read_rows(&self, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let (start, row_bytes) = (out.len(), self.format.bytes(self.cols()));
        out.resize(start + rows.len() * row_bytes, 0);
        self.file.read_at(self.offset + (rows.start * row_bytes) as u64, &mut out[start..])
    }
}

/// A model's tensors by name.
#[derive(Debug, Default)]
pub(crate) struct Tensors(BTreeMap<String, Tensor>);

impl Tensors {
    /// Adds all the tensors of one file, once each is known to have a place of its own inside it.
    pub fn add_file(&mut self, mut tensors: Vec<(String, Tensor)>) -> Result<()> {
        tensors.sort_by_key(|(_, tensor)| tensor.offset);
        let mut free = 0;
        for (name, tensor) in tensors {
            let (file, extent, shown) = (tensor.file.clone(), tensor.extent(), quoted(&name));
            let corrupt = |cause: &str| Err(Error::corrupt(&file.path, format_args!("tensor {shown} {cause}")));
            if !tensor.cols().is_multiple_of(tensor.format.block_len()) {
                return corrupt(&format!("has rows of {}, not whole {} blocks", tensor.cols(), tensor.format));
            }
            if extent.end > file.len().into() {
                let (end, len) = (grouped(extent.end), grouped(file.len()));
                return Err(Error::cut_short(&file.path, format_args!("tensor {shown} ends at byte {end} of {len}")));
            }
            if extent.start < free {
                return corrupt("overlaps the one before it");
            }
            free = extent.end;
            if self.0.insert(name, tensor).is_some() {
                return corrupt("appears twice");
            }
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}
