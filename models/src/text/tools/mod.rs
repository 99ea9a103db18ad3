//! Tool calling: the tools that a chat offers, each model family's format for a call, and parsing a model's output.
//!
//! | File | Its job |
//! |---|---|
//! | `formats/` | One file for each family's format |
//! | `conventions.rs` | Detecting the formats of tool calls and reasoning from a chat template |
//! | `history.rs`, `inline.rs` | Adapting earlier calls and results, and the tools' schemas, to what the template can render |
//! | `reader.rs` | Splitting streamed output into reasoning, text and tool calls |
//! | `parse.rs`, `loose_json.rs`, `signatures.rs` | The steps of parsing a call |
//! | `grammar.rs`, `values.rs`, `strings.rs`, `rules.rs` | The grammar that forces a call, or JSON that fits a schema |

mod conventions;
mod formats;
mod grammar;
mod history;
mod inline;
mod loose_json;
mod parse;
mod reader;
mod rules;
mod signatures;
mod strings;
mod values;

pub use conventions::Conventions;
pub use formats::{CallFormat, FORMATS};
pub use grammar::{AnswerGrammar, Coverage};
pub(super) use history::{adapt_history, result_as_text, with_instructions, without_tool_roles};
pub use reader::{Ending, Read, Reader};
use serde_json::{Map, Value, json};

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
    /// Whether a keyword of the schema that a forced call cannot be held to is an error. Otherwise it is left out.
    pub strict: bool,
    /// The other fields of its definition. The template gets them too.
    pub extra: Map<String, Value>,
}

impl Tool {
    /// With null for `parameters`, it takes no arguments.
    pub fn new(name: impl Into<String>, description: impl Into<String>, parameters: Value) -> Tool {
        let parameters = if parameters.is_null() { json!({"type": "object", "properties": {}}) } else { parameters };
        Tool { name: name.into(), description: description.into(), parameters, strict: false, extra: Map::new() }
    }

    /// The tool in OpenAI's shape, which is what chat templates expect.
    pub(super) fn definition(&self, format: &CallFormat) -> Value {
        let parameters =
            if format.template.inline_schemas { inline::inlined(&self.parameters) } else { self.parameters.clone() };
        let mut function = Map::new();
        function.insert("name".into(), json!(self.name));
        function.insert("description".into(), json!(self.description));
        function.insert("parameters".into(), parameters);
        for (key, value) in &self.extra {
            function.entry(key).or_insert_with(|| value.clone());
        }
        json!({"type": "function", "function": function})
    }
}

/// One call of a [`Tool`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The id by which a result refers to this call. If it is empty, results are matched by tool name and order.
    pub id: String,
    /// The tool's name.
    pub name: String,
    /// A JSON object. In a chat's history it may also be a string that holds one. A call whose arguments cannot be
    /// read as an object is rendered as plain text.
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
    /// The model decides.
    #[default]
    Auto,
    /// The model is not told of the tools.
    None,
    /// Its answer is a call, with arguments that fit the tool's schema.
    Required,
    /// Like `Required`, for the tools with these names. With one name, the answer is exactly one call.
    Named(Vec<String>),
}
