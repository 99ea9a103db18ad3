//! The content blocks of Anthropic's messages.

use serde::Deserialize;
use serde_json::{Map, Value};
use tallow::{Message, Role, ToolCall};

use crate::api::content::{self, ContentPart, TextOr, TurnPart};
use crate::api::failure::Failure;
use crate::api::{image, tools};

/// How far into a result's text the word "error" shows that the model can tell that it is one.
const ERROR_PREFIX_CHARS: usize = 40;

/// The fields besides `type` differ from one type to the next, and some of them in their own type too.
#[derive(Deserialize)]
pub struct Block {
    r#type: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// What a block does to the tools on offer.
pub enum ToolChange {
    Define(Value),
    Restore(String),
    Remove(String),
}

impl Block {
    pub fn of_text(text: String) -> Block {
        Block { r#type: "text".into(), fields: Map::from_iter([("text".into(), text.into())]) }
    }

    fn take(&mut self, field: &str) -> Value {
        self.fields.shift_remove(field).unwrap_or_default()
    }

    fn take_text(&mut self, field: &str) -> Option<String> {
        if let Value::String(text) = self.take(field) { Some(text) } else { None }
    }

    /// The parts that it stands for, which for a hint are none. It adds to `changes` what it does to the tools.
    pub fn into_turn_parts(mut self, changes: &mut Vec<ToolChange>) -> Result<Vec<TurnPart>, Failure> {
        let part = match &*self.r#type {
            "thinking" | "redacted_thinking" => TurnPart::Reasoning(self.take_text("thinking").unwrap_or_default()),
            "tool_use" | "server_tool_use" | "mcp_tool_use" => {
                let [id, name] = ["id", "name"].map(|field| self.take_text(field).unwrap_or_default());
                TurnPart::Call(ToolCall::new(id, name, self.take("input")))
            }
            kind if kind.ends_with("tool_result") => TurnPart::ToolResult(self.into_result()?),
            "tool_addition" | "tool_removal" => TurnPart::Content(ContentPart::Text(self.change_tools(changes))),
            "compaction" => {
                for change in Vec::<Block>::deserialize(self.take("tool_changes")).unwrap_or_default() {
                    change.change_tools(changes);
                }
                TurnPart::Content(ContentPart::Text(self.take_text("content").unwrap_or_default()))
            }
            // These record what Anthropic's own server did, and are not shown to its models either.
            "fallback" | "mcp_tool_listing" => return Ok(Vec::new()),
            _ => return Ok(self.into_content()?.into_iter().map(TurnPart::Content).collect()),
        };
        Ok(vec![part])
    }

    /// Returns what the model is told of the change.
    fn change_tools(mut self, changes: &mut Vec<ToolChange>) -> String {
        let mut tool = self.take("tool");
        let names = [&tool["name"], &tool["definition"]["name"], &tool["server_name"]];
        let name = names.into_iter().find_map(Value::as_str).unwrap_or_default().to_owned();
        if self.r#type == "tool_removal" {
            changes.push(ToolChange::Remove(name.clone()));
            return format!("The tool {name} is no longer available.");
        }
        changes.extend(tool.get_mut("definition").map(|definition| ToolChange::Define(definition.take())));
        changes.push(ToolChange::Restore(name.clone()));
        tools::availability(&name)
    }

    fn into_result(mut self) -> Result<Message, Failure> {
        let mut content = self.take("content");
        let mut parts = Vec::new();
        match TextOr::<Block>::deserialize(&content) {
            Ok(blocks) if matches!(&*self.r#type, "tool_result" | "mcp_tool_result") => {
                for block in blocks.items(Block::of_text) {
                    let kind = block.r#type.clone();
                    match block.into_content() {
                        Ok(own) => parts.extend(own.into_iter().map(Ok)),
                        Err(failure) => parts.push(content::or_placeholder(Err(failure), &kind)),
                    }
                }
            }
            _ if content.is_null() => {}
            // The result of one of Anthropic's own tools is shown as its JSON.
            _ => {
                remove_encrypted(&mut content);
                parts.push(Ok(ContentPart::Text(content.to_string())));
            }
        }
        let has_failed = self.take("is_error") == true || self.take("status") == "failed";
        let says_so = matches!(parts.first(), Some(Ok(ContentPart::Text(text))) if mentions_error(text));
        if has_failed && !says_so {
            parts.insert(0, Ok(ContentPart::Text("Error:".into())));
        }
        let mut result = content::message(Role::Tool, parts, "\n")?;
        result.call_id = self.take_text("tool_use_id").unwrap_or_default();
        Ok(result)
    }

    fn into_content(mut self) -> Result<Vec<ContentPart>, Failure> {
        let mut source = self.take("source");
        match &*self.r#type {
            "image" => {
                Ok(vec![ContentPart::Image(image::decode(source["data"].as_str().ok_or_else(image::not_inline)?)?)])
            }
            "tool_reference" => {
                let name = self.take_text("tool_name").unwrap_or_default();
                Ok(vec![ContentPart::Text(tools::availability(&name))])
            }
            "search_result" => {
                let content = self.take("content");
                self.with_headings(source, content)
            }
            "document" => match source["type"].as_str() {
                Some("text") => self.with_headings(Value::Null, source["data"].take()),
                Some("content") => self.with_headings(Value::Null, source["content"].take()),
                _ => Err(Failure::invalid("a block of type \"document\" is a PDF or a link. Send its text.")),
            },
            _ => self.take_text("text").map(|text| vec![ContentPart::Text(text)]).ok_or_else(|| {
                Failure::invalid(format!("a block of type \"{:.40}\" has no text. Send text or images.", self.r#type))
            }),
        }
    }

    /// A document's content, after its title, its address and its context.
    fn with_headings(mut self, address: Value, content: Value) -> Result<Vec<ContentPart>, Failure> {
        let headings = [self.take("title"), address, self.take("context")];
        let mut parts =
            Vec::from_iter(headings.iter().filter_map(Value::as_str).map(|text| ContentPart::Text(text.into())));
        let unreadable =
            |cause| Failure::invalid(format!("the content of a {:.40} cannot be read: {cause}.", self.r#type));
        for block in TextOr::<Block>::deserialize(content).map_err(unreadable)?.items(Block::of_text) {
            parts.extend(block.into_content()?);
        }
        Ok(parts)
    }
}

fn mentions_error(text: &str) -> bool {
    let start = format!("{text:.ERROR_PREFIX_CHARS$}");
    start.to_lowercase().contains("error")
}

/// Only Anthropic can read these fields, and they are long.
fn remove_encrypted(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !key.starts_with("encrypted_"));
            fields.values_mut().for_each(remove_encrypted);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_encrypted),
        _ => {}
    }
}
