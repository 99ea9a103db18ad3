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
    Ok(app.browse(list).await?)
}

pub async fn running(State(app): State<Arc<App>>) -> Result<Json<Value>, Error> {
    let models = app.catalog()?.loaded().into_iter().map(|Loaded { entry, model, expires, .. }| {
        let (mut listed, plan, now) = (listed(&entry, Some(model.info())), model.plan(), model.snapshot());
        let pages = (now.pages_used + now.pages_cached) as u64 * plan.page_bytes;
        listed["size"] = (plan.weights_bytes + plan.arena_bytes + pages).into();
        listed["size_vram"] =
            if matches!(plan.device, tallow::Device::Cuda(_)) { listed["size"].clone() } else { 0.into() };
        listed["expires_at"] = timestamp(expires).into();
        listed["context_length"] = model.window().into();
        listed
    });
    Ok(Json(json!({ "models": Vec::from_iter(models) })))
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
    let all = numbers.into_iter().chain(stop.iter().map(|text| ("stop", Some(format!("{text:?}")))));
    Vec::from_iter(all.filter_map(|(name, value)| Some(format!("{name:<30} {}", value?)))).join("\n")
}

/// The body of `/api/show`. It reads the model's header and tokenizer.
pub fn describe(catalog: &Catalog, entry: &Entry) -> tallow::Result<Value> {
    let (info, tokenizer) = (catalog.info(entry)?, catalog.tokenizer(entry)?);
    let generates = info.task == tallow::Task::Generate;
    let capabilities = [
        ("completion", generates),
        ("vision", info.vision),
        ("tools", generates && tokenizer.chat_template().is_some()),
        ("thinking", generates && tokenizer.reasons()),
        ("embedding", info.task == tallow::Task::Embed),
    ];
    let own = |key: &str| format!("{}.{key}", info.architecture);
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
            own("block_count"): info.layers,
            own("context_length"): info.trained_window,
            own("embedding_length"): info.width,
            own("vocab_size"): info.vocabulary,
        },
        "capabilities": Vec::from_iter(capabilities.into_iter().filter(|own| own.1).map(|own| own.0)),
        "modified_at": timestamp(Some(entry.modified)),
    }))
}

pub async fn show(State(app): State<Arc<App>>, body: Body) -> Result<Json<Value>, Error> {
    let entry = app.find(&body.parse::<Named>().await?.name()?).await?;
    Ok(Json(app.browse(move |catalog| describe(catalog, &entry)).await?))
}
