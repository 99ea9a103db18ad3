//! From a request's prompt to tokens that fit its window.

use std::borrow::Cow;

use tallow_models::image::Image;
use tallow_models::text::{GoTemplate, Repairs};

use super::Model;
use super::tokenizer::check_ids;
use crate::{Chat, Message, Prompt, Request, Result, Role};

/// When a prompt has to be shortened, it loses enough to leave `window / ANSWER_DIVISOR` tokens for the answer.
const ANSWER_DIVISOR: usize = 8;

/// A prompt as the engine gets it.
pub(super) struct Encoded {
    pub tokens: Vec<u32>,
    /// Whether the answer begins a turn.
    pub new_turn: bool,
    pub dropped_messages: usize,
    /// The images whose tiles are among the tokens, in order.
    pub images: Vec<Image>,
}

/// One rendering of a chat. A chat may be rendered several times to fit the window, and only the repairs of the
/// rendering that is used are counted.
struct EncodedChat {
    encoded: Encoded,
    repairs: Repairs,
}

/// The most tokens that a prompt keeps once it has to be shortened.
fn shortened_len(max_tokens: Option<usize>, window: usize) -> usize {
    let answer_room = (window / ANSWER_DIVISOR).min(max_tokens.unwrap_or(usize::MAX)).max(1);
    window.saturating_sub(answer_room)
}

/// Takes tokens out of a prompt that fills the window, after those that the request keeps. Returns how many.
pub(super) fn cut_to_fit(tokens: &mut Vec<u32>, request: &Request, window: usize) -> usize {
    if tokens.len() < window {
        return 0;
    }
    let len = shortened_len(request.max_tokens, window).max(1);
    let kept = request.keep.min(len / 2);
    tokens.drain(kept..kept + tokens.len() - len).len()
}

impl Model {
    /// The prompt that a request with this conversation would be given, with what the options and a
    /// [`Catalog`](crate::Catalog)'s entry add.
    pub fn apply_template(&self, chat: &Chat) -> Result<String> {
        self.tokenizer().apply_template(&self.with_defaults(chat.clone()))
    }

    /// The tokens of that prompt.
    pub fn tokenize_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.tokenizer().tokenize_chat(&self.with_defaults(chat.clone()))
    }

    /// The tokens of a turn that follows earlier ones, among which the messages of its Modelfile already are.
    #[doc(hidden)]
    pub fn tokenize_later_turn(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.tokenizer().tokenize_chat(&self.with_settings(chat.clone()))
    }

    /// Whether it has a template for chats, of its own or from its entry in a catalog. A base model has none.
    pub fn can_chat(&self) -> bool {
        self.tokenizer().chat_template().is_some() || self.go_template_for_chats().is_some()
    }

    /// Adds the options' variables, and the preset's system message and template, and fits tools' results to the model.
    fn with_settings(&self, mut chat: Chat) -> Chat {
        for (name, value) in &self.inner.options.template_variables {
            chat.variables.entry(name).or_insert_with(|| value.clone());
        }
        if !self.info().vision {
            // A tool's result stays in the history, so refusing it would fail every later request too.
            for result in chat.messages.iter_mut().filter(|message| message.role == Role::Tool) {
                result.replace_images("[an image, which this model cannot see]");
            }
        }
        let lacks_system = chat.messages.first().is_some_and(|first| first.role != Role::System);
        if lacks_system && let Some(system) = self.preset().and_then(|preset| preset.system.as_ref()) {
            chat.messages.insert(0, Message::system(system));
        }
        chat.go_template = chat.go_template.or_else(|| self.go_template_for_chats().map(str::to_owned));
        chat
    }

    /// Adds the preset's messages too.
    fn with_defaults(&self, chat: Chat) -> Chat {
        let mut chat = self.with_settings(chat);
        if let (Some(preset), Some(first)) = (self.preset(), chat.messages.first()) {
            // The system message stays first, where every template accepts it.
            let after_system = usize::from(first.role == Role::System);
            chat.messages.splice(after_system..after_system, preset.messages.iter().cloned());
        }
        chat
    }

    fn go_template(&self) -> Option<&str> {
        self.preset()?.template.as_deref().filter(|_| self.inner.options.chat_template.is_none())
    }

    /// The template of its Modelfile, if chats are rendered with that.
    #[doc(hidden)]
    pub fn go_template_for_chats(&self) -> Option<&str> {
        let source = self.go_template()?;
        let text = &self.tokenizer().text;
        let is_usable = match GoTemplate::parse(source) {
            Ok(template) => !text.prefers_own_template_to(&template),
            // If there is no other, a chat gets this one's error.
            Err(_) => text.template_source().is_none(),
        };
        if !is_usable {
            self.inner.own_template_notice.call_once(|| {
                tracing::info!("chats use the model's own Jinja template, since it can do more than its Go template");
            });
        }
        is_usable.then_some(source)
    }

    pub(super) fn encode(&self, request: &mut Request, window: usize) -> Result<Encoded> {
        let plain = |tokens, images| Ok(Encoded { tokens, new_turn: false, dropped_messages: 0, images });
        let text = &self.tokenizer().text;
        let chat = match &mut request.prompt {
            Prompt::Chat(chat) => {
                *chat = self.with_defaults(std::mem::take(chat));
                &*chat
            }
            Prompt::Infill(infill) => {
                request.stop_tokens.extend(text.infill_ends());
                return plain(text.encode_infill(infill, self.go_template(), window)?, Vec::new());
            }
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
        let mut rendering = self.encode_chat_from(chat, 0)?;
        if request.drop_oldest && rendering.encoded.tokens.len() >= window {
            let max_len = shortened_len(request.max_tokens, window);
            rendering = self.drop_oldest_turns(chat, max_len)?.unwrap_or(rendering);
        }
        self.tokenizer().record_repairs(rendering.repairs);
        Ok(rendering.encoded)
    }

    /// Drops the fewest turns that leave at most `max_len` tokens, or else all but the last. A turn begins with a user
    /// message. None if the chat has only one turn.
    fn drop_oldest_turns(&self, chat: &Chat, max_len: usize) -> Result<Option<EncodedChat>> {
        let messages = &chat.messages;
        let first_turn = messages.iter().position(|message| message.role != Role::System).unwrap_or(0);
        let is_user = |&index: &usize| messages[index].role == Role::User;
        let later_turns = Vec::from_iter((first_turn + 1..messages.len()).filter(is_user));
        let is_too_long = |&start: &usize| match self.encode_chat_from(chat, start) {
            Ok(rendering) => rendering.encoded.tokens.len() > max_len,
            Err(_) => true,
        };
        // A later start gives a shorter prompt, so a binary search finds the first that fits.
        let first_fitting = later_turns.partition_point(is_too_long);
        let Some(&start) = later_turns.get(first_fitting).or(later_turns.last()) else { return Ok(None) };
        self.encode_chat_from(chat, start).map(Some)
    }

    /// Encodes all system messages, and the other messages from index `start` on.
    fn encode_chat_from(&self, chat: &Chat, start: usize) -> Result<EncodedChat> {
        let mut kept = Cow::Borrowed(chat);
        if start > 0 {
            let messages = &mut kept.to_mut().messages;
            let recent = messages.split_off(start);
            messages.retain(|message| message.role == Role::System);
            messages.extend(recent);
        }
        let (tokens, repairs) = self.tokenizer().text.encode_chat(&kept)?;
        let dropped_messages = chat.messages.len() - kept.messages.len();
        let images = kept.messages.iter().flat_map(Message::images).cloned().collect();
        let encoded = Encoded { tokens, new_turn: !chat.continue_last, dropped_messages, images };
        Ok(EncodedChat { encoded, repairs })
    }
}
