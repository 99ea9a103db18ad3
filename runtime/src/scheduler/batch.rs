//! Building a step's batch from the scheduled streams, along with what each wants of the rows that come out.

use std::ops::Range;

use tallow_models::Pooling;

use super::job::{Job, Pooled};
use super::outputs::{Capture, Consumer, Purpose, Sample};
use super::reasoning::ChatReader;
use super::stream::ActiveStream;
use super::tiles::PromptTile;
use crate::Rows;
use crate::exec::{Batch, ImageRows, Pool, Sequence};
use crate::kv::is_image;
use crate::sample::Context;

/// What a [`Batch`] borrows.
#[derive(Default)]
pub(super) struct BatchInputs<'a> {
    tokens: Vec<u32>,
    sequences: Vec<Sequence<'a>>,
    wanted: Vec<usize>,
    images: Vec<ImageRows<'a>>,
}

impl BatchInputs<'_> {
    pub fn batch(&self) -> Batch<'_> {
        Batch { tokens: &self.tokens, sequences: &self.sequences, wanted: &self.wanted, images: &self.images }
    }
}

/// Where one stream's tokens are, in the stream and in the batch.
struct Chunk<'a> {
    slot: usize,
    /// Those of its scheduled tokens and then its drafts.
    positions: Range<usize>,
    /// The index in the batch of the first.
    first_token: usize,
    /// The rows that its request wants whole.
    rows: Option<&'a Rows>,
}

impl Chunk<'_> {
    fn index_in_batch(&self, position: usize) -> usize {
        self.first_token + position - self.positions.start
    }

    /// Those of these positions that it has.
    fn overlap(&self, positions: Range<usize>) -> Range<usize> {
        positions.start.max(self.positions.start)..positions.end.min(self.positions.end)
    }
}

#[derive(Default)]
pub(super) struct BatchBuilder<'a> {
    pub inputs: BatchInputs<'a>,
    /// In the order of the wanted rows.
    pub consumers: Vec<Consumer<'a>>,
}

impl<'a> BatchBuilder<'a> {
    /// Adds a stream's scheduled tokens and its drafts.
    pub fn add(&mut self, slot: usize, stream: &'a mut ActiveStream) {
        let ActiveStream { job, table: Some(table), drafts, scheduled, .. } = stream else { return };
        let Job { tokens, images, sampler, constraint, pooled, adapters, long_rope, .. } = job;
        let drafts = &drafts.tokens;
        let start = table.position();
        let end = start + *scheduled;
        let first_token = self.inputs.tokens.len();
        let chunk = Chunk { slot, positions: start..end + drafts.len(), first_token, rows: job.rows.as_ref() };

        // An image's ids are no rows of the embedding table. Its embeddings replace whatever is looked up.
        let ids = tokens[start..end].iter().map(|token| if is_image(token) { 0 } else { *token });
        self.inputs.tokens.extend(ids);
        self.inputs.tokens.extend(drafts);
        self.add_images(&chunk, &images.tiles);
        let mut sequence = Sequence::new(slot, start, chunk.positions.len(), table.pages(), table.state_id());
        sequence.adapter_gains = &adapters.gains;
        sequence.long_rope = *long_rope;
        sequence.snapshots = table.snapshots();
        sequence.grids = &images.grids;
        if let Some(tile) = images.tiles.iter().find(|tile| tile.positions.contains(&start)) {
            sequence.bidirectional = Pool::ALL.map(|pool| tile.bidirectional.is_in(pool));
        }

        // A stream that was preempted computes some tokens again, but has used their outputs already.
        let next_output = job.next_output;
        if let Some(pooled) = pooled {
            sequence.bidirectional = [pooled.kind.bidirectional; 2];
            sequence.second_segment = pooled.second_segment;
            self.want_pooled(&chunk, next_output, job.prompt_len, pooled);
        } else {
            self.want_scored(&chunk, next_output, &tokens[..job.prompt_len], job.logprobs);
            if end == tokens.len() && job.max_tokens > 0 {
                let context = Context { tokens, drafts, prompt_len: job.prompt_len };
                let purpose = Purpose::Sample(Sample {
                    sampler,
                    processor: job.logits_processor.as_ref(),
                    constraint: constraint.as_mut(),
                    context,
                    forced: job.chat_reader.as_ref().and_then(ChatReader::forced_token),
                    logprobs_after_sampling: job.logprobs_after_sampling && job.logprobs.is_some(),
                });
                // The last token's logits give the next token, and each draft's give the one after that draft.
                self.want(&chunk, end - 1..chunk.positions.end, purpose, job.logprobs);
            } else if end == tokens.len() && chunk.rows.is_some_and(|rows| rows.has_any(end - 1..end)) {
                self.want(&chunk, end - 1..end, Purpose::Capture, None);
            }
        }
        self.inputs.sequences.push(sequence);
    }

    /// Adds the vision encoder's embeddings for those tokens of the chunk that belong to tiles.
    fn add_images(&mut self, chunk: &Chunk, tiles: &'a [PromptTile]) {
        for tile in tiles {
            let positions = chunk.overlap(tile.positions.clone());
            let Some(embeddings) = tile.embeddings.as_ref().filter(|_| !positions.is_empty()) else { continue };
            let width = embeddings.len() / tile.positions.len();
            let first_row = positions.start - tile.positions.start;
            self.inputs.images.push(ImageRows {
                first_token: chunk.index_in_batch(positions.start),
                tokens: positions.len(),
                embeddings: &embeddings[first_row * width..][..positions.len() * width],
            });
        }
    }

    /// Asks for the logprobs of the prompt's own tokens. The logits at one position are about the token at the next.
    fn want_scored(&mut self, chunk: &Chunk<'a>, first: usize, prompt: &[u32], top_logprobs: Option<usize>) {
        for position in chunk.overlap(first..prompt.len() - 1) {
            let purpose = Purpose::Score { token: prompt[position + 1] };
            self.want(chunk, position..position + 1, purpose, Some(top_logprobs.unwrap_or(0)));
        }
    }

    /// Asks for the outputs that make up an input's embedding, from position `first` on.
    fn want_pooled(&mut self, chunk: &Chunk<'a>, first: usize, input_len: usize, pooled: &'a mut Pooled) {
        let all = match pooled.kind.pooling {
            Pooling::First => 0..1,
            Pooling::Mean => 0..input_len,
            Pooling::Last => input_len - 1..input_len,
        };
        let positions = chunk.overlap(all.start.max(first)..all.end);
        if !positions.is_empty() {
            let purpose = Purpose::Pool { sum: &mut pooled.sum, weight: (all.len() as f32).recip() };
            self.want(chunk, positions, purpose, None);
        }
    }

    fn want(&mut self, chunk: &Chunk<'a>, positions: Range<usize>, purpose: Purpose<'a>, top_logprobs: Option<usize>) {
        let first_row = self.inputs.wanted.len();
        let rows = first_row..first_row + positions.len();
        let capture = chunk.rows.filter(|wanted| wanted.has_any(positions.clone()));
        let capture = capture.map(|wanted| Capture { wanted, first_position: positions.start });
        self.inputs.wanted.extend(positions.map(|position| chunk.index_in_batch(position)));
        self.consumers.push(Consumer::new(chunk.slot, rows, purpose, top_logprobs, capture));
    }
}
