//! The graph as the CPU runs it: a list of stages, in which matmuls take in their siblings and what follows them.

use tallow_kernels::ops::MAX_FUSED_MATMULS;
use tallow_models::graph::{Activation, Graph, Op, ValueId, WeightId};

/// A matmul node and the nodes fused after it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fused {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub activation: Option<Activation>,
    pub up: Option<WeightId>,
    pub residual: Option<ValueId>,
    pub out: ValueId,
}

impl Fused {
    pub fn matrices(&self) -> impl Iterator<Item = WeightId> + use<> {
        std::iter::once(self.weight).chain(self.up)
    }
}

#[derive(Clone, Debug)]
pub(super) enum Stage {
    /// Any node but a matmul. If `selected`, only a `Select` reads it.
    Node {
        op: Op,
        out: ValueId,
        selected: bool,
    },
    Products {
        x: ValueId,
        products: Vec<Fused>,
    },
}

impl Stage {
    pub fn inputs(&self) -> Vec<ValueId> {
        match self {
            Stage::Node { op, .. } => op.inputs(),
            Stage::Products { x, products } => products.iter().filter_map(|fused| fused.residual).chain([*x]).collect(),
        }
    }

    pub fn outputs(&self) -> Vec<ValueId> {
        match self {
            Stage::Node { out, .. } => vec![*out],
            Stage::Products { products, .. } => products.iter().map(|fused| fused.out).collect(),
        }
    }

    /// The last node that it computes.
    pub fn last(&self) -> ValueId {
        match self {
            Stage::Node { out, .. } => *out,
            Stage::Products { products, .. } => products[products.len() - 1].out,
        }
    }
}

pub(super) fn lower(graph: &Graph, fuse: bool) -> Vec<Stage> {
    let mut readers = vec![Vec::new(); graph.nodes.len()];
    for node in &graph.nodes {
        node.op.inputs().iter().for_each(|input| readers[input.0].push(&node.op));
    }
    let op = |index: usize| graph.nodes.get(index).map(|node| &node.op).filter(|_| fuse);
    let read_once = |value: ValueId| readers[value.0].len() == 1;

    let (mut stages, mut index) = (Vec::new(), 0);
    while let Some(node) = graph.nodes.get(index) {
        let Op::MatMul { x, weight, bias } = node.op else {
            let selected = fuse && readers[index].iter().all(|op| matches!(op, Op::Select { .. }));
            stages.push(Stage::Node { op: node.op.clone(), out: ValueId(index), selected });
            index += 1;
            continue;
        };
        let mut fused = Fused { weight, bias, activation: None, up: None, residual: None, out: ValueId(index) };
        if let Some(&Op::MatMul { x: also, weight, bias: None }) = op(index + 1)
            && let Some(&Op::Activate { x: gate, activation, up: Some(up) }) = op(index + 2)
            && (also, gate, up) == (x, ValueId(index), ValueId(index + 1))
            && read_once(gate)
            && read_once(up)
        {
            (fused.activation, fused.up, fused.out) = (Some(activation), Some(weight), ValueId(index + 2));
        } else if let Some(&Op::Activate { x, activation, up: None }) = op(index + 1)
            && x == fused.out
            && read_once(x)
        {
            (fused.activation, fused.out) = (Some(activation), ValueId(index + 1));
        }
        if let Some(&Op::Add { a, b }) = op(fused.out.0 + 1)
            && (a == fused.out || b == fused.out)
            && read_once(fused.out)
        {
            (fused.residual, fused.out) = (Some(if a == fused.out { b } else { a }), ValueId(fused.out.0 + 1));
        }
        index = fused.out.0 + 1;
        match stages.last_mut() {
            Some(Stage::Products { x: shared, products })
                if fuse && *shared == x && products.len() < MAX_FUSED_MATMULS && fused.residual.is_none() =>
            {
                products.push(fused);
            }
            _ => stages.push(Stage::Products { x, products: vec![fused] }),
        }
    }
    stages
}
