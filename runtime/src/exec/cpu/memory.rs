//! What the CPU keeps of streams: their pages, their recurrent states, and the present batch as the kernels read it.

use tallow_kernels::cpu::attention::{self, Layer, PagePool, Rotation, Schedule, Slabs};
use tallow_kernels::cpu::recurrent::States;
use tallow_kernels::cpu::{Buffer, Kernels, Team};
use tallow_kernels::ops::RecurrentSequence;
use tallow_models::graph::{Cache, Layers, Pairing};

use super::unmappable;
use crate::exec::cache_shape::shape;
use crate::exec::{Batch, Pool, Sequence};
use crate::{CacheType, Error, Result};

/// Floats in the slab of a stream, which serves one pool at a time. Its size is the same for every cache type.
pub(super) fn slab_len(cache: &Cache, window: usize) -> usize {
    cache
        .pools
        .iter()
        .flatten()
        .map(|layers| attention::slab_len(&shape(layers, CacheType::F16), layers.group, window))
        .max()
        .unwrap_or(0)
}

pub(super) struct Memory {
    cache: Cache,
    pub pages: [Option<PagePool>; 2],
    schedules: [Schedule; 2],
    pub slabs: Slabs,
    states: Buffer,
    sequences: Vec<RecurrentSequence>,
}

impl Memory {
    pub fn new(cache: &Cache, cache_type: CacheType, states: usize) -> Result<Memory> {
        let widths = cache.pools.iter().flatten().map(|layers| layers.key_width.max(layers.value_width));
        if let Some(width) = widths.max().filter(|&width| width > attention::MAX_WIDTH) {
            return Err(Error::Unsupported(format!(
                "the model's attention heads have {width} elements, and the CPU kernels take at most {}. Try the candle-cpu device.",
                attention::MAX_WIDTH
            )));
        }
        let pages = |layers: &Layers| {
            let adjacent = layers.rope.pairing == Pairing::Adjacent;
            let frequencies = layers.rope.frequencies.clone();
            PagePool::new(shape(layers, cache_type), Rotation { adjacent, frequencies })
        };
        Ok(Memory {
            cache: cache.clone(),
            pages: cache.pools.each_ref().map(|layers| layers.as_ref().map(pages)),
            schedules: Default::default(),
            slabs: Slabs::default(),
            states: Buffer::new(states * cache.state_bytes()).map_err(unmappable("the streams' states"))?,
            sequences: Vec::new(),
        })
    }

    pub fn plan(&mut self, batch: &Batch) {
        self.plan_attention(|| batch.sequences.iter().copied());
        self.sequences.clear();
        self.sequences.extend(batch.recurrent_sequences(self.cache.state_len));
    }

    pub fn plan_attention<'a, I: Iterator<Item = Sequence<'a>>>(&mut self, sequences: impl Fn() -> I) {
        for (pool, (pages, schedule)) in Pool::ALL.into_iter().zip(self.pages.iter().zip(&mut self.schedules)) {
            if let Some(pages) = pages {
                let Layers { group, sliding_window, .. } = *self.cache.layers(pool);
                schedule.plan(pages, group, sliding_window, sequences().map(|sequence| sequence.in_pool(pool)));
            }
        }
    }

    pub fn attend(&mut self, kernels: &Kernels, team: &Team, pool: Pool, layer: Layer, out: &mut [f32]) {
        let pages = self.pages[pool as usize].as_mut().expect("an op names only a pool that has layers");
        kernels.attention(team, pages, &mut self.slabs, &self.schedules[pool as usize], layer, out);
    }

    /// The layer whose part of each state is at `offset`.
    pub fn layer(&mut self, offset: usize) -> States<'_> {
        States { all: bytemuck::cast_slice_mut(&mut self.states), offset, sequences: &self.sequences }
    }

    fn range(&self, state: usize) -> std::ops::Range<usize> {
        state * self.cache.state_len..(state + 1) * self.cache.state_len
    }

    pub fn state(&self, state: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.states)[self.range(state)]
    }

    pub fn state_mut(&mut self, state: usize) -> &mut [f32] {
        let range = self.range(state);
        &mut bytemuck::cast_slice_mut(&mut self.states)[range]
    }

    pub fn copy_state(&mut self, from: usize, to: usize) {
        let from = self.range(from);
        let to = self.range(to).start;
        bytemuck::cast_slice_mut::<u8, f32>(&mut self.states).copy_within(from, to);
    }
}
