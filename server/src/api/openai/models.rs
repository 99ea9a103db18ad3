//! `/v1/models`.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::Error;
use crate::api::failure::Failure;
use crate::api::{App, Served};

/// `aliases` and `meta` are llama-server's, and `max_model_len` is vLLM's.
fn describe(served: &Served) -> Value {
    let (info, plan) = (served.model.info(), served.model.plan());
    json!({
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "tallow",
        "aliases": served.aliases,
        "max_model_len": plan.window,
        "meta": {
            "n_vocab": info.vocabulary,
            "n_ctx": plan.window,
            "n_ctx_train": info.trained_window,
            "n_params": info.parameters,
            "size": plan.weights_bytes,
        },
    })
}

pub async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, Error> {
    let served = app.resolve(None).await?;
    Ok(Json(json!({ "object": "list", "data": [describe(&served)] })))
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Error> {
    let name = name.map_err(|rejection| Failure::invalid(rejection.body_text()))?;
    let served = app.resolve(Some(&name)).await?;
    Ok(Json(describe(&served)))
}
