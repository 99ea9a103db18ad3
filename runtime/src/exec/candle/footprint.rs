//! The memory that a model takes on Candle's devices.

use tallow_kernels::cuda::plain::SPLIT;
use tallow_models::graph::{Graph, Layers, Op, ValueId};

use super::weights;
use crate::exec::program::{MaxRows, Needs, Program, Stage};
use crate::exec::{Footprint, PAGE_TOKENS, Pool, cache_shape};
use crate::{CacheType, Device, Options};

/// What Candle's and cuBLAS's own kernels and workspaces take of a GPU.
const LIBRARY_BYTES: usize = 512 << 20;

pub(super) fn program(graph: &Graph, options: &Options, rows: MaxRows) -> Program {
    Program::new(graph, options, rows, &Temporaries(graph))
}

struct Temporaries<'a>(&'a Graph);

impl Needs for Temporaries<'_> {
    fn workspace_len(&self, stage: &Stage, rows: usize) -> usize {
        rows * temporaries(self.0, stage)
    }
}

/// The floats of temporary tensors that a stage holds at once for each row. Candle has no fused kernels, so each of a
/// stage's steps writes a new tensor.
fn temporaries(graph: &Graph, stage: &Stage) -> usize {
    let widest = |values: Vec<ValueId>| values.into_iter().map(|value| graph.nodes[value.0].width).max();
    let input = widest(stage.inputs()).unwrap_or(0);
    let output = widest(stage.outputs()).unwrap_or(0);
    match *stage {
        // The input is converted to the weights' type, and a gate and its up projection come before their product.
        Stage::MatMuls { .. } => input + 2 * output,
        // At worst one expert gets every token: its inputs, its three inner values, its results and the sum so far.
        Stage::Node { op: Op::Experts { down, .. }, .. } => 3 * graph.weights[down.0].cols + 4 * output,
        // RoPE holds the rotated halves, their stack and a contiguous copy. The delta rule has as many forms of its input.
        Stage::Node { op: Op::Attention { .. } | Op::Convolve { .. } | Op::Delta { .. }, .. } => 3 * input + output,
        // A chain of elementwise steps holds two of its links.
        Stage::Node { .. } => 2 * output,
    }
}

pub(in crate::exec) fn footprint(graph: &Graph, options: &Options, rows: MaxRows, window: usize) -> Footprint {
    let on_gpu = matches!(options.device, Device::Cuda(_));
    let per_stream = |layers: &Layers| {
        if on_gpu {
            // Decode keeps a partial result for each query head and each split of the keys.
            size_of::<f32>() * layers.row_len() * layers.group * window.div_ceil(SPLIT)
        } else {
            // One layer's keys and values are gathered as f16, widened to f32, and copied once more by head.
            (2 + 4 + 4) * layers.row_len() * window
        }
    };
    Footprint {
        mapped: 0,
        state: graph.cache.state_bytes(),
        weights: weights::total_bytes(graph, on_gpu),
        shared: program(graph, options, rows).arena_bytes() + if on_gpu { LIBRARY_BYTES } else { 0 },
        per_stream: graph.cache.pools.iter().flatten().map(per_stream).max().unwrap_or(0),
        pages: Pool::ALL.map(|pool| PAGE_TOKENS * cache_shape::token_bytes(&graph.cache, pool, CacheType::F16)),
    }
}
