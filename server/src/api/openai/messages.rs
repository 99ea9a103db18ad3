//! A conversation, as OpenAI's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message, Role};

use crate::api::content::{self, Said, TextOr, any};
use crate::api::failure::Failure;
use crate::api::image;

#[derive(Deserialize)]
pub struct Conversation {
    messages: Vec<WireMessage>,
    /// This and the next are transformers' names, which vLLM and llama-server also take.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    tools: Option<Vec<IgnoredAny>>,
    tool_choice: Option<Value>,
    functions: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct WireMessage {
    role: WireRole,
    content: Option<TextOr<Part>>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WireRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Default, Deserialize)]
pub struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    /// A URL, or an object with one.
    image_url: Option<Value>,
}

impl Part {
    fn said(self) -> Result<Said, Failure> {
        if matches!(&*self.r#type, "image_url" | "input_image") {
            let url = self.image_url.as_ref().and_then(|url| url.as_str().or(url["url"].as_str()));
            return image::decode(url.ok_or_else(image::not_inline)?).map(Said::Image);
        }
        self.text.or(self.refusal).map(Said::Text).ok_or_else(|| {
            Failure::invalid(format!(
                "a content part of type \"{:.40}\" has no text. Send text or images.",
                self.r#type
            ))
        })
    }
}

pub fn message(role: WireRole, content: Option<TextOr<Part>>) -> Result<Message, Failure> {
    let role = match role {
        WireRole::System | WireRole::Developer => Role::System,
        WireRole::User => Role::User,
        WireRole::Assistant => Role::Assistant,
        WireRole::Tool => Role::Tool,
    };
    let parts = content.unwrap_or_default().items(|text| Part { text: Some(text), ..Part::default() });
    content::message(role, parts.into_iter().map(Part::said), "\n")
}

impl WireMessage {
    fn into_message(self) -> Result<Message, Failure> {
        Failure::refuse_any([("tool_calls", any(&self.tool_calls)), ("function_call", self.function_call.is_some())])?;
        message(self.role, self.content)
    }
}

impl Conversation {
    pub fn into_chat(self) -> Result<Chat, Failure> {
        let may_call = self.tool_choice.is_none_or(|choice| choice != "none");
        Failure::refuse_any([("tools", may_call && any(&self.tools)), ("functions", any(&self.functions))])?;
        if self.messages.is_empty() {
            return Err(Failure::invalid("messages is empty. Send at least one."));
        }
        let messages: Result<Vec<_>, _> = self.messages.into_iter().map(WireMessage::into_message).collect();
        let mut chat = Chat::new(messages?);
        chat.add_generation_prompt = self.add_generation_prompt.unwrap_or(true);
        chat.continue_last = self.continue_final_message.unwrap_or(false);
        Ok(chat)
    }
}
