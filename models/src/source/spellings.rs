//! The ways in which publishers name tensors, brought to the one that the blocks use.

use super::{Metadata, Tensors, quirks};
use crate::error::Result;

#[derive(Clone, Copy)]
enum Part {
    Text,
    /// The vision encoder and its projector. An audio encoder goes here too, to keep it out of the language model.
    Vision,
}

/// For a multimodal model: a prefix of tensors' names, what replaces it, and the part that those tensors belong to. The
/// first match counts.
const PARTS: [(&str, &str, Part); 22] = [
    ("text_model.", "model.", Part::Text),
    ("language_model.model.", "model.", Part::Text),
    ("language_model.lm_head.", "lm_head.", Part::Text),
    ("language_model.", "model.", Part::Text),
    ("vision_model.", "", Part::Vision),
    ("vision_tower.vision_model.", "", Part::Vision),
    ("vision_tower.", "", Part::Vision),
    ("connector.", "projector.", Part::Vision),
    ("multi_modal_projector.", "projector.", Part::Vision),
    ("v.", "v.", Part::Vision),
    ("mm.", "mm.", Part::Vision),
    ("visual.", "visual.", Part::Vision),
    ("embed_vision.", "embed_vision.", Part::Vision),
    ("vision_embedder.", "vision_embedder.", Part::Vision),
    ("audio_tower.", "a.", Part::Vision),
    ("embed_audio.", "embed_audio.", Part::Vision),
    ("a.", "a.", Part::Vision),
    ("mtp.", "mtp.", Part::Text),
    // OpenAI's own GPT-2 files are of the model without its head.
    ("wte.", "transformer.wte.", Part::Text),
    ("wpe.", "transformer.wpe.", Part::Text),
    ("h.", "transformer.h.", Part::Text),
    ("ln_f.", "transformer.ln_f.", Part::Text),
];

/// Pieces of names as some publishers spell them, and as the blocks do. The replacements are made in order, so a pair
/// of rows can first undo a spelling and then apply it to all.
const SPELLINGS: [(&str, &str); 12] = [
    ("projection_weight", "projection.weight"),
    // gpt-oss.
    (".mlp.router.", ".mlp.gate."),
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
];

impl Tensors {
    /// The language model's tensors and the vision encoder's, each named as if it stood alone.
    pub fn split_text_and_vision(self) -> (Tensors, Tensors) {
        let mut text = Tensors::default();
        let mut vision = Tensors::default();
        for (name, tensor) in self.0 {
            let inner = name.strip_prefix("model.").unwrap_or(&name);
            let Some(&(prefix, replacement, part)) = PARTS.iter().find(|(prefix, ..)| inner.starts_with(prefix)) else {
                text.0.insert(name, tensor);
                continue;
            };
            let name = format!("{replacement}{}", &inner[prefix.len()..]);
            match part {
                Part::Text => text.0.insert(name, tensor),
                Part::Vision => vision.0.insert(name, tensor),
            };
        }
        (text, vision)
    }

    /// llama.cpp's converter may put two projections of Qwen3.5's linear attention into one tensor.
    pub fn unfused(mut self, header: &Metadata) -> Tensors {
        let architecture = quirks::text(header, "general.architecture").unwrap_or_default();
        if let Some(gate_rows) = quirks::size(header, &format!("{architecture}.ssm.inner_size")) {
            self.split_rows(".attn_qkv_gate.weight", [".attn_qkv.weight", ".attn_gate.weight"], |_| gate_rows);
            self.split_rows(".ssm_beta_alpha.weight", [".ssm_beta.weight", ".ssm_alpha.weight"], |rows| rows / 2);
        }
        self
    }

    /// Gives each tensor its usual name, and each layer's experts one tensor for each projection.
    pub fn normalized(self) -> Result<Tensors> {
        super::experts::stack(self.renamed(usual_name).0).map(Tensors)
    }
}

fn usual_name(name: &str) -> String {
    let mut name = name.to_owned();
    for (spelling, usual) in SPELLINGS {
        name = name.replace(spelling, usual);
    }
    name
}
