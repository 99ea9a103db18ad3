//! The pre-norm decoder: an embedding, layers that mix tokens and then feed forward, and the output projection.
//!
//! Executors fuse neighbours, so the order of nodes matters: Q, K and V follow each other, as do gate, up and their
//! product, and a projection is followed at once by its residual sum.

use super::{Attention, Bias, Builder, Config, FeedForward, KvSource, Module, Name, pooling};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Graph, Index, Op, ValueId, WeightId};
use crate::quant::Role;

pub(crate) const CONTEXT_LENGTH: Name = Name("context_length", "max_position_embeddings");
pub(crate) const LAYERS: Name = Name("block_count", "num_hidden_layers");
/// The multi-token prediction (MTP) layers, which GGUF counts in `block_count`.
pub(crate) const MTP_LAYERS: Name = Name::gguf_only("nextn_predict_layers");
pub(crate) const HIDDEN_SIZE: Name = Name("embedding_length", "hidden_size");
pub(crate) const EPSILON: Name = Name("attention.layer_norm_rms_epsilon", "rms_norm_eps");
const VOCABULARY: Name = Name("vocab_size", "vocab_size");
const SOFT_CAP: Name = Name("final_logit_softcapping", "final_logit_softcapping");
const ACTIVATIONS: [Name; 2] = [Name("hidden_activation", "hidden_act"), Name::transformers_only("hidden_activation")];

pub(crate) const EMBEDDING: Name = Name("token_embd", "model.embed_tokens");
pub(crate) const MIXER_NORM: Name = Name("attn_norm", "input_layernorm");
pub(crate) const OUTPUT_NORM: Name = Name("output_norm", "model.norm");
/// The key of a setting that is there if `tie_word_embeddings` counts only for a model without an output matrix.
pub(crate) const MAY_BE_UNTIED: &str = "may_be_untied";
const OUTPUT: Name = Name("output", "lm_head");
// In a model with norms on both sides of a block.
const AFTER_MIXER: Name = Name("post_attention_norm", "post_attention_layernorm");
pub(crate) const BEFORE_FEED_FORWARD: Name = Name("ffn_norm", "pre_feedforward_layernorm");
pub(crate) const AFTER_FEED_FORWARD: Name = Name("post_ffw_norm", "post_feedforward_layernorm");

pub(crate) const MAX_LAYERS: usize = 1 << 12;

/// A decoder's sizes, and the choices that an architecture may change.
pub(crate) struct Decoder {
    pub layers: usize,
    /// How many leading layers write a KV cache or a state of their own. The layers after them run only for the rows
    /// whose logits are wanted.
    pub caching_layers: usize,
    /// After each of so many leading layers, a further part of an image's rows is added.
    pub deepstack_layers: usize,
    pub width: usize,
    pub epsilon: f32,
    pub activation: Activation,
    pub feed_forward_norm: Name,
    /// Whether a block's output has a norm too, before the residual sum.
    post_norms: bool,
    /// Whether transformers' norms multiply by `1 + weight`, and not by `weight`.
    pub zero_centered_norms: bool,
    embedding_scale: f32,
    soft_cap: Option<f32>,
}

/// The output of a layer's token mixer (attention or linear attention), and the output projection that is still to be
/// applied. The decoder applies it, so that it can first drop the rows whose logits are not wanted.
pub(crate) struct MixerOutput {
    pub value: ValueId,
    pub output: Module,
    pub bias: Bias,
}

/// The embedded tokens, which are a graph's first value, and the output matrix, which may be the same table.
#[derive(Clone, Copy)]
pub(crate) struct Embeddings {
    pub embedded: ValueId,
    pub vocabulary: usize,
    output: WeightId,
}

/// Fails if a setting names another activation than the architecture's, which is `expected`.
pub(crate) fn check_activation(config: Config, setting: Name, expected: Activation) -> Result<()> {
    let names = if expected == Activation::Silu { ["silu", "swish"] } else { ["gelu_pytorch_tanh", "gelu_new"] };
    if let Some(found) = config.get::<&str>(setting)?
        && !names.contains(&found)
    {
        let what = format_args!("the activation {}", quoted(found));
        return Err(config.unsupported(what, format_args!("Use a model with {}.", names[0])));
    }
    Ok(())
}

impl Decoder {
    pub fn read(config: Config, activation: Activation) -> Result<Decoder> {
        let stored_layers = config.size(LAYERS, None)?;
        let mtp_layers = config.get(MTP_LAYERS)?.unwrap_or(0);
        Decoder::with_layers(config, activation, stored_layers.saturating_sub(mtp_layers))
    }

    /// Like [`Decoder::read`], for a given number of layers.
    pub fn with_layers(config: Config, activation: Activation, layers: usize) -> Result<Decoder> {
        for setting in ACTIVATIONS {
            check_activation(config, setting, activation)?;
        }
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(config.corrupt(format_args!("it cannot have {layers} layers")));
        }
        Ok(Decoder {
            layers,
            caching_layers: layers,
            deepstack_layers: 0,
            width: config.size(HIDDEN_SIZE, None)?,
            epsilon: config.positive(&config.key(EPSILON), None)?,
            activation,
            feed_forward_norm: Name("ffn_norm", "post_attention_layernorm"),
            post_norms: false,
            zero_centered_norms: false,
            embedding_scale: 1.0,
            soft_cap: config.get(SOFT_CAP)?.filter(|&cap: &f32| cap > 0.0),
        })
    }

    /// Gemma's variant, which has a norm on both sides of each block and multiplies the embedding by √width.
    pub fn with_post_norms(self) -> Decoder {
        let embedding_scale = (self.width as f32).sqrt();
        Decoder { feed_forward_norm: BEFORE_FEED_FORWARD, post_norms: true, embedding_scale, ..self }
    }

    /// Builds a whole model whose layers all have attention. `attention_of` gives that of each layer.
    pub fn build_with_attention<'k>(
        &self,
        builder: Builder,
        feed_forward: &FeedForward,
        attention_of: impl Fn(usize) -> &'k Attention,
    ) -> Result<Graph> {
        self.build(builder, feed_forward, |b, layer, x| attention_of(layer).build(b, self, x, KvSource::Own))
    }

    /// Builds a whole model. `mixer` builds a layer's token mixer from the layer's index and its normed input.
    pub fn build(
        &self,
        mut builder: Builder,
        feed_forward: &FeedForward,
        mixer: impl Fn(&mut Builder, usize, ValueId) -> Result<MixerOutput>,
    ) -> Result<Graph> {
        let embeddings = self.embed_tokens(&mut builder)?;
        self.build_layers(builder, embeddings, |b, layer, x| {
            let x = self.mixer_block(b, layer, x, |b, x| mixer(b, layer, x))?;
            let x = self.feed_forward_block(b, feed_forward, x)?;
            if layer >= self.deepstack_layers {
                return Ok(x);
            }
            let image = b.push(Op::ImagePart { part: layer + 1 }, self.width);
            Ok(b.add(x, image))
        })
    }

    /// Starts the graph with the token embedding, and adds the output matrix to its weights.
    pub fn embed_tokens(&self, b: &mut Builder) -> Result<Embeddings> {
        let stored_rows = b.stored_rows(EMBEDDING).unwrap_or(1);
        let vocabulary = b.config.size(VOCABULARY, Some(stored_rows))?;
        let tied = match b.config.is_gguf {
            _ if b.is_embedder => true,
            true => b.shape(OUTPUT, "weight").is_none(),
            // Mistral 3's outer settings say by default that it is tied, also where it has a head of its own.
            false if b.config.metadata.value(MAY_BE_UNTIED).is_some() && b.shape(OUTPUT, "weight").is_some() => false,
            false => b.config.metadata.get("tie_word_embeddings")?.unwrap_or(false),
        };
        b.record_sizes([(LAYERS, self.layers), (HIDDEN_SIZE, self.width), (VOCABULARY, vocabulary)]);
        b.record_setting(EPSILON, self.epsilon);
        let shape = &[vocabulary, self.width];
        let table = b.matrix(EMBEDDING, if tied { Role::Output } else { Role::Other }, shape, 1)?;
        let output = if tied { table } else { b.matrix(OUTPUT, Role::Output, shape, 1)? };
        b.allow_unused(OUTPUT);
        let embedded = b.push(Op::Embed { table, scale: self.embedding_scale, by: Index::Token }, self.width);
        Ok(Embeddings { embedded, vocabulary, output })
    }

    /// Builds each whole layer with `build_layer`, and ends the graph with the final norm and the logits.
    pub fn build_layers(
        &self,
        mut builder: Builder,
        embeddings: Embeddings,
        build_layer: impl Fn(&mut Builder, usize, ValueId) -> Result<ValueId>,
    ) -> Result<Graph> {
        let b = &mut builder;
        let mut x = embeddings.embedded;
        for index in 0..self.layers {
            x = b.in_layer(index, self.layers, |b| build_layer(b, index, x))?;
        }
        // The files may hold MTP layers after those that run. An empty name stands for all of a layer's tensors.
        let uncounted_layers = b.config.get(Name::transformers_only("num_nextn_predict_layers"))?.unwrap_or(0);
        let stored_layers = b.config.size(LAYERS, None)?.saturating_add(uncounted_layers).min(MAX_LAYERS);
        for index in self.layers..stored_layers {
            b.in_layer(index, self.layers, |b| b.allow_unused(Name("", "")));
        }
        let x = self.norm(b, OUTPUT_NORM, x)?;
        if b.is_embedder {
            pooling::end_decoder(b, x)?;
            return builder.finish();
        }
        b.hidden = Some(x);
        let x = b.linear_using(OUTPUT, embeddings.output, Bias::Optional, x, embeddings.vocabulary)?;
        // Without this key, llama.cpp caps Gemma 4's logits at 30.
        b.record_setting(SOFT_CAP, self.soft_cap.unwrap_or(0.0));
        if let Some(cap) = self.soft_cap {
            b.push(Op::Cap { x, cap }, embeddings.vocabulary);
        }
        builder.finish()
    }

    /// The first half of a layer: a norm, the token mixer, its output projection and the residual sum.
    pub fn mixer_block(
        &self,
        b: &mut Builder,
        layer: usize,
        x: ValueId,
        mixer: impl FnOnce(&mut Builder, ValueId) -> Result<MixerOutput>,
    ) -> Result<ValueId> {
        let normed = self.norm(b, MIXER_NORM, x)?;
        let MixerOutput { value, output, bias } = mixer(b, normed)?;
        // Once the last keys are stored, nothing further on matters for a row whose logits nobody wants.
        let value = if layer + 1 == self.caching_layers { b.select(value) } else { value };
        let x = b.select_if_needed(x);
        let out = b.linear_with(output, Role::Other, bias, value, self.width)?;
        self.residual(b, AFTER_MIXER, x, out)
    }

    /// The second half of a layer: a norm, the feed-forward block and the residual sum.
    pub fn feed_forward_block(&self, b: &mut Builder, feed_forward: &FeedForward, x: ValueId) -> Result<ValueId> {
        let normed = self.norm(b, self.feed_forward_norm, x)?;
        let out = feed_forward.build(b, self.activation, normed)?;
        self.residual(b, AFTER_FEED_FORWARD, x, out)
    }

    /// `x + out`. In a model with a norm after each block, `out` first passes the one called `norm`.
    pub fn residual(&self, b: &mut Builder, norm: Name, x: ValueId, out: ValueId) -> Result<ValueId> {
        let out = if self.post_norms { self.norm(b, norm, out)? } else { out };
        Ok(b.add(x, out))
    }

    pub fn norm(&self, b: &mut Builder, module: Name, x: ValueId) -> Result<ValueId> {
        b.rms_norm(module, x, self.width, self.epsilon, self.zero_centered_norms)
    }
}
