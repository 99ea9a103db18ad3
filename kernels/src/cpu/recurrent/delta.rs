//! The gated delta rule. [`Delta`] has its formulas and the layout of its state.
//!
//! A *block* of the state is 32 elements of one head's values, by all the elements of its key. It depends on no other
//! block, and stays in the first-level cache while tokens pass.
//!
//! A token takes two passes over a block. The first gets both sums from the old state `S`, each in the order of the
//! key's elements, and the second updates it:
//!
//! ```text
//! change = (v − (k × decay)ᵀS) × sigmoid(strength)
//! out    = (q × decay)ᵀS + (q · k) × change
//! S      = decay × S + k ⊗ change
//! ```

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
    /// Writes what all the blocks of one head need of one token. With `q` and `k` normalized, that is
    /// `[decay][k][k × decay][q × decay][q · k, sigmoid(strength)]`.
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, x: &[f32], gates: &Gates<&[f32]>, token: usize, head: usize, out: &mut [f32]) {
        let width = self.key_width;
        let decays = self.decays();
        let index = token * self.heads + head;
        let from_query = &x[token * self.input_len() + self.key_head(head) * width..];
        let query = &from_query[..width];
        let key = &from_query[self.key_heads * width..][..width];

        let mut query_squares = simd.splat(0.0);
        let mut key_squares = simd.splat(0.0);
        let mut query_dot_key = simd.splat(0.0);
        for (query, key) in query.chunks(LANES).zip(key.chunks(LANES)) {
            let query = load_some(simd, query, 0.0);
            let key = load_some(simd, key, 0.0);
            query_squares = simd.fma(query, query, query_squares);
            key_squares = simd.fma(key, key, key_squares);
            query_dot_key = simd.fma(query, key, query_dot_key);
        }
        let query_scale = 1.0 / ((simd.sum(query_squares) + 1e-6) * width as f32).sqrt();
        let key_scale = 1.0 / (simd.sum(key_squares) + 1e-6).sqrt();

        let (decay, out) = out.split_at_mut(width);
        let forget = gates.forget[index * decays..][..decays].iter().zip(&gates.bias[head * decays..]);
        for (decay, (forget, bias)) in decay.iter_mut().zip(forget) {
            let sum = forget + bias;
            let softplus = if sum > 20.0 { sum } else { libm::log1pf(libm::expf(sum)) };
            *decay = libm::expf(gates.rate[head] * softplus);
        }
        // If the head has only one decay, every element of the key gets it.
        let first = decay[0];
        decay[decays..].fill(first);

        let (unit_key, out) = out.split_at_mut(width);
        let (decayed_key, out) = out.split_at_mut(width);
        let (decayed_query, out) = out.split_at_mut(width);
        for element in 0..width {
            unit_key[element] = key[element] * key_scale;
            decayed_key[element] = unit_key[element] * decay[element];
            decayed_query[element] = query[element] * query_scale * decay[element];
        }
        out[0] = simd.sum(query_dot_key) * query_scale * key_scale;
        out[1] = crate::ops::sigmoid(gates.strength[index]);
    }
}

/// Takes one token through one block: writes its 32 outputs, and updates the block.
#[inline(always)]
fn advance<S: Simd>(simd: S, block: &mut [[f32; COLUMNS]], prepared: &[f32], value: &[f32; COLUMNS], out: &mut [f32]) {
    let width = block.len();
    let [decay, key, decayed_key, decayed_query] = [0, 1, 2, 3].map(|part| &prepared[part * width..][..width]);
    let query_dot_key = simd.splat(prepared[4 * width]);
    let strength = simd.splat(prepared[4 * width + 1]);

    let mut key_dot_state = [simd.splat(0.0); 2];
    let mut query_dot_state = [simd.splat(0.0); 2];
    for ((row, &decayed_key), &decayed_query) in block.iter().zip(decayed_key).zip(decayed_query) {
        for half in 0..2 {
            let state = simd.load(at(row, half * LANES));
            key_dot_state[half] = simd.fma(state, simd.splat(decayed_key), key_dot_state[half]);
            query_dot_state[half] = simd.fma(state, simd.splat(decayed_query), query_dot_state[half]);
        }
    }
    let mut change = [simd.splat(0.0); 2];
    for half in 0..2 {
        change[half] = simd.mul(simd.sub(simd.load(at(value, half * LANES)), key_dot_state[half]), strength);
        simd.store(simd.fma(change[half], query_dot_key, query_dot_state[half]), at_mut(out, half * LANES));
    }
    for ((row, &decay), &key) in block.iter_mut().zip(decay).zip(key) {
        for (half, &change) in change.iter().enumerate() {
            let kept = simd.mul(simd.load(at(row, half * LANES)), simd.splat(decay));
            simd.store(simd.fma(change, simd.splat(key), kept), at_mut(row, half * LANES));
        }
    }
}

impl Kernels {
    /// Writes every head's output for each token, and updates the states.
    pub fn delta(&self, team: &Team, shape: Delta, x: &[f32], gates: Gates<&[f32]>, states: States, out: &mut [f32]) {
        assert!(shape.is_supported());
        let Delta { key_heads, heads, key_width, value_width, .. } = shape;
        let sequences = states.sequences;
        let states = states.share(shape.state_len());
        let out = Disjoint::new(out);
        // Floats from one prepared token to the next.
        let pitch = 4 * key_width + LANES;
        team.run_with_scratch(sequences.len() * heads, |task, scratch| {
            let sequence = sequences[task / heads];
            let head = task % heads;
            let len = key_width * value_width;
            // SAFETY: only this task has this head of this sequence's states and tokens.
            let state = unsafe { states.part(sequence.state + head * len, len) };
            if sequence.fresh {
                state.fill(0.0);
            }
            for first in (0..sequence.len).step_by(PREPARED_TOKENS) {
                let tokens = sequence.token + first..sequence.token + sequence.len.min(first + PREPARED_TOKENS);
                vectorized!(self.isa, |simd| {
                    for (token, prepared) in tokens.clone().zip(scratch.chunks_exact_mut(pitch)) {
                        shape.prepare(simd, x, &gates, token, head, prepared);
                    }
                    for (index, block) in state.as_chunks_mut().0.chunks_exact_mut(key_width).enumerate() {
                        let column = head * value_width + index * COLUMNS;
                        for (token, prepared) in tokens.clone().zip(scratch.chunks_exact(pitch)) {
                            let value = at(x, token * shape.input_len() + 2 * key_heads * key_width + column);
                            // SAFETY: as above.
                            let out = unsafe { out.part(token * heads * value_width + column, COLUMNS) };
                            advance(simd, block, prepared, value, out);
                            if let Some(snapshot) = sequence.snapshot_after(token - sequence.token) {
                                let start = snapshot + head * len + index * key_width * COLUMNS;
                                // SAFETY: as above.
                                let copy = unsafe { states.part(start, key_width * COLUMNS) };
                                copy.copy_from_slice(block.as_flattened());
                            }
                        }
                    }
                });
            }
        });
    }
}
