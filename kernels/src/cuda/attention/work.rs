//! Cutting a batch's attention into tiles, for a step's description, and the memory that those need.

use std::ops::Range;

use super::super::{Description, Section, WORD};
use super::{HALF, Shape};
use crate::grid::rope_position;
use crate::ops::{AttentionSequence, CacheFormat, PAGE_TOKENS};

/// Keys in a segment.
const SEGMENT: usize = 128;
/// Rows in a tile.
const TILE_ROWS: usize = 16;
/// Floats in a partial after its values.
const PARTIAL_TRAILER: usize = 4;
/// Words in a `Token`, and in a `Tile`.
pub(in crate::cuda) const TOKEN_WORDS: usize = 8;
pub(super) const TILE_WORDS: usize = 3;
/// The most tokens in a sequence whose keys are split among blocks. That takes in a token and its drafts.
const MAX_SPLIT_TOKENS: usize = 16;

/// Where a step's description has the tokens and tiles of one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Work {
    pub(super) tokens: Section,
    pub(super) split_tiles: Section,
    pub(super) whole_tiles: Section,
}

impl Work {
    /// Whether it is all for the kernel of decode, whose launch does not depend on how the tokens fall into sequences.
    pub fn is_all_split(&self) -> bool {
        self.whole_tiles.len == 0
    }
}

impl Shape {
    pub(super) fn query_heads(&self) -> usize {
        self.heads.count * self.group
    }

    pub(super) fn partial_bytes(&self) -> usize {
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
        TOKEN_WORDS * tokens + 2 * TILE_WORDS * self.max_tiles(tokens)
    }

    /// The bytes of workspace that so many tokens need for their queries, with either type of cache.
    pub fn workspace_bytes(&self, tokens: usize) -> usize {
        tokens * self.query_heads() * self.heads.as_stored(CacheFormat::Int8).key_width * HALF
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
            by_len.push((tokens.len() / TOKEN_WORDS, sequence));
            let end = sequence.position + sequence.len;
            let table = description.table(&sequence.pages[..end.div_ceil(PAGE_TOKENS)]);
            for position in sequence.position..end {
                tokens.extend(token_entry(sequence, position, table));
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
            tokens: description.section(tokens, TOKEN_WORDS * padded_tokens),
            split_tiles: description.section(split_tiles, TILE_WORDS * padded_tiles),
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
        self.heads.count * rows.len() * self.segments(first_position, sequence.horizon(last_position))
    }
}

/// The struct `Token`. `table` is where the sequence's page table starts.
pub(in crate::cuda) fn token_entry(
    sequence: &AttentionSequence,
    position: usize,
    table: usize,
) -> [usize; TOKEN_WORDS] {
    let [time, row, column] = rope_position(sequence.grids, position);
    let query_gain = sequence.query_gain(position).to_bits() as usize;
    [position, sequence.horizon(position), table, time, row, column, sequence.long_rope.into(), query_gain]
}
