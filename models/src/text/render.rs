//! From a conversation to its prompt:
//!
//! 1. Tool calls and their results are adapted to what the template can render.
//! 2. The spellings of control tokens in the messages are masked.
//! 3. The template runs. If it raises an exception, it is tried again on repaired versions of the conversation.

use super::mask::{self, Mask};
use super::template::{GoTemplate, RenderError, Template, Variables};
use super::{Chat, Conventions, Message, Repairs, Syntax, TEMPLATE_WAY_OUT, Text, Tool, repair, tools};
use crate::error::{Error, Result};
use crate::image::Processor;

/// The limits on one chat. Each tool call counts as a message.
const MAX_MESSAGES: usize = 1 << 15;
const MAX_TOOLS: usize = 1 << 10;
const MAX_IMAGES: usize = 1 << 8;

/// A conversation that the chat template has rendered.
#[derive(Debug)]
pub struct Rendered {
    /// The prompt. For its tokens use [`Text::encode_chat`], which tells the template's control tokens apart from
    /// their spellings in messages.
    pub text: String,
    /// What had to change before the template accepted the conversation.
    pub repairs: Repairs,
}

enum ChatTemplate<'a> {
    Jinja(&'a Template),
    Go(GoTemplate),
}

impl Text {
    /// Renders a conversation with the chat template.
    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        let mask = Mask::new(&self.tokenizer);
        let Rendered { text: masked, repairs } = self.render_masked(chat, &mask)?;
        Ok(Rendered { text: mask.reveal(&masked).into_owned(), repairs })
    }

    /// The prompt for a conversation. Only the template can put a control token in it.
    pub fn encode_chat(&self, chat: &Chat) -> Result<(Vec<u32>, Repairs)> {
        let mask = Mask::new(&self.tokenizer);
        let Rendered { text: masked, repairs } = self.render_masked(chat, &mask)?;
        let images = Vec::from_iter(chat.messages.iter().flat_map(Message::images));
        if !images.is_empty() {
            let marker = self.processor()?.marker();
            let ids = self.encode_around(&masked, marker, &images, |run| mask.reveal(run))?;
            return Ok((ids, repairs));
        }
        Ok((self.encode_masked(&masked, &mask), repairs))
    }

    pub(super) fn encode_masked(&self, masked: &str, mask: &Mask) -> Vec<u32> {
        let mut ids = Vec::new();
        self.tokenizer.encode_with_controls(masked, |run| mask.reveal(run), &mut ids);
        self.with_bos(ids)
    }

    /// The returned text still has the placeholders of `mask`.
    fn render_masked(&self, chat: &Chat, mask: &Mask) -> Result<Rendered> {
        let template = match &chat.go_template {
            Some(source) => ChatTemplate::Go(GoTemplate::parse(source)?),
            None => ChatTemplate::Jinja(self.template.as_ref().map_err(|message| Error::Template(message.clone()))?),
        };
        self.check_chat(chat)?;

        let Conventions { syntax, thought } = self.conventions_in(chat);
        let mut variables = Variables::new();
        for (name, value) in &chat.variables {
            variables.insert(name.clone(), mask.hide_json(value));
        }
        // With the generic format, the tools are listed in the system message instead.
        if syntax != Syntax::Generic && !chat.offered().is_empty() {
            let definitions = chat.offered().iter().map(Tool::definition).collect();
            variables.insert("tools".into(), mask.hide_json(&definitions));
        }
        let messages = tools::adapt_history(&chat.messages, chat.offered(), syntax);
        let messages = Vec::from_iter(messages.into_iter().map(|message| mask.hide(&message)));

        let attempt = |messages: &[Message], repairs| -> Result<Rendered, RenderError> {
            let mut text = match &template {
                ChatTemplate::Go(template) => {
                    let image_marker = self.processor.as_ref().map_or("", Processor::marker);
                    template.render(messages, &variables, image_marker)?
                }
                ChatTemplate::Jinja(template) if chat.continue_last => {
                    template.render_continuation(messages, &variables, &mask::random_key())?
                }
                ChatTemplate::Jinja(template) => template.render(messages, &variables, chat.add_generation_prompt)?,
            };
            // Some templates open the reasoning whatever they are told.
            if let Some([opener, closer]) = thought
                && variables.get("enable_thinking").is_some_and(|on| *on == false)
                && text.trim_end().ends_with(opener)
                && !chat.continue_last
            {
                text += closer;
            }
            Ok(Rendered { text, repairs })
        };
        let mut outcome = attempt(&messages, Repairs::default());
        let mut candidates = repair::candidates(&messages);
        while let Err(RenderError::Refused(_)) = outcome
            && let Some(repaired) = candidates.next()
        {
            outcome = attempt(&repaired.messages, repaired.repairs);
        }
        outcome.map_err(|failure| explain(failure, mask))
    }

    /// Refuses a chat that is too large, that has images for a text-only model, or that is empty.
    fn check_chat(&self, chat: &Chat) -> Result<()> {
        let messages_and_calls = chat.messages.iter().map(|message| 1 + message.calls.len()).sum();
        let images = chat.messages.iter().map(|message| message.images().count()).sum();
        check_limit("messages and calls", messages_and_calls, MAX_MESSAGES)?;
        check_limit("tools", chat.tools.len(), MAX_TOOLS)?;
        check_limit("images", images, MAX_IMAGES)?;
        if images > 0 {
            self.processor()?;
        } else if chat.messages.is_empty() {
            return Err(Error::Template("the conversation has no messages. Send at least one.".to_owned()));
        }
        Ok(())
    }
}

pub(super) fn explain(failure: RenderError, mask: &Mask) -> Error {
    let message = match failure {
        RenderError::Refused(reason) => format!("the chat template refuses this conversation: {reason}"),
        RenderError::Broken(cause) => format!("the chat template failed: {cause}. {TEMPLATE_WAY_OUT}"),
    };
    Error::Template(mask.reveal(&message).into_owned())
}

fn check_limit(what: &str, count: usize, limit: usize) -> Result<()> {
    if count > limit {
        return Err(Error::Template(format!("the conversation has {count} {what}, but the most is {limit}.")));
    }
    Ok(())
}
