//! The rows of a layer's pool outside a step: their size, copying and shifting them, and importing them.

use half::f16;

use super::super::{Launch, Span, WARP, WORD};
use super::{HALF, Heads, Rope, WARPS};
use crate::ops::CacheFormat;

impl Heads {
    /// The widths that records have. An 8-bit key is padded for its Hadamard transform.
    pub(super) fn as_stored(self, format: CacheFormat) -> Heads {
        match format {
            CacheFormat::F16 => self,
            CacheFormat::Int8 => Heads { key_width: self.key_width.next_multiple_of(16), ..self },
        }
    }

    /// Bytes in a token's row of the pool, which `records.cuh` draws.
    pub fn row_bytes(self, format: CacheFormat) -> usize {
        match format {
            CacheFormat::F16 => self.row_len() * HALF,
            CacheFormat::Int8 => self.as_stored(format).row_len() + 2 * self.count * WORD,
        }
    }

    /// Zeroes each number of an imported row that no kernel could have written. Attention multiplies what it hides by
    /// 0, so a NaN would reach the page's next stream.
    pub fn sanitize_imported_row(self, format: CacheFormat, mut row: &mut [u8]) {
        if format == CacheFormat::F16 {
            let halves = row.as_chunks_mut().0.iter_mut();
            return halves.filter(|half| !f16::from_le_bytes(**half).is_finite()).for_each(|half| *half = [0; HALF]);
        }
        let Heads { count, key_width, value_width, .. } = self.as_stored(format);
        for width in [key_width, value_width].into_iter().flat_map(|width| std::iter::repeat_n(width, count)) {
            let record = row.split_off_mut(..width + WORD).expect("the row is whole");
            let scale = record.last_chunk_mut().expect("a record ends with its scale");
            *scale = CacheFormat::usable_scale(f32::from_le_bytes(*scale)).to_le_bytes();
        }
    }
}

/// Some tokens that are to be copied from one page to another. `from` and `to` are rows of a pool.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct TokenCopy {
    pub from: usize,
    pub to: usize,
    pub len: usize,
    /// By how many positions their keys are rotated. With 0, the copy is exact.
    pub shift: isize,
}

/// Makes that copy in one layer's f16 pool.
pub fn copy_tokens(pool: &Span, heads: Heads, rope: &Rope, copy: TokenCopy) -> Launch {
    let TokenCopy { from, to, len, shift } = copy;
    let threads = WARP * WARPS;
    Launch::new("pages_copy", [len, heads.row_len().div_ceil(threads), 1], threads)
        .writes(pool.first((from.max(to) + len) * heads.row_len() * HALF))
        .reads(rope.rotaries.clone())
        .with(|launch| rope.append_to(heads.append_to(launch), heads))
        .ints([from, to, shift as usize])
}

/// Rotates the keys of some `rows` of an 8-bit pool in place, by `shift` positions.
pub fn shift_int8_keys(rows: &Span, heads: Heads, rope: &Rope, shift: isize) -> Launch {
    let tokens = rows.size() / heads.row_bytes(CacheFormat::Int8);
    Launch::new("int8_pages_shift", [tokens, heads.count, 1], WARP)
        .with_shared_bytes(2 * heads.as_stored(CacheFormat::Int8).key_width * WORD)
        .writes(rows.clone())
        .reads(rope.rotaries.clone())
        .with(|launch| rope.append_to(heads.append_to(launch), heads))
        .ints([shift as usize])
}
