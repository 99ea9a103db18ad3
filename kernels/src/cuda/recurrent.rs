//! The launches of `recurrent.cu`. `states` is those of all streams, and `offset` a layer's place in each.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::ops::{THREADS, check};
use super::{Launch, Launcher};
use crate::cpu::recurrent::{Delta, Gates, Run};

/// A batch, as the recurrent kernels read it.
pub struct Runs {
    words: Tensor,
    count: usize,
    tokens: usize,
    last_state: usize,
}

impl Runs {
    /// Uploads it.
    pub fn new(runs: &[Run], device: &Device) -> Result<Runs> {
        let words = runs.iter().flat_map(|run| [run.state, run.state >> 32, run.token, run.len, run.fresh.into()]);
        let most = |end: fn(&Run) -> usize| runs.iter().map(end).max().unwrap_or(0);
        Ok(Runs {
            words: Tensor::from_iter(words.map(|word| word as u32), device)?,
            count: runs.len(),
            tokens: most(|run| run.token + run.len),
            last_state: most(|run| run.state),
        })
    }
}

impl Launcher {
    /// See [`Kernels::convolve`](crate::cpu::Kernels::convolve).
    pub fn convolve(
        &self,
        x: &Tensor,
        weights: &Tensor,
        (states, offset): (&Tensor, usize),
        runs: &Runs,
    ) -> Result<Tensor> {
        let (channels, taps) = weights.dims2()?;
        [(x, runs.tokens * channels), (weights, taps), (states, runs.last_state + offset + (taps - 1) * channels)]
            .into_iter()
            .try_for_each(|(tensor, len)| check(tensor, DType::F32, len))?;
        let (out, grid) = (x.zeros_like()?, [channels.div_ceil(THREADS), runs.count, 1]);
        let (inputs, numbers) =
            (&[states, &runs.words, x, weights], &[offset, channels, taps].map(|number| number as u32));
        self.launch_with_state(
            &out,
            Launch { kernel: "convolve", grid, threads: THREADS, shared_bytes: 0, inputs, numbers },
        )?;
        Ok(out)
    }

    /// See [`Kernels::delta`](crate::cpu::Kernels::delta).
    pub fn delta(
        &self,
        shape: Delta,
        x: &Tensor,
        gates: Gates<&Tensor>,
        (states, offset): (&Tensor, usize),
        runs: &Runs,
    ) -> Result<Tensor> {
        let (Delta { key_heads, heads, key_width, value_width, tiled, .. }, tokens) = (shape, runs.tokens);
        let (Gates { forget, strength, rate, bias }, decays) = (gates, heads * shape.decays());
        if !shape.is_supported() {
            bail!("the kernels do not take {shape:?}");
        }
        let rows = [(x, tokens * shape.input_len()), (forget, tokens * decays), (strength, tokens * heads)];
        let others = [(rate, heads), (bias, decays), (states, runs.last_state + offset + shape.state_len())];
        rows.into_iter().chain(others).try_for_each(|(tensor, len)| check(tensor, DType::F32, len))?;
        let out = Tensor::zeros((tokens, heads * value_width), DType::F32, x.device())?;
        let (grid, shared_bytes) =
            ([value_width / Delta::COLUMNS, heads, runs.count], 4 * Delta::COLUMNS * key_width.next_multiple_of(4));
        let inputs = &[states, &runs.words, x, forget, strength, rate, bias];
        let numbers = &[offset, key_heads, key_width, tiled.into(), shape.decays()].map(|number| number as u32);
        self.launch_with_state(
            &out,
            Launch { kernel: "delta", grid, threads: THREADS, shared_bytes, inputs, numbers },
        )?;
        Ok(out)
    }
}
