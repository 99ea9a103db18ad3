//! A conversation, as Anthropic's clients send it.

use serde::Deserialize;

use serde_json::Value;
use tallow::{Chat, Format, Message, Role, ToolCall};

use crate::api::content::{Said, TextOr, message};
use crate::api::failure::Failure;
use crate::api::{image, tools};

/// Begins a line that differs in every request. At the prompt's very start, it would defeat the prefix cache.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
pub struct Conversation {
    system: Option<TextOr<Block>>,
    messages: Vec<WireMessage>,
    tools: Option<Vec<Value>>,
    thinking: Option<Value>,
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
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    content: Option<TextOr<Block>>,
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

/// The results of tools are messages of their own, before whatever else the turn says.
fn turn(role: Role, content: TextOr<Block>) -> Result<Vec<Message>, Failure> {
    let (mut messages, mut said, mut reasoning, mut calls) = (Vec::new(), Vec::new(), String::new(), Vec::new());
    for block in content.items(|text| Block { text: Some(text), ..Block::default() }) {
        match &*block.r#type {
            "thinking" | "redacted_thinking" => reasoning.extend(block.thinking),
            "tool_use" => calls.push(ToolCall::new(
                block.id.unwrap_or_default(),
                block.name.unwrap_or_default(),
                block.input.unwrap_or_default(),
            )),
            "tool_result" => {
                messages.extend(turn(Role::Tool, block.content.unwrap_or_default())?);
                messages
                    .last_mut()
                    .into_iter()
                    .for_each(|last: &mut Message| last.call_id = block.tool_use_id.clone().unwrap_or_default());
            }
            _ => said.push(block.said()),
        }
    }
    if messages.is_empty() || !said.is_empty() {
        let own = messages.push_mut(message(role, said, "\n")?);
        (own.reasoning, own.calls) = (reasoning, calls);
    }
    Ok(messages)
}

impl Conversation {
    pub fn format(&self) -> Result<Option<Format>, Failure> {
        let given = self.output_format.as_ref().or(self.output_config.as_ref().map(|config| &config["format"]));
        given.map_or(Ok(None), tools::format)
    }

    pub fn into_chat(self) -> Result<Chat, Failure> {
        if self.messages.is_empty() {
            return Err(Failure::invalid("messages is empty. Send at least one."));
        }
        let mut system = turn(Role::System, self.system.unwrap_or_default())?.remove(0);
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
            chat.messages.extend(turn(role, content)?);
            chat.continue_last = role == Role::Assistant;
        }
        // A tool without a schema is one that Anthropic's own servers know.
        let own = self.tools.into_iter().flatten().filter(|tool| tool.get("input_schema").is_some());
        chat.tools = own.map(|tool| tools::tool(tool, "input_schema")).collect::<Result<_, _>>()?;
        chat.tool_choice = tools::choice(self.tool_choice.as_ref())?;
        chat.parallel_calls = self.tool_choice.is_none_or(|choice| choice["disable_parallel_tool_use"] != true);
        tools::think(&mut chat, &self.output_config.unwrap_or_default()["effort"]);
        tools::think(&mut chat, &self.thinking.map(|thinking| thinking["type"] != "disabled").into());
        Ok(chat)
    }
}
