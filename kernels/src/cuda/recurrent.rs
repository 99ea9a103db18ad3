//! The launches of `recurrent.cu`.
//!
//! In each, `states` holds the states of all streams, and `offset` is where the layer's part starts in a state.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::ops::{THREADS, check};
use super::{Launch, Launcher};
use crate::ops::{Delta, Gates, RecurrentSequence};

/// A batch, as the recurrent kernels read it.
pub struct RecurrentBatch {
    words: Tensor,
    /// How many sequences it has.
    count: usize,
    tokens: usize,
    /// Where the last of their states starts, in floats.
    last_state: usize,
}

impl RecurrentBatch {
    /// Uploads a batch of `sequences`, each as the struct `Run` of `recurrent.cu`.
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
        check(x, DType::F32, sequences.tokens * channels)?;
        check(weights, DType::F32, taps)?;
        check(states, DType::F32, sequences.last_state + offset + (taps - 1) * channels)?;
        let out = x.zeros_like()?;
        let grid = [channels.div_ceil(THREADS), sequences.count, 1];
        let inputs = &[states, &sequences.words, x, weights];
        let numbers = &[offset, channels, taps].map(|number| number as u32);
        let launch = Launch { kernel: "convolve", grid, threads: THREADS, shared_bytes: 0, inputs, numbers };
        self.launch_with_state(&out, launch)?;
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
        let Delta { key_heads, heads, key_width, value_width, tiled, .. } = shape;
        let Gates { forget, strength, rate, bias } = gates;
        let tokens = sequences.tokens;
        let decays = heads * shape.decays();
        if !shape.is_supported() {
            bail!("the kernels do not take {shape:?}");
        }
        check(x, DType::F32, tokens * shape.input_len())?;
        check(forget, DType::F32, tokens * decays)?;
        check(strength, DType::F32, tokens * heads)?;
        check(rate, DType::F32, heads)?;
        check(bias, DType::F32, decays)?;
        check(states, DType::F32, sequences.last_state + offset + shape.state_len())?;
        let out = Tensor::zeros((tokens, heads * value_width), DType::F32, x.device())?;
        let grid = [value_width / Delta::COLUMNS, heads, sequences.count];
        let shared_bytes = 4 * Delta::COLUMNS * key_width.next_multiple_of(4);
        let inputs = &[states, &sequences.words, x, forget, strength, rate, bias];
        let numbers = &[offset, key_heads, key_width, tiled.into(), shape.decays()].map(|number| number as u32);
        let launch = Launch { kernel: "delta", grid, threads: THREADS, shared_bytes, inputs, numbers };
        self.launch_with_state(&out, launch)?;
        Ok(out)
    }
}
