//! A conversation, as Anthropic's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message, Role};

use crate::api::content::{TextOr, any};
use crate::api::failure::Failure;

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

#[derive(Deserialize)]
struct Block {
    r#type: String,
    text: Option<String>,
}

fn texts(content: TextOr<Block>) -> Result<Vec<String>, Failure> {
    let blocks = content.items(|text| Block { r#type: "text".into(), text: Some(text) });
    let said = blocks.into_iter().filter(|block| !matches!(&*block.r#type, "thinking" | "redacted_thinking"));
    let textless =
        |kind| Failure::invalid(format!("a block of type \"{kind:.40}\" has no text. Send only text blocks."));
    said.map(|block| block.text.ok_or_else(|| textless(block.r#type))).collect()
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
        let mut system = texts(self.system.unwrap_or_default())?;
        if let Some(first) = system.first_mut().filter(|first| first.starts_with(BILLING_HEADER)) {
            *first = first.split_once('\n').unwrap_or_default().1.trim_start().to_owned();
        }
        system.retain(|text| !text.is_empty());
        let mut chat = Chat::new((!system.is_empty()).then(|| Message::system(system.join("\n"))));
        for WireMessage { role, content } in self.messages {
            let role = match role {
                WireRole::System => Role::System,
                WireRole::User => Role::User,
                WireRole::Assistant => Role::Assistant,
            };
            chat.messages.push(Message::new(role, texts(content)?.join("\n")));
            chat.continue_last = role == Role::Assistant;
        }
        Ok(chat)
    }
}
