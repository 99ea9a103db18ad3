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

pub struct Reply {
    model: String,
    prompt_tokens: usize,
    blocks: Blocks,
    /// That of the open block.
    index: usize,
}

/// Clients send thinking back only with a signature. Nothing checks it.
const SIGNATURE: &str = "tallow";

fn content(block: &Block) -> Value {
    match block {
        Block::Reasoning(text) => json!({ "type": "thinking", "thinking": text, "signature": SIGNATURE }),
        Block::Text(text) => json!({ "type": "text", "text": text }),
        Block::Call(call) => json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments }),
    }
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
        Finish::ToolCalls => ("tool_use", None),
        _ => ("end_turn", None),
    }
}

impl Reply {
    pub fn new(model: String, prompt_tokens: usize) -> Reply {
        Reply { model, prompt_tokens, blocks: Blocks::default(), index: 0 }
    }

    fn spell(&mut self, changes: Vec<Change>) -> Vec<Event> {
        let mut events = Vec::new();
        for change in changes {
            let delta = match &change {
                Change::Add(Block::Reasoning(text)) => Some(json!({ "type": "thinking_delta", "thinking": text })),
                Change::Add(Block::Text(text)) => Some(json!({ "type": "text_delta", "text": text })),
                Change::Add(Block::Call(call)) => {
                    Some(json!({ "type": "input_json_delta", "partial_json": call.arguments.to_string() }))
                }
                Change::Close(Block::Reasoning(_)) => {
                    Some(json!({ "type": "signature_delta", "signature": SIGNATURE }))
                }
                _ => None,
            };
            events.extend(
                delta.map(|delta| json!({ "type": "content_block_delta", "index": self.index, "delta": delta })),
            );
            if let Change::Open(block) = &change {
                events.push(
                    json!({ "type": "content_block_start", "index": self.index, "content_block": content(block) }),
                );
            } else if let Change::Close(_) = change {
                events.push(json!({ "type": "content_block_stop", "index": self.index }));
                self.index += 1;
            }
        }
        events.into_iter().map(typed).collect()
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

impl ResponseFormat for Reply {
    fn whole(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure> {
        let Answer { tokens, summary } = &answers[0];
        json::respond(account, &self.message(Blocks::of(tokens).iter().map(content).collect(), Some(summary)))
    }

    fn open(&mut self) -> Vec<Event> {
        vec![typed(json!({ "type": "message_start", "message": self.message(json!([]), None) }))]
    }

    fn token(&mut self, _: usize, token: Token) -> Vec<Event> {
        let changes = self.blocks.push(token);
        self.spell(changes)
    }

    fn done(&mut self, _: usize, summary: &Summary) -> Vec<Event> {
        let (changes, (reason, sequence)) = (self.blocks.close(), ending(summary));
        let (mut events, delta) = (self.spell(changes), json!({ "stop_reason": reason, "stop_sequence": sequence }));
        events.push(typed(json!({ "type": "message_delta", "delta": delta, "usage": final_usage(summary) })));
        events.push(typed(json!({ "type": "message_stop" })));
        events
    }

    fn failed(&mut self, failure: Failure) -> Event {
        typed(Error(failure).body())
    }

    fn idle(&mut self) -> Event {
        typed(json!({ "type": "ping" }))
    }
}
