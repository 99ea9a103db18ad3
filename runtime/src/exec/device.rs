//! Chooses a device's executor, and works out how much memory it takes.

use std::path::Path;

use rayon::ThreadPool;
use sha2::{Digest, Sha256};
use tallow_kernels::cpu::Kernels;
use tallow_models::graph::Graph;
use tallow_models::image::Bidirectional;
use tallow_models::source::hex;
use tallow_models::{Definition, Network, Vision};

use super::gpu::connection::Connection;
use super::gpu::{GpuEncoder, GpuExecutor, Split, SplitProgram};
use super::program::MaxRows;
use super::with_draft::WithDraft;
use super::with_head::{ExportedBytes, WithHead};
use super::{
    ENCODER_CACHE_BYTES, Encoder, Executor, Footprint, Footprints, PackedCopy, Pool, ReadRows, StateLayout,
    WeightSource, cache_shape, candle, cpu, pages_for,
};
use crate::{CacheType, Device, Error, Options, Result, disk};

/// The rows that go through a model's tail at once on the CPU. This bounds the logits in the arena, and is enough to
/// hide the reading of the output weights.
const CPU_TAIL_ROWS: usize = 32;
/// The same on the other devices, where each pass also waits for its logits to reach the host.
const OTHER_TAIL_ROWS: usize = 64;
/// The most streams that an MTP head drafts for in a step. Its values have as many rows as the tail's.
pub(crate) const MAX_HEAD_STREAMS: usize = CPU_TAIL_ROWS;

fn model_rows(definition: &Definition, options: &Options) -> MaxRows {
    // A bidirectional sequence cannot be split, so a batch has room for one beyond its size.
    let unsplit = match (&definition.vision, definition.embedding) {
        (Some(vision), _) if vision.processor.bidirectional != Bidirectional::Nowhere => {
            vision.processor.max_tile_tokens()
        }
        (_, Some(embedding)) if embedding.bidirectional => options.window.unwrap_or(definition.trained_window),
        _ => 0,
    };
    let tail = if options.device == Device::Cpu { CPU_TAIL_ROWS } else { OTHER_TAIL_ROWS };
    MaxRows { body: options.batch_size + unsplit, tail: options.batch_size.min(tail) }
}

fn encoder_rows(Vision { processor, .. }: &Vision) -> MaxRows {
    MaxRows { body: processor.max_patches(), tail: processor.max_tile_tokens() }
}

/// Which executor runs a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    Cpu,
    /// Candle's ops, on the CPU or on a GPU. On a GPU that is the *plain path*.
    Candle,
    Gpu(Split),
}

impl Placement {
    /// That of the model's draft model and vision encoder, which are never split.
    fn of_helpers(self) -> Placement {
        if let Placement::Gpu(_) = self { Placement::Gpu(Split::NONE) } else { self }
    }
}

/// How much a model's pools are planned to hold.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    /// The pages of each pool, indexed by [`Pool`].
    pub pages: [usize; 2],
    pub states: usize,
    pub streams: usize,
    /// The most tokens in each stream.
    pub window: usize,
}

/// The cache type that a model gets when `options` ask for one. It logs any difference.
pub(crate) fn usable_cache_type(definition: &Definition, options: &Options) -> CacheType {
    let asked = options.cache_type;
    if asked == CacheType::F16 {
        return asked;
    }
    if options.device == Device::CandleCpu || options.asks_for_plain_path() {
        tracing::warn!("the KV cache is f16, since Candle's kernels have no {asked} cache");
        return CacheType::F16;
    }
    if definition.text.graph.cache.is_latent() {
        tracing::info!("the KV cache is f16 and not {asked}, since it holds only a latent, which is about as small");
        return CacheType::F16;
    }
    if definition.embedding.is_some_and(|kind| kind.bidirectional) {
        tracing::info!("attention uses f16 and not {asked}, since an encoder keeps no KV cache");
        return CacheType::F16;
    }
    asked
}

/// A vision encoder keeps nothing between tiles, so the cache's type does not apply to it. It has one stream.
fn encoder_options(options: &Options) -> Options {
    Options { cache_type: CacheType::F16, parallel: 1, ..options.clone() }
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

/// The footprints of a model together with its draft model and its vision encoder, at a context length of `window`.
pub(crate) fn footprints(
    definition: &Definition,
    draft: Option<&Definition>,
    placement: Placement,
    kernels: Kernels,
    options: &Options,
    threads: usize,
    window: usize,
) -> Footprints {
    let on_host = |footprint: Footprint| match options.device {
        Device::Cuda(_) => Footprints { host: footprint, ..Footprints::default() },
        _ => Footprints { device: footprint, ..Footprints::default() },
    };
    let of = |graph: &Graph, placement, options: &Options, rows: MaxRows, window: usize| match placement {
        Placement::Cpu => on_host(cpu::footprint(graph, kernels, options, rows, window)),
        Placement::Candle => {
            Footprints { device: candle::footprint(graph, options, rows, window), ..Default::default() }
        }
        Placement::Gpu(split) => {
            SplitProgram::new(graph, split, options, rows).footprints(kernels, options, options.parallel, window)
        }
    };
    let rows = model_rows(definition, options);
    let mut total = of(definition.running_graph(), placement, options, rows, window);
    if options.maps_weights() && placement != Placement::Candle {
        let on_cpu = if options.is_for_gpu() { &mut total.host } else { &mut total.device };
        on_cpu.mapped = std::mem::take(&mut on_cpu.weights);
    }
    if let Some(draft) = draft {
        let draft = of(&draft.text.graph, placement.of_helpers(), options, rows, window);
        total.device.add_draft(draft.device);
        total.host.add_draft(draft.host);
    }
    let mut host_bytes = threads * tallow_kernels::cpu::SCRATCH_BYTES;
    if let Some(vision) = &definition.vision {
        let patches = vision.processor.max_patches();
        let options = &encoder_options(options);
        let encoder = of(&vision.encoder.graph, placement.of_helpers(), options, encoder_rows(vision), patches);
        total.device.add_encoder(encoder.device, pages_for(patches));
        total.host.add_encoder(encoder.host, pages_for(patches));
        host_bytes += ENCODER_CACHE_BYTES;
    }
    if options.cache_dir.is_some() {
        host_bytes += disk::READ_BUFFER_BYTES + disk::WRITE_BUFFER_BYTES;
    }
    let host = if options.is_for_gpu() { &mut total.host } else { &mut total.device };
    host.shared += host_bytes;
    total
}

fn weight_reader(network: &Network) -> Box<ReadRows<'_>> {
    Box::new(|weight, rows, out| Ok(network.read_rows(weight, rows, out)?))
}

/// Maps the packed copy of the weights that run on the CPU, and writes that first if need be. None if there are no such
/// weights. `model_path` tells models of one name apart.
pub(crate) fn map_weights(
    definition: &Definition,
    model_path: &Path,
    placement: Placement,
    fits_memory: bool,
    threads: &ThreadPool,
    options: &Options,
) -> Result<Option<PackedCopy>> {
    let whole = definition.running_graph();
    let on_cpu = match placement {
        Placement::Cpu => Some(whole.clone()),
        Placement::Gpu(split) => SplitProgram::new(whole, split, options, model_rows(definition, options)).cpu_graph,
        Placement::Candle => None,
    };
    let Some(graph) = &on_cpu else { return Ok(None) };
    let no_folder = || Error::Io("there is no folder for a packed copy of the weights. Set TALLOW_HOME".into());
    let folder = options.packed_copies.as_ref().ok_or_else(no_folder)?;
    let kernels = options.chosen_kernels()?;
    // Each way to run a model has a copy of its own, which is replaced when the model's files change.
    let way = format!(
        "{:?} {:?} {:?} {} {:?} {placement:?} {:?}",
        model_path.canonicalize().ok(),
        options.loras,
        options.overrides,
        kernels.isa(),
        options.kernels,
        graph.weights
    );
    let name = definition.name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let path = folder.join(format!("{name}-{}.packed", hex(&Sha256::digest(way)[..8])));
    let original =
        cpu::Original { graph, read: &*weight_reader(&definition.text), kernels, stamp: definition.stamp()? };
    PackedCopy::open(&path, original, fits_memory, threads).map(Some)
}

/// `packed_copy` is the model's, from [`map_weights`].
pub(crate) fn load(
    definition: &Definition,
    packed_copy: Option<PackedCopy>,
    draft: Option<&Definition>,
    placement: Placement,
    threads: &ThreadPool,
    options: &Options,
    capacity: Capacity,
) -> Result<Box<dyn Executor>> {
    if placement == Placement::Cpu {
        cpu::log_kernels(options.chosen_kernels()?);
    }
    let rows = model_rows(definition, options);
    let load = |definition: &Definition, packed_copy, placement| -> Result<Box<dyn Executor>> {
        let graph = definition.running_graph();
        let read = &*weight_reader(&definition.text);
        let weights = WeightSource { read, packed_copy };
        Ok(match placement {
            Placement::Cpu => {
                Box::new(cpu::CpuExecutor::load(graph, weights, threads, options, rows, capacity.states)?)
            }
            Placement::Candle => Box::new(candle::CandleExecutor::load(graph, read, options, rows, capacity)?),
            Placement::Gpu(split) => {
                let connection = Connection::open(options)?;
                connection.warn_without_graphs();
                let program = SplitProgram::new(graph, split, options, rows);
                Box::new(GpuExecutor::load(connection, program, weights, threads, options, capacity)?)
            }
        })
    };
    let main = load(definition, packed_copy, placement)?;
    if let Some(draft) = draft {
        let draft_vocabulary = draft.text.graph.vocabulary();
        let draft = load(draft, None, placement.of_helpers())?;
        return Ok(Box::new(WithDraft { main, draft, draft_vocabulary, tokens: Vec::new() }));
    }
    let [plain, running] = [&definition.text.graph, definition.running_graph()].map(|graph| &graph.cache);
    if plain == running {
        return Ok(main);
    }
    let token_bytes = |cache| cache_shape::token_bytes(cache, Pool::Full, options.cache_type);
    Ok(Box::new(WithHead {
        inner: main,
        token: ExportedBytes { without_head: token_bytes(plain), with_head: token_bytes(running) },
        state: ExportedBytes { without_head: plain.state_bytes(), with_head: running.state_bytes() },
    }))
}

/// `placement` is that of the encoder's model.
pub(crate) fn load_encoder(
    vision: &Vision,
    placement: Placement,
    threads: &ThreadPool,
    options: &Options,
) -> Result<Box<dyn Encoder>> {
    let options = &encoder_options(options);
    let graph = &vision.encoder.graph;
    let read = &*weight_reader(&vision.encoder);
    let rows = encoder_rows(vision);
    let capacity = Capacity { pages: [pages_for(rows.body), 0], states: 0, streams: 1, window: rows.body };
    Ok(match placement.of_helpers() {
        Placement::Cpu => {
            let executor = cpu::CpuExecutor::load(graph, WeightSource::unmapped(read), threads, options, rows, 0)?;
            Box::new(cpu::CpuEncoder::new(executor, rows.body)?)
        }
        Placement::Candle => {
            let executor = candle::CandleExecutor::load(graph, read, options, rows, capacity)?;
            Box::new(candle::CandleEncoder::new(executor, rows.body)?)
        }
        Placement::Gpu(split) => {
            let program = SplitProgram::new(graph, split, options, rows);
            let executor = GpuExecutor::load(
                Connection::open(options)?,
                program,
                WeightSource::unmapped(read),
                threads,
                options,
                capacity,
            )?;
            Box::new(GpuEncoder::new(executor))
        }
    })
}
