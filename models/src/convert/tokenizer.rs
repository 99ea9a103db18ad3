//! A `tokenizer.json` as GGUF's settings. GGUF names its ways to split text, so each is tried until one gives the
//! folder's own ids on a text that tells them apart.

use std::collections::HashMap;

use serde_json::Value as Json;

use crate::Definition;
use crate::error::{Error, Result};
use crate::source::{Metadata, Source, Value, read_json};
use crate::text::{Text, pre_names};

const PROBE: &str = "Hello, World! I'M sure it's fine; WE'LL see (camelCaseWords, snake_case).\n\n\n  12345678 3.14159 \
                     x=42;\r\n\t\tif (a<=b) { return -1; }   \n naïve café — Привет, мир! 你好,世界。こんにちは 🦙🦙 नमस्ते \
                     http://a.b/c?d=e//\n/ ...!!!\n\n$100,000 a1b2  end  ";

/// GGUF's kinds of token.
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const ADDED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

pub(super) fn settings(source: &Source, definition: &Definition) -> Result<Vec<(String, Value)>> {
    let (path, text) = (source.path().join("tokenizer.json"), Text::load(source, None)?);
    let template =
        text.template_source().map(|template| ("tokenizer.chat_template".to_owned(), Value::Text(template.into())));
    if let Some(header) = Text::tiktoken(source.path())? {
        return Ok(header.into_settings().into_iter().chain(template).collect());
    }
    let (json, count): (Json, _) = (read_json(&path)?, definition.text.graph.vocabulary());
    let unfit = || Error::unsupported(&path, "a tokenizer that GGUF has no name for", "Run the model from its folder.");
    let by_characters = json["model"]["byte_fallback"] == true;

    let (mut tokens, mut kinds) = (Vec::from_iter((0..count).map(|id| format!("[PAD{id}]"))), vec![UNUSED; count]);
    for (spelling, id) in json["model"]["vocab"].as_object().ok_or_else(unfit)? {
        if let Some(id) = id.as_u64().map(|id| id as usize).filter(|&id| id < count) {
            let is_byte = by_characters && spelling.len() == 6 && spelling.starts_with("<0x");
            (tokens[id], kinds[id]) = (spelling.clone(), if is_byte { BYTE } else { NORMAL });
        }
    }
    let added =
        Vec::from_iter(json["added_tokens"].as_array().into_iter().flatten().filter_map(|token| token["id"].as_u64()));
    for id in 0..count.min(text.len()) {
        let (is_control, own) = (text.is_control(id as u32), text.token_bytes(id as u32));
        if is_control || (kinds[id] == UNUSED || added.contains(&(id as u64))) && kinds[id] != BYTE && !own.is_empty() {
            (tokens[id], kinds[id]) = (String::from_utf8_lossy(own).into(), if is_control { CONTROL } else { ADDED });
        }
    }
    let pair = |merge: &Json| match merge {
        Json::String(both) => both.split_once(' ').map(|(left, right)| [left.to_owned(), right.to_owned()]),
        _ => serde_json::from_value(merge.clone()).ok(),
    };
    let merges: Vec<[String; 2]> =
        json["model"]["merges"].as_array().and_then(|all| all.iter().map(pair).collect()).ok_or_else(unfit)?;

    let is_gemma4 = by_characters && definition.architecture.starts_with("gemma4");
    let model = if is_gemma4 {
        "gemma4"
    } else if by_characters {
        "llama"
    } else {
        "gpt2"
    };
    let mut settings = vec![("ggml.model", Value::Text(model.into()))];
    let joined = || ("ggml.merges", Value::Texts(merges.iter().map(|pair| pair.join(" ")).collect()));
    let choices: Vec<_> = if is_gemma4 {
        settings.push(joined());
        vec![("ggml.add_space_prefix", Value::Bool(false))]
    } else if by_characters {
        // A token's score is how early its first merge comes.
        let ranks: HashMap<String, usize> =
            merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
        settings.push((
            "ggml.scores",
            Value::Floats(tokens.iter().map(|token| ranks.get(token).map_or(-1e9, |&rank| -(rank as f32))).collect()),
        ));
        [true, false].map(|prefix| ("ggml.add_space_prefix", Value::Bool(prefix))).into()
    } else {
        settings.push(joined());
        let likeliest = ["llama-bpe", "qwen2", "qwen35", "smollm", "tekken", "gpt-2"].into_iter();
        likeliest.chain(pre_names()).map(|name| ("ggml.pre", Value::Text(name.into()))).collect()
    };
    let id = |id: u32| Value::Integer(id.into());
    settings.extend([("ggml.tokens", Value::Texts(tokens)), ("ggml.token_type", Value::Integers(kinds))]);
    settings.extend(
        text.bos()
            .map(|bos| ("ggml.bos_token_id", id(bos)))
            .into_iter()
            .chain(text.eos().map(|eos| ("ggml.eos_token_id", id(eos)))),
    );
    settings.push(("ggml.eos_token_ids", Value::Integers(text.ends().iter().map(|&end| end.into()).collect())));
    settings.push(("ggml.add_bos_token", Value::Bool(text.adds_bos())));
    let settings = settings.into_iter().map(|(key, value)| (format!("tokenizer.{key}"), value)).chain(template);
    let (mut header, expected) = (Metadata::new(&path, settings.collect()), text.encode(PROBE, false, true));
    let agrees = |(key, value): (&str, Value)| {
        header.set(&format!("tokenizer.{key}"), &value);
        Text::from_gguf(&header, None).is_ok_and(|text| text.encode(PROBE, false, true) == expected)
    };
    if choices.into_iter().any(agrees) { Ok(header.into_settings()) } else { Err(unfit()) }
}
