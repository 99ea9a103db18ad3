//! A Go template, as in a Modelfile's TEMPLATE, run as Ollama runs it.
//!
//! The `gotmpl` crate parses and executes it. What Ollama adds to Go is here:
//!
//! - A template that uses `.Messages` runs once, over the whole conversation.
//! - Any other runs once for each exchange of `.System`, `.Prompt` and `.Response`. The last run ends at `.Response`.
//!
//! | File | Its job |
//! |---|---|
//! | `blocks.rs` | Checking that blocks are closed |
//! | `tree.rs` | Reading and changing the syntax tree |
//! | `values.rs` | Messages and tools as the template sees them, and how they print |
//! | `run.rs` | Ollama's functions, and the bound on a template's work |
//! | `choice.rs` | Choosing between this and a model's Jinja template |

mod blocks;
mod choice;
mod run;
#[cfg(test)]
mod tests;
mod tree;
mod values;

use std::collections::BTreeSet;

use gotmpl::Value;
use gotmpl::parse::{DefineNode, Expr, ListNode, Parser};
use run::Runner;
use values::Values;

use super::{RenderError, Variables, fuel};
use crate::error::Error;
use crate::text::{Message, Role};

/// The parser limits how deep blocks nest, but recurses for each `else if` of a chain too, and does not count those.
const MAX_ELSES: usize = 256;

/// A parsed Go template.
pub struct GoTemplate {
    source: String,
    root: ListNode,
    defines: Vec<DefineNode>,
    /// The fields and variables that it names, in lower case.
    names: BTreeSet<String>,
}

/// One run of a template that has no `.Messages`.
#[derive(Default)]
struct Exchange {
    system: String,
    prompt: String,
    response: String,
}

impl GoTemplate {
    /// An error has the line that does not parse.
    pub fn parse(source: &str) -> crate::Result<GoTemplate> {
        let invalid = |cause: String| Error::Template(format!("the Go template cannot be read: {cause}. Correct it."));
        if source.matches("else").count() > MAX_ELSES {
            return Err(invalid(format!("it has the word else more than {MAX_ELSES} times")));
        }
        let parsed = Parser::new(source, "{{", "}}").and_then(Parser::parse);
        let (mut root, mut defines) = parsed.map_err(|cause| invalid(run::describe(&cause)))?;
        blocks::check(source).map_err(invalid)?;
        let mut names = BTreeSet::new();
        let mut unknown = None;
        for list in defines.iter_mut().map(|define| &mut define.body).chain([&mut root]) {
            tree::for_each_expression(list, &mut |expression| match expression {
                Expr::Field(_, fields) | Expr::Variable(_, _, fields) => {
                    names.extend(fields.iter().map(|field| field.to_lowercase()));
                }
                Expr::Identifier(place, name) if !run::is_function(name) => {
                    unknown.get_or_insert(format!("line {}: there is no function {name:.40}", place.line));
                }
                _ => {}
            });
        }
        if let Some(cause) = unknown {
            return Err(invalid(cause));
        }
        let mut template = GoTemplate { source: source.to_owned(), root, defines, names };
        if !template.uses("messages") && !template.uses("response") {
            template.root.nodes.push(tree::print_field("Response"));
        }
        Ok(template)
    }

    fn uses(&self, lowercase_name: &str) -> bool {
        self.names.contains(lowercase_name)
    }

    /// Whether it has a form for fill-in-the-middle.
    pub fn takes_suffix(&self) -> bool {
        self.uses("suffix")
    }

    /// The prompt for a conversation. Each image becomes `image_marker`.
    pub(in crate::text) fn render(
        &self,
        messages: &[Message],
        variables: &Variables,
        image_marker: &str,
    ) -> Result<String, RenderError> {
        let fuel = fuel(messages, variables);
        let messages = collate(messages, image_marker);
        let mut values = Values::default();
        if self.uses("messages") {
            let system = messages.iter().filter(|message| message.role == Role::System);
            let system = Vec::from_iter(system.map(|message| message.content.as_str())).join("\n\n");
            let fields = [
                ("System", values::text(&system)),
                ("Messages", values.messages(&messages)),
                ("Tools", values.tools(variables.get("tools"))),
                ("Response", values::text("")),
            ];
            let mut runner = Runner::new(self, values, fuel);
            runner.run(run::WHOLE, &context(fields, variables))?;
            return Ok(runner.finish());
        }
        let mut runner = Runner::new(self, values, fuel);
        let exchanges = exchanges(messages);
        for (index, Exchange { system, prompt, response }) in exchanges.iter().enumerate() {
            let fields = [("System", system), ("Prompt", prompt), ("Response", response)];
            let part = if index + 1 == exchanges.len() { run::UP_TO_RESPONSE } else { run::WHOLE };
            runner.run(part, &context(fields.map(|(name, text)| (name, values::text(text))), variables))?;
        }
        Ok(runner.finish())
    }

    /// The prompt for the text between `prefix` and `suffix`.
    pub(in crate::text) fn render_infill(&self, prefix: &str, suffix: &str) -> Result<String, RenderError> {
        let fields = [("Prompt", prefix), ("Suffix", suffix), ("Response", "")];
        let fuel = fuel(&[Message::user(prefix), Message::user(suffix)], &Variables::new());
        let mut runner = Runner::new(self, Values::default(), fuel);
        runner.run(run::WHOLE, &context(fields.map(|(name, text)| (name, values::text(text))), &Variables::new()))?;
        Ok(runner.finish())
    }
}

/// The template's dot: `fields`, and what the request says about thinking.
fn context(fields: impl IntoIterator<Item = (&'static str, Value)>, variables: &Variables) -> Value {
    let think = variables.get("enable_thinking").and_then(|on| on.as_bool());
    let level = variables.get("reasoning_effort").and_then(|effort| effort.as_str());
    let thinking = [
        ("Think", Value::Bool(think == Some(true))),
        ("IsThinkSet", Value::Bool(think.is_some())),
        ("ThinkLevel", values::text(level.unwrap_or(if think == Some(true) { "medium" } else { "" }))),
    ];
    values::record(fields.into_iter().chain(thinking))
}

/// Puts markers in the place of images, and joins neighbours of one role unless they are tool results.
fn collate(messages: &[Message], image_marker: &str) -> Vec<Message> {
    let mut collated: Vec<Message> = Vec::new();
    for message in messages {
        let mut message = message.clone();
        message.replace_images(image_marker);
        match collated.last_mut() {
            Some(last) if last.role == message.role && last.role != Role::Tool => {
                last.content += "\n\n";
                last.content += &message.content;
                last.calls.extend(message.calls);
            }
            _ => collated.push(message),
        }
    }
    collated
}

/// There is at least one. A tool's result has no place in them.
fn exchanges(messages: Vec<Message>) -> Vec<Exchange> {
    let mut exchanges = Vec::new();
    let mut open = Exchange::default();
    for Message { role, content, .. } in messages {
        let begins_another = match role {
            Role::System => !open.prompt.is_empty() || !open.response.is_empty(),
            Role::User => !open.response.is_empty(),
            Role::Assistant | Role::Tool => false,
        };
        if begins_another {
            exchanges.push(std::mem::take(&mut open));
        }
        match role {
            Role::System => open.system = content,
            Role::User => open.prompt = content,
            Role::Assistant => open.response = content,
            Role::Tool => {}
        }
    }
    exchanges.push(open);
    exchanges
}
