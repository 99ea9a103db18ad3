//! Everything about running a graph on the CPU that follows from its header: stages, and where everything lies.

use std::ops::Range;

use tallow_kernels::cpu::Kernels;

use tallow_kernels::cpu::matmul::{Experts, Layout};
use tallow_models::graph::{Cache, Graph, Op, ValueId};

use super::stages::{Stage, lower};
use crate::arena::{self, Lifetime, Placement};
use crate::exec::device::Rows;

/// A weight's place among the packed ones. Vectors have no layout.
pub(super) struct Packing {
    pub layout: Option<Layout>,
    pub bytes: Range<usize>,
}

pub(super) struct Program {
    pub stages: Vec<Stage>,
    /// The first stage that works on selected rows.
    pub tail: usize,
    pub tail_rows: usize,
    pub weights: Vec<Packing>,
    pub weights_bytes: usize,
    pub cache: Cache,
    /// Whether the tail has attention of its own.
    pub tail_attends: bool,
    pub widths: Vec<usize>,
    /// Each value, and then each stage's space for prepared inputs.
    buffers: Vec<Lifetime>,
    placement: Placement,
}

impl Program {
    pub fn new(graph: &Graph, kernels: Kernels, rows: Rows, fuse: bool) -> Program {
        let stages = lower(graph, fuse);
        let tail = stages.partition_point(|stage| stage.last().0 < graph.first_selected());
        let Rows { all: batch_size, selected: tail_rows } = rows;
        let widths: Vec<usize> = graph.nodes.iter().map(|node| node.width).collect();
        let weights = packings(graph, kernels);

        let mut buffers = vec![Lifetime { len: 0, stages: 0..=0 }; widths.len() + stages.len()];
        for (index, stage) in stages.iter().enumerate() {
            let rows = if index < tail { batch_size } else { tail_rows };
            for out in stage.outputs() {
                buffers[out.0] = Lifetime { len: rows * widths[out.0], stages: index..=index };
            }
            for input in stage.inputs() {
                // The tail runs many times, and each time selects from the whole batch.
                let first = *buffers[input.0].stages.start();
                buffers[input.0].stages = first..=if first < tail && tail <= index { stages.len() } else { index };
            }
            if let Stage::Products { products, .. } = stage {
                let matrices = products.iter().flat_map(|fused| fused.matrices());
                let bytes = Layout::prepared_bytes(matrices.filter_map(|id| weights[id.0].layout.as_ref()), rows);
                buffers[widths.len() + index] = Lifetime { len: bytes.div_ceil(4), stages: index..=index };
            } else if let Stage::Node { op: Op::Experts { gate, up, down, routing, .. }, .. } = stage {
                let layouts = [gate, up, down].map(|id| weights[id.0].layout.as_ref().expect("it is a matrix"));
                buffers[widths.len() + index] =
                    Lifetime { len: Experts::workspace_len(*routing, layouts, rows), stages: index..=index };
            } else if let Stage::Node { op: Op::ByHead { weight, .. }, .. } = stage {
                let len = weights[weight.0].layout.as_ref().expect("it is a matrix").by_head_workspace_len(rows);
                buffers[widths.len() + index] = Lifetime { len, stages: index..=index };
            }
        }

        Program {
            weights_bytes: weights.last().map_or(0, |last| last.bytes.end),
            cache: graph.cache.clone(),
            tail_attends: graph.attends_after_selecting(),
            placement: arena::place(&buffers),
            stages,
            tail,
            tail_rows,
            weights,
            widths,
            buffers,
        }
    }

    pub fn arena_bytes(&self) -> usize {
        self.placement.len * 4
    }

    /// Where in the arena a value's first `rows` are.
    pub fn value(&self, value: ValueId, rows: usize) -> Range<usize> {
        let (start, len) = (self.placement.starts[value.0], rows * self.widths[value.0]);
        assert!(len <= self.buffers[value.0].len, "a batch is larger than its plan");
        start..start + len
    }

    /// Where in the arena a stage prepares its inputs.
    pub fn space(&self, stage: usize) -> Range<usize> {
        let index = self.widths.len() + stage;
        self.placement.starts[index]..self.placement.starts[index] + self.buffers[index].len
    }
}

fn packings(graph: &Graph, kernels: Kernels) -> Vec<Packing> {
    let mut end = 0usize;
    let pack = |(weight, parts): (&tallow_models::graph::Weight, Option<usize>)| {
        let layout = parts.map(|parts| kernels.stacked_layout(weight.format, parts, weight.rows / parts, weight.cols));
        let start = end.next_multiple_of(64);
        end = start + layout.as_ref().map_or(weight.format.bytes(weight.rows * weight.cols), Layout::bytes);
        Packing { layout, bytes: start..end }
    };
    graph.weights.iter().zip(graph.matrix_parts()).map(pack).collect()
}
