//! The launches of a layer's attention: writing its pages, and then `attention.cu`.

mod pages;
mod work;

pub use pages::{TokenCopy, copy_tokens, shift_int8_keys};
use work::TILE_WORDS;
pub use work::Work;
pub(super) use work::{TOKEN_WORDS, token_entry};

use super::rows::{self, Norm};
use super::{Launch, Section, Span, Value, WARP, WORD};
use crate::grid::axis_of;
use crate::ops::{CacheFormat, DISTANCES, ScoreBias};

/// The most elements in a head.
pub const MAX_WIDTH: usize = 576;

/// The columns of the values that a block of `attention_whole` takes.
const WHOLE_COLUMNS: usize = 128;
/// Floats of shared memory for each of its threads.
const FOLDED_PITCH: usize = 68;
const HALF: usize = 2;

/// Warps in a block of each kernel.
const WARPS: usize = 4;
/// About how many blocks a split attention gets. It is a few for each multiprocessor of the largest GPUs.
const SPLIT_BLOCKS: usize = 512;

/// The KV heads of a layer. Its pool is `[page × 32 tokens][every head's key, then every head's value]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Heads {
    pub count: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Whether a value is the last elements of its key. A row then has only the keys, and is f16.
    pub latent: bool,
}

impl Heads {
    /// Elements in a row of the pool, without any padding.
    pub fn row_len(&self) -> usize {
        self.count * (self.key_width + if self.latent { 0 } else { self.value_width })
    }

    /// Whether the kernels take heads of these widths.
    pub fn are_supported(&self) -> bool {
        [self.key_width, self.value_width]
            .iter()
            .all(|width| width.is_multiple_of(8) && (8..=MAX_WIDTH).contains(width))
    }

    pub(super) fn append_to(&self, launch: Launch) -> Launch {
        assert!(self.are_supported());
        launch.ints([self.count, self.key_width, self.value_width, self.latent.into()])
    }
}

/// A layer's RoPE.
#[derive(Clone)]
pub struct Rope {
    /// What [`Rope::table`] gives. With LongRoPE, the table for long windows follows.
    pub rotaries: Span,
    /// How many pairs of a head it rotates.
    pub pairs: usize,
    /// Whether element `2i` is paired with `2i + 1`, and not `i` with `i + pairs`.
    pub adjacent: bool,
}

impl Rope {
    /// The struct `Rotary` of each pair, from its radians per position and, with M-RoPE, its axis.
    pub fn table(frequencies: &[f32], axes: &[u8]) -> Vec<[u32; 2]> {
        let rotary = |(pair, frequency): (usize, &f32)| [frequency.to_bits(), axis_of(axes, pair) as u32];
        frequencies.iter().enumerate().map(rotary).collect()
    }

    pub(super) fn append_to(&self, launch: Launch, heads: Heads) -> Launch {
        assert!(2 * self.pairs <= heads.key_width && self.pairs * size_of::<[u32; 2]>() <= self.rotaries.size());
        launch.ints([self.pairs, self.adjacent.into()])
    }
}

/// The attention layers of one pool.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub heads: Heads,
    /// Query heads for each KV head.
    pub group: usize,
    /// The most keys that a token sees up to itself.
    pub sliding_window: Option<usize>,
}

/// Queries, keys or values, with the RMS norm that each of their heads is still to take.
#[allow(missing_docs)]
pub struct Projection {
    pub x: Value,
    pub norm: Option<Norm>,
}

fn append_projection(launch: Launch, projection: Option<&Projection>, floats: usize, width: usize) -> Launch {
    let norm = projection.and_then(|projection| projection.norm.as_ref());
    assert!(norm.is_none_or(|norm| norm.len == width && norm.bias.is_none()));
    launch
        .reads(projection.map(|projection| projection.x.floats.words(0..floats)))
        .reads(norm.and_then(|norm| norm.weight.as_ref()).map(|weight| weight.words(0..width)))
        .ints([norm.is_some().into()])
        .float(norm.map_or(0.0, |norm| norm.epsilon))
}

/// One layer's attention in one step.
#[allow(missing_docs)]
pub struct Attention<'a> {
    pub shape: Shape,
    pub format: CacheFormat,
    pub rope: &'a Rope,
    /// The layer's pages. It has every page that the description names.
    pub pool: &'a Span,
    pub q: Projection,
    /// Without these, it reads what another layer has stored.
    pub kv: Option<[Projection; 2]>,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
    pub bias: Option<ScoreBias<Span>>,
    pub work: Work,
    pub description: &'a Span,
    /// Where the page tables start in the description.
    pub tables: Section,
    pub partials: &'a Span,
    pub arrivals: &'a Span,
    pub workspace: Span,
}

impl Attention<'_> {
    /// Stores the batch's keys and values, and writes both forms of `out`.
    pub fn launches(&self, out: &Value) -> Vec<Launch> {
        let Heads { count, value_width, .. } = self.shape.heads;
        let floats_only = &out.reshaped(out.width);
        let prepares_itself = self.work.is_all_split() && value_width.is_multiple_of(super::value::GROUP);
        let mut launches = vec![self.write_pages(out.rows)];

        let [whole_kernel, split_kernel] = match self.format {
            CacheFormat::F16 => ["attention_whole", "attention_split"],
            CacheFormat::Int8 => ["attention_whole_int8", "attention_split_int8"],
        };
        let whole_tiles = self.work.whole_tiles.len / TILE_WORDS;
        if whole_tiles > 0 {
            let grid = [whole_tiles.div_ceil(WARPS), count, value_width.div_ceil(WHOLE_COLUMNS)];
            let launch = Launch::new(whole_kernel, grid, WARP * WARPS);
            let launch = launch.with_shared_bytes(WARP * WARPS * FOLDED_PITCH * WORD);
            let launch = self.with_inputs(launch, self.work.whole_tiles, floats_only);
            launches.push(self.with_numbers(launch.writes(None).writes(None), whole_tiles));
        }
        let split_tiles = self.work.split_tiles.len / TILE_WORDS;
        if split_tiles > 0 {
            let most_shares = self.partials.size() / (WARPS * self.shape.query_heads() * self.shape.partial_bytes());
            let shares = (SPLIT_BLOCKS / (split_tiles * count)).min(most_shares).max(1);
            let launch = Launch::new(split_kernel, [shares, count, split_tiles], WARP * WARPS);
            let out = if prepares_itself { out } else { floats_only };
            let launch = self
                .with_inputs(launch.with_shared_bytes(WORD), self.work.split_tiles, out)
                .writes(self.partials.clone())
                .writes(self.arrivals.words(0..split_tiles * count));
            launches.push(self.with_numbers(launch, split_tiles));
        }
        if out.prepared.is_some() && !prepares_itself {
            launches.push(rows::prepare(out));
        }
        launches
    }

    fn queries(&self, tokens: usize) -> Span {
        let width = self.shape.heads.as_stored(self.format).key_width;
        self.workspace.first(tokens * self.shape.query_heads() * width * HALF)
    }

    fn write_pages(&self, tokens: usize) -> Launch {
        let Shape { heads, group, .. } = self.shape;
        let Heads { count, key_width, value_width, latent } = heads;
        let k = self.kv.as_ref().map(|[k, _]| k);
        let v = self.kv.as_ref().map(|[_, v]| v).filter(|_| !latent);
        let all_heads = count * (group + usize::from(k.is_some()) + usize::from(v.is_some()));
        let grid = [tokens, all_heads.div_ceil(WARPS), 1];
        let launch = match self.format {
            CacheFormat::F16 => Launch::new("pages_write", grid, WARP * WARPS),
            CacheFormat::Int8 => {
                let widest = heads.as_stored(self.format).key_width.max(value_width);
                Launch::new("int8_pages_write", grid, WARP * WARPS).with_shared_bytes(WARPS * widest * WORD)
            }
        };
        launch
            .writes(self.queries(tokens))
            .writes(self.pool.clone())
            .reads(self.work.tokens.of(self.description).words(0..TOKEN_WORDS * tokens))
            .reads(self.tables.onwards(self.description))
            .reads(self.rope.rotaries.clone())
            .with(|launch| append_projection(launch, Some(&self.q), tokens * count * group * key_width, key_width))
            .with(|launch| append_projection(launch, k, tokens * count * key_width, key_width))
            .with(|launch| append_projection(launch, v, tokens * count * value_width, value_width))
            .with(|launch| self.rope.append_to(heads.append_to(launch), heads))
            .ints([group])
    }

    /// Appends the fields of `AttendArgs` up to `distance_biases`.
    fn with_inputs(&self, launch: Launch, tiles: Section, out: &Value) -> Launch {
        let query_heads = self.shape.query_heads();
        assert_eq!(out.width, query_heads * self.shape.heads.value_width);
        out.append_to(launch)
            .reads(self.queries(out.rows))
            .reads(self.pool.clone())
            .reads(self.work.tokens.of(self.description))
            .reads(self.tables.onwards(self.description))
            .reads(tiles.of(self.description))
            .with(|launch| match &self.bias {
                None => launch.reads(None).reads(None),
                Some(ScoreBias::Sinks(sinks)) => launch.reads(sinks.words(0..query_heads)).reads(None),
                Some(ScoreBias::Distances(tables)) => {
                    launch.reads(None).reads(tables.words(0..query_heads * DISTANCES))
                }
            })
    }

    /// Appends the fields of `AttendArgs` from `heads` on.
    fn with_numbers(&self, launch: Launch, tiles: usize) -> Launch {
        let sliding_window = self.shape.sliding_window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let launch = self.shape.heads.as_stored(self.format).append_to(launch).ints([self.shape.group, sliding_window]);
        launch.float(self.scale * std::f32::consts::LOG2_E).ints([tiles])
    }
}
