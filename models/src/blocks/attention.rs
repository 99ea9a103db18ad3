//! Attention with grouped heads.

use super::{Bias, Builder, Config, Decoder, Mixed, Module, Name, rope};
use crate::error::Result;
use crate::graph::{Activation, Layers, Op, Pairing, Rope, ValueId};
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
const QUERY_NORM: Name = Name("attn_q_norm", "self_attn.q_norm");
const KEY_NORM: Name = Name("attn_k_norm", "self_attn.k_norm");

pub(super) const MAX_HEAD_WIDTH: usize = 1024;
const MAX_HEADS: usize = 1024;

/// One kind of layer, and the choices that an architecture may change.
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
    pub head_norms: bool,
    /// Whether each head of V has one, without a weight.
    pub value_norm: bool,
    /// Whether V is K's projection.
    pub keys_are_values: bool,
    /// Whether each head of Q comes with a gate for its output.
    pub gated: bool,
}

impl Attention {
    /// With the sizes of `layer`, and no rotation yet.
    pub fn read(b: &mut Builder, decoder: &Decoder, layer: usize) -> Result<Attention> {
        let (config, heads) = (b.config, b.config.size_in(HEADS, layer, None)?);
        let [key_width, value_width] =
            [KEY_WIDTH, VALUE_WIDTH].map(|name| config.size(name, Some(decoder.width / heads)));
        let (kv_heads, key_width, value_width) =
            (config.size_in(KV_HEADS, layer, Some(heads))?, key_width?, value_width?);
        b.note_sizes([(KV_HEADS, kv_heads), (KEY_WIDTH, key_width), (VALUE_WIDTH, value_width)]);
        Attention::sized(b, layer, kv_heads, [key_width, value_width])
    }

    pub fn sized(b: &mut Builder, layer: usize, kv_heads: usize, widths: [usize; 2]) -> Result<Attention> {
        let heads = b.config.size_in(HEADS, layer, None)?;
        b.note(HEADS, heads);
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
        } else if key_width.max(value_width) > MAX_HEAD_WIDTH {
            let what = format_args!("heads of {} elements", key_width.max(value_width));
            return Err(config.unsupported(what, format_args!("The most is {MAX_HEAD_WIDTH}.")));
        }
        let rope = Rope { pairing: Pairing::Halves, frequencies: Vec::new() };
        Ok(Attention {
            layers: Layers {
                count: 0,
                heads: kv_heads,
                group: heads / kv_heads,
                key_width,
                value_width,
                rope,
                sliding_window: None,
            },
            scale: (key_width as f32).sqrt().recip(),
            rotated_gain: 1.0,
            qkv_bias: Bias::Optional,
            output_bias: Bias::Optional,
            head_norms: false,
            value_norm: false,
            keys_are_values: false,
            gated: false,
        })
    }

    /// YaRN lengthens the rotated part of both queries and keys. That is the same as applying the gain of both to that
    /// part of the queries alone, or to the scores if the whole head rotates.
    pub fn rotated(mut self, b: &mut Builder, kind: rope::Kind) -> Result<Attention> {
        let (frequencies, gain) = rope::read(b, self.layers.key_width, kind)?;
        let rotates_whole_head = 2 * frequencies.len() == self.layers.key_width;
        self.layers.rope.frequencies = frequencies;
        if rotates_whole_head || b.as_release_0_1_0 {
            self.scale *= gain;
        } else if gain != 1.0 {
            self.rotated_gain = gain;
            b.notes.differs_from_0_1_0 = true;
        }
        Ok(self)
    }

    pub fn sliding(mut self, b: &mut Builder, sliding_window: Option<usize>) -> Attention {
        b.note_sizes(sliding_window.map(|sliding_window| (SLIDING_WINDOW, sliding_window)));
        self.layers.sliding_window = sliding_window;
        self
    }

    /// transformers always turns a head's halves together, so it has the rows of adjacent pairs in another order.
    fn turning(&self, name: Name, heads: usize) -> Module {
        let width = self.layers.key_width;
        let stored = |row: usize| row / width * width + row % 2 * (width / 2) + row % width / 2;
        match self.layers.rope.pairing {
            Pairing::Adjacent if width.is_multiple_of(2) => name.outputs(heads * width, (0..heads * width).map(stored)),
            _ => name.into(),
        }
    }

    /// The attention itself, between the projections. Without `kv`, it reads the last such layer's keys and values.
    pub fn attend(&self, b: &mut Builder, mut q: ValueId, kv: Option<[ValueId; 2]>) -> Result<ValueId> {
        let heads = self.layers.heads * self.layers.group;
        let rotated_width = 2 * self.layers.rope.frequencies.len();
        if self.rotated_gain != 1.0 && rotated_width > 0 {
            let rotated = b.slice(q, heads, 0..rotated_width);
            let rotated = b.scale(rotated, self.rotated_gain);
            let rest = b.slice(q, heads, rotated_width..self.layers.key_width);
            q = b.join(rotated, rest, heads);
        }
        b.attend(&self.layers, q, kv, self.scale)
    }

    /// Unless it `keeps` its own, it reads the keys and values of the last layer of its kind that does.
    pub fn build(&self, b: &mut Builder, decoder: &Decoder, x: ValueId, keeps: bool) -> Result<Mixed> {
        let Layers { heads: kv_heads, group, key_width, value_width, .. } = self.layers;
        let (heads, epsilon) = (kv_heads * group, decoder.epsilon);
        let query_width = heads * key_width * (1 + usize::from(self.gated));
        let both = b.linear(self.turning(QUERY, heads), Role::Other, self.qkv_bias, x, query_width)?;
        let normed = |b: &mut Builder, module, x| match self.head_norms {
            true => b.rms_norm(module, x, key_width, epsilon, decoder.norms_from_one),
            false => Ok(x),
        };
        let kv = if keeps {
            let k = b.linear(self.turning(KEY, kv_heads), Role::Other, self.qkv_bias, x, kv_heads * key_width)?;
            let v = if self.keys_are_values {
                k
            } else {
                b.linear(VALUE, Role::Value, self.qkv_bias, x, kv_heads * value_width)?
            };
            let norm = Op::RmsNorm { x: v, len: value_width, weight: None, epsilon };
            Some([normed(b, KEY_NORM, k)?, if self.value_norm { b.push(norm, b.width(v)) } else { v }])
        } else {
            [KEY, VALUE, KEY_NORM].into_iter().for_each(|unused| b.skip(unused));
            None
        };
        let q = if self.gated { b.slice(both, heads, 0..key_width) } else { both };
        let q = normed(b, QUERY_NORM, q)?;
        let mut value = self.attend(b, q, kv)?;
        if self.gated {
            let gate = b.slice(both, heads, key_width..2 * key_width);
            value = b.gate(Activation::Sigmoid, gate, value);
        }
        if (self.gated || self.keys_are_values) && key_width != value_width {
            return Err(b.config.corrupt("its keys and values must be equally wide"));
        }
        Ok(Mixed { value, output: OUTPUT.into(), bias: self.output_bias })
    }
}
