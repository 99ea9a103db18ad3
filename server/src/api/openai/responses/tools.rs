//! Converts the kinds of tool that `/v1/responses` has to plain functions, and maps their calls back.

use std::collections::HashMap;

use serde_json::{Value, json};
use tallow::{Tool, ToolCall};

use crate::api::failure::Failure;
use crate::api::tools::{describe_ignored, full_name, tool};

/// A namespace's name is copied into each of its tools, so its length is limited.
const MAX_NAMESPACE_BYTES: usize = 128;

/// A tool as the client declared it.
#[derive(Clone, Default)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    /// A `custom` tool takes free text. The model sees a function with one string, `input`.
    pub custom: bool,
}

#[derive(Clone, Default)]
pub struct Origins {
    /// The origin of each tool, by the name that the model sees.
    by_name: HashMap<String, Origin>,
    /// The tools that were left out.
    pub ignored: Vec<String>,
}

impl Origins {
    /// Converts tool definitions to functions, and records their origins. Tools that the server itself would have to
    /// run, such as a web search, are left out.
    pub fn read(&mut self, definitions: &[Value], namespace: Option<&str>) -> Result<Vec<Tool>, Failure> {
        let mut tools = Vec::new();
        if namespace.is_some_and(|name| name.len() > MAX_NAMESPACE_BYTES) {
            return Err(Failure::invalid(format!("a namespace's name is longer than {MAX_NAMESPACE_BYTES} bytes.")));
        }
        for definition in definitions {
            let mut function = match definition["type"].as_str() {
                Some("function" | "custom") => tool(definition.clone(), "parameters")?,
                Some("namespace") => {
                    let inner = definition["tools"].as_array().map_or(&[][..], Vec::as_slice);
                    tools.extend(self.read(inner, definition["name"].as_str())?);
                    continue;
                }
                other => {
                    self.ignored.push(describe_ignored(other.unwrap_or_default()));
                    continue;
                }
            };
            let custom = definition["type"] == "custom";
            if custom {
                let grammar = function
                    .extra
                    .shift_remove("format")
                    .and_then(|format| Some(format["definition"].as_str()?.to_owned()));
                let description =
                    grammar.map_or("Free text.".into(), |grammar| format!("Text in this grammar:\n{grammar}"));
                let input = json!({ "type": "string", "description": description });
                function.parameters =
                    json!({ "type": "object", "properties": { "input": input }, "required": ["input"] });
            }
            let origin = Origin { name: function.name, namespace: namespace.map(str::to_owned), custom };
            function.name = full_name(namespace, &origin.name);
            // A search for tools may find one that is on offer already.
            if self.by_name.insert(function.name.clone(), origin).is_none() {
                tools.push(function);
            }
        }
        Ok(tools)
    }

    pub fn of(&self, call: &ToolCall) -> Origin {
        self.by_name.get(&call.name).cloned().unwrap_or_else(|| Origin { name: call.name.clone(), ..Origin::default() })
    }
}
