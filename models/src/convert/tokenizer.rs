//! A `tokenizer.json` as GGUF's settings.
//!
//! GGUF does not describe a pre-tokenizer, but names one. So each candidate is tried, until one gives the same ids as
//! the folder's own tokenizer on a text that tells them apart.

use std::collections::{HashMap, HashSet};

use super::encoder_tokenizer;
use crate::error::{Error, Result};
use crate::source::{Metadata, Source, Value, read_text};
use crate::text::{BpeModel, Kind, Text, TokenizerFile, pre_names, spelled_byte};

const PROBE: &str = "Hello, World! I'M sure it's fine; WE'LL see (camelCaseWords, snake_case).\n\n\n  12345678 3.14159 \
                     x=42;\r\n\t\tif (a<=b) { return -1; }   \n naïve café — Привет, мир! 你好,世界。こんにちは 🦙🦙 नमस्ते \
                     http://a.b/c?d=e//\n/ ...!!!\n\n$100,000 a1b2  end  ";

/// The pre-tokenizers that are tried first, since several may give the same ids.
const LIKELIEST_PRE_TOKENIZERS: [&str; 6] = ["llama-bpe", "qwen2", "qwen35", "smollm", "tekken", "gpt-2"];

/// The score of a token that no merge makes.
const UNMERGED_SCORE: f32 = -1e9;

/// What the tokenizer's settings depend on in its model.
#[derive(Clone, Copy)]
pub(super) struct ModelFacts<'a> {
    pub architecture: &'a str,
    /// The rows of the embedding table.
    pub vocabulary_size: usize,
    /// Only an embedding model's inputs get the closing token.
    pub is_embedder: bool,
}

pub(super) fn settings(source: &Source, model: ModelFacts) -> Result<Vec<(String, Value)>> {
    let ModelFacts { architecture, vocabulary_size, is_embedder } = model;
    let path = source.path().join("tokenizer.json");
    let text = Text::load(source, None)?;
    let template =
        text.template_source().map(|template| ("tokenizer.chat_template".to_owned(), Value::Text(template.into())));
    if let Some(header) = Text::ranked_vocabulary(source.path(), vocabulary_size)? {
        return Ok(header.into_settings().into_iter().chain(template).collect());
    }
    let unsupported =
        || Error::unsupported(&path, "a tokenizer that GGUF has no name for", "Run the model from its folder.");
    let json = read_text(&path)?;
    let mut header = Metadata::new(&path, template.into_iter().collect());
    set_special_tokens(&mut header, &text, is_embedder);
    let gives_the_same_ids = |header: &Metadata, probe: &str| {
        Text::from_gguf(header, None)
            .is_ok_and(|converted| converted.encode(probe, false, true) == text.encode(probe, false, true))
    };
    let Ok(file) = serde_json::from_str::<TokenizerFile<BpeModel>>(&json) else {
        let file = serde_json::from_str(&json).map_err(|_| unsupported())?;
        encoder_tokenizer::settings(&file, &text, vocabulary_size, &mut header).ok_or_else(unsupported)?;
        // SentencePiece drops the spaces at a text's end, which some of its copies in `tokenizer.json` keep.
        return if gives_the_same_ids(&header, PROBE.trim_end()) {
            Ok(header.into_settings())
        } else {
            Err(unsupported())
        };
    };
    // Byte fallback marks a SentencePiece-style tokenizer. The others are byte-level.
    let byte_fallback = file.model.byte_fallback == Some(true);
    let Vocabulary { tokens, kinds } = Vocabulary::read(&file, &text, vocabulary_size, byte_fallback);
    let merges = Vec::from_iter(file.model.merges.iter().map(|merge| <[&str; 2]>::from(merge.halves())));

    let mut set = |key: &str, value: Value| header.set(&format!("tokenizer.ggml.{key}"), &value);
    let joined_merges = || Value::Texts(merges.iter().map(|pair| pair.join(" ")).collect());
    // One setting cannot be read from the file, and is found by trying its candidates.
    let unknown_key;
    let candidates;
    if !byte_fallback {
        set("model", Value::Text("gpt2".into()));
        set("merges", joined_merges());
        unknown_key = "tokenizer.ggml.pre";
        let names = LIKELIEST_PRE_TOKENIZERS.into_iter().chain(pre_names());
        candidates = names.map(|name| Value::Text(name.into())).collect();
    } else if architecture.starts_with("gemma4") {
        set("model", Value::Text("gemma4".into()));
        set("merges", joined_merges());
        unknown_key = "tokenizer.ggml.add_space_prefix";
        candidates = vec![Value::Bool(false)];
    } else {
        set("model", Value::Text("llama".into()));
        set("scores", Value::Floats(scores(&tokens, &merges)));
        unknown_key = "tokenizer.ggml.add_space_prefix";
        candidates = vec![Value::Bool(true), Value::Bool(false)];
    }
    set("tokens", Value::Texts(tokens));
    set("token_type", Value::Integers(kinds.into_iter().map(Kind::number).collect()));

    for candidate in candidates {
        header.set(unknown_key, &candidate);
        if gives_the_same_ids(&header, PROBE) {
            return Ok(header.into_settings());
        }
    }
    Err(unsupported())
}

fn set_special_tokens(header: &mut Metadata, text: &Text, is_embedder: bool) {
    let mut set = |key: &str, value: Value| header.set(&format!("tokenizer.ggml.{key}"), &value);
    // GGUF can close an input only with its EOS.
    let closing = text.closing().filter(|_| is_embedder);
    if let Some(bos) = text.bos() {
        set("bos_token_id", Value::Integer(bos.into()));
    }
    if let Some(eos) = closing.or(text.eos()) {
        set("eos_token_id", Value::Integer(eos.into()));
    }
    set("eos_token_ids", Value::Integers(text.ends().iter().map(|&end| end.into()).collect()));
    set("add_bos_token", Value::Bool(text.adds_bos()));
    if is_embedder {
        set("add_eos_token", Value::Bool(closing.is_some()));
    }
}

/// Each token's spelling and type, by id.
struct Vocabulary {
    tokens: Vec<String>,
    kinds: Vec<Kind>,
}

impl Vocabulary {
    /// `size` is the number of rows in the embedding table. An id that the tokenizer lacks gets a padding token.
    fn read(file: &TokenizerFile<BpeModel>, text: &Text, size: usize, byte_fallback: bool) -> Vocabulary {
        let mut tokens = Vec::from_iter((0..size).map(|id| format!("[PAD{id}]")));
        let mut kinds = vec![Kind::Unused; size];
        for (spelling, id) in file.model.vocab.iter() {
            let id = *id as usize;
            if id < size {
                let is_byte = byte_fallback && spelled_byte(&spelling.0).is_some();
                tokens[id] = spelling.0.to_string();
                kinds[id] = if is_byte { Kind::Byte } else { Kind::Normal };
            }
        }

        // GGUF has control tokens and added tokens as their plain text.
        let added_ids: HashSet<usize> = file.added_tokens.iter().map(|token| token.id as usize).collect();
        for id in 0..size.min(text.len()) {
            let is_control = text.is_control(id as u32);
            let bytes = text.token_bytes(id as u32);
            let is_added = kinds[id] == Kind::Unused || added_ids.contains(&id);
            if is_control || (is_added && kinds[id] != Kind::Byte && !bytes.is_empty()) {
                tokens[id] = String::from_utf8_lossy(bytes).into();
                kinds[id] = if is_control { Kind::Control } else { Kind::Added };
            }
        }
        Vocabulary { tokens, kinds }
    }
}

/// SentencePiece's scores. A token's is minus the rank of the first merge that makes it, so earlier merges win.
fn scores(tokens: &[String], merges: &[[&str; 2]]) -> Vec<f32> {
    let mut ranks = HashMap::new();
    for (rank, pair) in merges.iter().enumerate() {
        ranks.entry(pair.concat()).or_insert(rank);
    }
    tokens.iter().map(|token| ranks.get(token).map_or(UNMERGED_SCORE, |&rank| -(rank as f32))).collect()
}
