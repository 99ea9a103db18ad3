//! A request, as Gemini's clients send it.

use serde::Deserialize;
use serde::de::IgnoredAny;
use tallow::{Chat, Message, Role};

use crate::api::content::{Said, any, message};
use crate::api::failure::Failure;
use crate::api::image;
use crate::api::settings::Settings;
use crate::sampling::Whole;

#[derive(Deserialize)]
pub struct Ask {
    contents: Option<OneOrMany<Content>>,
    #[serde(alias = "systemInstruction")]
    system_instruction: Option<Content>,
    #[serde(alias = "generationConfig")]
    generation_config: Option<Config>,
    tools: Option<Vec<IgnoredAny>>,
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
}

#[derive(Deserialize)]
struct Blob {
    data: String,
}

impl Part {
    fn said(self) -> Result<Said, Failure> {
        match self {
            Part { text: Some(text), .. } => Ok(Said::Text(text)),
            Part { inline_data: Some(blob), .. } => image::decode(&blob.data).map(Said::Image),
            Part { file_data: Some(_), .. } => Err(image::not_inline()),
            _ => Err(Failure::invalid("a part has neither text nor inlineData. Send text or images.")),
        }
    }
}

#[derive(Default, Deserialize)]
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
}

impl Content {
    fn into_turn(self) -> Result<Message, Failure> {
        let role = match self.role.as_deref() {
            None | Some("" | "user") => Role::User,
            Some("model" | "assistant") => Role::Assistant,
            Some(other) => return Err(Failure::invalid(format!("\"{other:.40}\" is no role. Use user or model."))),
        };
        self.into_message(role)
    }

    fn into_message(self, role: Role) -> Result<Message, Failure> {
        let said = OneOrMany::items(self.parts).into_iter().filter(|part| part.thought != Some(true));
        // A model's parts are the pieces of one stream.
        message(role, said.map(Part::said), if role == Role::Assistant { "" } else { "\n" })
    }
}

impl Ask {
    pub fn unwrapped(mut self) -> Ask {
        self.generate_content_request.take().map_or(self, |inner| *inner)
    }

    pub fn configure(&mut self, settings: &mut Settings) -> Result<(), Failure> {
        let (config, request) = (self.generation_config.take().unwrap_or_default(), &mut settings.template);
        let only_text = config.response_modalities.iter().flatten().all(|kind| kind.eq_ignore_ascii_case("text"));
        Failure::refuse_any([
            ("a responseMimeType other than text", config.response_mime_type.is_some_and(|kind| kind != "text/plain")),
            ("a modality other than text", !only_text),
        ])?;
        request.sampling.temperature = config.temperature;
        request.sampling.top_p = config.top_p;
        request.sampling.top_k = config.top_k.map(|count| count.positive().unwrap_or(0));
        request.sampling.presence_penalty = config.presence_penalty;
        request.sampling.frequency_penalty = config.frequency_penalty;
        request.sampling.seed = config.seed.map(|seed| seed as u64);
        request.max_tokens = config.max_output_tokens;
        request.stop = config.stop_sequences.unwrap_or_default();
        request.logprobs = (config.response_logprobs == Some(true)).then_some(config.logprobs.unwrap_or(0));
        settings.copies = config.candidate_count.unwrap_or(1);
        Ok(())
    }

    pub fn into_chat(self) -> Result<Chat, Failure> {
        Failure::refuse_any([("tools", any(&self.tools)), ("cachedContent", self.cached_content.is_some())])?;
        let contents = OneOrMany::items(self.contents);
        if contents.is_empty() {
            return Err(Failure::invalid("contents is not specified. Send at least one."));
        }
        let mut chat = Chat::new(self.system_instruction.map(|system| system.into_message(Role::System)).transpose()?);
        let turns = contents.into_iter().map(Content::into_turn).collect::<Result<Vec<_>, _>>()?;
        for run in turns.chunk_by(|a, b| a.role == Role::Assistant && b.role == Role::Assistant) {
            // Google's chat helpers keep each chunk of a stream as a content of its own. Our last chunk is empty.
            if run.len() > 2 || run.get(1).is_some_and(|last| last.content.is_empty()) {
                chat.messages.push(Message::assistant(String::from_iter(run.iter().map(|chunk| &*chunk.content))));
            } else {
                chat.messages.extend_from_slice(run);
            }
        }
        Ok(chat)
    }
}
