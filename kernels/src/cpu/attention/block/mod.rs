//! A *block* is one head's keys and values in one page. Each cache format lays it out in its own way.

pub(super) mod float16;
pub(super) mod int8;

use std::ops::Range;

use super::super::Isa;
use super::{Rotation, Shape};
pub use crate::ops::CacheFormat;

impl CacheFormat {
    pub(super) fn layout(self) -> &'static dyn BlockLayout {
        match self {
            CacheFormat::F16 => &float16::Float16,
            CacheFormat::Int8 => &int8::Int8,
        }
    }
}

/// One of the two vectors that a block holds for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Key,
    Value,
}

/// What the pool does with a block, in any format.
///
/// Whatever it is given, a block holds finite numbers, so that a weight of zero always hides a token.
pub(super) trait BlockLayout {
    /// Bytes in a block. It is a whole number of cache lines.
    fn block_bytes(&self, shape: &Shape) -> usize;

    /// Bytes in a *record*: a key or a value as it is exported.
    fn record_bytes(&self, shape: &Shape, side: Side) -> usize;

    /// Rounds a token's key or value to this format, and stores it.
    fn write(&self, isa: Isa, shape: &Shape, block: &mut [u8], side: Side, token: usize, head: &[f32]);

    /// The reverse of [`BlockLayout::write`].
    fn read(&self, isa: Isa, shape: &Shape, block: &[u8], side: Side, token: usize, head: &mut [f32]);

    /// Writes a token's record.
    fn export(&self, shape: &Shape, block: &[u8], side: Side, token: usize, record: &mut [u8]);

    /// The reverse of [`BlockLayout::export`]. A number that no block can hold becomes 0.
    fn import(&self, shape: &Shape, block: &mut [u8], side: Side, token: usize, record: &[u8]);

    /// Copies `tokens` of `source` to `target`, from its token `first` on, to the bit.
    fn copy(&self, shape: &Shape, source: &[u8], tokens: Range<usize>, target: &mut [u8], first: usize);

    /// Rotates the keys of `tokens` by the angles whose cosines and then sines are `cos_sin`.
    fn rotate(&self, shape: &Shape, block: &mut [u8], tokens: Range<usize>, rotation: &Rotation, cos_sin: &[f32]);
}
