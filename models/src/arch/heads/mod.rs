//! The heads for multi-token prediction (MTP). From a model's hidden state and the token that was picked from it, a
//! head guesses the token after that.

mod gemma4;
mod qwen35;

use std::path::Path;

pub(super) use gemma4::MODEL_WIDTH;
pub(crate) use gemma4::{GGUF_NAME as GEMMA4_GGUF_NAME, is_drafter as is_gemma4_drafter, stand_in_model};

use super::qwen35::Variant;
use crate::blocks::{Builder, Config, Target};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::source::Tensors;

/// Whether these files are a head with no model.
pub(crate) fn is_head_alone(config: Config, tensors: &Tensors) -> bool {
    let has_first_layer = tensors.names().any(|name| name.starts_with("blk.0.") || name.starts_with("model.layers.0."));
    gemma4::is_drafter(config) || (has_head(config, tensors) && !has_first_layer)
}

/// The error for a head that was given as a model.
pub(crate) fn not_a_model_error(path: &Path) -> Error {
    Error::Unsupported(format!("{} is a drafter. Give it with -md, beside its model.", path.display()))
}

/// Whether these files have a head, with or without its model.
pub(crate) fn has_head(config: Config, tensors: &Tensors) -> bool {
    gemma4::is_drafter(config) || (qwen_variant(config).is_some() && qwen35::is_in(tensors))
}

fn qwen_variant(config: Config) -> Option<Variant> {
    match super::gguf_name(config.architecture) {
        "qwen35" => Some(Variant::Dense),
        "qwen35moe" => Some(Variant::Moe),
        "qwen3next" => Some(Variant::Next),
        _ => None,
    }
}

/// The name under which a head's builder looks for a tensor.
pub(crate) fn tensor_name(name: &str) -> String {
    match name.strip_prefix("mtp.") {
        // GGUF has these in the head's layer, and transformers beside it.
        Some(inner) if !inner.starts_with("layers.") => format!("mtp.layers.0.{inner}"),
        _ => name.to_owned(),
    }
}

/// The target's graph, with the head of the builder's files. Those must pass [`has_head`].
pub(crate) fn build(builder: Builder, target: Target) -> Result<Graph> {
    match qwen_variant(builder.config) {
        Some(variant) => qwen35::build(builder, target, variant),
        None => gemma4::build(builder, target),
    }
}
