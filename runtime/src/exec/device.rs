//! Chooses a device's executor, and says what it takes.

use rayon::ThreadPool;
use tallow_kernels::cpu::Kernels;
use tallow_models::graph::Graph;
use tallow_models::{Definition, Network, Vision};

use super::program::MaxRows;
use super::with_draft::WithDraft;
use super::{ENCODER_CACHE_BYTES, Encoder, Executor, Pool, ReadRows, StateLayout, cache_shape, candle, cpu, pages_for};
use crate::{CacheType, Device, Options, Result};

/// The rows that go through a model's tail at once on the CPU. This bounds the logits in the arena, and is enough to
/// hide the reading of the output weights.
const CPU_TAIL_ROWS: usize = 32;
/// The same on Candle's devices, where each pass also waits for its logits to reach the host.
const CANDLE_TAIL_ROWS: usize = 64;

fn model_rows(definition: &Definition, options: &Options) -> MaxRows {
    // A bidirectional sequence cannot be split, so a batch has room for one beyond its size.
    let unsplit = match (&definition.vision, definition.embedding) {
        (Some(vision), _) if vision.processor.is_bidirectional() => vision.processor.tile_tokens,
        (_, Some(embedding)) if embedding.bidirectional => options.window.unwrap_or(definition.trained_window),
        _ => 0,
    };
    let tail = if options.device == Device::Cpu { CPU_TAIL_ROWS } else { CANDLE_TAIL_ROWS };
    MaxRows { body: options.batch_size + unsplit, tail: options.batch_size.min(tail) }
}

fn encoder_rows(Vision { processor, .. }: &Vision) -> MaxRows {
    MaxRows { body: processor.patches, tail: processor.tile_tokens }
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
    if definition.embedding.is_some_and(|kind| kind.bidirectional) {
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
    let sliding_window = cache.pools[Pool::Sliding as usize].as_ref().and_then(|layers| layers.sliding_window);
    StateLayout {
        // A sequence stores all its keys before its first token looks back, and may begin anywhere in a page.
        ring_pages: sliding_window
            .map_or(0, |sliding_window| pages_for(sliding_window + model_rows(definition, options).body) + 1),
        sliding_window: sliding_window.unwrap_or(0),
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
    let of = |graph: &Graph, options: &Options, rows: MaxRows, window: usize| match options.device {
        Device::Cpu => cpu::footprint(graph, kernels, options, rows, window),
        _ => candle::footprint(graph, options, rows, window),
    };
    let mut whole = of(&definition.text.graph, options, model_rows(definition, options), window);
    if let Some(draft) = draft {
        let own = of(&draft.text.graph, options, model_rows(definition, options), window);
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
            of(&vision.encoder.graph, &encoder_options(options), encoder_rows(vision), patches);
        whole.weights += weights;
        whole.shared += shared + per_stream + pages[Pool::Full as usize] * pages_for(patches) + ENCODER_CACHE_BYTES;
    }
    whole
}

fn reader(network: &Network) -> Box<ReadRows<'_>> {
    Box::new(|weight, rows, out| Ok(network.read_rows(weight, rows, out)?))
}

pub(crate) fn load(
    definition: &Definition,
    draft: Option<&Definition>,
    threads: &ThreadPool,
    options: &Options,
    capacity: Capacity,
) -> Result<Box<dyn Executor>> {
    match options.device {
        Device::Cpu => cpu::log_kernels(options.chosen_kernels()?),
        device => tracing::info!("the model runs on {device}"),
    }
    let rows = model_rows(definition, options);
    let load = |network: &Network| -> Result<Box<dyn Executor>> {
        let graph = &network.graph;
        let read = &*reader(network);
        Ok(match options.device {
            Device::Cpu => Box::new(cpu::CpuExecutor::load(graph, read, threads, options, rows, capacity.states)?),
            _ => Box::new(candle::CandleExecutor::load(graph, read, options, rows, capacity)?),
        })
    };
    let main = load(&definition.text)?;
    let Some(Definition { text, .. }) = draft else { return Ok(main) };
    Ok(Box::new(WithDraft { main, draft: load(text)?, draft_vocabulary: text.graph.vocabulary(), tokens: Vec::new() }))
}

pub(crate) fn load_encoder(vision: &Vision, threads: &ThreadPool, options: &Options) -> Result<Box<dyn Encoder>> {
    let options = &encoder_options(options);
    let graph = &vision.encoder.graph;
    let read = &*reader(&vision.encoder);
    let rows = encoder_rows(vision);
    Ok(match options.device {
        Device::Cpu => {
            Box::new(cpu::CpuEncoder::new(cpu::CpuExecutor::load(graph, read, threads, options, rows, 0)?, rows.body)?)
        }
        _ => {
            let executor = candle::CandleExecutor::load(
                graph,
                read,
                options,
                rows,
                Capacity { pages: [pages_for(rows.body), 0], states: 0 },
            )?;
            Box::new(candle::CandleEncoder::new(executor, rows.body)?)
        }
    })
}
