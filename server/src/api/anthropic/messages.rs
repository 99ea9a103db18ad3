//! A conversation, as Anthropic's clients send it.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::Value;
use tallow::ollama::lenient;
use tallow::{Chat, Message, Role, Tool};

use super::blocks::{Block, ToolChange};
use crate::api::content::{self, TextOr, ends_with_prefill};
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::api::tools;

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
    /// A system message may have only settings.
    content: Option<TextOr<Block>>,
    /// When a system message no longer holds.
    clear_at: Option<Value>,
    output_config: Option<Value>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum WireRole {
    System,
    User,
    Assistant,
}

fn turn(role: Role, content: TextOr<Block>, changes: &mut Vec<ToolChange>) -> Result<Vec<Message>, Failure> {
    let mut parts = Vec::new();
    for block in content.items(Block::of_text) {
        parts.extend(block.into_turn_parts(changes)?.into_iter().map(Ok));
    }
    content::turn(role, parts, "\n")
}

/// A tool without a schema is one of Anthropic's built-in tools, and is left out.
fn is_function(tool: &Value) -> bool {
    tool.get("input_schema").is_some()
}

/// The tools that are on offer at the end of the conversation.
fn offered_tools(declared: Vec<Value>, changes: Vec<ToolChange>) -> Result<Vec<Tool>, Failure> {
    let mut definitions = declared;
    let mut removed = HashSet::new();
    for change in changes {
        match change {
            ToolChange::Define(definition) => definitions.push(definition),
            ToolChange::Restore(name) => drop(removed.remove(&name)),
            ToolChange::Remove(name) => drop(removed.insert(name)),
        }
    }
    // Of two definitions with one name, the later one counts.
    let mut offered = Vec::new();
    let mut seen = HashSet::new();
    for definition in definitions.into_iter().rev().filter(is_function) {
        let tool = tools::tool(definition, "input_schema")?;
        if !removed.contains(&tool.name) && seen.insert(tool.name.clone()) {
            offered.push(tool);
        }
    }
    offered.reverse();
    Ok(offered)
}

impl Conversation {
    pub fn configure(&self, settings: &mut Settings) -> Result<(), Failure> {
        let request = &mut settings.request;
        let format = self.output_format.as_ref().or(self.output_config.as_ref().map(|config| &config["format"]));
        request.format = format.map_or(Ok(None), tools::format)?;
        if let Some(tokens) = self.thinking.as_ref().and_then(|thinking| thinking["budget_tokens"].as_u64()) {
            request.reasoning_budget = Some(tokens as usize);
        }
        let built_in = self.tools.iter().flatten().filter(|tool| !is_function(tool));
        settings
            .ignored
            .extend(built_in.map(|tool| tools::describe_ignored(tool["type"].as_str().unwrap_or_default())));
        Ok(())
    }

    pub fn into_chat(self) -> Result<Chat, Failure> {
        if self.messages.is_empty() {
            return Err(Failure::invalid("messages is empty. Send at least one."));
        }
        let mut changes = Vec::new();
        let mut system = turn(Role::System, self.system.unwrap_or_default(), &mut changes)?.remove(0);
        if system.content.starts_with(BILLING_HEADER) {
            let (_header, rest) = system.content.split_once('\n').unwrap_or_default();
            system.content = rest.trim_start_matches('\n').to_owned();
        }
        let mut chat = Chat::new((!system.content.is_empty()).then_some(system));
        tools::think(&mut chat, &self.output_config.unwrap_or_default()["effort"]);
        let last_user = self.messages.iter().rposition(|message| message.role == WireRole::User);
        for (index, WireMessage { role, content, clear_at, output_config }) in self.messages.into_iter().enumerate() {
            tools::think(&mut chat, &output_config.unwrap_or_default()["effort"]);
            let is_cleared = clear_at.is_some_and(|when| when == "next_user_message") && Some(index) < last_user;
            let content = match content {
                Some(content) if !is_cleared => content,
                _ if role == WireRole::System => continue,
                content => content.ok_or_else(|| Failure::invalid(format!("messages[{index}] has no content.")))?,
            };
            let role = match role {
                WireRole::System => Role::System,
                WireRole::User => Role::User,
                WireRole::Assistant => Role::Assistant,
            };
            chat.messages.extend(turn(role, content, &mut changes)?);
        }
        chat.continue_last = ends_with_prefill(&chat);
        chat.tools = offered_tools(self.tools.unwrap_or_default(), changes)?;
        tools::choose(&mut chat, self.tool_choice.as_ref())?;
        chat.parallel_calls = self.tool_choice.is_none_or(|choice| choice["disable_parallel_tool_use"] != true);
        tools::think(&mut chat, &self.thinking.map(|thinking| thinking["type"] != "disabled").into());
        chat.variables.extend(self.chat_template_kwargs.unwrap_or_default());
        Ok(chat)
    }
}
