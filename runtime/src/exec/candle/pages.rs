//! The pool of KV pages. A page is an f16 tensor `[layer][token][every head's key, then every head's value]`.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use half::f16;
use tallow_models::graph::Cache;

use super::attention::Rotation;
use crate::exec::{PAGE_TOKENS, PageId, Place, Run};

pub(super) struct Pages {
    pub shape: Cache,
    device: Device,
    /// `None` until first written.
    pages: Vec<Option<Tensor>>,
}

impl Pages {
    pub fn new(shape: &Cache, device: &Device) -> Pages {
        Pages { shape: shape.clone(), device: device.clone(), pages: Vec::new() }
    }

    pub fn grow(&mut self, pages: usize) {
        self.pages.resize(pages.max(self.pages.len()), None);
    }

    /// Writes one layer's keys and values, which have a row for each token of the batch.
    pub fn store(&mut self, layer: usize, runs: &[Run], keys: &Tensor, values: &Tensor) -> Result<()> {
        let (rows, mut row) = (join(keys, values)?, 0);
        for run in runs {
            for (place, len) in places(run.pages, run.position..run.position + run.len) {
                self.writable(place.page)?.get(layer)?.slice_set(&rows.narrow(0, row, len)?, 0, place.offset)?;
                row += len;
            }
        }
        Ok(())
    }

    /// One layer's keys and values at a stream's `positions`, a row for each.
    pub fn gather(&self, layer: usize, table: &[PageId], positions: Range<usize>) -> Result<(Tensor, Tensor)> {
        let piece = |(place, len): (Place, usize)| self.written(place.page)?.get(layer)?.narrow(0, place.offset, len);
        self.split(&Tensor::cat(&places(table, positions).map(piece).collect::<Result<Vec<_>>>()?, 0)?)
    }

    pub fn copy(&mut self, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        let mut tokens = self.written(from.page)?.narrow(1, from.offset, len)?.force_contiguous()?;
        if shift != 0 {
            let turn = |(layer, &rope): (usize, &usize)| {
                let (keys, values) = self.split(&tokens.get(layer)?)?;
                let rotation = Rotation::new(&self.shape.ropes[rope], [shift as f64].into_iter(), &self.device)?;
                join(&rotation.turn(&keys, self.shape.key_width)?, &values)
            };
            tokens = Tensor::stack(&self.shape.rope_of.iter().enumerate().map(turn).collect::<Result<Vec<_>>>()?, 0)?;
        }
        self.writable(to.page)?.slice_set(&tokens, 1, to.offset)
    }

    pub fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        let halves = self.written(page)?.narrow(1, 0, len)?.transpose(0, 1)?.flatten_all()?.to_vec1::<f16>()?;
        out.extend(halves.iter().flat_map(|half| half.to_le_bytes()));
        Ok(())
    }

    pub fn import(&mut self, page: PageId, bytes: &[u8]) -> Result<()> {
        let halves = bytes.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half));
        let tokens = Tensor::from_iter(halves, &self.device)?.reshape(((), self.shape.layers, self.row_len()))?;
        self.writable(page)?.slice_set(&tokens.transpose(0, 1)?.contiguous()?, 1, 0)
    }

    fn row_len(&self) -> usize {
        self.shape.heads * (self.shape.key_width + self.shape.value_width)
    }

    /// The reverse of [`join`].
    fn split(&self, rows: &Tensor) -> Result<(Tensor, Tensor)> {
        let (rows, keys) = (rows.to_dtype(DType::F32)?, self.shape.heads * self.shape.key_width);
        Ok((rows.narrow(1, 0, keys)?, rows.narrow(1, keys, self.row_len() - keys)?))
    }

    fn written(&self, page: PageId) -> Result<&Tensor> {
        self.pages[page as usize].as_ref().ok_or_else(|| candle_core::Error::msg(format!("page {page} is blank")))
    }

    fn writable(&mut self, page: PageId) -> Result<&Tensor> {
        if self.pages[page as usize].is_none() {
            let shape = (self.shape.layers, PAGE_TOKENS, self.row_len());
            self.pages[page as usize] = Some(Tensor::zeros(shape, DType::F16, &self.device)?);
        }
        self.written(page)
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
