//! A response object, and the events that build it.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::Error;
use crate::api::failure::Failure;
use crate::api::generation::{Answer, text_of};
use crate::api::respond::{Event, Spelling, typed};
use crate::api::{random_id, unix_time};

/// The fields of a request that its response repeats.
#[derive(Deserialize, Serialize)]
pub struct Echo {
    instructions: Option<String>,
    max_output_tokens: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    metadata: Option<Value>,
}

pub struct Reply {
    /// The response as it stands.
    response: Value,
    item_id: String,
    text: String,
    events: usize,
}

fn part(text: &str) -> Value {
    json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] })
}

fn extended(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

impl Reply {
    pub fn new(model: &str, echo: Echo) -> Reply {
        let response = json!({
            "id": random_id("resp_"),
            "object": "response",
            "created_at": unix_time(),
            "status": "in_progress",
            "model": model,
            "output": [],
            "error": null,
            "incomplete_details": null,
            "usage": null,
            "store": false,
            "parallel_tool_calls": true,
            "tool_choice": "auto",
            "tools": [],
            "text": { "format": { "type": "text" } },
        });
        Reply { response: extended(response, json!(echo)), item_id: random_id("msg_"), text: String::new(), events: 0 }
    }

    fn event(&mut self, kind: &str, fields: Value) -> Event {
        self.events += 1;
        typed(extended(json!({ "type": format!("response.{kind}"), "sequence_number": self.events - 1 }), fields))
    }

    fn state(&mut self, kind: &str) -> Event {
        self.event(kind, json!({ "response": self.response }))
    }

    /// An event about the message's text.
    fn in_part(&mut self, kind: &str, fields: Value) -> Event {
        self.event(kind, extended(json!({ "item_id": self.item_id, "output_index": 0, "content_index": 0 }), fields))
    }

    fn item(&self, status: &str, content: Value) -> Value {
        json!({ "id": self.item_id, "type": "message", "status": status, "role": "assistant", "content": content })
    }

    pub fn created(&mut self) -> Event {
        self.state("created")
    }

    /// Returns the status.
    fn finish(&mut self, summary: &Summary) -> &'static str {
        let status = if summary.finish == Finish::Length { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        self.response["output"] = json!([self.item(status, json!([part(&self.text)]))]);
        if summary.finish == Finish::Length {
            self.response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        self.response["usage"] = json!({
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": { "cached_tokens": summary.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": summary.generated_tokens,
            "output_tokens_details": { "reasoning_tokens": 0 },
            "total_tokens": summary.prompt_tokens + summary.generated_tokens,
        });
        status
    }
}

impl Spelling for Reply {
    fn whole(mut self, answers: &[Answer]) -> Response {
        self.text = text_of(&answers[0].tokens);
        self.finish(&answers[0].summary);
        Json(self.response).into_response()
    }

    fn open(&mut self) -> Vec<Event> {
        vec![
            self.created(),
            self.state("in_progress"),
            self.event("output_item.added", json!({ "output_index": 0, "item": self.item("in_progress", json!([])) })),
            self.in_part("content_part.added", json!({ "part": part("") })),
        ]
    }

    fn token(&mut self, _: usize, Token { text, .. }: Token) -> Vec<Event> {
        self.text += &text;
        let delta = || self.in_part("output_text.delta", json!({ "delta": text, "logprobs": [] }));
        Vec::from_iter((!text.is_empty()).then(delta))
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        let status = self.finish(summary);
        vec![
            self.in_part("output_text.done", json!({ "text": self.text, "logprobs": [] })),
            self.in_part("content_part.done", json!({ "part": part(&self.text) })),
            self.event("output_item.done", json!({ "output_index": 0, "item": self.response["output"][0] })),
            self.state(status),
        ]
    }

    fn failed(&mut self, failure: Failure) -> Event {
        let error = &Error(failure).body()["error"];
        self.response["status"] = "failed".into();
        self.response["error"] =
            json!({ "code": error["code"].as_str().unwrap_or("server_error"), "message": error["message"] });
        self.state("failed")
    }

    fn idle(&mut self) -> Event {
        self.state("in_progress")
    }
}
