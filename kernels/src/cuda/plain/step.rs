//! One step's description, which goes to the device once and serves every layer. In 32-bit words:
//!
//! ```text
//! tokens          [position, horizon, where its page table starts, its RoPE position] of each token
//! page tables     of each sequence
//! decode tokens   the index of the token of each sequence that has only one
//! prefill tiles   [first row, end of its sequence's rows] of each tile of the other sequences
//! ```
//!
//! A token's *horizon* is the position after the last key that it sees. A *row* is a query head of a token.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};

use super::{Heads, tile_rows};
use crate::cuda::attention::{TOKEN_WORDS, token_entry};
use crate::ops::{AttentionSequence, PAGE_TOKENS};

/// A batch, as the kernels read it.
pub struct Step {
    pub(super) words: Tensor,
    pub(super) tokens: usize,
    /// The pages that a pool must have.
    pub(super) pages: usize,
    /// Query heads for each KV head.
    pub(super) group: usize,
    /// Where the decode tokens are in `words`.
    pub(super) decode_tokens: Range<usize>,
    /// The most keys that a decode token has.
    pub(super) max_decode_keys: usize,
    /// Where the prefill tiles are in `words`.
    pub(super) prefill_tiles: Range<usize>,
}

/// Appends `section` to `words`, and returns where it is.
fn append(words: &mut Vec<u32>, section: &[usize]) -> Range<usize> {
    let start = words.len();
    words.extend(section.iter().map(|&word| word as u32));
    start..words.len()
}

impl Step {
    /// Uploads a batch of `sequences`.
    pub fn new(sequences: &[AttentionSequence], heads: Heads, group: usize, device: &Device) -> Result<Step> {
        let tokens: usize = sequences.iter().map(|sequence| sequence.len).sum();
        let mut words = Vec::new();
        let mut tables = Vec::<u32>::new();
        let mut decode_tokens = Vec::new();
        let mut prefill_tiles = Vec::new();
        let mut max_decode_keys = 0;
        for sequence in sequences {
            let first_token = words.len() / TOKEN_WORDS;
            let end = sequence.position + sequence.len;
            let table = TOKEN_WORDS * tokens + tables.len();
            for position in sequence.position..end {
                append(&mut words, &token_entry(sequence, position, table));
            }
            tables.extend(&sequence.pages[..end.div_ceil(PAGE_TOKENS)]);
            if sequence.len == 1 {
                decode_tokens.push(first_token);
                max_decode_keys = max_decode_keys.max(end);
            } else {
                let end_row = (first_token + sequence.len) * group;
                for row in (first_token * group..end_row).step_by(tile_rows(heads)) {
                    prefill_tiles.extend([row, end_row]);
                }
            }
        }
        words.extend(&tables);
        let decode_tokens = append(&mut words, &decode_tokens);
        let prefill_tiles = append(&mut words, &prefill_tiles);
        Ok(Step {
            words: Tensor::from_iter(words, device)?,
            pages: tables.iter().max().map_or(0, |&last| last as usize + 1),
            decode_tokens,
            max_decode_keys,
            prefill_tiles,
            tokens,
            group,
        })
    }
}
