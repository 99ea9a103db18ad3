//! A vision encoder that lies inside the model's own GGUF file, as in those that Ollama publishes. It is put into the
//! form of a projector's file.

use std::collections::HashMap;

use super::quirks::{size, text};
use super::{Metadata, Tensors, Value};

/// Pieces of tensors' names, as Ollama and as llama.cpp spell them. The replacements are made in order.
type Spellings = &'static [(&'static str, &'static str)];

const GEMMA3: Spellings = &[
    ("v.patch_embedding", "v.patch_embd"),
    ("v.position_embedding", "v.position_embd"),
    ("v.post_layernorm", "v.post_ln"),
    (".layer_norm", ".ln"),
    (".attn_output", ".attn_out"),
    (".mlp.fc1", ".ffn_up"),
    (".mlp.fc2", ".ffn_down"),
    ("mm.mm_input", "mm.input"),
    ("mm.mm_soft", "mm.soft"),
];

/// The first files left these two under transformers' names.
const GEMMA4: Spellings = &[("v.std_", "std_"), ("std_", "v.std_")];

const QWEN: Spellings = &[
    ("v.pos_embed", "v.position_embd"),
    ("v.patch_embed", "v.patch_embd"),
    ("v.merger.norm", "v.post_ln"),
    ("v.merger.linear_fc1", "mm.0"),
    ("v.merger.linear_fc2", "mm.2"),
    (".mlp.linear_fc1", ".ffn_up"),
    (".mlp.linear_fc2", ".ffn_down"),
    (".linear_fc", ".fc"),
    (".norm1", ".ln1"),
    (".norm2", ".ln2"),
];

/// Published models have 3. The bound keeps a forged list from taking long.
const MAX_DEEPSTACK_LAYERS: usize = 64;

/// What a projector's file would hold.
pub(crate) struct InnerEncoder {
    pub header: Metadata,
    pub tensors: Tensors,
}

impl InnerEncoder {
    /// `tensors` are those of the file that are not the language model's. None if Tallow knows no such encoder.
    pub fn of(header: &Metadata, tensors: Tensors) -> Option<InnerEncoder> {
        let architecture = text(header, "general.architecture")?;
        let (projector_type, spellings) = match architecture {
            "gemma3" => ("gemma3", GEMMA3),
            "gemma4" => ("gemma4v", GEMMA4),
            "qwen3vl" | "qwen3vlmoe" | "qwen35" | "qwen35moe" => ("qwen3vl_merger", QWEN),
            _ => return None,
        };
        let vision = header.section(&format!("{architecture}.vision"));
        size(&vision, "block_count")?;
        let mut settings = HashMap::new();
        if architecture == "gemma3" {
            let side = size(&vision, "image_size")?.checked_div(size(&vision, "patch_size")?)?;
            let factor = side.checked_div(size(header, "gemma3.mm.tokens_per_image").unwrap_or(256).isqrt())?;
            settings.insert("clip.vision.projector.scale_factor".into(), factor.into());
        }
        settings.insert("clip.projector_type".into(), Value::Text(projector_type.into()));
        settings.insert("general.architecture".into(), Value::Text("clip".into()));

        // Ollama numbers DeepStack's mergers in turn, and llama.cpp by their layers.
        let deepstack_layers = vision.get::<&[i64]>("deepstack_visual_indexes").ok().flatten().unwrap_or_default();
        let tensors = tensors.renamed(|name| {
            let mut name = spellings.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to));
            for (index, layer) in deepstack_layers.iter().take(MAX_DEEPSTACK_LAYERS).enumerate() {
                name = name.replace(&format!("v.deepstack_merger.{index}."), &format!("v.deepstack.{layer}."));
            }
            name
        });
        for (key, value) in vision.into_settings() {
            settings.entry(format!("clip.vision.{key}")).or_insert(value);
        }
        Some(InnerEncoder { header: Metadata::new(header.path(), settings), tensors })
    }
}
