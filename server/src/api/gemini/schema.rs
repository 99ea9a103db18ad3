//! Converts Google's `Schema`, a variant of OpenAPI's with its own keys and type names, to a JSON schema.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

fn camel_case(key: &str) -> String {
    let mut words = key.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut chars = word.chars();
        if let Some(first) = chars.next() {
            camel.extend(first.to_uppercase());
        }
        camel.push_str(chars.as_str());
    }
    camel
}

pub fn to_json_schema(schema: &Value) -> Value {
    let Some(given) = schema.as_object() else { return schema.clone() };
    let mut fields = Map::new();
    let mut order: &[Value] = &[];
    let mut nullable = false;
    for (key, value) in given.iter().filter(|(_, value)| !value.is_null()) {
        let key = camel_case(key);
        let converted = match (key.as_str(), value) {
            ("type", Value::String(kind)) if kind != "TYPE_UNSPECIFIED" => kind.to_lowercase().into(),
            ("items", _) => to_json_schema(value),
            ("anyOf", Value::Array(choices)) => choices.iter().map(to_json_schema).collect(),
            ("properties" | "defs", Value::Object(all)) => {
                all.iter().map(|(name, inner)| (name, to_json_schema(inner))).collect()
            }
            ("ref", Value::String(path)) => path.replace("#/defs/", "#/$defs/").into(),
            // 64-bit numbers come as strings.
            (bound, Value::String(text)) if bound.starts_with("min") || bound.starts_with("max") => {
                text.parse().unwrap_or_else(|_| value.clone())
            }
            ("propertyOrdering", Value::Array(names)) => {
                order = names;
                continue;
            }
            ("nullable", _) => {
                nullable |= *value == true;
                continue;
            }
            ("example", _) | ("type", Value::String(_)) => continue,
            ("format", _) if value == "enum" => continue,
            _ => value.clone(),
        };
        let key = if matches!(&*key, "ref" | "defs") { format!("${key}") } else { key };
        fields.insert(key, converted);
    }
    if let Some(Value::Object(properties)) = fields.get_mut("properties") {
        let places = HashMap::<_, _>::from_iter(order.iter().filter_map(Value::as_str).zip(0..));
        let mut all = Vec::from_iter(std::mem::take(properties));
        all.sort_by_cached_key(|(name, _)| places.get(name.as_str()).copied().unwrap_or(usize::MAX));
        *properties = all.into_iter().collect();
    }
    if nullable { json!({ "anyOf": [fields, { "type": "null" }] }) } else { fields.into() }
}
