//! `/tokenize`, `/detokenize`, `/tokenizer_info` and `/apply-template`. The first three also serve vLLM's clients, such as
//! lm-eval's remote tokenizer.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::monitoring::{ModelQuery, name};
use super::{Error, named_model};
use crate::api::App;
use crate::api::body::Body;
use crate::api::failure::Failure;
use crate::api::generation::detokenized_len;
use crate::api::json::{self, Each};
use crate::api::openai::Conversation;

#[derive(Deserialize)]
struct Tokenize {
    content: Option<String>,
    add_special: Option<bool>,
    /// vLLM's names for those two. They count only without `content`.
    #[serde(default, deserialize_with = "tallow::ollama::lenient")]
    prompt: Option<String>,
    #[serde(default, deserialize_with = "tallow::ollama::lenient")]
    add_special_tokens: Option<bool>,
    parse_special: Option<bool>,
    with_pieces: Option<bool>,
}

#[derive(Deserialize, Serialize)]
struct Tokens<T> {
    tokens: T,
}

#[derive(Serialize)]
struct Detokenized<'a> {
    content: &'a str,
    /// vLLM's name for the same.
    prompt: &'a str,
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
    let (text, add_special) = match (fields.content, fields.prompt) {
        (Some(content), _) => (content, fields.add_special == Some(true)),
        (None, Some(prompt)) => (prompt, fields.add_special_tokens != Some(false)),
        (None, None) => return Err(Failure::invalid("the body has no `content`. Give it the text to tokenize.").into()),
    };
    let served = named_model(&app, &body).await?;
    let charges = body.into_charges();
    let account = Arc::clone(&charges.account);
    let work = move || {
        let tokenizer = served.model.tokenizer();
        let parse_special = fields.parse_special != Some(false);
        let tokens = tokenizer.tokenize(&text, add_special, parse_special);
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
        let content = &tokenizer.detokenize(&tokens)?;
        json::respond(&account, &Detokenized { content, prompt: content })
    };
    Ok(app.compute(charges.lane, work).await?)
}

pub async fn tokenizer_info(State(app): State<Arc<App>>, query: ModelQuery) -> Result<Json<Value>, Error> {
    let served = app.resolve(name(&query)).await?;
    let tokenizer = served.model.tokenizer();
    let text = |id: Option<u32>| Some(String::from_utf8_lossy(tokenizer.token_bytes(id?)?));
    Ok(Json(json!({
        "bos_token": text(tokenizer.bos()),
        "eos_token": text(tokenizer.eos()),
        "pad_token": null,
        "chat_template": tokenizer.chat_template(),
        "model_max_length": served.model.default_window(),
    })))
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
