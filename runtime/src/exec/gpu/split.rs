//! Which of a model's stages run on the GPU, and which on the CPU.

use std::fmt;
use std::ops::Range;

use tallow_models::graph::{Graph, Op, Pool, ValueId};

use crate::exec::program::Stage;

/// How a model is shared between the GPU and the CPU. The two round differently, so it is part of the arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Split {
    /// How many of the first layers are on the CPU. The output counts as the last layer.
    pub cpu_layers: usize,
    /// In how many of the first layers the routed experts are on the CPU.
    pub cpu_moe_layers: usize,
    /// Whether the tables that are only looked up are on the CPU, even if the first layer is not.
    pub cpu_tables: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Cpu,
    Gpu,
}

impl Split {
    /// Everything is on the GPU.
    pub const NONE: Split = Split { cpu_layers: 0, cpu_moe_layers: 0, cpu_tables: false };

    /// The side of each stage.
    pub(super) fn sides(&self, graph: &Graph, stages: &[Stage]) -> Vec<Side> {
        let layers = graph.layers();
        let first_in_a_layer = graph.nodes.iter().position(|node| node.layer.is_some()).unwrap_or(0);
        let is_multiplied = |table| graph.nodes.iter().any(|node| node.op.matrices().0.contains(&table));
        // Whether the last layer of each pool that stored keys is on the CPU.
        let mut keys_on_cpu = [false; 2];
        let mut sides = Vec::new();
        for stage in stages {
            let index = stage.last().0;
            let node = &graph.nodes[index];
            let layer = node.layer.unwrap_or(if index < first_in_a_layer { 0 } else { layers });
            let mut on_cpu = layer < self.cpu_layers;
            match node.op {
                Op::Experts { .. } => on_cpu |= layer < self.cpu_moe_layers,
                // A head looks up the same table as the first layer does.
                Op::Embed { table, .. } => on_cpu |= (self.cpu_tables || self.cpu_layers > 0) && !is_multiplied(table),
                Op::Attention { kv: Some(_), pool, .. } => keys_on_cpu[pool as usize] = on_cpu,
                // Attention that shares an earlier layer's keys runs where those are.
                Op::Attention { kv: None, pool, .. } => on_cpu = keys_on_cpu[pool as usize],
                _ => {}
            }
            sides.push(if on_cpu { Side::Cpu } else { Side::Gpu });
        }
        sides
    }
}

impl fmt::Display for Split {
    /// Saved slots hold a hash of this, so it must stay as it is.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "split {} {} {}", self.cpu_layers, self.cpu_moe_layers, self.cpu_tables)
    }
}

/// What one side has of a model.
pub(super) struct Part {
    /// It has every node, so that both sides have the same stages. But the weights that only the other side reads have
    /// no rows, and its cache has only this side's layers.
    pub graph: Graph,
    /// For each node, whether this side writes its value.
    pub writes: Vec<bool>,
}

impl Part {
    pub fn of(whole: &Graph, stages: &[Stage], sides: &[Side], side: Side) -> Part {
        let mut graph = whole.clone();
        let mut writes = vec![false; graph.nodes.len()];
        for weight in &mut graph.weights {
            weight.rows = 0;
        }
        for (stage, _) in stages.iter().zip(sides).filter(|&(_, &own)| own == side) {
            for weight in stage.weights() {
                graph.weights[weight.0].rows = whole.weights[weight.0].rows;
            }
            for output in stage.outputs() {
                writes[output.0] = true;
            }
        }
        let mut part = Part { graph, writes };
        for pool in Pool::ALL {
            part.keep_own_layers(pool);
        }
        part.keep_own_states(side);
        part
    }

    fn own_ops(&mut self) -> impl Iterator<Item = &mut Op> {
        self.graph.nodes.iter_mut().zip(&self.writes).filter(|(_, own)| **own).map(|(node, _)| &mut node.op)
    }

    /// A side's layers of a pool are consecutive, so they are renumbered from 0.
    fn keep_own_layers(&mut self, of_pool: Pool) {
        let mut own_layers = Vec::from_iter(self.own_ops().filter_map(|op| match op {
            Op::Attention { pool, layer, .. } if *pool == of_pool => Some(layer),
            _ => None,
        }));
        let first = own_layers.iter().map(|layer| **layer).min().unwrap_or(0);
        let mut count = 0;
        for layer in &mut own_layers {
            **layer -= first;
            count = count.max(**layer + 1);
        }
        let layers = &mut self.graph.cache.pools[of_pool as usize];
        *layers = layers.take().filter(|_| count > 0).map(|layers| tallow_models::graph::Layers { count, ..layers });
    }

    /// The CPU has the start of each recurrent state, and the GPU has the rest.
    fn keep_own_states(&mut self, side: Side) {
        fn state_of(op: &mut Op) -> Option<&mut usize> {
            match op {
                Op::Convolve { state, .. } | Op::Delta { state, .. } | Op::Delay { state, .. } => Some(state),
                _ => None,
            }
        }
        let whole_len = self.graph.cache.state_len;
        let nodes = self.graph.nodes.iter_mut().zip(&self.writes);
        let on_gpu = nodes.filter(|(_, own)| **own == (side == Side::Gpu));
        let boundary = on_gpu.filter_map(|(node, _)| state_of(&mut node.op).copied()).min().unwrap_or(whole_len);
        if side == Side::Cpu {
            self.graph.cache.state_len = boundary;
            return;
        }
        self.graph.cache.state_len = whole_len - boundary;
        for state in self.own_ops().filter_map(state_of) {
            *state -= boundary;
        }
    }
}

/// Consecutive stages on one side, all in the body, in the tail or in the head.
pub(super) struct Segment {
    pub side: Side,
    pub stages: Range<usize>,
    /// The values that must first be copied from the other side.
    pub imports: Vec<ValueId>,
}

pub(super) fn segments(stages: &[Stage], sides: &[Side], tail: Range<usize>) -> Vec<Segment> {
    let values = stages.last().map_or(0, |stage| stage.last().0 + 1);
    // For each side and value, whether the side has it by now.
    let mut held = [vec![false; values], vec![false; values]];
    let mut segments: Vec<Segment> = Vec::new();
    for (index, (stage, &side)) in stages.iter().zip(sides).enumerate() {
        if index == tail.start || index == tail.end || segments.last().is_none_or(|last| last.side != side) {
            segments.push(Segment { side, stages: index..index, imports: Vec::new() });
        }
        let segment = segments.last_mut().expect("one has been pushed");
        segment.stages.end += 1;
        for input in stage.inputs() {
            if !std::mem::replace(&mut held[side as usize][input.0], true) {
                segment.imports.push(input);
            }
        }
        for output in stage.outputs() {
            held[side as usize][output.0] = true;
        }
    }
    segments
}
