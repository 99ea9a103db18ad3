//! A feed-forward block that is a mixture of experts.

use super::{Bias, Builder, Interleaved, Name, feed_forward};
use crate::error::Result;
use crate::graph::{Activation, ExpertBiases, Op, Routing, ValueId, WeightId};
use crate::quant::Role;

const COUNT: Name = Name("expert_count", "num_experts");
const USED: Name = Name("expert_used_count", "num_experts_per_tok");
const INTERMEDIATE_SIZE: Name = Name("expert_feed_forward_length", "moe_intermediate_size");

const ROUTER: Name = Name("ffn_gate_inp", "mlp.gate");
const BIASES: Name = Name("exp_probs_b.bias", "mlp.gate.e_score_correction_bias");
const GATES: Name = Name("ffn_gate_exps", "mlp.experts.gate_proj");
const FIRST_GATES: Name = Name::gguf_only("blk.0.ffn_gate_exps");
const UPS: Name = Name("ffn_up_exps", "mlp.experts.up_proj");
const DOWNS: Name = Name("ffn_down_exps", "mlp.experts.down_proj");
/// As Qwen3-VL's files have them: both in one tensor, with a row for each input.
const TRANSPOSED_GATES: Name = Name(GATES.gguf(), "mlp.experts.gate_up_proj");
const TRANSPOSED_UPS: Name = Name(UPS.gguf(), TRANSPOSED_GATES.transformers());
const SHARED_GATE: Name = Name("ffn_gate_inp_shexp", "mlp.shared_expert_gate");
const SHARED: [Name; 3] = [
    Name("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    Name("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    Name("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

#[derive(Clone, Copy)]
pub(crate) struct Moe {
    /// Sigmoid routing also reads a bias for each expert from the files.
    pub routing: Routing,
    pub intermediate_size: usize,
    pub shared: Option<SharedExpert>,
    /// Whether the experts are stored as gpt-oss's are, with a bias for each projection.
    pub is_gpt_oss: bool,
}

/// An expert that every token takes, besides the routed ones.
#[derive(Clone, Copy)]
pub(crate) struct SharedExpert {
    pub intermediate_size: usize,
    /// Whether its output is multiplied by a sigmoid gate of its own.
    pub has_gate: bool,
}

impl Moe {
    pub fn read(b: &mut Builder, normalize: bool) -> Result<Moe> {
        Moe::read_with_size(b, normalize, INTERMEDIATE_SIZE.transformers())
    }

    /// Like [`Moe::read`], for a `config.json` that has the experts' size under `size_key`.
    pub fn read_with_size(b: &mut Builder, normalize: bool, size_key: &'static str) -> Result<Moe> {
        let config = b.config;
        let count = config.size(COUNT, None)?;
        let used = config.size(USED, None)?;
        if used > count {
            return Err(config.corrupt(format_args!("a token cannot use {used} of {count} experts")));
        }
        // Ollama's files of Qwen3-VL leave the size out.
        let stored_size = b.shape(FIRST_GATES, "weight").and_then(|shape| shape.get(1).copied());
        let intermediate_size = config.size_in_layer(Name(INTERMEDIATE_SIZE.gguf(), size_key), 0, stored_size)?;
        b.record_sizes([(COUNT, count), (USED, used), (INTERMEDIATE_SIZE, intermediate_size)]);
        Ok(Moe {
            routing: Routing { normalize, ..Routing::softmax(count, used) },
            intermediate_size,
            shared: None,
            is_gpt_oss: false,
        })
    }

    /// Whether the layer being built has experts. A layer without a router is dense.
    pub fn is_in_layer(b: &Builder) -> bool {
        b.shape(ROUTER, "weight").is_some()
    }

    /// Whether the router of the layer being built has biases that count only in the choice.
    pub fn has_router_biases(b: &Builder) -> bool {
        b.shape(BIASES, "").is_some()
    }

    pub fn build(&self, b: &mut Builder, activation: Activation, x: ValueId) -> Result<ValueId> {
        let scores = self.scores(b, x)?;
        let out = self.routed_experts(b, activation, x, scores, None)?;
        let Some(SharedExpert { intermediate_size, has_gate }) = self.shared else { return Ok(out) };
        let mut shared = feed_forward::gated(b, SHARED, intermediate_size, Bias::Optional, activation, x)?;
        if has_gate {
            let weight = b.matrix(SHARED_GATE, Role::Router, &[b.width(x)], 1)?;
            let gate = b.linear_using(SHARED_GATE, weight, Bias::Optional, x, 1)?;
            let gate = b.push(Op::Activate { x: gate, activation: Activation::Sigmoid, up: None }, 1);
            shared = b.push(Op::Weigh { x: shared, gate }, b.width(x));
        }
        Ok(b.add(out, shared))
    }

    /// The router's logits: one for each expert.
    pub fn scores(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.linear_with(ROUTER, Role::Router, Bias::Optional, x, self.routing.count)
    }

    /// The weighted sum of the experts that `scores` choose, without the shared expert. `gains` has a factor for each
    /// expert's weight.
    pub fn routed_experts(
        &self,
        b: &mut Builder,
        activation: Activation,
        x: ValueId,
        scores: ValueId,
        gains: Option<WeightId>,
    ) -> Result<ValueId> {
        let Moe { routing, intermediate_size, .. } = *self;
        let width = b.width(x);
        let biases = if routing.sigmoid { Some(b.f32_weight(BIASES, "", &[routing.count])?) } else { None };
        let inward = [routing.count, intermediate_size, width];
        let outward = [routing.count, width, intermediate_size];
        let [gate, up, down] = if !b.config.is_gguf && self.is_gpt_oss {
            interleaved_stacks(b, inward, outward)?
        } else if !b.config.is_gguf && b.shape(TRANSPOSED_GATES, "weight").is_some() {
            [
                b.transposed_experts(TRANSPOSED_GATES, Role::Other, inward, 0)?,
                b.transposed_experts(TRANSPOSED_UPS, Role::Other, inward, intermediate_size)?,
                b.transposed_experts(DOWNS, Role::Down, outward, 0)?,
            ]
        } else {
            [
                b.matrix(GATES, Role::Other, &inward, 1)?,
                b.matrix(UPS, Role::Other, &inward, 1)?,
                b.matrix(DOWNS, Role::Down, &outward, 1)?,
            ]
        };
        let projection_biases = if self.is_gpt_oss { Some(projection_biases(b, inward)?) } else { None };
        Ok(b.push(
            Op::Experts { x, scores, gate, up, down, projection_biases, activation, routing, biases, gains },
            width,
        ))
    }
}

/// The gate, up and down projections in a folder of gpt-oss. They are MXFP4 blocks, or else floats with a row for each
/// input.
fn interleaved_stacks(b: &mut Builder, inward: [usize; 3], outward: [usize; 3]) -> Result<[WeightId; 3]> {
    const DOWN_BLOCKS: Name = Name("ffn_down_exps.weight", "mlp.experts.down_proj_blocks");
    let is_transposed = b.shape(DOWN_BLOCKS, "").is_none();
    let both = if is_transposed { "mlp.experts.gate_up_proj.weight" } else { "mlp.experts.gate_up_proj_blocks" };
    let gate = b.interleaved_experts(Name("ffn_gate_exps.weight", both), Interleaved::Gate, inward, is_transposed)?;
    let up = b.interleaved_experts(Name("ffn_up_exps.weight", both), Interleaved::Up, inward, is_transposed)?;
    let down = match is_transposed {
        true => b.transposed_experts(DOWNS, Role::Down, outward, 0)?,
        false => b.matrix_named(DOWN_BLOCKS, "", Role::Down, &outward, 1)?,
    };
    Ok([gate, up, down])
}

fn projection_biases(b: &mut Builder, [count, intermediate_size, width]: [usize; 3]) -> Result<ExpertBiases<WeightId>> {
    let mut inward = |gguf_name, half| {
        let name = Name(gguf_name, "mlp.experts.gate_up_proj_bias");
        let shape = [count, intermediate_size];
        if b.config.is_gguf { b.f32_weight(name, "", &shape) } else { b.interleaved_biases(name, half, shape) }
    };
    Ok(ExpertBiases {
        gate: inward("ffn_gate_exps.bias", Interleaved::Gate)?,
        up: inward("ffn_up_exps.bias", Interleaved::Up)?,
        down: b.f32_weight(Name("ffn_down_exps.bias", "mlp.experts.down_proj_bias"), "", &[count, width])?,
    })
}
