//! A request, as Gemini's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tallow::{Chat, Message, Role, ToolCall};

use super::config::Config;
use super::tools::{Declarations, ToolConfig, offer};

use crate::api::content::{Piece, Said, turn};
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::api::{image, tools};

#[derive(Deserialize)]
pub struct Ask {
    contents: Option<OneOrMany<Content>>,
    #[serde(alias = "systemInstruction")]
    system_instruction: Option<Content>,
    #[serde(alias = "generationConfig")]
    generation_config: Option<Config>,
    tools: Option<OneOrMany<Declarations>>,
    #[serde(alias = "toolConfig")]
    tool_config: Option<ToolConfig>,
    #[serde(alias = "cachedContent")]
    cached_content: Option<String>,
    /// How `countTokens` takes more than contents.
    #[serde(alias = "generateContentRequest")]
    generate_content_request: Option<Box<Ask>>,
}

/// Google's JSON takes a lone item for a list of one.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected contents, each with parts")]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    fn items(list: Option<Self>) -> Vec<T> {
        match list {
            Some(OneOrMany::Many(items)) => items,
            Some(OneOrMany::One(item)) => vec![item],
            None => Vec::new(),
        }
    }
}

#[derive(Deserialize)]
struct Content {
    role: Option<String>,
    parts: Option<OneOrMany<Part>>,
}

#[derive(Deserialize)]
struct Part {
    text: Option<String>,
    thought: Option<bool>,
    #[serde(alias = "inlineData")]
    inline_data: Option<Blob>,
    #[serde(alias = "fileData")]
    file_data: Option<IgnoredAny>,
    #[serde(alias = "functionCall")]
    function_call: Option<Function>,
    #[serde(alias = "functionResponse")]
    function_response: Option<Function>,
}

/// A call, or its result.
#[derive(Deserialize)]
struct Function {
    id: Option<String>,
    name: String,
    #[serde(alias = "response")]
    args: Option<Value>,
}

#[derive(Default, Deserialize)]
pub struct Thinking {
    #[serde(alias = "includeThoughts")]
    include_thoughts: Option<bool>,
    #[serde(alias = "thinkingBudget")]
    thinking_budget: Option<i64>,
    #[serde(alias = "thinkingLevel")]
    thinking_level: Option<Value>,
}

#[derive(Deserialize)]
struct Blob {
    data: String,
}

impl Part {
    fn piece(self) -> Result<Piece, Failure> {
        Ok(match self {
            Part { function_call: Some(Function { id, name, args }), .. } => {
                Piece::Call(ToolCall::new(id.unwrap_or_default(), name, args.unwrap_or_default()))
            }
            Part { function_response: Some(Function { id, name, args }), .. } => {
                let mut result = Message::tool(id.unwrap_or_default(), args.unwrap_or_default().to_string());
                result.tool_name = name;
                Piece::Result(result)
            }
            Part { thought: Some(true), text, .. } => Piece::Reasoning(text.unwrap_or_default()),
            Part { text: Some(text), .. } => Piece::Said(Said::Text(text)),
            Part { inline_data: Some(blob), .. } => Piece::Said(Said::Image(image::decode(&blob.data)?)),
            Part { file_data: Some(_), .. } => return Err(image::not_inline()),
            _ => return Err(Failure::invalid("a part has neither text nor inlineData. Send text or images.")),
        })
    }
}

impl Content {
    fn role(&self) -> Result<Role, Failure> {
        match self.role.as_deref() {
            None | Some("" | "user" | "tool" | "function") => Ok(Role::User),
            Some("model" | "assistant") => Ok(Role::Assistant),
            Some(other) => Err(Failure::invalid(format!("\"{other:.40}\" is no role. Use user or model."))),
        }
    }

    fn into_messages(self, role: Role) -> Result<Vec<Message>, Failure> {
        // A model's parts are the pieces of one stream.
        turn(
            role,
            OneOrMany::items(self.parts).into_iter().map(Part::piece),
            if role == Role::Assistant { "" } else { "\n" },
        )
    }
}

impl Ask {
    pub fn unwrapped(mut self) -> Ask {
        self.generate_content_request.take().map_or(self, |inner| *inner)
    }

    fn thinking(&self) -> Option<&Thinking> {
        self.generation_config.as_ref()?.thinking_config.as_ref()
    }

    pub fn shows_thoughts(&self) -> bool {
        self.thinking().is_some_and(|thinking| thinking.include_thoughts == Some(true))
    }

    pub fn configure(&self, settings: &mut Settings) -> Result<(), Failure> {
        self.generation_config.iter().try_for_each(|config| config.configure(settings))
    }

    pub fn into_chat(self) -> Result<Chat, Failure> {
        Failure::refuse_any([("cachedContent", self.cached_content.is_some())])?;
        let mut chat = Chat::default();
        if let Some(Thinking { thinking_budget, thinking_level, .. }) = self.thinking() {
            tools::think(
                &mut chat,
                &thinking_level.clone().unwrap_or(thinking_budget.map(|budget| budget != 0).into()),
            );
        }
        offer(&mut chat, OneOrMany::items(self.tools), self.tool_config.unwrap_or_default())?;
        let contents = OneOrMany::items(self.contents);
        if contents.is_empty() {
            return Err(Failure::invalid("contents is not specified. Send at least one."));
        }
        let mut turns = self.system_instruction.map_or(Ok(Vec::new()), |system| system.into_messages(Role::System))?;
        for content in contents {
            let role = content.role()?;
            turns.extend(content.into_messages(role)?);
        }
        for run in turns.chunk_by(|a, b| a.role == Role::Assistant && b.role == Role::Assistant) {
            // Google's chat helpers keep each chunk of a stream as a content of its own. Our last chunk is empty.
            if run.len() > 2 || run.get(1).is_some_and(|last| last.content.is_empty()) {
                let whole = chat
                    .messages
                    .push_mut(Message::assistant(String::from_iter(run.iter().map(|chunk| &*chunk.content))));
                whole.reasoning = run.iter().map(|chunk| &*chunk.reasoning).collect();
                whole.calls = run.iter().flat_map(|chunk| chunk.calls.clone()).collect();
            } else {
                chat.messages.extend_from_slice(run);
            }
        }
        Ok(chat)
    }
}
