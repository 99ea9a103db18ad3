//! The vision encoders. Each is a function from its settings to its graph, projector included, and its image processor.

mod gemma4;
mod qwen;
mod siglip;

use std::path::Path;

use crate::blocks::{Builder, Config, Name};
use crate::error::{Result, quoted};
use crate::graph::Graph;
use crate::image::Processor;
use crate::source::{Tensors, Value};

const LAYERS: Name = Name("vision.block_count", "vision_config.num_hidden_layers");
const HIDDEN_SIZE: Name = Name("vision.embedding_length", "vision_config.hidden_size");
const HEADS: Name = Name("vision.attention.head_count", "vision_config.num_attention_heads");
const PATCH: Name = Name("vision.patch_size", "vision_config.patch_size");
const EPSILON: Name = Name("vision.attention.layer_norm_epsilon", "vision_config.layer_norm_eps");
const TILE: Name = Name("vision.image_size", "vision_config.image_size");
const INTERMEDIATE_SIZE: Name = Name("vision.feed_forward_length", "vision_config.intermediate_size");

/// `path` is the folder or the GGUF file, and `text` is the language model's graph.
type Build = fn(builder: Builder, path: &Path, text: &Graph) -> Result<(Graph, Processor)>;

pub(crate) struct Encoder {
    /// GGUF's `clip.projector_type`, or transformers' `model_type`, may be any of them.
    names: &'static [&'static str],
    /// Brings the files' tensors to the names and shapes that `build` asks for.
    pub prepare: fn(Tensors) -> Tensors,
    pub build: Build,
    /// Whether a model whose own files hold one that cannot be read runs without it. Earlier releases ran those models
    /// as text alone, whatever their encoder was like.
    pub is_optional: bool,
}

const TABLE: &[Encoder] = &[
    Encoder { names: &["idefics3", "smolvlm", "gemma3"], prepare: |all| all, build: siglip::build, is_optional: false },
    Encoder { names: qwen::NAMES, prepare: qwen::prepare, build: qwen::build, is_optional: true },
    Encoder { names: gemma4::NAMES, prepare: gemma4::prepare, build: gemma4::build, is_optional: true },
];

/// What the settings call their kind of encoder. A file that holds an audio encoder too has a key for each.
fn name_in(config: Config<'_>) -> Result<&str> {
    if !config.is_gguf {
        return Ok(config.architecture);
    }
    match config.metadata.get("clip.vision.projector_type")? {
        Some(name) => Ok(name),
        None => config.metadata.require("clip.projector_type"),
    }
}

pub(crate) fn find(config: Config) -> Result<&'static Encoder> {
    let name = name_in(config)?;
    TABLE.iter().find(|encoder| encoder.names.contains(&name)).ok_or_else(|| {
        let way_out = "It runs those of Qwen3-VL, Qwen3.5, Gemma 3, Gemma 4, SmolVLM and Idefics3.";
        config.unsupported(format_args!("the projector {}", quoted(name)), way_out)
    })
}

/// Records the settings that every projector's file has, beside its sizes.
fn record_projector(b: &mut Builder, projector_type: &str, text_width: usize, epsilon: f32) {
    b.record_setting(Name::gguf_only("vision.projection_dim"), text_width);
    b.record_setting(EPSILON, epsilon);
    b.record_setting(Name::gguf_only("projector_type"), Value::Text(projector_type.into()));
    b.record_setting(Name::gguf_only("has_vision_encoder"), Value::Bool(true));
    b.record_setting(Name::gguf_only("use_gelu"), Value::Bool(true));
}
