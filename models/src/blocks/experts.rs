//! A feed-forward block that is a mixture of experts.

use super::{Bias, Builder, Name, feed_forward};
use crate::error::Result;
use crate::graph::{Activation, Op, Routing, ValueId, WeightId};
use crate::quant::Role;

const COUNT: Name = Name("expert_count", "num_experts");
const USED: Name = Name("expert_used_count", "num_experts_per_tok");
const INNER_WIDTH: Name = Name("expert_feed_forward_length", "moe_intermediate_size");

const ROUTER: Name = Name("ffn_gate_inp", "mlp.gate");
const BIASES: Name = Name("exp_probs_b.bias", "mlp.gate.e_score_correction_bias");
const GATES: Name = Name("ffn_gate_exps", "mlp.experts.gate_proj");
const UPS: Name = Name("ffn_up_exps", "mlp.experts.up_proj");
const DOWNS: Name = Name("ffn_down_exps", "mlp.experts.down_proj");
const SHARED_GATE: Name = Name("ffn_gate_inp_shexp", "mlp.shared_expert_gate");
const SHARED: [Name; 3] = [
    Name("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    Name("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    Name("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

#[derive(Clone, Copy)]
pub(crate) struct Mixture {
    /// With a sigmoid, each expert has a bias.
    pub routing: Routing,
    pub inner_width: usize,
    /// The inner width of an expert that every token takes, and whether that has a gate of its own.
    pub shared: Option<(usize, bool)>,
}

impl Mixture {
    pub fn read(b: &mut Builder, normalize: bool) -> Result<Mixture> {
        let config = b.config;
        let (count, used) = (config.size(COUNT, None)?, config.size(USED, None)?);
        if used > count {
            return Err(config.corrupt(format_args!("a token cannot use {used} of {count} experts")));
        }
        let inner_width = config.size_in(INNER_WIDTH, 0, None)?;
        b.note_sizes([(COUNT, count), (USED, used), (INNER_WIDTH, inner_width)]);
        Ok(Mixture {
            routing: Routing { count, used, normalize, sigmoid: false, scale: 1.0 },
            inner_width,
            shared: None,
        })
    }

    /// A layer without a router is dense.
    pub fn is_in_layer(b: &Builder) -> bool {
        b.shape(ROUTER, "weight").is_some()
    }

    pub fn build(&self, b: &mut Builder, activation: Activation, x: ValueId) -> Result<ValueId> {
        let scores = self.scores(b, x)?;
        let out = self.mix(b, activation, x, scores, None)?;
        let Some((inner_width, gated)) = self.shared else { return Ok(out) };
        let mut shared = feed_forward::gated(b, SHARED, inner_width, Bias::Optional, activation, x)?;
        if gated {
            let weight = b.matrix(SHARED_GATE, Role::Router, &[b.width(x)], 1)?;
            let gate = b.project(SHARED_GATE, weight, Bias::Optional, x, 1)?;
            let gate = b.push(Op::Activate { x: gate, activation: Activation::Sigmoid, up: None }, 1);
            shared = b.push(Op::Weigh { x: shared, gate }, b.width(x));
        }
        Ok(b.add(out, shared))
    }

    pub fn scores(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.linear(ROUTER, Role::Router, Bias::Optional, x, self.routing.count)
    }

    /// The chosen experts alone.
    pub fn mix(
        &self,
        b: &mut Builder,
        activation: Activation,
        x: ValueId,
        scores: ValueId,
        gains: Option<WeightId>,
    ) -> Result<ValueId> {
        let (Mixture { routing, inner_width, .. }, width) = (*self, b.width(x));
        let biases = routing.sigmoid.then(|| b.floats(BIASES, "", &[routing.count])).transpose()?;
        let gate = b.matrix(GATES, Role::Other, &[routing.count, inner_width, width], 1)?;
        let up = b.matrix(UPS, Role::Other, &[routing.count, inner_width, width], 1)?;
        let down = b.matrix(DOWNS, Role::Down, &[routing.count, width, inner_width], 1)?;
        Ok(b.push(Op::Experts { x, scores, gate, up, down, activation, routing, biases, gains }, width))
    }
}
