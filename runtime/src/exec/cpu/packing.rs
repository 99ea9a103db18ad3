//! Where each weight lies once it is packed for the CPU's kernels, and the workspace that those kernels need.

use std::ops::Range;

use tallow_kernels::cpu::Kernels;
use tallow_kernels::cpu::matmul::{Experts, Layout};
use tallow_models::graph::{Graph, Op, WeightId};

use crate::exec::program::{Needs, Stage};

/// Each weight starts on a cache line.
const ALIGNMENT: usize = 64;

/// A weight's place among the packed ones.
pub(super) struct PackedWeight {
    /// A vector has none, and is stored as it is.
    pub layout: Option<Layout>,
    pub bytes: Range<usize>,
}

pub(super) struct Packing {
    /// In the order of the graph's weights, which is also their order in memory.
    pub weights: Vec<PackedWeight>,
}

impl Packing {
    pub fn new(graph: &Graph, kernels: Kernels) -> Packing {
        let mut weights = Vec::new();
        let mut end: usize = 0;
        for (weight, parts) in graph.weights.iter().zip(graph.matrix_parts()) {
            let layout =
                parts.map(|parts| kernels.stacked_layout(weight.format, parts, weight.rows / parts, weight.cols));
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + layout.as_ref().map_or(weight.format.bytes(weight.rows * weight.cols), Layout::bytes);
            weights.push(PackedWeight { layout, bytes: start..end });
        }
        Packing { weights }
    }

    pub fn total_bytes(&self) -> usize {
        self.weights.last().map_or(0, |last| last.bytes.end)
    }

    pub fn layout(&self, matrix: WeightId) -> &Layout {
        self.weights[matrix.0].layout.as_ref().expect("it is a matrix")
    }
}

impl Needs for Packing {
    /// The floats in which a stage quantizes and sorts its inputs.
    fn workspace_len(&self, stage: &Stage, rows: usize) -> usize {
        match *stage {
            Stage::MatMuls { ref matmuls, .. } => {
                let layouts = matmuls.iter().flat_map(|fused| fused.matrices()).map(|id| self.layout(id));
                Layout::prepared_bytes(layouts, rows).div_ceil(size_of::<f32>())
            }
            Stage::Node { op: Op::Experts { gate, up, down, routing, .. }, .. } => {
                Experts::workspace_len(routing, [gate, up, down].map(|id| self.layout(id)), rows)
            }
            Stage::Node { op: Op::ByHead { weight, .. }, .. } => self.layout(weight).by_head_workspace_len(rows),
            Stage::Node { .. } => 0,
        }
    }
}
