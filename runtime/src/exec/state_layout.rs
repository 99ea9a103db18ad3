//! The sizes of what a stream keeps in a model's sliding-window and recurrent layers.

use super::PAGE_TOKENS;

/// What is in a stream's *state*. A model with only full attention has none, and all sizes are 0.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct StateLayout {
    /// The pages of the ring in which the sliding-window layers write each new page over their oldest.
    pub ring_pages: usize,
    /// The most keys that a token sees in those layers, its own included.
    pub sliding_window: usize,
    /// One token's keys and values in those layers.
    pub ring_token_bytes: usize,
    /// The floats of all recurrent layers.
    pub recurrent_bytes: usize,
}

impl StateLayout {
    pub fn exists(&self) -> bool {
        self.ring_pages > 0 || self.is_recurrent()
    }

    pub fn is_recurrent(&self) -> bool {
        self.recurrent_bytes > 0
    }

    /// The size of an exported state after `len` tokens, whose ring no longer has the first `overwritten_pages`.
    pub fn exported_bytes(&self, overwritten_pages: usize, len: usize) -> usize {
        self.recurrent_bytes + (len - overwritten_pages * PAGE_TOKENS) * self.ring_token_bytes
    }
}
