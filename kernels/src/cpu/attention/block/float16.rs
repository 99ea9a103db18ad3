//! A block of half-precision floats.
//!
//! ```text
//! keys     [element][32 tokens]
//! values   [32 elements at a time][32 tokens][32 elements]
//! ```
//!
//! Both are laid out as the weights of `fma.rs` are, so that attention is two small matmuls. An exported record is a
//! head's elements in order, little-endian.
//!
//! A latent block has only the keys. Attention turns their last elements into values as it goes.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::super::super::Isa;
use super::super::super::fma::COLUMNS;
use super::super::super::isa::{LANES, Simd, vectorized};
use super::super::super::math::load_some;
use super::super::super::memory::at_mut;
use super::super::{PAGE_TOKENS, Rotation, Shape};
use super::{BlockLayout, Side};

/// Numbers in 32 elements of a block's values.
pub(in super::super) const VALUE_GROUP: usize = PAGE_TOKENS * COLUMNS;

const LARGEST: f32 = f16::MAX.to_f32_const();

/// The index of one element of a token's key or value among a block's `f16` numbers.
#[inline(always)]
pub(in super::super) fn index_of(shape: &Shape, side: Side, token: usize, element: usize) -> usize {
    match side {
        Side::Key => element * PAGE_TOKENS + token,
        Side::Value if shape.latent => (shape.key_width - shape.value_width + element) * PAGE_TOKENS + token,
        Side::Value => {
            let group_start = element / COLUMNS * COLUMNS;
            (shape.key_width + group_start) * PAGE_TOKENS + token * COLUMNS + element % COLUMNS
        }
    }
}

/// The values of a latent block for 32 elements from `first` on, as any other block has them.
#[inline(always)]
pub(in super::super) fn latent_values<'a>(
    shape: &Shape,
    block: &[u16],
    first: usize,
    scratch: &'a mut [[u16; VALUE_GROUP]; 2],
) -> &'a [u16] {
    let keys = &block[index_of(shape, Side::Value, 0, first)..];
    let [a, b] = scratch;
    // Five perfect shuffles transpose 32 × 32 numbers, and each is a loop that compilers vectorize.
    if let Some(whole) = keys.first_chunk() {
        shuffle(whole, a);
    } else {
        b.fill(0);
        b[..keys.len()].copy_from_slice(keys);
        shuffle(b, a);
    }
    for _ in 0..2 {
        shuffle(a, b);
        shuffle(b, a);
    }
    a
}

/// Interleaves the two halves of `from`.
#[inline(always)]
fn shuffle(from: &[u16; VALUE_GROUP], to: &mut [u16; VALUE_GROUP]) {
    let (low, high) = from.split_at(VALUE_GROUP / 2);
    for (pair, (&low, &high)) in to.as_chunks_mut().0.iter_mut().zip(low.iter().zip(high)) {
        *pair = [low, high];
    }
}

/// Loads up to 16 values, clamped to the range of `f16`. NaN becomes the largest `f16`.
#[inline(always)]
pub(super) fn load_clamped<S: Simd>(simd: S, values: &[f32]) -> S::F {
    let at_most = simd.min(load_some(simd, values, 0.0), simd.splat(LARGEST));
    simd.max(at_most, simd.splat(-LARGEST))
}

#[inline(always)]
fn write_key<S: Simd>(simd: S, halves: &mut [u16], token: usize, key: &[f32]) {
    for (elements, rows) in key.chunks(LANES).zip(halves.chunks_mut(LANES * PAGE_TOKENS)) {
        let mut rounded = [0; LANES];
        simd.store_f16(load_clamped(simd, elements), &mut rounded);
        for (row, half) in rows.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(&rounded[..elements.len()]) {
            row[token] = *half;
        }
    }
}

#[inline(always)]
fn write_value<S: Simd>(simd: S, shape: &Shape, halves: &mut [u16], token: usize, value: &[f32]) {
    for (index, elements) in value.chunks(LANES).enumerate() {
        let start = index_of(shape, Side::Value, token, index * LANES);
        simd.store_f16(load_clamped(simd, elements), at_mut(halves, start));
    }
}

pub(super) struct Float16;

impl BlockLayout for Float16 {
    fn block_bytes(&self, shape: &Shape) -> usize {
        let value_width = if shape.latent { 0 } else { shape.padded_value_width() };
        (shape.key_width + value_width) * PAGE_TOKENS * size_of::<f16>()
    }

    fn record_bytes(&self, shape: &Shape, side: Side) -> usize {
        shape.width(side) * size_of::<f16>()
    }

    fn write(&self, isa: Isa, shape: &Shape, block: &mut [u8], side: Side, token: usize, head: &[f32]) {
        let halves = bytemuck::cast_slice_mut(block);
        match side {
            Side::Key => vectorized!(isa, |simd| write_key(simd, halves, token, head)),
            Side::Value => vectorized!(isa, |simd| write_value(simd, shape, halves, token, head)),
        }
    }

    fn read(&self, _: Isa, shape: &Shape, block: &[u8], side: Side, token: usize, head: &mut [f32]) {
        let halves: &[f16] = bytemuck::cast_slice(block);
        for (element, value) in head.iter_mut().enumerate() {
            *value = halves[index_of(shape, side, token, element)].to_f32();
        }
    }

    fn export(&self, shape: &Shape, block: &[u8], side: Side, token: usize, record: &mut [u8]) {
        let halves: &[f16] = bytemuck::cast_slice(block);
        for (element, bytes) in record.as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = halves[index_of(shape, side, token, element)].to_le_bytes();
        }
    }

    fn import(&self, shape: &Shape, block: &mut [u8], side: Side, token: usize, record: &[u8]) {
        let halves: &mut [f16] = bytemuck::cast_slice_mut(block);
        for (element, &bytes) in record.as_chunks().0.iter().enumerate() {
            let half = f16::from_le_bytes(bytes);
            halves[index_of(shape, side, token, element)] = if half.is_finite() { half } else { f16::ZERO };
        }
    }

    fn copy(&self, shape: &Shape, source: &[u8], tokens: Range<usize>, target: &mut [u8], first: usize) {
        let source: &[f16] = bytemuck::cast_slice(source);
        let target: &mut [f16] = bytemuck::cast_slice_mut(target);
        let mut copy_run = |side, element, len| {
            let from = index_of(shape, side, tokens.start, element);
            let to = index_of(shape, side, first, element);
            target[to..][..len].copy_from_slice(&source[from..][..len]);
        };
        for element in 0..shape.key_width {
            copy_run(Side::Key, element, tokens.len());
        }
        if shape.latent {
            return;
        }
        for element in (0..shape.value_width).step_by(COLUMNS) {
            copy_run(Side::Value, element, tokens.len() * COLUMNS);
        }
    }

    fn rotate(&self, shape: &Shape, block: &mut [u8], tokens: Range<usize>, rotation: &Rotation, cos_sin: &[f32]) {
        // Converting all the keys at once is several times as fast as converting an element at a time.
        let halves: &mut [f16] = &mut bytemuck::cast_slice_mut(block)[..shape.key_width * PAGE_TOKENS];
        let mut keys = halves.to_f32_vec();
        let mut key = vec![0.0; shape.key_width];
        for token in tokens {
            for (element, value) in key.iter_mut().enumerate() {
                *value = keys[index_of(shape, Side::Key, token, element)];
            }
            rotation.apply(&mut key, cos_sin);
            for (element, value) in key.iter().enumerate() {
                keys[index_of(shape, Side::Key, token, element)] = value.clamp(-LARGEST, LARGEST);
            }
        }
        halves.convert_from_f32_slice(&keys);
    }
}
