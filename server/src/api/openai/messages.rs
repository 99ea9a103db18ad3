//! A conversation, as OpenAI's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message, Role};

use crate::api::failure::Failure;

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
    content: Option<Content>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum WireRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, null, or an array of parts that each have a type")]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
}

fn any(list: &Option<Vec<IgnoredAny>>) -> bool {
    list.as_ref().is_some_and(|list| !list.is_empty())
}

impl Part {
    fn into_text(self) -> Result<String, Failure> {
        self.text.or(self.refusal).ok_or_else(|| {
            Failure::invalid(format!(
                "a content part of type \"{:.40}\" has no text. Send only text parts.",
                self.r#type
            ))
        })
    }
}

impl WireMessage {
    fn into_message(self) -> Result<Message, Failure> {
        Failure::refuse_any([("tool_calls", any(&self.tool_calls)), ("function_call", self.function_call.is_some())])?;
        let role = match self.role {
            WireRole::System | WireRole::Developer => Role::System,
            WireRole::User => Role::User,
            WireRole::Assistant => Role::Assistant,
            WireRole::Tool => Role::Tool,
        };
        let content = match self.content {
            Some(Content::Text(text)) => text,
            Some(Content::Parts(parts)) => {
                parts.into_iter().map(Part::into_text).collect::<Result<Vec<_>, _>>()?.join("\n")
            }
            None => String::new(),
        };
        Ok(Message::new(role, content))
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
