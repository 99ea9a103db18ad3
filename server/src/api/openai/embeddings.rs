//! `/v1/embeddings`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tallow::Inputs;

use super::Error;
use crate::api::App;
use crate::api::app::off_thread;
use crate::api::body::Body;
use crate::api::content::TextOr;
use crate::api::failure::Failure;
use crate::api::json::{self, Each};
use crate::api::vectors::{self, Embedded, Encoding};

const TOKEN_IDS: &str = "input holds token ids, which may be another model's. Send text: in LangChain, set \
                         check_embedding_ctx_length=False.";

#[derive(Deserialize)]
struct Embed {
    model: Option<String>,
    input: TextOr<Value>,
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

pub async fn embed(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Embed { model, input, encoding_format, dimensions } = body.parse().await?;
    let charges = body.into_charges();
    let texts = input.items(Value::from).into_iter().map(|item| match item {
        Value::String(text) => Ok(text),
        Value::Number(_) | Value::Array(_) => Err(Failure::invalid(TOKEN_IDS)),
        _ => Err(Failure::invalid("an item of input is not a string.")),
    });
    let mut inputs = Inputs::new(texts.collect::<Result<Vec<_>, _>>()?);
    inputs.dimensions = dimensions;
    if inputs.texts.is_empty() {
        return Err(Failure::invalid("input is empty. Send at least one text.").into());
    }
    let served = app.resolve(model.as_deref()).await?;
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
