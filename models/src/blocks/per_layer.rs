//! Per-layer embeddings: a second embedding of each token, of which every layer takes in its own slice.

use super::decoder::Embeddings;
use super::{Builder, Decoder, Name};
use crate::error::Result;
use crate::graph::{Index, Op, ValueId};
use crate::quant::Role;

const SLICE_WIDTH: Name = Name("embedding_length_per_layer_input", "hidden_size_per_layer_input");

const TABLE: Name = Name("per_layer_token_embd", "model.embed_tokens_per_layer");
const PROJECTION: Name = Name("per_layer_model_proj", "model.per_layer_model_projection");
const PROJECTION_NORM: Name = Name("per_layer_proj_norm", "model.per_layer_projection_norm");

#[derive(Clone, Copy)]
pub(crate) struct PerLayerInput {
    /// The slices of all layers, side by side.
    all: ValueId,
    /// Elements in the slice of one layer.
    width: usize,
}

impl PerLayerInput {
    /// Computes the inputs of all layers at once. It returns None if the model has no per-layer embeddings.
    pub fn build(b: &mut Builder, decoder: &Decoder, embeddings: Embeddings) -> Result<Option<PerLayerInput>> {
        b.record_setting(SLICE_WIDTH, 0);
        if b.config.get::<usize>(SLICE_WIDTH)?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let width = b.config.size(SLICE_WIDTH, None)?;
        b.record_setting(SLICE_WIDTH, width);
        let total_width = decoder.layers * width;
        let table = b.matrix(TABLE, Role::Other, &[embeddings.vocabulary, total_width], 1)?;
        let looked_up = b.push(Op::Embed { table, scale: (width as f32).sqrt(), by: Index::Token }, total_width);
        let projected = b.linear(PROJECTION, embeddings.embedded, total_width)?;
        // The model divides by the root of its hidden size before this norm, which is the same as a larger epsilon.
        let epsilon = decoder.epsilon * decoder.width as f32;
        let projected = b.rms_norm(PROJECTION_NORM, projected, width, epsilon, false)?;
        let sum = b.add(looked_up, projected);
        let all = b.scale(sum, std::f32::consts::FRAC_1_SQRT_2);
        Ok(Some(PerLayerInput { all, width }))
    }

    /// Gates the slice of `layer` by `x`, projects it to the hidden size, and adds it to `x`.
    pub fn add(self, b: &mut Builder, decoder: &Decoder, layer: usize, x: ValueId) -> Result<ValueId> {
        let all = b.select_if_needed(self.all);
        let slice = b.slice(all, 1, layer * self.width..(layer + 1) * self.width);
        let gate = b.linear(Name("inp_gate", "per_layer_input_gate"), x, self.width)?;
        let inner = b.gate(decoder.activation, gate, slice);
        let out = b.linear(Name("proj", "per_layer_projection"), inner, decoder.width)?;
        decoder.residual(b, Name("post_norm", "post_per_layer_input_norm"), x, out)
    }
}
