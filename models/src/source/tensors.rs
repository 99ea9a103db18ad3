//! Where each tensor of a model lies, whatever kind of file holds it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tallow_kernels::formats::Format;

use super::file::OpenFile;
use crate::error::{Error, Result, grouped, quoted};

/// A tensor that lies wholly inside its files.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// Where its parts start, which are all as long. Only stacked experts have several.
    pub pieces: Vec<(Arc<OpenFile>, u64)>,
    /// The slowest axis first, as PyTorch has it.
    pub shape: Vec<usize>,
    pub format: Format,
}

impl Tensor {
    /// The file of its first piece.
    pub fn path(&self) -> &Path {
        &self.pieces[0].0.path
    }

    /// The bytes of the file that it takes.
    fn extent(&self) -> Range<u128> {
        let values = self.shape.iter().fold(1u128, |product, &axis| product.saturating_mul(axis as u128));
        let bytes = (values / self.format.block_len() as u128).saturating_mul(self.format.block_bytes() as u128);
        self.pieces[0].1.into()..bytes.saturating_add(self.pieces[0].1.into())
    }

    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Appends a range of its values, in whole blocks, as the file stores them.
    pub fn read(&self, values: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let (each, mut at) = (self.shape.iter().product::<usize>() / self.pieces.len(), values.start);
        while at < values.end {
            let ((file, offset), start, len) =
                (&self.pieces[at / each], out.len(), (each - at % each).min(values.end - at));
            out.resize(start + self.format.bytes(len), 0);
            file.read_at(offset + self.format.bytes(at % each) as u64, &mut out[start..])?;
            at += len;
        }
        Ok(())
    }

    /// Decodes such a range.
    pub fn values(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let (mut bytes, mut values) = (Vec::new(), vec![0.0; range.len()]);
        self.read(range, &mut bytes)?;
        self.format.dequantize(&bytes, &mut values);
        Ok(values)
    }
}

/// A model's tensors by name.
#[derive(Debug, Default)]
pub(crate) struct Tensors(pub(super) BTreeMap<String, Tensor>);

impl Tensors {
    /// Adds all the tensors of one file, once each is known to have a place of its own inside it.
    pub fn add_file(&mut self, mut tensors: Vec<(String, Tensor)>) -> Result<()> {
        tensors.sort_by_key(|(_, tensor)| tensor.pieces[0].1);
        let mut free = 0;
        for (name, tensor) in tensors {
            let (file, extent, shown) = (tensor.pieces[0].0.clone(), tensor.extent(), quoted(&name));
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

    pub fn renamed(self, rename: impl Fn(&str) -> String) -> Tensors {
        Tensors(self.0.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect())
    }

    pub fn extend(&mut self, other: Tensors) {
        self.0.extend(other.0);
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }
}
