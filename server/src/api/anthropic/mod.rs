//! Anthropic's dialect.

mod answer;
mod blocks;
mod messages;

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use messages::Conversation;
use serde::Deserialize;
use serde_json::{Value, json};
use tallow::Prompt;

use super::App;
use super::body::Body;
use super::failure::{Failure, Kind, dialect_error};
use super::respond::respond;
use super::settings::Settings;
use crate::sampling::SamplingFields;

pub fn routes() -> Router<Arc<App>> {
    Router::new().route("/v1/messages", post(create)).route("/v1/messages/count_tokens", post(count_tokens))
}

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    max_tokens: Option<usize>,
    stop_sequences: Option<Vec<String>>,
}

async fn create(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let fields: Fields = body.parse().await?;
    let conversation: Conversation = body.parse().await?;
    let sampling: SamplingFields = body.parse().await?;
    let charges = body.into_charges();
    let served = app.resolve(fields.model.as_deref()).await?;
    let mut settings = Settings::new(&app, charges, served, fields.stream == Some(true));
    settings.request.sampling = sampling.to_sampling(Vec::new());
    settings.request.max_tokens = fields.max_tokens;
    conversation.configure(&mut settings)?;
    settings.request.stop = fields.stop_sequences.unwrap_or_default();
    let name = settings.served.entry.name.clone();
    let chat = app.compute(settings.charges.lane, move || conversation.into_chat()).await?;
    let generation = settings.start(&app, vec![Prompt::Chat(chat)]).await?;
    let format = answer::MessagesResponse::new(name, generation.streams()[0].prompt().len());
    Ok(respond(generation, format).await?)
}

async fn count_tokens(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>, Error> {
    let fields: Fields = body.parse().await?;
    let conversation: Conversation = body.parse().await?;
    let charges = body.into_charges();
    let served = app.resolve(fields.model.as_deref()).await?;
    let tokens = app.compute(charges.lane, move || Ok(served.model.tokenize_chat(&conversation.into_chat()?)?)).await?;
    Ok(Json(json!({ "input_tokens": tokens.len() })))
}

dialect_error!();

impl Error {
    fn body(&self) -> Value {
        let Failure { kind, message } = &self.0;
        let name = match kind {
            Kind::NotFound | Kind::UnknownModel => "not_found_error",
            Kind::Unauthorized => "authentication_error",
            Kind::Forbidden => "permission_error",
            Kind::TooLarge => "request_too_large",
            Kind::Unavailable => "overloaded_error",
            _ if self.0.status().is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        let message = match kind {
            // Agents match this exact wording to learn that they must shorten their history.
            Kind::PromptTooLong { tokens, window } => {
                &format!("prompt is too long: {tokens} tokens > {window} maximum")
            }
            _ => message,
        };
        json!({ "type": "error", "error": { "type": name, "message": message } })
    }
}
