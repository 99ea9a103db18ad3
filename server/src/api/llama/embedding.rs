//! `/embedding`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Error, named_model};
use crate::api::app::off_thread;
use crate::api::body::Body;
use crate::api::failure::Failure;
use crate::api::json::{self, Each};
use crate::api::vectors::{self, Embedded, Encoding};
use crate::api::{App, embedding_inputs};

#[derive(Deserialize)]
struct Fields {
    content: Option<Value>,
    input: Option<Value>,
    /// 2 is the Euclidean norm, and -1 is none.
    embd_normalize: Option<i64>,
}

#[derive(Serialize)]
struct Item<'a> {
    index: usize,
    /// It is a list because llama-server, without pooling, gives a vector for each token.
    embedding: [&'a [f32]; 1],
}

pub async fn embed(State(app): State<Arc<App>>, body: Body) -> Result<Response, Error> {
    let Fields { content, input, embd_normalize } = body.parse().await?;
    Failure::refuse_any([("an embd_normalize other than 2 or -1", !matches!(embd_normalize, None | Some(2 | -1)))])?;
    let served = named_model(&app, &body).await?;
    let charges = body.into_charges();
    let model = served.model.clone();
    let input = input.or(content).unwrap_or_default();
    let mut inputs = app.compute(charges.lane, move || embedding_inputs::read(input, model.tokenizer())).await?;
    inputs.normalize = embd_normalize != Some(-1);
    let Embedded { vectors, hold, .. } = vectors::embed(&app, &charges, &served, inputs, Encoding::Float).await?;
    let respond = move || {
        // The vectors stay charged until their JSON has been written.
        let _charged = hold;
        let items = vectors.iter().enumerate().map(|(index, vector)| Item { index, embedding: [vector] });
        json::respond(&charges.account, &Each(items))
    };
    Ok(off_thread(respond).await?)
}
