//! Hides the spellings of control tokens in messages while a template runs.
//!
//! This keeps a message from injecting control tokens. In the rendered prompt, every spelling that is left is the
//! template's own and becomes a control token. The hidden ones are then restored, and are tokenized as plain text.
//!
//! The placeholder for a hidden spelling is a random key followed by the token's id. It is all digits, so no Jinja
//! filter changes it, and the key keeps a caller from forging one.

use std::{
    borrow::Cow,
    hash::{BuildHasher, RandomState},
};

use serde_json::Value;

use super::{Conventions, Message, Role, ToolCall, tokenizer::Tokenizer};

/// The digits of the largest `u32`.
const ID_DIGITS: usize = 10;

pub struct Mask<'a> {
    tokenizer: &'a Tokenizer,
    key: String,
}

/// Twenty random digits. The chance that a message has them at any given place is 2⁻⁶⁴.
pub fn random_key() -> String {
    format!("{:020}", RandomState::new().hash_one(0))
}

impl<'a> Mask<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, key: random_key() }
    }

    /// Appends `text` with a placeholder for each control token. With `keeps_reasoning`, markers such as `</think>`
    /// stay as they are, because templates look for them in the assistant's turns.
    fn push_hidden(&self, out: &mut String, text: &str, keeps_reasoning: bool) {
        let mut done = 0;
        for found in self.tokenizer.control_tokens.find(text) {
            if keeps_reasoning && Conventions::marks_reasoning(&text[found.range.clone()]) {
                continue;
            }
            *out += &text[done..found.range.start];
            *out += &self.key;
            *out += &format!("{:0ID_DIGITS$}", found.id);
            done = found.range.end;
        }
        *out += &text[done..];
    }

    pub fn hide_text(&self, text: &str) -> String {
        let mut hidden = String::new();
        self.push_hidden(&mut hidden, text, false);
        hidden
    }

    pub fn hide_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.hide_text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.hide_json(item)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, field)| (self.hide_text(key), self.hide_json(field))).collect()
            }
            other => other.clone(),
        }
    }

    pub fn hide(&self, message: &Message) -> Message {
        let mut hidden = Message::new(message.role, "");
        let keeps_reasoning = message.role == Role::Assistant;
        hidden.append(message, |content, text| self.push_hidden(content, text, keeps_reasoning));
        hidden.reasoning = self.hide_text(&message.reasoning);
        hidden.call_id = self.hide_text(&message.call_id);
        hidden.tool_name = self.hide_text(&message.tool_name);
        for call in &message.calls {
            let arguments = self.hide_json(&call.arguments);
            hidden.calls.push(ToolCall::new(self.hide_text(&call.id), self.hide_text(&call.name), arguments));
        }
        hidden
    }

    /// Replaces each placeholder with the spelling that it hides.
    pub fn reveal<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let mut parts = text.split(&self.key);
        let mut revealed = Cow::Borrowed(parts.next().unwrap_or_default());
        for part in parts {
            if let Some((digits, rest)) = part.split_at_checked(ID_DIGITS)
                && let Ok(id) = digits.parse()
            {
                *revealed.to_mut() += &String::from_utf8_lossy(self.tokenizer.vocabulary.bytes(id));
                *revealed.to_mut() += rest;
            } else {
                // A template that cuts a message short may have cut the id off.
                *revealed.to_mut() += part;
            }
        }
        revealed
    }
}
