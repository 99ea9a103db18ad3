//! A mixture of experts as gather, matmul and scatter. The scores come to the host, which groups the tokens.

use candle_core::quantized::QMatMul;
use candle_core::{Module, Result, Tensor};
use tallow_kernels::ops::ExpertChoice;
use tallow_models::graph::{Activation, ExpertBiases, Routing};

pub(super) fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    match activation {
        Activation::Silu => x.silu(),
        Activation::Gelu => x.gelu(),
        Activation::ExactGelu => x.gelu_erf(),
        Activation::Sigmoid => candle_nn::ops::sigmoid(x),
        Activation::ClampedSilu => {
            let x = x.minimum(Activation::CLAMP_LIMIT)?;
            candle_nn::ops::sigmoid(&(&x * f64::from(Activation::CLAMP_SLOPE))?)? * x
        }
    }
}

/// `activation(x) × up`.
pub(super) fn activate_and_gate(x: &Tensor, activation: Activation, up: &Tensor) -> Result<Tensor> {
    let activated = activate(x, activation)?;
    match activation {
        Activation::ClampedSilu => activated * (up.clamp(-Activation::CLAMP_LIMIT, Activation::CLAMP_LIMIT)? + 1.0)?,
        _ => activated * up,
    }
}

/// The weights of one layer's experts. `gate`, `up` and `down` have a matrix for each expert.
pub(super) struct Experts<'a> {
    pub gate: &'a [QMatMul],
    pub up: &'a [QMatMul],
    pub down: &'a [QMatMul],
    pub projection_biases: Option<ExpertBiases<&'a Tensor>>,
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
    let Experts { gate, up, down, projection_biases, biases, gains } = experts;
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
        let project = |x: &Tensor, stack: &[QMatMul], biases: Option<&Tensor>| {
            let product = stack[expert].forward(x)?;
            let Some(biases) = biases else { return Ok(product) };
            product.broadcast_add(&biases.reshape((routing.count, ()))?.get(expert)?)
        };
        let gates = project(&x, gate, projection_biases.map(|biases| biases.gate))?;
        let ups = project(&x, up, projection_biases.map(|biases| biases.up))?;
        let inner = activate_and_gate(&gates, activation, &ups)?;
        let results = project(&inner, down, projection_biases.map(|biases| biases.down))?;
        out = out.index_add(&tokens, &results.broadcast_mul(&weights)?, 0)?;
    }
    Ok(out)
}

/// The tokens that chose one expert, and its weight for each.
#[derive(Clone, Default)]
struct Group {
    tokens: Vec<u32>,
    weights: Vec<f32>,
}
