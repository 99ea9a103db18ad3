//! Paged attention, with RoPE and the write of new keys and values fused in.
//!
//! Keys fall into *segments* of 256 at fixed positions. A query gets a softmax over each segment alone, and these
//! *partials* merge from the first to the last, as in flash decoding. So the result does not depend on which thread
//! computed a segment, or with which other queries. Keys and values are always read back from their page, so that a
//! new one is rounded just as a cached one is.
//!
//! A layer is three runs of the team, whose tasks the [`Schedule`] lists:
//!
//! 1. Sequences in prefill store their keys and values.
//! 2. Each task attends with some query rows of one KV head. In prefill, a task goes through all the segments and
//!    merges as it goes. In decode, each segment is a task, and the last one first stores the new key and value.
//! 3. A decoding sequence with several segments has left their partials in its *slab*, and these are merged.

mod block;
mod float;
mod hadamard;
mod integer;
mod pages;
mod plain;
mod queries;
mod rotation;
mod schedule;
mod segment;
#[cfg(test)]
mod tests;

use std::f32::consts::LOG2_E;
use std::ops::Range;

pub use block::CacheFormat;
pub use pages::{MAX_WIDTH, PagePool, Shape};
pub use rotation::Rotation;
pub use schedule::Schedule;
pub use segment::{GREATEST, SEGMENT, SEGMENT_PAGES, Segment, VALUES, WEIGHT_SUM};

use super::fma::DEPTH;
use super::isa::{LANES, Simd, vectorized};
use super::math::exp2;
use super::memory::{Disjoint, at_mut, prefetch_items};
use super::{Isa, Kernels, Team, Variant};
use crate::ops::{DISTANCES, PAGE_TOKENS, ScoreBias};
use block::Side;
use queries::Queries;
use schedule::{ScheduledSequence, Task};
use segment::{DistanceBiases, partial_len};

/// Writes the partial of each of a segment's rows, `segment.partial_len()` apart. `scratch` is at least 24 KiB.
pub type Attend = fn(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]);

/// The variants of attention. The first is the default.
pub const VARIANTS: &[Variant<Attend>] = &[
    Variant { name: "tiled", exact: true, kernel: tiled },
    Variant { name: "plain", exact: true, kernel: plain::attend },
];

fn tiled(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    match segment.shape.format {
        CacheFormat::F16 => float::attend(isa, segment, partials, scratch),
        CacheFormat::Int8 => integer::attend(isa, segment, partials, scratch),
    }
}

/// The most rows in a task.
const ROWS: usize = 48;

/// The most rows in a task of this shape. Wide and latent heads get fewer, to fit in a thread's scratch.
fn task_rows(shape: &Shape) -> usize {
    if shape.latent || shape.key_width.max(shape.value_width) > DEPTH { ROWS / 2 } else { ROWS }
}

/// Floats in the slab of a stream of `window` tokens.
pub fn slab_len(shape: &Shape, group: usize, window: usize) -> usize {
    window.div_ceil(SEGMENT) * shape.heads * group * partial_len(shape)
}

/// One layer's operands: a row per token, of every head in turn.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Layer<'a> {
    pub index: usize,
    pub q: &'a [f32],
    /// The keys and the values, or None if the layer's pages hold them already. A latent layer ignores the values.
    pub kv: Option<[&'a [f32]; 2]>,
    pub scale: f32,
    /// A bias by distance needs an f16 cache.
    pub bias: Option<ScoreBias<&'a [f32]>>,
    /// If given, only these ascending tokens need an output. The keys and values of all are still stored.
    pub wanted: Option<&'a [usize]>,
}

/// The memory that a layer's tasks share, apart from the pages. Its buffers are kept from step to step.
#[derive(Default)]
pub struct Slabs {
    /// For each slot, the partials of a decoding token, as `[segment][KV head][query head]`.
    slabs: Vec<Vec<f32>>,
    /// Addresses of the schedule's pages and of its sequences' slabs, good only during one layer.
    pages: Vec<Address<u8>>,
    partials: Vec<Address<f32>>,
}

struct Address<T>(*mut T);

// SAFETY: an address is only used by `Work`, which says who may touch what.
unsafe impl<T> Sync for Address<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Address<T> {}

impl Slabs {
    /// Makes slab `index` hold `len` floats: see [`slab_len`].
    pub fn resize(&mut self, index: usize, len: usize) {
        self.slabs.resize_with(self.slabs.len().max(index + 1), Vec::new);
        if self.slabs[index].len() != len {
            self.slabs[index] = vec![0.0; len];
        }
    }
}

impl Kernels {
    /// Rotates and stores a layer's keys and values, and writes each token's attention to `out`.
    pub fn attention(
        &self,
        team: &Team,
        pages: &mut PagePool,
        slabs: &mut Slabs,
        schedule: &Schedule,
        layer: Layer,
        out: &mut [f32],
    ) {
        let shape = pages.shape;
        let group = schedule.group;
        let heads = schedule.tokens * shape.heads;
        assert!(layer.index < shape.layers && schedule.tasks.iter().all(|task| task.head < shape.heads));
        assert!(layer.q.len() == heads * group * shape.key_width && out.len() == heads * group * shape.value_width);
        assert!(layer.kv.is_none() || !schedule.only_reads);
        assert!(shape.format == CacheFormat::F16 || !matches!(layer.bias, Some(ScoreBias::Distances(_))));
        slabs.pages.clear();
        slabs.pages.extend(schedule.table.iter().map(|&page| Address(pages.address(page))));
        slabs.partials.clear();
        for sequence in &schedule.sequences {
            let slab = &mut slabs.slabs[sequence.slot];
            assert!(
                slab.len() >= slab_len(&shape, group, sequence.position + sequence.len),
                "a sequence outgrew its slab"
            );
            slabs.partials.push(Address(slab.as_mut_ptr()));
        }
        let work = Work {
            kernels: self,
            shape,
            block_bytes: shape.block_bytes(),
            rotation: &pages.rotation,
            cos_sin: &schedule.cos_sin,
            slabs,
            schedule,
            layer,
            out: Disjoint::new(out),
        };
        let stores = if layer.kv.is_some() { schedule.stores.len() } else { 0 };
        team.run_with_scratch(stores, |index, scratch| {
            let store = &schedule.stores[index];
            work.store(&schedule.sequences[store.sequence], store.head, store.tokens.clone(), scratch);
        });
        team.run_with_scratch(schedule.tasks.len(), |index, scratch| {
            vectorized!(self.isa, |simd| work.attend(simd, &schedule.tasks[index], scratch));
        });
        team.run(schedule.merges.len() * shape.heads, |index, _| {
            let sequence = schedule.merges[index / shape.heads];
            let head = index % shape.heads;
            vectorized!(self.isa, |simd| work.merge_slab(simd, sequence, head));
        });
    }
}

/// One layer in progress. The pages and slabs are borrowed for as long as it lives.
struct Work<'a> {
    kernels: &'a Kernels,
    shape: Shape,
    block_bytes: usize,
    rotation: &'a Rotation,
    cos_sin: &'a [f32],
    slabs: &'a Slabs,
    schedule: &'a Schedule,
    layer: Layer<'a>,
    out: Disjoint<'a, f32>,
}

impl Work<'_> {
    /// A head's block of the page at `index` in a sequence's table.
    #[inline(always)]
    fn block(&self, sequence: &ScheduledSequence, head: usize, index: usize) -> *mut [u8] {
        let page = &self.slabs.pages[sequence.table + index - sequence.first_page];
        let offset = (self.layer.index * self.shape.heads + head) * self.block_bytes;
        std::ptr::slice_from_raw_parts_mut(page.0.wrapping_add(offset), self.block_bytes)
    }

    /// The partials of a head's rows for one segment, in a sequence's slab.
    #[inline(always)]
    fn partials(&self, sequence: usize, head: usize, segment: usize) -> *mut [f32] {
        let len = self.schedule.group * partial_len(&self.shape);
        let start = self.slabs.partials[sequence].0.wrapping_add((segment * self.shape.heads + head) * len);
        std::ptr::slice_from_raw_parts_mut(start, len)
    }

    #[inline(always)]
    fn cos_sin(&self, token: usize) -> &[f32] {
        let len = 2 * self.rotation.frequencies.len();
        &self.cos_sin[token * len..][..len]
    }

    /// A row's index among all the query heads of the batch.
    #[inline(always)]
    fn query_head(&self, sequence: &ScheduledSequence, head: usize, row: usize) -> usize {
        let group = self.schedule.group;
        ((sequence.token + row / group) * self.shape.heads + head) * group + row % group
    }

    /// Rotates one head's keys of a sequence's `tokens`, which are all in one page, and writes them and their values.
    fn store(&self, sequence: &ScheduledSequence, head: usize, tokens: Range<usize>, scratch: &mut [f32]) {
        let Shape { heads, key_width, value_width, .. } = self.shape;
        let Some([keys, values]) = self.layer.kv else { return };
        // SAFETY: the schedule gives a block that is written to one task, and no other reads it meanwhile.
        let block = unsafe { &mut *self.block(sequence, head, (sequence.position + tokens.start) / PAGE_TOKENS) };
        let key = &mut scratch[..key_width];
        let layout = self.shape.format.layout();
        let index_of = |token: usize| (sequence.token + token) * heads + head;
        // One head's tokens are too far apart for the hardware's prefetcher.
        for token in tokens.clone().skip(1) {
            prefetch_items(keys.as_ptr(), index_of(token) * key_width, key_width);
            prefetch_items(values.as_ptr(), index_of(token) * value_width, value_width);
        }
        for token in tokens {
            let index = index_of(token);
            key.copy_from_slice(&keys[index * key_width..][..key_width]);
            self.rotation.apply(key, self.cos_sin(sequence.token + token));
            let in_page = (sequence.position + token) % PAGE_TOKENS;
            layout.write(self.kernels.isa, &self.shape, block, Side::Key, in_page, key);
            if !self.shape.latent {
                let value = &values[index * value_width..][..value_width];
                layout.write(self.kernels.isa, &self.shape, block, Side::Value, in_page, value);
            }
        }
    }

    /// Runs one task. It writes its rows' outputs, or else leaves their partials in the sequence's slab.
    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, task: &Task, mut scratch: &mut [f32]) {
        let sequence = &self.schedule.sequences[task.sequence];
        let group = self.schedule.group;
        if task.stores {
            self.store(sequence, task.head, 0..1, scratch);
        }
        let tokens = task.rows.start / group..task.rows.end.div_ceil(group);
        if !self.is_wanted(sequence.token + tokens.start..sequence.token + tokens.end) {
            return;
        }
        let rows = task.rows.len();
        let len = partial_len(&self.shape);
        let mut queries = Queries::new(&self.shape, rows, &mut scratch);
        let (merged, scratch) = scratch.split_at_mut(rows * len);
        let (partials, scratch) = scratch.split_at_mut(rows * len);
        self.prepare_queries(simd, sequence, task, &mut queries, scratch);
        for (row, merged) in task.rows.clone().zip(merged.chunks_exact_mut(len)) {
            self.begin(task.head, row, merged);
        }

        let pages = sequence.horizon(tokens.end).div_ceil(PAGE_TOKENS);
        for index in task.segments.clone() {
            let start = index * SEGMENT;
            let first_page = start / PAGE_TOKENS;
            let mut visible = [const { 0..0 }; ROWS];
            for (row, visible) in task.rows.clone().zip(&mut visible) {
                let token = row / group;
                let after_token = sequence.position + token + 1;
                let first = self.schedule.sliding_window.map_or(0, |window| after_token.saturating_sub(window));
                let end = sequence.horizon(token + 1);
                *visible = first.saturating_sub(start).min(SEGMENT)..end.saturating_sub(start).min(SEGMENT);
            }
            let mut blocks = [&[][..]; SEGMENT_PAGES];
            for (page, block) in (first_page..pages).zip(&mut blocks).filter(|(page, _)| *page >= sequence.first_page) {
                // SAFETY: only a task that stores writes a block now, and only it has that block's segment.
                *block = unsafe { &*self.block(sequence, task.head, page) };
            }
            let next = self.next_blocks(sequence, task.head, first_page + SEGMENT_PAGES, pages);
            let biases = self.distance_biases(sequence, task, start);
            let visible = &visible[..rows];
            let segment = Segment { shape: self.shape, blocks, visible, queries: &queries, biases, next };
            if task.writes_slab {
                // SAFETY: the slab is long enough and no other sequence has it. Only this task has this head and
                // segment.
                let partials = unsafe { &mut *self.partials(task.sequence, task.head, index) };
                return (self.kernels.attention.kernel)(self.kernels.isa, &segment, partials, scratch);
            }
            (self.kernels.attention.kernel)(self.kernels.isa, &segment, partials, scratch);
            for (merged, partial) in merged.chunks_exact_mut(len).zip(partials.chunks_exact(len)) {
                merge(simd, merged, partial);
            }
        }
        for (row, merged) in task.rows.clone().zip(merged.chunks_exact(len)) {
            self.finish(self.query_head(sequence, task.head, row), merged);
        }
    }

    /// Makes a row's partial that of no keys, or that of its sink.
    #[inline(always)]
    fn begin(&self, head: usize, row: usize, partial: &mut [f32]) {
        let group = self.schedule.group;
        partial.fill(0.0);
        partial[GREATEST] = f32::NEG_INFINITY;
        if let Some(ScoreBias::Sinks(sinks)) = self.layer.bias {
            partial[GREATEST] = sinks[head * group + row % group] * LOG2_E;
            partial[WEIGHT_SUM] = 1.0;
        }
    }

    /// Those of a task's rows, in the segment whose first key is at `start`.
    #[inline(always)]
    fn distance_biases(&self, sequence: &ScheduledSequence, task: &Task, start: usize) -> Option<DistanceBiases<'_>> {
        let Some(ScoreBias::Distances(all)) = self.layer.bias else { return None };
        let group = self.schedule.group;
        let tables = &all.as_chunks::<DISTANCES>().0[task.head * group..][..group];
        let first_position = sequence.position as isize - start as isize;
        Some(DistanceBiases { tables, first_row: task.rows.start, first_position })
    }

    /// Scales and rotates a task's queries. The scale includes log₂ e, so that the softmax can use `exp2`.
    #[inline(always)]
    fn prepare_queries<S: Simd>(
        &self,
        simd: S,
        sequence: &ScheduledSequence,
        task: &Task,
        queries: &mut Queries,
        scratch: &mut [f32],
    ) {
        let width = self.shape.key_width;
        let value_width = self.shape.value_width;
        // One head's tokens are too far apart for the hardware's prefetcher.
        for row in task.rows.clone() {
            prefetch_items(self.layer.q.as_ptr(), self.query_head(sequence, task.head, row) * width, width);
        }
        for (index, row) in task.rows.clone().enumerate() {
            let token = sequence.token + row / self.schedule.group;
            let scale = self.layer.scale * LOG2_E * self.schedule.query_gains[token];
            let from = &self.layer.q[self.query_head(sequence, task.head, row) * width..];
            let padded = &mut scratch.as_chunks_mut().0[..width.div_ceil(LANES)];
            padded[padded.len() - 1] = [0.0; LANES];
            let query = &mut padded.as_flattened_mut()[..width];
            query.iter_mut().zip(from).for_each(|(to, from)| *to = from * scale);
            self.rotation.apply(query, self.cos_sin(token));
            queries.set(simd, index, padded);
            if !task.writes_slab {
                prefetch_items(self.out.as_ptr(), self.query_head(sequence, task.head, row) * value_width, value_width);
            }
        }
    }

    /// The blocks to prefetch: those of the segment that starts at `first_page`. If that is past the sequence's
    /// `pages`, they are those of the next head's first segment.
    #[inline(always)]
    fn next_blocks(
        &self,
        sequence: &ScheduledSequence,
        head: usize,
        first_page: usize,
        pages: usize,
    ) -> [*const u8; SEGMENT_PAGES] {
        let (head, first_page) = if first_page < pages { (head, first_page) } else { (head + 1, sequence.first_page) };
        std::array::from_fn(|index| self.block(sequence, head, (first_page + index).min(pages - 1)).cast_const().cast())
    }

    /// Merges the partials that a sequence's tasks left in its slab.
    #[inline(always)]
    fn merge_slab<S: Simd>(&self, simd: S, index: usize, head: usize) {
        let sequence = &self.schedule.sequences[index];
        let len = partial_len(&self.shape);
        if !self.is_wanted(sequence.token..sequence.token + 1) {
            return;
        }
        let merged = &mut [0.0; VALUES + MAX_WIDTH][..len];
        for row in 0..self.schedule.group {
            self.begin(head, row, merged);
            for segment in sequence.first_page * PAGE_TOKENS / SEGMENT..=sequence.position / SEGMENT {
                // SAFETY: the slab is long enough, and the tasks that wrote it are done.
                let partials = unsafe { &*self.partials(index, head, segment) };
                merge(simd, merged, &partials[row * len..][..len]);
            }
            self.finish(self.query_head(sequence, head, row), merged);
        }
    }

    /// Whether any of these tokens of the batch needs an output.
    fn is_wanted(&self, tokens: Range<usize>) -> bool {
        self.layer.wanted.is_none_or(|wanted| {
            wanted.get(wanted.partition_point(|&token| token < tokens.start)).is_some_and(|&token| token < tokens.end)
        })
    }

    /// Writes a query head's output, which is the weighted sum of the values over the sum of the weights.
    #[inline(always)]
    fn finish(&self, query_head: usize, merged: &[f32]) {
        let width = self.shape.value_width;
        let scale = 1.0 / merged[WEIGHT_SUM];
        // SAFETY: each query head is finished by one task.
        let out = unsafe { self.out.part(query_head * width, width) };
        out.iter_mut().zip(&merged[VALUES..]).for_each(|(out, value)| *out = value * scale);
    }
}

/// One step of the online softmax: rescales both partials to the greater of their greatest scores, and adds them.
#[inline(always)]
fn merge<S: Simd>(simd: S, merged: &mut [f32], partial: &[f32]) {
    if partial[GREATEST] == f32::NEG_INFINITY {
        return;
    }
    let greatest = merged[GREATEST].max(partial[GREATEST]);
    let merged_scale = exp2(simd, simd.splat(merged[GREATEST] - greatest));
    let partial_scale = exp2(simd, simd.splat(partial[GREATEST] - greatest));
    // The sum of the weights scales as the values do, so one loop serves both. It also spoils the greatest score, which
    // is set afterwards.
    for (index, lanes) in partial.as_chunks().0.iter().enumerate() {
        let merged = at_mut(merged, index * LANES);
        simd.store(simd.fma(simd.load(lanes), partial_scale, simd.mul(simd.load(merged), merged_scale)), merged);
    }
    merged[GREATEST] = greatest;
}
