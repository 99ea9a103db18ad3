//! GPT-2: learned positions in place of RoPE, LayerNorm before each block, and a feed-forward block without a gate.

use crate::blocks::{
    Attention, Bias, Builder, CONTEXT_LENGTH, Config, HEADS, HIDDEN_SIZE, INTERMEDIATE_SIZE, LAYERS, MAX_LAYERS,
    Module, Name,
};
use crate::error::{Result, quoted};
use crate::graph::{Activation, Graph, Index, Op, ValueId};
use crate::quant::Role;

const EPSILON: Name = Name("attention.layer_norm_epsilon", "layer_norm_epsilon");

const TOKENS: Name = Name("token_embd", "transformer.wte");
const POSITIONS: Name = Name("position_embd", "transformer.wpe");
const ATTENTION_NORM: Name = Name("attn_norm", "ln_1");
const QKV: Name = Name("attn_qkv", "attn.c_attn");
const ATTENTION_OUTPUT: Name = Name("attn_output", "attn.c_proj");
const FEED_FORWARD_NORM: Name = Name("ffn_norm", "ln_2");
const UP: Name = Name("ffn_up", "mlp.c_fc");
const DOWN: Name = Name("ffn_down", "mlp.c_proj");
const OUTPUT_NORM: Name = Name("output_norm", "transformer.ln_f");
const OUTPUT: Name = Name("output", "lm_head");

/// The settings that shape a layer.
struct Gpt2 {
    layers: usize,
    width: usize,
    intermediate_size: usize,
    epsilon: f32,
    activation: Activation,
    attention: Attention,
    /// Whether attention scores are also divided by the layer's number, counted from 1.
    scales_by_layer: bool,
}

pub(super) fn build(mut builder: Builder) -> Result<Graph> {
    let b = &mut builder;
    b.layer_prefix = Name("blk", "transformer.h");
    let model = Gpt2::read(b)?;
    let width = model.width;

    let tied = match b.config.is_gguf {
        _ if b.is_embedder => true,
        true => b.shape(OUTPUT, "weight").is_none(),
        false => b.config.metadata.get("tie_word_embeddings")?.unwrap_or(true),
    };
    let vocabulary = b.stored_rows(TOKENS).unwrap_or(0).max(1);
    let token_role = if tied { Role::Output } else { Role::Other };
    let token_table = b.matrix(TOKENS, token_role, &[vocabulary, width], 1)?;
    let output = if tied { token_table } else { b.matrix(OUTPUT, Role::Output, &[vocabulary, width], 1)? };
    b.allow_unused(OUTPUT);

    // A table with fewer rows than the context length fails here, so no position can lie outside it.
    let position_rows = b.stored_rows(POSITIONS).unwrap_or(0).max(b.config.size(CONTEXT_LENGTH, None)?);
    let position_table = b.matrix(POSITIONS, Role::Positions, &[position_rows, width], 1)?;

    let tokens = b.push(Op::Embed { table: token_table, scale: 1.0, by: Index::Token }, width);
    let positions = b.push(Op::Embed { table: position_table, scale: 1.0, by: Index::Position }, width);
    let mut x = b.add(tokens, positions);
    for layer in 0..model.layers {
        x = b.in_layer(layer, model.layers, |b| {
            let x = model.attend(b, layer, x)?;
            model.feed_forward(b, x)
        })?;
    }
    let x = b.layer_norm(OUTPUT_NORM, x, model.epsilon)?;
    if !b.is_embedder {
        b.hidden = Some(x);
        b.linear_using(OUTPUT, output, Bias::Optional, x, vocabulary)?;
    }
    builder.finish()
}

impl Gpt2 {
    fn read(b: &mut Builder) -> Result<Gpt2> {
        let config = b.config;
        let layers = config.size(LAYERS, None)?;
        if layers > MAX_LAYERS {
            return Err(config.corrupt(format_args!("it cannot have {layers} layers")));
        }
        let width = config.size(HIDDEN_SIZE, None)?;
        let heads = config.size(HEADS, None)?;
        if !width.is_multiple_of(heads) {
            return Err(config.corrupt(format_args!("its {heads} heads cannot share a width of {width} evenly")));
        }
        let intermediate_size = config.size(Name(INTERMEDIATE_SIZE.gguf(), "n_inner"), Some(4 * width))?;
        let epsilon = config.positive(&config.key(EPSILON), Some(1e-5))?;
        b.record_sizes([(LAYERS, layers), (HIDDEN_SIZE, width), (INTERMEDIATE_SIZE, intermediate_size)]);
        b.record_setting(EPSILON, epsilon);

        let mut attention = Attention::sized(b, 0, heads, [width / heads; 2])?;
        if config.metadata.get("scale_attn_weights")? == Some(false) {
            attention.scale = 1.0;
        }
        let scales_by_layer = config.metadata.get("scale_attn_by_inverse_layer_idx")? == Some(true);
        Ok(Gpt2 {
            layers,
            width,
            intermediate_size,
            epsilon,
            activation: activation(config)?,
            attention,
            scales_by_layer,
        })
    }

    fn attend(&self, b: &mut Builder, layer: usize, x: ValueId) -> Result<ValueId> {
        let width = self.width;
        let normed = b.layer_norm(ATTENTION_NORM, x, self.epsilon)?;
        let qkv = conv1d(b, QKV, Role::Value, normed, 3 * width)?;
        let [q, k, v] = [0, 1, 2].map(|part| b.slice(qkv, 1, part * width..(part + 1) * width));
        let divisor = if self.scales_by_layer { layer + 1 } else { 1 };
        let mut attended = b.attend(&self.attention.layers, q, Some([k, v]), self.attention.scale / divisor as f32)?;
        if layer + 1 == self.layers {
            // Once the last keys are stored, nothing further on matters for a row whose logits nobody wants.
            attended = b.select(attended);
        }
        let x = b.select_if_needed(x);
        let out = conv1d(b, ATTENTION_OUTPUT, Role::Other, attended, width)?;
        Ok(b.add(x, out))
    }

    fn feed_forward(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let normed = b.layer_norm(FEED_FORWARD_NORM, x, self.epsilon)?;
        let up = conv1d(b, UP, Role::Other, normed, self.intermediate_size)?;
        let inner = b.push(Op::Activate { x: up, activation: self.activation, up: None }, self.intermediate_size);
        let out = conv1d(b, DOWN, Role::Down, inner, self.width)?;
        Ok(b.add(x, out))
    }
}

/// transformers' `Conv1D`, which is a linear layer whose matrix is stored transposed.
fn conv1d(b: &mut Builder, name: Name, role: Role, x: ValueId, width: usize) -> Result<ValueId> {
    b.linear_with(Module::from(name).stored_transposed(), role, Bias::Required, x, width)
}

fn activation(config: Config) -> Result<Activation> {
    match config.metadata.get::<&str>("activation_function")? {
        None | Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(Activation::Gelu),
        Some("gelu") => Ok(Activation::ExactGelu),
        Some(other) => {
            let what = format_args!("the activation {}", quoted(other));
            Err(config.unsupported(what, "Use a model with gelu_new or gelu."))
        }
    }
}
