//! Chooses a device's executor, and says what it takes.

use tallow_kernels::cpu::{Kernels, Team};
use tallow_models::graph::Graph;
use tallow_models::{Definition, Network, Vision};

use super::paired::Paired;
use super::{Encoder, Executor, Pool, ReadRows, cache_shape, candle, cpu};
use crate::kv::{StateLayout, pages_for};
use crate::{CacheType, Device, Options, Result};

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
        let whole = definition
            .embedding
            .filter(|kind| kind.mutual)
            .map(|_| options.window.unwrap_or(definition.trained_window));
        let all = options.batch_size + mutual.map(|processor| processor.tile_tokens).or(whole).unwrap_or(0);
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
    /// A page of each pool.
    pub pages: [usize; 2],
    /// A recurrent state.
    pub state: usize,
}

/// How much a model's pools are planned to hold.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    /// By pool.
    pub pages: [usize; 2],
    pub states: usize,
}

/// The cache type that a model gets when `options` ask for one. It logs any difference.
pub(crate) fn usable_cache_type(definition: &Definition, options: &Options) -> CacheType {
    let asked = options.cache_type;
    if asked == CacheType::F16 {
        return asked;
    }
    if options.device != Device::Cpu {
        tracing::warn!("the KV cache is f16, since the {} device has no {asked} cache", options.device);
        return CacheType::F16;
    }
    if definition.embedding.is_some_and(|kind| kind.mutual) {
        tracing::info!("attention uses f16 and not {asked}, since an encoder keeps no KV cache");
        return CacheType::F16;
    }
    asked
}

/// A vision encoder keeps nothing between tiles, so the cache's type does not apply to it.
fn encoder_options(options: &Options) -> Options {
    Options { cache_type: CacheType::F16, ..options.clone() }
}

pub(crate) fn state_layout(definition: &Definition, options: &Options) -> StateLayout {
    let cache = &definition.text.graph.cache;
    let span = cache.pools[Pool::Sliding as usize].as_ref().and_then(|layers| layers.span);
    StateLayout {
        // A run stores all its keys before its first token looks back, and may begin anywhere in a page.
        ring_pages: span.map_or(0, |span| pages_for(span + Rows::of_model(definition, options).all) + 1),
        span: span.unwrap_or(0),
        ring_token_bytes: cache_shape::token_bytes(cache, Pool::Sliding, options.cache_type),
        recurrent_bytes: cache.state_bytes(),
    }
}

pub(crate) fn footprint(
    definition: &Definition,
    draft: Option<&Definition>,
    kernels: Kernels,
    options: &Options,
    threads: usize,
    window: usize,
) -> Footprint {
    let of = |graph: &Graph, options: &Options, rows: Rows, window: usize| match options.device {
        Device::Cpu => cpu::footprint(graph, kernels, options, rows, window),
        device => candle::footprint(graph, device, rows, window),
    };
    let mut whole = of(&definition.text.graph, options, Rows::of_model(definition, options), window);
    if let Some(draft) = draft {
        let own = of(&draft.text.graph, options, Rows::of_model(definition, options), window);
        whole = Footprint {
            weights: whole.weights + own.weights,
            shared: whole.shared + own.shared,
            per_stream: whole.per_stream + own.per_stream,
            pages: [0, 1].map(|pool| whole.pages[pool] + own.pages[pool]),
            state: whole.state + own.state,
        };
    }
    whole.shared += threads * tallow_kernels::cpu::SCRATCH_BYTES;
    if let Some(vision) = &definition.vision {
        let patches = vision.processor.patches;
        let Footprint { weights, shared, per_stream, pages, .. } =
            of(&vision.encoder.graph, &encoder_options(options), Rows::of_encoder(vision), patches);
        whole.weights += weights;
        whole.shared += shared
            + per_stream
            + pages[Pool::Full as usize] * pages_for(patches)
            + crate::scheduler::vision::CACHE_BYTES;
    }
    whole
}

fn reader(network: &Network) -> Box<ReadRows<'_>> {
    Box::new(|weight, rows, out| Ok(network.read_rows(weight, rows, out)?))
}

pub(crate) fn load(
    definition: &Definition,
    draft: Option<&Definition>,
    team: &Team,
    options: &Options,
    capacity: Capacity,
) -> Result<Box<dyn Executor>> {
    match options.device {
        Device::Cpu => cpu::log_kernels(options.chosen_kernels()?),
        device => tracing::info!("the model runs on {device}"),
    }
    let rows = Rows::of_model(definition, options);
    let load = |network: &Network| -> Result<Box<dyn Executor>> {
        let (graph, read) = (&network.graph, &*reader(network));
        Ok(match options.device {
            Device::Cpu => Box::new(cpu::CpuExecutor::load(graph, read, team, options, rows, capacity.states)?),
            _ => Box::new(candle::CandleExecutor::load(graph, read, options, capacity)?),
        })
    };
    let main = load(&definition.text)?;
    let Some(Definition { text, .. }) = draft else { return Ok(main) };
    Ok(Box::new(Paired { main, draft: load(text)?, draft_vocabulary: text.graph.vocabulary(), tokens: Vec::new() }))
}

pub(crate) fn load_encoder(vision: &Vision, team: &Team, options: &Options) -> Result<Box<dyn Encoder>> {
    let options = &encoder_options(options);
    let (graph, read, rows) = (&vision.encoder.graph, &*reader(&vision.encoder), Rows::of_encoder(vision));
    Ok(match options.device {
        Device::Cpu => {
            Box::new(cpu::CpuEncoder::new(cpu::CpuExecutor::load(graph, read, team, options, rows, 0)?, rows.all)?)
        }
        _ => {
            let executor = candle::CandleExecutor::load(
                graph,
                read,
                options,
                Capacity { pages: [pages_for(rows.all), 0], states: 0 },
            )?;
            Box::new(candle::CandleEncoder::new(executor, rows.all)?)
        }
    })
}
