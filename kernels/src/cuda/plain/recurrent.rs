//! The recurrent kernels, over Candle tensors.
//!
//! In each, `states` holds the states of all streams, and `offset` is where the layer's part starts in a state.

use candle_core::{DType, Device, Result, Tensor};

use super::checked;
use crate::cuda::recurrent::{self, States};
use crate::cuda::{Description, Gpu, Span, Value};
use crate::ops::{Delta, Gates, RecurrentSequence};

/// A batch, as the recurrent kernels read it.
pub struct RecurrentBatch {
    sequences: Span,
    tokens: usize,
    /// Where the last of their states starts, in floats.
    last_state: usize,
}

impl RecurrentBatch {
    /// Uploads a batch of `sequences`.
    pub fn new(sequences: &[RecurrentSequence], device: &Device) -> Result<RecurrentBatch> {
        let mut description = Description::default();
        recurrent::describe(sequences.iter().copied(), 0, &mut description);
        Ok(RecurrentBatch {
            sequences: Span::of(&Tensor::new(description.bytes(), device)?)?,
            tokens: sequences.iter().map(|sequence| sequence.token + sequence.len).max().unwrap_or(0),
            last_state: sequences.iter().flat_map(RecurrentSequence::written_states).max().unwrap_or(0),
        })
    }

    fn value(&self, tensor: &Tensor, width: usize) -> Result<Value> {
        Ok(Value {
            floats: checked(tensor, DType::F32, self.tokens * width)?,
            prepared: None,
            rows: self.tokens,
            width,
        })
    }

    /// `len` is that of the layer's part of a state.
    fn states(&self, states: &Tensor, offset: usize, len: usize) -> Result<States> {
        let all = checked(states, DType::F32, self.last_state + offset + len)?;
        Ok(States { all, offset, sequences: self.sequences.clone() })
    }
}

impl Gpu {
    /// See [`recurrent::convolve`].
    pub fn convolve(
        &self,
        x: &Tensor,
        weights: &Tensor,
        (states, offset): (&Tensor, usize),
        batch: &RecurrentBatch,
    ) -> Result<Tensor> {
        let (channels, taps) = weights.dims2()?;
        let weights = checked(weights, DType::F32, channels * taps)?;
        let states = batch.states(states, offset, (taps - 1) * channels)?;
        let out = x.zeros_like()?;
        self.launch(&recurrent::convolve(&batch.value(x, channels)?, &weights, states, &batch.value(&out, channels)?))?;
        Ok(out)
    }

    /// The gated delta rule: see [`Delta`].
    pub fn delta(
        &self,
        shape: Delta,
        x: &Tensor,
        gates: Gates<&Tensor>,
        (states, offset): (&Tensor, usize),
        batch: &RecurrentBatch,
    ) -> Result<Tensor> {
        let floats = |tensor: &Tensor| checked(tensor, DType::F32, tensor.elem_count());
        let gates = Gates {
            forget: floats(gates.forget)?,
            strength: floats(gates.strength)?,
            rate: floats(gates.rate)?,
            bias: floats(gates.bias)?,
        };
        let states = batch.states(states, offset, shape.state_len())?;
        let width = shape.heads * shape.value_width;
        let out = Tensor::zeros((batch.tokens, width), DType::F32, x.device())?;
        let x = batch.value(x, shape.input_len())?;
        self.launch(&recurrent::delta(shape, &x, gates, states, &batch.value(&out, width)?))?;
        Ok(out)
    }
}
