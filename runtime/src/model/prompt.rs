//! From a request's prompt to tokens that fit its window.

use std::borrow::Cow;

use tallow_models::image::Image;
use tallow_models::text::Repairs;

use super::Model;
use super::tokenizer::check_ids;
use crate::{Chat, Message, Prompt, Request, Result, Role};

/// A chat that has to lose turns loses enough to leave this part of the window for the answer.
const ANSWER_SHARE: usize = 8;

/// A prompt as the engine gets it.
pub(super) struct Encoded {
    pub tokens: Vec<u32>,
    /// Whether the answer begins a turn.
    pub new_turn: bool,
    pub dropped_messages: usize,
    /// Those whose tiles are among the tokens, in order.
    pub images: Vec<Image>,
}

impl Model {
    /// The prompt that a request with this conversation would be given, with the system message that a
    /// [`Catalog`](crate::Catalog)'s entry may add.
    pub fn apply_template(&self, chat: &Chat) -> Result<String> {
        self.tokenizer().apply_template(&self.with_system(chat))
    }

    /// The tokens of that prompt.
    pub fn tokenize_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.tokenizer().tokenize_chat(&self.with_system(chat))
    }

    fn with_system<'a>(&self, chat: &'a Chat) -> Cow<'a, Chat> {
        let mut chat = Cow::Borrowed(chat);
        if let Some(system) = self.preset().and_then(|preset| preset.system.as_ref())
            && chat.messages.first().is_some_and(|first| first.role != Role::System)
        {
            chat.to_mut().messages.insert(0, Message::system(system));
        }
        chat
    }

    pub(super) fn encode(&self, request: &mut Request, window: usize) -> Result<Encoded> {
        let plain = |tokens, images| Ok(Encoded { tokens, new_turn: false, dropped_messages: 0, images });
        let text = &self.tokenizer().text;
        let chat = match &mut request.prompt {
            Prompt::Chat(chat) => self.with_system(chat),
            Prompt::Text(raw) => return plain(text.encode(raw, true, true), Vec::new()),
            Prompt::Media(raw, images) => {
                let images = Vec::from_iter(images.drain(..).map(Image::from));
                return plain(text.encode_media(raw, &images)?, images);
            }
            Prompt::Tokens(ids) => {
                check_ids(ids, self.info().vocabulary)?;
                return plain(std::mem::take(ids), Vec::new());
            }
        };
        let mut attempt = self.attempt(&chat, 0)?;
        if request.drop_oldest && attempt.0.tokens.len() >= window {
            let answer = (window / ANSWER_SHARE).min(request.max_tokens.unwrap_or(usize::MAX)).max(1);
            attempt = self.shorten(&chat, window.saturating_sub(answer))?.unwrap_or(attempt);
        }
        self.tokenizer().count(attempt.1);
        Ok(attempt.0)
    }

    /// Drops the fewest turns that leave at most `most` tokens, or else all but the last. None if there is only one.
    fn shorten(&self, chat: &Chat, most: usize) -> Result<Option<(Encoded, Repairs)>> {
        let first = chat.messages.iter().position(|message| message.role != Role::System).unwrap_or(0);
        let turns = (first + 1..chat.messages.len()).filter(|&index| chat.messages[index].role == Role::User);
        let turns = Vec::from_iter(turns);
        let too_long =
            |&from: &usize| self.attempt(chat, from).map_or(true, |(encoded, _)| encoded.tokens.len() > most);
        turns.get(turns.partition_point(too_long)).or(turns.last()).map(|&from| self.attempt(chat, from)).transpose()
    }

    /// Encodes the system messages, and the others from index `from` on.
    fn attempt(&self, chat: &Chat, from: usize) -> Result<(Encoded, Repairs)> {
        let (mut kept, mut indices) = (Cow::Borrowed(chat), 0..);
        if from > 0 {
            kept.to_mut().messages.retain(|message| indices.next() >= Some(from) || message.role == Role::System);
        }
        let (tokens, repairs) = self.tokenizer().text.encode_chat(&kept)?;
        let dropped_messages = chat.messages.len() - kept.messages.len();
        let images = kept.messages.iter().flat_map(Message::images).cloned().collect();
        Ok((Encoded { tokens, new_turn: !chat.continue_last, dropped_messages, images }, repairs))
    }
}
