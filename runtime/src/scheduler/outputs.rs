//! What streams make of a step's output rows: sampled tokens, logprobs of their prompts, or pooled embeddings.

use std::ops::Range;

use tallow_kernels::cpu::Team;
use tallow_kernels::ops::Candidates;

use crate::constraint::Constraint;
use crate::exec::{LogitsSink, Need};
use crate::sample::{self, Context, Sampler};
use crate::{Error, LogitsContext, LogitsProcessor, Result, Row, Rows, Token};

pub(super) enum Purpose<'a> {
    /// Gives the logprob of a token of the prompt.
    Score { token: u32 },
    /// Samples a token from each row, for as long as each equals the draft that the next row was computed for.
    Sample(Sample<'a>),
    /// Adds each row, times `weight`, to an embedding.
    Pool { sum: &'a mut Vec<f32>, weight: f32 },
    /// Does nothing with the row but what the consumer's [`Capture`] says.
    Capture,
}

/// The rows that a consumer copies for its request, whatever else it does with them.
#[derive(Clone, Copy)]
pub(super) struct Capture<'a> {
    pub wanted: &'a Rows,
    /// The position in the stream of the consumer's first row.
    pub first_position: usize,
}

pub(super) struct Sample<'a> {
    pub sampler: &'a mut Sampler,
    /// There are no drafts with it.
    pub processor: Option<&'a LogitsProcessor>,
    pub constraint: Option<&'a mut Constraint>,
    pub context: Context<'a>,
    /// The token to take whatever the logits say. There are no drafts with it.
    pub forced: Option<u32>,
    pub logprobs_after_sampling: bool,
}

impl Sample<'_> {
    /// The token of a row, after `confirmed` drafts.
    fn token(&mut self, row: &mut [f32], confirmed: usize, top_logprobs: Option<usize>) -> Result<Token> {
        let context = Context { drafts: &self.context.drafts[..confirmed], ..self.context };
        let for_processor = LogitsContext { tokens: context.tokens, prompt_len: context.prompt_len };
        let mut processed = self.processor.map(|processor| processor.apply(for_processor, row)).transpose()?;
        let logits = processed.as_deref_mut().unwrap_or(&mut *row);
        let mut distribution = None;
        let mut pick = |logits: &mut [f32]| {
            if self.logprobs_after_sampling {
                distribution = Some(self.sampler.distribution(logits, context));
            }
            self.forced.unwrap_or_else(|| self.sampler.pick(logits, context))
        };
        let id = match &mut self.constraint {
            Some(constraint) => constraint.pick(logits, pick)?,
            None => pick(logits),
        };
        if self.forced.is_none() && processed.is_some_and(|logits| logits[id as usize] == f32::NEG_INFINITY) {
            let cause = "the request's logits processor banned every token that its grammar and biases allow.";
            return Err(Error::Invalid(cause.into()));
        }
        let Some(distribution) = distribution else { return Ok(with_logprobs(id, row, top_logprobs)) };
        let logprobs = distribution.into_iter().map(|(id, probability)| (id, libm::logf(probability).max(f32::MIN)));
        let own = logprobs.clone().find(|entry| entry.0 == id).map_or(f32::MIN, |entry| entry.1);
        Ok(Token::new(id, Some(own), logprobs.take(top_logprobs.unwrap_or(0)).collect()))
    }
}

fn with_logprobs(id: u32, row: &[f32], top_logprobs: Option<usize>) -> Token {
    let (logprob, top) = top_logprobs.map(|count| sample::logprobs(row, id, count)).unzip();
    Token::new(id, logprob, top.unwrap_or_default())
}

/// Takes some consecutive rows on behalf of one stream.
pub(super) struct Consumer<'a> {
    slot: usize,
    /// Indices among the step's wanted rows.
    rows: Range<usize>,
    /// The first of those that it has not used.
    next_row: usize,
    purpose: Purpose<'a>,
    /// How many alternatives to report with each token. None for no logprobs at all.
    top_logprobs: Option<usize>,
    /// Whether to try a row's candidates before asking for the row.
    tries_candidates: bool,
    capture: Option<Capture<'a>>,
    tokens: Vec<Token>,
    captured: Vec<Row>,
    hidden: Vec<Vec<f32>>,
    failure: Option<Error>,
}

/// The tokens that one [`Consumer`] scored or sampled, or why it failed.
pub(super) struct Outcome {
    pub slot: usize,
    pub tokens: Result<Vec<Token>>,
    pub captured: Vec<Row>,
    /// The hidden state of each row that was there to be sampled or captured, if the step gave hidden states.
    pub hidden: Vec<Vec<f32>>,
}

impl<'a> Consumer<'a> {
    pub fn new(
        slot: usize,
        rows: Range<usize>,
        purpose: Purpose<'a>,
        top_logprobs: Option<usize>,
        capture: Option<Capture<'a>>,
    ) -> Consumer<'a> {
        let tries_candidates = match &purpose {
            Purpose::Sample(Sample {
                sampler,
                processor: None,
                constraint: None,
                forced: None,
                logprobs_after_sampling: false,
                ..
            }) => sampler.may_pick_among_candidates() && top_logprobs.unwrap_or(0) <= Candidates::FEWEST,
            _ => false,
        };
        Consumer {
            slot,
            next_row: rows.start,
            rows,
            purpose,
            top_logprobs,
            tries_candidates: tries_candidates && capture.is_none(),
            capture,
            tokens: Vec::new(),
            captured: Vec::new(),
            hidden: Vec::new(),
            failure: None,
        }
    }

    pub fn into_outcome(self) -> Outcome {
        Outcome {
            slot: self.slot,
            tokens: self.failure.map_or(Ok(self.tokens), Err),
            captured: self.captured,
            hidden: self.hidden,
        }
    }

    /// After a failure or a rejected draft, the remaining rows are of no use.
    fn is_done(&self) -> bool {
        if self.next_row == self.rows.end || self.failure.is_some() {
            return true;
        }
        match (&self.purpose, self.tokens.last()) {
            (Purpose::Sample(Sample { context, .. }), Some(last)) => context.drafts[self.tokens.len() - 1] != last.id,
            _ => false,
        }
    }

    fn need(&self, row: usize) -> Need {
        if row < self.next_row || self.is_done() {
            Need::Nothing
        } else if self.tries_candidates {
            Need::Candidates { with_mass: self.top_logprobs.is_some() }
        } else {
            Need::Row
        }
    }

    /// Samples its next row from that row's candidates, or else gives up on candidates.
    fn consume_candidates(&mut self, candidates: &Candidates, width: usize) {
        let Purpose::Sample(Sample { sampler, context, .. }) = &mut self.purpose else { return };
        let context = Context { drafts: &context.drafts[..self.tokens.len()], ..*context };
        let Some(id) = sampler.pick_among(candidates, width, context) else {
            self.tries_candidates = false;
            return;
        };
        let (logprob, top) = self.top_logprobs.map(|count| sample::logprobs_among(candidates, id, count)).unzip();
        self.tokens.push(Token::new(id, logprob, top.unwrap_or_default()));
        self.next_row += 1;
    }

    fn wants_hidden(&self) -> bool {
        self.capture.is_some_and(|capture| capture.wanted.hidden)
    }

    /// Copies its next row, if that is wanted.
    fn capture_row(&mut self, logits: &[f32]) {
        let Some(Capture { wanted, first_position }) = self.capture else { return };
        let index = self.next_row - self.rows.start;
        let position = first_position + index;
        if wanted.has_any(position..position + 1) {
            let logits = if wanted.logits { logits.to_vec() } else { Vec::new() };
            let hidden = if wanted.hidden { self.hidden[index].clone() } else { Vec::new() };
            self.captured.push(Row { position, logits, hidden });
        }
    }

    fn consume(&mut self, row: &mut [f32]) -> Result<()> {
        // Unlike `any`, a fold with no early exit is vectorized.
        if row.iter().fold(false, |found, value| found | !value.is_finite()) {
            let cause = "the model gave a value that is not finite. Its weights may be damaged, or quantized too far.";
            return Err(Error::Engine(cause.into()));
        }
        self.capture_row(row);
        let token = match &mut self.purpose {
            Purpose::Capture => return Ok(()),
            Purpose::Score { token } => with_logprobs(*token, row, self.top_logprobs),
            // Each token that was sampled so far has confirmed one draft.
            Purpose::Sample(sample) => sample.token(row, self.tokens.len(), self.top_logprobs)?,
            Purpose::Pool { sum, weight } => {
                sum.resize(row.len(), 0.0);
                for (sum, value) in sum.iter_mut().zip(row) {
                    *sum += *value * *weight;
                }
                return Ok(());
            }
        };
        self.tokens.push(token);
        Ok(())
    }
}

/// All of a step's consumers. They work in parallel.
pub(super) struct Consumers<'a> {
    /// In the order of their rows, which lie end to end.
    pub all: Vec<Consumer<'a>>,
    pub team: &'a Team,
    /// The values in a row.
    pub width: usize,
}

/// Those of `consumers` that have any of these rows.
fn having<'s, 'a>(consumers: &'s mut [Consumer<'a>], rows: Range<usize>) -> &'s mut [Consumer<'a>] {
    let start = consumers.partition_point(|consumer| consumer.rows.end <= rows.start);
    let end = consumers.partition_point(|consumer| consumer.rows.start < rows.end);
    &mut consumers[start..end]
}

impl LogitsSink for Consumers<'_> {
    fn take_rows(&mut self, first_row: usize, mut rows: &mut [f32]) {
        let width = self.width;
        let end_row = first_row + rows.len() / width;
        let mut parts = Vec::new();
        for consumer in having(&mut self.all, first_row..end_row) {
            let count = consumer.rows.end.min(end_row) - consumer.rows.start.max(first_row);
            let own_rows = rows.split_off_mut(..count * width).expect("the consumers' rows lie end to end");
            parts.push((consumer, own_rows));
        }
        self.team.for_each(&mut parts, |_, (consumer, own_rows)| {
            for (index, row) in (consumer.rows.start.max(first_row)..).zip(own_rows.chunks_exact_mut(width)) {
                if consumer.need(index) != Need::Nothing {
                    consumer.failure = consumer.consume(row).err();
                    consumer.next_row += 1;
                }
            }
        });
    }

    fn wants_hidden(&self) -> bool {
        self.all.iter().any(Consumer::wants_hidden)
    }

    fn take_hidden(&mut self, rows: Range<usize>, hidden: &[f32]) {
        for (row, hidden) in rows.clone().zip(hidden.chunks_exact(hidden.len() / rows.len())) {
            if let [consumer] = having(&mut self.all, row..row + 1)
                && (matches!(consumer.purpose, Purpose::Sample(_)) || consumer.wants_hidden())
            {
                consumer.hidden.push(hidden.to_vec());
            }
        }
    }

    fn need(&self, row: usize) -> Need {
        self.all[self.all.partition_point(|consumer| consumer.rows.end <= row)].need(row)
    }

    fn take_candidates(&mut self, first_row: usize, candidates: &[Candidates]) {
        let width = self.width;
        self.team.for_each(having(&mut self.all, first_row..first_row + candidates.len()), |_, consumer| {
            while let Need::Candidates { .. } = consumer.need(consumer.next_row)
                && let Some(own) = candidates.get(consumer.next_row - first_row)
            {
                consumer.consume_candidates(own, width);
            }
        });
    }
}
