//! From what stands between a call's markers to calls.

use serde_json::{Map, Value};

use super::signatures::Signatures;
use super::syntax::{ARGS, CALL_ID, GEMMA_QUOTE, PARAMETER_END};
use super::{Syntax, ToolCall};

pub(super) enum Unfit {
    /// It ends inside a value, so a closing marker that follows is part of that.
    Open,
    Malformed,
}

type Parsed<T> = Result<T, Unfit>;

/// At least one call, without ids.
pub(super) fn calls(syntax: Syntax, body: &str, tools: &Signatures) -> Parsed<Vec<ToolCall>> {
    let calls = match syntax {
        Syntax::Xml => vec![xml(body, tools)?],
        Syntax::Gemma => vec![gemma(body)?],
        Syntax::Mistral => body.split(syntax.opener()).map(mistral).collect::<Parsed<_>>()?,
        _ => objects(body)?,
    };
    // Bare JSON may as well be an answer, so there the name has to be a tool's.
    let is_named = |call: &ToolCall| match syntax {
        Syntax::Llama => tools.has_tool(&call.name),
        _ => !call.name.is_empty() && !call.name.contains(char::is_whitespace),
    };
    if !calls.is_empty() && calls.iter().all(is_named) { Ok(calls) } else { Err(Unfit::Malformed) }
}

/// Arguments as an object, which they may also be the JSON of. Nothing counts as none.
pub(super) fn arguments(value: Value) -> Option<Value> {
    match value {
        Value::Null => Some(Map::new().into()),
        Value::String(text) if text.trim().is_empty() => Some(Map::new().into()),
        Value::String(text) => serde_json::from_str(&text).ok().filter(Value::is_object),
        other => Some(other).filter(Value::is_object),
    }
}

fn call(name: &str, given: Value) -> Parsed<ToolCall> {
    Ok(ToolCall::new("", name.trim(), arguments(given).ok_or(Unfit::Malformed)?))
}

fn unfit(error: serde_json::Error) -> Unfit {
    if error.is_eof() && error.to_string().contains("string") { Unfit::Open } else { Unfit::Malformed }
}

/// Objects with a name and arguments: in a list, or one after another.
fn objects(mut rest: &str) -> Parsed<Vec<ToolCall>> {
    let mut items = Vec::new();
    while let mut values = serde_json::Deserializer::from_str(rest).into_iter()
        && let Some(value) = values.next()
    {
        match value.map_err(unfit)? {
            Value::Array(several) => items.extend(several),
            one => items.push(one),
        }
        rest = rest[values.byte_offset()..].trim_start().trim_start_matches([';', ',']);
    }
    let read = |item: Value| {
        let given = item.get("arguments").or(item.get("parameters")).cloned().unwrap_or_default();
        call(item["name"].as_str().ok_or(Unfit::Malformed)?, given)
    };
    items.into_iter().map(read).collect()
}

fn mistral(body: &str) -> Parsed<ToolCall> {
    let (head, given) = body.split_once(ARGS).filter(|parts| !parts.1.trim().is_empty()).ok_or(Unfit::Malformed)?;
    call(head.split(CALL_ID).next().unwrap_or(head), given.into())
}

fn xml(body: &str, tools: &Signatures) -> Parsed<ToolCall> {
    let tag = |text: &'_ str, name| {
        let (own, rest) = text.trim_start().strip_prefix(name)?.split_once('>')?;
        Some((own.to_owned(), text.len() - rest.len()))
    };
    let (name, mut at) = tag(body, "<function=").ok_or(Unfit::Malformed)?;
    let mut fields = Map::new();
    while let Some((key, len)) = tag(&body[at..], "<parameter=") {
        let (text, rest) = body[at + len..].split_once(PARAMETER_END).ok_or(Unfit::Open)?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let value = tools.argument(&name, &key, text.strip_suffix('\n').unwrap_or(text));
        fields.insert(key, value);
        at = body.len() - rest.len();
    }
    if body[at..].trim() == "</function>" { call(&name, fields.into()) } else { Err(Unfit::Malformed) }
}

/// Gemma's arguments are JSON, but that keys are bare and strings stand unescaped between its own quotes.
fn gemma(body: &str) -> Parsed<ToolCall> {
    let body = body.trim().strip_prefix("call:").ok_or(Unfit::Malformed)?;
    let (name, given) = body.split_at(body.find('{').ok_or(Unfit::Malformed)?);
    let mut json = String::new();
    if given.matches(GEMMA_QUOTE).count() % 2 == 1 {
        return Err(Unfit::Open);
    }
    for (index, part) in given.split(GEMMA_QUOTE).enumerate() {
        if index % 2 == 1 {
            json += &Value::from(part).to_string();
            continue;
        }
        for word in part.split_inclusive(['{', '[', ',', ':']) {
            match word.strip_suffix(':').map(|key| key.trim().trim_matches('"')) {
                Some(key) if !key.is_empty() => json += &format!("{}:", Value::from(key)),
                _ => json += word,
            }
        }
    }
    call(name, json.into())
}
