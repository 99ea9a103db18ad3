//! The tokenizers of encoders, WordPiece and Unigram, from a `tokenizer.json` to GGUF's settings.

use base64::Engine;
use serde_json::Value as Json;

use crate::source::{Metadata, Value};
use crate::text::{Kind, Text, TokenizerFile, tokenizer_stages};

/// The score of a token that the Unigram model lacks.
const ABSENT_SCORE: f32 = -1e4;

/// None for any other kind of model. `size` is the number of rows in the embedding table.
pub(super) fn settings(file: &TokenizerFile<Json>, text: &Text, size: usize, header: &mut Metadata) -> Option<()> {
    let mut set = |key: &str, value: Value| header.set(&format!("tokenizer.ggml.{key}"), &value);
    let normalizers = tokenizer_stages(&file.normalizer, "normalizers");
    let normalizer = |kind: &str| normalizers.iter().find(|stage| stage["type"] == kind);
    let mut tokens = Vec::from_iter((0..size).map(|id| format!("[PAD{id}]")));
    let mut kinds = vec![Kind::Unused; size];
    let mut place = |id: u64, spelling: String, kind: Kind| {
        if let Some(token) = tokens.get_mut(id as usize) {
            *token = spelling;
            kinds[id as usize] = kind;
        }
    };
    match &file.model["vocab"] {
        Json::Object(pieces) if file.model["continuing_subword_prefix"] == "##" => {
            // GGUF marks a word's first piece, where WordPiece marks the others.
            for (piece, id) in pieces {
                place(id.as_u64()?, piece.strip_prefix("##").map_or(format!("▁{piece}"), str::to_owned), Kind::Normal);
            }
            let normalizer = normalizer("BertNormalizer")?;
            let lowercase = normalizer["lowercase"] == true;
            set("model", Value::Text("bert".into()));
            set("normalizer.lowercase", Value::Bool(lowercase));
            set("normalizer.strip_accents", Value::Bool(normalizer["strip_accents"].as_bool().unwrap_or(lowercase)));
            set("unknown_token_id", Value::Integer(pieces.get(file.model["unk_token"].as_str()?)?.as_u64()?.into()));
            // The key has this misspelling in GGUF.
            set("seperator_token_id", Value::Integer(text.closing()?.into()));
        }
        Json::Array(pieces) => {
            let mut scores = vec![ABSENT_SCORE; size];
            for ((id, piece), score) in (0..).zip(pieces).zip(&mut scores) {
                place(id, piece[0].as_str()?.to_owned(), Kind::Normal);
                *score = piece[1].as_f64()? as f32;
            }
            set("model", Value::Text("t5".into()));
            set("scores", Value::Floats(scores));
            set("unknown_token_id", Value::Integer(file.model["unk_id"].as_u64()?.into()));
            set("seperator_token_id", Value::Integer(text.closing()?.into()));
            set("add_space_prefix", Value::Bool(text.marks_first_word()));
            set("remove_extra_whitespaces", Value::Bool(true));
            if let Some(table) = normalizer("Precompiled").and_then(|stage| stage["precompiled_charsmap"].as_str()) {
                set("precompiled_charsmap", Value::Bytes(base64::prelude::BASE64_STANDARD.decode(table).ok()?));
            }
        }
        _ => return None,
    }
    for added in &file.added_tokens {
        place(
            added.id.into(),
            added.content.clone(),
            if text.is_control(added.id) { Kind::Control } else { Kind::Added },
        );
    }
    set("tokens", Value::Texts(tokens));
    set("token_type", Value::Integers(kinds.into_iter().map(Kind::number).collect()));
    Some(())
}
