//! The one place that tells devices apart.

use tallow_kernels::cpu::{Kernels, Team};
use tallow_models::graph::Graph;

use super::{Executor, PAGE_TOKENS, ReadRows, candle, cpu};
use crate::{Device, Options, Result};

/// What a model takes on a device, in bytes.
pub(crate) struct Footprint {
    pub weights: usize,
    /// The activations of one batch.
    pub shared: usize,
    pub per_stream: usize,
    pub page: usize,
}

/// The bytes of one token's keys and values, over all layers.
pub(crate) fn token_bytes(graph: &Graph) -> usize {
    let cache = &graph.cache;
    cache.layers * cache.heads * (cache.key_width + cache.value_width) * size_of::<half::f16>()
}

pub(crate) fn footprint(
    graph: &Graph,
    kernels: Kernels,
    options: &Options,
    threads: usize,
    window: usize,
) -> Footprint {
    match options.device {
        Device::Cpu => cpu::footprint(graph, kernels, options, threads, window),
        Device::CandleCpu => {
            // Candle allocates as it goes, so these are budgets: a few of the widest activations and one tile of
            // logits, and for a stream one layer's keys and values, gathered and widened.
            let widest = graph.nodes[..graph.first_selected()].iter().map(|node| node.width).max().unwrap_or(0);
            let shared = 6 * widest * options.batch_size + 2 * candle::LOGIT_ROWS * graph.vocabulary();
            Footprint {
                weights: candle::weights_bytes(graph),
                shared: shared * size_of::<f32>(),
                per_stream: 5 * window * token_bytes(graph) / graph.cache.layers,
                page: PAGE_TOKENS * token_bytes(graph),
            }
        }
    }
}

pub(crate) fn load(graph: &Graph, read_rows: &ReadRows, team: &Team, options: &Options) -> Result<Box<dyn Executor>> {
    Ok(match options.device {
        Device::Cpu => Box::new(cpu::CpuExecutor::load(graph, read_rows, team, options)?),
        Device::CandleCpu => Box::new(candle::CandleExecutor::load(graph, read_rows)?),
    })
}
