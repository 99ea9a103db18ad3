//! A request, as Gemini's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tallow::{Chat, Format, Message, Role, ToolCall};

use super::schema::to_json_schema;
use super::tools::{Declarations, ToolConfig, offer};

use crate::api::content::{Piece, Said, turn};
use crate::api::failure::Failure;
use crate::api::settings::Settings;
use crate::api::{image, tools};
use crate::sampling::{SamplingFields, Whole};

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
struct Thinking {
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

#[derive(Deserialize)]
struct Config {
    temperature: Option<f32>,
    #[serde(alias = "topP")]
    top_p: Option<f32>,
    #[serde(alias = "topK")]
    top_k: Option<Whole>,
    #[serde(alias = "presencePenalty")]
    presence_penalty: Option<f32>,
    #[serde(alias = "frequencyPenalty")]
    frequency_penalty: Option<f32>,
    seed: Option<i64>,
    #[serde(alias = "maxOutputTokens")]
    max_output_tokens: Option<usize>,
    #[serde(alias = "stopSequences")]
    stop_sequences: Option<Vec<String>>,
    #[serde(alias = "candidateCount")]
    candidate_count: Option<usize>,
    #[serde(alias = "responseLogprobs")]
    response_logprobs: Option<bool>,
    logprobs: Option<usize>,
    #[serde(alias = "responseMimeType")]
    response_mime_type: Option<String>,
    #[serde(alias = "responseModalities")]
    response_modalities: Option<Vec<String>>,
    #[serde(alias = "responseSchema")]
    response_schema: Option<Value>,
    #[serde(alias = "responseJsonSchema")]
    response_json_schema: Option<Value>,
    #[serde(alias = "thinkingConfig")]
    thinking_config: Option<Thinking>,
}

impl Config {
    fn format(&self) -> Result<Option<Format>, Failure> {
        let schema = self.response_json_schema.clone().or(self.response_schema.as_ref().map(to_json_schema));
        match (self.response_mime_type.as_deref(), schema) {
            (None | Some("text/plain"), None) => Ok(None),
            (None | Some("application/json"), schema) => {
                Ok(Some(Format::Json(schema.unwrap_or(json!({ "type": ["object", "array"] })))))
            }
            (Some("text/x.enum"), Some(ref schema)) if let Some(words) = schema["enum"].as_array() => Ok(Some(
                Format::Grammar(format!("root ::= {}", Vec::from_iter(words.iter().map(Value::to_string)).join(" | "))),
            )),
            _ => Err(Failure::invalid(
                "responseMimeType must be application/json, text/x.enum with an enum, or text/plain with no schema.",
            )),
        }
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
        let (Some(config), request) = (&self.generation_config, &mut settings.template) else { return Ok(()) };
        let only_text = config.response_modalities.iter().flatten().all(|kind| kind.eq_ignore_ascii_case("text"));
        Failure::refuse_any([("a modality other than text", !only_text)])?;
        request.format = config.format()?;
        let Config { temperature, top_p, top_k, presence_penalty, frequency_penalty, seed, .. } = *config;
        let sampling = SamplingFields {
            temperature,
            top_p,
            top_k,
            presence_penalty,
            frequency_penalty,
            seed: seed.map(i128::from),
            ..SamplingFields::default()
        };
        request.sampling = sampling.to_sampling(Vec::new());
        request.max_tokens = config.max_output_tokens;
        request.stop = config.stop_sequences.clone().unwrap_or_default();
        request.logprobs = (config.response_logprobs == Some(true)).then_some(config.logprobs.unwrap_or(0));
        settings.copies = config.candidate_count.unwrap_or(1);
        Ok(())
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
