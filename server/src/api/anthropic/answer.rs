//! The answer of `/v1/messages`.

use std::sync::Arc;

use axum::response::Response;
use serde_json::{Value, json};
use tallow::{Finish, Summary, Token};

use super::Error;
use crate::api::blocks::{Block, Blocks, Change};
use crate::api::failure::Failure;
use crate::api::generation::Answer;
use crate::api::json;
use crate::api::memory::Account;
use crate::api::random_id;
use crate::api::respond::{Event, ResponseFormat, typed};

pub struct MessagesResponse {
    model: String,
    prompt_tokens: usize,
    blocks: Blocks,
    /// The index of the open content block.
    index: usize,
}

/// Clients send a thinking block back only if it has a signature. Tallow never checks the signature.
const SIGNATURE: &str = "tallow";

fn content(block: &Block) -> Value {
    match block {
        Block::Reasoning(text) => json!({ "type": "thinking", "thinking": text, "signature": SIGNATURE }),
        Block::Text(text) => json!({ "type": "text", "text": text }),
        Block::Call(call) => json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments }),
    }
}

/// Anthropic's `input_tokens` leaves out cached tokens, so that the three counts of input add up to the prompt.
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

/// The `stop_reason` and `stop_sequence` of a message. Both are null until it has ended.
#[derive(Default)]
struct Stop<'a> {
    reason: Option<&'static str>,
    sequence: Option<&'a str>,
}

impl Stop<'_> {
    fn of(summary: &Summary) -> Stop<'_> {
        match &summary.finish {
            Finish::Stop(text) => Stop { reason: Some("stop_sequence"), sequence: Some(text) },
            Finish::Length => Stop { reason: Some("max_tokens"), sequence: None },
            Finish::ToolCalls => Stop { reason: Some("tool_use"), sequence: None },
            _ => Stop { reason: Some("end_turn"), sequence: None },
        }
    }
}

/// The `delta` of the event that appends `block` to the open content block.
fn delta(block: &Block) -> Value {
    match block {
        Block::Reasoning(text) => json!({ "type": "thinking_delta", "thinking": text }),
        Block::Text(text) => json!({ "type": "text_delta", "text": text }),
        Block::Call(call) => json!({ "type": "input_json_delta", "partial_json": call.arguments.to_string() }),
    }
}

impl MessagesResponse {
    pub fn new(model: String, prompt_tokens: usize) -> MessagesResponse {
        MessagesResponse { model, prompt_tokens, blocks: Blocks::default(), index: 0 }
    }

    fn events_for(&mut self, changes: Vec<Change>) -> Vec<Event> {
        let mut events = Vec::new();
        for change in changes {
            let index = self.index;
            let delta_event = |delta: Value| json!({ "type": "content_block_delta", "index": index, "delta": delta });
            match change {
                Change::Open(block) => {
                    let block = content(&block);
                    events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
                }
                Change::Add(block) => events.push(delta_event(delta(&block))),
                Change::Close(block) => {
                    if let Block::Reasoning(_) = block {
                        events.push(delta_event(json!({ "type": "signature_delta", "signature": SIGNATURE })));
                    }
                    events.push(json!({ "type": "content_block_stop", "index": index }));
                    self.index += 1;
                }
            }
        }
        events.into_iter().map(typed).collect()
    }

    fn message(&self, content: Value, summary: Option<&Summary>) -> Value {
        let Stop { reason, sequence } = summary.map(Stop::of).unwrap_or_default();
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

impl ResponseFormat for MessagesResponse {
    fn non_streaming(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let Answer { tokens, summary } = &answers[0];
        let blocks = Blocks::of(tokens).iter().map(content).collect();
        json::respond(account, &self.message(blocks, Some(summary)))
    }

    fn open(&mut self) -> Vec<Event> {
        vec![typed(json!({ "type": "message_start", "message": self.message(json!([]), None) }))]
    }

    fn token(&mut self, _: usize, token: Token) -> Vec<Event> {
        let changes = self.blocks.push(token);
        self.events_for(changes)
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        let changes = self.blocks.close();
        let mut events = self.events_for(changes);
        let Stop { reason, sequence } = Stop::of(summary);
        let delta = json!({ "stop_reason": reason, "stop_sequence": sequence });
        events.push(typed(json!({ "type": "message_delta", "delta": delta, "usage": final_usage(summary) })));
        events.push(typed(json!({ "type": "message_stop" })));
        events
    }

    fn failed(&mut self, failure: Failure) -> Event {
        typed(Error(failure).body())
    }

    fn heartbeat(&mut self) -> Event {
        typed(json!({ "type": "ping" }))
    }
}
