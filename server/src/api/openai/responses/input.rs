//! A conversation, as `/v1/responses` takes it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tallow::{Chat, Format, Message, Role, Tool, ToolCall, ToolChoice};

use super::super::messages::{Part, WireRole, message};
use super::tools::{Origins, full_name};
use crate::api::content::TextOr;
use crate::api::failure::Failure;
use crate::api::tools;

#[derive(Deserialize)]
pub struct Input {
    instructions: Option<String>,
    input: TextOr<Item>,
    previous_response_id: Option<String>,
    conversation: Option<IgnoredAny>,
    prompt: Option<IgnoredAny>,
    background: Option<bool>,
    tools: Option<Vec<Value>>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Value>,
    tool_choice: Option<Value>,
    text: Option<Value>,
}

#[derive(Default, Deserialize)]
struct Item {
    r#type: Option<String>,
    role: Option<WireRole>,
    content: Option<TextOr<Part>>,
    summary: Option<TextOr<Part>>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<Value>,
    input: Option<Value>,
    output: Option<Value>,
}

/// The assistant message at the end of `messages`, which is added if there is none. The API sends reasoning, text and
/// tool calls as separate items, while a chat template expects them in one message.
fn last_assistant_message(messages: &mut Vec<Message>) -> &mut Message {
    let open = messages.pop_if(|last| last.role == Role::Assistant);
    messages.push_mut(open.unwrap_or_else(|| Message::assistant("")))
}

impl Item {
    fn add_to(self, messages: &mut Vec<Message>) -> Result<(), Failure> {
        match (self.r#type.as_deref().unwrap_or("message"), self.role) {
            ("message", Some(role)) => {
                let mut new = message(role, self.content)?;
                // Reasoning or tool calls that came just before an assistant's text belong to the same message.
                let continues = |last: &mut Message| {
                    new.role == Role::Assistant && last.role == Role::Assistant && last.content.is_empty()
                };
                if let Some(begun) = messages.pop_if(continues) {
                    new.reasoning = begun.reasoning;
                    new.calls = begun.calls;
                }
                messages.push(new);
            }
            ("message", None) => return Err(Failure::invalid("a message in input has no role.")),
            ("reasoning", _) => {
                let full = message(WireRole::Assistant, self.content)?.content;
                let summary = message(WireRole::Assistant, self.summary)?.content;
                let thought = if full.is_empty() { summary } else { full };
                if !thought.is_empty() {
                    last_assistant_message(messages).reasoning += &thought;
                }
            }
            ("function_call" | "custom_tool_call", _) => {
                let name = full_name(self.namespace.as_deref(), &self.name.unwrap_or_default());
                let arguments =
                    self.input.map(|input| json!({ "input": input })).or(self.arguments).unwrap_or_default();
                last_assistant_message(messages).calls.push(ToolCall::new(
                    self.call_id.unwrap_or_default(),
                    name,
                    arguments,
                ));
            }
            ("function_call_output" | "custom_tool_call_output", _) => {
                // An output that is neither a string nor content parts is shown to the model as JSON.
                let output = self
                    .output
                    .map(|output| TextOr::deserialize(&output).unwrap_or_else(|_| TextOr::Text(output.to_string())));
                let mut result = message(WireRole::Tool, output)?;
                result.call_id = self.call_id.unwrap_or_default();
                messages.push(result);
            }
            // Calls and outputs of tools that another server ran, such as a web search, are skipped.
            (other, _) if other.ends_with("_call") || other.ends_with("_output") => {}
            (other, _) => {
                return Err(Failure::invalid(format!("Tallow does not support an item of type \"{other:.40}\".")));
            }
        }
        Ok(())
    }
}

impl Input {
    pub fn format(&self) -> Result<Option<Format>, Failure> {
        self.text.as_ref().map_or(Ok(None), |text| tools::format(&text["format"]))
    }

    pub fn tools(&self) -> Result<(Vec<Tool>, Origins), Failure> {
        let mut origins = Origins::default();
        let tools = origins.read(self.tools.as_deref().unwrap_or_default(), None)?;
        Ok((tools, origins))
    }

    pub fn into_chat(self, tools: Vec<Tool>) -> Result<Chat, Failure> {
        Failure::refuse_any([
            ("previous_response_id, because it stores no responses", self.previous_response_id.is_some()),
            ("conversation, because it stores none", self.conversation.is_some()),
            ("a stored prompt", self.prompt.is_some()),
            ("background", self.background == Some(true)),
        ])?;
        let from_text =
            |text| Item { role: Some(WireRole::User), content: Some(TextOr::Text(text)), ..Item::default() };
        let mut chat = Chat::new(self.instructions.filter(|text| !text.is_empty()).map(Message::system));
        for item in self.input.items(from_text) {
            item.add_to(&mut chat.messages)?;
        }
        chat.tools = tools;
        chat.tool_choice = tools::choice(self.tool_choice.as_ref())?;
        if let (ToolChoice::Named(names), Some(choice)) = (&mut chat.tool_choice, &self.tool_choice) {
            names[0] = full_name(choice["namespace"].as_str(), &names[0]);
        }
        chat.parallel_calls = self.parallel_tool_calls != Some(false);
        tools::think(&mut chat, &self.reasoning.unwrap_or_default()["effort"]);
        Ok(chat)
    }
}
