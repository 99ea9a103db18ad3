//! `/api/embed`, and the older `/api/embeddings`, whose one vector is not normalized.

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tallow::Inputs;

use super::options::Options;
use super::{Error, Named};
use crate::api::app::off_thread;
use crate::api::body::{Body, BodyCharges};
use crate::api::content::TextOr;
use crate::api::memory::Hold;
use crate::api::vectors::{self, Embedded, Encoding};
use crate::api::{App, json};

#[derive(Deserialize)]
struct Fields {
    #[serde(alias = "prompt")]
    input: Option<TextOr<String>>,
    truncate: Option<bool>,
    dimensions: Option<usize>,
}

#[derive(Serialize)]
struct EmbedResponse {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u128,
    load_duration: u128,
    prompt_eval_count: usize,
    /// Keeps the embeddings charged.
    #[serde(skip)]
    _hold: Hold,
}

/// A response that is still to be written, and the charges for its request's body.
struct Outcome {
    response: EmbedResponse,
    charges: BodyCharges,
}

/// With no input, the model is only loaded.
async fn run(app: &App, body: Body, normalize: bool) -> Result<Outcome, Error> {
    let arrived = Instant::now();
    let model = body.parse::<Named>().await?.name()?;
    let fields: Fields = body.parse().await?;
    let served = app.load(app.find(&model).await?, Options::read(&body).await?.stay).await?;
    let charges = body.into_charges();
    let load_duration = arrived.elapsed().as_nanos();
    let given = fields.input.filter(|input| !matches!(input, TextOr::Text(text) if text.is_empty()));
    let mut inputs = Inputs::new(given.unwrap_or_default().items(|text| text));
    inputs.truncate = fields.truncate != Some(false);
    inputs.normalize = normalize;
    inputs.dimensions = fields.dimensions.filter(|&count| count > 0);
    let Embedded { vectors, tokens, hold } = vectors::embed(app, &charges, &served, inputs, Encoding::Float).await?;
    let response = EmbedResponse {
        model,
        embeddings: vectors,
        total_duration: arrived.elapsed().as_nanos(),
        load_duration,
        prompt_eval_count: tokens,
        _hold: hold,
    };
    Ok(Outcome { response, charges })
}

pub async fn several(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Outcome { response, charges } = run(&app, body, true).await?;
    Ok(off_thread(move || json::respond(&charges.account, &response)).await?)
}

pub async fn one(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let mut response = run(&app, body, false).await?.response;
    let vector = response.embeddings.pop();
    Ok(Json(json!({ "embedding": vector.unwrap_or_default() })).into_response())
}
