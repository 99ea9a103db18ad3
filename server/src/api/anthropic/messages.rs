//! A conversation, as Anthropic's clients send it.

use serde::Deserialize;

use serde_json::Value;
use tallow::ollama::lenient;
use tallow::{Chat, Format, Message, Role, ToolCall};

use crate::api::content::{self, ContentPart, TextOr, TurnPart, ends_with_prefill};
use crate::api::failure::Failure;
use crate::api::{image, tools};

/// Some clients begin the system prompt with a line that starts like this and differs in every request. It is removed,
/// because at the very start of the prompt it would defeat the prefix cache.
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
    /// llama-server and vLLM take this here too.
    #[serde(default, deserialize_with = "lenient")]
    chat_template_kwargs: Option<serde_json::Map<String, Value>>,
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
    fn of_text(text: String) -> Block {
        Block { text: Some(text), ..Block::default() }
    }

    fn into_turn_part(self) -> Result<TurnPart, Failure> {
        Ok(match &*self.r#type {
            "thinking" | "redacted_thinking" => TurnPart::Reasoning(self.thinking.unwrap_or_default()),
            "tool_use" => {
                let id = self.id.unwrap_or_default();
                let name = self.name.unwrap_or_default();
                TurnPart::Call(ToolCall::new(id, name, self.input.unwrap_or_default()))
            }
            "tool_result" => {
                // A tool result stays in the history, so refusing one of its blocks would fail every later request
                // too. An unsupported block becomes a placeholder instead.
                let readable = |block: Block| {
                    if block.text.is_some() || block.r#type == "image" {
                        block.into_content()
                    } else {
                        Ok(ContentPart::Text(format!("[a {:.40} block, which cannot be shown]", block.r#type)))
                    }
                };
                let blocks = self.content.unwrap_or_default().items(Block::of_text);
                let mut result = content::message(Role::Tool, blocks.into_iter().map(readable), "\n")?;
                result.call_id = self.tool_use_id.unwrap_or_default();
                TurnPart::ToolResult(result)
            }
            _ => TurnPart::Content(self.into_content()?),
        })
    }

    fn into_content(self) -> Result<ContentPart, Failure> {
        if self.r#type == "image" {
            let data = self.source.as_ref().and_then(|source| source["data"].as_str());
            return image::decode(data.ok_or_else(image::not_inline)?).map(ContentPart::Image);
        }
        self.text.map(ContentPart::Text).ok_or_else(|| {
            Failure::invalid(format!("a block of type \"{:.40}\" has no text. Send text or images.", self.r#type))
        })
    }
}

fn turn(role: Role, content: TextOr<Block>) -> Result<Vec<Message>, Failure> {
    content::turn(role, content.items(Block::of_text).into_iter().map(Block::into_turn_part), "\n")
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
            let (_header, rest) = system.content.split_once('\n').unwrap_or_default();
            system.content = rest.trim_start_matches('\n').to_owned();
        }
        let mut chat = Chat::new((!system.content.is_empty()).then_some(system));
        for WireMessage { role, content } in self.messages {
            let role = match role {
                WireRole::System => Role::System,
                WireRole::User => Role::User,
                WireRole::Assistant => Role::Assistant,
            };
            chat.messages.extend(turn(role, content)?);
        }
        chat.continue_last = ends_with_prefill(&chat);
        // A tool without a schema is one of Anthropic's built-in tools, and is left out.
        let functions = self.tools.into_iter().flatten().filter(|tool| tool.get("input_schema").is_some());
        chat.tools = functions.map(|tool| tools::tool(tool, "input_schema")).collect::<Result<_, _>>()?;
        chat.tool_choice = tools::choice(self.tool_choice.as_ref())?;
        chat.parallel_calls = self.tool_choice.is_none_or(|choice| choice["disable_parallel_tool_use"] != true);
        tools::think(&mut chat, &self.output_config.unwrap_or_default()["effort"]);
        tools::think(&mut chat, &self.thinking.map(|thinking| thinking["type"] != "disabled").into());
        chat.variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Ok(chat)
    }
}
