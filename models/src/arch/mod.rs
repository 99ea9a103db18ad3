//! The architectures. Each is a function from a model's settings to its graph.

mod gemma3;
mod llama;
mod qwen2;
mod qwen3;
pub(crate) mod siglip;

use crate::blocks::{Builder, Config};
use crate::error::{Error, Result, quoted};
use crate::graph::Graph;
use crate::source::{Metadata, Value};

type Build = fn(Builder) -> Result<Graph>;

/// The values of the settings that a `config.json` leaves out.
type Defaults = &'static [(&'static str, Value)];

/// By GGUF's `general.architecture` or transformers' `model_type`.
const TABLE: &[(&str, Build, Defaults)] = &[
    ("llama", llama::build, &[]),
    ("mistral", llama::build, &[]),
    ("qwen2", qwen2::build, &[]),
    ("qwen3", qwen3::dense, &[("head_dim", Value::Integer(128))]),
    ("qwen3moe", qwen3::experts, &[]),
    ("qwen3_moe", qwen3::experts, &[]),
    ("gemma3", gemma3::build, gemma3::DEFAULTS),
    ("gemma3_text", gemma3::build, gemma3::DEFAULTS),
];

/// The language model's settings in a `config.json`, where they may be one part among others.
pub(crate) fn text_settings(whole: &Metadata) -> Result<Metadata> {
    let nested = whole.value("text_config") == Some(&Value::Other);
    let mut text = if nested { whole.section("text_config") } else { whole.clone() };
    for key in whole.keys().filter(|key| *key == "tie_word_embeddings" || key.starts_with("quantization_config.")) {
        whole.value(key).inspect(|value| text.set(key, value));
    }
    whole.value("model_type").inspect(|value| text.default_to("model_type", value));
    let architecture: &str = text.require("model_type")?;
    let defaults = TABLE.iter().find(|row| row.0 == architecture).map_or(&[][..], |row| row.2);
    defaults.iter().for_each(|(key, value)| text.default_to(key, value));
    Ok(text)
}

/// GGUF's name for an architecture.
pub(crate) fn gguf_name(architecture: &str) -> String {
    architecture.replace("mistral", "llama").replace("_text", "").replace('_', "")
}

/// Needs no weights, so a model that cannot run is refused before they are downloaded.
pub(crate) fn find(config: Config) -> Result<Build> {
    if config.metadata.keys().any(|key| key.starts_with("quantization_config.")) {
        return Err(config.unsupported("quantized safetensors", "Use the model's unquantized or GGUF files."));
    }
    if let Some((_, build, _)) = TABLE.iter().find(|(name, ..)| *name == config.architecture) {
        return Ok(*build);
    }
    if config.architecture == "clip" {
        let path = config.metadata.path().display();
        return Err(Error::Unsupported(format!("{path} is a vision projector. Give the model's own GGUF file.")));
    }
    let names: Vec<_> = TABLE.iter().map(|(name, ..)| *name).collect();
    let what = format_args!("the architecture {}", quoted(config.architecture));
    Err(config.unsupported(what, format_args!("It runs {}.", names.join(", "))))
}
