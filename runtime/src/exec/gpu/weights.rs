//! Reading a model's weights, packing them for the tensor cores, and uploading them to one allocation.

use std::ops::Range;

use rayon::ThreadPool;
use rayon::prelude::*;
use tallow_kernels::cuda::matmul::Matrix;
use tallow_kernels::cuda::{Gpu, Layout, STRIP, Span};
use tallow_models::graph::{Graph, Weight, WeightId};

use super::connection::explain;
use crate::Result;
use crate::exec::graph_change::WeightReuse;
use crate::exec::{GraphChange, ReadRows};

/// Each weight starts on a cache line.
const ALIGNMENT: usize = 64;

/// About how many bytes a task packs and uploads. The host holds no more than that for each thread.
const TASK_BYTES: usize = 4 << 20;

pub(super) fn layout(weight: &Weight, parts: usize) -> Layout {
    Layout { format: weight.format, parts, rows: weight.rows / parts, cols: weight.cols }
}

/// A weight's place among the packed ones.
pub(super) struct PackedWeight {
    /// A vector has none, and is stored as it is.
    layout: Option<Layout>,
    pub bytes: Range<usize>,
}

/// The place of each of a graph's weights, in order.
pub(super) fn places(graph: &Graph) -> Vec<PackedWeight> {
    let mut end: usize = 0;
    let place = |(weight, parts): (&Weight, Option<usize>)| {
        let layout = parts.map(|parts| layout(weight, parts));
        let start = end.next_multiple_of(ALIGNMENT);
        end = start + layout.map_or(weight.bytes(), |layout| layout.bytes());
        PackedWeight { layout, bytes: start..end }
    };
    graph.weights.iter().zip(graph.matrix_parts()).map(place).collect()
}

pub(super) fn total_bytes(places: &[PackedWeight]) -> usize {
    places.last().map_or(0, |last| last.bytes.end)
}

pub(super) struct Weights {
    pub places: Vec<PackedWeight>,
    /// One for each weight. They share one allocation, but for those of adapters that were loaded later.
    spans: Vec<Span>,
}

/// A vector, or some strips of a matrix, that are still to be uploaded.
struct Task<'a> {
    weight: &'a Weight,
    layout: Option<Layout>,
    /// Counted through all the parts of a stack.
    strips: Range<usize>,
    to: Span,
}

impl Weights {
    pub fn load(graph: &Graph, gpu: &Gpu, read: &ReadRows, threads: &ThreadPool) -> Result<Weights> {
        let places = places(graph);
        let all = gpu.allocate(total_bytes(&places)).map_err(|cause| explain(gpu, cause))?;
        let mut tasks = Vec::new();
        for (weight, place) in graph.weights.iter().zip(&places).filter(|(_, place)| !place.bytes.is_empty()) {
            let span = all.part(place.bytes.clone());
            let strip_bytes = place.layout.map_or(span.size(), |layout| layout.strip_bytes());
            let count = span.size() / strip_bytes;
            let in_task = TASK_BYTES.div_ceil(strip_bytes);
            for first in (0..count).step_by(in_task) {
                let strips = first..count.min(first + in_task);
                let to = span.part(strips.start * strip_bytes..strips.end * strip_bytes);
                tasks.push(Task { weight, layout: place.layout, strips, to });
            }
        }
        threads.install(|| {
            tasks.par_iter().try_for_each(|task| {
                let uploaded = gpu.upload(&task.read_and_pack(read)?, &task.to);
                uploaded.and_then(|()| gpu.synchronize()).map_err(|cause| explain(gpu, cause))
            })
        })?;
        Ok(Weights { spans: places.iter().map(|place| all.part(place.bytes.clone())).collect(), places })
    }

    /// The weights of the changed graph. These are those of `old`, and what both have is shared.
    pub fn changed(&self, old: &Graph, change: GraphChange, gpu: &Gpu) -> Result<Weights> {
        let reuse = WeightReuse::between(old, change.graph);
        let loaded =
            Weights::load(&reuse.missing, gpu, &|weight, rows, out| change.read(weight, rows, out), change.threads)?;
        Ok(Weights { places: places(change.graph), spans: reuse.merge(&self.spans, loaded.spans) })
    }

    pub fn vector(&self, id: WeightId) -> Span {
        self.spans[id.0].clone()
    }

    pub fn matrix(&self, id: WeightId) -> Matrix {
        Matrix { layout: self.places[id.0].layout.expect("it is a matrix"), bytes: self.vector(id) }
    }
}

impl Task<'_> {
    fn read_and_pack(&self, read: &ReadRows) -> Result<Vec<u8>> {
        let mut stored = Vec::new();
        let Some(layout) = self.layout else {
            read(self.weight, 0..self.weight.rows, &mut stored)?;
            return Ok(stored);
        };
        let mut packed = vec![0; self.to.size()];
        for (index, strip) in self.strips.clone().zip(packed.chunks_exact_mut(layout.strip_bytes())) {
            let part_start = index / layout.strips() * layout.rows;
            let first_row = index % layout.strips() * STRIP;
            stored.clear();
            read(self.weight, part_start + first_row..part_start + layout.rows.min(first_row + STRIP), &mut stored)?;
            layout.pack(&stored, strip);
        }
        Ok(packed)
    }
}
