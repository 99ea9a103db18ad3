//! The gated feed-forward block, or a mixture of them.

use super::{Bias, Builder, Module, Moe, Name};
use crate::error::Result;
use crate::graph::{Activation, ValueId};
use crate::quant::Role;

pub(crate) const INTERMEDIATE_SIZE: Name = Name("feed_forward_length", "intermediate_size");
const EXPERT_COUNT: Name = Name("expert_count", "num_local_experts");

const DENSE: [Name; 3] =
    [Name("ffn_gate", "mlp.gate_proj"), Name("ffn_up", "mlp.up_proj"), Name("ffn_down", "mlp.down_proj")];

/// In Phi's files, the gate's rows and then those of the up projection.
const FUSED_GATE_UP: Name = Name("ffn_up", "mlp.gate_up_proj");

pub(crate) struct FeedForward {
    pub intermediate_size: usize,
    pub bias: Bias,
    /// The experts that replace the dense block in the layers that have a router.
    pub moe: Option<Moe>,
    /// Whether one matrix holds the gate and the up projection.
    pub fused_gate_up: bool,
}

impl FeedForward {
    pub fn dense(intermediate_size: usize) -> FeedForward {
        FeedForward { intermediate_size, bias: Bias::Optional, moe: None, fused_gate_up: false }
    }

    pub fn read(b: &mut Builder, moe: Option<Moe>) -> Result<FeedForward> {
        if moe.is_none() && b.config.get::<usize>(EXPERT_COUNT)?.unwrap_or(0) > 0 {
            return Err(b.config.unsupported("a mixture of experts", "Use a dense model of this architecture."));
        }
        let intermediate_size = match &moe {
            // Where every layer has experts, the dense block's size is left out or 0.
            Some(moe) if b.config.get::<usize>(INTERMEDIATE_SIZE)?.unwrap_or(0) == 0 => moe.intermediate_size,
            _ => b.config.size(INTERMEDIATE_SIZE, None)?,
        };
        b.record_setting(INTERMEDIATE_SIZE, intermediate_size);
        Ok(FeedForward { moe, ..FeedForward::dense(intermediate_size) })
    }

    pub fn build(&self, b: &mut Builder, activation: Activation, x: ValueId) -> Result<ValueId> {
        match &self.moe {
            Some(moe) if Moe::is_in_layer(b) => moe.build(b, activation, x),
            _ if self.fused_gate_up => {
                let size = self.intermediate_size;
                let [gate, up] = [0..size, size..2 * size].map(|rows| FUSED_GATE_UP.fused_part(2 * size, rows));
                gated(b, [gate, up, DENSE[2].into()], size, self.bias, activation, x)
            }
            _ => gated(b, DENSE, self.intermediate_size, self.bias, activation, x),
        }
    }
}

/// `down(activation(gate(x)) × up(x))`.
pub(super) fn gated(
    b: &mut Builder,
    [gate, up, down]: [impl Into<Module>; 3],
    intermediate_size: usize,
    bias: Bias,
    activation: Activation,
    x: ValueId,
) -> Result<ValueId> {
    let gate = b.linear_with(gate, Role::Other, bias, x, intermediate_size)?;
    let up = b.linear_with(up, Role::Other, bias, x, intermediate_size)?;
    let inner = b.gate(activation, gate, up);
    b.linear_with(down, Role::Down, bias, inner, b.width(x))
}
