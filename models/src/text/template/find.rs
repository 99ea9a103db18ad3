//! Where a transformers folder keeps its chat template.

use std::path::Path;

use serde_json::Value;

use crate::{error::Result, source::read_text, text::tokenizer::folder::optional_json};

/// The first of `chat_template.jinja`, the entry in `tokenizer_config.json`, and a processor's `chat_template.json`.
pub fn in_folder(folder: &Path, tokenizer_config: &Value) -> Result<Option<String>> {
    let file = folder.join("chat_template.jinja");
    if file.exists() {
        return read_text(&file).map(Some);
    }
    if let Some(template) = in_config(tokenizer_config) {
        return Ok(Some(template));
    }
    let processor_config = optional_json(&folder.join("chat_template.json"))?;
    Ok(in_config(&processor_config.into()))
}

/// A config's `chat_template` is a template, or a list of named ones. From a list, chats use the one named `default`.
fn in_config(config: &Value) -> Option<String> {
    let template = match &config["chat_template"] {
        Value::Array(named) => &named.iter().find(|candidate| candidate["name"] == "default")?["template"],
        single => single,
    };
    template.as_str().map(str::to_owned)
}
