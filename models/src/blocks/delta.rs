//! Linear attention by the gated delta rule, as Qwen and as Kimi wrap it.

use tallow_kernels::ops::MAX_TAPS;

use super::attention::{HEADS, KEY, OUTPUT, QUERY, VALUE};
use super::{Bias, Builder, Decoder, Mixed, Module, Name};
use crate::error::Result;
use crate::graph::{Activation, Delta, Map, Op, ValueId, WeightId};
use crate::quant::Role;

const TAPS: Name = Name("ssm.conv_kernel", "linear_conv_kernel_dim");

/// Checks a layer's sizes, and returns the taps of its convolution.
fn taps(b: &mut Builder, shape: Delta) -> Result<usize> {
    let taps = b.config.size(TAPS, None)?;
    if !shape.is_supported() || shape.heads.max(shape.value_width) > 1024 || !(2..=MAX_TAPS).contains(&taps) {
        let what = format_args!("linear attention of {shape:?} and {taps} taps");
        return Err(b.config.unsupported(what, "Values must be multiples of 32 wide, and keys at most 256."));
    }
    b.note(TAPS, taps);
    Ok(taps)
}

fn convolve(b: &mut Builder, module: impl Into<Module>, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    let (weight, channels) = (b.floats(module, "weight", shape)?, b.width(x));
    let state = b.state((shape[shape.len() - 1] - 1) * channels);
    Ok(b.push(Op::Convolve { x, weight, state }, channels))
}

fn rule(b: &mut Builder, shape: Delta, [x, forget, strength]: [ValueId; 3], [rate, bias]: [WeightId; 2]) -> ValueId {
    let state = b.state(shape.state_len());
    b.push(Op::Delta { x, forget, strength, rate, bias, shape, state }, shape.heads * shape.value_width)
}

/// Qwen's.
pub(crate) struct GatedDelta {
    shape: Delta,
    taps: usize,
    /// Whether its projections come fused, a key head at a time, as Qwen3-Next's do.
    fused: bool,
}

impl GatedDelta {
    pub fn read(b: &mut Builder, fused: bool) -> Result<GatedDelta> {
        let (config, inner) = (b.config, Name("ssm.inner_size", "linear_value_head_dim"));
        let names = [
            Name("ssm.group_count", "linear_num_key_heads"),
            Name("ssm.time_step_rank", "linear_num_value_heads"),
            Name("ssm.state_size", "linear_key_head_dim"),
        ];
        let sizes @ [key_heads, heads, key_width] =
            [config.size(names[0], None)?, config.size(names[1], None)?, config.size(names[2], None)?];
        let value_width = (config.size(inner, None)? / if config.is_gguf { heads } else { 1 }).max(1);
        b.note_sizes(names.into_iter().zip(sizes).chain([(inner, heads * value_width)]));
        // The key is Ollama's.
        let tiled = config.get(Name("ssm.v_head_reordered", ""))?.unwrap_or(!fused);
        let shape = Delta { key_heads, heads, key_width, value_width, tiled, fine: false };
        Ok(GatedDelta { shape, taps: taps(b, shape)?, fused })
    }

    /// Where transformers has the heads' elements, with `each` to a head. Its neighbours always share a key head.
    fn order(&self, each: usize) -> impl Iterator<Item = usize> + use<> {
        let Delta { key_heads, heads, tiled, .. } = self.shape;
        let stored =
            move |head: usize| if tiled { head % key_heads * (heads / key_heads) + head / key_heads } else { head };
        (0..heads * each).map(move |at| stored(at / each) * each + at % each)
    }

    pub fn build(&self, b: &mut Builder, decoder: &Decoder, x: ValueId) -> Result<Mixed> {
        let shape @ Delta { key_heads, heads, key_width, value_width, .. } = self.shape;
        let (channels, inner, group) = (shape.input_len(), heads * value_width, heads / key_heads);
        let by_head = |name: Name, each| name.outputs(heads * each, self.order(each));
        let values = || self.order(value_width).map(|at| channels - inner + at);
        let by_channel = |name: Name| name.outputs(channels, (0..channels - inner).chain(values()));
        let (qkv, gate, strength, forget);
        if self.fused {
            let each = (channels + inner) / key_heads;
            let part =
                |first: usize, len: usize| (0..key_heads * len).map(move |at| at / len * each + first + at % len);
            let of = |name, rows: Vec<usize>| {
                Name(name, "linear_attn.in_proj_qkvz").outputs(channels + inner, rows).or_older("ssm_in")
            };
            let rows =
                part(0, key_width).chain(part(key_width, key_width)).chain(part(2 * key_width, group * value_width));
            qkv = b.plain(of("attn_qkv", rows.collect()), x, channels)?;
            gate =
                b.plain(of("attn_gate", part(each - group * value_width, group * value_width).collect()), x, inner)?;
            let both = b.plain(Name("ssm_ba", "linear_attn.in_proj_ba"), x, 2 * heads)?;
            [strength, forget] = [0..group, group..2 * group].map(|kept| b.slice(both, key_heads, kept));
        } else {
            qkv = b.linear(
                by_channel(Name("attn_qkv", "linear_attn.in_proj_qkv")),
                Role::Value,
                Bias::Optional,
                x,
                channels,
            )?;
            gate = b.plain(by_head(Name("attn_gate", "linear_attn.in_proj_z"), value_width), x, inner)?;
            strength = b.plain(by_head(Name("ssm_beta", "linear_attn.in_proj_b"), 1), x, heads)?;
            forget = b.plain(by_head(Name("ssm_alpha", "linear_attn.in_proj_a"), 1), x, heads)?;
        }
        let qkv = convolve(b, by_channel(Name("ssm_conv1d", "linear_attn.conv1d")), qkv, &[channels, self.taps])?;
        let rate = b.floats(by_head(Name("ssm_a", "linear_attn.A_log"), 1).mapped(Map::NegativeExp), "", &[heads])?;
        let bias = b.floats(by_head(Name("ssm_dt.bias", "linear_attn.dt_bias"), 1), "", &[heads])?;
        let out = rule(b, shape, [qkv, forget, strength], [rate, bias]);
        let out = b.rms_norm(Name("ssm_norm", "linear_attn.norm"), out, value_width, decoder.epsilon, false)?;
        let output = Name("ssm_out", "linear_attn.out_proj").inputs(self.order(value_width));
        Ok(Mixed { value: b.gate(Activation::Silu, gate, out), output, bias: Bias::Optional })
    }
}

/// Kimi's, in which each element of a key decays at its own rate.
pub(crate) struct KimiDelta {
    shape: Delta,
    taps: usize,
}

impl KimiDelta {
    pub fn read(b: &mut Builder) -> Result<KimiDelta> {
        const WIDTH: Name = Name("kda.head_dim", "linear_head_dim");
        let (heads, width) = (b.config.size(Name(HEADS.0, "linear_num_heads"), None)?, b.config.size(WIDTH, None)?);
        b.note(WIDTH, width);
        let shape = Delta { key_heads: heads, heads, key_width: width, value_width: width, tiled: false, fine: true };
        Ok(KimiDelta { shape, taps: taps(b, shape)? })
    }

    pub fn build(&self, b: &mut Builder, decoder: &Decoder, x: ValueId) -> Result<Mixed> {
        let Delta { heads, key_width: width, .. } = self.shape;
        let inner = heads * width;
        let [q, k, v] = [QUERY, KEY, VALUE].map(|module| b.plain(module, x, inner));
        let forget = b.plain(Name("ssm_f_a", "self_attn.f_a_proj"), x, width)?;
        let gate = b.plain(Name("ssm_g_a", "self_attn.g_a_proj"), x, width)?;
        let strength = b.plain(Name("ssm_beta", "self_attn.b_proj"), x, heads)?;
        let forget = b.plain(Name("ssm_f_b", "self_attn.f_b_proj"), forget, inner)?;
        let gate = b.plain(Name("ssm_g_b", "self_attn.g_b_proj"), gate, inner)?;
        let taps = &[inner, 1, self.taps];
        let q = convolve(b, Name("ssm_conv1d_q", "self_attn.q_conv1d"), q?, taps)?;
        let k = convolve(b, Name("ssm_conv1d_k", "self_attn.k_conv1d"), k?, taps)?;
        let v = convolve(b, Name("ssm_conv1d_v", "self_attn.v_conv1d"), v?, taps)?;
        let qkv = [k, v].into_iter().fold(q, |all, next| b.join(all, next, 1));
        let rate =
            b.floats(Module::from(Name("ssm_a", "self_attn.A_log")).mapped(Map::NegativeExp), "", &[heads, 1])?;
        let bias = b.floats(Name("ssm_dt.bias", "self_attn.dt_bias"), "", &[inner])?;
        let out = rule(b, self.shape, [qkv, forget, strength], [rate, bias]);
        let out = b.rms_norm(Name("ssm_norm", "self_attn.o_norm"), out, width, decoder.epsilon, false)?;
        Ok(Mixed { value: b.gate(Activation::Sigmoid, gate, out), output: OUTPUT.into(), bias: Bias::Optional })
    }
}
