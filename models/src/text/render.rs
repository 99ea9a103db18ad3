//! From a conversation to its prompt:
//!
//! 1. Tool calls and their results are adapted to what the template can render.
//! 2. The spellings of control tokens in the messages are masked.
//! 3. The template runs. If it raises an exception or leaves a message out, it is tried again on repaired versions of the
//!    conversation.

use std::collections::HashSet;

use serde_json::json;

use super::mask::{self, Mask};
use super::repair::Repaired;
use super::template::{GoTemplate, RenderError, Template, Variables};
use super::{Chat, Conventions, Message, Repairs, Role, TEMPLATE_WAY_OUT, Text, repair, tools};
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

/// The levels of `reasoning_effort`, in rising order.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

enum ChatTemplate<'a> {
    Jinja(&'a Template),
    Go(GoTemplate),
}

/// One chat's template, with all that it gets besides the messages.
struct Renderer<'a> {
    chat: &'a Chat,
    template: ChatTemplate<'a>,
    conventions: Conventions,
    variables: Variables,
    image_marker: &'a str,
}

impl Renderer<'_> {
    fn render(&self, messages: &[Message]) -> Result<String, RenderError> {
        let Renderer { chat, variables, .. } = self;
        let mut messages = messages.to_vec();
        (self.conventions.format.template.finish)(&mut messages);
        let mut text = match &self.template {
            ChatTemplate::Go(template) => template.render(&messages, variables, self.image_marker)?,
            ChatTemplate::Jinja(template) if chat.continue_last => {
                template.render_continuation(&messages, variables, &mask::random_key())?
            }
            ChatTemplate::Jinja(template) => template.render(&messages, variables, chat.add_generation_prompt)?,
        };
        // Some templates open the reasoning whatever they are told.
        if let Some([opener, closer]) = self.conventions.thought
            && variables.get("enable_thinking").is_some_and(|on| *on == false)
            && text.trim_end().ends_with(opener)
            && !chat.continue_last
        {
            text += closer;
        }
        Ok(text)
    }

    /// Whether the template leaves out a message's text or a call. Templates trim and escape text, so the prompt itself
    /// cannot tell. Instead a conversation of the same shape is rendered, with a numbered tag for each text.
    fn loses_text(&self, messages: &[Message]) -> bool {
        // A Go template renders as it does in Ollama.
        if matches!(messages, [only] if only.role == Role::User) || matches!(self.template, ChatTemplate::Go(_)) {
            return false;
        }
        let key = mask::random_key();
        let mut tags = 0;
        let mut next_tag = || {
            tags += 1;
            format!("{key}{tags}x")
        };
        let mut tagged = messages.to_vec();
        for message in &mut tagged {
            if !message.content.trim().is_empty() {
                message.content = next_tag();
            }
            for call in &mut message.calls {
                call.arguments = json!({"tag": next_tag()});
            }
        }
        let Ok(prompt) = self.render(&tagged) else { return false };
        let found: HashSet<_> = prompt.split(&key).skip(1).filter_map(|rest| Some(rest.split_once('x')?.0)).collect();
        found.len() < tags
    }

    /// Gives a `reasoning_effort` that the template rejects the nearest level that it takes, and the higher of two.
    fn adjust_effort(&mut self) {
        let ChatTemplate::Jinja(template) = self.template else { return };
        let Some(asked) = self.variables.get("reasoning_effort") else { return };
        let known = self.conventions.format.template.efforts;
        let is_taken = |variables: &Variables| match variables.get("reasoning_effort") {
            Some(effort) if !known.is_empty() => known.iter().any(|own| effort == own),
            _ => template.render(&[Message::user("Hi")], variables, true).is_ok(),
        };
        if is_taken(&self.variables) {
            return;
        }
        let level = EFFORTS.iter().position(|effort| asked == effort);
        let mut nearest = Vec::from_iter((0..EFFORTS.len()).rev().filter(|_| level.is_some()));
        nearest.sort_by_key(|other| other.abs_diff(level.unwrap_or(0)));
        let mut variables = self.variables.clone();
        // A level that is not known, or that has no neighbour, is left to the template's default.
        for effort in nearest.into_iter().map(|index| Some(EFFORTS[index])).chain([None]) {
            variables.remove("reasoning_effort");
            variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
            if is_taken(&variables) {
                self.variables = variables;
                return;
            }
        }
    }

    /// The first version of the conversation that the template takes and renders whole, or else the first that it takes.
    fn render_repaired(&mut self, messages: &[Message]) -> Result<Rendered, RenderError> {
        self.adjust_effort();
        let mut best = self.render(messages).map(|text| Rendered { text, repairs: Repairs::default() });
        if matches!(best, Err(RenderError::Broken(_))) || (best.is_ok() && !self.loses_text(messages)) {
            return best;
        }
        for Repaired { messages, repairs } in repair::candidates(messages, self.chat.continue_last) {
            match self.render(&messages).map(|text| Rendered { text, repairs }) {
                Ok(rendered) if !self.loses_text(&messages) => return Ok(rendered),
                outcome if best.is_err() => best = outcome,
                _ => {}
            }
        }
        best.inspect(|_| tracing::warn!("the chat template leaves part of this conversation out of the prompt"))
    }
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

        let conventions = match &template {
            ChatTemplate::Go(go) => self.conventions_with(go),
            ChatTemplate::Jinja(_) => self.conventions(),
        };
        let format = conventions.format;
        let mut variables = Variables::new();
        for (name, value) in &chat.variables {
            variables.insert(name.clone(), mask.hide_json(value));
        }
        let messages = tools::adapt_history(&chat.messages, chat.offered(), format);
        let mut messages = Vec::from_iter(messages.into_iter().map(|message| mask.hide(&message)));
        let definitions = || Vec::from_iter(chat.offered().iter().map(|tool| mask.hide_json(&tool.definition(format))));
        match (&template, format.template.instructions) {
            _ if chat.offered().is_empty() => {}
            // With the generic format, the system message lists the tools already.
            (ChatTemplate::Jinja(template), _) if format.is_generic() => template.log_unknown_format(),
            _ if format.is_generic() => {}
            // These come after the masking, since their markers are to become control tokens.
            (ChatTemplate::Jinja(template), Some(instructions)) if !template.lists_tools => {
                messages = tools::with_instructions(messages, &instructions(&definitions()), "\n\n");
            }
            _ => drop(variables.insert("tools".into(), definitions().into())),
        }

        let image_marker = self.processor.as_ref().map_or("", Processor::marker);
        let mut renderer = Renderer { chat, template, conventions, variables, image_marker };
        renderer.render_repaired(&messages).map_err(|failure| explain(failure, mask))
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
