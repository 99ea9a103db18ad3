//! The launches of `recurrent.cu`. `states` is those of all streams, and `offset` a layer's place in each.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::ops::{THREADS, check};
use super::{Launch, Launcher};
use crate::ops::{Delta, Gates, RecurrentSequence};

/// A batch, as the recurrent kernels read it.
pub struct RecurrentBatch {
    words: Tensor,
    count: usize,
    tokens: usize,
    last_state: usize,
}

impl RecurrentBatch {
    /// Uploads it.
    pub fn new(sequences: &[RecurrentSequence], device: &Device) -> Result<RecurrentBatch> {
        let words = sequences.iter().flat_map(|sequence| {
            [sequence.state, sequence.state >> 32, sequence.token, sequence.len, sequence.fresh.into()]
        });
        let most = |end: fn(&RecurrentSequence) -> usize| sequences.iter().map(end).max().unwrap_or(0);
        Ok(RecurrentBatch {
            words: Tensor::from_iter(words.map(|word| word as u32), device)?,
            count: sequences.len(),
            tokens: most(|sequence| sequence.token + sequence.len),
            last_state: most(|sequence| sequence.state),
        })
    }
}

impl Launcher {
    /// SiLU of a causal convolution of each channel. `weights` is `[channel][taps]`, with the newest input's last.
    pub fn convolve(
        &self,
        x: &Tensor,
        weights: &Tensor,
        (states, offset): (&Tensor, usize),
        sequences: &RecurrentBatch,
    ) -> Result<Tensor> {
        let (channels, taps) = weights.dims2()?;
        [
            (x, sequences.tokens * channels),
            (weights, taps),
            (states, sequences.last_state + offset + (taps - 1) * channels),
        ]
        .into_iter()
        .try_for_each(|(tensor, len)| check(tensor, DType::F32, len))?;
        let (out, grid) = (x.zeros_like()?, [channels.div_ceil(THREADS), sequences.count, 1]);
        let (inputs, numbers) =
            (&[states, &sequences.words, x, weights], &[offset, channels, taps].map(|number| number as u32));
        self.launch_with_state(
            &out,
            Launch { kernel: "convolve", grid, threads: THREADS, shared_bytes: 0, inputs, numbers },
        )?;
        Ok(out)
    }

    /// The gated delta rule: see [`Delta`].
    pub fn delta(
        &self,
        shape: Delta,
        x: &Tensor,
        gates: Gates<&Tensor>,
        (states, offset): (&Tensor, usize),
        sequences: &RecurrentBatch,
    ) -> Result<Tensor> {
        let (Delta { key_heads, heads, key_width, value_width, tiled, .. }, tokens) = (shape, sequences.tokens);
        let (Gates { forget, strength, rate, bias }, decays) = (gates, heads * shape.decays());
        if !shape.is_supported() {
            bail!("the kernels do not take {shape:?}");
        }
        let rows = [(x, tokens * shape.input_len()), (forget, tokens * decays), (strength, tokens * heads)];
        let others = [(rate, heads), (bias, decays), (states, sequences.last_state + offset + shape.state_len())];
        rows.into_iter().chain(others).try_for_each(|(tensor, len)| check(tensor, DType::F32, len))?;
        let out = Tensor::zeros((tokens, heads * value_width), DType::F32, x.device())?;
        let (grid, shared_bytes) = (
            [value_width / Delta::COLUMNS, heads, sequences.count],
            4 * Delta::COLUMNS * key_width.next_multiple_of(4),
        );
        let inputs = &[states, &sequences.words, x, forget, strength, rate, bias];
        let numbers = &[offset, key_heads, key_width, tiled.into(), shape.decays()].map(|number| number as u32);
        self.launch_with_state(
            &out,
            Launch { kernel: "delta", grid, threads: THREADS, shared_bytes, inputs, numbers },
        )?;
        Ok(out)
    }
}
