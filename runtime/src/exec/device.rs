//! Chooses a device's executor, and works out how much memory it takes.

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

/// The memory that a model takes on a device, in bytes.
pub(crate) struct Footprint {
    pub weights: usize,
    /// The activations of one batch.
    pub shared: usize,
    /// One stream's slab of the arena.
    pub per_stream: usize,
    /// A page of each pool.
    pub pages: [usize; 2],
    /// A recurrent state.
    pub state: usize,
}

impl Footprint {
    /// Adds that of a draft model, which has its own part of every page and state.
    fn add_draft(&mut self, draft: Footprint) {
        self.weights += draft.weights;
        self.shared += draft.shared;
        self.per_stream += draft.per_stream;
        for (page, draft_page) in self.pages.iter_mut().zip(draft.pages) {
            *page += draft_page;
        }
        self.state += draft.state;
    }
}

/// How much a model's pools are planned to hold.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    /// The pages of each pool, indexed by [`Pool`].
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
    let ring_pages = match sliding_window {
        // A sequence stores all its keys before its first token attends, so a ring holds a batch besides the sliding
        // window. It has one more page because that span may begin anywhere in a page.
        Some(sliding_window) => pages_for(sliding_window + model_rows(definition, options).body) + 1,
        None => 0,
    };
    StateLayout {
        ring_pages,
        sliding_window: sliding_window.unwrap_or(0),
        ring_token_bytes: cache_shape::token_bytes(cache, Pool::Sliding, options.cache_type),
        recurrent_bytes: cache.state_bytes(),
    }
}

/// The footprint of a model together with its draft model and its vision encoder, at a context length of `window`.
pub(crate) fn footprint(
    definition: &Definition,
    draft: Option<&Definition>,
    kernels: Kernels,
    options: &Options,
    threads: usize,
    window: usize,
) -> Footprint {
    let footprint_of = |graph: &Graph, options: &Options, rows: MaxRows, window: usize| match options.device {
        Device::Cpu => cpu::footprint(graph, kernels, options, rows, window),
        _ => candle::footprint(graph, options, rows, window),
    };
    let rows = model_rows(definition, options);
    let mut total = footprint_of(&definition.text.graph, options, rows, window);
    if let Some(draft) = draft {
        total.add_draft(footprint_of(&draft.text.graph, options, rows, window));
    }
    total.shared += threads * tallow_kernels::cpu::SCRATCH_BYTES;
    if let Some(vision) = &definition.vision {
        let patches = vision.processor.patches;
        let encoder = footprint_of(&vision.encoder.graph, &encoder_options(options), encoder_rows(vision), patches);
        // The encoder runs one tile at a time for all streams, so its slab and its pages count as shared.
        let tile_kv_bytes = encoder.pages[Pool::Full as usize] * pages_for(patches);
        total.weights += encoder.weights;
        total.shared += encoder.shared + encoder.per_stream + tile_kv_bytes + ENCODER_CACHE_BYTES;
    }
    total
}

fn weight_reader(network: &Network) -> Box<ReadRows<'_>> {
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
        let read = &*weight_reader(network);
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
    let read = &*weight_reader(&vision.encoder);
    let rows = encoder_rows(vision);
    match options.device {
        Device::Cpu => {
            let executor = cpu::CpuExecutor::load(graph, read, threads, options, rows, 0)?;
            Ok(Box::new(cpu::CpuEncoder::new(executor, rows.body)?))
        }
        _ => {
            let capacity = Capacity { pages: [pages_for(rows.body), 0], states: 0 };
            let executor = candle::CandleExecutor::load(graph, read, options, rows, capacity)?;
            Ok(Box::new(candle::CandleEncoder::new(executor, rows.body)?))
        }
    }
}
