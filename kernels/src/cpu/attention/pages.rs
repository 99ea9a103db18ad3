//! The pool of KV pages.
//!
//! ```text
//! page       [layer][head] blocks, each laid out by the cache's format
//! exported   [token][layer][every head's key, then every head's value] records
//! ```

use std::io;
use std::ops::Range;

use super::super::fma::COLUMNS;
use super::super::{Buffer, Isa};
use super::Rotation;
use super::block::{CacheFormat, Side};
use crate::ops::PAGE_TOKENS;

// A page's tokens are the columns of one tile.
const _: () = assert!(PAGE_TOKENS == COLUMNS);

/// The most elements in a head.
pub const MAX_WIDTH: usize = 576;

/// The pool grows by whole pages in mappings of about this size.
const MAPPING_BYTES: usize = 64 << 20;

/// What the pages hold of each token.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub layers: usize,
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// Whether a value is the last elements of its key, and so is not stored again, as in multi-head latent attention.
    /// It needs an f16 cache.
    pub latent: bool,
    pub format: CacheFormat,
}

/// One key or value of a token.
struct Record {
    side: Side,
    /// Its block's bytes in a page.
    block: Range<usize>,
    /// Its own bytes in an exported token.
    exported: Range<usize>,
}

impl Shape {
    /// The sides that a block holds.
    pub(super) fn stored_sides(&self) -> &'static [Side] {
        if self.latent { &[Side::Key] } else { &[Side::Key, Side::Value] }
    }

    pub(super) fn width(&self, side: Side) -> usize {
        match side {
            Side::Key => self.key_width,
            Side::Value => self.value_width,
        }
    }

    pub(super) fn padded_value_width(&self) -> usize {
        self.value_width.next_multiple_of(COLUMNS)
    }

    /// Bytes in one head's block of a page.
    pub fn block_bytes(&self) -> usize {
        self.format.layout().block_bytes(self)
    }

    /// Bytes in a page.
    pub fn page_bytes(&self) -> usize {
        // An odd number of blocks keeps one head's blocks of successive pages out of the same cache sets.
        let blocks = self.layers * self.heads;
        self.block_bytes() * if blocks >= 64 { blocks | 1 } else { blocks }
    }

    /// Bytes in an exported token.
    pub fn token_bytes(&self) -> usize {
        let layout = self.format.layout();
        self.layers
            * self.heads
            * self.stored_sides().iter().map(|&side| layout.record_bytes(self, side)).sum::<usize>()
    }

    /// A token's keys and values, in the order in which they are exported.
    fn records(&self) -> Vec<Record> {
        let block_bytes = self.block_bytes();
        let mut records = Vec::new();
        let mut start = 0;
        for layer in 0..self.layers {
            for &side in self.stored_sides() {
                let record_bytes = self.format.layout().record_bytes(self, side);
                for block in layer * self.heads..(layer + 1) * self.heads {
                    let block = block * block_bytes..(block + 1) * block_bytes;
                    records.push(Record { side, block, exported: start..start + record_bytes });
                    start += record_bytes;
                }
            }
        }
        records
    }

    /// Appends exported tokens of this shape to `out`, as a cache of `format` would export them.
    pub fn convert(&self, tokens: &[u8], format: CacheFormat, out: &mut Vec<u8>) {
        let target = Shape { format, ..*self };
        let isa = Isa::best();
        // Each record passes through the first token of this block, which has room for either format.
        let mut block = vec![0_u32; self.block_bytes().max(target.block_bytes()) / 4];
        let block: &mut [u8] = bytemuck::cast_slice_mut(&mut block);
        let mut head = vec![0.0; self.key_width.max(self.value_width)];
        let records = Vec::from_iter(self.records().into_iter().zip(target.records()));
        for token in tokens.chunks_exact(self.token_bytes()) {
            let converted = append_zeros(out, target.token_bytes());
            for (from, to) in &records {
                let head = &mut head[..self.width(from.side)];
                self.format.layout().import(self, block, from.side, 0, &token[from.exported.clone()]);
                self.format.layout().read(isa, self, block, from.side, 0, head);
                format.layout().write(isa, &target, block, to.side, 0, head);
                format.layout().export(&target, block, to.side, 0, &mut converted[to.exported.clone()]);
            }
        }
    }
}

/// Returns the new bytes.
fn append_zeros(bytes: &mut Vec<u8>, len: usize) -> &mut [u8] {
    let start = bytes.len();
    bytes.resize(start + len, 0);
    &mut bytes[start..]
}

/// The KV pages of some layers that are alike.
pub struct PagePool {
    pub(super) shape: Shape,
    pub(super) rotation: Rotation,
    mappings: Vec<Buffer>,
    pages_per_mapping: usize,
    page_bytes: usize,
}

impl PagePool {
    /// An empty pool.
    ///
    /// # Panics
    /// If a head is wider than [`MAX_WIDTH`], or narrower than its rotation.
    pub fn new(shape: Shape, rotation: Rotation) -> PagePool {
        assert!(
            shape.key_width.max(shape.value_width) <= MAX_WIDTH && 2 * rotation.frequencies.len() <= shape.key_width
        );
        assert!(!shape.latent || (shape.format == CacheFormat::F16 && shape.value_width <= shape.key_width));
        let page_bytes = shape.page_bytes();
        PagePool {
            shape,
            rotation,
            mappings: Vec::new(),
            pages_per_mapping: (MAPPING_BYTES / page_bytes).max(1),
            page_bytes,
        }
    }

    /// Makes pages `0..pages` usable.
    pub fn grow(&mut self, pages: usize) -> io::Result<()> {
        while self.mappings.len() * self.pages_per_mapping < pages {
            self.mappings.push(Buffer::new(self.pages_per_mapping * self.page_bytes)?);
        }
        Ok(())
    }

    /// A page's bytes, as the kernels lay them out.
    pub fn page(&self, page: u32) -> &[u8] {
        let page = page as usize;
        &self.mappings[page / self.pages_per_mapping][page % self.pages_per_mapping * self.page_bytes..]
            [..self.page_bytes]
    }

    /// The same, to write.
    pub fn page_mut(&mut self, page: u32) -> &mut [u8] {
        let page = page as usize;
        &mut self.mappings[page / self.pages_per_mapping][page % self.pages_per_mapping * self.page_bytes..]
            [..self.page_bytes]
    }

    /// Where a page starts. It stays there as long as the pool does.
    pub(super) fn address(&mut self, page: u32) -> *mut u8 {
        self.page_mut(page).as_mut_ptr()
    }

    /// Copies `len` tokens between two places, each a page and an offset, and rotates their keys by `shift` positions.
    pub fn copy(&mut self, from: (u32, usize), to: (u32, usize), len: usize, shift: isize) {
        let (from_page, from_token) = from;
        let (to_page, to_token) = to;
        assert!(from_token.max(to_token) + len <= PAGE_TOKENS);
        if len == PAGE_TOKENS && shift == 0 {
            let whole = self.page(from_page).to_vec();
            return self.page_mut(to_page).copy_from_slice(&whole);
        }
        let shape = self.shape;
        let layout = shape.format.layout();
        let tokens = from_token..from_token + len;
        let cos_sin = self.rotation.cos_sin(shift);
        // The two pages may be the same, so each block goes through a copy. It is made of words, for their alignment.
        let mut block = vec![0_u32; shape.block_bytes() / 4];
        let block: &mut [u8] = bytemuck::cast_slice_mut(&mut block);
        for index in 0..shape.layers * shape.heads {
            let bytes = index * block.len()..(index + 1) * block.len();
            block.copy_from_slice(&self.page(from_page)[bytes.clone()]);
            if shift != 0 {
                layout.rotate(&shape, block, tokens.clone(), &self.rotation, &cos_sin);
            }
            layout.copy(&shape, block, tokens.clone(), &mut self.page_mut(to_page)[bytes], to_token);
        }
    }

    /// Appends a page's first `len` tokens to `out`.
    pub fn export(&self, page: u32, len: usize, out: &mut Vec<u8>) {
        let shape = &self.shape;
        let page = self.page(page);
        let tokens = append_zeros(out, len * shape.token_bytes());
        for Record { side, block, exported } in shape.records() {
            for (token, bytes) in tokens.chunks_exact_mut(shape.token_bytes()).enumerate() {
                shape.format.layout().export(shape, &page[block.clone()], side, token, &mut bytes[exported.clone()]);
            }
        }
    }

    /// The reverse of [`PagePool::export`]. A number that is not finite becomes 0.
    pub fn import(&mut self, page: u32, tokens: &[u8]) {
        let shape = self.shape;
        let page = self.page_mut(page);
        for Record { side, block, exported } in shape.records() {
            for (token, bytes) in tokens.chunks_exact(shape.token_bytes()).take(PAGE_TOKENS).enumerate() {
                shape.format.layout().import(&shape, &mut page[block.clone()], side, token, &bytes[exported.clone()]);
            }
        }
    }
}
