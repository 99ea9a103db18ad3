//! The least time that a model's step can take on a machine.

use tallow_models::graph::Op;

use crate::Model;
use crate::exec::work::{AttentionLayer, Ceilings, Work};

impl Ceilings {
    /// The least time of a step in which each of `streams` adds `tokens` after `depth` others.
    pub fn step_seconds(&self, model: &Model, streams: usize, tokens: usize, depth: usize) -> f64 {
        let graph = model.graph();
        let first_selected = graph.first_selected();
        let end = depth + tokens;
        let mut seconds = 0.0;
        for (index, node) in graph.nodes.iter().enumerate() {
            // Once rows are selected, only each stream's last token goes on.
            let computed = if index < first_selected { depth..end } else { end - 1..end };
            let work = if let Op::Attention { pool, .. } = node.op {
                let layer = AttentionLayer::of(graph.cache.layers(pool), model.cache_type());
                layer.work(depth..end, computed).times(streams)
            } else {
                let (matrices, share) = node.op.matrices();
                let weights = matrices.iter().map(|id| &graph.weights[id.0]);
                let rows = streams * computed.len();
                weights.map(|weight| Work::of_matmul(weight, weight.bytes(), share, rows)).sum()
            };
            seconds += self.seconds(work);
        }
        seconds
    }
}
