//! RoPE and causal attention, from Candle's general ops.

use candle_core::{D, Device, Result, Tensor};
use tallow_kernels::grid::axis_of;
use tallow_kernels::ops::AttentionSequence;
use tallow_models::graph::{Pairing, Rope};

use super::pages::TensorPool;

/// Tokens that attend at a time, which bounds the matrix of scores.
const QUERY_TILE: usize = 64;

/// RoPE's cosines and sines at some positions, shaped `[position][1][pair]` to broadcast over the heads.
pub(super) struct Rotation {
    pairing: Pairing,
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: impl Iterator<Item = [f64; 3]> + Clone, device: &Device) -> Result<Rotation> {
        let count = positions.clone().count();
        let mut cos = Vec::new();
        let mut sin = Vec::new();
        for position in positions {
            for (pair, &frequency) in rope.frequencies.iter().enumerate() {
                let (sine, cosine) = libm::sincos(position[axis_of(&rope.axes, pair)] * f64::from(frequency));
                cos.push(cosine as f32);
                sin.push(sine as f32);
            }
        }
        let shaped = |values: Vec<f32>| Tensor::from_vec(values, (count, 1, rope.frequencies.len()), device);
        Ok(Rotation { pairing: rope.pairing, cos: shaped(cos)?, sin: shaped(sin)? })
    }

    /// Applies RoPE to each head in each row of `x`, at that row's position. A single position serves for all rows.
    /// Elements of a head beyond the rotated pairs stay as they are.
    pub fn apply(&self, x: &Tensor, head_width: usize) -> Result<Tensor> {
        let rows = x.dim(0)?;
        let pairs = self.cos.dim(2)?;
        if pairs == 0 {
            return Ok(x.clone());
        }
        let heads = x.reshape((rows, (), head_width))?;
        let rotary = heads.narrow(2, 0, 2 * pairs)?;
        let (paired, axis) = match self.pairing {
            Pairing::Halves => (rotary.reshape((rows, (), 2, pairs))?, 2),
            Pairing::Adjacent => (rotary.reshape((rows, (), pairs, 2))?, 3),
        };
        let a = paired.get_on_dim(axis, 0)?;
        let b = paired.get_on_dim(axis, 1)?;
        let first = (a.broadcast_mul(&self.cos)? - b.broadcast_mul(&self.sin)?)?;
        let second = (a.broadcast_mul(&self.sin)? + b.broadcast_mul(&self.cos)?)?;
        let mut rotated = Tensor::stack(&[first, second], axis)?.flatten_from(2)?;
        if 2 * pairs < head_width {
            rotated = Tensor::cat(&[rotated, heads.narrow(2, 2 * pairs, head_width - 2 * pairs)?], 2)?;
        }
        rotated.flatten_from(1)?.contiguous()
    }
}

/// Attends from each row of `queries`, already rotated and scaled, to its own stream's pages.
pub(super) fn attend(
    pages: &TensorPool,
    layer: usize,
    sequences: &[AttentionSequence],
    queries: &Tensor,
    sliding_window: Option<usize>,
) -> Result<Tensor> {
    let heads = &pages.heads;
    let oldest_visible =
        |position: usize| sliding_window.map_or(0, |sliding_window| (position + 1).saturating_sub(sliding_window));
    // Regroups `[token][head, width]` as `[KV head][token, query of its group][width]`.
    let by_head = |x: &Tensor, width: usize| {
        x.reshape((x.dim(0)?, heads.count, ()))?.transpose(0, 1)?.contiguous()?.reshape((heads.count, (), width))
    };
    let mut outputs = Vec::new();
    let mut row = 0;
    for sequence in sequences {
        let start = oldest_visible(sequence.position);
        let end = sequence.position + sequence.len;
        let (keys, values) = pages.gather(layer, sequence.pages, start..end)?;
        let keys = by_head(&keys, heads.key_width)?;
        let values = by_head(&values, heads.value_width)?;
        let visible_to = |query: usize| oldest_visible(query)..if sequence.bidirectional { end } else { query + 1 };
        for first in (sequence.position..end).step_by(QUERY_TILE) {
            let tile = first..end.min(first + QUERY_TILE);
            let tokens = tile.len();
            // These are the positions that at least one query of the tile attends to.
            let span = visible_to(first).start..visible_to(tile.end - 1).end;
            let in_span = |x: &Tensor| x.narrow(1, span.start - start, span.len());
            let mut mask = Vec::new();
            for query in tile {
                let visible = visible_to(query);
                mask.extend(span.clone().map(|key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
            }
            let mask = Tensor::from_vec(mask, (tokens, 1, span.len()), queries.device())?;

            let scores = by_head(&queries.narrow(0, row, tokens)?, heads.key_width)?.matmul(&in_span(&keys)?.t()?)?;
            let scores = scores.reshape((heads.count, tokens, (), span.len()))?.broadcast_add(&mask)?.flatten(1, 2)?;
            // The softmax is divided by its sum only after the product with the values.
            let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
            let mixed = weights.matmul(&in_span(&values)?)?.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
            outputs.push(mixed.reshape((heads.count, tokens, ()))?.transpose(0, 1)?.flatten_from(1)?);
            row += tokens;
        }
    }
    Tensor::cat(&outputs, 0)?.contiguous()
}
