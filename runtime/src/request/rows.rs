//! Whole rows of a model's output, for probing, distillation and other research.

use std::ops::Range;

/// Which rows a request wants as [`Event::Row`](crate::Event::Row).
///
/// A position is an index into [`Stream::prompt`](crate::Stream::prompt) and then into the generated tokens. Its row is
/// what the model makes of the tokens up to and including that one, so its logits are about the token after it. The last
/// generated token is never run, and has no row.
///
/// The prompt is computed from the first of these positions on, whatever the cache has. A stream with rows gets no
/// context shift.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rows {
    /// In any order. Those that the stream does not reach are left out.
    pub positions: Vec<usize>,
    /// Fills [`Row::logits`]. On by default.
    pub logits: bool,
    /// Fills [`Row::hidden`]. Off by default.
    pub hidden: bool,
}

impl Rows {
    /// The logits at these positions.
    pub fn at(positions: impl IntoIterator<Item = usize>) -> Rows {
        Rows { positions: positions.into_iter().collect(), logits: true, hidden: false }
    }

    /// Whether any of these positions is wanted. Its own must be sorted.
    pub(crate) fn has_any(&self, positions: Range<usize>) -> bool {
        let first_inside = self.positions.partition_point(|&position| position < positions.start);
        self.positions.get(first_inside).is_some_and(|position| positions.contains(position))
    }
}

/// The model's output at one position. It has the same bits however that position was computed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row {
    /// See [`Rows`].
    pub position: usize,
    /// The model's own logit for each token of the vocabulary, before any processor, bias or sampler. Empty unless asked for.
    pub logits: Vec<f32>,
    /// The output of the final norm, which transformers calls `last_hidden_state`. Empty unless asked for.
    pub hidden: Vec<f32>,
}
