//! vLLM's fields for structured output: `structured_outputs`, and the older `guided_*`.

use serde::Deserialize;
use serde_json::Value;
use tallow::Format;

use crate::api::tools;

/// The fields may have any type, because release 0.1.0 ignored them, and answered whatever they held.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GuidedFields {
    structured_outputs: Value,
    guided_json: Value,
    guided_regex: Value,
    guided_choice: Value,
    guided_grammar: Value,
}

/// The pattern that matches exactly this text.
fn literally(text: &str) -> String {
    text.chars().map(|char| format!("\\x{{{:x}}}", u32::from(char))).collect()
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl GuidedFields {
    pub fn format(&self) -> Option<Format> {
        let given = |name: &str, older: &Value| {
            let is_empty =
                |value: &Value| value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty);
            [&self.structured_outputs[name], older].into_iter().find(|value| !is_empty(value)).cloned()
        };
        if let Some(schema) = given("json", &self.guided_json) {
            let parsed = schema.as_str().and_then(|text| serde_json::from_str(text).ok());
            return Some(Format::Json(parsed.unwrap_or(schema)));
        }
        if let Some(pattern) = given("regex", &self.guided_regex) {
            return Some(Format::Regex(as_text(&pattern)));
        }
        if let Some(choices) = given("choice", &self.guided_choice) {
            let choices = choices.as_array().map_or(std::slice::from_ref(&choices), Vec::as_slice);
            let patterns = Vec::from_iter(choices.iter().map(|choice| literally(&as_text(choice))));
            return Some(Format::Regex(patterns.join("|")));
        }
        if let Some(grammar) = given("grammar", &self.guided_grammar) {
            return Some(Format::Grammar(as_text(&grammar)));
        }
        (self.structured_outputs["json_object"] == true).then(tools::any_object)
    }
}
