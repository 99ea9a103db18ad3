//! A `tokenizer.json` as GGUF's settings. GGUF names its ways to split text, so each is tried until one gives the
//! folder's own ids on a text that tells them apart.

use std::collections::{HashMap, HashSet};

use crate::Definition;
use crate::error::{Error, Result};
use crate::source::{Metadata, Source, Value, read_text};
use crate::text::{BpeModel, Kind, Text, TokenizerFile, pre_names, spelled_byte};

const PROBE: &str = "Hello, World! I'M sure it's fine; WE'LL see (camelCaseWords, snake_case).\n\n\n  12345678 3.14159 \
                     x=42;\r\n\t\tif (a<=b) { return -1; }   \n naïve café — Привет, мир! 你好,世界。こんにちは 🦙🦙 नमस्ते \
                     http://a.b/c?d=e//\n/ ...!!!\n\n$100,000 a1b2  end  ";

pub(super) fn settings(source: &Source, definition: &Definition) -> Result<Vec<(String, Value)>> {
    let (path, text) = (source.path().join("tokenizer.json"), Text::load(source, None)?);
    let template =
        text.template_source().map(|template| ("tokenizer.chat_template".to_owned(), Value::Text(template.into())));
    let count = definition.text.graph.vocabulary();
    if let Some(header) = Text::tiktoken(source.path(), count)? {
        return Ok(header.into_settings().into_iter().chain(template).collect());
    }
    let unfit = || Error::unsupported(&path, "a tokenizer that GGUF has no name for", "Run the model from its folder.");
    let json = read_text(&path)?;
    let file: TokenizerFile<BpeModel> = serde_json::from_str(&json).map_err(|_| unfit())?;
    let by_characters = file.model.byte_fallback == Some(true);

    let (mut tokens, mut kinds) =
        (Vec::from_iter((0..count).map(|id| format!("[PAD{id}]"))), vec![Kind::Unused; count]);
    for (spelling, id) in file.model.vocab.iter().filter(|token| (token.1 as usize) < count) {
        let is_byte = by_characters && spelled_byte(&spelling.0).is_some();
        (tokens[*id as usize], kinds[*id as usize]) =
            (spelling.0.to_string(), if is_byte { Kind::Byte } else { Kind::Normal });
    }
    let added: HashSet<usize> = file.added_tokens.iter().map(|token| token.id as usize).collect();
    for id in 0..count.min(text.len()) {
        let (is_control, own) = (text.is_control(id as u32), text.token_bytes(id as u32));
        if is_control
            || (kinds[id] == Kind::Unused || added.contains(&id)) && kinds[id] != Kind::Byte && !own.is_empty()
        {
            (tokens[id], kinds[id]) =
                (String::from_utf8_lossy(own).into(), if is_control { Kind::Control } else { Kind::Added });
        }
    }
    let merges = Vec::from_iter(file.model.merges.iter().map(|merge| <[&str; 2]>::from(merge.halves())));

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
    settings.extend([
        ("ggml.tokens", Value::Texts(tokens)),
        ("ggml.token_type", Value::Integers(kinds.into_iter().map(Kind::number).collect())),
    ]);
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
