//! Where each tensor of a model lies, whatever kind of file holds it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use tallow_kernels::formats::Format;

use super::Piece;
use crate::error::{Error, Result, grouped, quoted};

/// A tensor that lies wholly inside its files.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    /// Its bytes, in pieces of equal length. It has several if it was stacked or split, as experts are.
    pub pieces: Vec<Piece>,
    /// The slowest axis first, as PyTorch has it.
    pub shape: Vec<usize>,
    pub format: Format,
}

impl Tensor {
    /// The file of its first piece.
    pub fn path(&self) -> &Path {
        &self.pieces[0].file.path
    }

    /// The range of its file's bytes that it takes. The arithmetic saturates, because the shape is not yet trusted.
    fn extent(&self) -> Range<u128> {
        let values = self.shape.iter().fold(1u128, |product, &axis| product.saturating_mul(axis as u128));
        let block_bytes = self.pieces[0].block_bytes(self.format);
        let bytes = (values / self.format.block_len() as u128).saturating_mul(block_bytes as u128);
        let start = u128::from(self.pieces[0].offset);
        start..bytes.saturating_add(start)
    }

    pub fn cols(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// Appends a range of its values, in whole blocks of its format.
    pub fn read(&self, values: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let piece_len = self.shape.iter().product::<usize>() / self.pieces.len();
        let mut next = values.start;
        while next < values.end {
            let piece = &self.pieces[next / piece_len];
            let first_in_piece = next % piece_len;
            let len = (piece_len - first_in_piece).min(values.end - next);
            let out_start = out.len();
            out.resize(out_start + self.format.bytes(len), 0);
            piece.read(self.format, first_in_piece, &mut out[out_start..])?;
            next += len;
        }
        Ok(())
    }

    /// Reads a range of its values, in whole blocks, as `f32`.
    pub fn values(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut bytes = Vec::new();
        let mut values = vec![0.0; range.len()];
        self.read(range, &mut bytes)?;
        self.format.dequantize(&bytes, &mut values);
        Ok(values)
    }
}

/// A model's tensors by name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tensors(pub(super) BTreeMap<String, Tensor>);

impl Tensors {
    /// Adds all the tensors of one file, once each is known to have a place of its own inside it.
    pub fn add_file(&mut self, mut tensors: Vec<(String, Tensor)>) -> Result<()> {
        tensors.sort_by_key(|(_, tensor)| tensor.pieces[0].offset);
        let mut previous_end = 0;
        for (name, tensor) in tensors {
            let file = tensor.pieces[0].file.clone();
            let extent = tensor.extent();
            let shown = quoted(&name);
            let corrupt = |cause: &str| Err(Error::corrupt(&file.path, format_args!("tensor {shown} {cause}")));
            if !tensor.cols().is_multiple_of(tensor.format.block_len()) {
                return corrupt(&format!("has rows of {}, not whole {} blocks", tensor.cols(), tensor.format));
            }
            if extent.end > file.len().into() {
                let end = grouped(extent.end);
                let len = grouped(file.len());
                return Err(Error::cut_short(&file.path, format_args!("tensor {shown} ends at byte {end} of {len}")));
            }
            if extent.start < previous_end {
                return corrupt("overlaps the one before it");
            }
            previous_end = extent.end;
            if self.0.insert(name, tensor).is_some() {
                return corrupt("appears twice");
            }
        }
        Ok(())
    }

    pub fn renamed(self, rename: impl Fn(&str) -> String) -> Tensors {
        Tensors(self.0.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect())
    }

    pub fn without(mut self, is_unwanted: impl Fn(&str) -> bool) -> Tensors {
        self.0.retain(|name, _| !is_unwanted(name));
        self
    }

    /// Gives a tensor the shape that `new_shape` makes of its own, if that has as many values.
    pub fn reshape(&mut self, name: &str, new_shape: impl FnOnce(&[usize]) -> Option<Vec<usize>>) {
        let Some(tensor) = self.0.get_mut(name) else { return };
        let values: usize = tensor.shape.iter().product();
        if let Some(shape) = new_shape(&tensor.shape).filter(|shape| shape.iter().product::<usize>() == values) {
            tensor.shape = shape;
        }
    }

    /// If a tensor is a convolution over two frames of three colours, keeps the first frame under its name, and gives
    /// the second that name with `.1`. No data is read: only the pieces change.
    pub fn split_frames(&mut self, name: &str) {
        // Each of these would take a piece.
        const MAX_PLANES: usize = 1 << 16;
        let Some(both) = self.0.get(name).filter(|tensor| tensor.format.block_len() == 1).cloned() else { return };
        let [ref outer @ .., 2, height, width] = both.shape[..] else { return };
        let planes = outer.iter().fold(1, |product: usize, &axis| product.saturating_mul(axis));
        if !(1..=MAX_PLANES).contains(&planes) || !planes.is_multiple_of(3) {
            return;
        }
        for (frame, name) in [name.to_owned(), format!("{name}.1")].into_iter().enumerate() {
            let piece = |plane: usize| both.pieces[0].skipping(both.format, (2 * plane + frame) * height * width);
            let shape = vec![planes / 3, 3, height, width];
            self.0.insert(name, Tensor { pieces: (0..planes).map(piece).collect(), shape, format: both.format });
        }
    }

    /// Cuts each matrix whose name ends in `fused` in two, whose names end in `parts` instead. `second_rows` gives the
    /// rows of the second from those of both.
    pub fn split_rows(&mut self, fused: &str, parts: [&str; 2], second_rows: impl Fn(usize) -> usize) {
        let is_fused = |name: &String, tensor: &mut Tensor| name.ends_with(fused) && tensor.shape.len() == 2;
        let matrices = Vec::from_iter(self.0.extract_if(.., is_fused));
        for (name, both) in matrices {
            let [rows, cols] = [both.shape[0], both.shape[1]];
            let first_rows = rows.saturating_sub(second_rows(rows));
            for (part, rows) in parts.into_iter().zip([0..first_rows, first_rows..rows]) {
                let piece = both.pieces[0].skipping(both.format, rows.start * cols);
                let tensor = Tensor { pieces: vec![piece], shape: vec![rows.len(), cols], format: both.format };
                self.0.insert(name.replace(fused, part), tensor);
            }
        }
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
