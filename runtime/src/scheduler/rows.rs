//! What streams make of the rows that a step gives them.

use std::ops::Range;

use tallow_kernels::cpu::Team;

use crate::constraint::Constraint;
use crate::sample::{self, Sampler};
use crate::{Error, Token};

pub(super) enum Ask<'a> {
    Score(u32),
    /// A token from each row, for as long as they are those that were drafted. `tokens` ends with the drafts.
    Pick {
        sampler: &'a mut Sampler,
        constraint: Option<&'a mut Constraint>,
        tokens: &'a [u32],
        prompt_len: usize,
    },
    /// Adds each row, times this share.
    Pool(&'a mut Vec<f32>, f32),
}

/// Consecutive rows that one stream waits for.
pub(super) struct Rows<'a> {
    pub slot: usize,
    /// Among the step's.
    pub range: Range<usize>,
    pub ask: Ask<'a>,
    pub logprobs: Option<usize>,
    pub tokens: Vec<Token>,
    pub failure: Option<Error>,
}

impl Rows<'_> {
    fn read(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        // Unlike `all`, this vectorizes.
        if logits.iter().fold(false, |found, logit| found | !logit.is_finite()) {
            let cause = "the model gave a value that is not finite. Its weights may be damaged, or quantized too far.";
            return Err(Error::Engine(cause.into()));
        }
        let id = match &mut self.ask {
            Ask::Score(id) => *id,
            Ask::Pick { sampler, constraint, tokens, prompt_len } => {
                let before = &tokens[..tokens.len() + 1 + self.tokens.len() - self.range.len()];
                let mut pick = |logits: &mut [f32]| sampler.pick(logits, before, *prompt_len);
                match constraint {
                    Some(constraint) => constraint.pick(logits, pick)?,
                    None => pick(logits),
                }
            }
            Ask::Pool(sum, share) => {
                sum.resize(logits.len(), 0.0);
                sum.iter_mut().zip(logits).for_each(|(sum, value)| *sum += *value * *share);
                return Ok(());
            }
        };
        let (logprob, top) = self.logprobs.map(|top| sample::logprobs(logits, id, top)).unzip();
        self.tokens.push(Token::new(id, logprob, top.unwrap_or_default()));
        Ok(())
    }

    /// Whether its next row follows from the tokens so far.
    fn goes_on(&self) -> bool {
        let drafted = |last: &Token| match self.ask {
            Ask::Pick { tokens, .. } => tokens[tokens.len() + self.tokens.len() - self.range.len()] == last.id,
            _ => true,
        };
        self.failure.is_none() && self.tokens.last().is_none_or(drafted)
    }
}

/// Hands each its part of the rows from index `first` on.
pub(super) fn share_out(all: &mut [Rows], team: &Team, first: usize, mut logits: &mut [f32], width: usize) {
    let (end, skipped) = (first + logits.len() / width, all.partition_point(|rows| rows.range.end <= first));
    let parts = all[skipped..].iter_mut().take_while(|rows| rows.range.start < end).filter_map(|rows| {
        let count = rows.range.end.min(end) - rows.range.start.max(first);
        Some((rows, logits.split_off_mut(..count * width)?))
    });
    team.for_each(&mut Vec::from_iter(parts), |_, (rows, logits)| {
        for row in logits.chunks_exact_mut(width) {
            if rows.goes_on() {
                rows.failure = rows.read(row).err();
            }
        }
    });
}
