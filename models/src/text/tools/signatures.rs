//! What reading a call needs to know of the tools.
//!
//! Calls are read on the engine's thread, and a schema can be megabytes long. So this is worked out beforehand.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{Syntax, Tool};
use crate::text::schema::{Allowance, Explorer, ROOT, Shape};

/// The types of each tool's parameters, by the names of both.
pub(super) struct Signatures(HashMap<String, HashMap<String, ParameterType>>);

/// What tells whether an argument's text is a string or JSON.
#[derive(Default)]
struct ParameterType {
    any_string: bool,
    /// The strings of its `enum` or `const`.
    words: HashSet<String>,
    null: bool,
    /// Whether it takes anything besides those.
    other: bool,
}

impl Signatures {
    pub fn new(syntax: Syntax, tools: &[Tool]) -> Signatures {
        let mut allowance = Allowance::new();
        let mut signatures = HashMap::new();
        for tool in tools {
            // The other spellings show each value's type themselves.
            let types = if syntax == Syntax::Xml { parameter_types(tool, &mut allowance) } else { HashMap::new() };
            signatures.entry(tool.name.clone()).or_insert(types);
        }
        Signatures(signatures)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_tool(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The value that an argument's text in XML stands for. Templates write Python's spelling of the constants.
    pub fn argument(&self, tool: &str, parameter: &str, text: &str) -> Value {
        let as_json = match text.trim() {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            other => serde_json::from_str(other).ok(),
        };
        let declared = self.0.get(tool).and_then(|types| types.get(parameter));
        match as_json {
            Some(value) if declared.is_none_or(|declared| declared.takes_as_json(text, &value)) => value,
            _ => text.into(),
        }
    }
}

impl ParameterType {
    fn add(&mut self, shape: Shape) {
        match shape {
            Shape::String(strings) if strings.declared => self.any_string = true,
            Shape::Constant(Value::String(word)) => _ = self.words.insert(word),
            Shape::Constant(Value::Null) => self.null = true,
            _ => self.other = true,
        }
    }

    fn takes_as_json(&self, text: &str, value: &Value) -> bool {
        if self.words.contains(text) {
            return false;
        }
        let only_words = !self.words.is_empty() && !self.other;
        self.null && value.is_null() || !self.any_string && !only_words
    }
}

/// A model that is free to call is held to no schema, so a part that cannot be understood only leaves a type unknown.
fn parameter_types(tool: &Tool, allowance: &mut Allowance) -> HashMap<String, ParameterType> {
    let mut explorer = Explorer::new(&tool.parameters, allowance);
    let mut types = HashMap::<String, ParameterType>::new();
    for whole in explorer.loose_shapes(ROOT).unwrap_or_default() {
        let Shape::Object(object) = whole else { continue };
        for property in object.properties {
            let declared = types.entry(property.name.to_owned()).or_default();
            for shape in explorer.loose_shapes(property.value).unwrap_or_default() {
                declared.add(shape);
            }
        }
    }
    types
}
