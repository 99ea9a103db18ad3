//! A conversation, as `/v1/responses` takes it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message};

use super::super::messages::{Part, WireRole, message};
use crate::api::content::{TextOr, any};
use crate::api::failure::Failure;

#[derive(Deserialize)]
pub struct Input {
    instructions: Option<String>,
    input: TextOr<Item>,
    previous_response_id: Option<String>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
    background: Option<bool>,
    tools: Option<Vec<IgnoredAny>>,
    tool_choice: Option<Value>,
    text: Option<Value>,
}

#[derive(Deserialize)]
struct Item {
    r#type: Option<String>,
    role: Option<WireRole>,
    content: Option<TextOr<Part>>,
}

impl Input {
    pub fn into_chat(self) -> Result<Chat, Failure> {
        let format = self.text.as_ref().and_then(|text| text["format"]["type"].as_str());
        Failure::refuse_any([
            ("previous_response_id, because it stores no responses", self.previous_response_id.is_some()),
            ("conversation, because it stores none", self.conversation.is_some()),
            ("a stored prompt", self.prompt.is_some()),
            ("background", self.background == Some(true)),
            ("tools", any(&self.tools) && self.tool_choice.is_none_or(|choice| choice != "none")),
            ("a text.format other than text", format.is_some_and(|format| format != "text")),
        ])?;
        let from_text = |text| Item { r#type: None, role: Some(WireRole::User), content: Some(TextOr::Text(text)) };
        let mut chat = Chat::new(self.instructions.filter(|text| !text.is_empty()).map(Message::system));
        for item in self.input.items(from_text) {
            match (item.r#type.as_deref().unwrap_or("message"), item.role) {
                ("message", Some(role)) => chat.messages.push(message(role, item.content)?),
                ("message", None) => return Err(Failure::invalid("a message in input has no role.")),
                ("reasoning", _) => {}
                (other, _) => {
                    return Err(Failure::invalid(format!("Tallow does not support an item of type \"{other:.40}\".")));
                }
            }
        }
        Ok(chat)
    }
}
