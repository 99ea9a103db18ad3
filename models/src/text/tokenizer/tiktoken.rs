//! Converts Kimi's `tiktoken.model` to the metadata that a GGUF file of the model would have.
//!
//! The file has a line for each token, with its bytes in base64 and then its rank, which is also its id.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;

use super::folder::Settings;
use super::vocabulary::{Kind, char_of};
use crate::error::{Error, Result};
use crate::source::{Metadata, Value, read_text};

/// How many ids after the ordinary tokens are reserved for control tokens.
const RESERVED: usize = 258;

/// Returns None if the folder has no `tiktoken.model`, or has a `tokenizer.json` too. `count` is the size of the
/// vocabulary, if it is known. Control tokens fill the ids up to it.
pub fn read(folder: &Path, settings: &Settings, count: Option<usize>) -> Result<Option<Metadata>> {
    let path = folder.join("tiktoken.model");
    if folder.join("tokenizer.json").exists() || !path.exists() {
        return Ok(None);
    }
    let mut tokens = Vec::new();
    for (rank, line) in read_text(&path)?.trim_end().lines().enumerate() {
        let token = parse_line(line, rank);
        tokens.push(token.ok_or_else(|| Error::corrupt(&path, "a line is not the next token and its rank"))?);
    }
    let merges = derive_merges(&tokens);
    let ordinary = tokens.len();
    let mut kinds = vec![Kind::Normal; ordinary];
    for id in ordinary..count.unwrap_or(ordinary + RESERVED) {
        let token = &settings.tokenizer["added_tokens_decoder"][id.to_string()];
        tokens.push(token["content"].as_str().map_or(format!("<|reserved_token_{id}|>"), str::to_owned));
        let kind = if token["special"] == false { Kind::Added } else { Kind::Control };
        kinds.push(kind);
    }
    let id = |name| {
        let by_spelling = settings.spelling(name).and_then(|wanted| tokens.iter().position(|token| token == wanted));
        let from_config = settings.ids(&format!("{name}_id")).next().map(|id| id as usize);
        by_spelling.or(from_config).map_or(Value::Null, Value::from)
    };
    let settings = [
        ("bos_token_id", id("bos_token")),
        ("eos_token_id", id("eos_token")),
        ("eos_token_ids", Value::Integers(settings.ids("eos_token_id").map(i64::from).collect())),
    ];
    Ok(Some(byte_level_header(&path, "kimi-k2", tokens, kinds, merges, settings)))
}

/// GGUF's metadata for a byte-level BPE. `settings` have keys without their prefix, and those that are null are left out.
pub(super) fn byte_level_header(
    path: &Path,
    pre: &str,
    tokens: Vec<String>,
    kinds: Vec<Kind>,
    merges: Vec<String>,
    settings: impl IntoIterator<Item = (&'static str, Value)>,
) -> Metadata {
    let vocabulary = [
        ("model", Value::Text("gpt2".into())),
        ("pre", Value::Text(pre.into())),
        ("tokens", Value::Texts(tokens)),
        ("token_type", Value::Integers(kinds.into_iter().map(Kind::number).collect())),
        ("merges", Value::Texts(merges)),
    ];
    let present = vocabulary.into_iter().chain(settings).filter(|(_, value)| *value != Value::Null);
    Metadata::new(path, present.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect())
}

/// The token on a line, in GPT-2's byte-level alphabet. Returns None if the line is malformed or has another rank.
fn parse_line(line: &str, rank: usize) -> Option<String> {
    let (encoded, stated_rank) = line.split_once(' ')?;
    if stated_rank.parse() != Ok(rank) {
        return None;
    }
    spelling_of(encoded)
}

/// The token whose bytes are this in base64, in GPT-2's byte-level alphabet.
pub(super) fn spelling_of(encoded: &str) -> Option<String> {
    let bytes = base64::prelude::BASE64_STANDARD.decode(encoded).ok()?;
    Some(bytes.into_iter().map(char_of).collect())
}

/// tiktoken has no list of merges: any two tokens that together spell a third merge, with the rank of the third.
/// Merges that make the same token are ordered by the ranks of their halves.
pub(super) fn derive_merges(tokens: &[String]) -> Vec<String> {
    let ranks = HashMap::<&str, usize>::from_iter(tokens.iter().map(String::as_str).zip(0..));
    let mut merges = Vec::new();
    for token in tokens {
        let mut splits = Vec::new();
        for (at, _) in token.char_indices() {
            let (left, right) = token.split_at(at);
            if let Some(left_rank) = ranks.get(left)
                && let Some(right_rank) = ranks.get(right)
            {
                splits.push((left_rank, right_rank, left, right));
            }
        }
        splits.sort_unstable();
        for (_, _, left, right) in splits {
            merges.push(format!("{left} {right}"));
        }
    }
    merges
}
