//! A delay by one token. Its state is the last input.

use super::super::Kernels;
use super::States;

impl Kernels {
    /// Gives each token the row of the token before it, or zeros if it is its stream's first, and updates the states.
    pub fn delay(&self, x: &[f32], width: usize, states: States, out: &mut [f32]) {
        let States { all, offset, sequences } = states;
        for sequence in sequences {
            let own = sequence.token * width..(sequence.token + sequence.len) * width;
            let x = &x[own.clone()];
            let (first, later) = out[own].split_at_mut(width);
            if sequence.fresh {
                first.fill(0.0);
            } else {
                first.copy_from_slice(&all[sequence.state + offset..][..width]);
            }
            later.copy_from_slice(&x[..later.len()]);
            for (token, row) in x.chunks_exact(width).enumerate() {
                let is_last = token + 1 == sequence.len;
                for state in sequence.snapshot_after(token).into_iter().chain(is_last.then_some(sequence.state)) {
                    all[state + offset..][..width].copy_from_slice(row);
                }
            }
        }
    }
}
