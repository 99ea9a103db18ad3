//! The architectures. Each is a function from a model's settings to its graph.

mod bert;
mod gemma3;
mod gemma4;
mod gpt2;
mod kimi;
mod llama;
mod qwen2;
mod qwen3;
mod qwen35;
pub(crate) mod siglip;

pub(crate) use bert::CLASSIFIER;

use crate::blocks::{Builder, Config};
use crate::error::{Error, Result, quoted};
use crate::graph::Graph;
use crate::source::{Metadata, Value};

type Build = fn(Builder) -> Result<Graph>;

/// The values of the settings that a `config.json` leaves out.
type Defaults = &'static [(&'static str, Value)];

/// GGUF's `general.architecture`, and then transformers' `model_type`s.
const TABLE: &[(&[&str], Build, Defaults)] = &[
    (&["llama", "mistral"], llama::build, &[]),
    (&["qwen2"], qwen2::build, &[]),
    (&["qwen3"], qwen3::dense, &[("head_dim", Value::Integer(128))]),
    (&["qwen3moe", "qwen3_moe"], qwen3::experts, &[]),
    (&["qwen35", "qwen3_5", "qwen3_5_text"], qwen35::dense, &[]),
    (&["qwen35moe", "qwen3_5_moe", "qwen3_5_moe_text"], qwen35::experts, &[]),
    (&["qwen3next", "qwen3_next"], qwen35::next, &[]),
    (&["kimi-linear", "kimi_linear"], kimi::build, &[]),
    (&["gemma3", "gemma3_text"], gemma3::build, gemma3::DEFAULTS),
    (&["gemma4", "gemma4_text"], gemma4::build, gemma4::DEFAULTS),
    (&["gpt2"], gpt2::build, &[]),
    (&["bert"], bert::build, &[]),
    (&["nomic-bert"], bert::build, &[]),
];

/// A setting's usual key, and another that some `config.json`s have for it.
const SYNONYMS: [(&str, &str); 15] = [
    ("num_experts", "num_local_experts"),
    ("num_experts_per_tok", "num_experts_per_token"),
    ("num_experts_per_tok", "top_k_experts"),
    ("num_shared_experts", "n_shared_experts"),
    ("num_expert_group", "n_group"),
    ("norm_topk_prob", "moe_renormalize"),
    ("moe_intermediate_size", "expert_intermediate_size"),
    ("hidden_size", "n_embd"),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("max_position_embeddings", "n_positions"),
    ("max_position_embeddings", "model_max_length"),
    ("linear_head_dim", "linear_attn_config.head_dim"),
    ("linear_num_heads", "linear_attn_config.num_heads"),
    ("linear_conv_kernel_dim", "linear_attn_config.short_conv_kernel_size"),
];

fn row(architecture: &str) -> Option<&'static (&'static [&'static str], Build, Defaults)> {
    TABLE.iter().find(|row| row.0.contains(&architecture))
}

/// The language model's settings in a `config.json`, where they may be one part among others.
pub(crate) fn text_settings(whole: &Metadata) -> Result<Metadata> {
    let nested = whole.value("text_config") == Some(&Value::Other);
    let mut text = if nested { whole.section("text_config") } else { whole.clone() };
    for key in whole.keys().filter(|key| *key == "tie_word_embeddings" || key.starts_with("quantization_config.")) {
        whole.value(key).inspect(|value| text.set(key, value));
    }
    whole.value("model_type").inspect(|value| text.default_to("model_type", value));
    for (usual, other) in SYNONYMS {
        text.value(other).cloned().inspect(|value| text.default_to(usual, value));
    }
    let defaults = row(text.require("model_type")?).map_or(&[][..], |row| row.2);
    defaults.iter().for_each(|(key, value)| text.default_to(key, value));
    Ok(text)
}

/// Whether its tokens see each other both ways, so that it can only embed.
pub(crate) fn is_encoder(architecture: &str) -> bool {
    architecture.ends_with("bert")
}

/// GGUF's name for an architecture.
pub(crate) fn gguf_name(architecture: &str) -> &str {
    row(architecture).map_or(architecture, |row| row.0[0])
}

/// Needs no weights, so a model that cannot run is refused before they are downloaded.
pub(crate) fn find(config: Config) -> Result<Build> {
    if config.metadata.keys().any(|key| key.starts_with("quantization_config.")) {
        return Err(config.unsupported("quantized safetensors", "Use the model's unquantized or GGUF files."));
    }
    if let Some((_, build, _)) = row(config.architecture) {
        return Ok(*build);
    }
    if config.architecture == "clip" {
        let path = config.metadata.path().display();
        return Err(Error::Unsupported(format!("{path} is a vision projector. Give the model's own GGUF file.")));
    }
    let names: Vec<_> = TABLE.iter().map(|row| row.0[0]).collect();
    let what = format_args!("the architecture {}", quoted(config.architecture));
    Err(config.unsupported(what, format_args!("It runs {}.", names.join(", "))))
}
