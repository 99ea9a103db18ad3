//! A second embedding of each token, of which every layer takes in a part.

use super::decoder::Ends;
use super::{Builder, Decoder, Name};
use crate::error::Result;
use crate::graph::{Index, Op, ValueId};
use crate::quant::Role;

const WIDTH: Name = Name("embedding_length_per_layer_input", "hidden_size_per_layer_input");

#[derive(Clone, Copy)]
pub(crate) struct PerLayerInput {
    all: ValueId,
    width: usize,
}

impl PerLayerInput {
    /// None if the model has none.
    pub fn build(b: &mut Builder, decoder: &Decoder, ends: Ends) -> Result<Option<PerLayerInput>> {
        b.note(WIDTH, 0);
        if b.config.get::<usize>(WIDTH)?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let width = b.config.size(WIDTH, None)?;
        b.note(WIDTH, width);
        let (name, len) = (Name("per_layer_token_embd", "model.embed_tokens_per_layer"), decoder.layers * width);
        let table = b.matrix(name, Role::Other, &[ends.vocabulary, len], 1)?;
        let looked_up = b.push(Op::Embed { table, scale: (width as f32).sqrt(), by: Index::Token }, len);
        let projected =
            b.plain(Name("per_layer_model_proj", "model.per_layer_model_projection"), ends.embedded, len)?;
        // The model divides by √width before this norm, which comes to a larger epsilon.
        let (name, epsilon) =
            (Name("per_layer_proj_norm", "model.per_layer_projection_norm"), decoder.epsilon * decoder.width as f32);
        let projected = b.rms_norm(name, projected, width, epsilon, false)?;
        let sum = b.add(looked_up, projected);
        Ok(Some(PerLayerInput { all: b.scale(sum, std::f32::consts::FRAC_1_SQRT_2), width }))
    }

    pub fn add(self, b: &mut Builder, decoder: &Decoder, layer: usize, x: ValueId) -> Result<ValueId> {
        let all = b.current(self.all);
        let own = b.slice(all, 1, layer * self.width..(layer + 1) * self.width);
        let gate = b.plain(Name("inp_gate", "per_layer_input_gate"), x, self.width)?;
        let inner = b.gate(decoder.activation, gate, own);
        let out = b.plain(Name("proj", "per_layer_projection"), inner, decoder.width)?;
        decoder.residual(b, Name("post_norm", "post_per_layer_input_norm"), x, out)
    }
}
