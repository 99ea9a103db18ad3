//! What the engine asks of a device: hold weights and KV pages, and walk the graph over a batch.

mod candle;
mod cpu;
mod device;

pub(crate) use candle::{Backend, free_memory};
pub(crate) use device::{Footprint, footprint, load, load_encoder, token_bytes};
use tallow_kernels::cpu::{Team, attention};
use tallow_models::graph::Weight;

/// Tokens in a KV page. A page holds them for every layer.
pub(crate) const PAGE_TOKENS: usize = tallow_kernels::cpu::PAGE_TOKENS;

/// An index into the executor's pool of pages.
pub(crate) type PageId = u32;

/// Appends a range of a weight's rows to the buffer, in the weight's format. Called from many threads.
pub(crate) type ReadRows<'a> =
    dyn Fn(&Weight, std::ops::Range<usize>, &mut Vec<u8>) -> Result<(), crate::Error> + Sync + 'a;

/// The consecutive tokens that one stream adds to a batch.
pub(crate) struct Run<'a> {
    pub slot: usize,
    /// The position of its first token. The pages hold all earlier ones.
    pub position: usize,
    pub len: usize,
    /// The stream's page table, long enough for `position + len` tokens. No other run writes the pages that this one
    /// writes.
    pub pages: &'a [PageId],
    /// Whether its tokens see all of each other, and not only those before.
    pub mutual: bool,
}

impl Run<'_> {
    fn for_kernels(&self) -> attention::Run<'_> {
        let Run { slot, position, len, pages, mutual } = *self;
        attention::Run { slab: slot, position, len, pages, mutual }
    }
}

/// One step's work.
pub(crate) struct Batch<'a> {
    /// The tokens of each run in turn: at most the batch size, and one mutual run more. An image's are 0.
    pub tokens: &'a [u32],
    pub runs: &'a [Run<'a>],
    /// Ascending indices into `tokens` of those whose logits are wanted.
    pub wanted: &'a [usize],
    /// The embeddings of images' tokens, each with the index of its first.
    pub embedded: &'a [(usize, &'a [f32])],
}

impl Batch<'_> {
    /// The bytes of pages that a layer reads, and its multiply-adds, where a token has `row_len` elements in them.
    fn attention_work(&self, row_len: usize, group: usize, span: Option<usize>, only_wanted: bool) -> (usize, usize) {
        let seen = |position: usize| (position + 1).min(span.unwrap_or(usize::MAX));
        let keys: usize = self.runs.iter().map(|run| seen(run.position) + run.len - 1).sum();
        let last_seen = |run: &Run, at| run.position + if run.mutual { run.len - 1 } else { at };
        let positions = self.runs.iter().flat_map(|run| (0..run.len).map(move |at| last_seen(run, at))).enumerate();
        let computed = positions.filter(|(token, _)| !only_wanted || self.wanted.binary_search(token).is_ok());
        (2 * row_len * keys, computed.map(|(_, position)| group * row_len * seen(position)).sum())
    }
}

/// A token's seat in the pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub page: PageId,
    pub offset: usize,
}

pub(crate) trait Executor: Send {
    /// Gives `slot` its slab of the arena, sized for a stream of `window` tokens. Called at each admission.
    fn seat(&mut self, slot: usize, window: usize) -> Result<(), crate::Error>;

    /// Makes pages `0..pages` usable. A page takes memory once it is written.
    fn grow(&mut self, pages: usize) -> Result<(), crate::Error>;

    /// Stores the batch's keys and values, and hands `sink` the wanted logits in order, some rows at a time: the index
    /// into `wanted` of the first, and the rows end to end. `team` is idle while `sink` runs.
    fn step(&mut self, team: &Team, batch: &Batch, sink: &mut dyn FnMut(usize, &mut [f32]))
    -> Result<(), crate::Error>;

    /// Copies `len` tokens from one page to another, turning their keys by `shift` positions. Exact if that is 0.
    fn copy_tokens(&mut self, from: Place, to: Place, len: usize, shift: isize) -> Result<(), crate::Error>;

    /// Appends a page's first `len` tokens to `out` in the layout that all executors share: for each token, for each
    /// layer, every head's key and then every head's value, as little-endian f16.
    fn export(&self, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<(), crate::Error>;

    /// The reverse of [`Executor::export`].
    fn import(&mut self, page: PageId, bytes: &[u8]) -> Result<(), crate::Error>;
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
