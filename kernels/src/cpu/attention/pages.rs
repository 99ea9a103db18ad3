//! The pool of KV pages.
//!
//! ```text
//! page    [layer][head] blocks
//! block   keys [element][32 tokens]   values [32 elements at a time][32 tokens][32 elements]    all f16
//! ```
//!
//! Both are laid out as the weights of the float tile, so that attention is two small matmuls.

use std::io;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::super::Buffer;
use super::super::fma::COLUMNS;
use super::super::isa::{LANES, Simd};
use super::super::math::load_some;
use super::super::memory::at_mut;
use super::Rotation;

/// Tokens in a page.
pub const PAGE_TOKENS: usize = COLUMNS;

/// The most elements in a head.
pub const MAX_WIDTH: usize = 576;

/// The pool grows by whole pages in mappings of about this size.
const SLAB_BYTES: usize = 64 << 20;

/// What the pages hold of each token.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Shape {
    pub layers: usize,
    pub heads: usize,
    pub key_width: usize,
    pub value_width: usize,
}

impl Shape {
    pub(super) fn padded_value_width(&self) -> usize {
        self.value_width.next_multiple_of(COLUMNS)
    }

    /// Elements in a block.
    pub(super) fn block_len(&self) -> usize {
        (self.key_width + self.padded_value_width()) * PAGE_TOKENS
    }

    /// Bytes in a page.
    pub fn page_bytes(&self) -> usize {
        // An odd number of blocks keeps one head's blocks of successive pages out of the same cache sets.
        let blocks = self.layers * self.heads;
        2 * self.block_len() * if blocks >= 64 { blocks | 1 } else { blocks }
    }

    /// Where in a block element `element` of a token's key is.
    pub fn key_at(&self, token: usize, element: usize) -> usize {
        element * PAGE_TOKENS + token
    }

    /// Where in a block element `element` of a token's value is.
    pub fn value_at(&self, token: usize, element: usize) -> usize {
        (self.key_width + element / COLUMNS * COLUMNS) * PAGE_TOKENS + token * COLUMNS + element % COLUMNS
    }

    /// Writes one head of one token. Whatever they are given, pages hold finite numbers, so that a zero weight always
    /// hides a key.
    #[inline(always)]
    pub(super) fn write<S: Simd>(&self, simd: S, block: &mut [u16], token: usize, key: &[f32], value: &[f32]) {
        #[inline(always)]
        fn round<S: Simd>(simd: S, values: &[f32], bits: &mut [u16; LANES]) {
            let most = f16::MAX.to_f32_const();
            simd.store_f16(simd.max(simd.min(load_some(simd, values, 0.0), simd.splat(most)), simd.splat(-most)), bits);
        }
        for (key, columns) in key.chunks(LANES).zip(block.chunks_mut(LANES * PAGE_TOKENS)) {
            let mut bits = [0; LANES];
            round(simd, key, &mut bits);
            for (column, bits) in columns.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(&bits[..key.len()]) {
                column[token] = *bits;
            }
        }
        for (index, value) in value.chunks(LANES).enumerate() {
            round(simd, value, at_mut(block, self.value_at(token, index * LANES)));
        }
    }

    /// Where in a page each element of a token is: by layer, every head's key and then every head's value.
    fn places(self, token: usize) -> impl Iterator<Item = usize> {
        (0..self.layers).flat_map(move |layer| {
            let blocks = (0..self.heads).map(move |head| (layer * self.heads + head) * self.block_len());
            let keys = move |block| (0..self.key_width).map(move |element| block + self.key_at(token, element));
            let values = move |block| (0..self.value_width).map(move |element| block + self.value_at(token, element));
            blocks.clone().flat_map(keys).chain(blocks.flat_map(values))
        })
    }
}

/// The KV pages of some layers that are alike.
pub struct Pages {
    pub(super) shape: Shape,
    pub(super) rotation: Rotation,
    slabs: Vec<Buffer>,
    per_slab: usize,
}

impl Pages {
    /// An empty pool.
    ///
    /// # Panics
    /// If a head is wider than [`MAX_WIDTH`], or narrower than its rotation.
    pub fn new(shape: Shape, rotation: Rotation) -> Pages {
        assert!(
            shape.key_width.max(shape.value_width) <= MAX_WIDTH && 2 * rotation.frequencies.len() <= shape.key_width
        );
        Pages { shape, rotation, slabs: Vec::new(), per_slab: (SLAB_BYTES / shape.page_bytes()).max(1) }
    }

    /// Makes pages `0..pages` usable.
    pub fn grow(&mut self, pages: usize) -> io::Result<()> {
        while self.slabs.len() * self.per_slab < pages {
            self.slabs.push(Buffer::new(self.per_slab * self.shape.page_bytes())?);
        }
        Ok(())
    }

    fn locate(&self, page: u32) -> (usize, std::ops::Range<usize>) {
        let (page, bytes) = (page as usize, self.shape.page_bytes());
        (page / self.per_slab, page % self.per_slab * bytes..(page % self.per_slab + 1) * bytes)
    }

    fn page(&self, page: u32) -> &[u16] {
        let (slab, range) = self.locate(page);
        bytemuck::cast_slice(&self.slabs[slab][range])
    }

    fn page_mut(&mut self, page: u32) -> &mut [u16] {
        let (slab, range) = self.locate(page);
        bytemuck::cast_slice_mut(&mut self.slabs[slab][range])
    }

    /// Where a page starts. It stays there as long as the pool does.
    pub(super) fn address(&mut self, page: u32) -> *mut u16 {
        self.page_mut(page).as_mut_ptr()
    }

    /// Copies `len` tokens between two places, each a page and an offset, and turns their keys by `shift` positions.
    pub fn copy(&mut self, from: (u32, usize), to: (u32, usize), len: usize, shift: isize) {
        assert!(from.1.max(to.1) + len <= PAGE_TOKENS);
        if len == PAGE_TOKENS && shift == 0 {
            let whole = self.page(from.0).to_vec();
            return self.page_mut(to.0).copy_from_slice(&whole);
        }
        let (shape, turns) = (self.shape, self.rotation.turns(shift));
        let (mut block, keys_len) = (vec![0; shape.block_len()], shape.key_width * PAGE_TOKENS);
        let (mut keys, mut key) = (vec![0.0; keys_len], vec![0.0; shape.key_width]);
        for index in 0..shape.layers * shape.heads {
            let start = index * shape.block_len();
            block.copy_from_slice(&self.page(from.0)[start..][..shape.block_len()]);
            if shift != 0 {
                let halves = bytemuck::cast_slice_mut::<u16, f16>(&mut block[..keys_len]);
                halves.convert_to_f32_slice(&mut keys);
                for token in from.1..from.1 + len {
                    key.iter_mut().zip(keys[token..].iter().step_by(PAGE_TOKENS)).for_each(|(to, from)| *to = *from);
                    self.rotation.apply(&mut key, &turns);
                    for (to, from) in keys[token..].iter_mut().step_by(PAGE_TOKENS).zip(&key) {
                        *to = from.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
                    }
                }
                halves.convert_from_f32_slice(&keys);
            }
            let target = &mut self.page_mut(to.0)[start..][..shape.block_len()];
            let ((keys, values), (to_keys, to_values)) = (block.split_at(keys_len), target.split_at_mut(keys_len));
            for (source, target, each) in [(keys, to_keys, 1), (values, to_values, COLUMNS)] {
                for (source, target) in source.chunks(each * PAGE_TOKENS).zip(target.chunks_mut(each * PAGE_TOKENS)) {
                    target[each * to.1..][..each * len].copy_from_slice(&source[each * from.1..][..each * len]);
                }
            }
        }
    }

    /// Appends a page's first `len` tokens: for each token and layer, every head's key and then every head's value,
    /// as little-endian f16.
    pub fn export(&self, page: u32, len: usize, out: &mut Vec<u8>) {
        let page = self.page(page);
        (0..len).flat_map(|token| self.shape.places(token)).for_each(|place| out.extend(page[place].to_le_bytes()));
    }

    /// The reverse of [`Pages::export`]. A number that is not finite becomes 0.
    pub fn import(&mut self, page: u32, bytes: &[u8]) {
        let shape = self.shape;
        let token_len = shape.layers * shape.heads * (shape.key_width + shape.value_width);
        let page = self.page_mut(page);
        for (token, halves) in bytes.as_chunks().0.chunks_exact(token_len).take(PAGE_TOKENS).enumerate() {
            shape.places(token).enumerate().for_each(|(index, place)| {
                let half = f16::from_le_bytes(halves[index]);
                page[place] = if half.is_finite() { half.to_bits() } else { 0 };
            });
        }
    }
}
