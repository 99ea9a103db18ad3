//! The routes that count a request's prompt tokens, and generate nothing.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};
use tallow::Chat;

use super::responses::Input;
use super::{Conversation, Error};
use crate::api::App;
use crate::api::body::Body;
use crate::api::failure::Failure;

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
}

async fn count(
    app: &App,
    body: Body,
    chat: impl FnOnce() -> Result<Chat, Failure> + Send + 'static,
) -> Result<Json<Value>, Error> {
    let Fields { model } = body.parse().await?;
    let charges = body.into_charges();
    let served = app.resolve(model.as_deref()).await?;
    let tokens = app.compute(charges.lane, move || Ok(served.model.tokenize_chat(&chat()?)?)).await?;
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": tokens.len() })))
}

pub async fn of_chat(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>, Error> {
    let conversation: Conversation = body.parse().await?;
    count(&app, body, move || conversation.into_chat()).await
}

pub async fn of_response(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>, Error> {
    let input: Input = body.parse().await?;
    let store = Arc::clone(&app.responses);
    let mut recalled = body.account().hold();
    let chat = move || Ok(input.read(&store, &mut recalled)?.chat);
    count(&app, body, chat).await
}
