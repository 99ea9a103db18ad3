//! A conversation, as Anthropic's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message, Role};

use crate::api::content::{Said, TextOr, any, message};
use crate::api::failure::Failure;
use crate::api::image;

/// Begins a line that differs in every request. At the prompt's very start, it would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
pub struct Conversation {
    system: Option<TextOr<Block>>,
    messages: Vec<WireMessage>,
    tools: Option<Vec<IgnoredAny>>,
    tool_choice: Option<Value>,
    output_config: Option<Value>,
    output_format: Option<Value>,
}

#[derive(Deserialize)]
struct WireMessage {
    role: WireRole,
    content: TextOr<Block>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum WireRole {
    System,
    User,
    Assistant,
}

#[derive(Default, Deserialize)]
struct Block {
    r#type: String,
    text: Option<String>,
    source: Option<Value>,
}

impl Block {
    fn said(self) -> Result<Said, Failure> {
        if self.r#type == "image" {
            let data = self.source.as_ref().and_then(|source| source["data"].as_str());
            return image::decode(data.ok_or_else(image::not_inline)?).map(Said::Image);
        }
        self.text.map(Said::Text).ok_or_else(|| {
            Failure::invalid(format!("a block of type \"{:.40}\" has no text. Send text or images.", self.r#type))
        })
    }
}

fn turn(role: Role, content: TextOr<Block>) -> Result<Message, Failure> {
    let blocks = content.items(|text| Block { text: Some(text), ..Block::default() });
    let said = blocks.into_iter().filter(|block| !matches!(&*block.r#type, "thinking" | "redacted_thinking"));
    message(role, said.map(Block::said), "\n")
}

impl Conversation {
    pub fn into_chat(self) -> Result<Chat, Failure> {
        let may_call = self.tool_choice.is_none_or(|choice| choice["type"] != "none");
        let format =
            self.output_format.is_some() || self.output_config.is_some_and(|config| !config["format"].is_null());
        Failure::refuse_any([("tools", may_call && any(&self.tools)), ("an output format", format)])?;
        if self.messages.is_empty() {
            return Err(Failure::invalid("messages is empty. Send at least one."));
        }
        let mut system = turn(Role::System, self.system.unwrap_or_default())?;
        if system.content.starts_with(BILLING_HEADER) {
            system.content = system.content.split_once('\n').unwrap_or_default().1.trim_start_matches('\n').to_owned();
        }
        let mut chat = Chat::new((!system.content.is_empty()).then_some(system));
        for WireMessage { role, content } in self.messages {
            let role = match role {
                WireRole::System => Role::System,
                WireRole::User => Role::User,
                WireRole::Assistant => Role::Assistant,
            };
            chat.messages.push(turn(role, content)?);
            chat.continue_last = role == Role::Assistant;
        }
        Ok(chat)
    }
}
