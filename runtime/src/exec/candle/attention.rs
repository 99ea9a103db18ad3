//! RoPE and attention, from Candle's general ops.

use std::ops::Range;

use candle_core::{D, Device, Result, Tensor};
use tallow_kernels::grid::axis_of;
use tallow_kernels::ops::{AttentionSequence, DISTANCES, MAX_DISTANCE, ScoreBias};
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

/// Where a token is for RoPE, and which of LongRoPE's frequencies it takes.
#[derive(Clone, Copy)]
pub(super) struct RotatedAt {
    pub position: [f64; 3],
    pub long_rope: bool,
}

impl Rotation {
    pub fn new(rope: &Rope, tokens: &[RotatedAt], device: &Device) -> Result<Rotation> {
        let count = tokens.len();
        let mut cos = Vec::new();
        let mut sin = Vec::new();
        for &RotatedAt { position, long_rope } in tokens {
            let frequencies = if long_rope { rope.long_frequencies() } else { &rope.frequencies };
            for (pair, &frequency) in frequencies.iter().enumerate() {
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
    bias: Option<ScoreBias<Tensor>>,
) -> Result<Tensor> {
    let sliding_window = pages.kind.sliding_window;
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
        let visible_to = |query: usize| oldest_visible(query)..sequence.horizon(query);
        for first in (sequence.position..end).step_by(QUERY_TILE) {
            let tile = first..end.min(first + QUERY_TILE);
            let tokens = tile.len();
            // These are the positions that at least one query of the tile attends to.
            let span = visible_to(first).start..visible_to(tile.end - 1).end;
            let in_span = |x: &Tensor| x.narrow(1, span.start - start, span.len());
            let mut mask = Vec::new();
            for query in tile.clone() {
                let visible = visible_to(query);
                mask.extend(span.clone().map(|key| if visible.contains(&key) { 0.0 } else { f32::NEG_INFINITY }));
            }
            let mask = Tensor::from_vec(mask, (tokens, 1, span.len()), queries.device())?;

            let scores = by_head(&queries.narrow(0, row, tokens)?, heads.key_width)?.matmul(&in_span(&keys)?.t()?)?;
            let mut scores = scores.reshape((heads.count, tokens, (), span.len()))?.broadcast_add(&mask)?;
            if let Some(bias) = &bias {
                scores = with_bias(&scores, bias, tile, span.clone())?;
            }
            let scores = scores.flatten(1, 2)?;
            // The softmax is divided by its sum only after the product with the values.
            let weights = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
            let of_keys = weights.narrow(D::Minus1, 0, span.len())?.contiguous()?;
            let mixed = of_keys.matmul(&in_span(&values)?)?.broadcast_div(&weights.sum_keepdim(D::Minus1)?)?;
            outputs.push(mixed.reshape((heads.count, tokens, ()))?.transpose(0, 1)?.flatten_from(1)?);
            row += tokens;
        }
    }
    Tensor::cat(&outputs, 0)?.contiguous()
}

/// `scores` are `[KV head][query][head of its group][key]`, for these positions. A sink follows the keys.
fn with_bias(scores: &Tensor, bias: &ScoreBias<Tensor>, queries: Range<usize>, keys: Range<usize>) -> Result<Tensor> {
    let (heads, tokens, group, _) = scores.dims4()?;
    match bias {
        ScoreBias::Sinks(sinks) => {
            let sinks = sinks.reshape((heads, 1, group, 1))?.broadcast_as((heads, tokens, group, 1))?;
            Tensor::cat(&[scores, &sinks.contiguous()?], 3)
        }
        ScoreBias::Distances(tables) => {
            let entry = |query: usize, key: usize| (key + MAX_DISTANCE).saturating_sub(query).min(DISTANCES - 1) as u32;
            let entries = queries.flat_map(|query| keys.clone().map(move |key| entry(query, key)));
            let tables = tables.reshape(((), DISTANCES))?;
            let biases = tables.index_select(&Tensor::from_iter(entries, scores.device())?, 1)?;
            scores + biases.reshape((heads, group, tokens, ()))?.transpose(1, 2)?
        }
    }
}
