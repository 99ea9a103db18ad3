//! A causal convolution of each channel alone, and SiLU. Its state is the last inputs, oldest first: `[taps − 1][channel]`.

use super::super::isa::{LANES, Simd, vectorized};
use super::super::math::{load_some, store_some};
use super::super::memory::{Disjoint, at};
use super::super::{Kernels, Team};
use super::States;
use crate::ops::{Activation, MAX_TAPS};

/// Channels in a task.
const TASK_CHANNELS: usize = 512;

impl Kernels {
    /// `weights` is `[channel][taps]`, with the newest input's last.
    pub fn convolve(&self, team: &Team, x: &[f32], weights: &[f32], taps: usize, states: States, out: &mut [f32]) {
        assert!((1..=MAX_TAPS).contains(&taps));
        let channels = weights.len() / taps;
        let ((states, sequences), out, parts) =
            (states.share((taps - 1) * channels), Disjoint::new(out), channels.div_ceil(TASK_CHANNELS));
        team.run_with_scratch(sequences.len() * parts, |task, scratch| {
            let (sequence, first) = (sequences[task / parts], task % parts * TASK_CHANNELS);
            let len = TASK_CHANNELS.min(channels - first);
            // `recent` is a ring, in which a sequence's token `t` finds its oldest input at `t % taps`.
            let (by_tap, recent) = scratch.as_chunks_mut::<TASK_CHANNELS>().0.split_at_mut(taps);
            for (channel, weights) in weights.chunks_exact(taps).skip(first).take(len).enumerate() {
                by_tap.iter_mut().zip(weights).for_each(|(tap, &weight)| tap[channel] = weight);
            }
            // SAFETY: these channels of this sequence's state and tokens are this task's.
            let kept = |tap: usize| unsafe { states.part(sequence.state + tap * channels + first, len) };
            for (tap, recent) in recent[..taps - 1].iter_mut().enumerate() {
                if sequence.fresh { recent.fill(0.0) } else { recent[..len].copy_from_slice(kept(tap)) }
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
            }
            (0..taps - 1).for_each(|tap| kept(tap).copy_from_slice(&recent[(sequence.len + tap) % taps][..len]));
        });
    }
}
