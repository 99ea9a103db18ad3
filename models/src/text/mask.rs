//! Hides the spellings of control tokens in messages while a template runs.
//!
//! Afterwards every spelling left in the prompt is the template's own, and the hidden ones come back as plain text.
//! A hidden one is a random key and the token's id, all in digits, which no filter changes and no caller can guess.

use std::{
    borrow::Cow,
    hash::{BuildHasher, RandomState},
};

use serde_json::Value;

use super::{Conventions, Message, Role, ToolCall, tokenizer::Tokenizer};

const ID_DIGITS: usize = 10;

pub struct Mask<'a> {
    tokenizer: &'a Tokenizer,
    key: String,
}

/// Twenty digits that no message holds, but by a chance of 2⁻⁶⁴ at each place.
pub fn random_key() -> String {
    format!("{:020}", RandomState::new().hash_one(0))
}

impl<'a> Mask<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, key: random_key() }
    }

    fn push(&self, out: &mut String, text: &str, keeps_reasoning: bool) {
        let mut done = 0;
        for (range, id) in self.tokenizer.controls.find(text) {
            if !(keeps_reasoning && Conventions::marks_reasoning(&text[range.clone()])) {
                out.extend([&text[done..range.start], &self.key, &format!("{id:0ID_DIGITS$}")]);
                done = range.end;
            }
        }
        *out += &text[done..];
    }

    fn hide_text(&self, text: &str) -> String {
        let mut hidden = String::new();
        self.push(&mut hidden, text, false);
        hidden
    }

    pub fn hide_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.hide_text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.hide_json(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, own)| (self.hide_text(key), self.hide_json(own))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn hide(&self, message: &Message) -> Message {
        let mut hidden = Message::new(message.role, "");
        hidden.append(message, |content, text| self.push(content, text, message.role == Role::Assistant));
        [hidden.reasoning, hidden.call_id, hidden.tool_name] =
            [&message.reasoning, &message.call_id, &message.tool_name].map(|text| self.hide_text(text));
        let hide = |call: &ToolCall| {
            ToolCall::new(self.hide_text(&call.id), self.hide_text(&call.name), self.hide_json(&call.arguments))
        };
        Message { calls: message.calls.iter().map(hide).collect(), ..hidden }
    }

    pub fn reveal<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let mut parts = text.split(&self.key);
        let mut revealed = Cow::Borrowed(parts.next().unwrap_or_default());
        for part in parts {
            // A template that cuts a message short may have cut the id off.
            if let Some((Ok(id), rest)) = part.split_at_checked(ID_DIGITS).map(|(id, rest)| (id.parse(), rest)) {
                revealed.to_mut().extend([&String::from_utf8_lossy(self.tokenizer.vocabulary.bytes(id)), rest]);
            } else {
                *revealed.to_mut() += part;
            }
        }
        revealed
    }
}
