//! Messages and tools with the fields of Ollama's structs.
//!
//! In Go a struct has other names and another order in JSON than in a template, and some print as JSON. A `gotmpl` value
//! has no such types, so those forms are kept beside the values, by their addresses.

use std::collections::HashMap;
use std::sync::Arc;

use gotmpl::Value;
use serde_json::{Map, Value as Json, json};

use crate::text::{Message, ToolCall};

pub fn text(text: &str) -> Value {
    Value::String(text.into())
}

pub fn record<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    Value::Map(Arc::new(fields.into_iter().map(|(name, value)| (name.into(), value)).collect()))
}

fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => number.as_i64().map_or(Value::Float(number.as_f64().unwrap_or_default()), Value::Int),
        Json::String(string) => text(string),
        Json::Array(items) => Value::List(items.iter().map(from_json).collect()),
        Json::Object(fields) => record(fields.iter().map(|(name, field)| (name.as_str(), from_json(field)))),
    }
}

/// A value that Go holds without a type, and so writes with its keys sorted.
fn untyped(json: &Json) -> Json {
    let mut sorted = json.clone();
    sorted.sort_all_objects();
    sorted
}

/// A struct's JSON. `optional` fields are left out where they are empty, as with `omitempty`.
fn object<const N: usize>(fields: [(&str, Json); N], optional: impl Fn(&str) -> bool) -> Json {
    let is_empty = |field: &Json| field.is_null() || *field == "" || *field == json!([]);
    let kept = fields.into_iter().filter(|(name, field)| !(optional(name) && is_empty(field)));
    Json::Object(kept.map(|(name, field)| (name.to_owned(), field)).collect())
}

/// Go's JSON is safe inside HTML.
fn encode(json: &Json) -> String {
    let mut encoded = String::new();
    for character in json.to_string().chars() {
        match character {
            '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => encoded += &format!("\\u{:04x}", u32::from(character)),
            _ => encoded.push(character),
        }
    }
    encoded
}

fn address(value: &Value) -> Option<usize> {
    match value {
        Value::List(items) => Some(Arc::as_ptr(items).addr()),
        Value::Map(fields) => Some(Arc::as_ptr(fields).addr()),
        _ => None,
    }
}

/// A list or map whose JSON is not that of its own items.
struct Typed {
    /// It is kept, so that no other value gets its address.
    _value: Value,
    json: Json,
    /// What it prints as, unless that is its JSON.
    printed: Option<String>,
}

#[derive(Default)]
pub struct Values {
    typed: HashMap<usize, Typed>,
}

impl Values {
    fn with_json(&mut self, value: Value, json: Json) -> Value {
        self.with_forms(value, json, None)
    }

    fn with_forms(&mut self, value: Value, json: Json, printed: Option<String>) -> Value {
        if let Some(address) = address(&value) {
            self.typed.insert(address, Typed { _value: value.clone(), json, printed });
        }
        value
    }

    fn typed(&self, value: &Value) -> Option<&Typed> {
        self.typed.get(&address(value)?)
    }

    fn to_json(&self, value: &Value) -> Json {
        match (self.typed(value), value) {
            (Some(typed), _) => typed.json.clone(),
            (_, Value::Bool(flag)) => json!(flag),
            (_, Value::Int(number)) => json!(number),
            (_, Value::Float(number)) => json!(number),
            (_, Value::String(text)) => json!(**text),
            (_, Value::List(items)) => items.iter().map(|item| self.to_json(item)).collect(),
            (_, Value::Map(fields)) => fields.iter().map(|(name, field)| (&**name, self.to_json(field))).collect(),
            _ => Json::Null,
        }
    }

    pub fn json(&self, value: &Value) -> String {
        encode(&self.to_json(value))
    }

    pub fn printed(&self, value: &Value) -> String {
        match self.typed(value) {
            Some(typed) => typed.printed.clone().unwrap_or_else(|| encode(&typed.json)),
            None => value.to_string(),
        }
    }

    pub fn messages(&mut self, messages: &[Message]) -> Value {
        Value::List(messages.iter().map(|message| self.message(message)).collect())
    }

    fn message(&mut self, message: &Message) -> Value {
        let calls = (0..).zip(&message.calls).map(|(index, call)| self.call(index, call)).collect();
        record([
            ("Role", text(message.role.as_str())),
            ("Content", text(&message.content)),
            ("Thinking", text(&message.reasoning)),
            ("ToolCalls", Value::List(calls)),
            ("ToolName", text(&message.tool_name)),
            ("ToolCallID", text(&message.call_id)),
        ])
    }

    fn call(&mut self, index: i64, call: &ToolCall) -> Value {
        let arguments = self.with_json(from_json(&call.arguments), untyped(&call.arguments));
        let function = record([("Index", Value::Int(index)), ("Name", text(&call.name)), ("Arguments", arguments)]);
        record([("ID", text(&call.id)), ("Function", function)])
    }

    /// `definitions` is a list in OpenAI's shape.
    pub fn tools(&mut self, definitions: Option<&Json>) -> Value {
        let Some(Json::Array(definitions)) = definitions else { return Value::List([].into()) };
        let tools = Value::List(definitions.iter().map(|definition| self.tool(&definition["function"])).collect());
        let json = self.to_json(&tools);
        self.with_json(tools, json)
    }

    /// Ollama's templates print a tool's function and its parameters to get their JSON, so they print as that.
    fn tool(&mut self, definition: &Json) -> Value {
        let parameters = self.parameters(&definition["parameters"]);
        let [name, description] = ["name", "description"].map(|key| &definition[key]);
        let json = json!({ "name": name, "description": description, "parameters": self.to_json(&parameters) });
        let function = [("Name", from_json(name)), ("Description", from_json(description)), ("Parameters", parameters)];
        let function = self.with_json(record(function), json.clone());
        let tool = record([("Type", text("function")), ("Function", function)]);
        self.with_json(tool, json!({ "type": "function", "function": json }))
    }

    fn parameters(&mut self, schema: &Json) -> Value {
        let kind = schema["type"].as_str().unwrap_or_default();
        let properties = self.properties(&schema["properties"], true);
        let json = [
            ("type", json!(kind)),
            ("$defs", untyped(&schema["$defs"])),
            ("items", untyped(&schema["items"])),
            ("required", schema["required"].clone()),
            ("properties", self.to_json(&properties)),
        ];
        let fields = [
            ("Type", text(kind)),
            ("Defs", from_json(&schema["$defs"])),
            ("Items", from_json(&schema["items"])),
            ("Required", list(&schema["required"])),
            ("Properties", properties),
        ];
        self.with_json(record(fields), object(json, |name| !matches!(name, "type" | "properties")))
    }

    /// A tool's own properties are a Go map, and so are `sorted`. Those of a property keep their order.
    fn properties(&mut self, schemas: &Json, sorted: bool) -> Value {
        let Json::Object(schemas) = schemas else { return Value::Nil };
        let properties = Vec::from_iter(schemas.iter().map(|(name, schema)| (name.as_str(), self.property(schema))));
        let mut json =
            Map::from_iter(properties.iter().map(|(name, property)| (name.to_string(), self.to_json(property))));
        if sorted {
            json.sort_keys();
        }
        self.with_json(record(properties), json.into())
    }

    fn property(&mut self, schema: &Json) -> Value {
        let options = schema["anyOf"].as_array().into_iter().flatten();
        let options = Value::List(options.map(|option| self.property(option)).collect());
        let kind = self.kind(&schema["type"]);
        let properties = self.properties(&schema["properties"], false);
        let json = [
            ("anyOf", self.to_json(&options)),
            ("type", self.to_json(&kind)),
            ("items", untyped(&schema["items"])),
            ("description", schema["description"].clone()),
            ("enum", untyped(&schema["enum"])),
            ("properties", self.to_json(&properties)),
            ("required", schema["required"].clone()),
        ];
        let fields = [
            ("AnyOf", options),
            ("Type", kind),
            ("Items", from_json(&schema["items"])),
            ("Description", text(schema["description"].as_str().unwrap_or_default())),
            ("Enum", list(&schema["enum"])),
            ("Properties", properties),
            ("Required", list(&schema["required"])),
        ];
        self.with_json(record(fields), object(json, |_| true))
    }

    /// A property's type is a list, which with one item is written as that item.
    fn kind(&mut self, kind: &Json) -> Value {
        let names = if kind.is_string() { list(&json!([kind])) } else { list(kind) };
        match &names {
            Value::List(items) if items.len() > 1 => names,
            _ => {
                let only = kind.as_str().or(kind[0].as_str());
                self.with_forms(names, json!(only), Some(only.unwrap_or_default().to_owned()))
            }
        }
    }
}

/// A Go slice, which is empty where the JSON has none.
fn list(json: &Json) -> Value {
    if json.is_array() { from_json(json) } else { Value::List([].into()) }
}

/// Ollama's `toTypeScriptType`, for a property.
pub fn typescript_type(property: &Value) -> String {
    let items = |field| match property.field(field) {
        Some(Value::List(items)) => &items[..],
        _ => &[],
    };
    let of_name = |name: &Value| match name.as_str().unwrap_or_default() {
        "integer" | "number" => "number".to_owned(),
        "array" => "any[]".to_owned(),
        "object" => "Record<string, any>".to_owned(),
        same @ ("string" | "boolean" | "null") => same.to_owned(),
        _ => "any".to_owned(),
    };
    let union = match (items("AnyOf"), items("Type")) {
        ([], []) => return "any".to_owned(),
        ([], names) => Vec::from_iter(names.iter().map(of_name)),
        (options, _) => Vec::from_iter(options.iter().map(typescript_type)),
    };
    union.join(" | ")
}
