//! Attention over KV pages, with the rotation and the write of new keys fused in.
//!
//! Keys fall into *segments* of 256 at fixed positions. A query gets a softmax over each segment alone, and these
//! *partials* merge from the first to the last. So it does not matter who computed a segment, or with which other
//! queries. Keys and values are always read back from their page.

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
pub use segment::{SEGMENT, SEGMENT_PAGES, Segment, VALUES};

use super::fma::DEPTH;
use super::isa::{LANES, Simd, vectorized};
use super::math::exp2;
use super::memory::{Disjoint, at_mut};
use super::{Isa, Kernels, Team, Variant};
use crate::ops::PAGE_TOKENS;
use block::Side;
use queries::Queries;
use schedule::{ScheduledSequence, Task};
use segment::partial_len;

/// Writes the partial of each of a segment's rows, `segment.partial_len()` apart. `scratch` is at least 24 KiB.
pub type Attend = fn(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]);

/// The first is the default.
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

/// Wide heads get fewer, to fit in a thread's scratch.
fn task_rows(shape: &Shape) -> usize {
    if shape.key_width.max(shape.value_width) > DEPTH { ROWS / 2 } else { ROWS }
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
    /// None if the layer's pages hold them already.
    pub kv: Option<[&'a [f32]; 2]>,
    pub scale: f32,
    /// If given, only these ascending tokens need an output. All are stored.
    pub wanted: Option<&'a [usize]>,
}

/// The memory that a layer's tasks share, apart from the pages. Its buffers are kept from step to step.
#[derive(Default)]
pub struct Slabs {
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
        let (shape, group) = (pages.shape, schedule.group);
        let heads = schedule.tokens * shape.heads;
        assert!(layer.index < shape.layers && schedule.tasks.iter().all(|task| task.head < shape.heads));
        assert!(layer.q.len() == heads * group * shape.key_width && out.len() == heads * group * shape.value_width);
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
        let (rotation, cos_sin, out) = (&pages.rotation, &schedule.cos_sin[..], Disjoint::new(out));
        let block_bytes = shape.block_bytes();
        let work = Work { kernels: self, shape, block_bytes, rotation, cos_sin, slabs, schedule, layer, out };
        team.run_with_scratch(layer.kv.map_or(0, |_| schedule.stores.len()), |index, scratch| {
            let store = &schedule.stores[index];
            work.store(&schedule.sequences[store.sequence], store.head, store.tokens.clone(), scratch);
        });
        team.run_with_scratch(schedule.tasks.len(), |index, scratch| {
            vectorized!(self.isa, |simd| work.attend(simd, &schedule.tasks[index], scratch));
        });
        team.run(schedule.merges.len() * shape.heads, |index, _| {
            vectorized!(self.isa, |simd| work.merge_slab(
                simd,
                schedule.merges[index / shape.heads],
                index % shape.heads
            ));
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
        let (page, len) = (&self.slabs.pages[sequence.table + index - sequence.first_page], self.block_bytes);
        std::ptr::slice_from_raw_parts_mut(page.0.wrapping_add((self.layer.index * self.shape.heads + head) * len), len)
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

    fn store(&self, sequence: &ScheduledSequence, head: usize, tokens: Range<usize>, scratch: &mut [f32]) {
        let Shape { heads, key_width, value_width, .. } = self.shape;
        let Some([keys, values]) = self.layer.kv else { return };
        // SAFETY: the schedule gives a block that is written to one task, and no other reads it meanwhile.
        let block = unsafe { &mut *self.block(sequence, head, (sequence.position + tokens.start) / PAGE_TOKENS) };
        let key = &mut scratch[..key_width];
        let layout = self.shape.format.layout();
        for token in tokens {
            let index = (sequence.token + token) * heads + head;
            key.copy_from_slice(&keys[index * key_width..][..key_width]);
            self.rotation.apply(key, self.cos_sin(sequence.token + token));
            let value = &values[index * value_width..][..value_width];
            let in_page = (sequence.position + token) % PAGE_TOKENS;
            layout.write(self.kernels.isa, &self.shape, block, Side::Key, in_page, key);
            layout.write(self.kernels.isa, &self.shape, block, Side::Value, in_page, value);
        }
    }

    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, task: &Task, mut scratch: &mut [f32]) {
        let (sequence, group, width) =
            (&self.schedule.sequences[task.sequence], self.schedule.group, self.shape.key_width);
        if task.stores {
            self.store(sequence, task.head, 0..1, scratch);
        }
        let tokens = task.rows.start / group..task.rows.end.div_ceil(group);
        if !self.is_wanted(sequence.token + tokens.start..sequence.token + tokens.end) {
            return;
        }
        let (rows, len) = (task.rows.len(), partial_len(&self.shape));
        let mut queries = Queries::new(&self.shape, rows, &mut scratch);
        let (merged, scratch) = scratch.split_at_mut(rows * len);
        let (partials, scratch) = scratch.split_at_mut(rows * len);
        for (index, row) in task.rows.clone().enumerate() {
            let (from, scale) =
                (&self.layer.q[self.query_head(sequence, task.head, row) * width..], self.layer.scale * LOG2_E);
            let padded = &mut scratch.as_chunks_mut().0[..width.div_ceil(LANES)];
            padded[padded.len() - 1] = [0.0; LANES];
            let query = &mut padded.as_flattened_mut()[..width];
            query.iter_mut().zip(from).for_each(|(to, from)| *to = from * scale);
            self.rotation.apply(query, self.cos_sin(sequence.token + row / group));
            queries.set(simd, index, padded);
        }
        merged.chunks_exact_mut(len).for_each(clear);

        let pages = sequence.horizon(tokens.end).div_ceil(PAGE_TOKENS);
        for index in task.segments.clone() {
            let (start, first_page) = (index * SEGMENT, index * SEGMENT / PAGE_TOKENS);
            let mut visible = [const { 0..0 }; ROWS];
            for (row, visible) in task.rows.clone().zip(&mut visible) {
                let (own, end) = (sequence.position + row / group + 1, sequence.horizon(row / group + 1));
                let first = self.schedule.sliding_window.map_or(0, |sliding_window| own.saturating_sub(sliding_window));
                *visible = first.saturating_sub(start).min(SEGMENT)..end.saturating_sub(start).min(SEGMENT);
            }
            let mut blocks = [&[][..]; SEGMENT_PAGES];
            for (page, block) in (first_page..pages).zip(&mut blocks).filter(|(page, _)| *page >= sequence.first_page) {
                // SAFETY: only a task that stores writes a block now, and only it has that block's segment.
                *block = unsafe { &*self.block(sequence, task.head, page) };
            }
            let next = self.next_blocks(sequence, task.head, first_page + SEGMENT_PAGES, pages);
            let segment = Segment { shape: self.shape, blocks, visible: &visible[..rows], queries: &queries, next };
            if task.partial {
                // SAFETY: the slab is long enough, and this sequence's alone; this head and segment are this task's.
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

    /// The blocks of the segment that starts at `first_page`. Past the sequence's `pages`, the next head's first segment
    /// follows.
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
        let (sequence, len) = (&self.schedule.sequences[index], partial_len(&self.shape));
        if !self.is_wanted(sequence.token..sequence.token + 1) {
            return;
        }
        let merged = &mut [0.0; VALUES + MAX_WIDTH][..len];
        for row in 0..self.schedule.group {
            clear(merged);
            for segment in sequence.first_page * PAGE_TOKENS / SEGMENT..=sequence.position / SEGMENT {
                // SAFETY: the slab is long enough, and the tasks that wrote it are done.
                let partials = unsafe { &*self.partials(index, head, segment) };
                merge(simd, merged, &partials[row * len..][..len]);
            }
            self.finish(self.query_head(sequence, head, row), merged);
        }
    }

    fn is_wanted(&self, tokens: Range<usize>) -> bool {
        self.layer.wanted.is_none_or(|wanted| {
            wanted.get(wanted.partition_point(|&token| token < tokens.start)).is_some_and(|&token| token < tokens.end)
        })
    }

    #[inline(always)]
    fn finish(&self, query_head: usize, merged: &[f32]) {
        let (width, scale) = (self.shape.value_width, 1.0 / merged[1]);
        // SAFETY: each query head is finished by one task.
        let out = unsafe { self.out.part(query_head * width, width) };
        out.iter_mut().zip(&merged[VALUES..]).for_each(|(out, value)| *out = value * scale);
    }
}

/// Makes the partial of no keys.
#[inline(always)]
fn clear(partial: &mut [f32]) {
    partial.fill(0.0);
    partial[0] = f32::NEG_INFINITY;
}

#[inline(always)]
fn merge<S: Simd>(simd: S, merged: &mut [f32], partial: &[f32]) {
    if partial[0] == f32::NEG_INFINITY {
        return;
    }
    let most = merged[0].max(partial[0]);
    let (old, new) = (exp2(simd, simd.splat(merged[0] - most)), exp2(simd, simd.splat(partial[0] - most)));
    // The sum of the weights scales as the values do.
    for (index, lanes) in partial.as_chunks().0.iter().enumerate() {
        let merged = at_mut(merged, index * LANES);
        simd.store(simd.fma(simd.load(lanes), new, simd.mul(simd.load(merged), old)), merged);
    }
    merged[0] = most;
}
