//! The GPU's memory of its streams: their KV pages and recurrent states. All that is planned is allocated at load, so
//! that no other process can take it.

use candle_core::Result;
use tallow_kernels::cuda::attention::{self, Rope, Shape, TokenCopy};
use tallow_kernels::cuda::{Gpu, Span};
use tallow_kernels::ops::CacheFormat;
use tallow_models::graph::{Cache, Layers, Pairing};

use super::attention_shape;
use crate::CacheType;
use crate::exec::{Capacity, KvPart, PAGE_TOKENS, PageId, Place, Pool, cache_shape};

/// Past its plan, a pool grows by this many pages at a time.
const GROWTH_PAGES: usize = 16;

/// What [`Rope::rotaries`] holds for these layers.
pub(super) fn rope_table(Layers { rope, .. }: &Layers) -> Vec<[u32; 2]> {
    [Rope::table(&rope.frequencies, &rope.axes), Rope::table(rope.long_frequencies(), &rope.axes)].concat()
}

/// The pages of one pool.
pub(super) struct Pages {
    pub shape: Shape,
    pub format: CacheFormat,
    pub rope: Rope,
    /// Each is `[page × 32 tokens][every head's key, then every head's value]`.
    pub layers: Vec<Span>,
}

impl Pages {
    fn new(gpu: &Gpu, layers: &Layers, cache_type: CacheType, pages: usize) -> Result<Pages> {
        let format = cache_shape::shape(layers, cache_type).format;
        let table = rope_table(layers);
        let rotaries = gpu.allocate(size_of_val(&table[..]))?;
        gpu.upload(bytemuck::cast_slice(&table), &rotaries)?;
        let shape = attention_shape(layers);
        let layer_bytes = pages * PAGE_TOKENS * shape.heads.row_bytes(format);
        Ok(Pages {
            shape,
            format,
            rope: Rope {
                rotaries,
                pairs: layers.rope.frequencies.len(),
                adjacent: layers.rope.pairing == Pairing::Adjacent,
            },
            layers: (0..layers.count).map(|_| gpu.allocate(layer_bytes)).collect::<Result<_>>()?,
        })
    }

    fn row_bytes(&self) -> usize {
        self.shape.heads.row_bytes(self.format)
    }

    pub fn has(&self, pages: usize) -> bool {
        self.layers.iter().all(|layer| layer.size() >= pages * PAGE_TOKENS * self.row_bytes())
    }

    /// Moves the layers to larger allocations, one at a time, so that only one is ever in memory twice.
    pub fn grow(&mut self, gpu: &Gpu, pages: usize) -> Result<()> {
        let bytes = pages.next_multiple_of(GROWTH_PAGES) * PAGE_TOKENS * self.row_bytes();
        for layer in self.layers.iter_mut().filter(|layer| layer.size() < bytes) {
            let grown = gpu.allocate(bytes)?;
            gpu.copy(layer, &grown)?;
            *layer = grown;
        }
        Ok(())
    }

    pub fn copy(&self, gpu: &Gpu, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        let heads = self.shape.heads;
        let bytes_at = |place: Place| place.row() * self.row_bytes()..(place.row() + len) * self.row_bytes();
        for layer in &self.layers {
            if self.format == CacheFormat::F16 {
                let copy = TokenCopy { from: from.row(), to: to.row(), len, shift };
                gpu.launch(&attention::copy_tokens(layer, heads, &self.rope, copy))?;
                continue;
            }
            let target = layer.part(bytes_at(to));
            gpu.copy(&layer.part(bytes_at(from)), &target)?;
            if shift != 0 {
                gpu.launch(&attention::shift_int8_keys(&target, heads, &self.rope, shift))?;
            }
        }
        Ok(())
    }

    fn page_of(&self, layer: &Span, page: PageId) -> Span {
        let page_bytes = PAGE_TOKENS * self.row_bytes();
        layer.part(page as usize * page_bytes..(page as usize + 1) * page_bytes)
    }

    /// Appends a page's first `len` tokens to `out`, in the order `[token][layer][row]`.
    pub fn export(&self, gpu: &Gpu, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        let row_bytes = self.row_bytes();
        let mut by_layer = vec![vec![0; len * row_bytes]; self.layers.len()];
        for (layer, rows) in self.layers.iter().zip(&mut by_layer) {
            gpu.download(&self.page_of(layer, page), rows)?;
        }
        for token in 0..len {
            for rows in &by_layer {
                out.extend(&rows[token * row_bytes..][..row_bytes]);
            }
        }
        Ok(())
    }

    /// The reverse of [`Pages::export`].
    pub fn import(&self, gpu: &Gpu, page: PageId, bytes: &[u8]) -> Result<()> {
        for (index, layer) in self.layers.iter().enumerate() {
            let rows = bytes.chunks_exact(self.row_bytes()).skip(index).step_by(self.layers.len());
            let mut rows = Vec::from_iter(rows.flatten().copied());
            for row in rows.chunks_exact_mut(self.row_bytes()) {
                self.shape.heads.sanitize_imported_row(self.format, row);
            }
            gpu.upload(&rows, &self.page_of(layer, page))?;
        }
        Ok(())
    }
}

pub(super) struct Memory {
    /// Indexed by [`Pool`]. A pool that no layer on the GPU uses is None.
    pub pools: [Option<Pages>; 2],
    /// All recurrent states, one after another.
    pub states: Span,
    state_bytes: usize,
}

impl Memory {
    pub fn new(gpu: &Gpu, cache: &Cache, cache_type: CacheType, capacity: Capacity) -> Result<Memory> {
        let [full, sliding] = Pool::ALL.map(|pool| {
            let layers = cache.pools[pool as usize].as_ref();
            layers.map(|layers| Pages::new(gpu, layers, cache_type, capacity.pages[pool as usize])).transpose()
        });
        let states = gpu.allocate(capacity.states * cache.state_bytes())?;
        Ok(Memory { pools: [full?, sliding?], states, state_bytes: cache.state_bytes() })
    }

    /// None if no layer on the GPU is recurrent.
    pub fn state(&self, state: usize) -> Option<Span> {
        (self.state_bytes > 0).then(|| self.states.part(state * self.state_bytes..(state + 1) * self.state_bytes))
    }

    /// All the memory that holds a part: a page has a span in each layer.
    pub fn spans(&self, part: KvPart) -> Vec<Span> {
        match part {
            KvPart::Page(pool, page) => {
                let Some(pages) = &self.pools[pool as usize] else { return Vec::new() };
                pages.layers.iter().map(|layer| pages.page_of(layer, page)).collect()
            }
            KvPart::State(state) => Vec::from_iter(self.state(state)),
        }
    }
}
