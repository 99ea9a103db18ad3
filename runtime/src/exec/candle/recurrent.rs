//! The convolution and the delta rule from Candle's general ops, a token at a time. `tallow_kernels` gives the formulas
//! and the layouts of their states.

use candle_core::{D, Result, Tensor};
use tallow_kernels::ops::RecurrentSequence;
use tallow_models::graph::{Delta, Gates};

/// Has `advance` take each sequence's state, and give its outputs and the next state.
fn by_sequence(
    (states, offset): (&Tensor, usize),
    len: usize,
    sequences: &[RecurrentSequence],
    advance: impl Fn(&RecurrentSequence, Tensor) -> Result<(Tensor, Tensor)>,
) -> Result<Tensor> {
    let mut outputs = Vec::new();
    for sequence in sequences {
        let state = states.narrow(0, sequence.state + offset, len)?;
        let (out, state) = advance(sequence, if sequence.fresh { state.zeros_like()? } else { state })?;
        states.slice_set(&state.flatten_all()?.contiguous()?, 0, sequence.state + offset)?;
        outputs.push(out);
    }
    Tensor::cat(&outputs, 0)
}

pub(super) fn convolve(
    x: &Tensor,
    weights: &Tensor,
    states: (&Tensor, usize),
    sequences: &[RecurrentSequence],
) -> Result<Tensor> {
    let (channels, taps) = weights.dims2()?;
    by_sequence(states, (taps - 1) * channels, sequences, |sequence, state| {
        let inputs =
            Tensor::cat(&[state.reshape((taps - 1, channels))?, x.narrow(0, sequence.token, sequence.len)?], 0)?;
        let term = |tap| inputs.narrow(0, tap, sequence.len)?.broadcast_mul(&weights.get_on_dim(1, tap)?);
        let sum = (1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?;
        Ok((sum.silu()?, inputs.narrow(0, sequence.len, taps - 1)?))
    })
}

pub(super) fn delta(
    shape: Delta,
    x: &Tensor,
    gates: Gates<&Tensor>,
    states: (&Tensor, usize),
    sequences: &[RecurrentSequence],
) -> Result<Tensor> {
    let (Delta { key_heads, heads, key_width, value_width, .. }, tokens) = (shape, x.dim(0)?);
    // Everything is shaped to spread over a state: `[token][head][block][element of a key][element of a value]`.
    let owners = Tensor::from_iter((0..heads).map(|head| shape.key_head(head) as u32), x.device())?;
    let unit = |index: usize| {
        let all = x
            .narrow(1, index * key_heads * key_width, key_heads * key_width)?
            .reshape((tokens, key_heads, key_width))?;
        let all = all.broadcast_div(&(all.sqr()?.sum_keepdim(D::Minus1)? + 1e-6)?.sqrt()?)?;
        all.index_select(&owners, 1)?.reshape((tokens, heads, 1, key_width, 1))
    };
    let (queries, keys) = ((unit(0)? / (key_width as f64).sqrt())?, unit(1)?);
    let values =
        x.narrow(1, 2 * key_heads * key_width, heads * value_width)?.reshape((tokens, heads, (), 1, Delta::COLUMNS))?;
    let sum = gates.forget.broadcast_add(gates.bias)?;
    let softplus = (sum.relu()? + (sum.abs()?.neg()?.exp()? + 1.0)?.log()?)?.reshape((tokens, heads, 1, (), 1))?;
    let decays = softplus.broadcast_mul(&gates.rate.reshape((heads, 1, 1, 1))?)?.exp()?;
    let strengths = candle_nn::ops::sigmoid(gates.strength)?.reshape((tokens, heads, 1, 1, 1))?;
    by_sequence(states, shape.state_len(), sequences, |sequence, state| {
        let (mut state, mut outputs) = (state.reshape((heads, (), key_width, Delta::COLUMNS))?, Vec::new());
        for token in sequence.token..sequence.token + sequence.len {
            let (key, faded) = (keys.get(token)?, state.broadcast_mul(&decays.get(token)?)?);
            let error = (values.get(token)? - faded.broadcast_mul(&key)?.sum_keepdim(2)?)?;
            state = (faded + key.broadcast_mul(&error.broadcast_mul(&strengths.get(token)?)?)?)?;
            outputs.push(state.broadcast_mul(&queries.get(token)?)?.sum(2)?.flatten_all()?);
        }
        Ok((Tensor::stack(&outputs, 0)?, state))
    })
}
