//! `/tokenize`, `/detokenize` and `/apply-template`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Error, named_model};
use crate::api::App;
use crate::api::body::Body;
use crate::api::generation::detokenized_len;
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
struct TokenWithPiece<'a> {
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
    let fields: Tokenize = body.parse().await?;
    let served = named_model(&app, &body).await?;
    let charges = body.into_charges();
    let account = Arc::clone(&charges.account);
    let work = move || {
        let tokenizer = served.model.tokenizer();
        let add_special = fields.add_special == Some(true);
        let parse_special = fields.parse_special != Some(false);
        let tokens = tokenizer.tokenize(&fields.content, add_special, parse_special);
        if fields.with_pieces != Some(true) {
            return json::respond(&account, &Tokens { tokens });
        }
        let with_pieces = tokens.iter().map(|&id| {
            let bytes = tokenizer.token_bytes(id).unwrap_or_default();
            TokenWithPiece { id, piece: str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text) }
        });
        json::respond(&account, &Tokens { tokens: Each(with_pieces) })
    };
    Ok(app.compute(charges.lane, work).await?)
}

pub async fn detokenize(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Tokens::<Vec<u32>> { tokens } = body.parse().await?;
    let served = named_model(&app, &body).await?;
    let charges = body.into_charges();
    let account = Arc::clone(&charges.account);
    let work = move || {
        let tokenizer = served.model.tokenizer();
        account.begin_answer();
        let mut text = account.hold();
        text.grow(detokenized_len(tokenizer, &tokens))?;
        json::respond(&account, &Detokenized { content: tokenizer.detokenize(&tokens)? })
    };
    Ok(app.compute(charges.lane, work).await?)
}

pub async fn apply_template(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let conversation: Conversation = body.parse().await?;
    let served = named_model(&app, &body).await?;
    let charges = body.into_charges();
    let account = Arc::clone(&charges.account);
    let work = move || {
        let prompt = served.model.apply_template(&conversation.into_chat()?)?;
        json::respond(&account, &json!({ "prompt": prompt }))
    };
    Ok(app.compute(charges.lane, work).await?)
}
