//! `/v1/embeddings`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Error;
use crate::api::app::off_thread;
use crate::api::body::Body;
use crate::api::failure::Failure;
use crate::api::json::{self, Each};
use crate::api::vectors::{self, Embedded, Encoding};
use crate::api::{App, embedding_inputs};

const FOREIGN_IDS: &str = "input holds token ids, which may be another model's. Send text: in LangChain, \
                           set check_embedding_ctx_length=False. Or send this model's ids to /embedding.";

#[derive(Deserialize)]
struct Embed {
    model: Option<String>,
    input: Value,
    encoding_format: Option<Encoding>,
    dimensions: Option<usize>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

#[derive(Serialize)]
struct Item<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
struct List<'a, D> {
    object: &'static str,
    data: D,
    model: &'a str,
    usage: Value,
}

pub fn usage(tokens: usize) -> Value {
    json!({ "prompt_tokens": tokens, "total_tokens": tokens })
}

/// Callers of OpenAI's SDKs, such as LangChain by default, send OpenAI's token ids. Those would give plausible vectors that
/// mean nothing.
fn has_only_ids(input: &Value) -> bool {
    let is_id_list =
        |item: &Value| item.as_array().is_some_and(|ids| !ids.is_empty() && ids.iter().all(Value::is_number));
    is_id_list(input) || input.as_array().is_some_and(|items| !items.is_empty() && items.iter().all(is_id_list))
}

pub async fn embed(State(app): State<Arc<App>>, headers: HeaderMap, body: Body) -> Result<Response, Error> {
    let Embed { model, input, encoding_format, dimensions } = body.parse().await?;
    let charges = body.into_charges();
    // Each of OpenAI's SDKs sends this header.
    if headers.contains_key("x-stainless-lang") && has_only_ids(&input) {
        return Err(Failure::invalid(FOREIGN_IDS).into());
    }
    let served = app.resolve(model.as_deref()).await?;
    let model = served.model.clone();
    let mut inputs = app.compute(charges.lane, move || embedding_inputs::read(input, model.tokenizer())).await?;
    inputs.dimensions = dimensions;
    let encoding = encoding_format.unwrap_or(Encoding::Float);
    let Embedded { vectors, tokens, hold } = vectors::embed(&app, &charges, &served, inputs, encoding).await?;
    let is_base64 = encoding == Encoding::Base64;
    let respond = move || {
        // The vectors stay charged until their JSON has been written.
        let _charged = hold;
        let items = vectors.iter().enumerate().map(|(index, vector)| Item {
            object: "embedding",
            index,
            embedding: if is_base64 { Vector::Base64(to_base64(vector)) } else { Vector::Floats(vector) },
        });
        let list = List { object: "list", data: Each(items), model: &served.entry.name, usage: usage(tokens) };
        json::respond(&charges.account, &list)
    };
    Ok(off_thread(respond).await?)
}

fn to_base64(vector: &[f32]) -> String {
    let bytes = Vec::from_iter(vector.iter().flat_map(|value| value.to_le_bytes()));
    base64::prelude::BASE64_STANDARD.encode(bytes)
}
