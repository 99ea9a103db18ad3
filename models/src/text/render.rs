//! From a conversation to its prompt: fit it, hide its control tokens, and try its template until that takes it.

use super::mask::{self, Mask};
use super::template::{Failure, Variables};
use super::{Chat, Message, OVERRIDE, Repairs, Syntax, Text, Tool, repair, tools};
use crate::error::{Error, Result};

/// In one chat: its messages and calls together, its tools, and its images.
const MOST_MESSAGES: usize = 1 << 15;
const MOST_TOOLS: usize = 1 << 10;
const MOST_IMAGES: usize = 1 << 8;

/// A conversation as its template spells it.
#[derive(Debug)]
pub struct Rendered {
    /// The prompt. To tokenize it, use [`Text::encode_chat`], which knows the template's text from the messages'.
    pub text: String,
    /// What had to change before the template accepted the conversation.
    pub repairs: Repairs,
}

impl Text {
    /// Spells a conversation with the chat template.
    pub fn render(&self, chat: &Chat) -> Result<Rendered> {
        let mask = Mask::new(&self.tokenizer);
        let (masked, repairs) = self.render_masked(chat, &mask)?;
        Ok(Rendered { text: mask.reveal(&masked).into_owned(), repairs })
    }

    /// The prompt for a conversation. Only the template can put a control token in it.
    pub fn encode_chat(&self, chat: &Chat) -> Result<(Vec<u32>, Repairs)> {
        let mask = Mask::new(&self.tokenizer);
        let (masked, repairs) = self.render_masked(chat, &mask)?;
        let images = Vec::from_iter(chat.messages.iter().flat_map(Message::images));
        if !images.is_empty() {
            return Ok((
                self.encode_around(&masked, self.processor()?.marker(), &images, |run| mask.reveal(run))?,
                repairs,
            ));
        }
        let mut ids = Vec::new();
        self.tokenizer.encode_with_controls(&masked, |run| mask.reveal(run), &mut ids);
        Ok((self.with_bos(ids), repairs))
    }

    fn render_masked(&self, chat: &Chat, mask: &Mask) -> Result<(String, Repairs)> {
        let template = self.template.as_ref().map_err(|message| Error::Template(message.clone()))?;
        let count = |each: fn(&Message) -> usize| chat.messages.iter().map(each).sum::<usize>();
        let images = count(|message| message.images().count());
        for (what, count, most) in [
            ("messages and calls", count(|message| 1 + message.calls.len()), MOST_MESSAGES),
            ("tools", chat.tools.len(), MOST_TOOLS),
            ("images", images, MOST_IMAGES),
        ] {
            if count > most {
                return Err(Error::Template(format!("the conversation has {count} {what}, but the most is {most}.")));
            }
        }
        if images > 0 {
            self.processor()?;
        } else if chat.messages.is_empty() {
            return Err(Error::Template("the conversation has no messages. Send at least one.".to_owned()));
        }
        let hidden = chat.variables.iter().map(|(name, value)| (name.clone(), mask.hide_json(value)));
        let (mut variables, syntax) = (Variables::from_iter(hidden), template.conventions.syntax);
        if syntax != Syntax::Generic && !chat.offered().is_empty() {
            variables.insert("tools".into(), mask.hide_json(&chat.offered().iter().map(Tool::definition).collect()));
        }
        let attempt = |messages: &[Message], repairs| match chat.continue_last {
            true => template.render_open(messages, &variables, &mask::random_key()).map(|prompt| (prompt, repairs)),
            false => template.render(messages, &variables, chat.add_generation_prompt).map(|prompt| (prompt, repairs)),
        };
        let messages =
            Vec::from_iter(tools::fit(&chat.messages, chat.offered(), syntax).iter().map(|message| mask.hide(message)));
        let mut outcome = attempt(&messages, Repairs::default());
        let mut candidates = repair::candidates(&messages);
        while let Err(Failure::Refused(_)) = outcome
            && let Some((messages, repairs)) = candidates.next()
        {
            outcome = attempt(&messages, repairs);
        }
        outcome.map_err(|failure| {
            let message = match failure {
                Failure::Refused(words) => format!("the chat template refuses this conversation: {words}"),
                Failure::Broken(cause) => format!("the chat template failed: {cause}. {OVERRIDE}"),
            };
            Error::Template(mask.reveal(&message).into_owned())
        })
    }
}
