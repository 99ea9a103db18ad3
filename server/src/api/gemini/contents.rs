//! A request, as Gemini's clients send it.

use base64::Engine;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use tallow::{Chat, Message, Role, ToolCall};

use super::config::Config;
use super::tools::{Declarations, ToolConfig, add_tools};

use crate::api::content::{self, ContentPart, TurnPart, turn};
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::api::{image, tools};

/// Gemini's `GenerateContentRequest`, or the body of `countTokens`.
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
    /// `countTokens` may wrap a whole request in this field, to count its tools and system instruction too.
    #[serde(alias = "generateContentRequest")]
    generate_content_request: Option<Box<Ask>>,
}

/// Google's JSON accepts a single item in place of a list.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected contents, each with parts")]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    fn as_slice(&self) -> &[T] {
        match self {
            OneOrMany::Many(items) => items,
            OneOrMany::One(item) => std::slice::from_ref(item),
        }
    }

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
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// What Google's own tools did. Such a part is shown as its JSON.
const BUILT_IN_TOOL_PARTS: [&str; 4] = ["executablecode", "codeexecutionresult", "toolcall", "toolresponse"];

/// A call, or its result.
#[derive(Deserialize)]
struct Function {
    id: Option<String>,
    name: String,
    #[serde(alias = "response")]
    args: Option<Value>,
    /// The media of a result.
    parts: Option<Vec<Part>>,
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
    #[serde(alias = "mimeType")]
    mime_type: Option<String>,
}

impl Blob {
    fn into_content(self) -> Result<ContentPart, Failure> {
        if !self.mime_type.is_some_and(|kind| kind.starts_with("text/")) {
            return image::decode(&self.data).map(ContentPart::Image);
        }
        // Google's Python client writes the alphabet for URLs.
        let bytes = base64::prelude::BASE64_STANDARD.decode(self.data.replace('-', "+").replace('_', "/"));
        let bytes = bytes.map_err(|cause| Failure::invalid(format!("a text in inlineData is not Base64: {cause}.")))?;
        Ok(ContentPart::Text(String::from_utf8_lossy(&bytes).into_owned()))
    }
}

impl Part {
    fn into_turn_part(self) -> Result<TurnPart, Failure> {
        Ok(match self {
            Part { function_call: Some(Function { id, name, args, .. }), .. } => {
                TurnPart::Call(ToolCall::new(id.unwrap_or_default(), name, args.unwrap_or_default()))
            }
            Part { function_response: Some(Function { id, name, args, parts }), .. } => {
                let text = Ok(ContentPart::Text(args.unwrap_or_default().to_string()));
                let media = parts.into_iter().flatten().map(|part| {
                    content::or_placeholder(
                        part.inline_data.ok_or_else(image::not_inline).and_then(Blob::into_content),
                        "media",
                    )
                });
                let mut result = content::message(Role::Tool, std::iter::once(text).chain(media), "\n")?;
                result.call_id = id.unwrap_or_default();
                result.tool_name = name;
                TurnPart::ToolResult(result)
            }
            Part { thought: Some(true), text, .. } => TurnPart::Reasoning(text.unwrap_or_default()),
            Part { text: Some(text), .. } => TurnPart::Content(ContentPart::Text(text)),
            Part { inline_data: Some(blob), .. } => TurnPart::Content(blob.into_content()?),
            Part { file_data: Some(_), .. } => return Err(image::not_inline()),
            Part { mut others, .. } => {
                let has_signature = others.contains_key("thoughtSignature") || others.contains_key("thought_signature");
                others.retain(|key, value| {
                    !value.is_null() && BUILT_IN_TOOL_PARTS.contains(&&*key.replace('_', "").to_lowercase())
                });
                match others.is_empty() {
                    false => TurnPart::Content(ContentPart::Text(Value::from(others).to_string())),
                    true if has_signature => TurnPart::Reasoning(String::new()),
                    true => {
                        return Err(Failure::invalid("a part has neither text nor inlineData. Send text or images."));
                    }
                }
            }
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
        // The parts of a model's turn are chunks of one streamed text, so nothing goes between them.
        let separator = if role == Role::Assistant { "" } else { "\n" };
        let parts = OneOrMany::items(self.parts).into_iter().map(Part::into_turn_part);
        turn(role, parts, separator)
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
        settings.ignored.extend(self.tools.iter().flat_map(OneOrMany::as_slice).flat_map(Declarations::ignored));
        // A budget of -1 leaves the length to the model.
        if let Some(tokens) = self.thinking().and_then(|thinking| usize::try_from(thinking.thinking_budget?).ok()) {
            settings.request.reasoning_budget = Some(tokens);
        }
        match &self.generation_config {
            Some(config) => config.configure(settings),
            None => Ok(()),
        }
    }

    pub fn into_chat(self) -> Result<Chat, Failure> {
        Failure::refuse_any([("cachedContent", self.cached_content.is_some())])?;
        let mut chat = Chat::default();
        if let Some(Thinking { thinking_budget, thinking_level, .. }) = self.thinking() {
            let from_budget = thinking_budget.map(|budget| budget != 0);
            let asked = thinking_level.clone().unwrap_or(from_budget.into());
            tools::think(&mut chat, &asked);
        }
        add_tools(&mut chat, OneOrMany::items(self.tools), self.tool_config.unwrap_or_default())?;
        let contents = OneOrMany::items(self.contents);
        if contents.is_empty() {
            return Err(Failure::invalid("contents is not specified. Send at least one."));
        }
        let mut turns = match self.system_instruction {
            Some(system) => system.into_messages(Role::System)?,
            None => Vec::new(),
        };
        for content in contents {
            let role = content.role()?;
            turns.extend(content.into_messages(role)?);
        }
        for run in turns.chunk_by(|a, b| a.role == Role::Assistant && b.role == Role::Assistant) {
            // Google's chat helpers send each chunk of an earlier stream back as a content of its own, and those are
            // merged here. The last chunk of Tallow's streams is empty, which tells two chunks from two messages.
            let is_one_stream = run.len() > 2 || run.get(1).is_some_and(|last| last.content.is_empty());
            if is_one_stream {
                let mut merged = Message::assistant(String::from_iter(run.iter().map(|chunk| &*chunk.content)));
                merged.reasoning = run.iter().map(|chunk| &*chunk.reasoning).collect();
                merged.calls = run.iter().flat_map(|chunk| chunk.calls.clone()).collect();
                chat.messages.push(merged);
            } else {
                chat.messages.extend_from_slice(run);
            }
        }
        Ok(chat)
    }
}
