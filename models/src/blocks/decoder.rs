//! The pre-norm decoder: embedding, layers of attention and SwiGLU, and the output projection.
//!
//! Executors fuse neighbours, so the order of nodes matters: Q, K and V follow each other, as do gate, up and their
//! product, and a projection is followed at once by its residual sum.

use super::{Builder, Config, Name, rope};
use crate::error::{Result, quoted};
use crate::graph::{Cache, Graph, Op, Pairing, ValueId, WeightId};
use crate::quant::Role;

const LAYERS: Name = Name("block_count", "num_hidden_layers");
const WIDTH: Name = Name("embedding_length", "hidden_size");
const INNER_WIDTH: Name = Name("feed_forward_length", "intermediate_size");
const HEADS: Name = Name("attention.head_count", "num_attention_heads");
const KV_HEADS: Name = Name("attention.head_count_kv", "num_key_value_heads");
const KEY_WIDTH: Name = Name("attention.key_length", "head_dim");
const VALUE_WIDTH: Name = Name("attention.value_length", "head_dim");
const EPSILON: Name = Name("attention.layer_norm_rms_epsilon", "rms_norm_eps");
const VOCABULARY: Name = Name("vocab_size", "vocab_size");
const EXPERTS: Name = Name("expert_count", "num_local_experts");
const ACTIVATION: Name = Name("hidden_activation", "hidden_act");

const EMBEDDING: Name = Name("token_embd", "model.embed_tokens");
const ATTENTION_NORM: Name = Name("attn_norm", "input_layernorm");
const QUERY: Name = Name("attn_q", "self_attn.q_proj");
const KEY: Name = Name("attn_k", "self_attn.k_proj");
const VALUE: Name = Name("attn_v", "self_attn.v_proj");
const ATTENTION_OUTPUT: Name = Name("attn_output", "self_attn.o_proj");
const FEED_FORWARD_NORM: Name = Name("ffn_norm", "post_attention_layernorm");
const GATE: Name = Name("ffn_gate", "mlp.gate_proj");
const UP: Name = Name("ffn_up", "mlp.up_proj");
const DOWN: Name = Name("ffn_down", "mlp.down_proj");
const OUTPUT_NORM: Name = Name("output_norm", "model.norm");
const OUTPUT: Name = Name("output", "lm_head");

const MAX_HEAD_WIDTH: usize = 1024;

/// Whether a projection's bias must be in the files. One that is there is always used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bias {
    Required,
    Optional,
}

/// A decoder's sizes, and the choices that an architecture may change.
pub(crate) struct Decoder {
    pub layers: usize,
    pub pairing: Pairing,
    pub qkv_bias: Bias,
    pub attention_output_bias: Bias,
    pub feed_forward_bias: Bias,
    width: usize,
    inner_width: usize,
    heads: usize,
    kv_heads: usize,
    key_width: usize,
    value_width: usize,
    epsilon: f32,
}

impl Decoder {
    pub fn read(config: Config) -> Result<Decoder> {
        if config.get::<usize>(EXPERTS)?.is_some_and(|experts| experts > 0) {
            return Err(config.unsupported("a mixture of experts", "Use a dense model."));
        }
        if let Some(activation) = config.get::<&str>(ACTIVATION)?.filter(|name| !matches!(*name, "silu" | "swish")) {
            let what = format_args!("the activation {}", quoted(activation));
            return Err(config.unsupported(what, "Use a model with silu."));
        }
        let (width, heads) = (config.size(WIDTH, None)?, config.size(HEADS, None)?);
        let kv_heads = config.size(KV_HEADS, Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(config.corrupt(format_args!("its {heads} heads cannot share {kv_heads} key heads evenly")));
        }
        let key_width = config.size(KEY_WIDTH, Some(width / heads))?;
        let value_width = config.size(VALUE_WIDTH, Some(width / heads))?;
        if key_width.max(value_width) > MAX_HEAD_WIDTH {
            let what = format_args!("heads of {} elements", key_width.max(value_width));
            return Err(config.unsupported(what, format_args!("The most is {MAX_HEAD_WIDTH}.")));
        }
        Ok(Decoder {
            layers: config.size(LAYERS, None)?,
            pairing: Pairing::Halves,
            qkv_bias: Bias::Optional,
            attention_output_bias: Bias::Optional,
            feed_forward_bias: Bias::Optional,
            width,
            inner_width: config.size(INNER_WIDTH, None)?,
            heads,
            kv_heads,
            key_width,
            value_width,
            epsilon: config.positive(&config.key(EPSILON), None)?,
        })
    }

    /// `span` gives each layer's sliding window.
    pub fn build(&self, mut builder: Builder, span: impl Fn(usize) -> Option<usize>) -> Result<Graph> {
        let b = &mut builder;
        let rope = rope::read(b, self.key_width, self.pairing)?;
        let (table, output, vocabulary) = self.tables(b)?;
        let mut x = b.push(Op::Embed { table }, self.width);
        for layer in 0..self.layers {
            x = b.in_layer(layer, self.layers, |b| {
                let x = self.attention(b, x, layer, span(layer))?;
                self.feed_forward(b, x)
            })?;
        }
        let x = self.norm(b, OUTPUT_NORM, x)?;
        project(b, OUTPUT, output, Bias::Optional, x, vocabulary)?;
        let (key_width, value_width) = (self.key_width, self.value_width);
        builder.finish(Cache { layers: self.layers, heads: self.kv_heads, key_width, value_width, rope })
    }

    /// The embedding table, the output matrix, which may be the same weight, and their rows.
    fn tables(&self, b: &mut Builder) -> Result<(WeightId, WeightId, usize)> {
        let rows = b.shape(EMBEDDING, "weight").and_then(|shape| shape.first().copied());
        let vocabulary = b.config.size(VOCABULARY, rows.or(Some(1)))?;
        let tied = match b.config.is_gguf {
            true => b.shape(OUTPUT, "weight").is_none(),
            false => b.config.metadata.get("tie_word_embeddings")?.unwrap_or(false),
        };
        let table = b.matrix(EMBEDDING, if tied { Role::Output } else { Role::Other }, vocabulary, self.width)?;
        if tied {
            b.skip(OUTPUT);
            return Ok((table, table, vocabulary));
        }
        Ok((table, b.matrix(OUTPUT, Role::Output, vocabulary, self.width)?, vocabulary))
    }

    fn attention(&self, b: &mut Builder, mut x: ValueId, layer: usize, span: Option<usize>) -> Result<ValueId> {
        let normed = self.norm(b, ATTENTION_NORM, x)?;
        let q = linear(b, QUERY, Role::Other, self.qkv_bias, normed, self.heads * self.key_width)?;
        let k = linear(b, KEY, Role::Other, self.qkv_bias, normed, self.kv_heads * self.key_width)?;
        let v = linear(b, VALUE, Role::Value, self.qkv_bias, normed, self.kv_heads * self.value_width)?;
        let (scale, width) = ((self.key_width as f32).sqrt().recip(), self.heads * self.value_width);
        let mut mixed = b.push(Op::Attention { q, k, v, layer, scale, span }, width);
        if layer + 1 == self.layers {
            // The last keys are stored, so nothing further on matters for a row whose logits nobody wants.
            mixed = b.push(Op::Select { x: mixed }, width);
            x = b.push(Op::Select { x }, self.width);
        }
        let out = linear(b, ATTENTION_OUTPUT, Role::Other, self.attention_output_bias, mixed, self.width)?;
        Ok(b.push(Op::Add { a: x, b: out }, self.width))
    }

    fn feed_forward(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let normed = self.norm(b, FEED_FORWARD_NORM, x)?;
        let gate = linear(b, GATE, Role::Other, self.feed_forward_bias, normed, self.inner_width)?;
        let up = linear(b, UP, Role::Other, self.feed_forward_bias, normed, self.inner_width)?;
        let inner = b.push(Op::SwiGlu { gate, up }, self.inner_width);
        let out = linear(b, DOWN, Role::Down, self.feed_forward_bias, inner, self.width)?;
        Ok(b.push(Op::Add { a: x, b: out }, self.width))
    }

    fn norm(&self, b: &mut Builder, module: Name, x: ValueId) -> Result<ValueId> {
        let weight = b.vector(module, "weight", self.width)?;
        Ok(b.push(Op::RmsNorm { x, weight, epsilon: self.epsilon }, self.width))
    }
}

fn linear(b: &mut Builder, module: Name, role: Role, bias: Bias, x: ValueId, width: usize) -> Result<ValueId> {
    let weight = b.matrix(module, role, width, b.width(x))?;
    project(b, module, weight, bias, x, width)
}

fn project(b: &mut Builder, module: Name, weight: WeightId, bias: Bias, x: ValueId, width: usize) -> Result<ValueId> {
    let has_bias = bias == Bias::Required || b.shape(module, "bias").is_some();
    let bias = has_bias.then(|| b.vector(module, "bias", width)).transpose()?;
    Ok(b.push(Op::MatMul { x, weight, bias }, width))
}
