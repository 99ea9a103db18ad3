//! The convolution and the delta rule from Candle's general ops, a token at a time. `tallow_kernels` gives the formulas
//! and the layouts of their states.

use candle_core::{D, Result, Tensor};
use tallow_kernels::ops::RecurrentSequence;
use tallow_models::graph::{Delta, Gates};

/// Calls `advance` with each sequence and its state, stores the next state, and joins the outputs. `advance` returns
/// the outputs and then the next state. This layer's part of a state is the `len` floats from `offset` on.
fn for_each_sequence(
    states: &Tensor,
    offset: usize,
    len: usize,
    sequences: &[RecurrentSequence],
    advance: impl Fn(&RecurrentSequence, Tensor) -> Result<(Tensor, Tensor)>,
) -> Result<Tensor> {
    let mut outputs = Vec::new();
    for sequence in sequences {
        let mut state = states.narrow(0, sequence.state + offset, len)?;
        if sequence.fresh {
            state = state.zeros_like()?;
        }
        let mut done = 0;
        while done < sequence.len {
            // A token that has a snapshot goes alone.
            let snapshot = sequence.snapshot_after(done);
            let tokens = if snapshot.is_some() { 1 } else { sequence.len - done };
            let part = RecurrentSequence { token: sequence.token + done, len: tokens, ..*sequence };
            let (out, next_state) = advance(&part, state)?;
            state = next_state.flatten_all()?.contiguous()?;
            if let Some(snapshot) = snapshot {
                states.slice_set(&state, 0, snapshot + offset)?;
            }
            outputs.push(out);
            done += tokens;
        }
        states.slice_set(&state, 0, sequence.state + offset)?;
    }
    Tensor::cat(&outputs, 0)
}

/// A causal convolution of each channel, followed by SiLU. Its state is the last `taps - 1` inputs.
pub(super) fn convolve(
    x: &Tensor,
    weights: &Tensor,
    states: &Tensor,
    offset: usize,
    sequences: &[RecurrentSequence],
) -> Result<Tensor> {
    let (channels, taps) = weights.dims2()?;
    for_each_sequence(states, offset, (taps - 1) * channels, sequences, |sequence, state| {
        let earlier = state.reshape((taps - 1, channels))?;
        let current = x.narrow(0, sequence.token, sequence.len)?;
        let inputs = Tensor::cat(&[earlier, current], 0)?;
        let term = |tap| inputs.narrow(0, tap, sequence.len)?.broadcast_mul(&weights.get_on_dim(1, tap)?);
        let mut sum = term(0)?;
        for tap in 1..taps {
            sum = (sum + term(tap)?)?;
        }
        let out = sum.silu()?;
        let next_state = inputs.narrow(0, sequence.len, taps - 1)?;
        Ok((out, next_state))
    })
}

/// The gated delta rule. A row of `x` has a token's queries, then its keys, then its values.
pub(super) fn delta(
    shape: Delta,
    x: &Tensor,
    gates: Gates<&Tensor>,
    states: &Tensor,
    offset: usize,
    sequences: &[RecurrentSequence],
) -> Result<Tensor> {
    let Delta { key_heads, heads, key_width, value_width, .. } = shape;
    let tokens = x.dim(0)?;
    let keys_len = key_heads * key_width;
    // Everything is shaped to broadcast over a state: `[token][head][block][element of a key][element of a value]`.
    let key_head_of = Tensor::from_iter((0..heads).map(|head| shape.key_head(head) as u32), x.device())?;
    // Takes the queries or keys from column `start` on, scales each to a length of 1, and gives each head its own.
    let normalized = |start: usize| {
        let all = x.narrow(1, start, keys_len)?.reshape((tokens, key_heads, key_width))?;
        let all = all.broadcast_div(&(all.sqr()?.sum_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?;
        all.index_select(&key_head_of, 1)?.reshape((tokens, heads, 1, key_width, 1))
    };
    let queries = (normalized(0)? / (key_width as f64).sqrt())?;
    let keys = normalized(keys_len)?;
    let values = x.narrow(1, 2 * keys_len, heads * value_width)?.reshape((tokens, heads, (), 1, Delta::COLUMNS))?;

    let forget = gates.forget.broadcast_add(gates.bias)?;
    let forget = softplus(&forget)?.reshape((tokens, heads, 1, (), 1))?;
    let decays = forget.broadcast_mul(&gates.rate.reshape((heads, 1, 1, 1))?)?.exp()?;
    let strengths = candle_nn::ops::sigmoid(gates.strength)?.reshape((tokens, heads, 1, 1, 1))?;

    for_each_sequence(states, offset, shape.state_len(), sequences, |sequence, state| {
        let mut state = state.reshape((heads, (), key_width, Delta::COLUMNS))?;
        let mut outputs = Vec::new();
        for token in sequence.token..sequence.token + sequence.len {
            let key = keys.get(token)?;
            let decayed = state.broadcast_mul(&decays.get(token)?)?;
            // The state is corrected by how far the value that it recalls for this key is from the token's value.
            let error = (values.get(token)? - decayed.broadcast_mul(&key)?.sum_keepdim(2)?)?;
            state = (decayed + key.broadcast_mul(&error.broadcast_mul(&strengths.get(token)?)?)?)?;
            outputs.push(state.broadcast_mul(&queries.get(token)?)?.sum(2)?.flatten_all()?);
        }
        Ok((Tensor::stack(&outputs, 0)?, state))
    })
}

/// `ln(1 + e^x)`, computed as `max(x, 0) + ln(1 + e^-|x|)` so that it cannot overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?
}
