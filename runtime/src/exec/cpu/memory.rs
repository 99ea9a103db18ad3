//! The CPU executor's memory of its streams: their KV pages and recurrent states, and the current batch in the form
//! that the kernels read.

use tallow_kernels::cpu::attention::{self, Layer, PagePool, Rotation, Schedule, Slabs};
use tallow_kernels::cpu::recurrent::States;
use tallow_kernels::cpu::{Buffer, Kernels, Team};
use tallow_kernels::ops::RecurrentSequence;
use tallow_models::graph::{Cache, Layers, Pairing, Rope};

use super::unmappable;
use crate::exec::cache_shape::shape;
use crate::exec::{Batch, Pool, Sequence};
use crate::{CacheType, Error, Result};

/// Floats in the slab of a stream, which serves one pool at a time. Its size is the same for every cache type.
pub(super) fn slab_len(cache: &Cache, window: usize) -> usize {
    let len_for = |layers: &Layers| attention::slab_len(&shape(layers, CacheType::F16), layers.group, window);
    cache.pools.iter().flatten().map(len_for).max().unwrap_or(0)
}

pub(super) struct Memory {
    cache: Cache,
    /// Indexed by [`Pool`]. A pool that no layer uses is None.
    pub pages: [Option<PagePool>; 2],
    /// The current batch's attention work in each pool.
    schedules: [Schedule; 2],
    /// The same for a head that only reads the model's keys.
    reading_schedules: [Schedule; 2],
    /// Whether those are the current ones.
    only_reads: bool,
    pub slabs: Slabs,
    /// All recurrent states, one after another, each of `cache.state_len` floats.
    states: Buffer,
    /// The current batch, as the recurrent layers read it.
    sequences: Vec<RecurrentSequence>,
}

impl Memory {
    pub fn new(cache: &Cache, cache_type: CacheType, states: usize) -> Result<Memory> {
        let widths = cache.pools.iter().flatten().map(|layers| layers.key_width.max(layers.value_width));
        if let Some(width) = widths.max().filter(|&width| width > attention::MAX_WIDTH) {
            return Err(Error::Unsupported(format!(
                "the model's attention heads have {width} elements, and the CPU kernels take at most {}. Try the \
                 candle-cpu device.",
                attention::MAX_WIDTH
            )));
        }
        let pages = |layers: &Layers| {
            let adjacent = layers.rope.pairing == Pairing::Adjacent;
            let long_frequencies = layers.rope.long_frequencies().to_vec();
            let Rope { frequencies, axes, .. } = layers.rope.clone();
            PagePool::new(shape(layers, cache_type), Rotation { adjacent, frequencies, long_frequencies, axes })
        };
        Ok(Memory {
            cache: cache.clone(),
            pages: cache.pools.each_ref().map(|layers| layers.as_ref().map(pages)),
            schedules: Default::default(),
            reading_schedules: Pool::ALL.map(|_| Schedule::for_reading()),
            only_reads: false,
            slabs: Slabs::default(),
            states: Buffer::new(states * cache.state_bytes()).map_err(unmappable("the streams' states"))?,
            sequences: Vec::new(),
        })
    }

    /// Prepares for a batch, once for all its layers.
    pub fn plan(&mut self, batch: &Batch) {
        self.plan_attention(|| batch.sequences.iter().copied());
        self.sequences.clear();
        self.sequences.extend(batch.recurrent_sequences(self.cache.state_len));
    }

    pub fn plan_attention<'a, I: Iterator<Item = Sequence<'a>>>(&mut self, sequences: impl Fn() -> I) {
        self.only_reads = false;
        self.plan_schedules(sequences);
    }

    /// Prepares for layers that store nothing, and whose sequences may therefore end in pages that they share.
    pub fn plan_reading(&mut self, batch: &Batch) {
        self.only_reads = true;
        self.plan_schedules(|| batch.sequences.iter().copied());
    }

    fn plan_schedules<'a, I: Iterator<Item = Sequence<'a>>>(&mut self, sequences: impl Fn() -> I) {
        let schedules = if self.only_reads { &mut self.reading_schedules } else { &mut self.schedules };
        for pool in Pool::ALL {
            let Some(pages) = &self.pages[pool as usize] else { continue };
            let layers = self.cache.layers(pool);
            let in_pool = sequences().map(|sequence| sequence.in_layers(layers));
            schedules[pool as usize].plan(pages, layers.group, layers.sliding_window, in_pool);
        }
    }

    pub fn attend(&mut self, kernels: &Kernels, team: &Team, pool: Pool, layer: Layer, out: &mut [f32]) {
        let pages = self.pages[pool as usize].as_mut().expect("an op names only a pool that has layers");
        let schedules = if self.only_reads { &self.reading_schedules } else { &self.schedules };
        kernels.attention(team, pages, &mut self.slabs, &schedules[pool as usize], layer, out);
    }

    /// The states as one recurrent layer sees them. Its part of each state begins at `offset`.
    pub fn layer(&mut self, offset: usize) -> States<'_> {
        States { all: bytemuck::cast_slice_mut(&mut self.states), offset, sequences: &self.sequences }
    }

    fn state_range(&self, state: usize) -> std::ops::Range<usize> {
        state * self.cache.state_len..(state + 1) * self.cache.state_len
    }

    pub fn state(&self, state: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.states)[self.state_range(state)]
    }

    pub fn state_mut(&mut self, state: usize) -> &mut [f32] {
        let range = self.state_range(state);
        &mut bytemuck::cast_slice_mut(&mut self.states)[range]
    }

    pub fn copy_state(&mut self, from: usize, to: usize) {
        let from = self.state_range(from);
        let to = self.state_range(to).start;
        bytemuck::cast_slice_mut::<u8, f32>(&mut self.states).copy_within(from, to);
    }
}
