//! A depthwise causal convolution, followed by SiLU.
//!
//! Its state is the last inputs, oldest first: `[taps − 1][channel]`. An output sums from its oldest input on.

use super::super::isa::{LANES, Simd, vectorized};
use super::super::math::{load_some, store_some};
use super::super::memory::{Disjoint, at};
use super::super::{Kernels, Team};
use super::States;
use crate::ops::{Activation, MAX_TAPS};

/// Channels in a task.
const TASK_CHANNELS: usize = 512;

impl Kernels {
    /// Convolves each channel, and updates the states. `weights` is `[channel][taps]`, and the last tap multiplies the
    /// newest input.
    pub fn convolve(&self, team: &Team, x: &[f32], weights: &[f32], taps: usize, states: States, out: &mut [f32]) {
        assert!((1..=MAX_TAPS).contains(&taps));
        let channels = weights.len() / taps;
        let sequences = states.sequences;
        let states = states.share((taps - 1) * channels);
        let out = Disjoint::new(out);
        let parts = channels.div_ceil(TASK_CHANNELS);
        team.run_with_scratch(sequences.len() * parts, |task, scratch| {
            let sequence = sequences[task / parts];
            let first = task % parts * TASK_CHANNELS;
            let len = TASK_CHANNELS.min(channels - first);
            // `by_tap` is the weights, transposed. `recent` is a ring buffer of inputs, in which the sequence's token
            // `t` finds its oldest input at `t % taps`.
            let (by_tap, recent) = scratch.as_chunks_mut::<TASK_CHANNELS>().0.split_at_mut(taps);
            for (channel, weights) in weights.chunks_exact(taps).skip(first).take(len).enumerate() {
                by_tap.iter_mut().zip(weights).for_each(|(tap, &weight)| tap[channel] = weight);
            }
            // SAFETY: only this task has these channels of this sequence's states and tokens.
            let row_of = |state: usize, tap: usize| unsafe { states.part(state + tap * channels + first, len) };
            let save = |state: usize, recent: &[[f32; TASK_CHANNELS]], tokens: usize| {
                for tap in 0..taps - 1 {
                    row_of(state, tap).copy_from_slice(&recent[(tokens + tap) % taps][..len]);
                }
            };
            for (tap, recent) in recent[..taps - 1].iter_mut().enumerate() {
                if sequence.fresh {
                    recent.fill(0.0)
                } else {
                    recent[..len].copy_from_slice(row_of(sequence.state, tap))
                }
            }
            for token in 0..sequence.len {
                let place = (sequence.token + token) * channels + first;
                recent[(token + taps - 1) % taps][..len].copy_from_slice(&x[place..][..len]);
                // SAFETY: as above.
                let out = unsafe { out.part(place, len) };
                let (newer, older) = recent[..taps].split_at(token % taps);
                vectorized!(self.isa, |simd| {
                    for (lanes, out) in out.chunks_mut(LANES).enumerate() {
                        let mut sum = simd.splat(0.0);
                        for (weights, inputs) in by_tap.iter().zip(older.iter().chain(newer)) {
                            let inputs = load_some(simd, &inputs[lanes * LANES..len], 0.0);
                            sum = simd.fma(simd.load(at(weights, lanes * LANES)), inputs, sum);
                        }
                        store_some(simd, Activation::Silu.apply(simd, sum), out);
                    }
                });
                if let Some(snapshot) = sequence.snapshot_after(token) {
                    save(snapshot, recent, token + 1);
                }
            }
            save(sequence.state, recent, sequence.len);
        });
    }
}
