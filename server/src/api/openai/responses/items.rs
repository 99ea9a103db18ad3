//! The items of a conversation on `/v1/responses`, and the messages that they become.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tallow::{Chat, Message, Role, ToolCall};

use super::super::messages::{Part, WireRole, message};
use crate::api::content::TextOr;
use crate::api::failure::Failure;
use crate::api::tools::{self, full_name};

/// The fields in which a call of one of OpenAI's own tools has its result.
const RESULT_FIELDS: [&str; 5] = ["output", "outputs", "results", "error", "tools"];

#[derive(Deserialize)]
pub struct Item {
    r#type: Option<String>,
    id: Option<Value>,
    role: Option<WireRole>,
    content: Option<TextOr<Part>>,
    summary: Option<TextOr<Part>>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    arguments: Option<Value>,
    input: Option<Value>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// The assistant message at the end of `messages`, which is added if there is none. The API sends reasoning, text and
/// tool calls as separate items, while a chat template expects them in one message.
fn last_assistant_message(messages: &mut Vec<Message>) -> &mut Message {
    let open = messages.pop_if(|last| last.role == Role::Assistant);
    messages.push_mut(open.unwrap_or_else(|| Message::assistant("")))
}

/// An output that is neither a string nor content parts is shown to the model as JSON.
fn tool_result(call_id: String, output: Option<Value>) -> Result<Message, Failure> {
    let content = output.map(|mut output| {
        if output["type"] == "computer_screenshot" {
            output = json!([{ "type": "input_image", "image_url": output["image_url"] }]);
        }
        TextOr::deserialize(&output).unwrap_or_else(|_| TextOr::Text(output.to_string()))
    });
    let mut result = message(WireRole::Tool, content)?;
    result.call_id = call_id;
    Ok(result)
}

impl Item {
    /// The id of the stored item that it stands for, if it is a reference.
    pub fn reference(&self) -> Option<&str> {
        let is_reference = self.r#type.as_ref().map_or(self.role.is_none(), |kind| kind == "item_reference");
        self.id.as_ref().filter(|_| is_reference)?.as_str()
    }

    /// The definitions of the tools that it adds to those of the request.
    pub fn tools(&self) -> &[Value] {
        let adds_tools = matches!(self.r#type.as_deref(), Some("additional_tools" | "tool_search_output"));
        self.others.get("tools").and_then(Value::as_array).filter(|_| adds_tools).map_or(&[], Vec::as_slice)
    }

    fn take(&mut self, field: &str) -> Option<Value> {
        self.others.shift_remove(field).filter(|value| !value.is_null())
    }

    fn take_result(&mut self) -> Option<Value> {
        RESULT_FIELDS.into_iter().find_map(|field| self.take(field))
    }

    /// Adds the call of a tool that another server or the client itself has run, such as a web search or a shell.
    fn add_built_in_call(mut self, tool: &str, messages: &mut Vec<Message>) -> Result<(), Failure> {
        let generated_image = self.take("result").map(|_| "[an image, which cannot be shown]".into());
        let result = self.take_result().or(generated_image);
        self.take("status");
        let id = self.call_id.or_else(|| Some(self.id?.as_str()?.to_owned())).unwrap_or_default();
        let arguments = self.arguments.unwrap_or_else(|| self.others.into());
        last_assistant_message(messages).calls.push(ToolCall::new(
            &id,
            self.name.as_deref().unwrap_or(tool),
            arguments,
        ));
        if result.is_some() {
            messages.push(tool_result(id, result)?);
        }
        Ok(())
    }

    pub fn add_to(mut self, chat: &mut Chat) -> Result<(), Failure> {
        let messages = &mut chat.messages;
        let kind = self.r#type.take().unwrap_or_else(|| "message".into());
        match (kind.as_str(), self.role.take()) {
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
            // The tools are offered with the request's own, and a deadline is only a hint.
            ("additional_tools" | "reasoning_deadline", _) => {}
            ("current_time_reminder", _) => {
                let time = self.take("current_time").unwrap_or_default();
                messages.push(Message::system(format!("The time is {}.", time.as_str().unwrap_or_default())));
            }
            ("configuration_update", _) => {
                Failure::refuse_any([(
                    "text or tools in a configuration_update",
                    self.take("text").or(self.take("tools")).is_some(),
                )])?;
                tools::think(chat, &self.take("reasoning").unwrap_or_default()["effort"]);
            }
            (other, _) if other.ends_with("_output") => {
                let output = self.take_result();
                let id = self
                    .call_id
                    .or_else(|| Some(self.id?.as_str()?.to_owned()).filter(|_| other == "local_shell_call_output"));
                messages.push(tool_result(id.unwrap_or_default(), output)?);
            }
            (other, _) if let Some(tool) = other.strip_suffix("_call") => self.add_built_in_call(tool, messages)?,
            (other, _) => {
                return Err(Failure::invalid(format!(
                    "Tallow does not support an item of type \"{other:.40}\". Leave it out."
                )));
            }
        }
        Ok(())
    }
}
