//! OpenAI's dialect.

mod chat;
mod completions;
mod embeddings;
mod envelope;
mod messages;
mod models;
mod rerank;
mod responses;
mod token_counts;
mod token_ids;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
pub use messages::Conversation;
pub use responses::Store as ResponseStore;
use serde_json::{Value, json};

use super::App;
use super::failure::{Failure, Kind, dialect_error};

/// The routes without `/v1` are for clients whose base URL lacks it, as with llama-server.
pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(chat::complete))
        .route("/chat/completions", post(chat::complete))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/responses", post(responses::create))
        .route("/responses", post(responses::create))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/embeddings", post(embeddings::embed))
        .route("/v1/rerank", post(rerank::rerank))
        .route("/rerank", post(rerank::rerank))
        .route("/v1/reranking", post(rerank::rerank))
        .route("/reranking", post(rerank::rerank))
        .route("/v2/rerank", post(rerank::rerank))
        .route("/v1/chat/completions/input_tokens", post(token_counts::of_chat))
        .route("/chat/completions/input_tokens", post(token_counts::of_chat))
        .route("/v1/responses/input_tokens", post(token_counts::of_response))
        .route("/responses/input_tokens", post(token_counts::of_response))
        .route("/v1/models", get(models::list))
        .route("/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
}

dialect_error!();

impl Error {
    fn body(&self) -> Value {
        let kind = if self.0.status().is_server_error() { "server_error" } else { "invalid_request_error" };
        let code = match self.0.kind {
            Kind::PromptTooLong { .. } => Some("context_length_exceeded"),
            Kind::UnknownModel => Some("model_not_found"),
            Kind::Unauthorized => Some("invalid_api_key"),
            _ => None,
        };
        let message = match self.0.kind {
            // Agents match this exact wording to learn that they must shorten their history.
            Kind::PromptTooLong { tokens, window } => &format!(
                "This model's maximum context length is {window} tokens. However, your messages resulted in \
                 {tokens} tokens. Please reduce the length of the messages."
            ),
            _ => &self.0.message,
        };
        json!({ "error": { "message": message, "type": kind, "param": null, "code": code } })
    }
}
