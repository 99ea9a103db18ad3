//! What streams make of a step's output rows: sampled tokens, logprobs of their prompts, or pooled embeddings.

use std::ops::Range;

use tallow_kernels::cpu::Team;

use crate::constraint::Constraint;
use crate::sample::{self, Context, Sampler};
use crate::{Error, Result, Token};

pub(super) enum Purpose<'a> {
    /// Gives the logprob of a token of the prompt.
    Score { token: u32 },
    /// Samples a token from each row, for as long as each equals the draft that the next row was computed for.
    Sample { sampler: &'a mut Sampler, constraint: Option<&'a mut Constraint>, context: Context<'a> },
    /// Adds each row, times `weight`, to an embedding.
    Pool { sum: &'a mut Vec<f32>, weight: f32 },
}

/// Takes some consecutive rows on behalf of one stream.
pub(super) struct Consumer<'a> {
    slot: usize,
    /// Indices among the step's wanted rows.
    rows: Range<usize>,
    purpose: Purpose<'a>,
    /// How many alternatives to report with each token. None for no logprobs at all.
    top_logprobs: Option<usize>,
    tokens: Vec<Token>,
    failure: Option<Error>,
}

/// The tokens that one [`Consumer`] scored or sampled, or why it failed.
pub(super) struct Outcome {
    pub slot: usize,
    pub tokens: Result<Vec<Token>>,
}

impl<'a> Consumer<'a> {
    pub fn new(slot: usize, rows: Range<usize>, purpose: Purpose<'a>, top_logprobs: Option<usize>) -> Consumer<'a> {
        Consumer { slot, rows, purpose, top_logprobs, tokens: Vec::new(), failure: None }
    }

    pub fn into_outcome(self) -> Outcome {
        Outcome { slot: self.slot, tokens: self.failure.map_or(Ok(self.tokens), Err) }
    }

    /// After a failure or a rejected draft, the remaining rows are of no use.
    fn wants_next_row(&self) -> bool {
        let rejected_draft = match (&self.purpose, self.tokens.last()) {
            (Purpose::Sample { context, .. }, Some(last)) => context.drafts[self.tokens.len() - 1] != last.id,
            _ => false,
        };
        self.failure.is_none() && !rejected_draft
    }

    fn consume(&mut self, row: &mut [f32]) -> Result<()> {
        // Unlike `any`, a fold with no early exit is vectorized.
        if row.iter().fold(false, |found, value| found | !value.is_finite()) {
            let cause = "the model gave a value that is not finite. Its weights may be damaged, or quantized too far.";
            return Err(Error::Engine(cause.into()));
        }
        let id = match &mut self.purpose {
            Purpose::Score { token } => *token,
            Purpose::Sample { sampler, constraint, context } => {
                // Each token that was sampled so far has confirmed one draft.
                let context = Context { drafts: &context.drafts[..self.tokens.len()], ..*context };
                match constraint {
                    Some(constraint) => constraint.pick(row, |masked| sampler.pick(masked, context))?,
                    None => sampler.pick(row, context),
                }
            }
            Purpose::Pool { sum, weight } => {
                sum.resize(row.len(), 0.0);
                for (sum, value) in sum.iter_mut().zip(row) {
                    *sum += *value * *weight;
                }
                return Ok(());
            }
        };
        let (logprob, top) = self.top_logprobs.map(|count| sample::logprobs(row, id, count)).unzip();
        self.tokens.push(Token::new(id, logprob, top.unwrap_or_default()));
        Ok(())
    }
}

/// Hands each consumer its part of the rows from index `first_row` on. They work in parallel.
pub(super) fn distribute(
    consumers: &mut [Consumer],
    team: &Team,
    first_row: usize,
    mut rows: &mut [f32],
    width: usize,
) {
    let end_row = first_row + rows.len() / width;
    let finished = consumers.partition_point(|consumer| consumer.rows.end <= first_row);
    let mut parts = Vec::new();
    for consumer in consumers[finished..].iter_mut().take_while(|consumer| consumer.rows.start < end_row) {
        let count = consumer.rows.end.min(end_row) - consumer.rows.start.max(first_row);
        let own_rows = rows.split_off_mut(..count * width).expect("the consumers' rows lie end to end");
        parts.push((consumer, own_rows));
    }
    team.for_each(&mut parts, |_, (consumer, own_rows)| {
        for row in own_rows.chunks_exact_mut(width) {
            if consumer.wants_next_row() {
                consumer.failure = consumer.consume(row).err();
            }
        }
    });
}
