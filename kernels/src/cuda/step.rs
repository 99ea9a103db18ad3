//! One step's description, which goes to the device once and serves every layer. In 32-bit words:
//!
//! ```text
//! [position, horizon, table] of each token   page tables   the token of each lone sequence
//! [first row, end row] of each tile of the other sequences
//! ```

use candle_core::{Device, Result, Tensor};

use super::Heads;
use crate::ops::{AttentionSequence, PAGE_TOKENS};

/// A batch, as the kernels read it.
pub struct Step {
    pub(super) words: Tensor,
    pub(super) tokens: usize,
    /// The pages that a pool must have.
    pub(super) pages: usize,
    /// Query heads for each KV head.
    pub(super) group: usize,
    pub(super) lone: std::ops::Range<usize>,
    /// The most keys that a lone token has.
    pub(super) deepest: usize,
    pub(super) tiles: std::ops::Range<usize>,
}

impl Step {
    /// Uploads a batch of `sequences`.
    pub fn new(sequences: &[AttentionSequence], heads: Heads, group: usize, device: &Device) -> Result<Step> {
        let tokens: usize = sequences.iter().map(|sequence| sequence.len).sum();
        let (mut words, mut tables, mut lone, mut tiles) = (Vec::new(), Vec::<u32>::new(), Vec::new(), Vec::new());
        for sequence in sequences {
            let (first, end) = (words.len() / 3, sequence.position + sequence.len);
            for position in sequence.position..end {
                words.extend([
                    position,
                    if sequence.bidirectional { end } else { position + 1 },
                    3 * tokens + tables.len(),
                ]);
            }
            tables.extend(&sequence.pages[..end.div_ceil(PAGE_TOKENS)]);
            let rows = first * group..(first + sequence.len) * group;
            match sequence.len {
                1 => lone.push(first),
                _ => tiles.extend(rows.clone().step_by(heads.tile_rows()).flat_map(|row| [row, rows.end])),
            }
        }
        let narrow = |words: Vec<usize>| words.into_iter().map(|word| word as u32);
        let start = words.len() + tables.len();
        let (lone_at, tiles_at) = (start..start + lone.len(), start + lone.len()..start + lone.len() + tiles.len());
        let all = narrow(words).chain(tables.iter().copied()).chain(narrow(lone)).chain(narrow(tiles));
        Ok(Step {
            words: Tensor::from_iter(all, device)?,
            pages: tables.iter().max().map_or(0, |&last| last as usize + 1),
            deepest: sequences
                .iter()
                .filter(|sequence| sequence.len == 1)
                .map(|sequence| sequence.position + 1)
                .max()
                .unwrap_or(0),
            lone: lone_at,
            tiles: tiles_at,
            tokens,
            group,
        })
    }
}
