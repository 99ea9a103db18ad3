//! Linear attention by the gated delta rule: Qwen's Gated DeltaNet, and Kimi Delta Attention (KDA).
//!
//! The rule's `forget` input is what llama.cpp calls alpha, and its `strength` is beta.

use tallow_kernels::ops::MAX_TAPS;

use super::attention::{HEADS, KEY, OUTPUT, QUERY, VALUE};
use super::{Bias, Builder, Decoder, MixerOutput, Module, Name};
use crate::error::Result;
use crate::graph::{Activation, Delta, Map, Op, ValueId, WeightId};
use crate::quant::Role;

const TAPS: Name = Name("ssm.conv_kernel", "linear_conv_kernel_dim");
const KEY_HEADS: Name = Name("ssm.group_count", "linear_num_key_heads");
const VALUE_HEADS: Name = Name("ssm.time_step_rank", "linear_num_value_heads");
const KEY_HEAD_WIDTH: Name = Name("ssm.state_size", "linear_key_head_dim");
/// GGUF's value is the width of all value heads together, and transformers' is that of one.
const VALUE_SIZE: Name = Name("ssm.inner_size", "linear_value_head_dim");

/// Checks a layer's sizes, and returns the kernel size of its convolution.
fn read_taps(b: &mut Builder, shape: Delta) -> Result<usize> {
    let taps = b.config.size(TAPS, None)?;
    if !shape.is_supported() || shape.heads.max(shape.value_width) > 1024 || !(2..=MAX_TAPS).contains(&taps) {
        let what = format_args!("linear attention of {shape:?} and {taps} taps");
        return Err(b.config.unsupported(what, "Values must be multiples of 32 wide, and keys at most 256."));
    }
    b.record_setting(TAPS, taps);
    Ok(taps)
}

/// A causal convolution over tokens. The last axis of `shape` is the kernel's, and a stream's state holds the earlier
/// inputs that the kernel still reaches.
fn convolve(b: &mut Builder, module: impl Into<Module>, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    let weight = b.f32_weight(module, "weight", shape)?;
    let channels = b.width(x);
    let taps = shape[shape.len() - 1];
    let state = b.reserve_state((taps - 1) * channels);
    Ok(b.push(Op::Convolve { x, weight, state }, channels))
}

/// The operands of [`Op::Delta`].
struct DeltaInputs {
    qkv: ValueId,
    forget: ValueId,
    strength: ValueId,
    rate: WeightId,
    bias: WeightId,
}

fn delta_rule(b: &mut Builder, shape: Delta, inputs: DeltaInputs) -> ValueId {
    let DeltaInputs { qkv: x, forget, strength, rate, bias } = inputs;
    let state = b.reserve_state(shape.state_len());
    b.push(Op::Delta { x, forget, strength, rate, bias, shape, state }, shape.heads * shape.value_width)
}

/// What a Gated DeltaNet layer projects its input to.
struct Projections {
    qkv: ValueId,
    /// The gate of the layer's output, which transformers calls `z`.
    gate: ValueId,
    strength: ValueId,
    forget: ValueId,
}

/// Qwen's Gated DeltaNet.
pub(crate) struct GatedDelta {
    shape: Delta,
    taps: usize,
    /// Whether its projections come fused, a key head at a time, as Qwen3-Next's do.
    fused: bool,
}

impl GatedDelta {
    pub fn read(b: &mut Builder, fused: bool) -> Result<GatedDelta> {
        let config = b.config;
        let key_heads = config.size(KEY_HEADS, None)?;
        let heads = config.size(VALUE_HEADS, None)?;
        let key_width = config.size(KEY_HEAD_WIDTH, None)?;
        let value_size = config.size(VALUE_SIZE, None)?;
        let value_width = if config.is_gguf { (value_size / heads).max(1) } else { value_size };
        b.record_sizes([
            (KEY_HEADS, key_heads),
            (VALUE_HEADS, heads),
            (KEY_HEAD_WIDTH, key_width),
            (VALUE_SIZE, heads * value_width),
        ]);
        // Ollama's files have this key to say whether their value heads are tiled.
        let tiled = config.get(Name::gguf_only("ssm.v_head_reordered"))?.unwrap_or(!fused);
        let shape = Delta { key_heads, heads, key_width, value_width, tiled, fine: false };
        Ok(GatedDelta { shape, taps: read_taps(b, shape)?, fused })
    }

    /// For each element of all value heads, its index in transformers' tensors. There, neighbouring value heads always
    /// share a key head, while tiled heads take the key heads in turn.
    fn stored_order(&self, per_head: usize) -> Vec<usize> {
        let Delta { key_heads, heads, tiled, .. } = self.shape;
        let group = heads / key_heads;
        let mut order = Vec::new();
        for head in 0..heads {
            let stored_head = if tiled { head % key_heads * group + head / key_heads } else { head };
            order.extend(stored_head * per_head..(stored_head + 1) * per_head);
        }
        order
    }

    /// A module with `per_head` outputs for each value head.
    fn by_value_head(&self, name: Name, per_head: usize) -> Module {
        name.with_rows(self.shape.heads * per_head, self.stored_order(per_head))
    }

    /// A module with an output for each channel of Q, K and V. Only V's are reordered.
    fn by_channel(&self, name: Name) -> Module {
        let channels = self.shape.input_len();
        let qk_channels = channels - self.shape.heads * self.shape.value_width;
        let v_channels = self.stored_order(self.shape.value_width).into_iter().map(|index| qk_channels + index);
        name.with_rows(channels, (0..qk_channels).chain(v_channels))
    }

    fn project_separately(&self, b: &mut Builder, x: ValueId) -> Result<Projections> {
        let Delta { heads, value_width, .. } = self.shape;
        let qkv = self.by_channel(Name("attn_qkv", "linear_attn.in_proj_qkv"));
        let qkv = b.linear_with(qkv, Role::Value, Bias::Optional, x, self.shape.input_len())?;
        let gate = self.by_value_head(Name("attn_gate", "linear_attn.in_proj_z"), value_width);
        let gate = b.linear(gate, x, heads * value_width)?;
        let strength = b.linear(self.by_value_head(Name("ssm_beta", "linear_attn.in_proj_b"), 1), x, heads)?;
        let forget = b.linear(self.by_value_head(Name("ssm_alpha", "linear_attn.in_proj_a"), 1), x, heads)?;
        Ok(Projections { qkv, gate, strength, forget })
    }

    /// For each key head in turn, the rows of `in_proj_qkvz` are `| q | k | v | z |`, and those of `in_proj_ba` are
    /// `| beta | alpha |`. All but `q` and `k` cover the value heads that share the key head.
    fn project_fused(&self, b: &mut Builder, x: ValueId) -> Result<Projections> {
        let Delta { key_heads, heads, key_width, value_width, .. } = self.shape;
        let channels = self.shape.input_len();
        let gate_width = heads * value_width;
        let group = heads / key_heads;
        let group_width = group * value_width;
        let stored_rows = channels + gate_width;
        let rows_per_key_head = stored_rows / key_heads;
        let rows_of = |first: usize, len: usize| {
            (0..key_heads).flat_map(move |head| (first..first + len).map(move |row| head * rows_per_key_head + row))
        };
        let part_of_qkvz = |gguf_name, rows: Vec<usize>| {
            Name(gguf_name, "linear_attn.in_proj_qkvz").with_rows(stored_rows, rows).or_legacy_name("ssm_in")
        };

        let q_rows = rows_of(0, key_width);
        let k_rows = rows_of(key_width, key_width);
        let v_rows = rows_of(2 * key_width, group_width);
        let z_rows = rows_of(rows_per_key_head - group_width, group_width);
        let qkv = b.linear(part_of_qkvz("attn_qkv", q_rows.chain(k_rows).chain(v_rows).collect()), x, channels)?;
        let gate = b.linear(part_of_qkvz("attn_gate", z_rows.collect()), x, gate_width)?;

        let beta_alpha = b.linear(Name("ssm_ba", "linear_attn.in_proj_ba"), x, 2 * heads)?;
        let strength = b.slice(beta_alpha, key_heads, 0..group);
        let forget = b.slice(beta_alpha, key_heads, group..2 * group);
        Ok(Projections { qkv, gate, strength, forget })
    }

    pub fn build(&self, b: &mut Builder, decoder: &Decoder, x: ValueId) -> Result<MixerOutput> {
        let Delta { heads, value_width, .. } = self.shape;
        let Projections { qkv, gate, strength, forget } =
            if self.fused { self.project_fused(b, x)? } else { self.project_separately(b, x)? };
        let conv = self.by_channel(Name("ssm_conv1d", "linear_attn.conv1d"));
        let qkv = convolve(b, conv, qkv, &[self.shape.input_len(), self.taps])?;
        let a_log = self.by_value_head(Name("ssm_a", "linear_attn.A_log"), 1);
        let rate = b.f32_weight(a_log.mapped(Map::NegativeExp), "", &[heads])?;
        let bias = b.f32_weight(self.by_value_head(Name("ssm_dt.bias", "linear_attn.dt_bias"), 1), "", &[heads])?;
        let out = delta_rule(b, self.shape, DeltaInputs { qkv, forget, strength, rate, bias });
        let out = b.rms_norm(Name("ssm_norm", "linear_attn.norm"), out, value_width, decoder.epsilon, false)?;
        let output = Name("ssm_out", "linear_attn.out_proj").with_cols(self.stored_order(value_width));
        Ok(MixerOutput { value: b.gate(Activation::Silu, gate, out), output, bias: Bias::Optional })
    }
}

/// Kimi Delta Attention, in which each element of a key decays at its own rate.
pub(crate) struct KimiDelta {
    shape: Delta,
    taps: usize,
}

impl KimiDelta {
    pub fn read(b: &mut Builder) -> Result<KimiDelta> {
        const HEAD_WIDTH: Name = Name("kda.head_dim", "linear_head_dim");
        let heads = b.config.size(Name(HEADS.gguf(), "linear_num_heads"), None)?;
        let width = b.config.size(HEAD_WIDTH, None)?;
        b.record_setting(HEAD_WIDTH, width);
        let shape = Delta { key_heads: heads, heads, key_width: width, value_width: width, tiled: false, fine: true };
        Ok(KimiDelta { shape, taps: read_taps(b, shape)? })
    }

    pub fn build(&self, b: &mut Builder, decoder: &Decoder, x: ValueId) -> Result<MixerOutput> {
        let Delta { heads, key_width: width, .. } = self.shape;
        let inner = heads * width;
        let [q, k, v] = [QUERY, KEY, VALUE].map(|module| b.linear(module, x, inner));
        // The forget gate and the output gate are low-rank: each is two projections in a row.
        let forget = b.linear(Name("ssm_f_a", "self_attn.f_a_proj"), x, width)?;
        let gate = b.linear(Name("ssm_g_a", "self_attn.g_a_proj"), x, width)?;
        let strength = b.linear(Name("ssm_beta", "self_attn.b_proj"), x, heads)?;
        let forget = b.linear(Name("ssm_f_b", "self_attn.f_b_proj"), forget, inner)?;
        let gate = b.linear(Name("ssm_g_b", "self_attn.g_b_proj"), gate, inner)?;
        let taps = &[inner, 1, self.taps];
        let q = convolve(b, Name("ssm_conv1d_q", "self_attn.q_conv1d"), q?, taps)?;
        let k = convolve(b, Name("ssm_conv1d_k", "self_attn.k_conv1d"), k?, taps)?;
        let v = convolve(b, Name("ssm_conv1d_v", "self_attn.v_conv1d"), v?, taps)?;
        let qk = b.join(q, k, 1);
        let qkv = b.join(qk, v, 1);
        let a_log = Module::from(Name("ssm_a", "self_attn.A_log"));
        let rate = b.f32_weight(a_log.mapped(Map::NegativeExp), "", &[heads, 1])?;
        let bias = b.f32_weight(Name("ssm_dt.bias", "self_attn.dt_bias"), "", &[inner])?;
        let out = delta_rule(b, self.shape, DeltaInputs { qkv, forget, strength, rate, bias });
        let out = b.rms_norm(Name("ssm_norm", "self_attn.o_norm"), out, width, decoder.epsilon, false)?;
        Ok(MixerOutput { value: b.gate(Activation::Sigmoid, gate, out), output: OUTPUT.into(), bias: Bias::Optional })
    }
}
