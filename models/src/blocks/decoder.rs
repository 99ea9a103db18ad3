//! The pre-norm decoder: an embedding, layers that mix tokens and then feed forward, and the output projection.
//!
//! Executors fuse neighbours, so the order of nodes matters: Q, K and V follow each other, as do gate, up and their
//! product, and a projection is followed at once by its residual sum.

use super::{Attention, Bias, Builder, Config, FeedForward, Module, Name};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Graph, Index, Op, ValueId, WeightId};
use crate::quant::Role;

pub(crate) const TRAINED_WINDOW: Name = Name("context_length", "max_position_embeddings");
pub(crate) const LAYERS: Name = Name("block_count", "num_hidden_layers");
/// GGUF counts the layers that draft tokens among the others.
const DRAFTING_LAYERS: Name = Name("nextn_predict_layers", "");
pub(crate) const WIDTH: Name = Name("embedding_length", "hidden_size");
const EPSILON: Name = Name("attention.layer_norm_rms_epsilon", "rms_norm_eps");
const VOCABULARY: Name = Name("vocab_size", "vocab_size");
const SOFT_CAP: Name = Name("final_logit_softcapping", "final_logit_softcapping");
const ACTIVATIONS: [Name; 2] = [Name("hidden_activation", "hidden_act"), Name("", "hidden_activation")];

const EMBEDDING: Name = Name("token_embd", "model.embed_tokens");
const MIXER_NORM: Name = Name("attn_norm", "input_layernorm");
const OUTPUT_NORM: Name = Name("output_norm", "model.norm");
const OUTPUT: Name = Name("output", "lm_head");
// In a model with norms on both sides of a block.
const AFTER_MIXER: Name = Name("post_attention_norm", "post_attention_layernorm");
pub(crate) const BEFORE_FEED_FORWARD: Name = Name("ffn_norm", "pre_feedforward_layernorm");
pub(crate) const AFTER_FEED_FORWARD: Name = Name("post_ffw_norm", "post_feedforward_layernorm");

pub(crate) const MAX_LAYERS: usize = 1 << 12;

/// A decoder's sizes, and the choices that an architecture may change.
pub(crate) struct Decoder {
    pub layers: usize,
    /// The leading layers that keep something of each token. Those after them run only for the logits that are wanted.
    pub keeping: usize,
    pub width: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub feed_forward_norm: Name,
    /// Whether a block's output has a norm too.
    outer_norms: bool,
    /// Whether transformers stores a norm's weight less one.
    pub norms_from_one: bool,
    embedding_scale: f32,
    soft_cap: Option<f32>,
}

/// What a layer's tokens took from each other, and the projection that it has yet to pass.
pub(crate) struct Mixed {
    pub value: ValueId,
    pub output: Module,
    pub bias: Bias,
}

/// The first value of a graph, and what its last node needs.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub embedded: ValueId,
    pub vocabulary: usize,
    output: WeightId,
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
        ACTIVATIONS.into_iter().try_for_each(|setting| activation(config, setting, own))?;
        let layers = config.size(LAYERS, None)?.saturating_sub(config.get(DRAFTING_LAYERS)?.unwrap_or(0));
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(config.corrupt(format_args!("it cannot have {layers} layers")));
        }
        Ok(Decoder {
            layers,
            keeping: layers,
            width: config.size(WIDTH, None)?,
            epsilon: config.positive(&config.key(EPSILON), None)?,
            activation: own,
            feed_forward_norm: Name("ffn_norm", "post_attention_layernorm"),
            outer_norms: false,
            norms_from_one: false,
            embedding_scale: 1.0,
            soft_cap: config.get(SOFT_CAP)?.filter(|&cap: &f32| cap > 0.0),
        })
    }

    /// Gemma's choices.
    pub fn with_outer_norms(self) -> Decoder {
        let embedding_scale = (self.width as f32).sqrt();
        Decoder { feed_forward_norm: BEFORE_FEED_FORWARD, outer_norms: true, embedding_scale, ..self }
    }

    /// A whole model whose layers all have attention.
    pub fn with_attention<'k>(
        &self,
        builder: Builder,
        feed_forward: &FeedForward,
        of: impl Fn(usize) -> &'k Attention,
    ) -> Result<Graph> {
        self.build(builder, feed_forward, |b, layer, x| of(layer).build(b, self, x, true))
    }

    /// A whole model. `mixer` gets a layer's index and its normed input.
    pub fn build(
        &self,
        mut builder: Builder,
        feed_forward: &FeedForward,
        mixer: impl Fn(&mut Builder, usize, ValueId) -> Result<Mixed>,
    ) -> Result<Graph> {
        let ends = self.begin(&mut builder)?;
        self.stack(builder, ends, |b, layer, x| {
            let x = self.mix(b, layer, x, |b, x| mixer(b, layer, x))?;
            let normed = self.norm(b, self.feed_forward_norm, x)?;
            let out = feed_forward.build(b, self.activation, normed)?;
            self.residual(b, AFTER_FEED_FORWARD, x, out)
        })
    }

    pub fn begin(&self, b: &mut Builder) -> Result<Ends> {
        let rows = b.shape(EMBEDDING, "weight").and_then(|shape| shape.first().copied());
        let vocabulary = b.config.size(VOCABULARY, rows.or(Some(1)))?;
        let tied = match b.config.is_gguf {
            _ if b.embeds => true,
            true => b.shape(OUTPUT, "weight").is_none(),
            false => b.config.metadata.get("tie_word_embeddings")?.unwrap_or(false),
        };
        b.note_sizes([(LAYERS, self.layers), (WIDTH, self.width), (VOCABULARY, vocabulary)]);
        b.note(EPSILON, self.epsilon);
        let shape = &[vocabulary, self.width];
        let table = b.matrix(EMBEDDING, if tied { Role::Output } else { Role::Other }, shape, 1)?;
        let output = if tied { table } else { b.matrix(OUTPUT, Role::Output, shape, 1)? };
        b.skip(OUTPUT);
        Ok(Ends {
            embedded: b.push(Op::Embed { table, scale: self.embedding_scale, by: Index::Token }, self.width),
            vocabulary,
            output,
        })
    }

    /// Builds each whole layer with `layer`, and ends the graph.
    pub fn stack(
        &self,
        mut builder: Builder,
        ends: Ends,
        layer: impl Fn(&mut Builder, usize, ValueId) -> Result<ValueId>,
    ) -> Result<Graph> {
        let (b, mut x) = (&mut builder, ends.embedded);
        for index in 0..self.layers {
            x = b.in_layer(index, self.layers, |b| layer(b, index, x))?;
        }
        for index in self.layers..b.config.size(LAYERS, None)?.min(MAX_LAYERS) {
            b.in_layer(index, self.layers, |b| b.skip(Name("", "")));
        }
        let x = self.norm(b, OUTPUT_NORM, x)?;
        if b.embeds {
            return builder.finish();
        }
        let x = b.project(OUTPUT, ends.output, Bias::Optional, x, ends.vocabulary)?;
        if let Some(cap) = self.soft_cap {
            b.note(SOFT_CAP, cap);
            b.push(Op::Cap { x, cap }, ends.vocabulary);
        }
        builder.finish()
    }

    /// The first half of a layer.
    pub fn mix(
        &self,
        b: &mut Builder,
        layer: usize,
        x: ValueId,
        mixer: impl FnOnce(&mut Builder, ValueId) -> Result<Mixed>,
    ) -> Result<ValueId> {
        let normed = self.norm(b, MIXER_NORM, x)?;
        let Mixed { value, output, bias } = mixer(b, normed)?;
        // Once the last keys are stored, nothing further on matters for a row whose logits nobody wants.
        let value = if layer + 1 == self.keeping { b.select(value) } else { value };
        let x = b.current(x);
        let out = b.linear(output, Role::Other, bias, value, self.width)?;
        self.residual(b, AFTER_MIXER, x, out)
    }

    pub fn residual(&self, b: &mut Builder, norm: Name, x: ValueId, out: ValueId) -> Result<ValueId> {
        let out = if self.outer_norms { self.norm(b, norm, out)? } else { out };
        Ok(b.add(x, out))
    }

    pub fn norm(&self, b: &mut Builder, module: Name, x: ValueId) -> Result<ValueId> {
        b.rms_norm(module, x, self.width, self.epsilon, self.norms_from_one)
    }
}
