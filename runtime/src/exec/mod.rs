//! What the engine asks of a device: hold weights and KV pages, and walk the graph over a batch.

pub(crate) mod cache_shape;
mod candle;
mod cpu;
mod device;
mod paired;

pub(crate) use candle::{Backend, free_memory};
pub(crate) use device::{Capacity, Footprint, footprint, load, load_encoder, state_layout, usable_cache_type};
use tallow_kernels::cpu::Team;
use tallow_kernels::ops::{AttentionSequence, RecurrentSequence};
pub(crate) use tallow_models::graph::Pool;
use tallow_models::graph::{Index, Layers, Weight};

use crate::CacheType;

/// Tokens in a KV page. A page holds them for every layer of its pool.
pub(crate) const PAGE_TOKENS: usize = tallow_kernels::ops::PAGE_TOKENS;

/// An index into one of the executor's pools of pages.
pub(crate) type PageId = u32;

/// Appends a range of a weight's rows to the buffer, in the weight's format. Called from many threads.
pub(crate) type ReadRows<'a> =
    dyn Fn(&Weight, std::ops::Range<usize>, &mut Vec<u8>) -> Result<(), crate::Error> + Sync + 'a;

/// The consecutive tokens that one stream adds to a batch.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub slot: usize,
    /// The position of its first token. The pages hold all earlier ones.
    pub position: usize,
    pub len: usize,
    /// The stream's page table in each pool, long enough for `position + len` tokens. No other run writes the pages
    /// that this one writes.
    pub pages: [&'a [PageId]; 2],
    /// The index of the stream's recurrent state.
    pub state: usize,
    /// Whether its tokens see all of each other, and not only those before.
    pub mutual: bool,
    /// The position at which the second text of a pair begins.
    pub second: usize,
}

impl<'a> Run<'a> {
    pub fn new(slot: usize, position: usize, len: usize, pages: [&'a [PageId]; 2], state: usize) -> Run<'a> {
        Run { slot, position, len, pages, state, mutual: false, second: usize::MAX }
    }

    fn in_pool(self, pool: Pool) -> AttentionSequence<'a> {
        let Run { slot, position, len, pages, mutual, .. } = self;
        AttentionSequence { slot, position, len, pages: pages[pool as usize], mutual }
    }
}

/// One step's work.
pub(crate) struct Batch<'a> {
    /// The tokens of each run in turn: at most the batch size, and one mutual run more. An image's are 0.
    pub tokens: &'a [u32],
    pub runs: &'a [Run<'a>],
    /// Ascending indices into `tokens` of those whose logits are wanted. Those of one run are consecutive.
    pub wanted: &'a [usize],
    /// The embeddings of images' tokens, each with the index of its first.
    pub embedded: &'a [(usize, &'a [f32])],
}

impl<'a> Batch<'a> {
    /// Each run, with the index of its first token.
    fn placed(&self) -> impl Iterator<Item = (usize, Run<'a>)> + use<'a> {
        self.runs.iter().scan(0, |end, run| {
            *end += run.len;
            Some((*end - run.len, *run))
        })
    }

    /// Each token's row of a table.
    fn rows(&self, by: Index) -> std::borrow::Cow<'a, [u32]> {
        let row = |run: &Run, position: usize| {
            if by == Index::Position { position as u32 } else { (position >= run.second).into() }
        };
        let rows =
            self.runs.iter().flat_map(|run| (run.position..run.position + run.len).map(|position| row(run, position)));
        if by == Index::Token { self.tokens.into() } else { rows.collect() }
    }

    /// The runs as the recurrent kernels take them, where a state is `len` floats.
    fn recurrent(&self, len: usize) -> impl Iterator<Item = RecurrentSequence> + use<'a> {
        self.placed().map(move |(token, run)| RecurrentSequence {
            state: run.state * len,
            token,
            len: run.len,
            fresh: run.position == 0,
        })
    }

    /// The runs that some of the wanted tokens make.
    fn narrowed<'s>(&self, selected: &'s [usize]) -> impl Iterator<Item = Run<'a>> + use<'a, 's> {
        self.placed().filter_map(|(first, run)| {
            let [start, end] = [first, first + run.len].map(|bound| selected.partition_point(|&token| token < bound));
            (start < end).then(|| Run { position: run.position + selected[start] - first, len: end - start, ..run })
        })
    }

    /// The bytes of pages that one of these layers reads, and its multiply-adds.
    fn attention_work(&self, layers: &Layers, cache_type: CacheType, only_wanted: bool) -> (usize, usize) {
        let (row_len, group) = (layers.row_len(), layers.group);
        let seen = |position: usize| (position + 1).min(layers.span.unwrap_or(usize::MAX));
        let keys: usize = self.runs.iter().map(|run| seen(run.position) + run.len - 1).sum();
        let last_seen = |run: &Run, at| run.position + if run.mutual { run.len - 1 } else { at };
        let positions = self.runs.iter().flat_map(|run| (0..run.len).map(move |at| last_seen(run, at))).enumerate();
        let computed = positions.filter(|(token, _)| !only_wanted || self.wanted.binary_search(token).is_ok());
        let bytes = keys * cache_shape::layer_bytes(layers, cache_type);
        (bytes, computed.map(|(_, position)| group * row_len * seen(position)).sum())
    }
}

/// A token's seat in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub page: PageId,
    pub offset: usize,
}

/// A pool that the model has no layers for takes every call, and holds nothing.
pub(crate) trait Executor: Send {
    /// Gives `slot` its slab of the arena, sized for a stream of `window` tokens. Called at each admission.
    fn seat(&mut self, slot: usize, window: usize) -> Result<(), crate::Error>;

    /// Makes pages `0..pages` usable. A page takes memory once it is written.
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<(), crate::Error>;

    /// Stores the batch's keys and values, and hands `sink` the wanted logits in order, some rows at a time: the index
    /// into `wanted` of the first, and the rows end to end. `team` is idle while `sink` runs.
    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32]))
    -> Result<(), crate::Error>;

    /// Like [`Executor::step`], through the draft model alone.
    fn draft(
        &mut self,
        _team: &Team,
        _batch: &Batch,
        _sink: &mut dyn FnMut(usize, &mut [f32]),
    ) -> Result<(), crate::Error> {
        Err(crate::Error::Engine("there is no draft model.".into()))
    }

    /// Copies `len` tokens from one page to another, turning their keys by `shift` positions. Exact if that is 0.
    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize)
    -> Result<(), crate::Error>;

    /// Appends a page's first `len` tokens to `out` in the layout that all executors share: for each token, for each
    /// layer, every head's key and then every head's value. Those are little-endian f16, or in an 8-bit cache codes and
    /// their scale.
    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<(), crate::Error>;

    /// The reverse of [`Executor::export`].
    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<(), crate::Error>;

    /// Copies one recurrent state over another.
    fn copy_state(&mut self, from: usize, to: usize) -> Result<(), crate::Error>;

    /// Appends a recurrent state to `out`, as little-endian f32.
    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<(), crate::Error>;

    /// The reverse of [`Executor::export_state`].
    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<(), crate::Error>;
}

/// How long an encoder goes on before it lets the streams step. It ends the op that it is in.
const PIECE: std::time::Duration = std::time::Duration::from_millis(40);

/// A vision encoder and projector, which works on one tile at a time.
pub(crate) trait Encoder: Send {
    /// Begins a tile, and forgets any other.
    fn start(&mut self, input: &[f32]) -> Result<(), crate::Error>;

    /// Works for about [`PIECE`]. Once the tile is done, returns its tokens' embeddings.
    fn advance(&mut self, team: &Team) -> Result<Option<Vec<f32>>, crate::Error>;
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&float| f32::from_le_bytes(float))
}
