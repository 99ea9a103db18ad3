//! `/tokenize`, `/detokenize` and `/apply-template`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Error, named_model};
use crate::api::App;
use crate::api::body::Body;
use crate::api::generation::spelled_bytes;
use crate::api::json::{self, Each};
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
    tokens: T,
}

#[derive(Serialize)]
struct Detokenized {
    content: String,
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
    let body = body.spent();
    let account = Arc::clone(&body.account);
    let work = move || {
        let tokenizer = served.model.tokenizer();
        let tokens =
            tokenizer.tokenize(&fields.content, fields.add_special == Some(true), fields.parse_special != Some(false));
        if fields.with_pieces != Some(true) {
            return json::respond(&account, &Tokens { tokens });
        }
        let spelled = tokens.iter().map(|&id| {
            let bytes = tokenizer.token_bytes(id).unwrap_or_default();
            Spelled { id, piece: str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text) }
        });
        json::respond(&account, &Tokens { tokens: Each(spelled) })
    };
    Ok(app.compute(body.lane, work).await?)
}

pub async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Tokens::<Vec<u32>> { tokens } = body.parse().await?;
    let served = named_model(&app, &body).await?;
    let body = body.spent();
    let account = Arc::clone(&body.account);
    let work = move || {
        let tokenizer = served.model.tokenizer();
        account.begin_answer();
        let mut text = account.hold();
        text.grow(spelled_bytes(tokenizer, &tokens))?;
        json::respond(&account, &Detokenized { content: tokenizer.detokenize(&tokens)? })
    };
    Ok(app.compute(body.lane, work).await?)
}

pub async fn apply_template(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let (conversation, served): (Conversation, _) = (body.parse().await?, named_model(&app, &body).await?);
    let body = body.spent();
    let account = Arc::clone(&body.account);
    let work = move || {
        let prompt = served.model.apply_template(&conversation.into_chat()?)?;
        json::respond(&account, &json!({ "prompt": prompt }))
    };
    Ok(app.compute(body.lane, work).await?)
}
