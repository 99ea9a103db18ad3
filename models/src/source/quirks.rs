//! How the GGUF files that Ollama publishes differ from llama.cpp's, by family. Each is put into llama.cpp's form when its
//! header is read, so that no architecture or tokenizer has to know.

use super::{Metadata, Value};
use crate::text::{Kind, built_in_template, spelled_byte};

const TOKENS: &str = "tokenizer.ggml.tokens";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";

/// Repairs the settings. `embedding_rows` is the number of tokens that the weights have, if the file has weights.
pub(super) fn repair_settings(header: &mut Metadata, embedding_rows: Option<usize>) {
    match text(header, "general.architecture") {
        Some("gemma3") if gemma3::is_ollamas(header) => gemma3::repair(header, embedding_rows),
        Some("gemma4") => gemma4::repair(header),
        Some("llama") => llama3::repair(header),
        _ => {}
    }
}

/// llama.cpp's name for a tensor.
pub(super) fn tensor_name(name: &str) -> String {
    // Qwen3.5 and Qwen3-Next.
    if name.ends_with(".ssm_dt") {
        return format!("{name}.bias");
    }
    // Gemma 4.
    name.replace(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")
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
            if let Some(base) = header.value(&format!("gemma3.rope.{theirs}")).cloned() {
                header.default_to(&format!("gemma3.rope.{usual}"), &base);
            }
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
        let lacks_pre = matches!(text(header, "tokenizer.ggml.pre"), None | Some("" | "default"));
        let has_token = |spelling: &str| tokens(header).iter().rev().any(|token| token == spelling);
        if lacks_pre && has_token("<|eot_id|>") && has_token("<|start_header_id|>") {
            header.set("tokenizer.ggml.pre", &Value::Text("llama-bpe".into()));
        }
    }
}
