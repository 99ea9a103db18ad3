//! What the GPU fuses beyond the program's stages, and so which forms of each value it holds in the arena.
//!
//! - The kernel that writes a matmul's input also quantizes it. That is the value's *prepared* form.
//! - The norm of each head of a query, key or value is *folded* into attention, and its value is never written.

use tallow_kernels::cuda::{Value, experts};
use tallow_models::graph::{Op, ValueId};

use super::split::Part;
use super::{attention_shape, weights};
use crate::Options;
use crate::exec::program::{Needs, Stage};

/// Floats in a cache line. The prepared form starts on one.
const LINE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Floats,
    /// Floats, and the prepared form, which the same kernel writes.
    PreparedByWriter,
    /// Floats, and the prepared form, which takes a launch before each reader. The writer is on the CPU, or is a kernel
    /// whose warps do not have whole groups.
    PreparedByReader,
    /// It is a norm of this other value, which attention applies itself.
    Folded(ValueId),
}

pub(super) struct Forms {
    pub part: Part,
    /// For each node.
    forms: Vec<Form>,
}

impl Forms {
    pub fn new(part: Part, stages: &[Stage], options: &Options) -> Forms {
        let graph = &part.graph;
        let mut readers = vec![0; graph.nodes.len()];
        for input in graph.nodes.iter().flat_map(|node| node.op.inputs()) {
            readers[input.0] += 1;
        }
        let mut forms = Forms { forms: vec![Form::Floats; graph.nodes.len()], part };
        for stage in stages {
            if !forms.runs(stage) {
                continue;
            }
            if let Some(x) = forms.prepared_input(stage) {
                forms.forms[x.0] =
                    if forms.writer_prepares(x) { Form::PreparedByWriter } else { Form::PreparedByReader };
            }
            if let Stage::Node { op: Op::Attention { q, kv, pool, .. }, .. } = *stage
                && options.fuses()
            {
                let layers = forms.part.graph.cache.layers(pool);
                let head_widths = [layers.key_width, layers.key_width, layers.value_width];
                for (input, width) in std::iter::once(q).chain(kv.into_iter().flatten()).zip(head_widths) {
                    if let Op::RmsNorm { x, len, .. } = forms.part.graph.nodes[input.0].op
                        && len == width
                        && readers[input.0] == 1
                        && forms.part.writes[input.0]
                    {
                        forms.forms[input.0] = Form::Folded(x);
                    }
                }
            }
        }
        forms
    }

    pub fn of(&self, value: ValueId) -> Form {
        self.forms[value.0]
    }

    /// Whether a stage is on the GPU.
    fn runs(&self, stage: &Stage) -> bool {
        self.part.writes[stage.last().0]
    }

    /// The value that a stage takes in its prepared form, if any.
    pub fn prepared_input(&self, stage: &Stage) -> Option<ValueId> {
        let (x, matrices) = match *stage {
            Stage::MatMuls { x, ref matmuls } => (x, matmuls.iter().flat_map(|fused| fused.matrices()).collect()),
            Stage::Node { op: Op::Experts { x, gate, up, .. }, .. } => (x, vec![gate, up]),
            Stage::Node { .. } => return None,
        };
        let mut weights = matrices.iter().map(|id| &self.part.graph.weights[id.0]);
        weights.any(|weight| Value::needs_preparing(weight.format, weight.cols)).then_some(x)
    }

    fn writer_prepares(&self, value: ValueId) -> bool {
        let node = &self.part.graph.nodes[value.0];
        self.part.writes[value.0]
            && match node.op {
                Op::RmsNorm { len, .. } => Value::can_be_prepared_in_parts(node.width, len),
                Op::Embed { .. } | Op::Input | Op::ByHead { .. } | Op::Convolve { .. } | Op::Delta { .. } => false,
                Op::Delay { .. } => false,
                // An image's rows are uploaded over what it writes.
                Op::ImagePart { .. } => false,
                _ => true,
            }
    }

    /// Where a value's prepared form starts in its buffer, in floats, if that has room for `rows`.
    pub fn prepared_start(&self, value: ValueId, rows: usize) -> usize {
        (rows * self.part.graph.nodes[value.0].width).next_multiple_of(LINE)
    }
}

impl Needs for Forms {
    fn workspace_len(&self, stage: &Stage, rows: usize) -> usize {
        let graph = &self.part.graph;
        let bytes = match *stage {
            _ if !self.runs(stage) => 0,
            Stage::Node { op: Op::Attention { pool, .. }, .. } => {
                attention_shape(graph.cache.layers(pool)).workspace_bytes(rows)
            }
            Stage::Node { op: Op::Experts { down, routing, .. }, .. } => {
                experts::workspace_bytes(routing, weights::layout(&graph.weights[down.0], routing.count), rows)
            }
            // Each head is prepared as a row of its own.
            Stage::Node { op: Op::ByHead { weight, heads, .. }, .. } => {
                rows * heads * Value::prepared_pitch(graph.weights[weight.0].cols)
            }
            _ => 0,
        };
        bytes.div_ceil(size_of::<f32>())
    }

    fn value_len(&self, value: ValueId, rows: usize) -> Option<usize> {
        match self.of(value) {
            Form::Floats => None,
            Form::PreparedByWriter | Form::PreparedByReader => {
                let prepared_bytes = rows * Value::prepared_pitch(self.part.graph.nodes[value.0].width);
                Some(self.prepared_start(value, rows) + prepared_bytes / size_of::<f32>())
            }
            Form::Folded(_) => Some(0),
        }
    }

    fn folded_input(&self, value: ValueId) -> Option<ValueId> {
        if let Form::Folded(input) = self.of(value) { Some(input) } else { None }
    }
}
