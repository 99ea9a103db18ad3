//! The architectures. Each is a function from a model's settings to its graph.

pub(crate) mod bert;
mod deepseek;
pub(crate) mod encoders;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_oss;
pub(crate) mod heads;
mod kimi;
mod llama;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen3vl;

use crate::blocks::{Builder, Config, MAY_BE_UNTIED, Name};
use crate::error::{Error, Result, quoted};
use crate::graph::Graph;
use crate::source::{Metadata, Value, quantized};

type Build = fn(Builder) -> Result<Graph>;

/// The values of the settings that a `config.json` leaves out.
type Defaults = &'static [(&'static str, Value)];

struct Architecture {
    /// GGUF's `general.architecture` comes first. transformers' `model_type`, or Ollama's name, may be any of them.
    names: &'static [&'static str],
    build: Build,
    defaults: Defaults,
    /// Rewrites the settings of a `config.json` that mean something else than in other architectures.
    adjust: fn(&mut Metadata) -> Result<()>,
}

impl Architecture {
    const fn new(names: &'static [&'static str], build: Build) -> Architecture {
        Architecture { names, build, defaults: &[], adjust: |_| Ok(()) }
    }

    const fn with_defaults(self, defaults: Defaults) -> Architecture {
        Architecture { defaults, ..self }
    }

    const fn adjusted_by(self, adjust: fn(&mut Metadata) -> Result<()>) -> Architecture {
        Architecture { adjust, ..self }
    }

    fn named(name: &str) -> Option<&'static Architecture> {
        TABLE.iter().find(|architecture| architecture.names.contains(&name))
    }

    fn gguf_name(&self) -> &'static str {
        self.names[0]
    }
}

/// GGUF's name for a Gemma 3 with attention both ways.
const GEMMA_EMBEDDING: &str = "gemma-embedding";

pub(crate) const CAUSAL: Name = Name("attention.causal", "is_causal");

/// The first row with a name counts. So a row whose GGUF name is in an earlier one serves only for folders.
const TABLE: &[Architecture] = &[
    Architecture::new(&["llama", "mistral"], llama::build),
    Architecture::new(&["mistral3", "ministral3"], llama::build).with_defaults(llama::MINISTRAL_DEFAULTS),
    Architecture::new(&["qwen2"], qwen2::build),
    Architecture::new(&["qwen3"], qwen3::dense).with_defaults(&[("head_dim", Value::Integer(128))]),
    Architecture::new(&["qwen3moe", "qwen3_moe"], qwen3::experts),
    Architecture::new(&["qwen3vl", "qwen3_vl", "qwen3_vl_text"], qwen3vl::dense),
    Architecture::new(&["qwen3vlmoe", "qwen3_vl_moe", "qwen3_vl_moe_text"], qwen3vl::experts),
    Architecture::new(&["qwen35", "qwen3_5", "qwen3_5_text"], qwen35::dense),
    Architecture::new(&["qwen35moe", "qwen3_5_moe", "qwen3_5_moe_text"], qwen35::experts),
    Architecture::new(&["qwen3next", "qwen3_next"], qwen35::next),
    Architecture::new(&["deepseek2", "deepseek_v2", "deepseek_v3", "glm4_moe_lite", "glm4moelite"], deepseek::build),
    Architecture::new(&["kimi-linear", "kimi_linear"], kimi::build),
    Architecture::new(&["gemma3", "gemma3_text"], gemma3::build).with_defaults(gemma3::DEFAULTS),
    Architecture::new(&[GEMMA_EMBEDDING], gemma3::build),
    Architecture::new(&["gemma4", "gemma4_text"], gemma4::build).with_defaults(gemma4::DEFAULTS),
    Architecture::new(&["gemma4", "gemma4_unified", "gemma4_unified_text"], gemma4::build)
        .with_defaults(gemma4::UNIFIED_DEFAULTS),
    Architecture::new(&["gpt-oss", "gpt_oss", "gptoss"], gpt_oss::build).with_defaults(gpt_oss::DEFAULTS),
    Architecture::new(&["phi3"], phi3::build),
    Architecture::new(&["gpt2"], gpt2::build),
    Architecture::new(&["bert"], bert::build),
    Architecture::new(&["bert", "roberta", "xlm-roberta", "camembert"], bert::build)
        .adjusted_by(bert::offset_positions),
    Architecture::new(&["mpnet"], bert::build).adjusted_by(bert::offset_positions),
    Architecture::new(&["nomic-bert"], bert::build),
];

/// A setting's usual key, and another that some `config.json`s have for it.
const SYNONYMS: [(&str, &str); 16] = [
    ("num_experts", "num_local_experts"),
    ("num_experts", "n_routed_experts"),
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

/// The language model's settings in a `config.json`, under their usual keys and with the architecture's defaults. A
/// multimodal model has them in `text_config`.
pub(crate) fn text_settings(whole: &Metadata) -> Result<Metadata> {
    let has_text_config = whole.value("text_config") == Some(&Value::Other);
    let mut text = if has_text_config { whole.section("text_config") } else { whole.clone() };
    let shared_keys =
        ["tie_word_embeddings", qwen3vl::DEEPSTACK_LAYERS.transformers(), heads::MODEL_WIDTH.transformers()];
    for key in whole.keys() {
        let applies_to_every_part = shared_keys.contains(&key) || key.starts_with("quantization_config.");
        if applies_to_every_part && let Some(value) = whole.value(key) {
            text.set(key, value);
        }
    }
    if let Some(model_type) = whole.value("model_type") {
        text.default_to("model_type", model_type);
    }
    if whole.get("model_type")? == Some("mistral3") {
        text.set(MAY_BE_UNTIED, &Value::Bool(true));
    }
    for (usual, synonym) in SYNONYMS {
        if let Some(value) = text.value(synonym).cloned() {
            text.default_to(usual, &value);
        }
    }
    if let Some(architecture) = Architecture::named(text.require("model_type")?) {
        for (key, value) in architecture.defaults {
            text.default_to(key, value);
        }
        (architecture.adjust)(&mut text)?;
    }
    Ok(text)
}

/// Whether an architecture is BERT or one of its kin.
pub(crate) fn is_bert(architecture: &str) -> bool {
    matches!(gguf_name(architecture), "bert" | "mpnet" | "nomic-bert")
}

fn denies_being_causal(config: Config) -> bool {
    config.metadata.value(&config.key(CAUSAL)) == Some(&Value::Bool(false))
        || config.metadata.value("use_bidirectional_attention") == Some(&Value::Bool(true))
}

/// Whether a model has bidirectional attention, so that it can embed but not generate.
pub(crate) fn is_bidirectional(config: Config) -> bool {
    match gguf_name(config.architecture) {
        GEMMA_EMBEDDING => true,
        "gemma3" => denies_being_causal(config),
        other => is_bert(other),
    }
}

/// The architecture of the GGUF file that a model is converted to.
pub(crate) fn converted_name(architecture: &str, is_bidirectional: bool) -> &str {
    match gguf_name(architecture) {
        "gemma3" if is_bidirectional => GEMMA_EMBEDDING,
        other => other,
    }
}

/// GGUF's name for an architecture.
pub(crate) fn gguf_name(architecture: &str) -> &str {
    Architecture::named(architecture).map_or(architecture, |known| known.gguf_name())
}

/// The function that builds a model's graph. Finding it needs no weights, so a model that cannot run is refused before
/// they are downloaded.
pub(crate) fn find(config: Config) -> Result<Build> {
    quantized::check_method(config.metadata)?;
    if let Some(architecture) = Architecture::named(config.architecture) {
        if denies_being_causal(config) && !is_bidirectional(config) {
            let what = format_args!("attention both ways in {}", quoted(config.architecture));
            return Err(config.unsupported(what, "Use a causal model, or an encoder such as BERT or EmbeddingGemma."));
        }
        return Ok(architecture.build);
    }
    if config.architecture == heads::GEMMA4_GGUF_NAME {
        return Err(heads::not_a_model_error(config.metadata.path()));
    }
    if config.architecture == "clip" {
        let path = config.metadata.path().display();
        return Err(Error::Unsupported(format!("{path} is a vision projector. Give the model's own GGUF file.")));
    }
    let what = format_args!("the architecture {}", quoted(config.architecture));
    Err(config.unsupported(what, those_it_runs()))
}

fn those_it_runs() -> String {
    let mut names = Vec::from_iter(TABLE.iter().map(Architecture::gguf_name));
    names.dedup();
    format!("Tallow runs {}.", names.join(", "))
}

/// Fails if Tallow does not run the architecture with this name.
pub fn check_architecture(name: &str) -> Result<()> {
    match Architecture::named(name) {
        Some(_) => Ok(()),
        None => Err(Error::Unsupported(format!("it has the architecture {}. {}", quoted(name), those_it_runs()))),
    }
}
