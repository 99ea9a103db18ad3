//! The answer of `/v1/messages`.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::Error;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, text_of};
use crate::api::random_id;
use crate::api::respond::{Event, Spelling, typed};

pub struct Reply {
    model: String,
    prompt_tokens: usize,
}

/// The three counts of input add up to the prompt.
fn usage(prompt: usize, cached: usize, generated: usize) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": generated,
    })
}

fn final_usage(summary: &Summary) -> Value {
    usage(summary.prompt_tokens, summary.cached_tokens, summary.generated_tokens)
}

/// `stop_reason` and `stop_sequence`.
fn ending(summary: &Summary) -> (&'static str, Option<&str>) {
    match &summary.finish {
        Finish::Stop(text) => ("stop_sequence", Some(text)),
        Finish::Length => ("max_tokens", None),
        _ => ("end_turn", None),
    }
}

impl Reply {
    pub fn new(model: String, prompt_tokens: usize) -> Reply {
        Reply { model, prompt_tokens }
    }

    fn message(&self, content: Value, summary: Option<&Summary>) -> Value {
        let (reason, sequence) = summary.map(ending).unzip();
        json!({
            "id": random_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence,
            "usage": summary.map_or(usage(self.prompt_tokens, 0, 0), final_usage),
        })
    }
}

impl Spelling for Reply {
    fn whole(self, answers: &[Answer]) -> Response {
        let Answer { tokens, summary } = &answers[0];
        Json(self.message(json!([{ "type": "text", "text": text_of(tokens) }]), Some(summary))).into_response()
    }

    fn open(&mut self) -> Vec<Event> {
        vec![
            typed(json!({ "type": "message_start", "message": self.message(json!([]), None) })),
            typed(
                json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
            ),
        ]
    }

    fn token(&mut self, _: usize, token: Token) -> Vec<Event> {
        let delta = json!({ "type": "text_delta", "text": token.text });
        let event = || typed(json!({ "type": "content_block_delta", "index": 0, "delta": delta }));
        Vec::from_iter((!token.text.is_empty()).then(event))
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        let (reason, sequence) = ending(summary);
        let delta = json!({ "stop_reason": reason, "stop_sequence": sequence });
        vec![
            typed(json!({ "type": "content_block_stop", "index": 0 })),
            typed(json!({ "type": "message_delta", "delta": delta, "usage": final_usage(summary) })),
            typed(json!({ "type": "message_stop" })),
        ]
    }

    fn failed(&mut self, failure: Failure) -> Event {
        typed(Error(failure).body())
    }

    fn idle(&mut self) -> Event {
        typed(json!({ "type": "ping" }))
    }
}
