//! A block of signed bytes, with one scale for each key and one for each value.
//!
//! ```text
//! keys           [4 elements at a time][32 tokens][4 elements]
//! key biases     [32 tokens]   i32
//! key scales     [32 tokens]   f32
//! value scales   [32 tokens]   f32
//! values         [32 elements at a time][4 tokens at a time][32 elements][4 tokens]
//! ```
//!
//! Each word holds four codes that one dot product sums over, so a lane is a token among the keys and an element among
//! the values. A key is stored after the [Hadamard transform](super::super::hadamard), padded to a multiple of 16
//! elements. Its bias is `−128 × Σ codes`, which takes back the 128 that makes a query's codes unsigned.
//!
//! An exported record is the codes in order, and then the scale, little-endian.

use std::ops::Range;

use super::super::super::Isa;
use super::super::super::fma::COLUMNS;
use super::super::super::isa::{LANES, Simd, vectorized};
use super::super::super::memory::{at, at_mut};
use super::super::{MAX_WIDTH, PAGE_TOKENS, Rotation, Shape, hadamard};
use super::float16::load_clamped;
use super::{BlockLayout, CacheFormat, Side};

/// Bytes in a row of 32 words.
pub(in super::super) const ROW_BYTES: usize = 4 * PAGE_TOKENS;

/// Bytes in the values of 32 elements.
pub(in super::super) const VALUE_GROUP_BYTES: usize = COLUMNS * PAGE_TOKENS;

/// A vector whose elements are all smaller than this rounds to zeros, since the reciprocal could overflow.
pub(in super::super) const TINY: f32 = 1e-30;

/// Where each part of a block starts, in bytes. The keys start at 0.
#[derive(Clone, Copy)]
pub(in super::super) struct Offsets {
    pub key_biases: usize,
    pub key_scales: usize,
    pub value_scales: usize,
    pub values: usize,
}

impl Offsets {
    #[inline(always)]
    pub fn of(shape: &Shape) -> Offsets {
        let key_biases = code_count(shape, Side::Key) * PAGE_TOKENS;
        Offsets {
            key_biases,
            key_scales: key_biases + ROW_BYTES,
            value_scales: key_biases + 2 * ROW_BYTES,
            values: key_biases + 3 * ROW_BYTES,
        }
    }

    #[inline(always)]
    fn code(&self, side: Side, token: usize, element: usize) -> usize {
        match side {
            Side::Key => element / 4 * ROW_BYTES + token * 4 + element % 4,
            Side::Value => {
                let group = self.values + element / COLUMNS * VALUE_GROUP_BYTES;
                group + token / 4 * ROW_BYTES + element % COLUMNS * 4 + token % 4
            }
        }
    }

    fn scale(&self, side: Side, token: usize) -> usize {
        match side {
            Side::Key => self.key_scales + 4 * token,
            Side::Value => self.value_scales + 4 * token,
        }
    }
}

/// Codes in a key or a value.
#[inline(always)]
pub(in super::super) fn code_count(shape: &Shape, side: Side) -> usize {
    match side {
        Side::Key => shape.key_width.next_multiple_of(LANES),
        Side::Value => shape.value_width,
    }
}

/// The greatest absolute value, or [`TINY`] if that is more. It is NaN if the last vector is all NaN.
#[inline(always)]
pub(in super::super) fn magnitude<S: Simd>(simd: S, vectors: &[[f32; LANES]]) -> f32 {
    let mut greatest = simd.splat(TINY);
    for vector in vectors {
        let absolute = simd.with_bits(simd.and(simd.bits(simd.load(vector)), simd.splat_word(i32::MAX)));
        greatest = simd.max(greatest, absolute);
    }
    simd.greatest(greatest)
}

/// Writes the codes of a key or a value, and returns its scale.
#[inline(always)]
fn quantize<S: Simd>(simd: S, side: Side, head: &[f32], codes: &mut [u8; MAX_WIDTH]) -> f32 {
    let mut vectors = [[0.0; LANES]; MAX_WIDTH / LANES];
    let vectors = &mut vectors[..head.len().div_ceil(LANES)];
    for (vector, elements) in vectors.iter_mut().zip(head.chunks(LANES)) {
        simd.store(load_clamped(simd, elements), vector);
    }
    if side == Side::Key {
        hadamard::transform(simd, vectors);
    }
    let magnitude = magnitude(simd, vectors);
    let factor = simd.splat(127.0 / magnitude);
    for (vector, codes) in vectors.iter().zip(codes.as_chunks_mut().0) {
        simd.store_bytes(simd.round(simd.mul(simd.load(vector), factor)), codes);
    }
    if magnitude > TINY { magnitude / 127.0 } else { 0.0 }
}

/// Puts a token's codes and scale in their places.
fn scatter(shape: &Shape, block: &mut [u8], side: Side, token: usize, codes: &[u8], scale: f32) {
    let offsets = Offsets::of(shape);
    *at_mut(block, offsets.scale(side, token)) = scale.to_le_bytes();
    match side {
        Side::Key => {
            for (word, codes) in codes.as_chunks::<4>().0.iter().enumerate() {
                *at_mut(block, offsets.code(side, token, 4 * word)) = *codes;
            }
            let sum: i32 = codes.iter().map(|&code| i32::from(code as i8)).sum();
            *at_mut(block, offsets.key_biases + 4 * token) = (-128 * sum).to_le_bytes();
        }
        Side::Value => {
            for (element, &code) in codes.iter().enumerate() {
                block[offsets.code(side, token, element)] = code;
            }
        }
    }
}

/// The reverse of [`scatter`]. Returns the scale.
fn gather(shape: &Shape, block: &[u8], side: Side, token: usize, codes: &mut [u8]) -> f32 {
    let offsets = Offsets::of(shape);
    for (element, code) in codes.iter_mut().enumerate() {
        *code = block[offsets.code(side, token, element)];
    }
    f32::from_le_bytes(*at(block, offsets.scale(side, token)))
}

pub(super) struct Int8;

impl BlockLayout for Int8 {
    fn block_bytes(&self, shape: &Shape) -> usize {
        Offsets::of(shape).values + shape.padded_value_width() * PAGE_TOKENS
    }

    fn record_bytes(&self, shape: &Shape, side: Side) -> usize {
        code_count(shape, side) + size_of::<f32>()
    }

    fn write(&self, isa: Isa, shape: &Shape, block: &mut [u8], side: Side, token: usize, head: &[f32]) {
        let mut codes = [0; MAX_WIDTH];
        let scale = vectorized!(isa, |simd| quantize(simd, side, head, &mut codes));
        scatter(shape, block, side, token, &codes[..code_count(shape, side)], scale);
    }

    fn read(&self, isa: Isa, shape: &Shape, block: &[u8], side: Side, token: usize, head: &mut [f32]) {
        let len = code_count(shape, side);
        let codes = &mut [0; MAX_WIDTH][..len];
        let mut scale = gather(shape, block, side, token, codes);
        let elements = &mut [0.0; MAX_WIDTH][..len];
        for (element, &code) in elements.iter_mut().zip(&*codes) {
            *element = f32::from(code as i8);
        }
        if side == Side::Key {
            let vectors = elements.as_chunks_mut().0;
            vectorized!(isa, |simd| hadamard::transform(simd, vectors));
            scale /= hadamard::order(vectors.len()) as f32;
        }
        for (value, element) in head.iter_mut().zip(&*elements) {
            *value = element * scale;
        }
    }

    fn export(&self, shape: &Shape, block: &[u8], side: Side, token: usize, record: &mut [u8]) {
        let (codes, scale) = record.split_at_mut(code_count(shape, side));
        scale.copy_from_slice(&gather(shape, block, side, token, codes).to_le_bytes());
    }

    fn import(&self, shape: &Shape, block: &mut [u8], side: Side, token: usize, record: &[u8]) {
        let (codes, scale) = record.split_at(code_count(shape, side));
        let scale = f32::from_le_bytes(*at(scale, 0));
        let scale = CacheFormat::usable_scale(scale);
        scatter(shape, block, side, token, codes, scale);
    }

    fn copy(&self, shape: &Shape, source: &[u8], tokens: Range<usize>, target: &mut [u8], first: usize) {
        let offsets = Offsets::of(shape);
        // All that comes before the values is rows with a word for each token.
        for row in (0..offsets.values).step_by(ROW_BYTES) {
            let words = &source[row + 4 * tokens.start..row + 4 * tokens.end];
            target[row + 4 * first..][..words.len()].copy_from_slice(words);
        }
        for (from, to) in tokens.zip(first..) {
            for element in 0..shape.value_width {
                target[offsets.code(Side::Value, to, element)] = source[offsets.code(Side::Value, from, element)];
            }
        }
    }

    fn rotate(&self, shape: &Shape, block: &mut [u8], tokens: Range<usize>, rotation: &Rotation, cos_sin: &[f32]) {
        let isa = Isa::best();
        let key = &mut [0.0; MAX_WIDTH][..shape.key_width];
        for token in tokens {
            self.read(isa, shape, block, Side::Key, token, key);
            rotation.apply(key, cos_sin);
            self.write(isa, shape, block, Side::Key, token, key);
        }
    }
}
