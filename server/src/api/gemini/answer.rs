//! The answer of `:generateContent` and `:streamGenerateContent`.

use std::borrow::Cow;
use std::sync::Arc;

use axum::response::Response;
use serde::ser::SerializeStruct;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token, Tokenizer};

use super::Error;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, calls_of, has_output, reasoning_of, text_of};
use crate::api::json::{self, Each};
use crate::api::memory::Account;
use crate::api::respond::{Event, Framing, ResponseFormat, event};
use crate::api::{Served, random_id};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResponseBody<'a, C> {
    candidates: C,
    model_version: &'a str,
    response_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage_metadata: Option<Value>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Candidate<'a> {
    content: Value,
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs_result: Option<Logprobs<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Logprob<'a> {
    token: Cow<'a, str>,
    token_id: u32,
    log_probability: f64,
}

#[derive(Serialize)]
struct Alternatives<'a> {
    candidates: Vec<Logprob<'a>>,
}

/// Entries are far larger than tokens, so each token's are made as they are written.
struct Logprobs<'a> {
    tokenizer: &'a Tokenizer,
    tokens: &'a [Token],
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |id, logprob: f32| Logprob {
            token: String::from_utf8_lossy(self.tokenizer.token_bytes(id).unwrap_or_default()),
            token_id: id,
            log_probability: logprob.into(),
        };
        let chosen = self.tokens.iter().filter_map(|token| Some(entry(token.id, token.logprob?)));
        let top = self.tokens.iter().map(|token| Alternatives {
            candidates: token.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect(),
        });
        let mut fields = serializer.serialize_struct("Logprobs", 2)?;
        fields.serialize_field("chosenCandidates", &Each(chosen))?;
        fields.serialize_field("topCandidates", &Each(top))?;
        fields.end()
    }
}

pub struct GenerateContentResponse {
    id: String,
    served: Arc<Served>,
    framing: Framing,
    shows_thoughts: bool,
}

impl GenerateContentResponse {
    pub fn new(served: Arc<Served>, framing: Framing, shows_thoughts: bool) -> GenerateContentResponse {
        GenerateContentResponse { id: random_id(""), served, framing, shows_thoughts }
    }

    fn candidate<'a>(&'a self, index: usize, tokens: &'a [Token], summary: Option<&Summary>) -> Candidate<'a> {
        let mut parts = Vec::new();
        if self.shows_thoughts
            && let Some(thought) = reasoning_of(tokens)
        {
            parts.push(json!({ "text": thought, "thought": true }));
        }
        let text = text_of(tokens);
        // A candidate always has a part, even if that is an empty text.
        let has_other_parts = !parts.is_empty() || calls_of(tokens).next().is_some();
        if !text.is_empty() || !has_other_parts {
            parts.push(json!({ "text": text }));
        }
        for call in calls_of(tokens) {
            parts.push(json!({ "functionCall": { "id": call.id, "name": call.name, "args": call.arguments } }));
        }
        let has_logprobs = tokens.iter().any(|token| token.logprob.is_some());
        Candidate {
            content: json!({ "role": "model", "parts": parts }),
            index,
            finish_reason: summary.map(|summary| if summary.finish == Finish::Length { "MAX_TOKENS" } else { "STOP" }),
            logprobs_result: has_logprobs.then(|| Logprobs { tokenizer: self.served.model.tokenizer(), tokens }),
        }
    }

    fn wrap<C>(&self, candidates: C, summaries: &[&Summary]) -> ResponseBody<'_, C> {
        let usage_metadata = summaries.first().map(|first| {
            let generated: usize = summaries.iter().map(|summary| summary.generated_tokens).sum();
            json!({
                "promptTokenCount": first.prompt_tokens,
                "cachedContentTokenCount": summaries.iter().map(|summary| summary.cached_tokens).min(),
                "candidatesTokenCount": generated,
                "totalTokenCount": first.prompt_tokens + generated,
            })
        });
        ResponseBody { candidates, model_version: &self.served.entry.name, response_id: &self.id, usage_metadata }
    }
}

impl ResponseFormat for GenerateContentResponse {
    fn non_streaming(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let candidates = answers
            .iter()
            .enumerate()
            .map(|(index, answer)| self.candidate(index, &answer.tokens, Some(&answer.summary)));
        let summaries = Vec::from_iter(answers.iter().map(|answer| &answer.summary));
        json::respond(account, &self.wrap(Each(candidates), &summaries))
    }

    fn framing(&self) -> Framing {
        self.framing
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        if !has_output(&token) {
            return Vec::new();
        }
        let tokens = [token];
        let candidate = self.candidate(choice, &tokens, None);
        vec![event(self.wrap([candidate], &[]))]
    }

    /// Sends nothing, because `close` ends all candidates in one event, together with the usage.
    fn done(&mut self, _: usize, _: &Summary) -> Vec<Event> {
        Vec::new()
    }

    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event> {
        let candidates = summaries.iter().enumerate().map(|(index, summary)| self.candidate(index, &[], Some(summary)));
        vec![event(self.wrap(Each(candidates), summaries))]
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn heartbeat(&mut self) -> Event {
        event(self.wrap(vec![self.candidate(0, &[], None)], &[]))
    }
}
