//! A mixture of experts as gather, matmul and scatter. The scores come to the host, which groups the tokens.

use bytemuck::Zeroable;
use candle_core::quantized::QMatMul;
use candle_core::{Module, Result, Tensor};
use tallow_kernels::cpu::matmul::Pair;
use tallow_models::graph::{Activation, Routing};

pub(super) fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu(),
        Activation::ExactGelu => x.gelu_erf(),
        Activation::Sigmoid => candle_nn::ops::sigmoid(x),
    }
}

/// Each of `[gate, up, down]` has a matrix for each expert.
pub(super) fn mix(
    x: &Tensor,
    scores: &Tensor,
    [gate, up, down]: [&[QMatMul]; 3],
    activation: Activation,
    routing: Routing,
    [biases, gains]: [Option<Vec<f32>>; 2],
) -> Result<Tensor> {
    let (mut groups, mut pairs) = (vec![(Vec::new(), Vec::new()); routing.count], vec![Pair::zeroed(); routing.used]);
    for (token, scores) in (0u32..).zip(scores.to_vec2::<f32>()?) {
        routing.choose(&scores, biases.as_deref(), gains.as_deref(), &mut pairs);
        for pair in &pairs {
            let (tokens, shares) = &mut groups[pair.expert as usize];
            tokens.push(token);
            shares.push(pair.share);
        }
    }
    let mut out = x.zeros_like()?;
    for (expert, (tokens, shares)) in groups.into_iter().enumerate().filter(|(_, group)| !group.0.is_empty()) {
        let (tokens, shares) = (Tensor::new(tokens, x.device())?, Tensor::new(shares, x.device())?.unsqueeze(1)?);
        let x = x.index_select(&tokens, 0)?;
        let inner = (activate(&gate[expert].forward(&x)?, activation)? * up[expert].forward(&x)?)?;
        out = out.index_add(&tokens, &down[expert].forward(&inner)?.broadcast_mul(&shares)?, 0)?;
    }
    Ok(out)
}
