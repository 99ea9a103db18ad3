//! The pre-norm decoder: embedding, layers of attention and a gated feed-forward block, and the output projection.
//!
//! Executors fuse neighbours, so the order of nodes matters: Q, K and V follow each other, as do gate, up and their
//! product, and a projection is followed at once by its residual sum.

use super::{Bias, Builder, Config, Mixture, Name, rope};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Cache, Graph, Op, Pairing, Rope, ValueId, WeightId};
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
const ACTIVATIONS: [Name; 2] = [Name("hidden_activation", "hidden_act"), Name("", "hidden_activation")];
pub(crate) const SLIDING_WINDOW: Name = Name("attention.sliding_window", "sliding_window");

const EMBEDDING: Name = Name("token_embd", "model.embed_tokens");
const ATTENTION_NORM: Name = Name("attn_norm", "input_layernorm");
const QUERY: Name = Name("attn_q", "self_attn.q_proj");
const KEY: Name = Name("attn_k", "self_attn.k_proj");
const VALUE: Name = Name("attn_v", "self_attn.v_proj");
const ATTENTION_OUTPUT: Name = Name("attn_output", "self_attn.o_proj");
const FEED_FORWARD_NORM: Name = Name("ffn_norm", "post_attention_layernorm");
const QUERY_NORM: Name = Name("attn_q_norm", "self_attn.q_norm");
const KEY_NORM: Name = Name("attn_k_norm", "self_attn.k_norm");
// In a model with norms on both sides of a block.
const AFTER_ATTENTION: Name = Name("post_attention_norm", "post_attention_layernorm");
const BEFORE_FEED_FORWARD: Name = Name("ffn_norm", "pre_feedforward_layernorm");
const AFTER_FEED_FORWARD: Name = Name("post_ffw_norm", "post_feedforward_layernorm");
const GATE: Name = Name("ffn_gate", "mlp.gate_proj");
const UP: Name = Name("ffn_up", "mlp.up_proj");
const DOWN: Name = Name("ffn_down", "mlp.down_proj");
const OUTPUT_NORM: Name = Name("output_norm", "model.norm");
const OUTPUT: Name = Name("output", "lm_head");

const MAX_HEAD_WIDTH: usize = 1024;

/// A decoder's sizes, and the choices that an architecture may change.
pub(crate) struct Decoder {
    pub layers: usize,
    pub pairing: Pairing,
    pub qkv_bias: Bias,
    pub attention_output_bias: Bias,
    pub feed_forward_bias: Bias,
    /// Whether each head of Q and K has a norm.
    pub head_norms: bool,
    /// Whether a block's output has a norm too.
    pub outer_norms: bool,
    /// Whether transformers stores a norm's weight less one.
    pub norms_from_one: bool,
    pub embedding_scale: f32,
    /// Multiplies the attention scores.
    pub scale: f32,
    pub width: usize,
    pub heads: usize,
    pub key_width: usize,
    pub mixture: Option<Mixture>,
    activation: Activation,
    inner_width: usize,
    kv_heads: usize,
    value_width: usize,
    epsilon: f32,
}

/// Fails if a setting names another activation than its architecture's.
pub(crate) fn activation(config: Config, setting: Name, own: Activation) -> Result<()> {
    let names = if own == Activation::Silu { ["silu", "swish"] } else { ["gelu_pytorch_tanh", "gelu_new"] };
    match config.get::<&str>(setting)?.filter(|name| !names.contains(name)) {
        Some(other) => {
            let what = format_args!("the activation {}", quoted(other));
            Err(config.unsupported(what, format_args!("Use a model with {}.", names[0])))
        }
        None => Ok(()),
    }
}

impl Decoder {
    pub fn read(config: Config, own: Activation) -> Result<Decoder> {
        if config.get::<usize>(EXPERTS)?.is_some_and(|experts| experts > 0) {
            return Err(config.unsupported("a mixture of experts", "Use a dense model, or Qwen3-MoE."));
        }
        Decoder::with_experts(config, own, None)
    }

    pub fn with_experts(config: Config, own: Activation, mixture: Option<Mixture>) -> Result<Decoder> {
        ACTIVATIONS.into_iter().try_for_each(|setting| activation(config, setting, own))?;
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
            head_norms: false,
            outer_norms: false,
            norms_from_one: false,
            embedding_scale: 1.0,
            scale: (key_width as f32).sqrt().recip(),
            mixture,
            activation: own,
            width,
            inner_width: config.size(INNER_WIDTH, None)?,
            heads,
            kv_heads,
            key_width,
            value_width,
            epsilon: config.positive(&config.key(EPSILON), None)?,
        })
    }

    /// Tells whether a layer has a sliding window: as `layer_types` says, or else as `unlisted` does.
    pub fn sliding_layers<'a, F>(&self, config: Config<'a>, unlisted: F) -> Result<impl Fn(usize) -> bool + use<'a, F>>
    where
        F: Fn(usize) -> bool,
    {
        let kinds = config.metadata.get::<&[String]>("layer_types")?;
        if let Some(kinds) = kinds.filter(|kinds| kinds.len() != self.layers) {
            return Err(config.corrupt(format_args!("layer_types lists {} of {} layers", kinds.len(), self.layers)));
        }
        Ok(move |layer: usize| kinds.map_or_else(|| unlisted(layer), |kinds| kinds[layer] == "sliding_attention"))
    }

    /// `span` gives each layer's sliding window.
    pub fn build(&self, mut builder: Builder, span: impl Fn(usize) -> Option<usize>) -> Result<Graph> {
        let rope = rope::read(&mut builder, self, rope::Kind::Only)?;
        self.build_with(builder, vec![rope], |layer| (span(layer), 0))
    }

    /// `kind` gives each layer's sliding window, and its index into `ropes`, each with its factor on scores.
    pub fn build_with(
        &self,
        mut builder: Builder,
        ropes: Vec<(Rope, f32)>,
        kind: impl Fn(usize) -> (Option<usize>, usize),
    ) -> Result<Graph> {
        let (b, (ropes, gains)): (_, (Vec<_>, Vec<_>)) = (&mut builder, ropes.into_iter().unzip());
        let (table, output, vocabulary) = self.tables(b)?;
        let sizes = [
            (LAYERS, self.layers),
            (WIDTH, self.width),
            (INNER_WIDTH, self.inner_width),
            (HEADS, self.heads),
            (KV_HEADS, self.kv_heads),
            (KEY_WIDTH, self.key_width),
            (VALUE_WIDTH, self.value_width),
            (VOCABULARY, vocabulary),
        ];
        let window = (0..self.layers).find_map(|layer| Some((SLIDING_WINDOW, kind(layer).0?)));
        sizes.into_iter().chain(window).for_each(|(name, size)| b.note(name, size));
        b.note(EPSILON, self.epsilon);
        let mut x = b.push(Op::Embed { table, scale: self.embedding_scale }, self.width);
        for layer in 0..self.layers {
            x = b.in_layer(layer, self.layers, |b| {
                let x = self.attention(b, x, layer, kind(layer).0, self.scale * gains[kind(layer).1])?;
                self.feed_forward(b, x)
            })?;
        }
        let x = self.norm(b, OUTPUT_NORM, x)?;
        b.project(OUTPUT, output, Bias::Optional, x, vocabulary)?;
        let (key_width, value_width) = (self.key_width, self.value_width);
        let rope_of = (0..self.layers).map(|layer| kind(layer).1).collect();
        builder.finish(Cache { layers: self.layers, heads: self.kv_heads, key_width, value_width, ropes, rope_of })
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

    fn attention(
        &self,
        b: &mut Builder,
        mut x: ValueId,
        layer: usize,
        span: Option<usize>,
        scale: f32,
    ) -> Result<ValueId> {
        let normed = self.norm(b, ATTENTION_NORM, x)?;
        let mut q = b.linear(QUERY, Role::Other, self.qkv_bias, normed, self.heads * self.key_width)?;
        let mut k = b.linear(KEY, Role::Other, self.qkv_bias, normed, self.kv_heads * self.key_width)?;
        let v = b.linear(VALUE, Role::Value, self.qkv_bias, normed, self.kv_heads * self.value_width)?;
        if self.head_norms {
            q = b.rms_norm(QUERY_NORM, q, self.key_width, self.epsilon, self.norms_from_one)?;
            k = b.rms_norm(KEY_NORM, k, self.key_width, self.epsilon, self.norms_from_one)?;
        }
        let width = self.heads * self.value_width;
        let mut mixed = b.push(Op::Attention { q, k, v, layer, scale, span }, width);
        if layer + 1 == self.layers {
            // The last keys are stored, so nothing further on matters for a row whose logits nobody wants.
            mixed = b.push(Op::Select { x: mixed }, width);
            x = b.push(Op::Select { x }, self.width);
        }
        let out = b.linear(ATTENTION_OUTPUT, Role::Other, self.attention_output_bias, mixed, self.width)?;
        self.residual(b, AFTER_ATTENTION, x, out)
    }

    fn feed_forward(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let normed = self.norm(b, if self.outer_norms { BEFORE_FEED_FORWARD } else { FEED_FORWARD_NORM }, x)?;
        if let Some(mixture) = &self.mixture
            && let Some(out) = mixture.build(b, normed, self.activation)?
        {
            return self.residual(b, AFTER_FEED_FORWARD, x, out);
        }
        let gate = b.linear(GATE, Role::Other, self.feed_forward_bias, normed, self.inner_width)?;
        let up = b.linear(UP, Role::Other, self.feed_forward_bias, normed, self.inner_width)?;
        let inner = b.push(Op::Activate { x: gate, activation: self.activation, up: Some(up) }, self.inner_width);
        let out = b.linear(DOWN, Role::Down, self.feed_forward_bias, inner, self.width)?;
        self.residual(b, AFTER_FEED_FORWARD, x, out)
    }

    fn residual(&self, b: &mut Builder, norm: Name, x: ValueId, out: ValueId) -> Result<ValueId> {
        let out = if self.outer_norms { self.norm(b, norm, out)? } else { out };
        Ok(b.push(Op::Add { a: x, b: out }, self.width))
    }

    fn norm(&self, b: &mut Builder, module: Name, x: ValueId) -> Result<ValueId> {
        b.rms_norm(module, x, self.width, self.epsilon, self.norms_from_one)
    }
}
