//! A response object, and the events that build it.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::Error;
use super::tools::Origins;
use crate::api::blocks::{Block, Blocks, Change};
use crate::api::failure::Failure;
use crate::api::generation::Answer;
use crate::api::json;
use crate::api::memory::{Account, Hold};
use crate::api::respond::{Event, ResponseFormat, typed};
use crate::api::{random_id, unix_time};

/// The fields of a request that its response repeats.
#[derive(Deserialize, Serialize)]
pub struct Echo {
    instructions: Option<String>,
    max_output_tokens: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    metadata: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_choice: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parallel_tool_calls: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<Value>,
}

pub struct Reply {
    /// The response as it stands.
    response: Value,
    /// Counts what it repeats of the request.
    _echoed: Hold,
    origins: Origins,
    blocks: Blocks,
    /// The items that are done.
    output: Vec<Value>,
    /// That of the open item.
    item_id: String,
    events: usize,
}

/// The only part of a message or of reasoning.
fn part(block: &Block) -> Option<Value> {
    match block {
        Block::Text(text) => Some(json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] })),
        Block::Reasoning(text) => Some(json!({ "type": "reasoning_text", "text": text })),
        Block::Call(_) => None,
    }
}

fn extended(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

impl Reply {
    pub fn new(model: &str, echo: Echo, echoed: Hold, origins: Origins) -> Reply {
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
        Reply {
            response: extended(response, json!(echo)),
            _echoed: echoed,
            origins,
            blocks: Blocks::default(),
            output: Vec::new(),
            item_id: String::new(),
            events: 0,
        }
    }

    fn event(&mut self, kind: &str, fields: Value) -> Event {
        self.events += 1;
        typed(extended(json!({ "type": format!("response.{kind}"), "sequence_number": self.events - 1 }), fields))
    }

    fn state(&mut self, kind: &str) -> Event {
        self.event(kind, json!({ "response": self.response }))
    }

    /// An event about the open item.
    fn in_item(&mut self, kind: &str, fields: Value) -> Event {
        let place = json!({ "item_id": self.item_id, "output_index": self.output.len(), "content_index": 0 });
        self.event(kind, extended(place, fields))
    }

    /// What the events of a block's text are called, the field that has all of it, and that text.
    fn text_of(&self, block: &Block) -> (&'static str, &'static str, String) {
        match block {
            Block::Text(text) => ("output_text", "text", text.clone()),
            Block::Reasoning(text) => ("reasoning_text", "text", text.clone()),
            Block::Call(call) if self.origins.of(call).custom => {
                let input = call.arguments["input"].as_str().map_or_else(|| call.arguments.to_string(), str::to_owned);
                ("custom_tool_call_input", "input", input)
            }
            Block::Call(call) => ("function_call_arguments", "arguments", call.arguments.to_string()),
        }
    }

    fn item(&self, block: &Block, is_done: bool) -> Value {
        let content = Vec::from_iter(part(block).filter(|_| is_done));
        let own = match block {
            Block::Text(_) => json!({ "type": "message", "role": "assistant", "content": content }),
            Block::Reasoning(_) => json!({ "type": "reasoning", "summary": [], "content": content }),
            Block::Call(call) => {
                let (origin, (_, field, text)) = (self.origins.of(call), self.text_of(block));
                let kind = if origin.custom { "custom_tool_call" } else { "function_call" };
                let text = if is_done { &text } else { "" };
                let item = json!({ "type": kind, "call_id": call.id, "name": origin.name, field: text });
                extended(item, origin.namespace.map(|namespace| json!({ "namespace": namespace })).unwrap_or_default())
            }
        };
        extended(json!({ "id": self.item_id, "status": if is_done { "completed" } else { "in_progress" } }), own)
    }

    fn spell(&mut self, changes: Vec<Change>) -> Vec<Event> {
        let mut events = Vec::new();
        for change in changes {
            let (Change::Open(block) | Change::Add(block) | Change::Close(block)) = &change;
            let (name, field, text) = self.text_of(block);
            let in_part = |own: &mut Self, kind| part(block).map(|part| own.in_item(kind, json!({ "part": part })));
            match change {
                Change::Open(_) => {
                    self.item_id = random_id(match block {
                        Block::Text(_) => "msg_",
                        Block::Reasoning(_) => "rs_",
                        Block::Call(_) => "fc_",
                    });
                    events.push(self.in_item("output_item.added", json!({ "item": self.item(block, false) })));
                    events.extend(in_part(self, "content_part.added"));
                }
                Change::Add(_) => {
                    events.push(self.in_item(&format!("{name}.delta"), json!({ "delta": text, "logprobs": [] })))
                }
                Change::Close(_) => {
                    let item = self.item(block, true);
                    events.push(self.in_item(
                        &format!("{name}.done"),
                        json!({ field: text, "name": item["name"], "logprobs": [] }),
                    ));
                    events.extend(in_part(self, "content_part.done"));
                    events.push(self.in_item("output_item.done", json!({ "item": item })));
                    self.output.push(item);
                }
            }
        }
        events
    }

    pub fn created(&mut self) -> Event {
        self.state("created")
    }

    /// Returns the status.
    fn finish(&mut self, summary: &Summary) -> &'static str {
        let status = if summary.finish == Finish::Length { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        self.output.last_mut().into_iter().for_each(|last| last["status"] = status.into());
        self.response["output"] = json!(self.output);
        if summary.finish == Finish::Length {
            self.response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        self.response["usage"] = json!({
            "input_tokens": summary.prompt_tokens,
            "input_tokens_details": { "cached_tokens": summary.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": summary.generated_tokens,
            "output_tokens_details": { "reasoning_tokens": summary.reasoning_tokens },
            "total_tokens": summary.prompt_tokens + summary.generated_tokens,
        });
        status
    }
}

impl ResponseFormat for Reply {
    fn whole(mut self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        for block in Blocks::of(&answers[0].tokens) {
            self.spell(vec![Change::Open(block.clone()), Change::Close(block)]);
        }
        self.finish(&answers[0].summary);
        json::respond(account, &self.response)
    }

    fn open(&mut self) -> Vec<Event> {
        vec![self.created(), self.state("in_progress")]
    }

    fn token(&mut self, _: usize, token: Token) -> Vec<Event> {
        let changes = self.blocks.push(token);
        self.spell(changes)
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        let changes = self.blocks.close();
        let (mut events, status) = (self.spell(changes), self.finish(summary));
        events.push(self.state(status));
        events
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
