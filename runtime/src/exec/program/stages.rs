//! Fusion: the graph's nodes as a list of stages.
//!
//! A matmul takes in the activation, the gating and the residual addition that follow it, and neighbouring matmuls of
//! the same input share a stage. Every other node is a stage of its own. Fusion changes no bit.

use tallow_kernels::ops::MAX_FUSED_MATMULS;
use tallow_models::graph::{Activation, Graph, Op, ValueId, WeightId};

use crate::Options;

/// `out = activation(x · weightᵀ + bias) × (x · upᵀ) + residual`, without the parts that it lacks.
#[derive(Clone, Copy, Debug)]
pub(in crate::exec) struct FusedMatMul {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub activation: Option<Activation>,
    pub up: Option<WeightId>,
    pub residual: Option<ValueId>,
    /// The value of the last node that it stands for.
    pub out: ValueId,
}

impl FusedMatMul {
    pub fn matrices(&self) -> impl Iterator<Item = WeightId> + use<> {
        std::iter::once(self.weight).chain(self.up)
    }
}

#[derive(Clone, Debug)]
pub(in crate::exec) enum Stage {
    /// Any node but a matmul.
    Node {
        op: Op,
        out: ValueId,
        /// Whether only `Select` nodes read its value, so that it may skip the tokens whose logits are not wanted.
        feeds_only_select: bool,
    },
    /// Up to [`MAX_FUSED_MATMULS`] matmuls of one input.
    MatMuls { x: ValueId, matmuls: Vec<FusedMatMul> },
}

impl Stage {
    pub fn inputs(&self) -> Vec<ValueId> {
        match self {
            Stage::Node { op, .. } => op.inputs(),
            Stage::MatMuls { x, matmuls } => matmuls.iter().filter_map(|fused| fused.residual).chain([*x]).collect(),
        }
    }

    pub fn outputs(&self) -> Vec<ValueId> {
        match self {
            Stage::Node { out, .. } => vec![*out],
            Stage::MatMuls { matmuls, .. } => matmuls.iter().map(|fused| fused.out).collect(),
        }
    }

    pub fn weights(&self) -> Vec<WeightId> {
        match self {
            Stage::Node { op, .. } => op.weights(),
            Stage::MatMuls { matmuls, .. } => {
                matmuls.iter().flat_map(|fused| fused.matrices().chain(fused.bias)).collect()
            }
        }
    }

    /// The last node that it computes.
    pub fn last(&self) -> ValueId {
        match self {
            Stage::Node { out, .. } => *out,
            Stage::MatMuls { matmuls, .. } => matmuls[matmuls.len() - 1].out,
        }
    }
}

/// The stages follow from the graph and the options alone, so all devices that share a model have the same ones.
pub(in crate::exec) fn lower(graph: &Graph, options: &Options) -> Vec<Stage> {
    let fuse = options.fuses();
    let fuser = Fuser::new(graph);
    let mut stages = Vec::new();
    let mut index = 0;
    while let Some(node) = graph.nodes.get(index) {
        let out = ValueId(index);
        let Op::MatMul { x, weight, bias } = node.op else {
            let feeds_only_select = fuse && fuser.readers[index].iter().all(|op| matches!(op, Op::Select { .. }));
            stages.push(Stage::Node { op: node.op.clone(), out, feeds_only_select });
            index += 1;
            continue;
        };
        let mut matmul = FusedMatMul { weight, bias, activation: None, up: None, residual: None, out };
        if fuse {
            matmul = fuser.with_gate(x, matmul).or_else(|| fuser.with_activation(matmul)).unwrap_or(matmul);
            matmul = fuser.with_residual(matmul).unwrap_or(matmul);
        }
        index = matmul.out.0 + 1;
        // A residual could be the output of an earlier matmul of the stage, which is not ready until the stage ends.
        let may_share = fuse && matmul.residual.is_none();
        match stages.last_mut() {
            Some(Stage::MatMuls { x: shared, matmuls })
                if may_share && *shared == x && matmuls.len() < MAX_FUSED_MATMULS =>
            {
                matmuls.push(matmul);
            }
            _ => stages.push(Stage::MatMuls { x, matmuls: vec![matmul] }),
        }
    }
    stages
}

/// Finds what a matmul can take in of the nodes right after it.
struct Fuser<'a> {
    graph: &'a Graph,
    /// For each value, the ops that read it.
    readers: Vec<Vec<&'a Op>>,
}

impl<'a> Fuser<'a> {
    fn new(graph: &'a Graph) -> Fuser<'a> {
        let mut readers = vec![Vec::new(); graph.nodes.len()];
        for node in &graph.nodes {
            for input in node.op.inputs() {
                readers[input.0].push(&node.op);
            }
        }
        Fuser { graph, readers }
    }

    fn op(&self, value: ValueId) -> Option<&'a Op> {
        self.graph.nodes.get(value.0).map(|node| &node.op)
    }

    /// A fused value is never written, so nothing else may need it.
    fn has_one_reader(&self, value: ValueId) -> bool {
        self.readers[value.0].len() == 1
    }

    /// A gated feed-forward block: a second matmul of `x`, and then `activation(first) × second`.
    fn with_gate(&self, x: ValueId, matmul: FusedMatMul) -> Option<FusedMatMul> {
        let second = ValueId(matmul.out.0 + 1);
        let out = ValueId(matmul.out.0 + 2);
        let &Op::MatMul { x: second_x, weight, bias: None } = self.op(second)? else { return None };
        let &Op::Activate { x: gate, activation, up: Some(up) } = self.op(out)? else { return None };
        let is_block = second_x == x && gate == matmul.out && up == second;
        let fused = FusedMatMul { activation: Some(activation), up: Some(weight), out, ..matmul };
        (is_block && self.has_one_reader(gate) && self.has_one_reader(up)).then_some(fused)
    }

    fn with_activation(&self, matmul: FusedMatMul) -> Option<FusedMatMul> {
        let out = ValueId(matmul.out.0 + 1);
        let &Op::Activate { x, activation, up: None } = self.op(out)? else { return None };
        let fused = FusedMatMul { activation: Some(activation), out, ..matmul };
        (x == matmul.out && self.has_one_reader(x)).then_some(fused)
    }

    fn with_residual(&self, matmul: FusedMatMul) -> Option<FusedMatMul> {
        let out = ValueId(matmul.out.0 + 1);
        let residual = match *self.op(out)? {
            Op::Add { a, b } if a == matmul.out => b,
            Op::Add { a, b } if b == matmul.out => a,
            _ => return None,
        };
        self.has_one_reader(matmul.out).then_some(FusedMatMul { residual: Some(residual), out, ..matmul })
    }
}
