//! The routes that tell how the server is doing. Only `/props` may load a model, and none waits for a step.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Value, json};
use tallow::{Model, Slot};

use super::Error;
use super::settings::generation_settings;
use crate::api::failure::{Failure, Kind};
use crate::api::{App, BUILD_INFO};
use crate::metrics::{self, Metrics, RequestMemory};

#[derive(Deserialize)]
pub struct Parameters {
    model: Option<String>,
}

pub type ModelQuery = Result<Query<Parameters>, QueryRejection>;

pub fn name(query: &ModelQuery) -> Option<&str> {
    query.as_ref().ok()?.model.as_deref()
}

/// The model to report on: the one that is named, or the only one given, or else the one last used. Returns `None` if
/// that model is not in memory, because monitoring must not load it.
async fn monitored_model(app: &App, name: Option<&str>) -> Result<Option<Model>, Failure> {
    let catalog = app.catalog()?;
    if name.is_some() || catalog.given().len() == 1 {
        return Ok(catalog.peek(&*app.entry(name).await?));
    }
    Ok(catalog.loaded().into_iter().next().map(|loaded| loaded.model))
}

pub async fn health(State(app): State<Arc<App>>) -> Result<Json<Value>, Error> {
    if app.catalog()?.snapshot().device_lost {
        return Err(Failure::new(Kind::Unavailable, "the GPU is lost. Restart the server.").into());
    }
    Ok(Json(json!({ "status": "ok" })))
}

pub async fn props(State(app): State<Arc<App>>, query: ModelQuery) -> Result<Json<Value>, Error> {
    let served = app.resolve(name(&query)).await?;
    let plan = served.model.plan();
    let tokenizer = served.model.tokenizer();
    let token_text =
        |id: Option<u32>| String::from_utf8_lossy(id.and_then(|id| tokenizer.token_bytes(id)).unwrap_or_default());
    Ok(Json(json!({
        "default_generation_settings": {
            "params": generation_settings(app.policy.defaults.clone(), &served.model),
            "n_ctx": served.model.default_window(),
        },
        "total_slots": plan.parallel,
        "model_alias": served.entry.name,
        "model_path": served.entry.path.to_string_lossy(),
        "modalities": { "vision": served.model.info().vision, "audio": false },
        "media_marker": "<__media__>",
        "endpoint_slots": true,
        "endpoint_props": false,
        "endpoint_metrics": true,
        "chat_template": tokenizer.chat_template().unwrap_or_default(),
        "bos_token": token_text(tokenizer.bos()),
        "eos_token": token_text(tokenizer.eos()),
        "build_info": BUILD_INFO,
    })))
}

pub async fn metrics(State(app): State<Arc<App>>, query: ModelQuery) -> Result<impl IntoResponse, Error> {
    let snapshot = match name(&query) {
        None => app.catalog()?.snapshot(),
        name => monitored_model(&app, name).await?.map(|model| model.snapshot()).unwrap_or_default(),
    };
    let text = format!("{}{}", Metrics(snapshot), RequestMemory(app.memory.used()));
    // Scrapers learn from this header that the counters have started again.
    let started = [("process-start-time-unix", app.started.to_string())];
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], started, text))
}

pub async fn slots(State(app): State<Arc<App>>, query: ModelQuery) -> Result<Json<Value>, Error> {
    let Some(model) = monitored_model(&app, name(&query)).await? else { return Ok(Json(json!([]))) };
    let describe = |slot: &Slot| match slot.request {
        None => json!({ "id": slot.id, "n_ctx": model.plan().window, "is_processing": false }),
        Some(request) => json!({
            "id": slot.id,
            "n_ctx": slot.window,
            "is_processing": slot.busy,
            "id_task": request,
            "n_prompt_tokens": slot.prompt_tokens,
            "n_prompt_tokens_cache": slot.cached_tokens,
            "n_past": slot.position,
            "next_token": [{
                "has_next_token": slot.busy,
                "n_remain": slot.max_tokens.saturating_sub(slot.generated_tokens),
                "n_decoded": slot.generated_tokens,
            }],
        }),
    };
    Ok(Json(model.snapshot().slots.iter().map(describe).collect()))
}
