//! `/api/show`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};
use tallow::ollama::Directives;
use tallow::{Catalog, Entry, Tokenizer};

use super::models::details;
use super::{Error, Named, timestamp};
use crate::api::App;
use crate::api::body::Body;

/// Editors such as Continue send a suffix only to a model whose template has the word `.Suffix`.
const INFILL_COMMENT: &str = "{# This model also fills in the middle, between a .Prompt and a .Suffix. #}";

/// One line for each parameter, and for each stop string, as in a Modelfile.
fn parameters(directives: &Directives) -> String {
    let lines = Vec::from_iter(directives.parameter_lines().map(|(name, value)| format!("{name:<30} {value}")));
    lines.join("\n")
}

/// The Modelfile's template, or else the model's own.
fn template(entry: &Entry, tokenizer: &Tokenizer) -> String {
    if let Some(template) = &entry.preset.template {
        return template.clone();
    }
    let comment = if tokenizer.can_infill() { INFILL_COMMENT } else { "" };
    format!("{comment}{}", tokenizer.chat_template().unwrap_or_default())
}

/// The body of `/api/show`. It reads the model's header and tokenizer.
pub fn describe(catalog: &Catalog, entry: &Entry) -> tallow::Result<Value> {
    let info = catalog.info(entry)?;
    let tokenizer = catalog.tokenizer(entry)?;
    let generates = info.task == tallow::Task::Generate;
    let directives = &entry.directives;
    let has_template = tokenizer.chat_template().is_some() || entry.preset.template.is_some();
    let capabilities = [
        ("completion", generates),
        ("vision", info.vision),
        ("tools", generates && has_template),
        ("insert", generates && (tokenizer.can_infill() || directives.takes_suffix())),
        ("thinking", generates && tokenizer.reasons()),
        ("embedding", info.task == tallow::Task::Embed),
    ];
    let capabilities = Vec::from_iter(capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)));
    let arch_key = |key: &str| format!("{}.{key}", info.architecture);
    Ok(json!({
        "modelfile": entry.modelfile().to_string(),
        "parameters": parameters(directives),
        "template": template(entry, &tokenizer),
        "messages": directives.messages,
        "license": directives.licenses.join("\n"),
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
