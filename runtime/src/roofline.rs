//! The least time that work can take on a machine.

use tallow_models::graph::Op;

use crate::exec::cache_shape;
use crate::{CacheType, Model};

/// What a machine does in a second at best.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Bytes read from memory.
    pub bytes: f64,
    /// Multiply-adds of 8-bit integers.
    pub integer_macs: f64,
    /// Multiply-adds of `f32`.
    pub float_macs: f64,
}

/// What an op has to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Bytes to read and write.
    pub bytes: f64,
    /// Multiply-adds.
    pub macs: f64,
    /// Whether they are of 8-bit integers.
    pub integer: bool,
}

/// The part of a matrix that is read for tokens which each take `share` of it, if they choose independently.
pub(crate) fn read_by(tokens: usize, share: f64) -> f64 {
    1.0 - (1.0 - share).powf(tokens as f64)
}

impl Ceilings {
    /// The least time that `work` can take.
    pub fn seconds(&self, work: Work) -> f64 {
        (work.bytes / self.bytes).max(work.macs / if work.integer { self.integer_macs } else { self.float_macs })
    }

    /// The least time of a step in which each of `streams` adds `tokens` after `depth` others.
    pub fn step_seconds(&self, model: &Model, streams: usize, tokens: usize, depth: usize) -> f64 {
        let graph = model.graph();
        let (cache, tail) = (&graph.cache, graph.first_selected());
        let work = |(index, node): (usize, &tallow_models::graph::Node)| match node.op {
            Op::MatMul { .. } | Op::ByHead { .. } | Op::Experts { .. } => {
                let ((ids, share), rows) = (node.op.matrices(), if index < tail { streams * tokens } else { streams });
                ids.iter().map(|id| &graph.weights[id.0]).fold(Work::default(), |sum, weight| Work {
                    bytes: sum.bytes + weight.format.bytes(weight.rows * weight.cols) as f64 * read_by(rows, share),
                    macs: sum.macs + (rows * weight.rows * weight.cols) as f64 * share,
                    integer: weight.format.block_len() > 1,
                })
            }
            Op::Attention { pool, .. } => {
                let (layers, rows) = (cache.layers(pool), if index < tail { tokens } else { 1 });
                let seen = |keys: usize| (streams * keys.min(layers.span.unwrap_or(usize::MAX))) as f64;
                Work {
                    bytes: seen(depth + tokens) * cache_shape::layer_bytes(layers, model.cache_type()) as f64,
                    macs: seen(depth + tokens.div_ceil(2)) * (2 * rows * node.width) as f64,
                    integer: model.cache_type() == CacheType::Q8_0,
                }
            }
            _ => Work::default(),
        };
        graph.nodes.iter().enumerate().map(work).map(|work| self.seconds(work)).sum()
    }
}
