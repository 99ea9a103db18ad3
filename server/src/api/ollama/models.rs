//! `/api/tags` and `/api/ps`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use tallow::{Catalog, Entry, Info, Loaded};

use super::{Error, timestamp};
use crate::api::App;

/// A name as Ollama lists it, which always has a tag.
pub fn tagged(name: &str) -> String {
    if name.rsplit('/').next().is_some_and(|last| last.contains(':')) { name.into() } else { format!("{name}:latest") }
}

/// A model that cannot run has no `info`, and is listed all the same.
pub(super) fn details(entry: &Entry, info: Option<&Info>) -> Value {
    let size = |info: &Info| match info.parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count @ 1e6.. => format!("{:.2}M", count / 1e6),
        count => format!("{:.2}K", count / 1e3),
    };
    json!({
        "parent_model": "",
        "format": if entry.path.is_dir() { "safetensors" } else { "gguf" },
        "family": info.map_or("", |info| &info.architecture),
        "families": Vec::from_iter(info.map(|info| &info.architecture)),
        "parameter_size": info.map(size).unwrap_or_default(),
        "quantization_level": info.map_or("", |info| &info.precision),
    })
}

fn listed(entry: &Entry, info: Option<&Info>) -> Value {
    let name = tagged(&entry.name);
    json!({ "name": name, "model": name, "size": entry.bytes, "digest": entry.digest, "details": details(entry, info) })
}

pub async fn tags(State(app): State<Arc<App>>) -> Result<Json<Value>, Error> {
    let list = |catalog: &Catalog| {
        let models = catalog.list().into_iter().map(|entry| {
            let mut model = listed(&entry, catalog.info(&entry).ok().as_ref());
            model["modified_at"] = timestamp(Some(entry.modified)).into();
            model
        });
        Ok(Json(json!({ "models": Vec::from_iter(models) })))
    };
    Ok(app.with_catalog(list).await?)
}

pub async fn running(State(app): State<Arc<App>>) -> Result<Json<Value>, Error> {
    let mut models = Vec::new();
    for Loaded { entry, model, expires, .. } in app.catalog()?.loaded() {
        let mut item = listed(&entry, Some(model.info()));
        let plan = model.plan();
        let snapshot = model.snapshot();
        let kv_bytes = (snapshot.pages_used + snapshot.pages_cached) as u64 * plan.page_bytes;
        let size = plan.weights_bytes + plan.arena_bytes + kv_bytes;
        let size_vram = if matches!(plan.device, tallow::Device::Cuda(_)) { size } else { 0 };
        item["size"] = (size + plan.host_bytes + plan.mapped_bytes).into();
        item["size_vram"] = size_vram.into();
        item["expires_at"] = timestamp(expires).into();
        item["context_length"] = model.window().into();
        models.push(item);
    }
    Ok(Json(json!({ "models": models })))
}
