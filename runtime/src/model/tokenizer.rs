//! Text to token ids and back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tallow_models::source::Source;
use tallow_models::text::{Repairs, Text};

use crate::{Chat, Error, Options, Result};

/// A model's tokenizer and chat template. A loaded model's is [`Model::tokenizer`](crate::Model::tokenizer).
pub struct Tokenizer {
    pub(crate) text: Text,
    /// Chats in which adjacent messages were merged, because the template refused them.
    merged_chats: AtomicU64,
    /// Chats in which a system message became part of a user turn, for the same reason.
    folded_chats: AtomicU64,
    /// Chats in which turns were put in or split.
    reshaped_chats: AtomicU64,
}

impl Tokenizer {
    /// Loads no weights, so a vocabulary-only GGUF is enough. Of `options`, it reads `chat_template` and `progress`.
    pub fn load(model: &str, options: &Options) -> Result<Tokenizer> {
        let location = super::find(model, options)?;
        Tokenizer::read(&Source::open_with(&location.path, &options.overrides)?, options)
    }

    pub(crate) fn read(source: &Source, options: &Options) -> Result<Tokenizer> {
        let text = Text::load(source, options.chat_template.as_deref())?;
        Ok(Tokenizer {
            text,
            merged_chats: AtomicU64::new(0),
            folded_chats: AtomicU64::new(0),
            reshaped_chats: AtomicU64::new(0),
        })
    }

    /// Counts one chat's repairs for the model's snapshot.
    pub(crate) fn record_repairs(&self, repairs: Repairs) {
        self.merged_chats.fetch_add(repairs.merged.into(), Relaxed);
        self.folded_chats.fetch_add(repairs.folded_system.into(), Relaxed);
        self.reshaped_chats.fetch_add(repairs.reshaped.into(), Relaxed);
    }

    pub(crate) fn reshaped_chats(&self) -> u64 {
        self.reshaped_chats.load(Relaxed)
    }

    pub(crate) fn merged_chats(&self) -> u64 {
        self.merged_chats.load(Relaxed)
    }

    pub(crate) fn folded_chats(&self) -> u64 {
        self.folded_chats.load(Relaxed)
    }

    /// The ids of `text`. With `add_bos` they start with one BOS, if the model wants one. With `parse_special`, a
    /// control token's spelling becomes that token.
    pub fn tokenize(&self, text: &str, add_bos: bool, parse_special: bool) -> Vec<u32> {
        self.text.encode(text, add_bos, parse_special)
    }

    /// The ids that a request with this conversation would run on. An image's are `u32::MAX`.
    pub fn tokenize_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        let (ids, repairs) = self.text.encode_chat(chat)?;
        self.record_repairs(repairs);
        Ok(ids)
    }

    /// The prompt that the chat template makes of this conversation.
    pub fn apply_template(&self, chat: &Chat) -> Result<String> {
        let rendered = self.text.render(chat)?;
        self.record_repairs(rendered.repairs);
        Ok(rendered.text)
    }

    /// The text of these ids, control tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn detokenize(&self, ids: &[u32]) -> Result<String> {
        check_ids(ids, self.text.len())?;
        Ok(self.text.decode(ids))
    }

    /// The bytes that a token stands for, which may be part of a character. None if there is no such token.
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        ((id as usize) < self.text.len()).then(|| self.text.token_bytes(id))
    }

    /// The token that begins a text, if there is one.
    pub fn bos(&self) -> Option<u32> {
        self.text.bos()
    }

    /// The token that ends a text, if there is one.
    pub fn eos(&self) -> Option<u32> {
        self.text.eos()
    }

    /// Whether the chat template has a place for reasoning.
    pub fn reasons(&self) -> bool {
        self.text.conventions().thought.is_some()
    }

    /// Every token that ends a turn.
    #[doc(hidden)]
    pub fn ends(&self) -> &[u32] {
        self.text.ends()
    }

    /// Whether the vocabulary has the tokens for [`Prompt::Infill`](crate::Prompt::Infill).
    pub fn can_infill(&self) -> bool {
        self.text.can_infill()
    }

    /// The Jinja source of the chat template, if there is one.
    pub fn chat_template(&self) -> Option<&str> {
        self.text.template_source()
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.text.len()).finish_non_exhaustive()
    }
}

pub(crate) fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(Error::Invalid(format!("token id {id} is outside the vocabulary of {vocabulary} tokens."))),
        None => Ok(()),
    }
}
