//! What surrounds the choices of a chat or text completion, whole or in chunks.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Finish, Prefill, Summary, Tokenizer};

use crate::api::completion::{PromptProgress, Timings};
use crate::api::failure::Failure;
use crate::api::generation::Answer;
use crate::api::json;
use crate::api::memory::Account;
use crate::api::respond::{Event, event};
use crate::api::settings::Settings;
use crate::api::{BUILD_INFO, Served, random_id, unix_time};

#[derive(Deserialize)]
pub struct StreamOptions {
    include_usage: Option<bool>,
}

/// What one route calls its ids, responses and chunks.
pub struct Names {
    pub id_prefix: &'static str,
    pub object: &'static str,
    pub chunk_object: &'static str,
}

#[derive(Serialize)]
struct CompletionBody<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    system_fingerprint: &'static str,
    choices: C,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<PromptProgress>,
    /// Only a chat has them here. A text completion has them in each choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

pub fn finish_reason(summary: &Summary) -> &'static str {
    match summary.finish {
        Finish::Length => "length",
        Finish::ToolCalls => "tool_calls",
        _ => "stop",
    }
}

pub struct Envelope {
    id: String,
    object: &'static str,
    created: u64,
    served: Arc<Served>,
    choices_per_prompt: usize,
    include_usage: bool,
}

impl Envelope {
    pub fn new(names: &Names, settings: &Settings, options: Option<StreamOptions>) -> Envelope {
        Envelope {
            id: random_id(names.id_prefix),
            object: if settings.streamed { names.chunk_object } else { names.object },
            created: unix_time(),
            served: Arc::clone(&settings.served),
            choices_per_prompt: settings.choices_per_prompt,
            include_usage: options.is_some_and(|options| options.include_usage == Some(true)),
        }
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.served.model.tokenizer()
    }

    fn wrap<C>(&self, choices: C, usage: Option<Value>, timed: Option<&Summary>) -> CompletionBody<'_, C> {
        let Envelope { id, object, created, served, .. } = self;
        CompletionBody {
            id,
            object,
            created: *created,
            model: &served.entry.name,
            system_fingerprint: BUILD_INFO,
            choices,
            usage,
            prompt_progress: None,
            prompt_token_ids: None,
            timings: timed.map(Timings::from),
        }
    }

    /// A prompt counts once, however many choices it has. Its cached tokens are the fewest that any of those had.
    fn usage(&self, summaries: &[&Summary]) -> Value {
        let prompts = || summaries.chunks(self.choices_per_prompt);
        let prompt: usize = prompts().map(|choices| choices[0].prompt_tokens).sum();
        let cached: usize = prompts().flat_map(|choices| choices.iter().map(|choice| choice.cached_tokens).min()).sum();
        let completion: usize = summaries.iter().map(|summary| summary.generated_tokens).sum();
        let reasoning: usize = summaries.iter().map(|summary| summary.reasoning_tokens).sum();
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": { "cached_tokens": cached },
            "completion_tokens_details": { "reasoning_tokens": reasoning },
        })
    }

    pub fn non_streaming(
        &self,
        choices: impl Serialize,
        answers: &[Answer],
        prompt_token_ids: Option<&[u32]>,
        account: &Arc<Account>,
    ) -> Result<Response, Failure> {
        let summaries = Vec::from_iter(answers.iter().map(|answer| &answer.summary));
        let body = self.wrap(choices, Some(self.usage(&summaries)), summaries.first().copied());
        json::respond(account, &CompletionBody { prompt_token_ids, ..body })
    }

    /// A chunk of one choice. `summary` is given only for the choice's last chunk.
    pub fn chunk(&self, choice: impl Serialize, summary: Option<&Summary>) -> Event {
        event(self.wrap([choice], self.include_usage.then_some(Value::Null), summary))
    }

    /// The first chunk of a chat's choice.
    pub fn opening(&self, choice: impl Serialize, prompt_token_ids: Option<&[u32]>) -> Event {
        let chunk = self.wrap([choice], self.include_usage.then_some(Value::Null), None);
        event(CompletionBody { prompt_token_ids, ..chunk })
    }

    /// A chunk whose choice is empty, and that tells how much of its prompt is computed.
    pub fn progress(&self, choice: impl Serialize, prefill: &Prefill) -> Event {
        let chunk = self.wrap([choice], self.include_usage.then_some(Value::Null), None);
        event(CompletionBody { prompt_progress: Some(prefill.into()), ..chunk })
    }

    pub fn close(&self, summaries: &[&Summary]) -> Vec<Event> {
        let mut events = Vec::new();
        if self.include_usage {
            let usage = self.usage(summaries);
            events.push(event(self.wrap(json!([]), Some(usage), summaries.first().copied())));
        }
        events.push(Event { name: None, data: "[DONE]".into() });
        events
    }
}
