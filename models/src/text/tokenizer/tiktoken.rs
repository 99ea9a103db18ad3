//! Kimi's `tiktoken.model`, as the settings that GGUF would have: a line for each token, with its bytes in base64 and
//! then its rank.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;

use super::folder::Settings;
use super::vocabulary::{Kind, char_of};
use crate::error::{Error, Result};
use crate::source::{Metadata, Value, read_text};

/// The ids after the ordinary ones that are kept for control tokens.
const RESERVED: usize = 258;

/// None if the folder has no such file, or a `tokenizer.json` too. With a `count`, the control tokens end there.
pub fn read(folder: &Path, settings: &Settings, count: Option<usize>) -> Result<Option<Metadata>> {
    let path = folder.join("tiktoken.model");
    if folder.join("tokenizer.json").exists() || !path.exists() {
        return Ok(None);
    }
    let spelling = |(rank, line): (usize, &str)| {
        let (bytes, _) = line.split_once(' ').filter(|(_, own)| own.parse() == Ok(rank))?;
        Some(base64::prelude::BASE64_STANDARD.decode(bytes).ok()?.into_iter().map(char_of).collect())
    };
    let tokens: Option<Vec<String>> = read_text(&path)?.trim_end().lines().enumerate().map(spelling).collect();
    let mut tokens = tokens.ok_or_else(|| Error::corrupt(&path, "a line is not the next token and its rank"))?;
    // Any two tokens that spell a third merge, as early as that one's rank.
    let (known, mut merges) =
        (HashMap::<&str, usize>::from_iter(tokens.iter().map(String::as_str).zip(0..)), Vec::new());
    for token in &tokens {
        let splits = token.char_indices().map(|(at, _)| token.split_at(at));
        let mut splits = Vec::from_iter(
            splits.filter_map(|(left, right)| Some(((known.get(left)?, known.get(right)?), left, right))),
        );
        splits.sort_unstable();
        merges.extend(splits.into_iter().map(|(_, left, right)| format!("{left} {right}")));
    }
    let (ordinary, mut kinds) = (tokens.len(), vec![Kind::Normal.number(); tokens.len()]);
    for id in ordinary..count.unwrap_or(ordinary + RESERVED) {
        let token = &settings.tokenizer["added_tokens_decoder"][id.to_string()];
        tokens.push(token["content"].as_str().map_or(format!("<|reserved_token_{id}|>"), str::to_owned));
        kinds.push(if token["special"] == false { Kind::Added } else { Kind::Control }.number());
    }
    let id = |name| {
        let spelled = settings.spelling(name).and_then(|spelling| tokens.iter().position(|token| token == spelling));
        spelled.or(settings.ids(&format!("{name}_id")).next().map(|id| id as usize)).map_or(Value::Null, Value::from)
    };
    let (bos, eos, text) = (id("bos_token"), id("eos_token"), |text: &str| Value::Text(text.into()));
    let header = [
        ("model", text("gpt2")),
        ("pre", text("kimi-k2")),
        ("tokens", Value::Texts(tokens)),
        ("token_type", Value::Integers(kinds)),
        ("merges", Value::Texts(merges)),
        ("bos_token_id", bos),
        ("eos_token_id", eos),
        ("eos_token_ids", Value::Integers(settings.ids("eos_token_id").map(i64::from).collect())),
    ];
    let header = header.into_iter().filter(|setting| setting.1 != Value::Null);
    Ok(Some(Metadata::new(&path, header.map(|(key, value)| (format!("tokenizer.ggml.{key}"), value)).collect())))
}
