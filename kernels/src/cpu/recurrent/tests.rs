//! Each kernel, on every instruction set and in any chunks, against its formula in `f64`.

use super::super::testing::{assert_close, bits, on_every_isa, values};
use super::super::{Kernels, Team};
use super::*;
use crate::ops::{Delta, Gates, MAX_SNAPSHOTS};

const TOKENS: usize = 40;

pub const SHAPES: [Delta; 3] = [
    Delta { key_heads: 2, heads: 4, key_width: 24, value_width: 64, tiled: false, fine: false },
    Delta { key_heads: 2, heads: 6, key_width: 128, value_width: 32, tiled: true, fine: false },
    Delta { key_heads: 2, heads: 2, key_width: 40, value_width: 160, tiled: false, fine: true },
];

/// A layer's input and gates for some tokens.
pub fn operands(shape: Delta, tokens: usize) -> (Vec<f32>, Gates<Vec<f32>>) {
    let heads = shape.heads;
    let decays = shape.heads * shape.decays();
    let forget = values(2, tokens * decays, 3.0);
    let strength = values(3, tokens * heads, 3.0);
    let bias = values(4, decays, 1.0);
    let rate = values(5, heads, 0.2).iter().map(|rate| rate - 0.21).collect();
    (values(1, tokens * shape.input_len(), 1.0), Gates { forget, strength, rate, bias })
}

/// What `op` gives one stream, having checked that chunks and snapshots change no bit. Its state starts as NaN, which must not count.
fn in_chunks(width: usize, state_len: usize, op: impl Fn(Kernels, &Team, States, &mut [f32])) -> Vec<f32> {
    let run = |chunk: usize| {
        on_every_isa(TOKENS * width, |kernels, team, out| {
            let all = &mut vec![f32::NAN; state_len + 12];
            for token in (0..TOKENS).step_by(chunk) {
                let len = chunk.min(TOKENS - token);
                let runs = &[RecurrentSequence { state: 5, token, len, fresh: token == 0, snapshots: [None; _] }];
                op(kernels, team, States { all, offset: 7, sequences: runs }, out);
            }
        })
    };
    let whole = run(TOKENS);
    assert!([1, 2, 7].iter().all(|&chunk| bits(&run(chunk)) == bits(&whole)));

    for kept in 1..=MAX_SNAPSHOTS {
        let resumed = on_every_isa(TOKENS * width, |kernels, team, out| {
            let all = &mut vec![f32::NAN; (1 + MAX_SNAPSHOTS) * state_len + 7];
            let snapshots = std::array::from_fn(|index| Some((1 + index) * state_len));
            let first = RecurrentSequence { state: 0, token: 0, len: 6, fresh: true, snapshots };
            let rest = RecurrentSequence {
                state: kept * state_len,
                token: kept,
                len: TOKENS - kept,
                fresh: false,
                snapshots: [None; _],
            };
            for sequence in [first, rest] {
                op(kernels, team, States { all, offset: 7, sequences: &[sequence] }, out);
            }
        });
        assert!(bits(&resumed) == bits(&whole), "from the snapshot after {kept} tokens");
    }
    whole
}

#[test]
fn the_convolution_matches_its_formula() {
    for (channels, taps) in [(530, 4), (7, 2)] {
        let x = values(1, TOKENS * channels, 2.0);
        let weights = values(2, channels * taps, 1.0);
        let out = in_chunks(channels, (taps - 1) * channels, |kernels, team, states, out| {
            kernels.convolve(team, &x, &weights, taps, states, out)
        });
        let expected = (0..x.len()).map(|at| {
            let inputs = x[..=at].iter().rev().step_by(channels);
            let sum: f64 =
                inputs.zip(weights[at % channels * taps..][..taps].iter().rev()).map(|(&x, &w)| f64::from(x * w)).sum();
            sum / (1.0 + (-sum).exp())
        });
        assert_close(&out, expected, 2e-6);
    }
}

#[test]
fn a_delay_gives_zeros_and_then_each_earlier_row() {
    let x = values(1, TOKENS * 5, 2.0);
    let out = in_chunks(5, 5, |kernels, _, states, out| kernels.delay(&x, 5, states, out));
    assert_eq!(out, [&[0.0; 5], &x[..x.len() - 5]].concat());
}

#[test]
fn the_delta_rule_matches_its_formula() {
    for shape @ Delta { key_heads, heads, key_width, value_width, .. } in SHAPES {
        let (x, Gates { forget, strength, rate, bias }) = operands(shape, TOKENS);
        let gates = Gates { forget: &forget[..], strength: &strength[..], rate: &rate[..], bias: &bias[..] };
        let out = in_chunks(heads * value_width, shape.state_len(), |kernels, team, states, out| {
            kernels.delta(team, shape, &x, gates, states, out)
        });
        let mut columns = vec![vec![0.0; key_width]; heads * value_width];
        let mut expected = Vec::new();
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        for (token, x) in x.chunks(shape.input_len()).enumerate() {
            let unit = |index: usize| {
                let own = Vec::from_iter(x[index * key_width..][..key_width].iter().map(|&x| f64::from(x)));
                Vec::from_iter(own.iter().map(|x| x / (dot(&own, &own) + 1e-6).sqrt()))
            };
            for (index, column) in columns.iter_mut().enumerate() {
                let head = index / value_width;
                let own = if shape.tiled { head % key_heads } else { head * key_heads / heads };
                let query = unit(own);
                let key = unit(key_heads + own);
                for (element, state) in column.iter_mut().enumerate() {
                    let at = if shape.fine { head * key_width + element } else { head };
                    *state *=
                        (1.0 + f64::from(forget[token * bias.len() + at] + bias[at]).exp()).powf(rate[head].into());
                }
                let error = f64::from(x[2 * key_heads * key_width + index]) - dot(&key, column);
                let change = error / (1.0 + f64::from(-strength[token * heads + head]).exp());
                column.iter_mut().zip(&key).for_each(|(state, key)| *state += key * change);
                expected.push(dot(&query, column) / (key_width as f64).sqrt());
            }
        }
        assert_close(&out, expected, 1e-6);
    }
}
