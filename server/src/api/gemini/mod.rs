//! Gemini's dialect. It accepts field names both `likeThis` and `like_this`.

mod answer;
mod config;
mod contents;
mod schema;
mod tools;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, RawQuery, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use contents::Ask;
use serde_json::{Value, json};
use tallow::{Catalog, Entry, Prompt};

use super::App;
use super::body::Body;
use super::failure::{Failure, Kind, dialect_error};
use super::respond::{Framing, respond};
use super::settings::Settings;

const METHODS: [&str; 3] = ["generateContent", "streamGenerateContent", "countTokens"];

pub fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1beta/models", get(list))
        .route("/v1beta/models/{*name}", get(retrieve).post(call))
        .route("/v1/models/{*name}", post(call))
}

/// Whether a request comes from one of Google's clients, going by the header of its API key. Gemini and OpenAI both
/// have `/v1/models`, so the path does not tell.
pub fn is_google_client(headers: &HeaderMap) -> bool {
    headers.contains_key("x-goog-api-key")
}

fn describe(catalog: &Catalog, entry: &Entry) -> Value {
    let window = super::offered_window(catalog, entry);
    json!({
        "name": format!("models/{}", entry.name),
        "displayName": entry.name,
        "version": entry.digest[..12],
        "inputTokenLimit": window,
        "outputTokenLimit": window,
        "supportedGenerationMethods": METHODS,
    })
}

pub async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, Error> {
    let models =
        app.with_catalog(|catalog| Ok(Vec::from_iter(catalog.list().iter().map(|entry| describe(catalog, entry)))));
    Ok(Json(json!({ "models": models.await? })))
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Error> {
    let entry = app.entry(Some(&name.map_err(Failure::from)?)).await?;
    Ok(Json(app.with_catalog(move |catalog| Ok(describe(catalog, &entry))).await?))
}

async fn call(
    State(app): State<Arc<App>>,
    path: Result<Path<String>, PathRejection>,
    RawQuery(query): RawQuery,
    body: Body,
) -> Result<Response, Error> {
    let path = path.map_err(Failure::from)?;
    let (name, method) = path.rsplit_once(':').filter(|(_, method)| METHODS.contains(method)).ok_or_else(|| {
        Failure::new(Kind::NotFound, format!("the URL must end in a model's name and :{}.", METHODS.join(" or :")))
    })?;
    let request = body.parse::<Ask>().await?.unwrapped();
    let served = app.resolve(Some(name)).await?;
    let charges = body.into_charges();
    if method == "countTokens" {
        let tokens = app.compute(charges.lane, move || Ok(served.model.tokenize_chat(&request.into_chat()?)?)).await?;
        return Ok(Json(json!({ "totalTokens": tokens.len() })).into_response());
    }
    let server_sent = query.is_some_and(|query| query.split('&').any(|pair| pair == "alt=sse"));
    let mut settings = Settings::new(&app, charges, Arc::clone(&served), method == "streamGenerateContent");

    let framing = if server_sent { Framing::ServerSent } else { Framing::Array };
    let format = answer::GenerateContentResponse::new(served, framing, request.shows_thoughts());
    let lane = settings.charges.lane;
    let convert = move || {
        request.configure(&mut settings)?;
        Ok((settings, request.into_chat()?))
    };
    let (settings, chat) = app.compute(lane, convert).await?;
    let generation = settings.start(&app, vec![Prompt::Chat(chat)]).await?;
    Ok(respond(generation, format).await?)
}

dialect_error!();

impl Error {
    fn body(&self) -> Value {
        let Failure { kind, message } = &self.0;
        let status = match kind {
            Kind::NotFound | Kind::UnknownModel => "NOT_FOUND",
            Kind::Unavailable => "UNAVAILABLE",
            Kind::Unauthorized => "UNAUTHENTICATED",
            Kind::Forbidden => "PERMISSION_DENIED",
            Kind::Stalled => "DEADLINE_EXCEEDED",
            _ if self.0.status().is_server_error() => "INTERNAL",
            _ => "INVALID_ARGUMENT",
        };
        let message = match kind {
            // Agents match this exact wording to learn that they must shorten their history.
            Kind::PromptTooLong { tokens, window } => {
                &format!("The input token count ({tokens}) exceeds the maximum number of tokens allowed ({window}).")
            }
            _ => message,
        };
        json!({ "error": { "code": self.0.status().as_u16(), "message": message, "status": status } })
    }
}
