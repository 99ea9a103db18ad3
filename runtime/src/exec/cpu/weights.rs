//! Reading a model's weights into their packed form. The file is never mapped, so only the packed copy takes memory.

use std::ops::Range;
use std::sync::OnceLock;

use tallow_kernels::cpu::matmul::{Layout, Matrix, StripMut};
use tallow_kernels::cpu::{Buffer, Team};
use tallow_models::graph::{Graph, Weight, WeightId};

use super::packing::Packing;
use super::unmappable;
use crate::Result;
use crate::exec::ReadRows;

/// Strips in a task. They are read through one buffer.
const TASK_STRIPS: usize = 16;

pub(super) struct Weights {
    pub packing: Packing,
    buffer: Buffer,
}

/// Some rows of a matrix that are still to be read and packed.
struct PendingStrip<'a> {
    weight: &'a Weight,
    layout: &'a Layout,
    rows: Range<usize>,
    strip: StripMut<'a>,
}

impl Weights {
    pub fn load(graph: &Graph, packing: Packing, read: &ReadRows, team: &Team) -> Result<Weights> {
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
            } else {
                let mut vector = Vec::new();
                read(weight, 0..weight.rows, &mut vector)?;
                bytes.copy_from_slice(&vector);
            }
        }
        pack(&mut pending, read, team)?;
        Ok(Weights { packing, buffer })
    }

    fn bytes(&self, id: WeightId) -> &[u8] {
        &self.buffer[self.packing.weights[id.0].bytes.clone()]
    }

    pub fn matrix(&self, id: WeightId) -> Matrix<'_> {
        Matrix { layout: self.packing.layout(id), data: self.bytes(id) }
    }

    pub fn vector(&self, id: WeightId) -> &[f32] {
        bytemuck::cast_slice(self.bytes(id))
    }
}

/// Reads and packs the strips on all threads, and stops at the first error.
fn pack(pending: &mut [PendingStrip], read: &ReadRows, team: &Team) -> Result<()> {
    let failure = OnceLock::new();
    team.for_chunks(pending, TASK_STRIPS, |_, strips| {
        let mut stored = Vec::new();
        for PendingStrip { weight, layout, rows, strip } in strips.iter_mut().take_while(|_| failure.get().is_none()) {
            stored.clear();
            match read(weight, rows.clone(), &mut stored) {
                Ok(()) => layout.pack(&stored, strip),
                Err(error) => _ = failure.set(error),
            }
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
