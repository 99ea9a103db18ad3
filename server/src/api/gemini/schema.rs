//! Google's `Schema`, which is OpenAPI's with its own spellings, as a JSON schema.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

fn camel_case(key: &str) -> String {
    let capital =
        |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect::<String>();
    key.split('_').enumerate().map(|(index, word)| if index == 0 { word.to_owned() } else { capital(word) }).collect()
}

pub fn to_json_schema(schema: &Value) -> Value {
    let Some(given) = schema.as_object() else { return schema.clone() };
    let (mut fields, mut order, mut nullable) = (Map::new(), &Vec::new(), false);
    for (key, value) in given.iter().filter(|field| !field.1.is_null()) {
        let key = camel_case(key);
        let converted = match (key.as_str(), value) {
            ("type", Value::String(kind)) if kind != "TYPE_UNSPECIFIED" => kind.to_lowercase().into(),
            ("items", _) => to_json_schema(value),
            ("anyOf", Value::Array(choices)) => choices.iter().map(to_json_schema).collect(),
            ("properties" | "defs", Value::Object(all)) => {
                all.iter().map(|(name, own)| (name, to_json_schema(own))).collect()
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
            ("nullable" | "example", _) | ("type", Value::String(_)) => {
                nullable |= key == "nullable" && *value == true;
                continue;
            }
            ("format", _) if value == "enum" => continue,
            _ => value.clone(),
        };
        fields.insert(if matches!(&*key, "ref" | "defs") { format!("${key}") } else { key }, converted);
    }
    if let Some(Value::Object(properties)) = fields.get_mut("properties") {
        let places = HashMap::<_, _>::from_iter(order.iter().filter_map(Value::as_str).zip(0..));
        let mut all = Vec::from_iter(std::mem::take(properties));
        all.sort_by_cached_key(|(name, _)| places.get(name.as_str()).copied().unwrap_or(usize::MAX));
        *properties = all.into_iter().collect();
    }
    if nullable { json!({ "anyOf": [fields, { "type": "null" }] }) } else { fields.into() }
}
