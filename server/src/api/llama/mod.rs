//! llama-server's own routes.

mod completion;
mod embedding;
mod infill;
mod loras;
mod monitoring;
mod saved_slots;
mod settings;
mod text;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};

use super::body::Body;
use super::failure::{Failure, Kind, dialect_error};
use super::{App, Served};

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/completion", post(completion::complete))
        .route("/completions", post(completion::complete))
        .route("/infill", post(infill::infill))
        .route("/embedding", post(embedding::embed))
        .route("/tokenize", post(text::tokenize))
        .route("/detokenize", post(text::detokenize))
        .route("/tokenizer_info", get(text::tokenizer_info))
        .route("/apply-template", post(text::apply_template))
        .route("/lora-adapters", get(loras::list).post(loras::set))
        .route("/health", get(monitoring::health))
        .route("/v1/health", get(monitoring::health))
        .route("/props", get(monitoring::props))
        .route("/metrics", get(monitoring::metrics))
        .route("/slots", get(monitoring::slots))
        .route("/slots/{id}", post(saved_slots::act))
}

/// The model that a body's `model` names.
async fn named_model(app: &App, body: &Body) -> Result<Arc<Served>, Failure> {
    #[derive(Deserialize)]
    struct Fields {
        model: Option<String>,
    }
    app.resolve(body.parse::<Fields>().await?.model.as_deref()).await
}

dialect_error!();

impl Error {
    fn body(&self) -> Value {
        let Failure { kind, message } = &self.0;
        let name = match kind {
            Kind::Invalid | Kind::WrongMethod | Kind::TooLarge | Kind::Stalled => "invalid_request_error",
            Kind::PromptTooLong { .. } => "exceed_context_size_error",
            Kind::NotFound | Kind::UnknownModel => "not_found_error",
            Kind::Unauthorized => "authentication_error",
            Kind::Forbidden => "permission_error",
            Kind::NotEnabled => "not_supported_error",
            Kind::Unavailable => "unavailable_error",
            Kind::Upstream | Kind::Internal => "server_error",
        };
        let mut error = json!({ "code": self.0.status().as_u16(), "message": message, "type": name });
        if let Kind::PromptTooLong { tokens, window } = *kind {
            error["n_prompt_tokens"] = tokens.into();
            error["n_ctx"] = window.into();
        }
        json!({ "error": error })
    }
}
