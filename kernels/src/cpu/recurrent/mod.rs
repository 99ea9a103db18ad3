//! The layers that carry a state from token to token: a short convolution, and the gated delta rule.
//!
//! Both take one token at a time, in prefill too, so a token's bits do not depend on its chunk.

mod convolve;
mod delta;
#[cfg(test)]
pub(crate) mod tests;

pub use convolve::MAX_TAPS;
pub use delta::{Delta, Gates};

use super::memory::Disjoint;

/// The consecutive tokens that one stream adds to a batch.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// Where the stream's state starts among all.
    pub state: usize,
    /// The index of its first token in the batch.
    pub token: usize,
    /// Its tokens.
    pub len: usize,
    /// Whether it begins its stream, so that the state counts as zeros.
    pub fresh: bool,
}

/// One layer's part of each run's state.
pub struct States<'a> {
    /// Those of all streams.
    pub all: &'a mut [f32],
    /// Where the layer's part starts in a state.
    pub offset: usize,
    /// The batch, in order.
    pub runs: &'a [Run],
}

impl<'a> States<'a> {
    /// Checks that each run has `len` floats, and its tokens, to itself.
    fn share(self, len: usize) -> (Disjoint<'a, f32>, &'a [Run]) {
        let States { all, offset, runs } = self;
        let apart = |a: &Run, b: &Run| a.state.abs_diff(b.state) >= len && a.token + a.len <= b.token;
        assert!(runs.iter().enumerate().all(|(index, a)| runs[index + 1..].iter().all(|b| apart(a, b))));
        (Disjoint::new(&mut all[offset..]), runs)
    }
}
