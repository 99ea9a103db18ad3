//! A graph as every device runs it. All of it follows from the model's header, so memory can be planned without weights.
//!
//! ```text
//! graph ── stages.rs ──▶ stages ── liveness.rs ──▶ lifetimes ── placement.rs ──▶ offsets in the arena
//! ```
//!
//! The stages fall into two parts. The *body* runs once, on every token of a batch. The *tail* starts where the graph
//! selects the tokens whose logits are wanted, and runs on a few of those at a time, since a row of logits is as long
//! as the vocabulary. An MTP *head* has stages after those, which run apart from a step, on as few rows as the tail.

mod liveness;
mod placement;
mod stages;

use std::ops::Range;

use placement::{Lifetime, Placement};
pub(super) use stages::{FusedMatMul, Stage, lower};
use tallow_models::graph::{Graph, ValueId};

use super::LogitsSink;
use crate::Options;

/// The most rows that the stages get at once.
#[derive(Clone, Copy)]
pub(super) struct MaxRows {
    pub body: usize,
    pub tail: usize,
}

/// What a device adds to a program. All sizes are in floats.
pub(super) trait Needs {
    /// What a stage needs for so many rows, beside its inputs and outputs.
    fn workspace_len(&self, stage: &Stage, rows: usize) -> usize;

    /// What so many rows of a value take, if the device holds more or less than their floats.
    fn value_len(&self, _value: ValueId, _rows: usize) -> Option<usize> {
        None
    }

    /// What a stage reads in place of this value, if the device folds the value's op into its reader.
    fn folded_input(&self, _value: ValueId) -> Option<ValueId> {
        None
    }
}

pub(super) struct Program {
    pub graph: Graph,
    pub stages: Vec<Stage>,
    /// The index of the tail's first stage.
    pub tail_start: usize,
    /// The index of the head's first stage, or the number of stages if there is no head.
    pub head_start: usize,
    pub max_rows: MaxRows,
    /// Whether the tail has attention of its own, as in Gemma 4, whose last layers only read earlier layers' keys.
    pub tail_attends: bool,
    /// Each node's value, and then each stage's workspace.
    buffers: Vec<Lifetime>,
    placement: Placement,
}

impl Program {
    pub fn new(graph: &Graph, options: &Options, max_rows: MaxRows, needs: &dyn Needs) -> Program {
        let stages = lower(graph, options);
        let first_selected = graph.first_selected();
        let tail_start = stages.partition_point(|stage| stage.last().0 < first_selected);
        let head_start = stages.partition_point(|stage| stage.last().0 < graph.model_nodes().len());
        let rows_of = |index: usize| if index < tail_start { max_rows.body } else { max_rows.tail };

        let mut buffers = liveness::lifetimes(graph, &stages, tail_start..head_start, needs, rows_of);
        for (index, stage) in stages.iter().enumerate() {
            buffers.push(Lifetime { len: needs.workspace_len(stage, rows_of(index)), stages: index..=index });
        }
        Program {
            graph: graph.clone(),
            tail_attends: graph.attends_after_selecting(),
            placement: placement::place(&buffers),
            stages,
            tail_start,
            head_start,
            max_rows,
            buffers,
        }
    }

    /// The indices of the body's stages.
    pub fn body(&self) -> Range<usize> {
        0..self.tail_start
    }

    /// The indices of the tail's stages.
    pub fn tail(&self) -> Range<usize> {
        self.tail_start..self.head_start
    }

    /// The indices of the head's stages.
    pub fn head(&self) -> Range<usize> {
        self.head_start..self.stages.len()
    }

    /// The logits, or an encoder's embeddings.
    pub fn output(&self) -> ValueId {
        ValueId(self.graph.model_nodes().len() - 1)
    }

    /// The final hidden state, if the model's head needs it or `sink` asks for it.
    pub fn hidden_for(&self, sink: &dyn LogitsSink) -> Option<ValueId> {
        self.graph.hidden.filter(|_| self.graph.head.is_some() || sink.wants_hidden())
    }

    /// The head's logits.
    pub fn head_output(&self) -> ValueId {
        ValueId(self.graph.nodes.len() - 1)
    }

    /// Floats in a row of a value.
    pub fn width(&self, value: ValueId) -> usize {
        self.graph.nodes[value.0].width
    }

    /// Whether no stage after the one at `index` reads this value, in this run of the tail or a later one.
    pub fn is_dead_after(&self, value: ValueId, index: usize) -> bool {
        *self.buffers[value.0].stages.end() <= index
    }

    pub fn arena_bytes(&self) -> usize {
        self.placement.len * size_of::<f32>()
    }

    /// Whether a value has a row for each selected token, and not for each token of the batch.
    pub fn is_in_tail(&self, value: ValueId) -> bool {
        *self.buffers[value.0].stages.start() >= self.tail_start
    }

    /// Where in the arena all of a value's memory is, in floats.
    pub fn buffer_range(&self, value: ValueId) -> Range<usize> {
        let start = self.placement.starts[value.0];
        start..start + self.buffers[value.0].len
    }

    /// Where in the arena a value's first `rows` are, in floats.
    pub fn value_range(&self, value: ValueId, rows: usize) -> Range<usize> {
        let start = self.placement.starts[value.0];
        let len = rows * self.width(value);
        assert!(len <= self.buffers[value.0].len, "a batch is larger than its plan");
        start..start + len
    }

    /// Where in the arena the workspace of the stage at `index` is, in floats.
    pub fn workspace_range(&self, index: usize) -> Range<usize> {
        let buffer = self.graph.nodes.len() + index;
        let start = self.placement.starts[buffer];
        start..start + self.buffers[buffer].len
    }
}
