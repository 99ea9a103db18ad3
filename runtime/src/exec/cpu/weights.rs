//! Reading a model's weights into their packed form. The model's own files are never mapped, so only that form takes memory.

use std::ops::Range;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use tallow_kernels::cpu::matmul::{Layout, Matrix, StripMut};
use tallow_kernels::cpu::{Buffer, Kernels, MappedFile};
use tallow_models::graph::{Graph, Weight, WeightId};

use super::packed_copy::PackedCopy;
use super::packing::Packing;
use super::unmappable;
use crate::Result;
use crate::exec::graph_change::WeightReuse;
use crate::exec::{GraphChange, ReadRows};

/// Strips in a task. They are read through one buffer.
const TASK_STRIPS: usize = 16;

pub(super) struct Weights {
    pub packing: Packing,
    /// One for each weight. They share one allocation, but for those of adapters that were loaded later.
    spans: Vec<Span>,
}

#[derive(Clone)]
struct Span {
    all: Arc<Bytes>,
    range: Range<usize>,
}

enum Bytes {
    Resident(Buffer),
    Mapped(PackedCopy),
}

/// Some rows of a matrix that are still to be read and packed.
struct PendingStrip<'a> {
    weight: &'a Weight,
    layout: &'a Layout,
    rows: Range<usize>,
    strip: StripMut<'a>,
}

impl Weights {
    pub fn load(graph: &Graph, packing: Packing, read: &ReadRows, threads: &ThreadPool) -> Result<Weights> {
        let mut buffer = Buffer::new(packing.total_bytes()).map_err(unmappable("the weights"))?;
        let mut rest = &mut buffer[..];
        let mut rest_start = 0;
        let mut pending = Vec::new();
        for (weight, packed) in graph.weights.iter().zip(&packing.weights) {
            let bytes;
            (bytes, rest) = rest[packed.bytes.start - rest_start..].split_at_mut(packed.bytes.len());
            rest_start = packed.bytes.end;
            if let Some(layout) = &packed.layout {
                pending.extend(layout.strips(bytes).map(|(rows, strip)| PendingStrip { weight, layout, rows, strip }));
            } else if !bytes.is_empty() {
                let mut vector = Vec::new();
                read(weight, 0..weight.rows, &mut vector)?;
                bytes.copy_from_slice(&vector);
            }
        }
        threads.install(|| pending.par_chunks_mut(TASK_STRIPS).try_for_each(|strips| read_and_pack(strips, read)))?;
        Ok(Weights::new(packing, Bytes::Resident(buffer)))
    }

    fn new(packing: Packing, bytes: Bytes) -> Weights {
        let all = Arc::new(bytes);
        let spans = packing.weights.iter().map(|weight| Span { all: Arc::clone(&all), range: weight.bytes.clone() });
        Weights { spans: spans.collect(), packing }
    }

    /// The weights of the changed graph. These are those of `old`, and what both have is shared.
    pub fn changed(&self, old: &Graph, change: GraphChange, kernels: Kernels) -> Result<Weights> {
        let reuse = WeightReuse::between(old, change.graph);
        let packing = Packing::new(&reuse.missing, kernels);
        let loaded = Weights::load(
            &reuse.missing,
            packing,
            &|weight, rows, out| change.read(weight, rows, out),
            change.threads,
        )?;
        Ok(Weights { packing: Packing::new(change.graph, kernels), spans: reuse.merge(&self.spans, loaded.spans) })
    }

    /// `copy` must be of this packing.
    pub fn mapped(packing: Packing, copy: PackedCopy) -> Weights {
        Weights::new(packing, Bytes::Mapped(copy))
    }

    /// Their file, if memory cannot hold all of that.
    pub fn on_disk(&self) -> Option<&MappedFile> {
        match &*self.spans.first()?.all {
            Bytes::Mapped(copy) if !copy.fits_memory => Some(&copy.file),
            _ => None,
        }
    }

    fn bytes(&self, id: WeightId) -> &[u8] {
        let span = &self.spans[id.0];
        let all: &[u8] = match &*span.all {
            Bytes::Resident(buffer) => buffer,
            Bytes::Mapped(copy) => &copy.file,
        };
        &all[span.range.clone()]
    }

    pub fn matrix(&self, id: WeightId) -> Matrix<'_> {
        Matrix { layout: self.packing.layout(id), data: self.bytes(id) }
    }

    pub fn vector(&self, id: WeightId) -> &[f32] {
        bytemuck::cast_slice(self.bytes(id))
    }
}

fn read_and_pack(strips: &mut [PendingStrip], read: &ReadRows) -> Result<()> {
    let mut stored = Vec::new();
    for PendingStrip { weight, layout, rows, strip } in strips {
        stored.clear();
        read(weight, rows.clone(), &mut stored)?;
        layout.pack(&stored, strip);
    }
    Ok(())
}
