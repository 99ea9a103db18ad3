//! The architectures. Each is a function from a model's settings to its graph.

mod llama;
mod qwen2;

use crate::blocks::{Builder, Config};
use crate::error::{Error, Result, quoted};
use crate::graph::Graph;

type Build = fn(Builder) -> Result<Graph>;

/// By GGUF's `general.architecture` or transformers' `model_type`.
const TABLE: &[(&str, Build)] = &[("llama", llama::build), ("mistral", llama::build), ("qwen2", qwen2::build)];

/// Needs no weights, so a model that cannot run is refused before they are downloaded.
pub(crate) fn find(config: Config) -> Result<Build> {
    if config.metadata.keys().any(|key| key.starts_with("quantization_config.")) {
        return Err(config.unsupported("quantized safetensors", "Use the model's unquantized or GGUF files."));
    }
    if let Some((_, build)) = TABLE.iter().find(|(name, _)| *name == config.architecture) {
        return Ok(*build);
    }
    if config.architecture == "clip" {
        let path = config.metadata.path().display();
        return Err(Error::Unsupported(format!("{path} is a vision projector. Give the model's own GGUF file.")));
    }
    let names: Vec<_> = TABLE.iter().map(|(name, _)| *name).collect();
    let what = format_args!("the architecture {}", quoted(config.architecture));
    Err(config.unsupported(what, format_args!("It runs {}.", names.join(", "))))
}
