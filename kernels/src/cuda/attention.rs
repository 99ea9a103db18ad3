//! The launches of `attention.cu` and `pages.cu`, and the part of a step's description that they read.

use std::ops::Range;

use super::rows::{self, Norm};
use super::{Description, Launch, Section, Span, Value, WARP, WORD};
use crate::ops::{AttentionSequence, PAGE_TOKENS};

/// The most elements in a head.
pub const MAX_WIDTH: usize = 576;

/// Keys in a segment.
const SEGMENT: usize = 128;
/// Rows in a tile.
const TILE_ROWS: usize = 16;
/// Floats in a partial after its values.
const PARTIAL_TRAILER: usize = 4;
/// Words in a `Token`, and in a `Tile`.
const ENTRY_WORDS: usize = 3;
/// The columns of the values that a block of `attention_whole` takes.
const WHOLE_COLUMNS: usize = 128;
/// Floats of shared memory for each of its threads.
const FOLDED_PITCH: usize = 68;
const HALF: usize = 2;

/// Warps in a block of each kernel.
const WARPS: usize = 4;
/// About how many blocks a split attention gets. It is a few for each multiprocessor of the largest GPUs.
const SPLIT_BLOCKS: usize = 512;
/// The most tokens in a sequence whose keys are split among blocks. That takes in a token and its drafts.
const MAX_SPLIT_TOKENS: usize = 16;

/// The KV heads of a layer. Its pool is f16: `[page × 32 tokens][every head's key, then every head's value]`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Heads {
    pub count: usize,
    pub key_width: usize,
    pub value_width: usize,
}

impl Heads {
    /// Elements in a row of the pool.
    pub fn row_len(&self) -> usize {
        self.count * (self.key_width + self.value_width)
    }

    /// Whether the kernels take heads of these widths.
    pub fn are_supported(&self) -> bool {
        [self.key_width, self.value_width]
            .iter()
            .all(|width| width.is_multiple_of(8) && (8..=MAX_WIDTH).contains(width))
    }

    pub(super) fn append_to(&self, launch: Launch) -> Launch {
        assert!(self.are_supported());
        launch.ints([self.count, self.key_width, self.value_width])
    }
}

/// A layer's RoPE.
#[derive(Clone)]
pub struct Rope {
    /// Radians per position of each pair, as floats.
    pub frequencies: Span,
    /// Whether element `2i` is paired with `2i + 1`, and not `i` with `i + pairs`.
    pub adjacent: bool,
}

impl Rope {
    pub(super) fn append_to(&self, launch: Launch, heads: Heads) -> Launch {
        let pairs = self.frequencies.size() / WORD;
        assert!(2 * pairs <= heads.key_width);
        launch.ints([pairs, self.adjacent.into()])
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

/// Where a step's description has the tokens and tiles of one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Work {
    tokens: Section,
    split_tiles: Section,
    whole_tiles: Section,
}

impl Work {
    /// Whether it is all for the kernel of decode, whose launch does not depend on how the tokens fall into sequences.
    pub fn is_all_split(&self) -> bool {
        self.whole_tiles.len == 0
    }
}

impl Shape {
    fn query_heads(&self) -> usize {
        self.heads.count * self.group
    }

    fn partial_bytes(&self) -> usize {
        WORD * (self.heads.value_width + PARTIAL_TRAILER)
    }

    /// The segments that the tokens at these positions see, up to the key before `horizon`.
    fn segments(&self, first_position: usize, horizon: usize) -> usize {
        let oldest = (first_position + 1).saturating_sub(self.sliding_window.unwrap_or(usize::MAX));
        horizon.div_ceil(SEGMENT) - oldest / SEGMENT
    }

    /// The most bytes of partials that one token takes, in a stream of up to `window` tokens.
    pub fn token_partials_bytes(&self, window: usize) -> usize {
        let most_segments = self.sliding_window.map_or(usize::MAX, |keys| keys.div_ceil(SEGMENT) + 1);
        self.query_heads() * window.div_ceil(SEGMENT).min(most_segments) * self.partial_bytes()
    }

    /// The most tiles that so many tokens make.
    fn max_tiles(&self, tokens: usize) -> usize {
        tokens * self.group.div_ceil(TILE_ROWS)
    }

    /// The counts of arrivals that a batch of so many tokens may need, in words.
    pub fn arrival_words(&self, tokens: usize) -> usize {
        self.max_tiles(tokens) * self.heads.count
    }

    /// The most words that [`Shape::describe`] adds for so many tokens, without their page tables.
    pub fn description_words(&self, tokens: usize) -> usize {
        ENTRY_WORDS * (tokens + 2 * self.max_tiles(tokens))
    }

    /// The bytes of workspace that so many tokens need for their queries.
    pub fn workspace_bytes(&self, tokens: usize) -> usize {
        tokens * self.query_heads() * self.heads.key_width * HALF
    }

    /// Adds a batch to a description, padded to `padded_tokens` if that is given.
    ///
    /// A short sequence has its keys split among blocks, as far as `partials_bytes` has room, and the shortest come
    /// first. Any other goes to the kernel of prefill, which gives the same bits.
    pub fn describe(
        &self,
        sequences: &[AttentionSequence],
        padded_tokens: Option<usize>,
        partials_bytes: usize,
        description: &mut Description,
    ) -> Work {
        let mut tokens = Vec::new();
        let mut by_len = Vec::new();
        for sequence in sequences {
            by_len.push((tokens.len() / ENTRY_WORDS, sequence));
            let end = sequence.position + sequence.len;
            let table = description.table(&sequence.pages[..end.div_ceil(PAGE_TOKENS)]);
            for position in sequence.position..end {
                tokens.extend([position, horizon(sequence, position), table]);
            }
        }
        by_len.sort_by_key(|(_, sequence)| sequence.len);

        let mut split_tiles = Vec::new();
        let mut whole_tiles = Vec::new();
        let mut used_partials = 0;
        for (first_token, sequence) in by_len {
            let partials: usize = self.tiles(sequence).map(|rows| self.partials(sequence, rows)).sum();
            let has_room = (used_partials + partials) * self.partial_bytes() <= partials_bytes;
            let is_split = sequence.len <= MAX_SPLIT_TOKENS && has_room;
            for rows in self.tiles(sequence) {
                let entry = [first_token * self.group + rows.start, rows.len(), used_partials];
                if is_split {
                    split_tiles.extend(entry);
                    used_partials += self.partials(sequence, rows);
                } else {
                    whole_tiles.extend(entry);
                }
            }
        }
        let padded_tokens = padded_tokens.unwrap_or(0);
        let padded_tiles = if whole_tiles.is_empty() { self.max_tiles(padded_tokens) } else { 0 };
        Work {
            tokens: description.section(tokens, ENTRY_WORDS * padded_tokens),
            split_tiles: description.section(split_tiles, ENTRY_WORDS * padded_tiles),
            whole_tiles: description.section(whole_tiles, 0),
        }
    }

    /// The rows of each of a sequence's tiles, counted from its first.
    fn tiles(&self, sequence: &AttentionSequence) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = sequence.len * self.group;
        (0..rows).step_by(TILE_ROWS).map(move |first| first..rows.min(first + TILE_ROWS))
    }

    /// The partials of one such tile.
    fn partials(&self, sequence: &AttentionSequence, rows: Range<usize>) -> usize {
        let first_position = sequence.position + rows.start / self.group;
        let last_position = sequence.position + (rows.end - 1) / self.group;
        self.heads.count * rows.len() * self.segments(first_position, horizon(sequence, last_position))
    }
}

/// The position after the last key that a token sees.
fn horizon(sequence: &AttentionSequence, position: usize) -> usize {
    if sequence.bidirectional { sequence.position + sequence.len } else { position + 1 }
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
    pub rope: &'a Rope,
    /// The layer's pages. It has every page that the description names.
    pub pool: &'a Span,
    pub q: Projection,
    /// Without these, it reads what another layer has stored.
    pub kv: Option<[Projection; 2]>,
    /// Multiplies each product of a query and a key.
    pub scale: f32,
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

        let whole_tiles = self.work.whole_tiles.len / ENTRY_WORDS;
        if whole_tiles > 0 {
            let grid = [whole_tiles.div_ceil(WARPS), count, value_width.div_ceil(WHOLE_COLUMNS)];
            let launch = Launch::new("attention_whole", grid, WARP * WARPS);
            let launch = launch.with_shared_bytes(WARP * WARPS * FOLDED_PITCH * WORD);
            let launch = self.with_inputs(launch, self.work.whole_tiles, floats_only);
            launches.push(self.with_numbers(launch.writes(None).writes(None), whole_tiles));
        }
        let split_tiles = self.work.split_tiles.len / ENTRY_WORDS;
        if split_tiles > 0 {
            let most_shares = self.partials.size() / (WARPS * self.shape.query_heads() * self.shape.partial_bytes());
            let shares = (SPLIT_BLOCKS / (split_tiles * count)).min(most_shares).max(1);
            let launch = Launch::new("attention_split", [shares, count, split_tiles], WARP * WARPS);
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
        self.workspace.first(self.shape.workspace_bytes(tokens))
    }

    fn write_pages(&self, tokens: usize) -> Launch {
        let Shape { heads, group, .. } = self.shape;
        let Heads { count, key_width, value_width } = heads;
        let [k, v] = [0, 1].map(|index| self.kv.as_ref().map(|kv| &kv[index]));
        let all_heads = count * group + if self.kv.is_some() { 2 * count } else { 0 };
        Launch::new("pages_write", [tokens, all_heads.div_ceil(WARPS), 1], WARP * WARPS)
            .writes(self.queries(tokens))
            .writes(self.pool.clone())
            .reads(self.work.tokens.of(self.description).words(0..ENTRY_WORDS * tokens))
            .reads(self.tables.onwards(self.description))
            .reads(self.rope.frequencies.clone())
            .with(|launch| append_projection(launch, Some(&self.q), tokens * count * group * key_width, key_width))
            .with(|launch| append_projection(launch, k, tokens * count * key_width, key_width))
            .with(|launch| append_projection(launch, v, tokens * count * value_width, value_width))
            .with(|launch| self.rope.append_to(heads.append_to(launch), heads))
            .ints([group])
    }

    /// Appends the fields of `AttendArgs` up to `tiles`.
    fn with_inputs(&self, launch: Launch, tiles: Section, out: &Value) -> Launch {
        assert_eq!(out.width, self.shape.query_heads() * self.shape.heads.value_width);
        out.append_to(launch)
            .reads(self.queries(out.rows))
            .reads(self.pool.clone())
            .reads(self.work.tokens.of(self.description))
            .reads(self.tables.onwards(self.description))
            .reads(tiles.of(self.description))
    }

    /// Appends the fields of `AttendArgs` from `heads` on.
    fn with_numbers(&self, launch: Launch, tiles: usize) -> Launch {
        let sliding_window = self.shape.sliding_window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let launch = self.shape.heads.append_to(launch).ints([self.shape.group, sliding_window]);
        launch.float(self.scale * std::f32::consts::LOG2_E).ints([tiles])
    }
}

/// Some tokens that are to be copied from one page to another. `from` and `to` are rows of a pool.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct TokenCopy {
    pub from: usize,
    pub to: usize,
    pub len: usize,
    /// By how many positions their keys are rotated. With 0, the copy is exact.
    pub shift: isize,
}

/// Makes that copy in one layer's pool.
pub fn copy_tokens(pool: &Span, heads: Heads, rope: &Rope, copy: TokenCopy) -> Launch {
    let TokenCopy { from, to, len, shift } = copy;
    let threads = WARP * WARPS;
    Launch::new("pages_copy", [len, heads.row_len().div_ceil(threads), 1], threads)
        .writes(pool.first((from.max(to) + len) * heads.row_len() * HALF))
        .reads(rope.frequencies.clone())
        .with(|launch| rope.append_to(heads.append_to(launch), heads))
        .ints([from, to, shift as usize])
}
