//! Hides the spellings of control tokens in messages while a template runs.
//!
//! Afterwards every spelling left in the prompt is the template's own, and the hidden ones come back as plain text.
//! A hidden one is a random key and the token's id, all in digits, which no filter changes and no caller can guess.

use std::{
    borrow::Cow,
    hash::{BuildHasher, RandomState},
};

use super::{Message, Role, tokenizer::Tokenizer};

/// Templates look for these in the model's earlier turns, to take its reasoning out.
const REASONING_MARKERS: [&str; 6] = ["<think>", "</think>", "[THINK]", "[/THINK]", "<|channel>", "<channel|>"];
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

    pub fn hide(&self, message: &Message) -> Message {
        let mut hidden = Message::new(message.role, "");
        hidden.append(message, |content, text| {
            let mut done = 0;
            for (range, id) in self.tokenizer.controls.find(text) {
                if !(message.role == Role::Assistant && REASONING_MARKERS.contains(&&text[range.clone()])) {
                    content.extend([&text[done..range.start], &self.key, &format!("{id:0ID_DIGITS$}")]);
                    done = range.end;
                }
            }
            *content += &text[done..];
        });
        hidden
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
