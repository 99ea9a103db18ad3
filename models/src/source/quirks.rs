//! How the GGUF files that Ollama publishes, and some early ones, differ from llama.cpp's, by family. Each is put into
//! llama.cpp's form when its header is read, so that no architecture or tokenizer has to know.

use super::{Metadata, Value};
use crate::text::{Kind, built_in_template, spelled_byte};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";

/// What a file's list of tensors tells of its settings.
#[derive(Clone, Copy, Default)]
pub(super) struct TensorFacts {
    /// The number of tokens that the weights have, if the file has weights.
    pub embedding_rows: Option<usize>,
    /// Whether it has the linear layers of Ollama's EmbeddingGemma.
    pub has_dense_modules: bool,
}

pub(super) fn repair_settings(header: &mut Metadata, tensors: TensorFacts) {
    match text(header, "general.architecture") {
        Some("gemma3") => {
            if gemma3::is_ollamas(header) {
                gemma3::repair(header, tensors.embedding_rows);
            }
            if tensors.has_dense_modules {
                header.set("gemma3.attention.causal", &Value::Bool(false));
            }
        }
        Some("gemma4") => gemma4::repair(header),
        Some("llama") => llama3::repair(header),
        Some("gptoss") => repair_gpt_oss(header),
        Some("mistral3") => repair_mistral3(header),
        Some("deepseek2") => repair_deepseek(header),
        Some("glm4moelite") => repair_glm(header),
        Some("qwen3") => repair_qwen3_embedding(header),
        _ => {}
    }
}

/// llama.cpp's name for a tensor in a file with this header.
pub(super) fn tensor_name(header: &Metadata, name: &str) -> String {
    let renamed = match (text(header, "general.architecture"), name) {
        (Some("gemma3"), "dense.0.weight") => "dense_2.weight",
        (Some("gemma3"), "dense.1.weight") => "dense_3.weight",
        (Some("gemma3"), "norm.weight") => "output_norm.weight",
        (Some("gptoss"), _) if name.ends_with(".attn_sinks") => return format!("{name}.weight"),
        (Some("gptoss"), _) => {
            return name.replace(".attn_out.", ".attn_output.").replace(".ffn_norm.", ".post_attention_norm.");
        }
        // Qwen3.5 and Qwen3-Next.
        _ if name.ends_with(".ssm_dt") => return format!("{name}.bias"),
        _ => name,
    };
    // Gemma 4.
    renamed.replace(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")
}

/// Gives a key that is absent the value of another, if that is there.
fn default_from(header: &mut Metadata, usual: &str, theirs: &str) {
    if let Some(value) = header.value(theirs).cloned() {
        header.default_to(usual, &value);
    }
}

/// Ollama writes no name, or `default`, for the pre-tokenizers that it has in its code.
fn name_pre_tokenizer(header: &mut Metadata, name: &str) {
    if matches!(text(header, "tokenizer.ggml.pre"), None | Some("" | "default")) {
        header.set("tokenizer.ggml.pre", &Value::Text(name.into()));
    }
}

fn repair_gpt_oss(header: &mut Metadata) {
    header.default_to("gptoss.rope.scaling.type", &Value::Text("yarn".into()));
    name_pre_tokenizer(header, "gpt-4o");
}

fn repair_mistral3(header: &mut Metadata) {
    for (usual, theirs) in [
        ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
        ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"),
        ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    ] {
        default_from(header, &format!("mistral3.{usual}"), &format!("mistral3.{theirs}"));
    }
    name_pre_tokenizer(header, "tekken");
}

/// The first files are from before llama.cpp cached the latent, and have the widths of a head under the usual keys.
fn repair_deepseek(header: &mut Metadata) {
    for key in ["deepseek2.attention.key_length", "deepseek2.attention.value_length"] {
        default_from(header, &format!("{key}_mla"), key);
    }
}

/// Ollama has the widths of a head under the usual keys, and those of the latent under the others.
fn repair_glm(header: &mut Metadata) {
    for key in ["glm4moelite.attention.key_length", "glm4moelite.attention.value_length"] {
        if let Some(width) = header.value(key).cloned() {
            header.set(&format!("{key}_mla"), &width);
        }
    }
    name_pre_tokenizer(header, "glm4");
}

/// Qwen3-Embedding pools the `<|endoftext|>` after its input, which its first files do not ask for.
fn repair_qwen3_embedding(header: &mut Metadata) {
    const ADDS_EOS: &str = "tokenizer.ggml.add_eos_token";
    const LAST_TOKEN_POOLING: usize = 3;
    let is_named_so = text(header, "general.name").is_some_and(|name| name.to_lowercase().contains("embedding"));
    let lacks_end = header.value(ADDS_EOS).is_none_or(|adds| *adds == Value::Bool(false) && is_named_so);
    if size(header, "qwen3.pooling_type") == Some(LAST_TOKEN_POOLING)
        && lacks_end
        && let Some(end) = tokens(header).iter().rposition(|token| token == "<|endoftext|>")
    {
        header.set("tokenizer.ggml.eos_token_id", &end.into());
        header.set(ADDS_EOS, &Value::Bool(true));
    }
}

pub(super) fn text<'a>(header: &'a Metadata, key: &str) -> Option<&'a str> {
    header.get(key).ok().flatten()
}

pub(super) fn size(header: &Metadata, key: &str) -> Option<usize> {
    header.get(key).ok().flatten()
}

fn tokens(header: &Metadata) -> &[String] {
    header.get(TOKENS).ok().flatten().unwrap_or_default()
}

/// Gives another type to the normal tokens whose spelling `is_wrong`.
fn retype(header: &mut Metadata, kind: Kind, is_wrong: impl Fn(&str) -> bool) {
    let Ok(Some(types)) = header.get::<&[i64]>(TOKEN_TYPES) else { return };
    let mut types = types.to_vec();
    for (number, token) in types.iter_mut().zip(tokens(header)) {
        if *number == Kind::Normal.number() && is_wrong(token) {
            *number = kind.number();
        }
    }
    header.set(TOKEN_TYPES, &Value::Integers(types));
}

pub(crate) mod gemma3 {
    use super::*;

    const EPSILON: &str = "gemma3.attention.layer_norm_rms_epsilon";

    /// Keys that only Ollama's converter writes.
    const SIGNS: [&str; 5] = [
        "gemma3.mm.tokens_per_image",
        "gemma3.rope.global.freq_base",
        "gemma3.rope.local.freq_base",
        "tokenizer.ggml.add_padding_token",
        "tokenizer.ggml.add_unknown_token",
    ];

    /// The layers of the 1B, which has no RoPE scaling, and of the 4B, 12B and 27B, which have.
    const SMALL_LAYERS: usize = 26;
    const LARGE_LAYERS: [usize; 3] = [34, 48, 62];
    const LARGE_CONTEXT: usize = 131_072;

    pub fn is_ollamas(header: &Metadata) -> bool {
        let is_gemma3 = text(header, "general.architecture") == Some("gemma3");
        is_gemma3 && (header.value(EPSILON).is_none() || SIGNS.iter().any(|key| header.value(key).is_some()))
    }

    pub(super) fn repair(header: &mut Metadata, embedding_rows: Option<usize>) {
        header.default_to(EPSILON, &Value::Float(1e-6));
        for (theirs, usual) in [("global.freq_base", "freq_base"), ("local.freq_base", "freq_base_swa")] {
            default_from(header, &format!("gemma3.rope.{usual}"), &format!("gemma3.rope.{theirs}"));
        }
        // Other models use this architecture too, without a sliding window. Their soft cap and RoPE are as they say.
        let layers = size(header, "gemma3.block_count").unwrap_or(0);
        let context = size(header, "gemma3.context_length");
        let slides = size(header, "gemma3.attention.sliding_window") < context;
        let is_large = slides && (LARGE_LAYERS.contains(&layers) || context >= Some(LARGE_CONTEXT));
        if is_large && header.value("gemma3.rope.scaling.type").is_none() {
            header.set("gemma3.rope.scaling.type", &Value::Text("linear".into()));
            header.set("gemma3.rope.scaling.factor", &Value::Float(8.0));
        }
        if slides && layers == SMALL_LAYERS {
            header.set("gemma3.final_logit_softcapping", &Value::Null);
        }

        header.default_to("tokenizer.ggml.add_space_prefix", &Value::Bool(false));
        header.default_to("tokenizer.chat_template", &built_in_template("gemma").map_or(Value::Null, Value::Text));
        retype(header, Kind::Control, |token| {
            ["<start_of_turn>", "<start_of_image>", "<end_of_image>"].contains(&token)
        });
        // The tokenizer goes on with `<image_soft_token>`, which has no embedding.
        for key in [TOKENS, TOKEN_TYPES, "tokenizer.ggml.scores"] {
            header.truncate_list(key, embedding_rows.unwrap_or(usize::MAX));
        }
    }
}

mod gemma4 {
    use super::*;

    pub(super) fn repair(header: &mut Metadata) {
        if text(header, "tokenizer.ggml.model") == Some("llama") && text(header, "tokenizer.ggml.pre") == Some("gemma4")
        {
            header.set("tokenizer.ggml.model", &Value::Text("gemma4".into()));
            retype(header, Kind::Byte, |token| spelled_byte(token).is_some());
        }
    }
}

mod llama3 {
    use super::*;

    /// The first files of Llama 3 are older than the key that names the pre-tokenizer.
    pub(super) fn repair(header: &mut Metadata) {
        let has_token = |spelling: &str| tokens(header).iter().rev().any(|token| token == spelling);
        if has_token("<|eot_id|>") && has_token("<|start_header_id|>") {
            name_pre_tokenizer(header, "llama-bpe");
        }
    }
}
