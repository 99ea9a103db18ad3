//! The input of one forward pass: the tokens of all streams end to end, and where each stream's KV cache is.

use std::borrow::Cow;

use tallow_kernels::grid::{Grid, RopePosition, rope_position};
use tallow_kernels::ops::{AttentionSequence, RecurrentSequence};
use tallow_models::graph::{Index, Layers, PATCH_LOOKUPS};

use super::PageId;

/// The consecutive tokens that one stream adds to a batch: a chunk of its prompt, or its last token and any drafts.
#[derive(Clone, Copy)]
pub(crate) struct Sequence<'a> {
    pub slot: usize,
    /// The position of its first token. The KV cache holds all earlier ones.
    pub position: usize,
    pub len: usize,
    /// The stream's page table in each [`Pool`](super::Pool), long enough for `position + len` tokens. No other sequence writes the
    /// pages that this one writes.
    pub pages: [&'a [PageId]; 2],
    /// The index of the stream's recurrent state.
    pub state: usize,
    /// The states that get a copy of that one after its first token, its second, and so on.
    pub snapshots: &'a [usize],
    /// For each pool, whether its tokens see all of each other, as those of a BERT input or of some models' images do.
    pub bidirectional: [bool; 2],
    /// Whether the stream's window is long enough for LongRoPE's second set of frequencies.
    pub long_rope: bool,
    /// The stream's images, if RoPE places their tokens on a grid.
    pub grids: &'a [Grid],
    /// In a vision encoder, each patch's rows of the table of positions.
    pub patch_lookups: &'a [[u32; PATCH_LOOKUPS]],
    /// In a reranker's input, the position at which the document follows the query. BERT calls that segment 1.
    pub second_segment: Option<usize>,
    /// The stream's gain for each of the model's LoRA adapters. One that was loaded after the stream began has none, which
    /// counts as 0.
    pub adapter_gains: &'a [f32],
}

impl<'a> Sequence<'a> {
    /// A causal sequence of one segment.
    pub fn new(slot: usize, position: usize, len: usize, pages: [&'a [PageId]; 2], state: usize) -> Sequence<'a> {
        Sequence {
            slot,
            position,
            len,
            pages,
            state,
            snapshots: &[],
            bidirectional: [false; 2],
            long_rope: false,
            grids: &[],
            patch_lookups: &[],
            second_segment: None,
            adapter_gains: &[],
        }
    }

    pub(super) fn positions(&self) -> std::ops::Range<usize> {
        self.position..self.position + self.len
    }

    pub(super) fn rope_positions(&self) -> impl Iterator<Item = RopePosition> + Clone {
        self.positions().map(|index| rope_position(self.grids, index))
    }

    /// What some attention layers see of it.
    pub(super) fn in_layers(self, layers: &Layers) -> AttentionSequence<'a> {
        let Sequence { slot, position, len, pages, grids, .. } = self;
        let pool = layers.pool() as usize;
        let lookahead = match layers.sliding_window {
            _ if !self.bidirectional[pool] => 0,
            Some(keys) if layers.window_is_symmetric => keys - 1,
            _ => usize::MAX,
        };
        // A draft model gets the same sequences as its model, and may have no LongRoPE.
        let long_rope = self.long_rope && layers.rope.long.is_some();
        let temperature = layers.temperature;
        AttentionSequence { slot, position, len, pages: pages[pool], lookahead, long_rope, temperature, grids }
    }
}

/// Embeddings from the vision encoder, which replace those of some consecutive tokens.
#[derive(Clone, Copy)]
pub(crate) struct ImageRows<'a> {
    /// The index in the batch of the first of those tokens.
    pub first_token: usize,
    pub tokens: usize,
    /// A row for each of them, end to end. With DeepStack, a row has several parts.
    pub embeddings: &'a [f32],
}

impl ImageRows<'_> {
    /// One part of each row, end to end. A part has `width` values.
    pub(super) fn part(&self, part: usize, width: usize) -> Vec<f32> {
        let rows = self.embeddings.chunks_exact(self.embeddings.len() / self.tokens);
        rows.flat_map(|row| &row[part * width..][..width]).copied().collect()
    }
}

/// One step's work.
pub(crate) struct Batch<'a> {
    /// The tokens of each sequence in turn. An image's are 0. They may exceed the batch size by one bidirectional
    /// sequence, since that cannot be split.
    pub tokens: &'a [u32],
    pub sequences: &'a [Sequence<'a>],
    /// Ascending indices into `tokens` of those whose logits are wanted. Those of one sequence are consecutive.
    pub wanted: &'a [usize],
    pub images: &'a [ImageRows<'a>],
}

impl<'a> Batch<'a> {
    /// Each sequence, after the index in the batch of its first token.
    pub(super) fn indexed_sequences(&self) -> impl Iterator<Item = (usize, Sequence<'a>)> + use<'a> {
        self.sequences.iter().scan(0, |next_token, sequence| {
            let first_token = *next_token;
            *next_token += sequence.len;
            Some((first_token, *sequence))
        })
    }

    /// The row that each token takes of an embedding table.
    pub(super) fn embedding_rows(&self, by: Index) -> Cow<'a, [u32]> {
        let sequences = self.sequences.iter();
        match by {
            Index::Token => Cow::Borrowed(self.tokens),
            Index::Position => sequences.flat_map(Sequence::positions).map(|position| position as u32).collect(),
            Index::Patch(lookup) => {
                sequences.flat_map(|sequence| sequence.patch_lookups).map(|rows| rows[lookup]).collect()
            }
            Index::Segment => {
                let segments = |sequence: &Sequence| {
                    let boundary = sequence.second_segment.unwrap_or(usize::MAX);
                    sequence.positions().map(move |position| u32::from(position >= boundary))
                };
                sequences.flat_map(segments).collect()
            }
        }
    }

    /// An adapter's gain for the token with this index in the batch.
    pub(super) fn adapter_gain(&self, adapter: usize, token: usize) -> f32 {
        let own = self.indexed_sequences().find(|(first_token, sequence)| token < first_token + sequence.len);
        own.and_then(|(_, sequence)| sequence.adapter_gains.get(adapter).copied()).unwrap_or(0.0)
    }

    /// The sequences as the recurrent layers see them, in a model whose state is `state_len` floats.
    pub(super) fn recurrent_sequences(&self, state_len: usize) -> impl Iterator<Item = RecurrentSequence> + use<'a> {
        self.indexed_sequences().map(move |(first_token, sequence)| RecurrentSequence {
            state: sequence.state * state_len,
            token: first_token,
            len: sequence.len,
            fresh: sequence.position == 0,
            snapshots: std::array::from_fn(|token| Some(sequence.snapshots.get(token)? * state_len)),
        })
    }

    /// The sequences cut down to the `selected` tokens, which are some consecutive entries of `wanted`. Gemma 4 needs
    /// them: its last layers attend, but store no keys, and so run only for the tokens whose logits are wanted.
    pub(super) fn selected_sequences<'s>(
        &self,
        selected: &'s [usize],
    ) -> impl Iterator<Item = Sequence<'a>> + use<'a, 's> {
        self.indexed_sequences().filter_map(|(first_token, sequence)| {
            let start = selected.partition_point(|&token| token < first_token);
            let end = selected.partition_point(|&token| token < first_token + sequence.len);
            let skipped = selected[start..end].first()? - first_token;
            Some(Sequence { position: sequence.position + skipped, len: end - start, ..sequence })
        })
    }
}
