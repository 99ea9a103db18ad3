//! The ways in which publishers name tensors, brought to the one that the blocks use.

use super::Tensors;
use crate::error::Result;

/// How a tensor's name begins in a model of several parts, how it would alone, and the part. The first match counts.
const PARTS: [(&str, &str, usize); 21] = [
    ("text_model.", "model.", 0),
    ("language_model.model.", "model.", 0),
    ("language_model.lm_head.", "lm_head.", 0),
    ("language_model.", "model.", 0),
    ("vision_model.", "", 1),
    ("vision_tower.vision_model.", "", 1),
    ("vision_tower.", "", 1),
    ("connector.", "projector.", 1),
    ("multi_modal_projector.", "projector.", 1),
    ("v.", "v.", 1),
    ("mm.", "mm.", 1),
    ("visual.", "visual.", 1),
    ("embed_vision.", "embed_vision.", 1),
    ("audio_tower.", "a.", 1),
    ("embed_audio.", "embed_audio.", 1),
    ("a.", "a.", 1),
    ("mtp.", "mtp.", 0),
    // OpenAI's own GPT-2 files are of the model without its head.
    ("wte.", "transformer.wte.", 0),
    ("wpe.", "transformer.wpe.", 0),
    ("h.", "transformer.h.", 0),
    ("ln_f.", "transformer.ln_f.", 0),
];

/// The ends or middles of names as some publishers spell them, and as the blocks do.
const SPELLINGS: [(&str, &str); 13] = [
    ("projection_weight", "projection.weight"),
    // Gemma 4.
    (".router.proj.", ".mlp.gate."),
    (".mlp.experts.", ".experts."),
    (".experts.", ".mlp.experts."),
    // Kimi.
    (".block_sparse_moe.mlp.", ".mlp."),
    (".block_sparse_moe.", ".mlp."),
    (".shared_experts.", ".shared_expert."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
    (".forget_gate.", "."),
    // Ollama.
    (".ssm_dt.bias", ".ssm_dt"),
    (".ssm_dt", ".ssm_dt.bias"),
];

impl Tensors {
    /// The language model's tensors and the vision encoder's, each named as if it stood alone.
    pub fn split(self) -> (Tensors, Tensors) {
        let mut parts = [Tensors::default(), Tensors::default()];
        for (name, tensor) in self.0 {
            let inner = name.strip_prefix("model.").unwrap_or(&name);
            let part =
                PARTS.iter().find_map(|&(old, new, part)| Some((new.to_owned() + inner.strip_prefix(old)?, part)));
            let (name, part) = part.unwrap_or((name, 0));
            parts[part].0.insert(name, tensor);
        }
        parts.into()
    }

    /// Gives each tensor its usual name, and each layer's experts one tensor for each projection.
    pub fn regular(self) -> Result<Tensors> {
        let usual =
            |name: &str| SPELLINGS.iter().fold(name.to_owned(), |name, (other, usual)| name.replace(other, usual));
        super::experts::stack(self.renamed(usual).0).map(Tensors)
    }
}
