//! What the scheduler and the KV cache ask of a device.
//!
//! A graph is lowered to one [`program`] for any device. An executor holds the weights and the contents of the KV cache,
//! and runs the program's stages: [`cpu`] and [`gpu`] on Tallow's own kernels, and [`candle`] on Candle's.
//!
//! KV pages come in two pools. [`Pool::Full`] serves the layers that attend to the whole context, and [`Pool::Sliding`]
//! those with a sliding window. A stream's *state* is its ring of pages in the second pool, together with its
//! *recurrent state*: the floats of its recurrent layers.

mod batch;
pub(crate) mod cache_shape;
mod candle;
mod cpu;
mod device;
mod footprint;
mod gpu;
mod graph_change;
mod program;
mod report;
mod sink;
mod state_layout;
mod tile;
mod with_draft;
mod with_head;
pub(crate) mod work;

use std::ops::Range;
use std::time::Duration;

pub(crate) use batch::{Batch, ImageRows, Sequence};
pub(crate) use candle::Backend;
pub(crate) use cpu::PackedCopy;
pub(crate) use device::{
    Capacity, MAX_HEAD_STREAMS, Placement, footprints, load, load_encoder, map_weights, state_layout, usable_cache_type,
};
pub(crate) use footprint::{Footprint, Footprints};
pub(crate) use gpu::Split;
pub(crate) use gpu::check::{check_all_kernels, check_kernels};
pub(crate) use gpu::connection::free_memory;
pub(crate) use graph_change::{GraphChange, NewWeight};
pub(crate) use sink::{LogitsSink, Need};
pub(crate) use state_layout::StateLayout;
use tallow_kernels::cpu::Team;
pub(crate) use tallow_kernels::ops::{MAX_SNAPSHOTS, PAGE_TOKENS};
pub(crate) use tallow_models::graph::Pool;
use tallow_models::graph::Weight;
use tallow_models::image::Patches;

use crate::Result;

/// An index into one of the executor's pools of pages.
pub(crate) type PageId = u32;

/// The pages that hold this many tokens.
pub(crate) fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}

/// Where one token's keys and values are in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub page: PageId,
    /// The token's index within the page.
    pub offset: usize,
}

impl Place {
    /// Its row in a GPU's layer of the pool.
    fn row(self) -> usize {
        self.page as usize * PAGE_TOKENS + self.offset
    }
}

/// A whole page, or a recurrent state.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KvPart {
    Page(Pool, PageId),
    State(usize),
}

/// Takes `len` bytes off the front of `bytes`.
pub(crate) fn take_front<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    bytes.split_off(..len).ok_or_else(|| crate::Error::Corrupt("a cached page or state is too short.".into()))
}

/// Appends a range of a weight's rows to the buffer, in the weight's format. It is called from many threads.
type ReadRows<'a> = dyn Fn(&Weight, Range<usize>, &mut Vec<u8>) -> Result<()> + Sync + 'a;

/// Where an executor gets its weights.
struct WeightSource<'a> {
    read: &'a ReadRows<'a>,
    /// With `--mmap`, those that run on the CPU.
    packed_copy: Option<PackedCopy>,
}

impl<'a> WeightSource<'a> {
    fn unmapped(read: &'a ReadRows<'a>) -> WeightSource<'a> {
        WeightSource { read, packed_copy: None }
    }
}

/// The half of a device that holds the contents of KV pages and recurrent states. The KV cache decides which page or
/// state serves which stream, and calls this to move their contents.
///
/// A model may have no layers for a pool, or no recurrent layers. Calls about those succeed and do nothing.
pub(crate) trait KvStorage {
    /// Makes pages `0..pages` usable. On the CPU, a page takes memory only once it is written.
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()>;

    /// Copies `len` tokens from one page to another, and applies RoPE to their keys for a move of `shift` positions.
    /// With a shift of 0 the copy is exact.
    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()>;

    /// Appends a page's first `len` tokens to `out`, in the layout that all devices share: for each token, for each
    /// layer, every head's key and then every head's value. Those are little-endian f16, or in an 8-bit cache codes and
    /// their scale.
    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()>;

    /// The reverse of [`KvStorage::export`].
    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()>;

    /// Copies one recurrent state over another.
    fn copy_state(&mut self, from: usize, to: usize) -> Result<()>;

    /// Appends a recurrent state to `out`, as little-endian f32.
    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<()>;

    /// The reverse of [`KvStorage::export_state`].
    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<()>;

    /// Appends a part to `out` as the device holds it. That is a plain copy, which suits only an executor like this one.
    fn copy_out(&self, _part: KvPart, _out: &mut Vec<u8>) -> Result<()> {
        Err(crate::Error::Engine("this device cannot copy whole pages.".into()))
    }

    /// The reverse of [`KvStorage::copy_out`]. It takes the part's bytes off the front of `bytes`.
    fn copy_in(&mut self, _part: KvPart, _bytes: &mut &[u8]) -> Result<()> {
        Err(crate::Error::Engine("this device cannot copy whole pages.".into()))
    }
}

/// The half of a device that runs forward passes. The scheduler owns it, and lends the KV cache its [`KvStorage`].
pub(crate) trait Executor: KvStorage + Send {
    /// Sizes the scratch memory of `slot` for a stream of up to `window` tokens. It is called whenever a request is
    /// admitted to that slot.
    fn prepare_slot(&mut self, slot: usize, window: usize) -> Result<()>;

    /// Runs the model over a batch. That writes every token's keys and values to its page, advances the recurrent
    /// states, and gives `sink` the wanted logits.
    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()>;

    /// Runs another graph from the next step on. After an error, it is as it was.
    fn change_graph(&mut self, _change: GraphChange) -> Result<()> {
        let cause = "Candle's kernels take only the adapters that a model is loaded with. Use Options::loras.";
        Err(crate::Error::Unsupported(cause.into()))
    }

    /// Like [`Executor::step`], but runs only the draft model of speculative decoding.
    fn draft(&mut self, _team: &Team, _batch: &Batch, _sink: &mut dyn LogitsSink) -> Result<()> {
        Err(crate::Error::Engine("there is no draft model.".into()))
    }

    /// Runs only the model's MTP head. The batch has at most [`MAX_HEAD_STREAMS`] sequences, each of one wanted token,
    /// and `hidden` has a row for each.
    fn run_head(&mut self, _team: &Team, _batch: &Batch, _hidden: &[f32], _sink: &mut dyn LogitsSink) -> Result<()> {
        Err(crate::Error::Engine("there is no MTP head.".into()))
    }
}

/// How long a vision encoder runs before it lets the other streams take a step. It always finishes its present stage.
const ENCODER_TIME_SLICE: Duration = Duration::from_millis(40);

/// The most that is kept of a vision encoder's outputs for later requests.
pub(crate) const ENCODER_CACHE_BYTES: usize = 64 << 20;

/// A vision encoder and its projector. It works on one tile at a time: an image, or a crop of one, at a size that it takes.
pub(crate) trait Encoder: Send {
    /// Begins a tile from its patches, and abandons any other tile.
    fn start(&mut self, patches: &Patches) -> Result<()>;

    /// Runs for about [`ENCODER_TIME_SLICE`]. Once the tile is done, returns its tokens' embeddings.
    fn advance(&mut self, team: &Team) -> Result<Option<Vec<f32>>>;
}

/// The floats of an exported state.
fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&float| f32::from_le_bytes(float))
}
