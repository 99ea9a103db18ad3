//! Telling an [`Observer`] what a stage did.

use std::ops::Range;
use std::time::Instant;

use tallow_kernels::cpu::Shift;
use tallow_models::graph::{Graph, Op};

use super::program::Program;
use super::stages::Stage;
use crate::exec::Batch;
use crate::{CacheType, Observer, OpRun};

/// What is known of a stage before it runs.
struct Label {
    op: &'static str,
    detail: String,
    weight_bytes: usize,
    /// The part of the weights that one token takes.
    share: f64,
    /// For each token.
    macs: usize,
    floats: usize,
    integer: bool,
}

pub(super) struct Reporter {
    pub observer: Observer,
    labels: Vec<Label>,
    cache_type: CacheType,
}

impl Reporter {
    pub fn new(observer: Observer, graph: &Graph, program: &Program, cache_type: CacheType) -> Reporter {
        let label = |stage: &Stage| {
            let floats = stage.inputs().iter().chain(&stage.outputs()).map(|value| program.widths[value.0]).sum();
            let plain =
                |op| Label { op, detail: String::new(), weight_bytes: 0, share: 0.0, macs: 0, floats, integer: false };
            let (op, (ids, share)) = match stage {
                Stage::Products { products, .. } => {
                    ("matmul", (products.iter().flat_map(|fused| fused.matrices()).collect(), 1.0))
                }
                Stage::Node { op: op @ Op::Attention { .. }, .. } => {
                    return Label { integer: cache_type == CacheType::Q8_0, ..plain(op.name()) };
                }
                Stage::Node { op, .. } => (op.name(), op.matrices()),
            };
            if ids.is_empty() {
                return plain(op);
            }
            let weights: Vec<_> = ids.iter().map(|id| &graph.weights[id.0]).collect();
            let mut formats: Vec<String> = weights.iter().map(|weight| weight.format.to_string()).collect();
            formats.dedup();
            let rows: usize = weights.iter().map(|weight| weight.rows).sum();
            Label {
                detail: format!("{} {rows}x{}", formats.join("+"), weights[0].cols),
                weight_bytes: ids.iter().map(|id| program.weights[id.0].bytes.len()).sum(),
                macs: (share * weights.iter().map(|weight| weight.rows * weight.cols).sum::<usize>() as f64) as usize,
                share,
                integer: weights[0].format.block_len() > 1,
                ..plain(op)
            }
        };
        Reporter { observer, labels: program.stages.iter().map(label).collect(), cache_type }
    }

    /// Reports stage `index`, whose last node gave `output`.
    pub fn report(
        &self,
        program: &Program,
        index: usize,
        batch: &Batch,
        (time, shifts): (Range<Instant>, Vec<Shift>),
        output: &[f32],
    ) {
        let (label, stage) = (&self.labels[index], &program.stages[index]);
        let tokens = output.len() / program.widths[stage.last().0];
        let (mut bytes, mut macs) = (
            (label.weight_bytes as f64 * crate::roofline::read_by(tokens, label.share)) as usize
                + 4 * tokens * label.floats,
            tokens * label.macs,
        );
        if let Stage::Node { op: Op::Attention { pool, .. }, selected, .. } = stage {
            let (keys, products) =
                batch.attention_work(program.cache.layers(*pool), self.cache_type, *selected || index >= program.tail);
            (bytes, macs) = (bytes + keys, macs + products);
        }
        let threads: Vec<_> = shifts.iter().map(|shift| (shift.thread, shift.start..shift.end)).collect();
        (self.observer.listener)(&OpRun {
            op: label.op,
            detail: &label.detail,
            node: stage.last().0,
            tokens,
            bytes: bytes as u64,
            macs: macs as u64,
            integer: label.integer,
            time,
            threads: &threads,
            output: if self.observer.tensors { output } else { &[] },
        });
    }
}
