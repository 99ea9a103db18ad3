//! RoPE and causal attention, from Candle's general ops.

use candle_core::{D, Device, Result, Tensor};
use tallow_kernels::ops::AttentionSequence;
use tallow_models::graph::{Pairing, Rope};

use super::pages::TensorPool;

/// Tokens that attend at a time, which bounds the matrix of scores.
const QUERY_TILE: usize = 64;

/// The angles of some positions, shaped `[position][1][pair]` to spread over the heads.
pub(super) struct Rotation {
    pairing: Pairing,
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    pub fn new(rope: &Rope, positions: impl Iterator<Item = f64> + Clone, device: &Device) -> Result<Rotation> {
        let count = positions.clone().count();
        let angles = positions.flat_map(|at| rope.frequencies.iter().map(move |&frequency| at * f64::from(frequency)));
        let (sin, cos) = angles.map(f64::sin_cos).map(|(sin, cos)| (sin as f32, cos as f32)).unzip();
        let shaped = |values: Vec<f32>| Tensor::from_vec(values, (count, 1, rope.frequencies.len()), device);
        Ok(Rotation { pairing: rope.pairing, cos: shaped(cos)?, sin: shaped(sin)? })
    }

    /// Turns each head in each row of `x` by that row's position, or by the only one.
    pub fn turn(&self, x: &Tensor, head_width: usize) -> Result<Tensor> {
        let (rows, pairs) = (x.dim(0)?, self.cos.dim(2)?);
        if pairs == 0 {
            return Ok(x.clone());
        }
        let heads = x.reshape((rows, (), head_width))?;
        let turning = heads.narrow(2, 0, 2 * pairs)?;
        let (paired, axis) = match self.pairing {
            Pairing::Halves => (turning.reshape((rows, (), 2, pairs))?, 2),
            Pairing::Adjacent => (turning.reshape((rows, (), pairs, 2))?, 3),
        };
        let (a, b) = (paired.get_on_dim(axis, 0)?, paired.get_on_dim(axis, 1)?);
        let first = (a.broadcast_mul(&self.cos)? - b.broadcast_mul(&self.sin)?)?;
        let second = (a.broadcast_mul(&self.sin)? + b.broadcast_mul(&self.cos)?)?;
        let mut turned = Tensor::stack(&[first, second], axis)?.flatten_from(2)?;
        if 2 * pairs < head_width {
            turned = Tensor::cat(&[turned, heads.narrow(2, 2 * pairs, head_width - 2 * pairs)?], 2)?;
        }
        turned.flatten_from(1)?.contiguous()
    }
}

/// Attends from each row of `queries`, already turned and scaled, to its own stream's pages.
pub(super) fn attend(
    pages: &TensorPool,
    layer: usize,
    sequences: &[AttentionSequence],
    queries: &Tensor,
    sliding_window: Option<usize>,
) -> Result<Tensor> {
    let shape = &pages.heads;
    let oldest_seen =
        |position: usize| sliding_window.map_or(0, |sliding_window| (position + 1).saturating_sub(sliding_window));
    // `[token][head, width]` as `[KV head][token, query of its group][width]`.
    let by_head = |x: &Tensor, width: usize| {
        x.reshape((x.dim(0)?, shape.count, ()))?.transpose(0, 1)?.contiguous()?.reshape((shape.count, (), width))
    };
    let (mut outputs, mut row) = (Vec::new(), 0);
    for sequence in sequences {
        let (start, end) = (oldest_seen(sequence.position), sequence.position + sequence.len);
        let (keys, values) = pages.gather(layer, sequence.pages, start..end)?;
        let (keys, values) = (by_head(&keys, shape.key_width)?, by_head(&values, shape.value_width)?);
        for first in (sequence.position..end).step_by(QUERY_TILE) {
            let tile = first..end.min(first + QUERY_TILE);
            let (tokens, seen) = (tile.len(), oldest_seen(first)..if sequence.bidirectional { end } else { tile.end });
            let in_sight = |x: &Tensor| x.narrow(1, seen.start - start, seen.len());
            let mask = tile.flat_map(|query| {
                let visible = oldest_seen(query)..=if sequence.bidirectional { end } else { query };
                seen.clone().map(move |key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY })
            });
            let mask = Tensor::from_iter(mask, queries.device())?.reshape((tokens, 1, seen.len()))?;

            let scores = by_head(&queries.narrow(0, row, tokens)?, shape.key_width)?.matmul(&in_sight(&keys)?.t()?)?;
            let scores = scores.reshape((shape.count, tokens, (), seen.len()))?.broadcast_add(&mask)?.flatten(1, 2)?;
            let shares = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
            let mixed = shares.matmul(&in_sight(&values)?)?.broadcast_div(&shares.sum_keepdim(D::Minus1)?)?;
            outputs.push(mixed.reshape((shape.count, tokens, ()))?.transpose(0, 1)?.flatten_from(1)?);
            row += tokens;
        }
    }
    Tensor::cat(&outputs, 0)?.contiguous()
}
