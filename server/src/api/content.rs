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
    /// The items, of which a string makes one.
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

/// Whether a list is there and has an item.
pub fn any<T>(list: &Option<Vec<T>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

/// A part of a message, in no dialect.
pub enum Said {
    Text(String),
    Image(Image),
}

/// Puts `between` between texts that follow each other.
pub fn message(
    role: Role,
    parts: impl IntoIterator<Item = Result<Said, Failure>>,
    between: &str,
) -> Result<Message, Failure> {
    let (mut message, mut gap) = (Message::new(role, ""), "");
    for part in parts {
        match part? {
            Said::Text(text) => message.content.extend([std::mem::replace(&mut gap, between), &text]),
            Said::Image(image) => {
                message.push_image(image);
                gap = "";
            }
        }
    }
    Ok(message)
}

/// A part of a turn, in a dialect that keeps all of these in one list.
pub enum Piece {
    Said(Said),
    Reasoning(String),
    Call(ToolCall),
    Result(Message),
}

/// The results of tools are messages of their own, before whatever else the turn says.
pub fn turn(
    role: Role,
    pieces: impl IntoIterator<Item = Result<Piece, Failure>>,
    between: &str,
) -> Result<Vec<Message>, Failure> {
    let (mut messages, mut said, mut reasoning, mut calls) = (Vec::new(), Vec::new(), String::new(), Vec::new());
    for piece in pieces {
        match piece? {
            Piece::Said(part) => said.push(Ok(part)),
            Piece::Reasoning(text) => reasoning += &text,
            Piece::Call(call) => calls.push(call),
            Piece::Result(result) => messages.push(result),
        }
    }
    if messages.is_empty() || !said.is_empty() || !calls.is_empty() {
        let own = messages.push_mut(message(role, said, between)?);
        (own.reasoning, own.calls) = (reasoning, calls);
    }
    Ok(messages)
}

/// Whether a chat ends in words of the assistant, which some dialects take as the start of the answer.
pub fn ends_open(chat: &tallow::Chat) -> bool {
    chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty())
}
