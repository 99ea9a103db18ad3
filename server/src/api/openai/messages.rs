//! A conversation, as OpenAI's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message, Role};

use crate::api::content::{self, ContentPart, TextOr, has_items};
use crate::api::failure::Failure;
use crate::api::{image, tools};

#[derive(Deserialize)]
pub struct Conversation {
    messages: Vec<WireMessage>,
    /// This field and the next have their names from transformers. vLLM and llama-server accept them too.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    tools: Option<Vec<Value>>,
    parallel_tool_calls: Option<bool>,
    reasoning_effort: Option<Value>,
    chat_template_kwargs: Option<serde_json::Map<String, Value>>,
    tool_choice: Option<Value>,
    functions: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct WireMessage {
    role: WireRole,
    content: Option<TextOr<Part>>,
    tool_calls: Option<Vec<Value>>,
    tool_call_id: Option<String>,
    name: Option<String>,
    reasoning_content: Option<String>,
    reasoning: Option<Value>,
    refusal: Option<Value>,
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
    /// The tool that a `tool_reference` names.
    name: Option<Value>,
}

impl Part {
    fn into_content(self) -> Result<ContentPart, Failure> {
        if matches!(&*self.r#type, "image_url" | "input_image") {
            let url = self.image_url.as_ref().and_then(|url| url.as_str().or(url["url"].as_str()));
            return image::decode(url.ok_or_else(image::not_inline)?).map(ContentPart::Image);
        }
        if let ("tool_reference", Some(Value::String(name))) = (&*self.r#type, &self.name) {
            return Ok(ContentPart::Text(tools::availability(name)));
        }
        self.text.or(self.refusal).map(ContentPart::Text).ok_or_else(|| {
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
    let convert = |part: Part| match role {
        Role::Tool => {
            let kind = part.r#type.clone();
            content::or_placeholder(part.into_content(), &kind)
        }
        _ => part.into_content(),
    };
    content::message(role, parts.into_iter().map(convert), "\n")
}

impl WireMessage {
    fn into_message(self) -> Result<Message, Failure> {
        Failure::refuse_any([("the older function_call", self.function_call.is_some())])?;
        let mut message = message(self.role, self.content)?;
        message.content += self.refusal.as_ref().and_then(Value::as_str).unwrap_or_default();
        message.calls = tools::calls(self.tool_calls);
        let reasoning = self.reasoning.as_ref().and_then(Value::as_str).map(str::to_owned);
        message.reasoning = self.reasoning_content.or(reasoning).unwrap_or_default();
        message.call_id = self.tool_call_id.unwrap_or_default();
        message.tool_name = self.name.filter(|_| message.role == Role::Tool).unwrap_or_default();
        Ok(message)
    }
}

impl Conversation {
    pub fn into_chat(self) -> Result<Chat, Failure> {
        Failure::refuse_any([("the older functions", has_items(&self.functions))])?;
        let messages: Result<Vec<_>, _> = self.messages.into_iter().map(WireMessage::into_message).collect();
        let mut chat = Chat::new(messages?);
        chat.add_generation_prompt = self.add_generation_prompt.unwrap_or(true);
        chat.continue_last = self.continue_final_message.unwrap_or(false);
        chat.tools = tools::functions(self.tools)?;
        tools::choose(&mut chat, self.tool_choice.as_ref())?;
        chat.parallel_calls = self.parallel_tool_calls != Some(false);
        tools::think(&mut chat, &self.reasoning_effort.unwrap_or_default());
        chat.variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Ok(chat)
    }
}
