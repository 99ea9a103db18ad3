//! Parses the body of a tool call, which is the text between its opening and its closing marker.

use serde_json::{Map, Value};

use super::signatures::Signatures;
use super::syntax::{ARGS, CALL_ID, GEMMA_QUOTE, PARAMETER_END};
use super::{Syntax, ToolCall};

pub(super) enum ParseError {
    /// The body ends inside a value, so a closing marker that follows it is part of that value.
    Unterminated,
    Malformed,
}

type Parsed<T> = Result<T, ParseError>;

/// Parses a body into one or more calls, which have no ids yet.
pub(super) fn calls(syntax: Syntax, body: &str, tools: &Signatures) -> Parsed<Vec<ToolCall>> {
    let calls = match syntax {
        Syntax::Xml => vec![xml(body, tools)?],
        Syntax::Gemma => vec![gemma(body)?],
        Syntax::Mistral => body.split(syntax.opener()).map(mistral).collect::<Parsed<_>>()?,
        _ => json_objects(body)?,
    };
    // Llama's calls are bare JSON, which could also be an ordinary answer. So there the name has to be a tool's.
    let has_valid_name = |call: &ToolCall| match syntax {
        Syntax::Llama => tools.has_tool(&call.name),
        _ => !call.name.is_empty() && !call.name.contains(char::is_whitespace),
    };
    if !calls.is_empty() && calls.iter().all(has_valid_name) { Ok(calls) } else { Err(ParseError::Malformed) }
}

/// Arguments as an object. They may also come as a string that holds one. Null or a blank string means no arguments.
pub(super) fn arguments(value: Value) -> Option<Value> {
    match value {
        Value::Null => Some(Map::new().into()),
        Value::String(text) if text.trim().is_empty() => Some(Map::new().into()),
        Value::String(text) => serde_json::from_str(&text).ok().filter(Value::is_object),
        other => Some(other).filter(Value::is_object),
    }
}

fn call(name: &str, given: Value) -> Parsed<ToolCall> {
    Ok(ToolCall::new("", name.trim(), arguments(given).ok_or(ParseError::Malformed)?))
}

fn classify(error: serde_json::Error) -> ParseError {
    let ends_in_string = error.is_eof() && error.to_string().contains("string");
    if ends_in_string { ParseError::Unterminated } else { ParseError::Malformed }
}

/// Parses JSON objects that have a name and arguments. They may be in a list, or follow one another.
fn json_objects(mut rest: &str) -> Parsed<Vec<ToolCall>> {
    let mut items = Vec::new();
    while let mut values = serde_json::Deserializer::from_str(rest).into_iter()
        && let Some(value) = values.next()
    {
        match value.map_err(classify)? {
            Value::Array(several) => items.extend(several),
            one => items.push(one),
        }
        rest = rest[values.byte_offset()..].trim_start().trim_start_matches([';', ',']);
    }
    let mut calls = Vec::new();
    for item in items {
        let name = item["name"].as_str().ok_or(ParseError::Malformed)?;
        let given = item.get("arguments").or(item.get("parameters")).cloned().unwrap_or_default();
        calls.push(call(name, given)?);
    }
    Ok(calls)
}

/// Parses `name[CALL_ID]id[ARGS]{…}`. The id is optional, and is dropped.
fn mistral(body: &str) -> Parsed<ToolCall> {
    let (head, given) = body.split_once(ARGS).ok_or(ParseError::Malformed)?;
    if given.trim().is_empty() {
        return Err(ParseError::Malformed);
    }
    let name = head.split(CALL_ID).next().unwrap_or(head);
    call(name, given.into())
}

/// Parses `<function=name><parameter=key>value</parameter></function>`, with any number of parameters.
fn xml(body: &str, tools: &Signatures) -> Parsed<ToolCall> {
    let (name, mut rest) = split_tag(body, "<function=").ok_or(ParseError::Malformed)?;
    let mut fields = Map::new();
    while let Some((key, after_tag)) = split_tag(rest, "<parameter=") {
        let (text, after_parameter) = after_tag.split_once(PARAMETER_END).ok_or(ParseError::Unterminated)?;
        // One line break on each side of the value belongs to the markup.
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        fields.insert(key.to_owned(), tools.argument(name, key, text));
        rest = after_parameter;
    }
    if rest.trim() == "</function>" { call(name, fields.into()) } else { Err(ParseError::Malformed) }
}

/// If `text` starts with a tag such as `<function=name>`, returns the name and the text after the tag.
fn split_tag<'a>(text: &'a str, tag_start: &str) -> Option<(&'a str, &'a str)> {
    text.trim_start().strip_prefix(tag_start)?.split_once('>')
}

/// Parses `call:name{key:<|"|>value<|"|>}` by rewriting its arguments as JSON. They differ from JSON in that keys are
/// bare, and that strings stand unescaped between Gemma's own quotes.
fn gemma(body: &str) -> Parsed<ToolCall> {
    let body = body.trim().strip_prefix("call:").ok_or(ParseError::Malformed)?;
    let (name, given) = body.split_at(body.find('{').ok_or(ParseError::Malformed)?);
    let mut json = String::new();
    if given.matches(GEMMA_QUOTE).count() % 2 == 1 {
        return Err(ParseError::Unterminated);
    }
    for (index, part) in given.split(GEMMA_QUOTE).enumerate() {
        let is_quoted = index % 2 == 1;
        if is_quoted {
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
