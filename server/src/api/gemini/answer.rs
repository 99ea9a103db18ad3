//! The answer of `:generateContent` and `:streamGenerateContent`.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::Error;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, calls_of, reasoning_of, says_something, text_of};
use crate::api::respond::{Event, Framing, Spelling, event};
use crate::api::{Served, random_id};

pub struct Reply {
    id: String,
    served: Arc<Served>,
    framing: Framing,
    shows_thoughts: bool,
}

impl Reply {
    pub fn new(served: Arc<Served>, framing: Framing, shows_thoughts: bool) -> Reply {
        Reply { id: random_id(""), served, framing, shows_thoughts }
    }

    fn logprobs(&self, tokens: &[Token]) -> Option<Value> {
        let entry = |&(id, logprob): &(u32, f32)| {
            let text = String::from_utf8_lossy(self.served.model.tokenizer().token_bytes(id).unwrap_or_default());
            json!({ "token": text, "tokenId": id, "logProbability": logprob })
        };
        let chosen = Vec::from_iter(tokens.iter().filter_map(|token| Some(entry(&(token.id, token.logprob?)))));
        let top = tokens.iter().map(|token| json!({ "candidates": Vec::from_iter(token.top.iter().map(entry)) }));
        (!chosen.is_empty()).then(|| json!({ "chosenCandidates": chosen, "topCandidates": Vec::from_iter(top) }))
    }

    fn candidate(&self, index: usize, tokens: &[Token], summary: Option<&Summary>) -> Value {
        let thought =
            reasoning_of(tokens).filter(|_| self.shows_thoughts).map(|text| json!({ "text": text, "thought": true }));
        let (mut parts, text) = (Vec::from_iter(thought), text_of(tokens));
        if !text.is_empty() || parts.is_empty() && calls_of(tokens).next().is_none() {
            parts.push(json!({ "text": text }));
        }
        parts.extend(
            calls_of(tokens)
                .map(|call| json!({ "functionCall": { "id": call.id, "name": call.name, "args": call.arguments } })),
        );
        let mut candidate = json!({ "content": { "role": "model", "parts": parts }, "index": index });
        if let Some(summary) = summary {
            candidate["finishReason"] = if summary.finish == Finish::Length { "MAX_TOKENS" } else { "STOP" }.into();
        }
        if let Some(logprobs) = self.logprobs(tokens) {
            candidate["logprobsResult"] = logprobs;
        }
        candidate
    }

    fn wrap(&self, candidates: Vec<Value>, summaries: &[&Summary]) -> Value {
        let mut wire =
            json!({ "candidates": candidates, "modelVersion": self.served.entry.name, "responseId": self.id });
        if let Some(first) = summaries.first() {
            let generated: usize = summaries.iter().map(|summary| summary.generated_tokens).sum();
            wire["usageMetadata"] = json!({
                "promptTokenCount": first.prompt_tokens,
                "cachedContentTokenCount": summaries.iter().map(|summary| summary.cached_tokens).min(),
                "candidatesTokenCount": generated,
                "totalTokenCount": first.prompt_tokens + generated,
            });
        }
        wire
    }
}

impl Spelling for Reply {
    fn whole(self, answers: &[Answer]) -> Response {
        let candidates = answers.iter().enumerate().map(|(i, one)| self.candidate(i, &one.tokens, Some(&one.summary)));
        Json(self.wrap(candidates.collect(), &Vec::from_iter(answers.iter().map(|one| &one.summary)))).into_response()
    }

    fn framing(&self) -> Framing {
        self.framing
    }

    fn token(&mut self, choice: usize, token: Token) -> Vec<Event> {
        Vec::from_iter(
            says_something(&token).then(|| event(self.wrap(vec![self.candidate(choice, &[token], None)], &[]))),
        )
    }

    /// All candidates end in the last event, with the usage.
    fn done(&mut self, _: usize, _: &Summary) -> Vec<Event> {
        Vec::new()
    }

    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event> {
        let candidates = summaries.iter().enumerate().map(|(index, summary)| self.candidate(index, &[], Some(summary)));
        vec![event(self.wrap(candidates.collect(), summaries))]
    }

    fn failed(&mut self, failure: Failure) -> Event {
        event(Error(failure).body())
    }

    fn idle(&mut self) -> Event {
        event(self.wrap(vec![self.candidate(0, &[], None)], &[]))
    }
}
