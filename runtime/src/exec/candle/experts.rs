//! A mixture of experts as gather, matmul and scatter. The scores come to the host, which groups the tokens.

use candle_core::quantized::QMatMul;
use candle_core::{Module, Result, Tensor};
use tallow_kernels::ops::ExpertChoice;
use tallow_models::graph::{Activation, Routing};

pub(super) fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu(),
        Activation::ExactGelu => x.gelu_erf(),
        Activation::Sigmoid => candle_nn::ops::sigmoid(x),
    }
}

/// The weights of one layer's experts. `gate`, `up` and `down` have a matrix for each expert.
pub(super) struct Experts<'a> {
    pub gate: &'a [QMatMul],
    pub up: &'a [QMatMul],
    pub down: &'a [QMatMul],
    /// The router's biases and gains, as [`Routing::choose`] takes them.
    pub biases: Option<Vec<f32>>,
    pub gains: Option<Vec<f32>>,
}

/// For each row of `x`, the weighted sum of the experts that its row of `scores` chooses.
pub(super) fn mixture_of_experts(
    x: &Tensor,
    scores: &Tensor,
    experts: Experts,
    activation: Activation,
    routing: Routing,
) -> Result<Tensor> {
    let Experts { gate, up, down, biases, gains } = experts;
    let mut groups = vec![Group::default(); routing.count];
    let mut choices = vec![ExpertChoice::default(); routing.used];
    for (token, scores) in (0u32..).zip(scores.to_vec2::<f32>()?) {
        routing.choose(&scores, biases.as_deref(), gains.as_deref(), &mut choices);
        for choice in &choices {
            let group = &mut groups[choice.expert as usize];
            group.tokens.push(token);
            group.weights.push(choice.weight);
        }
    }
    let mut out = x.zeros_like()?;
    for (expert, group) in groups.into_iter().enumerate().filter(|(_, group)| !group.tokens.is_empty()) {
        let tokens = Tensor::new(group.tokens, x.device())?;
        let weights = Tensor::new(group.weights, x.device())?.unsqueeze(1)?;
        let x = x.index_select(&tokens, 0)?;
        let inner = (activate(&gate[expert].forward(&x)?, activation)? * up[expert].forward(&x)?)?;
        out = out.index_add(&tokens, &down[expert].forward(&inner)?.broadcast_mul(&weights)?, 0)?;
    }
    Ok(out)
}

/// The tokens that chose one expert, and its weight for each.
#[derive(Clone, Default)]
struct Group {
    tokens: Vec<u32>,
    weights: Vec<f32>,
}
