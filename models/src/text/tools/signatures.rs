//! The tools' names and parameter types, which are all that parsing a call needs to know of them.
//!
//! Calls are parsed on the engine's thread, and a schema can be megabytes long, so these are worked out beforehand.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{Tool, loose_json};
use crate::text::schema::{Explorer, ROOT, Shape, WorkBudget};

/// The type of each parameter, by the tool's name and then the parameter's.
pub(super) struct Signatures(HashMap<String, HashMap<String, ParameterType>>);

/// The values that a parameter takes, in enough detail to tell whether an argument's text is a string or JSON.
#[derive(Default)]
struct ParameterType {
    any_string: bool,
    /// The strings of its `enum` or `const`.
    string_constants: HashSet<String>,
    null: bool,
    /// Whether it takes anything besides those.
    other: bool,
}

impl Signatures {
    pub fn new(tools: &[Tool]) -> Signatures {
        let mut budget = WorkBudget::new();
        let mut signatures = HashMap::new();
        for tool in tools {
            signatures.entry(tool.name.clone()).or_insert_with(|| parameter_types(tool, &mut budget));
        }
        Signatures(signatures)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_tool(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn declares(&self, tool: &str, parameter: &str) -> bool {
        self.0.get(tool).is_some_and(|types| types.contains_key(parameter))
    }

    /// Whether the tool declares this parameter, or none at all.
    pub fn may_take(&self, tool: &str, parameter: &str) -> bool {
        self.declares(tool, parameter) || self.0.get(tool).is_none_or(HashMap::is_empty)
    }

    /// If `text` begins with the JSON of a parameter that is no string, and `closer` follows that, splits the two. A string in
    /// the JSON may have the closer in it.
    pub fn split_json<'a>(
        &self,
        tool: &str,
        parameter: &str,
        text: &'a str,
        closer: &str,
    ) -> Option<(&'a str, &'a str)> {
        if self.0.get(tool)?.get(parameter).is_some_and(|declared| declared.any_string) {
            return None;
        }
        let mut rest = text;
        loose_json::take_value(&mut rest).ok()?;
        rest = Some(rest.trim_start()).filter(|rest| rest.starts_with(closer))?;
        Some(text.split_at(text.len() - rest.len()))
    }

    /// The value that an argument's text stands for, in a format that does not quote its strings.
    pub fn argument(&self, tool: &str, parameter: &str, text: &str) -> Value {
        // A string in other quotes than JSON's is more likely text that has quotes in it.
        let as_json = loose_json::whole(text).filter(|value| !value.is_string() || text.trim_start().starts_with('"'));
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
            Shape::Constant(Value::String(constant)) => {
                self.string_constants.insert(constant);
            }
            Shape::Constant(Value::Null) => self.null = true,
            _ => self.other = true,
        }
    }

    /// Whether `text`, which parses as the JSON `value`, means that value and not a string.
    fn takes_as_json(&self, text: &str, value: &Value) -> bool {
        if self.string_constants.contains(text) {
            return false;
        }
        if self.null && value.is_null() {
            return true;
        }
        let takes_only_constants = !self.string_constants.is_empty() && !self.other;
        !self.any_string && !takes_only_constants
    }
}

/// A call that is not forced is not constrained by the schema. So a part of the schema that cannot be understood is no
/// error here, and only leaves a type unknown.
fn parameter_types(tool: &Tool, budget: &mut WorkBudget) -> HashMap<String, ParameterType> {
    let mut explorer = Explorer::new(&tool.parameters, budget);
    let mut types = HashMap::<String, ParameterType>::new();
    for root_shape in explorer.loose_shapes(ROOT).unwrap_or_default() {
        let Shape::Object(object) = root_shape else { continue };
        for property in object.properties {
            let declared = types.entry(property.name).or_default();
            for shape in explorer.loose_shapes(property.value).unwrap_or_default() {
                declared.add(shape);
            }
        }
    }
    types
}
