//! A message's content as the dialects send it: a string, or parts.

use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor, value::SeqAccessDeserializer};
use tallow::{Image, Message, Role, ToolCall};

use super::failure::Failure;

/// A string, or an array of `T`. Unlike an untagged enum, it keeps the error that an item gives.
#[derive(Clone)]
pub enum TextOr<T> {
    Text(String),
    Items(Vec<T>),
}

impl<T> Default for TextOr<T> {
    fn default() -> Self {
        TextOr::Items(Vec::new())
    }
}

impl<T> TextOr<T> {
    /// The array's items, or the one item that `from_text` makes of the string.
    pub fn items(self, from_text: impl FnOnce(String) -> T) -> Vec<T> {
        match self {
            TextOr::Text(text) => vec![from_text(text)],
            TextOr::Items(items) => items,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOr<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either<T>(std::marker::PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Either<T> {
            type Value = TextOr<T>;

            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("a string or an array")
            }

            fn visit_str<E>(self, text: &str) -> Result<TextOr<T>, E> {
                Ok(TextOr::Text(text.to_owned()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<TextOr<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(TextOr::Items)
            }
        }
        deserializer.deserialize_any(Either(std::marker::PhantomData))
    }
}

/// Whether an optional list is present and not empty.
pub fn has_items<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

/// A part of a message's content, independent of any dialect.
pub enum ContentPart {
    Text(String),
    Image(Image),
}

/// Builds a message from its parts, with `separator` between consecutive texts.
pub fn message(
    role: Role,
    parts: impl IntoIterator<Item = Result<ContentPart, Failure>>,
    separator: &str,
) -> Result<Message, Failure> {
    let mut message = Message::new(role, "");
    let mut follows_text = false;
    for part in parts {
        match part? {
            ContentPart::Text(text) => {
                if follows_text {
                    message.content.push_str(separator);
                }
                message.content.push_str(&text);
                follows_text = true;
            }
            ContentPart::Image(image) => {
                message.push_image(image);
                follows_text = false;
            }
        }
    }
    Ok(message)
}

/// A tool's result stays in the history, so refusing one of its parts would fail every later request too. Such a part
/// becomes a placeholder instead.
pub fn or_placeholder(part: Result<ContentPart, Failure>, kind: &str) -> Result<ContentPart, Failure> {
    Ok(part.unwrap_or_else(|_| ContentPart::Text(format!("[a {kind:.40} block, which cannot be shown]"))))
}

/// A part of a chat turn, in the dialects that put content, reasoning, tool calls and tool results in one list.
pub enum TurnPart {
    Content(ContentPart),
    Reasoning(String),
    Call(ToolCall),
    ToolResult(Message),
}

/// Converts one chat turn to messages. Each tool result becomes a message of its own. It comes after the turn's calls so far,
/// and otherwise ahead of the rest of the turn.
pub fn turn(
    role: Role,
    parts: impl IntoIterator<Item = Result<TurnPart, Failure>>,
    separator: &str,
) -> Result<Vec<Message>, Failure> {
    let mut messages = Vec::new();
    let mut content = Vec::new();
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    for part in parts {
        match part? {
            TurnPart::Content(part) => content.push(Ok(part)),
            TurnPart::Reasoning(text) => reasoning += &text,
            TurnPart::Call(call) => calls.push(call),
            TurnPart::ToolResult(result) => {
                if !calls.is_empty() {
                    let mut calling = message(role, std::mem::take(&mut content), separator)?;
                    calling.reasoning = std::mem::take(&mut reasoning);
                    calling.calls = std::mem::take(&mut calls);
                    messages.push(calling);
                }
                messages.push(result);
            }
        }
    }
    if messages.is_empty() || !content.is_empty() || !calls.is_empty() {
        let mut rest = message(role, content, separator)?;
        rest.reasoning = reasoning;
        rest.calls = calls;
        messages.push(rest);
    }
    Ok(messages)
}

/// Whether a chat ends in an assistant message without tool calls. Some dialects continue such a message, which is
/// known as assistant prefill.
pub fn ends_with_prefill(chat: &tallow::Chat) -> bool {
    chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty())
}
