//! `/v1/embeddings`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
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
use crate::api::vectors;

const TOKEN_IDS: &str = "input holds token ids, which may be another model's. Send text: in LangChain, set \
                         check_embedding_ctx_length=False.";

#[derive(Deserialize)]
struct Embed {
    model: Option<String>,
    input: TextOr<Value>,
    encoding_format: Option<Encoding>,
    dimensions: Option<usize>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

pub fn usage(tokens: usize) -> Value {
    json!({ "prompt_tokens": tokens, "total_tokens": tokens })
}

pub async fn embed(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Embed { model, input, encoding_format, dimensions } = body.parse().await?;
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
    let (vectors, tokens) = vectors::embed(&app, &served, inputs).await?;
    let spell = move |vector: Vec<f32>| match encoding_format == Some(Encoding::Base64) {
        true => Vector::Base64(
            base64::prelude::BASE64_STANDARD.encode(Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes))),
        ),
        false => Vector::Floats(vector),
    };
    let respond = move || {
        let data = vectors.into_iter().enumerate().map(|(index, vector)| Item {
            object: "embedding",
            index,
            embedding: spell(vector),
        });
        Ok(Json(List { object: "list", data: data.collect(), model: &served.entry.name, usage: usage(tokens) })
            .into_response())
    };
    Ok(off_thread(respond).await?)
}
