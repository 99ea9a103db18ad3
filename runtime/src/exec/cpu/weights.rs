//! Reading a model's weights into their packed form. The file is never mapped, so only the packed copy takes memory.

use std::sync::OnceLock;

use tallow_kernels::cpu::matmul::Matrix;
use tallow_kernels::cpu::{Buffer, Team};
use tallow_models::graph::{Graph, WeightId};

use super::program::Program;
use super::unmappable;
use crate::Result;
use crate::exec::ReadRows;

/// Strips in a task. They are read through one buffer.
const TASK_STRIPS: usize = 16;

pub(super) struct Weights(Buffer);

impl Weights {
    pub fn load(graph: &Graph, program: &Program, read: &ReadRows, team: &Team) -> Result<Weights> {
        let mut buffer = Buffer::new(program.weights_bytes).map_err(unmappable("the weights"))?;
        let (mut rest, mut done, mut strips, mut rows) = (&mut buffer[..], 0, Vec::new(), Vec::new());
        for (weight, packing) in graph.weights.iter().zip(&program.weights) {
            let bytes;
            (bytes, rest) = rest[packing.bytes.start - done..].split_at_mut(packing.bytes.len());
            done = packing.bytes.end;
            if let Some(layout) = &packing.layout {
                strips.extend(layout.strips(bytes).map(|(first, strip)| (weight, layout, first, strip)));
            } else {
                rows.clear();
                read(weight, 0..weight.rows, &mut rows)?;
                bytes.copy_from_slice(&rows);
            }
        }

        let failure = OnceLock::new();
        team.for_chunks(&mut strips, TASK_STRIPS, |_, strips| {
            let mut rows = Vec::new();
            for (weight, layout, first, strip) in strips.iter_mut().take_while(|_| failure.get().is_none()) {
                rows.clear();
                match read(weight, first.clone(), &mut rows) {
                    Ok(()) => layout.pack(&rows, strip),
                    Err(error) => _ = failure.set(error),
                }
            }
        });
        failure.into_inner().map_or(Ok(Weights(buffer)), Err)
    }

    pub fn matrix<'a>(&'a self, program: &'a Program, id: WeightId) -> Matrix<'a> {
        let packing = &program.weights[id.0];
        Matrix { layout: packing.layout.as_ref().expect("it is a matrix"), data: &self.0[packing.bytes.clone()] }
    }

    pub fn vector(&self, program: &Program, id: WeightId) -> &[f32] {
        bytemuck::cast_slice(&self.0[program.weights[id.0].bytes.clone()])
    }
}
