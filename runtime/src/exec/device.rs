//! The one place that tells devices apart.

use tallow_kernels::cpu::{Kernels, Team};
use tallow_models::graph::Graph;
use tallow_models::{Definition, Network, Vision};

use super::{Encoder, Executor, PAGE_TOKENS, ReadRows, candle, cpu};
use crate::{Device, Options, Result};

/// Selected rows that go through a model's tail at once. It bounds the logits in the arena, and is enough to hide the
/// reading of the output weights.
const TAIL_ROWS: usize = 32;

/// The most rows that a graph gets at once, before it selects some and after.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub all: usize,
    pub selected: usize,
}

impl Rows {
    fn of_model(definition: &Definition, options: &Options) -> Rows {
        let mutual = definition.vision.iter().map(|vision| &vision.processor).find(|processor| processor.is_mutual());
        let all = options.batch_size + mutual.map_or(0, |processor| processor.tile_tokens);
        Rows { all, selected: options.batch_size.min(TAIL_ROWS) }
    }

    fn of_encoder(Vision { processor, .. }: &Vision) -> Rows {
        Rows { all: processor.patches, selected: processor.tile_tokens }
    }
}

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
    definition: &Definition,
    kernels: Kernels,
    options: &Options,
    threads: usize,
    window: usize,
) -> Footprint {
    let of = |graph: &Graph, rows: Rows, window: usize| match options.device {
        Device::Cpu => cpu::footprint(graph, kernels, options, rows, window),
        device => candle::footprint(graph, device, rows, window),
    };
    let mut whole = of(&definition.text.graph, Rows::of_model(definition, options), window);
    whole.shared += threads * tallow_kernels::cpu::SCRATCH_BYTES;
    if let Some(vision) = &definition.vision {
        let patches = vision.processor.patches;
        let Footprint { weights, shared, per_stream, page } =
            of(&vision.encoder.graph, Rows::of_encoder(vision), patches);
        whole.weights += weights;
        whole.shared +=
            shared + per_stream + page * patches.div_ceil(PAGE_TOKENS) + crate::scheduler::vision::CACHE_BYTES;
    }
    whole
}

fn reader(network: &Network) -> Box<ReadRows<'_>> {
    Box::new(|weight, rows, out| Ok(network.read_rows(weight, rows, out)?))
}

/// `pages` is the planned size of the pool.
pub(crate) fn load(definition: &Definition, team: &Team, options: &Options, pages: usize) -> Result<Box<dyn Executor>> {
    let (graph, read, rows) = (&definition.text.graph, &*reader(&definition.text), Rows::of_model(definition, options));
    Ok(match options.device {
        Device::Cpu => {
            cpu::log_kernels(options.chosen_kernels()?);
            Box::new(cpu::CpuExecutor::load(graph, read, team, options, rows)?)
        }
        device => {
            tracing::info!("the model runs on {device}");
            Box::new(candle::CandleExecutor::load(graph, read, options, pages)?)
        }
    })
}

pub(crate) fn load_encoder(vision: &Vision, team: &Team, options: &Options) -> Result<Box<dyn Encoder>> {
    let (graph, read, rows) = (&vision.encoder.graph, &*reader(&vision.encoder), Rows::of_encoder(vision));
    Ok(match options.device {
        Device::Cpu => {
            Box::new(cpu::CpuEncoder::new(cpu::CpuExecutor::load(graph, read, team, options, rows)?, rows.all)?)
        }
        _ => {
            let executor = candle::CandleExecutor::load(graph, read, options, rows.all.div_ceil(PAGE_TOKENS))?;
            Box::new(candle::CandleEncoder::new(executor, rows.all)?)
        }
    })
}
