//! The answer of `/api/chat` and `/api/generate`.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::{Error, timestamp};
use crate::api::Served;
use crate::api::completion::LogprobList;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, calls_of, has_output, reasoning_of, text_of};
use crate::api::json;
use crate::api::memory::Account;
use crate::api::respond::{Event, Framing, ResponseFormat, event};

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    Generate,
    /// `/api/generate` with a raw prompt or images. It returns no `context`, since such tokens cannot be continued.
    WithoutContext,
}

/// A whole answer, or one line of a streamed one. The arrays that grow with the answer are borrowed, and not copied
/// into `fields`.
#[derive(Serialize)]
struct Part<'a> {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<LogprobList<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<&'a [u32]>,
}

/// The response of `/api/chat` or `/api/generate`.
pub struct ChatOrGenerateResponse {
    /// The model's name, exactly as the request gave it.
    name: String,
    route: Route,
    arrived: Instant,
    load_time: Duration,
    served: Option<Arc<Served>>,
    /// The prompt's tokens and the answer's.
    context: Vec<u32>,
    /// How many tool calls have been sent.
    calls: usize,
}

impl ChatOrGenerateResponse {
    pub fn new(name: String, route: Route) -> ChatOrGenerateResponse {
        ChatOrGenerateResponse {
            name,
            route,
            arrived: Instant::now(),
            load_time: Duration::ZERO,
            served: None,
            context: Vec::new(),
            calls: 0,
        }
    }

    pub fn loaded(&mut self, served: &Arc<Served>) {
        self.load_time = self.arrived.elapsed();
        self.served = Some(Arc::clone(served));
    }

    pub fn begin(&mut self, prompt: &[u32]) {
        self.context.extend(prompt);
    }

    pub fn without_answer(mut self, reason: &str) -> Response {
        let mut part = self.fields(&[]);
        part["done"] = true.into();
        part["done_reason"] = reason.into();
        Json(part).into_response()
    }

    fn logprobs<'a>(&'a self, tokens: &'a [Token]) -> Option<LogprobList<'a>> {
        let list = LogprobList { tokenizer: self.served.as_ref()?.model.tokenizer(), tokens, as_probabilities: false };
        (!list.is_empty()).then_some(list)
    }

    fn part<'a>(&'a mut self, tokens: &'a [Token]) -> Part<'a> {
        Part { fields: self.fields(tokens), logprobs: self.logprobs(tokens), context: None }
    }

    /// The fields that every part has. This also adds `tokens` to the context, and counts their tool calls.
    fn fields(&mut self, tokens: &[Token]) -> Value {
        self.context.extend(tokens.iter().map(|token| token.id));
        let mut part = json!({ "model": self.name, "created_at": timestamp(Some(SystemTime::now())) });
        let message = if self.route == Route::Chat {
            part["message"] = json!({ "role": "assistant", "content": text_of(tokens) });
            &mut part["message"]
        } else {
            part["response"] = text_of(tokens).into();
            &mut part
        };
        if let Some(reasoning) = reasoning_of(tokens) {
            message["thinking"] = reasoning.into();
        }
        let mut calls = Vec::new();
        for call in calls_of(tokens) {
            let function = json!({ "index": self.calls, "name": call.name, "arguments": call.arguments });
            calls.push(json!({ "id": call.id, "function": function }));
            self.calls += 1;
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        part["done"] = false.into();
        part
    }

    fn last_part<'a>(&'a mut self, tokens: &'a [Token], summary: &Summary) -> Part<'a> {
        let mut part = self.fields(tokens);
        part["done"] = true.into();
        part["done_reason"] = if summary.finish == Finish::Length { "length" } else { "stop" }.into();
        // A duration is never 0, because clients divide by it, and Go clients omit a field that is 0.
        let nanos = |time: Duration| (time.as_nanos() as u64).max(1);
        for (field, value) in [
            ("total_duration", nanos(self.arrived.elapsed())),
            ("load_duration", nanos(self.load_time)),
            ("prompt_eval_count", summary.prompt_tokens as u64),
            ("prompt_eval_duration", nanos(summary.prompt_time)),
            ("eval_count", summary.generated_tokens as u64),
            ("eval_duration", nanos(summary.generation_time)),
        ] {
            part[field] = value.into();
        }
        let context = (self.route == Route::Generate).then_some(&self.context[..]);
        Part { fields: part, logprobs: self.logprobs(tokens), context }
    }
}

impl ResponseFormat for ChatOrGenerateResponse {
    fn non_streaming(mut self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        json::respond(account, &self.last_part(&answers[0].tokens, &answers[0].summary))
    }

    fn framing(&self) -> Framing {
        Framing::Lines
    }

    fn token(&mut self, _: usize, token: Token) -> Vec<Event> {
        // Even a token that is not sent must pass through `part`, which adds it to the context.
        let part = self.part(std::slice::from_ref(&token));
        if has_output(&token) { vec![event(part)] } else { Vec::new() }
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        vec![event(self.last_part(&[], summary))]
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn heartbeat(&mut self) -> Event {
        event(self.part(&[]))
    }
}
