//! Describing a batch to the kernels.
//!
//! A small batch is padded to the size of its *bucket*. Its launches then depend only on its [`StepLayout`], which many
//! batches share, and all else about it is in the description that is uploaded.

use tallow_kernels::cuda::attention::Work;
use tallow_kernels::cuda::{Description, Section, recurrent};
use tallow_models::graph::{Index, Op};

use super::attention_shape;
use crate::exec::program::Program;
use crate::exec::{Batch, Need, Pool, Sequence};

/// A matmul costs the same for up to 8 tokens, but other kernels do not.
const BUCKETS: [usize; 9] = [1, 2, 4, 8, 16, 24, 32, 48, 64];

const INDICES: [Index; 7] =
    [Index::Token, Index::Position, Index::Segment, Index::Patch(0), Index::Patch(1), Index::Patch(2), Index::Patch(3)];

/// Its place in [`StepLayout::lookups`].
pub(super) fn lookup_index(by: Index) -> usize {
    INDICES.iter().position(|&index| index == by).expect("all are listed")
}

/// The rows that the body, or one run of the tail, works on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Rows {
    /// How many there are with their padding.
    pub padded: usize,
    /// One word: how many there are without.
    pub count: Section,
    /// Indexed by [`Pool`].
    pub attention: [Option<Work>; 2],
    /// For each LoRA adapter, a float for each of the padded rows.
    pub adapter_gains: Section,
}

impl Rows {
    fn is_in_bucket(&self) -> bool {
        self.padded <= BUCKETS[BUCKETS.len() - 1] && self.attention.iter().flatten().all(Work::is_all_split)
    }
}

/// Where each thing is in a step's description.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct StepLayout {
    pub body: Rows,
    pub tail: Rows,
    /// The row that each token takes of a table, for each [`Index`] that the model has.
    pub lookups: [Section; INDICES.len()],
    /// The sequences, as recurrent layers read them.
    pub sequences: Section,
    /// The index in the batch of each of the tail's rows.
    pub selected: Section,
    /// For each of those rows, whether its mass is wanted. None if no candidates are.
    pub wants_mass: Option<Section>,
    pub tables: Section,
}

impl StepLayout {
    /// Whether later steps are likely to have the same, so that a graph is worth capturing.
    pub fn recurs(&self) -> bool {
        self.body.is_in_bucket() && self.tail.is_in_bucket()
    }
}

/// One run of the tail or of the head.
pub(super) struct SelectedRun<'a> {
    /// The indices in the batch of its tokens.
    pub selected: &'a [usize],
    /// What the sink needs of each.
    pub needs: &'a [Need],
    /// Whether it has attention.
    pub attends: bool,
}

/// Writes one step's description after another.
pub(super) struct Describer {
    pub description: Description,
    /// The room for attention's partial results.
    partials_bytes: usize,
    /// Indexed as [`StepLayout::lookups`].
    looks_up: [bool; INDICES.len()],
    adapters: usize,
}

/// How many LoRA adapters take a gain.
fn adapter_count(program: &Program) -> usize {
    let count = |op: &Op| if let Op::AdapterGain { adapter, .. } = op { adapter + 1 } else { 0 };
    program.graph.nodes.iter().map(|node| count(&node.op)).max().unwrap_or(0)
}

impl Describer {
    pub fn new(program: &Program, partials_bytes: usize) -> Describer {
        let ops = || program.graph.nodes.iter().map(|node| &node.op);
        let looks_up = INDICES.map(|index| ops().any(|op| matches!(op, Op::Embed { by, .. } if *by == index)));
        Describer { description: Description::default(), partials_bytes, looks_up, adapters: adapter_count(program) }
    }

    /// The most words in a description, without its page tables.
    pub fn max_words(program: &Program) -> usize {
        let rows = program.max_rows.body + program.max_rows.tail;
        let pools = program.graph.cache.pools.iter().flatten();
        let attention: usize = pools.map(|layers| attention_shape(layers).description_words(rows)).sum();
        2 + attention + rows * (INDICES.len() + recurrent::SEQUENCE_WORDS + adapter_count(program))
    }

    /// Describes the body of a batch, and one run of its tail or of the head.
    pub fn describe(&mut self, program: &Program, batch: &Batch, run: SelectedRun) -> StepLayout {
        let SelectedRun { selected, needs, attends } = run;
        self.description.clear();
        let mut body = self.rows(program, batch.tokens.len(), program.max_rows.body, batch.sequences);
        body.adapter_gains = self.adapter_gains(batch, body.padded, Some);
        let attending = Vec::from_iter(batch.selected_sequences(if attends { selected } else { &[] }));
        let mut tail = self.rows(program, selected.len(), program.max_rows.tail, &attending);
        tail.adapter_gains = self.adapter_gains(batch, tail.padded, |row| selected.get(row).copied());

        let description = &mut self.description;
        let mut lookups = [Section::default(); INDICES.len()];
        for index in INDICES.into_iter().filter(|&index| self.looks_up[lookup_index(index)]) {
            let rows = batch.embedding_rows(index);
            lookups[lookup_index(index)] = description.section(rows.iter().map(|&row| row as usize), body.padded);
        }
        let mut sequences = Section::default();
        if program.graph.cache.state_len > 0 {
            let padded = if body.is_in_bucket() { body.padded } else { 0 };
            sequences =
                recurrent::describe(batch.recurrent_sequences(program.graph.cache.state_len), padded, description);
        }
        let selected = description.section(selected.iter().copied(), tail.padded);
        let wants_mass = needs.iter().any(|need| matches!(need, Need::Candidates { .. })).then(|| {
            let flags = needs.iter().map(|need| usize::from(*need == Need::Candidates { with_mass: true }));
            description.section(flags, tail.padded)
        });
        StepLayout { body, tail, lookups, sequences, selected, wants_mass, tables: description.finish() }
    }

    /// `sequences` are those that attend, if any do.
    fn rows(&mut self, program: &Program, count: usize, most: usize, sequences: &[Sequence]) -> Rows {
        let bucket = BUCKETS.into_iter().find(|&size| size >= count).map(|size| size.min(most));
        let attention = Pool::ALL.map(|pool| {
            let layers = program.graph.cache.pools[pool as usize].as_ref().filter(|_| !sequences.is_empty())?;
            let in_pool = Vec::from_iter(sequences.iter().map(|sequence| sequence.in_layers(layers)));
            Some(attention_shape(layers).describe(&in_pool, bucket, self.partials_bytes, &mut self.description))
        });
        let padded = bucket.unwrap_or(count);
        Rows { padded, count: self.description.section([count], 1), attention, adapter_gains: Section::default() }
    }

    /// `token` gives the index in the batch of a row's token.
    fn adapter_gains(&mut self, batch: &Batch, rows: usize, token: impl Fn(usize) -> Option<usize>) -> Section {
        let gain = |adapter, row| token(row).map_or(0.0, |token| batch.adapter_gain(adapter, token));
        let gains = (0..self.adapters * rows).map(|index| gain(index / rows, index % rows));
        self.description.section(gains.map(|gain| gain.to_bits() as usize), 0)
    }
}
