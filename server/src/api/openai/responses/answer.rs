//! A response object, and the events that build it.

use std::sync::Arc;

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::Error;
use super::store::{Store, StoredItem};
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
    previous_response_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tools: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_choice: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parallel_tool_calls: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<Value>,
}

/// Where a response is kept once it is whole, and the items that came before it.
pub struct History {
    pub store: Arc<Store>,
    pub items: Vec<StoredItem>,
}

pub struct ResponseObject {
    history: Option<History>,
    /// The response as it stands.
    response: Value,
    /// Keeps the echoed fields of the request charged.
    _echoed: Hold,
    origins: Origins,
    blocks: Blocks,
    /// The items that are done.
    output: Vec<Value>,
    /// The id of the open item.
    item_id: String,
    /// The `sequence_number` of the next event.
    sequence_number: usize,
}

/// A block's text, and the names under which events carry it.
struct BlockText {
    /// The middle of the types `response.*.delta` and `response.*.done`.
    event_name: &'static str,
    /// The field that has the full text, once the block is done.
    field: &'static str,
    text: String,
}

/// The one content part of a message or reasoning item. A tool call has none.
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

impl ResponseObject {
    pub fn new(model: &str, echo: Echo, echoed: Hold, origins: Origins, history: Option<History>) -> ResponseObject {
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
            "store": history.is_some(),
            "parallel_tool_calls": true,
            "tool_choice": "auto",
            "tools": [],
            "text": { "format": { "type": "text" } },
        });
        ResponseObject {
            history,
            response: extended(response, json!(echo)),
            _echoed: echoed,
            origins,
            blocks: Blocks::default(),
            output: Vec::new(),
            item_id: String::new(),
            sequence_number: 0,
        }
    }

    fn event(&mut self, kind: &str, fields: Value) -> Event {
        let head = json!({ "type": format!("response.{kind}"), "sequence_number": self.sequence_number });
        self.sequence_number += 1;
        typed(extended(head, fields))
    }

    /// An event that carries the whole response as it stands.
    fn state(&mut self, kind: &str) -> Event {
        self.event(kind, json!({ "response": self.response }))
    }

    /// An event about the open item.
    fn in_item(&mut self, kind: &str, fields: Value) -> Event {
        let place = json!({ "item_id": self.item_id, "output_index": self.output.len(), "content_index": 0 });
        self.event(kind, extended(place, fields))
    }

    fn text_of(&self, block: &Block) -> BlockText {
        match block {
            Block::Text(text) => BlockText { event_name: "output_text", field: "text", text: text.clone() },
            Block::Reasoning(text) => BlockText { event_name: "reasoning_text", field: "text", text: text.clone() },
            Block::Call(call) if self.origins.of(call).custom => {
                let text = call.arguments["input"].as_str().map_or_else(|| call.arguments.to_string(), str::to_owned);
                BlockText { event_name: "custom_tool_call_input", field: "input", text }
            }
            Block::Call(call) => {
                let text = call.arguments.to_string();
                BlockText { event_name: "function_call_arguments", field: "arguments", text }
            }
        }
    }

    fn item(&self, block: &Block, is_done: bool) -> Value {
        let content = Vec::from_iter(part(block).filter(|_| is_done));
        let fields = match block {
            Block::Text(_) => json!({ "type": "message", "role": "assistant", "content": content }),
            Block::Reasoning(_) => json!({ "type": "reasoning", "summary": [], "content": content }),
            Block::Call(call) => {
                let origin = self.origins.of(call);
                let BlockText { field, text, .. } = self.text_of(block);
                let kind = if origin.custom { "custom_tool_call" } else { "function_call" };
                let text = if is_done { &text } else { "" };
                let mut item = json!({ "type": kind, "call_id": call.id, "name": origin.name, field: text });
                if let Some(namespace) = origin.namespace {
                    item["namespace"] = namespace.into();
                }
                item
            }
        };
        let status = if is_done { "completed" } else { "in_progress" };
        extended(json!({ "id": self.item_id, "status": status }), fields)
    }

    fn events_for(&mut self, changes: Vec<Change>) -> Vec<Event> {
        let mut events = Vec::new();
        for change in changes {
            match change {
                Change::Open(block) => self.open_item(&block, &mut events),
                Change::Add(block) => {
                    let BlockText { event_name, text, .. } = self.text_of(&block);
                    let fields = json!({ "delta": text, "logprobs": [] });
                    events.push(self.in_item(&format!("{event_name}.delta"), fields));
                }
                Change::Close(block) => self.close_item(&block, &mut events),
            }
        }
        events
    }

    fn open_item(&mut self, block: &Block, events: &mut Vec<Event>) {
        self.item_id = random_id(match block {
            Block::Text(_) => "msg_",
            Block::Reasoning(_) => "rs_",
            Block::Call(_) => "fc_",
        });
        let item = self.item(block, false);
        events.push(self.in_item("output_item.added", json!({ "item": item })));
        if let Some(part) = part(block) {
            events.push(self.in_item("content_part.added", json!({ "part": part })));
        }
    }

    fn close_item(&mut self, block: &Block, events: &mut Vec<Event>) {
        let BlockText { event_name, field, text } = self.text_of(block);
        let item = self.item(block, true);
        let fields = json!({ field: text, "name": item["name"], "logprobs": [] });
        events.push(self.in_item(&format!("{event_name}.done"), fields));
        if let Some(part) = part(block) {
            events.push(self.in_item("content_part.done", json!({ "part": part })));
        }
        events.push(self.in_item("output_item.done", json!({ "item": item })));
        self.output.push(item);
    }

    pub fn created(&mut self) -> Event {
        self.state("created")
    }

    /// Fills in the response's output, usage and final status. Returns that status.
    fn finish(&mut self, summary: &Summary) -> &'static str {
        let status = if summary.finish == Finish::Length { "incomplete" } else { "completed" };
        self.response["status"] = status.into();
        if let Some(last) = self.output.last_mut() {
            last["status"] = status.into();
        }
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
        self.response["store"] = self.keep().into();
        status
    }

    /// Stores each item of the output, and the whole conversation. Returns whether that was wanted, and had room.
    fn keep(&mut self) -> bool {
        let Some(History { store, mut items }) = self.history.take() else { return false };
        let id_of = |object: &Value| object["id"].as_str().unwrap_or_default().to_owned();
        let output = Vec::from_iter(self.output.iter().map(|item| StoredItem::from(item.to_string())));
        items.extend_from_slice(&output);
        let is_kept = store.insert(&id_of(&self.response), items);
        for (item, json) in self.output.iter().zip(output) {
            store.insert(&id_of(item), vec![json]);
        }
        is_kept
    }
}

impl ResponseFormat for ResponseObject {
    fn non_streaming(mut self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        // This fills `self.output` in the same way as a stream does. The events are not needed.
        for block in Blocks::of(&answers[0].tokens) {
            self.events_for(vec![Change::Open(block.clone()), Change::Close(block)]);
        }
        self.finish(&answers[0].summary);
        json::respond(account, &self.response)
    }

    fn open(&mut self) -> Vec<Event> {
        vec![self.created(), self.state("in_progress")]
    }

    fn token(&mut self, _: usize, token: Token) -> Vec<Event> {
        let changes = self.blocks.push(token);
        self.events_for(changes)
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        let changes = self.blocks.close();
        let mut events = self.events_for(changes);
        let status = self.finish(summary);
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

    fn heartbeat(&mut self) -> Event {
        self.state("in_progress")
    }
}
