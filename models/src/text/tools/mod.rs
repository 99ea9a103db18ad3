//! Tools: what a chat offers, how each family of models spells a call, and how its answer is read.

mod grammar;
mod history;
mod parse;
mod reader;
mod rules;
mod signatures;
mod syntax;
mod values;

pub use grammar::AnswerGrammar;
pub(super) use history::fit;
pub use reader::{Read, Reader};
use serde_json::{Map, Value, json};
pub use syntax::{Conventions, Syntax};

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tool {
    /// What the model calls it by.
    pub name: String,
    /// What it does, for the model to read.
    pub description: String,
    /// The JSON schema of its arguments, which are an object.
    pub parameters: Value,
    /// Whatever else its definition says. The template gets that too.
    pub extra: Map<String, Value>,
}

impl Tool {
    /// With null for `parameters`, it takes no arguments.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Tool {
        let parameters = if parameters.is_null() { json!({"type": "object", "properties": {}}) } else { parameters };
        Tool { name: name.into(), description: description.into(), parameters, extra: Map::new() }
    }

    /// As templates take it.
    pub(super) fn definition(&self) -> Value {
        let own = [("name", json!(self.name)), ("description", json!(self.description))];
        let own = own.into_iter().chain([("parameters", self.parameters.clone())]);
        let mut function = Map::from_iter(own.map(|(key, value)| (key.to_owned(), value)));
        self.extra.iter().for_each(|(key, value)| _ = function.entry(key).or_insert_with(|| value.clone()));
        json!({"type": "function", "function": function})
    }
}

/// One call of a [`Tool`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// What its result refers to it by. Where it is empty, results go by name and order.
    pub id: String,
    /// The tool.
    pub name: String,
    /// An object. In a chat's history it may also be a string with the JSON of one; any other call stays text.
    pub arguments: Value,
}

impl ToolCall {
    /// A call for a chat's history.
    pub fn new(id: impl Into<String>, name: impl Into<String>, arguments: Value) -> ToolCall {
        ToolCall { id: id.into(), name: name.into(), arguments }
    }
}

/// Whether the model calls a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// As it sees fit.
    #[default]
    Auto,
    /// It is not told of the tools.
    None,
    /// Its answer is a call, with arguments that fit the tool's schema.
    Required,
    /// Like `Required`, for the tools with these names. With one name, the answer is exactly one call.
    Named(Vec<String>),
}
