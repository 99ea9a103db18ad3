//! One step's attention cut into tasks. It is worked out once and serves every layer.

use std::ops::Range;

use super::{PAGE_TOKENS, PagePool, Rotation, SEGMENT, task_rows};
use crate::grid::{axis_of, rope_position};
use crate::ops::AttentionSequence;

/// A sequence, with its places in the batch and in the schedule's table.
pub(super) struct ScheduledSequence {
    pub slot: usize,
    pub position: usize,
    pub len: usize,
    /// The index of its first token in the batch.
    pub token: usize,
    /// Where its pages start in the schedule's table.
    pub table: usize,
    /// The first page that it sees, which is the one at `table`.
    pub first_page: usize,
    pub lookahead: usize,
}

impl ScheduledSequence {
    /// The position after the last key that its first `tokens` see.
    pub fn horizon(&self, tokens: usize) -> usize {
        self.position + tokens.saturating_add(self.lookahead).min(self.len)
    }
}

/// Some of a sequence's queries against one KV head. A *row* is a query head of a token: `token × group + head`.
pub(super) struct Task {
    pub sequence: usize,
    pub head: usize,
    pub rows: Range<usize>,
    pub segments: Range<usize>,
    /// Whether it first stores the key and value of a decoding token. No other task reads that token's block.
    pub stores: bool,
    /// Whether its partials go to the slab, because other tasks have the sequence's other segments.
    pub writes_slab: bool,
}

/// Writing some of a sequence's tokens, all in one page, for one KV head.
pub(super) struct Store {
    pub sequence: usize,
    pub head: usize,
    pub tokens: Range<usize>,
}

/// The tasks of one step's attention. Its buffers are kept from step to step.
#[derive(Default)]
pub struct Schedule {
    /// Query heads for each KV head.
    pub(super) group: usize,
    pub(super) sliding_window: Option<usize>,
    pub(super) tokens: usize,
    pub(super) sequences: Vec<ScheduledSequence>,
    /// The sequences' page tables, end to end.
    pub(super) table: Vec<u32>,
    /// For each token, the cosines and then the sines.
    pub(super) cos_sin: Vec<f32>,
    /// For each token, what multiplies its query.
    pub(super) query_gains: Vec<f32>,
    pub(super) stores: Vec<Store>,
    pub(super) tasks: Vec<Task>,
    /// The sequences whose tasks leave partials in their slabs.
    pub(super) merges: Vec<usize>,
    /// Whether it serves only layers that store nothing, so that its sequences may end in the same page.
    pub(super) only_reads: bool,
    /// Scratch for finding a page or slab that two sequences claim.
    claimed: Vec<usize>,
}

impl Schedule {
    /// A schedule for layers that attend to stored keys and have none of their own.
    pub fn for_reading() -> Schedule {
        Schedule { only_reads: true, ..Schedule::default() }
    }

    /// Plans a batch of `sequences`, with `group` query heads for each KV head. With a `sliding_window`, a token
    /// sees only that many keys, its own included.
    ///
    /// # Panics
    /// If two sequences have one slab, or a page that one writes is in the table a second time.
    pub fn plan<'a>(
        &mut self,
        pages: &PagePool,
        group: usize,
        sliding_window: Option<usize>,
        sequences: impl IntoIterator<Item = AttentionSequence<'a>>,
    ) {
        self.group = group;
        self.sliding_window = sliding_window;
        self.tokens = 0;
        self.sequences.clear();
        self.table.clear();
        self.cos_sin.clear();
        self.query_gains.clear();
        self.stores.clear();
        self.tasks.clear();
        self.merges.clear();
        let max_rows = task_rows(&pages.shape);
        for (index, sequence) in sequences.into_iter().enumerate() {
            self.add_sequence(sequence, &pages.rotation);
            if sequence.len == 1 && group <= max_rows {
                self.add_decode_tasks(index, pages.shape.heads);
            } else {
                self.add_stores(index, pages.shape.heads);
                self.add_prefill_tasks(index, pages.shape.heads, max_rows);
            }
        }
        if !self.is_disjoint() {
            *self = Schedule { only_reads: self.only_reads, ..Schedule::default() };
            panic!("two sequences of a batch share a slab, or a page that one of them writes");
        }
    }

    /// The position of the oldest key that the token at `position` sees.
    fn oldest_key(&self, position: usize) -> usize {
        self.sliding_window.map_or(0, |sliding_window| (position + 1).saturating_sub(sliding_window))
    }

    /// Appends a sequence, the pages that it sees, and its tokens' cosines and sines.
    fn add_sequence(&mut self, sequence: AttentionSequence, rotation: &Rotation) {
        let AttentionSequence { slot, position, len, pages, lookahead, long_rope, grids, .. } = sequence;
        let frequencies = if long_rope { &rotation.long_frequencies } else { &rotation.frequencies };
        let end = position + len;
        let first_page = self.oldest_key(position) / PAGE_TOKENS;
        let token = self.tokens;
        let table = self.table.len();
        self.sequences.push(ScheduledSequence { slot, position, len, token, table, first_page, lookahead });
        self.table.extend(&pages[first_page..end.div_ceil(PAGE_TOKENS)]);
        self.tokens += len;
        for index in position..end {
            let position = rope_position(grids, index);
            // The angle is rounded to f32 first, as it is in training.
            let angle = |(pair, frequency)| frequency * position[axis_of(&rotation.axes, pair)] as f32;
            let angles = frequencies.iter().enumerate().map(angle);
            self.cos_sin.extend(angles.clone().map(libm::cosf).chain(angles.map(libm::sinf)));
            self.query_gains.push(sequence.query_gain(index));
        }
    }

    /// One token has too few heads to occupy a team, so each segment of each head is a task.
    fn add_decode_tasks(&mut self, sequence: usize, heads: usize) {
        let position = self.sequences[sequence].position;
        let seen = self.oldest_key(position) / SEGMENT..(position + 1).div_ceil(SEGMENT);
        let writes_slab = seen.len() > 1;
        if writes_slab {
            self.merges.push(sequence);
        }
        for head in 0..heads {
            for segment in seen.clone() {
                let segments = segment..segment + 1;
                let stores = segments.end == seen.end;
                self.tasks.push(Task { sequence, head, rows: 0..self.group, segments, stores, writes_slab });
            }
        }
    }

    /// Adds a store for each head of each page that the sequence writes.
    fn add_stores(&mut self, sequence: usize, heads: usize) {
        let ScheduledSequence { position, len, .. } = self.sequences[sequence];
        let end = position + len;
        for page in position / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
            let first_position = position.max(page * PAGE_TOKENS);
            let end_position = end.min((page + 1) * PAGE_TOKENS);
            for head in 0..heads {
                self.stores.push(Store { sequence, head, tokens: first_position - position..end_position - position });
            }
        }
    }

    /// Cuts each head's rows into tasks of at most `max_rows`, each with all the segments that its rows see.
    fn add_prefill_tasks(&mut self, sequence: usize, heads: usize, max_rows: usize) {
        let scheduled = &self.sequences[sequence];
        let all_rows = scheduled.len * self.group;
        for head in 0..heads {
            for first_row in (0..all_rows).step_by(max_rows) {
                let rows = first_row..all_rows.min(first_row + max_rows);
                let first_key = self.oldest_key(scheduled.position + first_row / self.group);
                let end_key = scheduled.horizon(rows.end.div_ceil(self.group));
                let segments = first_key / SEGMENT..end_key.div_ceil(SEGMENT);
                self.tasks.push(Task { sequence, head, rows, segments, stores: false, writes_slab: false });
            }
        }
    }

    /// Whether no two sequences share a slab, and each page that is written is in the table only once. The tasks write
    /// pages and slabs in parallel through raw pointers, which is sound only if this holds.
    fn is_disjoint(&mut self) -> bool {
        let Schedule { sequences, table, claimed, only_reads, .. } = self;
        claimed.clear();
        claimed.extend(sequences.iter().map(|sequence| sequence.slot));
        claimed.sort_unstable();
        let slabs_differ = claimed.windows(2).all(|pair| pair[0] != pair[1]);
        claimed.clear();
        for sequence in sequences.iter().filter(|sequence| sequence.len > 0 && !*only_reads) {
            let first = sequence.position / PAGE_TOKENS - sequence.first_page;
            let end = (sequence.position + sequence.len).div_ceil(PAGE_TOKENS) - sequence.first_page;
            claimed.extend(table[sequence.table..][first..end].iter().map(|&page| page as usize));
        }
        claimed.sort_unstable();
        let uses = table.iter().filter(|&&page| claimed.binary_search(&(page as usize)).is_ok()).count();
        slabs_differ && uses == claimed.len() && claimed.windows(2).all(|pair| pair[0] != pair[1])
    }
}
