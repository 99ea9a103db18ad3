//! `/v1/models`.

use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tallow::{Catalog, Entry, Task};

use super::Error;
use crate::api::failure::Failure;
use crate::api::{App, gemini, offered_window};

/// One object serves several clients: `aliases` and `meta` are llama-server's fields, `max_model_len` is vLLM's, and
/// the last four are Anthropic's.
fn describe(catalog: &Catalog, entry: &Entry) -> Value {
    let window = offered_window(catalog, entry);
    let meta = catalog.info(entry).ok().map(|info| {
        json!({
            "n_vocab": info.vocabulary,
            "n_ctx": window,
            "n_ctx_train": info.trained_window,
            "n_params": info.parameters,
            "size": entry.bytes,
            "generates": info.task == Task::Generate,
            "vision": info.vision,
        })
    });
    json!({
        "id": entry.name,
        "object": "model",
        "created": entry.modified.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
        "owned_by": "tallow",
        "aliases": entry.aliases,
        "max_model_len": window,
        "meta": meta,
        "type": "model",
        "lifecycle": "active",
        "display_name": entry.name,
        "created_at": jiff::Timestamp::try_from(entry.modified).unwrap_or_default().to_string(),
    })
}

pub async fn list(State(app): State<Arc<App>>, headers: HeaderMap) -> Result<Response, Error> {
    if gemini::is_google_client(&headers) {
        return Ok(gemini::list(State(app)).await.into_response());
    }
    let models =
        app.with_catalog(|catalog| Ok(Vec::from_iter(catalog.list().iter().map(|entry| describe(catalog, entry)))));
    Ok(Json(json!({ "object": "list", "data": models.await?, "has_more": false })).into_response())
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
    headers: HeaderMap,
) -> Result<Response, Error> {
    if gemini::is_google_client(&headers) {
        return Ok(gemini::retrieve(State(app), name).await.into_response());
    }
    let entry = app.entry(Some(&name.map_err(Failure::from)?)).await?;
    Ok(Json(app.with_catalog(move |catalog| Ok(describe(catalog, &entry))).await?).into_response())
}
