//! Grouped-query attention.

use super::{Bias, Builder, Config, Decoder, MixerOutput, Module, Name, rope};
use crate::error::Result;
use crate::graph::{Activation, Layers, Op, Pairing, ScoreBias, ValueId};
use crate::quant::Role;

pub(crate) const HEADS: Name = Name("attention.head_count", "num_attention_heads");
pub(crate) const KV_HEADS: Name = Name("attention.head_count_kv", "num_key_value_heads");
pub(crate) const KEY_WIDTH: Name = Name("attention.key_length", "head_dim");
pub(crate) const VALUE_WIDTH: Name = Name("attention.value_length", "head_dim");
pub(crate) const SLIDING_WINDOW: Name = Name("attention.sliding_window", "sliding_window");

pub(super) const QUERY: Name = Name("attn_q", "self_attn.q_proj");
pub(super) const KEY: Name = Name("attn_k", "self_attn.k_proj");
pub(super) const VALUE: Name = Name("attn_v", "self_attn.v_proj");
pub(super) const OUTPUT: Name = Name("attn_output", "self_attn.o_proj");
const FUSED_QKV: Name = Name("attn_qkv", "self_attn.qkv_proj");
const SINKS: Name = Name("attn_sinks.weight", "self_attn.sinks");
const QUERY_NORM: Name = Name("attn_q_norm", "self_attn.q_norm");
const KEY_NORM: Name = Name("attn_k_norm", "self_attn.k_norm");

pub(super) const MAX_HEAD_WIDTH: usize = 1024;
const MAX_HEADS: usize = 1024;

/// Where a layer's keys and values come from.
#[derive(Clone, Copy)]
pub(crate) enum KvSource {
    /// The layer computes them and stores them in the KV cache.
    Own,
    /// The layer reads those of the last layer in its pool that has its own.
    Shared,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Projection {
    Query,
    Key,
    Value,
}

/// The attention of one kind of layer, and the choices that an architecture may change.
#[derive(Clone)]
pub(crate) struct Attention {
    pub layers: Layers,
    /// Multiplies the scores.
    pub scale: f32,
    /// Multiplies the rotated part of each head of Q, where that is not the whole head.
    pub rotated_gain: f32,
    pub qkv_bias: Bias,
    pub output_bias: Bias,
    /// Whether each head of Q and K has a norm.
    pub qk_norm: bool,
    /// Whether each head of V has a norm, which has no weight.
    pub value_norm: bool,
    /// Whether V has no projection of its own, and is the output of K's.
    pub keys_are_values: bool,
    /// Whether each head of Q comes with a gate for its output.
    pub gated: bool,
    /// Whether each query head has an attention sink.
    pub has_sinks: bool,
    /// Whether one matrix holds the projections of Q, K and V.
    pub fused_qkv: bool,
}

impl Attention {
    /// Reads the head counts and head sizes of `layer`. The result has no RoPE yet.
    pub fn read(b: &mut Builder, decoder: &Decoder, layer: usize) -> Result<Attention> {
        let config = b.config;
        let heads = config.size_in_layer(HEADS, layer, None)?;
        let kv_heads = config.size_in_layer(KV_HEADS, layer, Some(heads))?;
        let key_width = config.size(KEY_WIDTH, Some(decoder.width / heads))?;
        let value_width = config.size(VALUE_WIDTH, Some(decoder.width / heads))?;
        b.record_sizes([(KV_HEADS, kv_heads), (KEY_WIDTH, key_width), (VALUE_WIDTH, value_width)]);
        Attention::sized(b, layer, kv_heads, [key_width, value_width])
    }

    /// Like [`Attention::read`], but reads only the number of query heads. `widths` has the width of a key head
    /// and that of a value head.
    pub fn sized(b: &mut Builder, layer: usize, kv_heads: usize, widths: [usize; 2]) -> Result<Attention> {
        let heads = b.config.size_in_layer(HEADS, layer, None)?;
        b.record_setting(HEADS, heads);
        Attention::new(b.config, heads, kv_heads, widths)
    }

    pub fn new(
        config: Config,
        heads: usize,
        kv_heads: usize,
        [key_width, value_width]: [usize; 2],
    ) -> Result<Attention> {
        if !heads.is_multiple_of(kv_heads) || heads > MAX_HEADS {
            return Err(config.corrupt(format_args!("its {heads} heads cannot share {kv_heads} key heads evenly")));
        }
        if key_width.max(value_width) > MAX_HEAD_WIDTH {
            let what = format_args!("heads of {} elements", key_width.max(value_width));
            return Err(config.unsupported(what, format_args!("The most is {MAX_HEAD_WIDTH}.")));
        }
        Ok(Attention {
            layers: Layers::new(kv_heads, heads / kv_heads, key_width, value_width),
            scale: (key_width as f32).sqrt().recip(),
            rotated_gain: 1.0,
            qkv_bias: Bias::Optional,
            output_bias: Bias::Optional,
            qk_norm: false,
            value_norm: false,
            keys_are_values: false,
            gated: false,
            has_sinks: false,
            fused_qkv: false,
        })
    }

    /// YaRN lengthens the rotated part of both queries and keys. That is the same as applying the gain of both to that
    /// part of the queries alone, or to the scores if the whole head rotates.
    pub fn with_rope(mut self, b: &mut Builder, kind: rope::Kind) -> Result<Attention> {
        let rope::ScaledRope { rope, rotated_gain: gain, .. } = rope::read(b, self.layers.key_width, kind)?;
        let rotates_whole_head = 2 * rope.frequencies.len() == self.layers.key_width;
        self.layers.rope = rope;
        if rotates_whole_head || b.as_release_0_1_0 {
            self.scale *= gain;
        } else if gain != 1.0 {
            self.rotated_gain = gain;
            b.record.differs_from_0_1_0 = true;
        }
        Ok(self)
    }

    pub fn with_sliding_window(mut self, b: &mut Builder, sliding_window: Option<usize>) -> Attention {
        if let Some(sliding_window) = sliding_window {
            b.record_setting(SLIDING_WINDOW, sliding_window);
        }
        self.layers.sliding_window = sliding_window;
        self
    }

    /// The projection of Q or K, with its rows in the order that the RoPE pairing needs.
    ///
    /// transformers always pairs element `i` of a head with `i + width / 2`. Where GGUF pairs `2i` with `2i + 1`,
    /// transformers' rows are permuted to match, as llama.cpp's converter does.
    fn permuted_for_rope(&self, name: Name, heads: usize) -> Module {
        let width = self.layers.key_width;
        if self.layers.rope.pairing != Pairing::Adjacent || !width.is_multiple_of(2) {
            return name.into();
        }
        let stored_row = |row: usize| {
            let head = row / width;
            let pair = row % width / 2;
            let half = row % 2;
            head * width + half * (width / 2) + pair
        };
        name.with_rows(heads * width, (0..heads * width).map(stored_row))
    }

    fn project(&self, b: &mut Builder, projection: Projection, x: ValueId, width: usize) -> Result<ValueId> {
        let Layers { heads: kv_heads, group, key_width, value_width, .. } = self.layers;
        let keys_start = kv_heads * group * key_width;
        let values_start = keys_start + kv_heads * key_width;
        let fused = |start: usize| FUSED_QKV.fused_part(values_start + kv_heads * value_width, start..start + width);
        let module = match projection {
            Projection::Query if self.fused_qkv => fused(0),
            Projection::Key if self.fused_qkv => fused(keys_start),
            Projection::Value if self.fused_qkv => fused(values_start),
            Projection::Query => self.permuted_for_rope(QUERY, kv_heads * group),
            Projection::Key => self.permuted_for_rope(KEY, kv_heads),
            Projection::Value => VALUE.into(),
        };
        // The parts of one matrix must have one format.
        let role = if self.fused_qkv || projection == Projection::Value { Role::Value } else { Role::Other };
        b.linear_with(module, role, self.qkv_bias, x, width)
    }

    /// The attention itself, between the projections. Without `kv`, it shares the keys and values of the last layer in
    /// its pool that stored some.
    pub fn attend(&self, b: &mut Builder, mut q: ValueId, kv: Option<[ValueId; 2]>) -> Result<ValueId> {
        let heads = self.layers.heads * self.layers.group;
        let rotated_width = 2 * self.layers.rope.frequencies.len();
        if self.rotated_gain != 1.0 && rotated_width > 0 {
            let rotated = b.slice(q, heads, 0..rotated_width);
            let rotated = b.scale(rotated, self.rotated_gain);
            let rest = b.slice(q, heads, rotated_width..self.layers.key_width);
            q = b.join(rotated, rest, heads);
        }
        let sinks = if self.has_sinks { Some(b.f32_weight(SINKS, "", &[heads])?) } else { None };
        b.attend_with_bias(&self.layers, q, kv, self.scale, sinks.map(ScoreBias::Sinks))
    }

    /// Everything from a layer's normed input up to its output projection.
    pub fn build(&self, b: &mut Builder, decoder: &Decoder, x: ValueId, kv_source: KvSource) -> Result<MixerOutput> {
        let Layers { heads: kv_heads, group, key_width, value_width, .. } = self.layers;
        let heads = kv_heads * group;
        // With an output gate, each head of this projection is a query and then its gate.
        let projected_width = heads * key_width * if self.gated { 2 } else { 1 };
        let projected = self.project(b, Projection::Query, x, projected_width)?;
        let kv = match kv_source {
            KvSource::Own => Some(self.keys_and_values(b, decoder, x)?),
            KvSource::Shared => {
                for unused in [KEY, VALUE, KEY_NORM] {
                    b.allow_unused(unused);
                }
                None
            }
        };
        let q = if self.gated { b.slice(projected, heads, 0..key_width) } else { projected };
        let q = self.head_norm(b, decoder, QUERY_NORM, q)?;
        let mut value = self.attend(b, q, kv)?;
        if self.gated {
            let gate = b.slice(projected, heads, key_width..2 * key_width);
            value = b.gate(Activation::Sigmoid, gate, value);
        }
        if (self.gated || self.keys_are_values) && key_width != value_width {
            return Err(b.config.corrupt("its keys and values must be equally wide"));
        }
        Ok(MixerOutput { value, output: OUTPUT.into(), bias: self.output_bias })
    }

    /// Like [`Attention::build`], in a head that reads the keys and values of a model's layers, `of_model`. Those may
    /// have more query heads for each key head, and then the queries are repeated to fill their places.
    pub fn build_over(&self, b: &mut Builder, decoder: &Decoder, x: ValueId, of_model: &Layers) -> Result<MixerOutput> {
        let Layers { heads: kv_heads, group, key_width, value_width, .. } = self.layers;
        let q = b.linear(QUERY, x, kv_heads * group * key_width)?;
        let mut q = self.head_norm(b, decoder, QUERY_NORM, q)?;
        let full_width = kv_heads * of_model.group * key_width;
        while b.width(q) < full_width {
            q = b.join(q, q, kv_heads);
        }
        if b.width(q) > full_width {
            q = b.slice(q, kv_heads, 0..of_model.group * key_width);
        }
        let mut value = b.attend(of_model, q, None, self.scale)?;
        if group < of_model.group {
            value = b.slice(value, kv_heads, 0..group * value_width);
        }
        Ok(MixerOutput { value, output: OUTPUT.into(), bias: self.output_bias })
    }

    fn keys_and_values(&self, b: &mut Builder, decoder: &Decoder, x: ValueId) -> Result<[ValueId; 2]> {
        let Layers { heads: kv_heads, key_width, value_width, .. } = self.layers;
        let k = self.project(b, Projection::Key, x, kv_heads * key_width)?;
        let mut v =
            if self.keys_are_values { k } else { self.project(b, Projection::Value, x, kv_heads * value_width)? };
        let k = self.head_norm(b, decoder, KEY_NORM, k)?;
        if self.value_norm {
            v = b.push(Op::RmsNorm { x: v, len: value_width, weight: None, epsilon: decoder.epsilon }, b.width(v));
        }
        Ok([k, v])
    }

    /// Normalizes each head of Q or K, if the architecture does that.
    fn head_norm(&self, b: &mut Builder, decoder: &Decoder, module: Name, x: ValueId) -> Result<ValueId> {
        if !self.qk_norm {
            return Ok(x);
        }
        b.rms_norm(module, x, self.layers.key_width, decoder.epsilon, decoder.zero_centered_norms)
    }
}
