//! One step's attention cut into tasks. It is worked out once and serves every layer.

use std::ops::Range;

use super::{PAGE_TOKENS, PagePool, SEGMENT, task_rows};
use crate::ops::AttentionSequence;

/// A sequence, with its places in the batch and in the schedule's table.
pub(super) struct ScheduledSequence {
    pub slot: usize,
    pub position: usize,
    pub len: usize,
    pub token: usize,
    pub table: usize,
    /// The first page that it sees, which is the one at `table`.
    pub first_page: usize,
    pub bidirectional: bool,
}

impl ScheduledSequence {
    /// The position after the last key that its first `tokens` see.
    pub fn horizon(&self, tokens: usize) -> usize {
        self.position + if self.bidirectional { self.len } else { tokens }
    }
}

/// Some of a sequence's queries against one KV head. A *row* is a query head of a token: `token × group + head`.
pub(super) struct Task {
    pub sequence: usize,
    pub head: usize,
    pub rows: Range<usize>,
    pub segments: Range<usize>,
    /// Whether it first stores the sequence's one token, which no other task sees, if the layer brings keys.
    pub stores: bool,
    /// Whether other tasks have the other segments, so that its result goes to the slab.
    pub partial: bool,
}

/// Writing some of a sequence's tokens, all in one page, for one KV head.
pub(super) struct Store {
    pub sequence: usize,
    pub head: usize,
    pub tokens: Range<usize>,
}

/// Its buffers are kept from step to step.
#[derive(Default)]
pub struct Schedule {
    pub(super) group: usize,
    pub(super) sliding_window: Option<usize>,
    pub(super) tokens: usize,
    pub(super) sequences: Vec<ScheduledSequence>,
    /// The sequences' page tables, end to end.
    pub(super) table: Vec<u32>,
    /// For each token, the cosines and then the sines.
    pub(super) cos_sin: Vec<f32>,
    pub(super) stores: Vec<Store>,
    pub(super) tasks: Vec<Task>,
    /// The sequences whose tasks are partial.
    pub(super) merges: Vec<usize>,
    /// Scratch for finding a page or slab that two sequences claim.
    claimed: Vec<usize>,
}

impl Schedule {
    /// Plans a batch of `sequences`, with `group` query heads for each KV head. With a `sliding_window`, a token sees only that many
    /// keys, its own included.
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
        let Schedule { sequences: placed, table, cos_sin, stores, tasks, merges, .. } = self;
        placed.clear();
        table.clear();
        cos_sin.clear();
        stores.clear();
        tasks.clear();
        merges.clear();
        let (mut token, most_rows) = (0, task_rows(&pages.shape));
        let oldest =
            |position: usize| sliding_window.map_or(0, |sliding_window| (position + 1).saturating_sub(sliding_window));
        for (sequence, AttentionSequence { slot, position, len, pages: ids, bidirectional }) in
            sequences.into_iter().enumerate()
        {
            let (end, first_page) = (position + len, oldest(position) / PAGE_TOKENS);
            placed.push(ScheduledSequence {
                slot,
                position,
                len,
                token,
                table: table.len(),
                first_page,
                bidirectional,
            });
            table.extend(&ids[first_page..end.div_ceil(PAGE_TOKENS)]);
            token += len;
            for position in position..end {
                // The angle is rounded to f32 first, as it is in training.
                let angles = pages.rotation.frequencies.iter().map(|frequency| frequency * position as f32);
                cos_sin.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
            }
            let heads = 0..pages.shape.heads;
            if len == 1 && group <= most_rows {
                // One token has too few heads to occupy a team, so its segments are shared out too.
                let seen = oldest(position) / SEGMENT..end.div_ceil(SEGMENT);
                merges.extend((seen.len() > 1).then_some(sequence));
                for (head, segment) in heads.flat_map(|head| seen.clone().map(move |segment| (head, segment))) {
                    let (stores, partial) = (segment + 1 == seen.end, seen.len() > 1);
                    tasks.push(Task {
                        sequence,
                        head,
                        rows: 0..group,
                        segments: segment..segment + 1,
                        stores,
                        partial,
                    });
                }
                continue;
            }
            for page in position / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS) {
                let tokens =
                    (page * PAGE_TOKENS).max(position) - position..((page + 1) * PAGE_TOKENS).min(end) - position;
                stores.extend(heads.clone().map(|head| Store { sequence, head, tokens: tokens.clone() }));
            }
            for (head, row) in heads.flat_map(|head| (0..len * group).step_by(most_rows).map(move |row| (head, row))) {
                let rows = row..(row + most_rows).min(len * group);
                let segments = oldest(position + row / group) / SEGMENT
                    ..placed[sequence].horizon(rows.end.div_ceil(group)).div_ceil(SEGMENT);
                tasks.push(Task { sequence, head, rows, segments, stores: false, partial: false });
            }
        }
        (self.group, self.sliding_window, self.tokens) = (group, sliding_window, token);
        if !self.is_disjoint() {
            *self = Schedule::default();
            panic!("two sequences of a batch share a slab, or a page that one of them writes");
        }
    }

    /// What makes it sound for tasks to write pages and slabs at once.
    fn is_disjoint(&mut self) -> bool {
        let Schedule { sequences, table, claimed, .. } = self;
        claimed.clear();
        claimed.extend(sequences.iter().map(|sequence| sequence.slot));
        claimed.sort_unstable();
        let slabs_differ = claimed.windows(2).all(|pair| pair[0] != pair[1]);
        claimed.clear();
        for sequence in sequences.iter().filter(|sequence| sequence.len > 0) {
            let written = sequence.position / PAGE_TOKENS - sequence.first_page
                ..(sequence.position + sequence.len).div_ceil(PAGE_TOKENS) - sequence.first_page;
            claimed.extend(table[sequence.table..][written].iter().map(|&page| page as usize));
        }
        claimed.sort_unstable();
        let uses = table.iter().filter(|&&page| claimed.binary_search(&(page as usize)).is_ok()).count();
        slabs_differ && uses == claimed.len() && claimed.windows(2).all(|pair| pair[0] != pair[1])
    }
}
