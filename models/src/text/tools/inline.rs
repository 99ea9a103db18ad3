//! Rewrites a schema for templates that write it in a notation of their own, and so would show nothing of a `$ref` or of
//! an `anyOf` with null.

use serde_json::{Map, Value, json};

/// References can double a schema's size at each level, so at most this many bytes are copied for them.
const MAX_COPIED_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 32;

pub(super) fn inlined(schema: &Value) -> Value {
    Inliner { root: schema, open: vec!["#"], bytes_left: MAX_COPIED_BYTES }.schema(schema, 0)
}

struct Inliner<'a> {
    root: &'a Value,
    /// The references that are being replaced. A recursive one is shown only by its type.
    open: Vec<&'a str>,
    bytes_left: usize,
}

impl<'a> Inliner<'a> {
    fn schema(&mut self, schema: &'a Value, depth: usize) -> Value {
        let Some(keywords) = schema.as_object().filter(|_| depth < MAX_DEPTH) else { return schema.clone() };
        let mut own = Map::new();
        // What a reference or a lone branch says counts only where the schema itself says nothing.
        let mut inherited = Value::Null;
        for (keyword, value) in keywords {
            let rewritten = match (keyword.as_str(), value) {
                ("$defs" | "definitions", _) => continue,
                ("$ref", Value::String(reference)) => {
                    inherited = self.target(reference, depth);
                    continue;
                }
                ("anyOf" | "oneOf" | "allOf", Value::Array(branches)) => {
                    let others = Vec::from_iter(branches.iter().filter(|branch| branch["type"] != "null"));
                    if let [only] = others[..] {
                        inherited = self.schema(only, depth + 1);
                        if branches.len() > 1 {
                            own.insert("nullable".into(), true.into());
                        }
                        continue;
                    }
                    branches.iter().map(|branch| self.schema(branch, depth + 1)).collect()
                }
                ("type", Value::Array(names)) if names.len() == 2 && names.contains(&json!("null")) => {
                    own.insert("nullable".into(), true.into());
                    names[usize::from(names[0] == "null")].clone()
                }
                ("properties", Value::Object(properties)) => {
                    properties.iter().map(|(name, property)| (name, self.schema(property, depth + 1))).collect()
                }
                ("items" | "additionalProperties", _) => self.schema(value, depth + 1),
                _ => value.clone(),
            };
            own.insert(keyword.clone(), rewritten);
        }
        let Value::Object(mut all) = inherited else { return own.into() };
        all.extend(own);
        all.into()
    }

    fn target(&mut self, reference: &'a str, depth: usize) -> Value {
        let Some(target) = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer)) else {
            return Value::Null;
        };
        if self.bytes_left == 0 || self.open.contains(&reference) {
            return json!({"type": target["type"].as_str().unwrap_or("object")});
        }
        self.bytes_left = self.bytes_left.saturating_sub(target.to_string().len());
        self.open.push(reference);
        let inlined = self.schema(target, depth + 1);
        self.open.pop();
        inlined
    }
}
