//! Ollama's dialect.

mod answer;
mod create;
mod embed;
mod generate;
mod manage;
mod models;
mod options;
mod progress;
mod prompts;
mod show;

use std::sync::Arc;
use std::time::SystemTime;

use axum::routing::{delete, get, post};
use axum::{Json, Router};
pub use models::tagged;
pub use options::keep_alive;
use serde::Deserialize;
use serde_json::{Value, json};
pub use show::describe;

use super::App;
use super::failure::{Failure, dialect_error};

/// The version of Ollama whose API this implements. Clients compare it with the oldest that they support.
const VERSION: &str = "0.24.0";

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        // Clients detect Ollama by this exact text.
        .route("/", get("Ollama is running"))
        .route("/api/version", get(async || Json(json!({ "version": VERSION }))))
        .route("/api/chat", post(prompts::chat))
        .route("/api/generate", post(generate::generate))
        .route("/api/embed", post(embed::several))
        .route("/api/embeddings", post(embed::one))
        .route("/api/tags", get(models::tags))
        .route("/api/show", post(show::show))
        .route("/api/ps", get(models::running))
        .route("/api/pull", post(manage::pull))
        .route("/api/create", post(create::create))
        .route("/api/blobs/{digest}", post(create::upload).head(create::has_blob))
        .route("/api/copy", post(manage::copy))
        .route("/api/delete", delete(manage::delete))
}

/// A request's model. Older clients call the field `name`.
#[derive(Deserialize)]
struct Named {
    model: Option<String>,
    name: Option<String>,
}

impl Named {
    fn name(self) -> Result<String, Failure> {
        let name = [self.model, self.name].into_iter().flatten().find(|name| !name.is_empty());
        name.ok_or_else(|| Failure::invalid("model is required"))
    }
}

/// Formats a time as RFC 3339. `None` and very distant times become a date a few centuries from now, which Ollama shows
/// as "Forever".
fn timestamp(time: Option<SystemTime>) -> String {
    let far = jiff::Timestamp::now() + jiff::SignedDuration::from_nanos(i64::MAX);
    time.and_then(|time| jiff::Timestamp::try_from(time).ok()).map_or(far, |time| time.min(far)).to_string()
}

dialect_error!();

impl Error {
    fn body(&self) -> Value {
        let message = match self.0.kind {
            super::failure::Kind::PromptTooLong { .. } => {
                &format!("the input length exceeds the context length: {}", self.0.message)
            }
            _ => &self.0.message,
        };
        json!({ "error": message })
    }
}
