//! `/api/tags`, `/api/show` and `/api/ps`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use tallow::{Catalog, Entry, Info, Loaded, Preset};

use super::{Error, Named, timestamp};
use crate::api::App;
use crate::api::body::Body;

/// A name as Ollama lists it, which always has a tag.
pub fn tagged(name: &str) -> String {
    if name.rsplit('/').next().is_some_and(|last| last.contains(':')) { name.into() } else { format!("{name}:latest") }
}

/// A model that cannot run has no `info`, and is listed all the same.
fn details(entry: &Entry, info: Option<&Info>) -> Value {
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
        item["size"] = (size + plan.host_bytes).into();
        item["size_vram"] = size_vram.into();
        item["expires_at"] = timestamp(expires).into();
        item["context_length"] = model.window().into();
        models.push(item);
    }
    Ok(Json(json!({ "models": models })))
}

/// One line for each setting, as in a Modelfile.
fn parameters(Preset { sampling, stop, max_tokens, window, .. }: &Preset) -> String {
    let numbers = [
        ("temperature", sampling.temperature.map(|value| value.to_string())),
        ("top_k", sampling.top_k.map(|value| value.to_string())),
        ("top_p", sampling.top_p.map(|value| value.to_string())),
        ("min_p", sampling.min_p.map(|value| value.to_string())),
        ("repeat_penalty", sampling.repeat_penalty.map(|value| value.to_string())),
        ("repeat_last_n", sampling.repeat_last_n.map(|value| (value as isize).to_string())),
        ("presence_penalty", sampling.presence_penalty.map(|value| value.to_string())),
        ("frequency_penalty", sampling.frequency_penalty.map(|value| value.to_string())),
        ("seed", sampling.seed.map(|value| value.to_string())),
        ("num_predict", max_tokens.map(|value| value.to_string())),
        ("num_ctx", window.map(|value| value.to_string())),
    ];
    let mut lines = Vec::new();
    for (name, value) in numbers {
        if let Some(value) = value {
            lines.push(format!("{name:<30} {value}"));
        }
    }
    for text in stop {
        lines.push(format!("{:<30} {text:?}", "stop"));
    }
    lines.join("\n")
}

/// The body of `/api/show`. It reads the model's header and tokenizer.
pub fn describe(catalog: &Catalog, entry: &Entry) -> tallow::Result<Value> {
    let info = catalog.info(entry)?;
    let tokenizer = catalog.tokenizer(entry)?;
    let generates = info.task == tallow::Task::Generate;
    let capabilities = [
        ("completion", generates),
        ("vision", info.vision),
        ("tools", generates && tokenizer.chat_template().is_some()),
        ("thinking", generates && tokenizer.reasons()),
        ("embedding", info.task == tallow::Task::Embed),
    ];
    let capabilities = Vec::from_iter(capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)));
    let arch_key = |key: &str| format!("{}.{key}", info.architecture);
    Ok(json!({
        "modelfile": format!("FROM {}\n", tagged(&entry.name)),
        "parameters": parameters(&entry.preset),
        "template": tokenizer.chat_template().unwrap_or_default(),
        "system": entry.preset.system.as_deref().unwrap_or_default(),
        "details": details(entry, Some(&info)),
        "model_info": {
            "general.architecture": info.architecture,
            "general.basename": entry.name,
            "general.parameter_count": info.parameters,
            arch_key("block_count"): info.layers,
            arch_key("context_length"): info.trained_window,
            arch_key("embedding_length"): info.width,
            arch_key("vocab_size"): info.vocabulary,
        },
        "capabilities": capabilities,
        "modified_at": timestamp(Some(entry.modified)),
    }))
}

pub async fn show(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>, Error> {
    let entry = app.find(&body.parse::<Named>().await?.name()?).await?;
    Ok(Json(app.with_catalog(move |catalog| describe(catalog, &entry)).await?))
}
