//! `/tokenize`, `/detokenize` and `/apply-template`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Error, named_model};
use crate::api::App;
use crate::api::body::Body;
use crate::api::openai::Conversation;

#[derive(Deserialize)]
struct Tokenize {
    content: String,
    add_special: Option<bool>,
    parse_special: Option<bool>,
    with_pieces: Option<bool>,
}

#[derive(Deserialize, Serialize)]
struct Tokens<T> {
    tokens: Vec<T>,
}

#[derive(Serialize)]
struct Spelled<'a> {
    id: u32,
    piece: Piece<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Piece<'a> {
    Text(&'a str),
    Bytes(&'a [u8]),
}

pub async fn tokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (fields, served): (Tokenize, _) = (body.parse().await?, named_model(&app, &body).await?);
    let work = move || {
        let tokenizer = served.model.tokenizer();
        let tokens =
            tokenizer.tokenize(&fields.content, fields.add_special == Some(true), fields.parse_special != Some(false));
        if fields.with_pieces != Some(true) {
            return Ok(Json(Tokens { tokens }).into_response());
        }
        let spelled = tokens.into_iter().map(|id| {
            let bytes = tokenizer.token_bytes(id).unwrap_or_default();
            Spelled { id, piece: str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text) }
        });
        Ok(Json(Tokens { tokens: spelled.collect() }).into_response())
    };
    Ok(app.compute(work).await?)
}

pub async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (Tokens { tokens }, served) = (body.parse().await?, named_model(&app, &body).await?);
    let work = move || Ok(Json(json!({ "content": served.model.tokenizer().detokenize(&tokens)? })).into_response());
    Ok(app.compute(work).await?)
}

pub async fn apply_template(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (conversation, served): (Conversation, _) = (body.parse().await?, named_model(&app, &body).await?);
    let work = move || {
        let prompt = served.model.apply_template(&conversation.into_chat()?)?;
        Ok(Json(json!({ "prompt": prompt })).into_response())
    };
    Ok(app.compute(work).await?)
}
