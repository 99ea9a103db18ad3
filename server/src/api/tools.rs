//! Parses the fields for tools, structured output and reasoning that several dialects share.

use std::collections::HashSet;

use serde_json::{Value, json};
use tallow::{Chat, Format, Tool, ToolCall, ToolChoice};

use super::failure::Failure;

/// Keys of a tool definition that are meant for the server, and so are kept out of the prompt.
const SERVER_ONLY_KEYS: [&str; 5] = ["type", "strict", "cache_control", "defer_loading", "eager_input_streaming"];

/// Parses a function's definition, whose schema is under `schema_key`.
pub fn tool(definition: Value, schema_key: &str) -> Result<Tool, Failure> {
    let Value::Object(mut fields) = definition else { return Err(Failure::invalid("a tool is not an object.")) };
    let [name, description, schema] =
        ["name", "description", schema_key].map(|key| fields.shift_remove(key).unwrap_or_default());
    let name = name.as_str().filter(|name| !name.is_empty()).ok_or_else(|| Failure::invalid("a tool has no name."))?;
    if !schema.is_null() && !schema.is_object() {
        return Err(Failure::invalid(format!("the {schema_key} of tool \"{name:.60}\" is not a JSON schema.")));
    }
    let mut tool = Tool::new(name, description.as_str().unwrap_or_default(), schema);
    tool.strict = fields.get("strict").is_some_and(|strict| *strict == true);
    fields.retain(|key, value| !value.is_null() && !SERVER_ONLY_KEYS.contains(&key.as_str()));
    tool.extra = fields;
    Ok(tool)
}

/// Parses OpenAI's and Ollama's `tools`, in which each definition is under `function`.
pub fn functions(tools: Option<Vec<Value>>) -> Result<Vec<Tool>, Failure> {
    let unwrap = |mut entry: Value| match entry.get_mut("function") {
        Some(function) => tool(function.take(), "parameters"),
        None => Err(Failure::invalid("a tool has no `function`. This route runs function tools only.")),
    };
    tools.into_iter().flatten().map(unwrap).collect()
}

/// Parses the `tool_calls` of an OpenAI or Ollama message.
pub fn calls(given: Option<Vec<Value>>) -> Vec<ToolCall> {
    let parse = |call: Value| {
        let id = call["id"].as_str().unwrap_or_default();
        if let Some(name) = call["custom"]["name"].as_str() {
            return ToolCall::new(id, name, json!({ "input": call["custom"]["input"] }));
        }
        let name = call["function"]["name"].as_str().unwrap_or_default();
        ToolCall::new(id, name, call["function"]["arguments"].clone())
    };
    given.into_iter().flatten().map(parse).collect()
}

/// The name in an object that refers to a tool. Within a `namespace`, it is the one that the model sees.
fn name_in(reference: &Value) -> Option<String> {
    let name = reference["name"].as_str().or(reference["function"]["name"].as_str())?;
    Some(full_name(reference["namespace"].as_str(), name))
}

pub fn full_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.to_owned(), |namespace| format!("{namespace}__{name}"))
}

/// Applies OpenAI's and Anthropic's `tool_choice` to a chat that has its tools.
pub fn choose(chat: &mut Chat, given: Option<&Value>) -> Result<(), Failure> {
    let Some(mut given) = given else { return Ok(()) };
    if given["type"] == "allowed_tools" {
        let allowed = given.get("allowed_tools").unwrap_or(given);
        let names: HashSet<_> = allowed["tools"].as_array().into_iter().flatten().filter_map(name_in).collect();
        chat.tools.retain(|tool| names.contains(&tool.name));
        given = &allowed["mode"];
    }
    chat.tool_choice = choice(given)?;
    Ok(())
}

/// A mode such as `auto`, or an object with a mode or a function's name.
fn choice(given: &Value) -> Result<ToolChoice, Failure> {
    let name = name_in(given);
    let mode = given.as_str().or(given["type"].as_str());
    match (name, mode) {
        (Some(name), _) => Ok(ToolChoice::Named(vec![name])),
        (_, Some("auto")) => Ok(ToolChoice::Auto),
        (_, Some("none")) => Ok(ToolChoice::None),
        (_, Some("required" | "any")) => Ok(ToolChoice::Required),
        _ => Err(Failure::invalid("tool_choice cannot be read. Give auto, none, required, or one function's name.")),
    }
}

/// The format of JSON mode, which allows any JSON object.
pub fn any_object() -> Format {
    Format::Json(json!({ "type": "object" }))
}

/// Parses OpenAI's and Anthropic's structured output format: an object with a `type`, and maybe a schema.
pub fn format(given: &Value) -> Result<Option<Format>, Failure> {
    let schema = [&given["json_schema"]["schema"], &given["schema"]].into_iter().find(|schema| !schema.is_null());
    match (given["type"].as_str(), schema) {
        (Some("text"), _) => Ok(None),
        (None, None) if given.is_null() || given == &json!({}) => Ok(None),
        (Some("json_object" | "json_schema"), Some(schema)) => Ok(Some(Format::Json(schema.clone()))),
        (Some("json_object"), None) => Ok(Some(any_object())),
        _ => Err(Failure::invalid("the format cannot be read. Give text, json_object, or json_schema with a schema.")),
    }
}

/// Whether such a format has `strict: true`.
pub fn is_strict(given: &Value) -> bool {
    given["strict"] == true || given["json_schema"]["strict"] == true
}

/// How a tool that Tallow cannot offer, such as a web search, is named in the log and a header.
pub fn describe_ignored(kind: &str) -> String {
    format!("the tool {kind:.40}")
}

/// What the model is told where a client makes a tool known.
pub fn availability(name: &str) -> String {
    format!("The tool {name} is available.")
}

/// Tells the template whether and how hard to think. `asked` is true, false, or an effort such as `low` or `none`.
pub fn think(chat: &mut Chat, asked: &Value) {
    if let Some(effort) = asked.as_str() {
        chat.variables.insert("reasoning_effort".into(), effort.to_lowercase().into());
    }
    if let Some(on) = asked.as_bool().or(asked.as_str().map(|effort| effort != "none")) {
        chat.variables.insert("enable_thinking".into(), on.into());
    }
}
