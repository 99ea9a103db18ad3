//! The layers that carry a state from token to token: a short convolution, the gated delta rule, and a delay.
//!
//! All take one token at a time, in prefill too, so a token's bits do not depend on its chunk.

mod convolve;
mod delay;
mod delta;
#[cfg(test)]
pub(crate) mod tests;

use super::memory::Disjoint;
use crate::ops::RecurrentSequence;

/// One layer's part of each sequence's state.
pub struct States<'a> {
    /// The states of all streams.
    pub all: &'a mut [f32],
    /// Where the layer's part starts in a state.
    pub offset: usize,
    /// The batch, in order.
    pub sequences: &'a [RecurrentSequence],
}

impl<'a> States<'a> {
    /// Lets tasks write the layer's part of each state, which is `len` floats. It first checks that no two sequences
    /// overlap, in their states or in their tokens.
    fn share(self, len: usize) -> Disjoint<'a, f32> {
        let States { all, offset, sequences } = self;
        assert!(sequences.windows(2).all(|pair| pair[0].token + pair[0].len <= pair[1].token));
        let mut written = sequences.iter().flat_map(RecurrentSequence::written_states);
        while let Some(state) = written.next() {
            assert!(written.clone().all(|other| state.abs_diff(other) >= len));
        }
        Disjoint::new(&mut all[offset..])
    }
}
