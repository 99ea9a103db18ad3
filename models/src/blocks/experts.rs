//! A feed-forward block that is a mixture of experts.

use super::{Bias, Builder, Config, Name};
use crate::error::Result;
use crate::graph::{Activation, Op, Routing, ValueId};
use crate::quant::Role;

const COUNT: Name = Name("expert_count", "num_experts");
const USED: Name = Name("expert_used_count", "num_experts_per_tok");
const INNER_WIDTH: Name = Name("expert_feed_forward_length", "moe_intermediate_size");

const ROUTER: Name = Name("ffn_gate_inp", "mlp.gate");
const GATES: Name = Name("ffn_gate_exps", "mlp.experts.gate_proj");
const UPS: Name = Name("ffn_up_exps", "mlp.experts.up_proj");
const DOWNS: Name = Name("ffn_down_exps", "mlp.experts.down_proj");

/// An expert's rows must be whole strips of the CPU's kernels.
const STRIP: usize = tallow_kernels::cpu::matmul::STRIP;

#[derive(Clone, Copy)]
pub(crate) struct Mixture {
    routing: Routing,
    inner_width: usize,
}

impl Mixture {
    pub fn read(config: Config, normalize: bool) -> Result<Mixture> {
        let count = config.size(COUNT, config.metadata.get("num_local_experts")?)?;
        let used = config.size(USED, None)?;
        if used > count {
            return Err(config.corrupt(format_args!("a token cannot use {used} of {count} experts")));
        }
        let inner_width = config.size(INNER_WIDTH, None)?;
        Ok(Mixture { routing: Routing { count, used, normalize }, inner_width })
    }

    /// None if this layer has no router, and so is dense.
    pub fn build(&self, b: &mut Builder, x: ValueId, activation: Activation) -> Result<Option<ValueId>> {
        let (Mixture { routing, inner_width }, width) = (*self, b.width(x));
        if b.shape(ROUTER, "weight").is_none() {
            return Ok(None);
        } else if !width.is_multiple_of(STRIP) || !inner_width.is_multiple_of(STRIP) {
            let what = format_args!("experts of {inner_width} by {width}");
            return Err(b.config.unsupported(what, format_args!("Both must be multiples of {STRIP}.")));
        }
        [(COUNT, routing.count), (USED, routing.used), (INNER_WIDTH, inner_width)]
            .into_iter()
            .for_each(|(name, size)| b.note(name, size));
        let scores = b.linear(ROUTER, Role::Router, Bias::Optional, x, routing.count)?;
        let gate = b.stacked(GATES, Role::Other, [routing.count, inner_width, width])?;
        let up = b.stacked(UPS, Role::Other, [routing.count, inner_width, width])?;
        let down = b.stacked(DOWNS, Role::Down, [routing.count, width, inner_width])?;
        Ok(Some(b.push(Op::Experts { x, scores, gate, up, down, activation, routing }, width)))
    }
}
