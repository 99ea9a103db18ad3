//! A pool of KV pages. Each layer has one f16 tensor with a row for each token of each page:
//! `[page × 32 tokens][every head's key, then every head's value]`.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use half::f16;
use tallow_kernels::cuda::attention::{Heads, Rope, TokenCopy};
use tallow_kernels::cuda::{Gpu, plain};
use tallow_kernels::ops::AttentionSequence;
use tallow_models::graph::{Layers, Pairing};

use super::attention::{RotatedAt, Rotation};
use crate::exec::{PAGE_TOKENS, PageId, Place};

/// Past its plan, the pool grows by this many pages at a time.
const GROWTH_PAGES: usize = 16;

pub(super) struct TensorPool {
    pub kind: Layers,
    /// The same sizes and rotation, as the CUDA kernels take them.
    pub heads: Heads,
    rope: Rope,
    pub layers: Vec<Tensor>,
    planned_pages: usize,
}

impl TensorPool {
    /// On a GPU, the planned pages are allocated at once, so that no other process can have their memory.
    pub fn new(kind: &Layers, planned_pages: usize, device: &Device) -> Result<TensorPool> {
        let heads =
            Heads { count: kind.heads, key_width: kind.key_width, value_width: kind.value_width, latent: kind.latent };
        let rope =
            plain::rope(&kind.rope.frequencies, &kind.rope.axes, kind.rope.pairing == Pairing::Adjacent, device)?;
        let initial_pages = if device.is_cpu() { 1 } else { planned_pages };
        let shape = (initial_pages * PAGE_TOKENS, heads.row_len());
        let layers = (0..kind.count).map(|_| Tensor::zeros(shape, DType::F16, device)).collect::<Result<_>>()?;
        Ok(TensorPool { kind: kind.clone(), heads, rope, layers, planned_pages })
    }

    /// Makes room for at least `pages`. Within its plan, the pool grows to twice that. The layers are reallocated one
    /// at a time, so that only one is ever in memory twice.
    pub fn grow(&mut self, pages: usize) -> Result<()> {
        let wanted = if pages <= self.planned_pages {
            (2 * pages).min(self.planned_pages)
        } else {
            pages.next_multiple_of(GROWTH_PAGES)
        };
        for layer in self.layers.iter_mut().filter(|layer| layer.dims()[0] < pages * PAGE_TOKENS) {
            let grown = Tensor::zeros((wanted * PAGE_TOKENS, self.heads.row_len()), DType::F16, layer.device())?;
            grown.slice_set(layer, 0, 0)?;
            *layer = grown;
        }
        Ok(())
    }

    /// Writes one layer's keys and values, which have a row for each token of the batch.
    pub fn store(&self, layer: usize, sequences: &[AttentionSequence], keys: &Tensor, values: &Tensor) -> Result<()> {
        let rows = self.join(keys, values)?;
        let mut row = 0;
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
        let mut pieces = Vec::new();
        for (place, len) in places(table, positions) {
            pieces.push(self.layers[layer].narrow(0, place.row(), len)?);
        }
        self.split(&Tensor::cat(&pieces, 0)?)
    }

    /// Whether the plain path's CUDA kernels can attend in these layers. If not, Candle's general ops do.
    pub fn suits_plain_kernels(&self) -> bool {
        self.kind.rope.long.is_none() && self.kind.temperature.is_none() && !self.kind.latent
    }

    /// One layer, as the CUDA kernels take it.
    pub fn layer(&self, layer: usize) -> plain::Pages<'_> {
        plain::Pages { pool: &self.layers[layer], heads: self.heads, rope: &self.rope }
    }

    /// Makes the copy in every layer.
    pub fn copy(&self, gpu: Option<&Gpu>, copy: TokenCopy) -> Result<()> {
        let TokenCopy { from, to, len, shift } = copy;
        for (index, layer) in self.layers.iter().enumerate() {
            if let Some(gpu) = gpu {
                gpu.copy_tokens(self.layer(index), copy)?;
                continue;
            }
            let (keys, values) = self.split(&layer.narrow(0, from, len)?)?;
            let position = RotatedAt { position: [shift as f64; 3], long_rope: false };
            let rotation = Rotation::new(&self.kind.rope, &[position], layer.device())?;
            let keys = if shift == 0 { keys } else { rotation.apply(&keys, self.heads.key_width)? };
            layer.slice_set(&self.join(&keys, &values)?, 0, to)?;
        }
        Ok(())
    }

    /// Appends a page's first `len` tokens to `out`, as little-endian f16 in the order `[token][layer][row]`.
    pub fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        let mut by_layer = Vec::new();
        for layer in &self.layers {
            by_layer.push(layer.narrow(0, page as usize * PAGE_TOKENS, len)?);
        }
        let halves = Tensor::stack(&by_layer, 1)?.flatten_all()?.to_vec1::<f16>()?;
        out.extend(halves.iter().flat_map(|half| half.to_le_bytes()));
        Ok(())
    }

    /// The reverse of [`TensorPool::export`].
    pub fn import(&self, page: PageId, bytes: &[u8]) -> Result<()> {
        let halves = bytes.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half));
        let tokens = Tensor::from_iter(halves, self.layers[0].device())?;
        let tokens = tokens.reshape(((), self.layers.len(), self.heads.row_len()))?;
        for (index, layer) in self.layers.iter().enumerate() {
            let rows = tokens.get_on_dim(1, index)?.contiguous()?;
            layer.slice_set(&rows, 0, page as usize * PAGE_TOKENS)?;
        }
        Ok(())
    }

    /// Keys and values as the rows of a page.
    fn join(&self, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
        let rows = if self.heads.latent { keys.clone() } else { Tensor::cat(&[keys, values], 1)? };
        rows.to_dtype(DType::F16)?.contiguous()
    }

    /// The reverse of [`TensorPool::join`].
    fn split(&self, rows: &Tensor) -> Result<(Tensor, Tensor)> {
        let Heads { count, key_width, value_width, latent } = self.heads;
        let rows = rows.to_dtype(DType::F32)?;
        let keys = rows.narrow(1, 0, count * key_width)?;
        let values = if latent {
            rows.reshape(((), count, key_width))?.narrow(2, key_width - value_width, value_width)?.flatten_from(1)?
        } else {
            rows.narrow(1, count * key_width, count * value_width)?
        };
        Ok((keys, values))
    }
}

/// Where a stream's `positions` lie: the first place and the number of tokens in each page.
fn places(table: &[PageId], positions: Range<usize>) -> impl Iterator<Item = (Place, usize)> {
    (positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)).map(move |index| {
        let start = positions.start.max(index * PAGE_TOKENS);
        let end = positions.end.min((index + 1) * PAGE_TOKENS);
        (Place { page: table[index], offset: start % PAGE_TOKENS }, end - start)
    })
}
