//! The `input` of an embedding route, in the forms that llama-server takes.

use serde_json::Value;
use tallow::{Inputs, Tokenizer};

use super::failure::Failure;

fn wrong_shape() -> Failure {
    Failure::invalid("an item of input is not a string, token ids, or an object with text.")
}

/// The text of `{"prompt_string": …}` or `{"content": [{"text": …}, …]}`.
fn text_in(object: &Value) -> Option<String> {
    if !object["multimodal_data"].is_null() {
        return None;
    }
    match (&object["prompt_string"], &object["content"]) {
        (Value::String(text), _) => Some(text.clone()),
        (_, parts) => parts.as_array()?.iter().map(|part| part["text"].as_str()).collect(),
    }
}

fn tokenize_mix(pieces: &[Value], tokenizer: &Tokenizer) -> Result<Vec<u32>, Failure> {
    let mut ids = Vec::new();
    for piece in pieces {
        match piece {
            Value::String(text) => ids.extend(tokenizer.tokenize(text, false, true)),
            id => ids.push(id.as_u64().and_then(|id| id.try_into().ok()).ok_or_else(wrong_shape)?),
        }
    }
    Ok(ids)
}

/// An array that has a number is one input, and any other array is several.
pub fn read(input: Value, tokenizer: &Tokenizer) -> Result<Inputs, Failure> {
    let items = match input {
        Value::Array(items) if !items.iter().any(Value::is_number) => items,
        Value::Null => Vec::new(),
        one => vec![one],
    };
    let mut inputs = Inputs::new([""; 0]);
    for (index, item) in items.into_iter().enumerate() {
        let text = match item {
            Value::String(text) => text,
            Value::Array(pieces) if !pieces.is_empty() => {
                inputs.token_ids.insert(index, tokenize_mix(&pieces, tokenizer)?);
                String::new()
            }
            other => text_in(&other).ok_or_else(wrong_shape)?,
        };
        inputs.texts.push(text);
    }
    if inputs.texts.is_empty() {
        return Err(Failure::invalid("input is empty. Send at least one text."));
    }
    Ok(inputs)
}
