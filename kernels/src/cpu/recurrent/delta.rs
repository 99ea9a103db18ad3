//! The gated delta rule. [`Delta`] has its formulas and the layout of its state.
//!
//! A *block* of the state is 32 elements of one head's values. It depends on no other, and stays in the first-level
//! cache while tokens pass.

use super::super::isa::{LANES, Simd, vectorized};
use super::super::math::load_some;
use super::super::memory::{Disjoint, at, at_mut};
use super::super::{Kernels, Team};
use super::States;
use crate::ops::{Delta, Gates};

const COLUMNS: usize = Delta::COLUMNS;

/// Tokens that are prepared at a time.
const PREPARED_TOKENS: usize = 32;

impl Delta {
    /// Writes `[decay][k][k × decay][q × decay][q · k, sigmoid(strength)]` of one head of one token.
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, x: &[f32], gates: &Gates<&[f32]>, [token, head]: [usize; 2], out: &mut [f32]) {
        let (width, index, decays) = (self.key_width, token * self.heads + head, self.decays());
        let query = &x[token * self.input_len() + self.key_head(head) * width..];
        let (query, key) = (&query[..width], &query[self.key_heads * width..][..width]);
        let [mut queries, mut keys, mut both] = [simd.splat(0.0); 3];
        for (query, key) in query.chunks(LANES).zip(key.chunks(LANES)) {
            let (query, key) = (load_some(simd, query, 0.0), load_some(simd, key, 0.0));
            (queries, keys, both) =
                (simd.fma(query, query, queries), simd.fma(key, key, keys), simd.fma(query, key, both));
        }
        let query_scale = 1.0 / ((simd.sum(queries) + 1e-6) * width as f32).sqrt();
        let key_scale = 1.0 / (simd.sum(keys) + 1e-6).sqrt();
        let (decay, out) = out.split_at_mut(width);
        let forget = gates.forget[index * decays..][..decays].iter().zip(&gates.bias[head * decays..]);
        for (decay, (forget, bias)) in decay.iter_mut().zip(forget) {
            let sum = forget + bias;
            *decay = (gates.rate[head] * if sum > 20.0 { sum } else { sum.exp().ln_1p() }).exp();
        }
        let first = decay[0];
        decay[decays..].fill(first);
        let (unit, out) = out.split_at_mut(width);
        let (faded, out) = out.split_at_mut(width);
        let (asking, out) = out.split_at_mut(width);
        for element in 0..width {
            unit[element] = key[element] * key_scale;
            faded[element] = unit[element] * decay[element];
            asking[element] = query[element] * query_scale * decay[element];
        }
        (out[0], out[1]) = (simd.sum(both) * query_scale * key_scale, 1.0 / (1.0 + (-gates.strength[index]).exp()));
    }
}

/// One token through one block. The output comes of the old state, so that one pass gives both sums.
#[inline(always)]
fn advance<S: Simd>(simd: S, block: &mut [[f32; COLUMNS]], prepared: &[f32], value: &[f32; COLUMNS], out: &mut [f32]) {
    let width = block.len();
    let [decay, key, faded, asking] = [0, 1, 2, 3].map(|part| &prepared[part * width..][..width]);
    let (overlap, strength) = (simd.splat(prepared[4 * width]), simd.splat(prepared[4 * width + 1]));
    let [mut known, mut found, mut change] = [[simd.splat(0.0); 2]; 3];
    for ((row, &faded), &asking) in block.iter().zip(faded).zip(asking) {
        for half in 0..2 {
            let state = simd.load(at(row, half * LANES));
            known[half] = simd.fma(state, simd.splat(faded), known[half]);
            found[half] = simd.fma(state, simd.splat(asking), found[half]);
        }
    }
    for half in 0..2 {
        change[half] = simd.mul(simd.sub(simd.load(at(value, half * LANES)), known[half]), strength);
        simd.store(simd.fma(change[half], overlap, found[half]), at_mut(out, half * LANES));
    }
    for ((row, &decay), &key) in block.iter_mut().zip(decay).zip(key) {
        for (half, &change) in change.iter().enumerate() {
            let kept = simd.mul(simd.load(at(row, half * LANES)), simd.splat(decay));
            simd.store(simd.fma(change, simd.splat(key), kept), at_mut(row, half * LANES));
        }
    }
}

impl Kernels {
    /// Writes every head's output for each token, and moves the states on.
    pub fn delta(&self, team: &Team, shape: Delta, x: &[f32], gates: Gates<&[f32]>, states: States, out: &mut [f32]) {
        assert!(shape.is_supported());
        let Delta { key_heads, heads, key_width, value_width, .. } = shape;
        let ((states, sequences), out, pitch) =
            (states.share(shape.state_len()), Disjoint::new(out), 4 * key_width + LANES);
        team.run_with_scratch(sequences.len() * heads, |task, scratch| {
            let (sequence, head, len) = (sequences[task / heads], task % heads, key_width * value_width);
            // SAFETY: this head of this sequence's state and tokens is this task's.
            let state = unsafe { states.part(sequence.state + head * len, len) };
            if sequence.fresh {
                state.fill(0.0);
            }
            for first in (0..sequence.len).step_by(PREPARED_TOKENS) {
                let tokens = sequence.token + first..sequence.token + sequence.len.min(first + PREPARED_TOKENS);
                vectorized!(self.isa, |simd| {
                    for (token, prepared) in tokens.clone().zip(scratch.chunks_exact_mut(pitch)) {
                        shape.prepare(simd, x, &gates, [token, head], prepared);
                    }
                    for (index, block) in state.as_chunks_mut().0.chunks_exact_mut(key_width).enumerate() {
                        let column = head * value_width + index * COLUMNS;
                        for (token, prepared) in tokens.clone().zip(scratch.chunks_exact(pitch)) {
                            let value = at(x, token * shape.input_len() + 2 * key_heads * key_width + column);
                            // SAFETY: as above.
                            let out = unsafe { out.part(token * heads * value_width + column, COLUMNS) };
                            advance(simd, block, prepared, value, out);
                        }
                    }
                });
            }
        });
    }
}
