//! A pool of KV pages. A layer's is one f16 tensor, `[page × 32 tokens][every head's key, then every head's value]`.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use half::f16;
use tallow_kernels::cuda::{Heads, Launcher, Rope};
use tallow_kernels::ops::AttentionSequence;
use tallow_models::graph::{Layers, Pairing};

use super::attention::Rotation;
use crate::exec::{PAGE_TOKENS, PageId, Place};

/// Past its plan, the pool grows by this many pages at a time.
const BEYOND: usize = 16;

pub(super) struct TensorPool {
    pub kind: Layers,
    /// The same sizes and rotation, as the CUDA kernels take them.
    pub heads: Heads,
    pub rope: Rope,
    pub layers: Vec<Tensor>,
    planned: usize,
}

impl Place {
    pub(super) fn row(self) -> usize {
        self.page as usize * PAGE_TOKENS + self.offset
    }
}

impl TensorPool {
    /// On a GPU, the `planned` pages are taken at once, so that no other process can have their memory.
    pub fn new(kind: &Layers, planned: usize, device: &Device) -> Result<TensorPool> {
        let heads = Heads { count: kind.heads, key_width: kind.key_width, value_width: kind.value_width };
        let rope = Rope::new(&kind.rope.frequencies, kind.rope.pairing == Pairing::Adjacent, device)?;
        let shape = (if device.is_cpu() { 1 } else { planned } * PAGE_TOKENS, heads.row_len());
        let layers = (0..kind.count).map(|_| Tensor::zeros(shape, DType::F16, device)).collect::<Result<_>>()?;
        Ok(TensorPool { kind: kind.clone(), heads, rope, layers, planned })
    }

    /// A layer at a time, so that only one is ever held twice.
    pub fn grow(&mut self, pages: usize) -> Result<()> {
        let wanted = if pages <= self.planned { (2 * pages).min(self.planned) } else { pages.next_multiple_of(BEYOND) };
        for layer in self.layers.iter_mut().filter(|layer| layer.dims()[0] < pages * PAGE_TOKENS) {
            let grown = Tensor::zeros((wanted * PAGE_TOKENS, self.heads.row_len()), DType::F16, layer.device())?;
            grown.slice_set(layer, 0, 0)?;
            *layer = grown;
        }
        Ok(())
    }

    /// Writes one layer's keys and values, which have a row for each token of the batch.
    pub fn store(&self, layer: usize, sequences: &[AttentionSequence], keys: &Tensor, values: &Tensor) -> Result<()> {
        let (rows, mut row) = (join(keys, values)?, 0);
        for sequence in sequences {
            for (place, len) in places(sequence.pages, sequence.position..sequence.position + sequence.len) {
                self.layers[layer].slice_set(&rows.narrow(0, row, len)?, 0, place.row())?;
                row += len;
            }
        }
        Ok(())
    }

    /// One layer's keys and values at a stream's `positions`, a row for each.
    pub fn gather(&self, layer: usize, table: &[PageId], positions: Range<usize>) -> Result<(Tensor, Tensor)> {
        let piece = |(place, len): (Place, usize)| self.layers[layer].narrow(0, place.row(), len);
        self.split(&Tensor::cat(&places(table, positions).map(piece).collect::<Result<Vec<_>>>()?, 0)?)
    }

    pub fn copy(&self, launcher: Option<&Launcher>, rows @ [from, to, len]: [usize; 3], shift: isize) -> Result<()> {
        self.layers.iter().try_for_each(|pool| {
            if let Some(launcher) = launcher {
                return launcher.copy(pool, self.heads, &self.rope, rows, shift);
            }
            let (keys, values) = self.split(&pool.narrow(0, from, len)?)?;
            let rotation = Rotation::new(&self.kind.rope, [shift as f64].into_iter(), pool.device())?;
            let keys = if shift == 0 { keys } else { rotation.turn(&keys, self.heads.key_width)? };
            pool.slice_set(&join(&keys, &values)?, 0, to)
        })
    }

    pub fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        let layers = self.layers.iter().map(|layer| layer.narrow(0, page as usize * PAGE_TOKENS, len));
        let halves = Tensor::stack(&layers.collect::<Result<Vec<_>>>()?, 1)?.flatten_all()?.to_vec1::<f16>()?;
        out.extend(halves.iter().flat_map(|half| half.to_le_bytes()));
        Ok(())
    }

    pub fn import(&self, page: PageId, bytes: &[u8]) -> Result<()> {
        let halves = bytes.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half));
        let tokens = Tensor::from_iter(halves, self.layers[0].device())?;
        let tokens = tokens.reshape(((), self.layers.len(), self.heads.row_len()))?;
        let write = |(index, layer): (usize, &Tensor)| {
            layer.slice_set(&tokens.get_on_dim(1, index)?.contiguous()?, 0, page as usize * PAGE_TOKENS)
        };
        self.layers.iter().enumerate().try_for_each(write)
    }

    /// The reverse of [`join`].
    fn split(&self, rows: &Tensor) -> Result<(Tensor, Tensor)> {
        let (rows, keys) = (rows.to_dtype(DType::F32)?, self.heads.count * self.heads.key_width);
        Ok((rows.narrow(1, 0, keys)?, rows.narrow(1, keys, self.heads.row_len() - keys)?))
    }
}

/// Keys and values as the rows of a page.
fn join(keys: &Tensor, values: &Tensor) -> Result<Tensor> {
    Tensor::cat(&[keys, values], 1)?.to_dtype(DType::F16)?.contiguous()
}

/// Where a stream's `positions` lie: the first place and the number of tokens in each page.
fn places(table: &[PageId], positions: Range<usize>) -> impl Iterator<Item = (Place, usize)> {
    (positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)).map(move |index| {
        let (start, end) = (positions.start.max(index * PAGE_TOKENS), positions.end.min((index + 1) * PAGE_TOKENS));
        (Place { page: table[index], offset: start % PAGE_TOKENS }, end - start)
    })
}
