//! The gated feed-forward block, or a mixture of them.

use super::{Bias, Builder, Mixture, Name};
use crate::error::Result;
use crate::graph::{Activation, ValueId};
use crate::quant::Role;

pub(crate) const INNER_WIDTH: Name = Name("feed_forward_length", "intermediate_size");

const DENSE: [Name; 3] =
    [Name("ffn_gate", "mlp.gate_proj"), Name("ffn_up", "mlp.up_proj"), Name("ffn_down", "mlp.down_proj")];

pub(crate) struct FeedForward {
    pub inner_width: usize,
    pub bias: Bias,
    /// Takes its place in the layers that have a router.
    pub mixture: Option<Mixture>,
}

impl FeedForward {
    pub fn read(b: &mut Builder, mixture: Option<Mixture>) -> Result<FeedForward> {
        if mixture.is_none()
            && b.config.get::<usize>(Name("expert_count", "num_local_experts"))?.is_some_and(|count| count > 0)
        {
            return Err(b.config.unsupported("a mixture of experts", "Use a dense model of this architecture."));
        }
        let inner_width = match &mixture {
            // Where every layer has experts, it is left out or 0.
            Some(mixture) if b.config.get::<usize>(INNER_WIDTH)?.unwrap_or(0) == 0 => mixture.inner_width,
            _ => b.config.size(INNER_WIDTH, None)?,
        };
        b.note(INNER_WIDTH, inner_width);
        Ok(FeedForward { inner_width, bias: Bias::Optional, mixture })
    }

    pub fn build(&self, b: &mut Builder, activation: Activation, x: ValueId) -> Result<ValueId> {
        match &self.mixture {
            Some(mixture) if Mixture::is_in_layer(b) => mixture.build(b, activation, x),
            _ => gated(b, DENSE, self.inner_width, self.bias, activation, x),
        }
    }
}

pub(super) fn gated(
    b: &mut Builder,
    [gate, up, down]: [Name; 3],
    inner_width: usize,
    bias: Bias,
    activation: Activation,
    x: ValueId,
) -> Result<ValueId> {
    let (gate, up) =
        (b.linear(gate, Role::Other, bias, x, inner_width)?, b.linear(up, Role::Other, bias, x, inner_width)?);
    let inner = b.gate(activation, gate, up);
    b.linear(down, Role::Down, bias, inner, b.width(x))
}
