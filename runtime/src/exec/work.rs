//! How many bytes an op must move and how many multiply-adds it must do. Profiles, ceilings and the scheduler's chunk
//! sizes all count with this.

use std::iter::Sum;
use std::ops::{Add, Range};

use tallow_kernels::cpu::attention::{CacheFormat, Shape};
use tallow_models::graph::{Layers, Weight};

use super::cache_shape;
use crate::CacheType;

/// What a machine does in a second at best.
#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Bytes read from memory.
    pub bytes: f64,
    /// Multiply-adds of 8-bit integers.
    pub integer_macs: f64,
    /// Multiply-adds of `f32`.
    pub float_macs: f64,
}

impl Ceilings {
    /// The least time that `work` can take.
    pub fn seconds(&self, work: Work) -> f64 {
        let macs_per_second = if work.integer { self.integer_macs } else { self.float_macs };
        (work.bytes / self.bytes).max(work.macs / macs_per_second)
    }
}

/// What an op has to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// Bytes to read and write.
    pub bytes: f64,
    /// Multiply-adds.
    pub macs: f64,
    /// Whether they are of 8-bit integers.
    pub integer: bool,
}

impl Work {
    /// The product of `tokens` by a matrix that is held in `bytes`. Each token takes `share` of the matrix, which is
    /// less than all of it in a mixture of experts, and tokens are taken to choose their experts independently.
    pub(crate) fn of_matmul(weight: &Weight, bytes: usize, share: f64, tokens: usize) -> Work {
        let share_read = 1.0 - libm::pow(1.0 - share, tokens as f64);
        Work {
            bytes: bytes as f64 * share_read,
            macs: (tokens * weight.rows * weight.cols) as f64 * share,
            integer: weight.format.block_len() > 1,
        }
    }

    pub(crate) fn times(self, count: usize) -> Work {
        Work { bytes: self.bytes * count as f64, macs: self.macs * count as f64, ..self }
    }
}

impl Add for Work {
    type Output = Work;

    fn add(self, other: Work) -> Work {
        Work { bytes: self.bytes + other.bytes, macs: self.macs + other.macs, integer: self.integer || other.integer }
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Work>>(parts: I) -> Work {
        parts.fold(Work::default(), Add::add)
    }
}

/// The sizes of one attention layer that its work follows from.
#[derive(Clone, Copy)]
pub(crate) struct AttentionLayer {
    /// Its part of a KV page.
    pub shape: Shape,
    /// Query heads for each KV head.
    pub group: usize,
    pub sliding_window: Option<usize>,
}

impl AttentionLayer {
    /// Any one of these layers.
    pub fn of(layers: &Layers, cache_type: CacheType) -> AttentionLayer {
        let shape = Shape { layers: 1, ..cache_shape::shape(layers, cache_type) };
        AttentionLayer { shape, group: layers.group, sliding_window: layers.sliding_window }
    }

    /// The multiply-adds of one token against one earlier token, over all heads.
    pub fn macs_per_key(&self) -> usize {
        self.shape.heads * self.group * (self.shape.key_width + self.shape.value_width)
    }

    /// How many keys a causal token at `position` sees, its own included.
    fn keys_seen(&self, position: usize) -> usize {
        (position + 1).min(self.sliding_window.unwrap_or(usize::MAX))
    }

    /// The work for one stream that adds the tokens at `positions`. `last_keys` has an item for each token whose output
    /// is computed: the position of the last key that it sees, which in causal attention is its own.
    pub fn work(&self, positions: Range<usize>, last_keys: impl Iterator<Item = usize>) -> Work {
        let keys_read = self.keys_seen(positions.start) + positions.len() - 1;
        let scores: usize = last_keys.map(|position| self.keys_seen(position)).sum();
        Work {
            bytes: keys_read as f64 * self.shape.token_bytes() as f64,
            macs: scores as f64 * self.macs_per_key() as f64,
            integer: self.shape.format == CacheFormat::Int8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attention_counts_each_key_once_and_each_visible_pair() {
        let shape =
            Shape { layers: 1, heads: 2, key_width: 16, value_width: 8, latent: false, format: CacheFormat::F16 };
        let counted = |sliding_window| {
            let work = AttentionLayer { shape, group: 3, sliding_window }.work(10..13, 10..13);
            [work.bytes, work.macs]
        };
        // A token takes 2 × 24 halves, and a pair of tokens 6 × 24 multiply-adds.
        assert_eq!(counted(None), [13.0 * 96.0, (11.0 + 12.0 + 13.0) * 144.0]);
        assert_eq!(counted(Some(4)), [6.0 * 96.0, 3.0 * 4.0 * 144.0]);
    }
}
