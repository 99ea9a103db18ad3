//! Telling an [`Observer`] what a stage did, on any device.

use std::ops::Range;
use std::time::Instant;

use tallow_models::graph::{Op, WeightId};

use super::Batch;
use super::program::{Program, Stage};
use super::work::{AttentionLayer, Work};
use crate::{CacheType, Observer, OpRun, Options};

/// What is known of a stage before it runs.
struct Label {
    op: &'static str,
    detail: String,
    matrices: Vec<WeightId>,
    /// The part of those matrices that one token takes.
    share: f64,
    /// The floats of its inputs and outputs, for each token.
    floats: usize,
}

impl Label {
    fn of(program: &Program, stage: &Stage) -> Label {
        let (op, (matrices, share)) = match stage {
            Stage::MatMuls { matmuls, .. } => {
                ("matmul", (matmuls.iter().flat_map(|fused| fused.matrices()).collect(), 1.0))
            }
            Stage::Node { op, .. } => (op.name(), op.matrices()),
        };
        let weights = Vec::from_iter(matrices.iter().map(|id| &program.graph.weights[id.0]));
        let mut formats = Vec::from_iter(weights.iter().map(|weight| weight.format.to_string()));
        formats.dedup();
        let rows: usize = weights.iter().map(|weight| weight.rows).sum();
        let detail = weights.first().map(|first| format!("{} {rows}x{}", formats.join("+"), first.cols));
        let values = stage.inputs().into_iter().chain(stage.outputs());
        let floats = values.map(|value| program.width(value)).sum();
        Label { op, detail: detail.unwrap_or_default(), matrices, share, floats }
    }
}

/// What an executor saw of one run of a stage.
pub(super) struct StageRun<'a> {
    /// The stage's index in the program.
    pub index: usize,
    /// Rows in its output.
    pub rows: usize,
    /// Whether attention computed outputs only for the tokens whose logits are wanted.
    pub only_wanted: bool,
    pub time: Range<Instant>,
    /// When each thread worked on it, if the observer asks for that.
    pub threads: &'a [(usize, Range<Instant>)],
    /// The output of its last node, if the observer asks for that.
    pub output: &'a [f32],
}

pub(super) struct Reporter {
    pub observer: Observer,
    labels: Vec<Label>,
    /// The size of each weight as the device holds it.
    weight_bytes: Vec<usize>,
    cache_type: CacheType,
}

impl Reporter {
    /// There is one only if the options have an observer.
    pub fn new(program: &Program, options: &Options, weight_bytes: impl Fn(WeightId) -> usize) -> Option<Reporter> {
        Some(Reporter {
            observer: options.observer.clone()?,
            labels: program.stages.iter().map(|stage| Label::of(program, stage)).collect(),
            weight_bytes: (0..program.graph.weights.len()).map(WeightId).map(weight_bytes).collect(),
            cache_type: options.cache_type,
        })
    }

    pub fn report(&self, program: &Program, batch: &Batch, run: StageRun) {
        let label = &self.labels[run.index];
        let stage = &program.stages[run.index];
        let mut work = Work { bytes: (size_of::<f32>() * run.rows * label.floats) as f64, ..Work::default() };
        for id in &label.matrices {
            work = work + Work::of_matmul(&program.graph.weights[id.0], self.weight_bytes[id.0], label.share, run.rows);
        }
        if let Stage::Node { op: Op::Attention { pool, .. }, .. } = stage {
            let layer = AttentionLayer::of(program.graph.cache.layers(*pool), self.cache_type);
            work = work + attention_work(layer, batch, run.only_wanted);
        }
        (self.observer.listener)(&OpRun {
            op: label.op,
            detail: &label.detail,
            node: stage.last().0,
            tokens: run.rows,
            bytes: work.bytes as u64,
            macs: work.macs as u64,
            integer: work.integer,
            time: run.time,
            threads: run.threads,
            output: run.output,
        });
    }
}

fn attention_work(layer: AttentionLayer, batch: &Batch, only_wanted: bool) -> Work {
    let mut total = Work::default();
    for (first_token, sequence) in batch.indexed_sequences() {
        let is_computed = |index: &usize| !only_wanted || batch.wanted.binary_search(&(first_token + index)).is_ok();
        let is_bidirectional = sequence.bidirectional.contains(&true);
        let last_key = |index: usize| sequence.position + if is_bidirectional { sequence.len - 1 } else { index };
        total = total + layer.work(sequence.positions(), (0..sequence.len).filter(is_computed).map(last_key));
    }
    total
}
