//! A Jinja chat template, run as transformers runs it. Go templates are in `go`, and those that Tallow has itself in
//! `builtin`.

pub mod builtin;
pub mod find;
mod go;
mod lists;
mod python;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use go::GoTemplate;
use minijinja::{AutoEscape, Environment, ErrorKind, Value, context, syntax::SyntaxConfig};
use regex_automata::meta::Regex;
use serde_json::json;

use super::chat::ContentPart;
use super::tokenizer::TokenVariable;
use super::{Conventions, Message, Tool, ToolCall};

const NAME: &str = "chat template";
/// A text that is passed to a template to find out whether, and in which form, the template renders it.
const PROBE: &str = "A text that no template has";
/// What one rendering may spend, so that a template that loops without end is an error and not a hang. A unit buys
/// an instruction or a copy of 64 bytes, and each byte of a message adds one.
const FUEL: u64 = 5_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
/// Some templates walk through tools and arguments by themselves.
const FUEL_PER_JSON_BYTE: u64 = 16;

/// Why a template gave no prompt.
#[derive(Debug)]
pub enum RenderError {
    /// It called `raise_exception` with this message, or it drops the message that is to be continued.
    Refused(String),
    /// It does not parse, or it failed while it ran.
    Broken(String),
}

impl From<minijinja::Error> for RenderError {
    fn from(error: minijinja::Error) -> Self {
        let first: &dyn std::error::Error = &error;
        let mut causes = std::iter::successors(Some(first), |cause| cause.source());
        match causes.find_map(|cause| cause.downcast_ref::<python::Raised>()) {
            Some(raised) => Self::Refused(raised.0.clone()),
            None if error.kind() == ErrorKind::OutOfFuel => Self::Broken("it takes too many steps".to_owned()),
            None => Self::Broken(error.to_string()),
        }
    }
}

/// What a template gets besides the messages.
pub type Variables = serde_json::Map<String, serde_json::Value>;

pub struct Template {
    pub conventions: Conventions,
    /// Whether it shows the model the tools that it is given.
    pub lists_tools: bool,
    /// Set if it renders calls in a format that Tallow does not know, until that has been logged.
    has_unknown_format: AtomicBool,
    /// Whether it takes FireFunction's variables, `functions` and `datetime`.
    takes_functions: bool,
    environment: Environment<'static>,
    /// Whether it renders a message's `content` only if that is a list of parts, and not a string.
    needs_parts: bool,
    /// The text to put in an image's place, if the template does not render image parts itself.
    inline_marker: Option<&'static str>,
}

impl Template {
    /// Compiles the template and probes what it supports. An error says what does not parse.
    pub fn new(source: &str, tokens: &[TokenVariable]) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        python::install(&mut environment);
        lists::install(&mut environment);
        for TokenVariable { name, spelling } in tokens {
            environment.add_global(name.clone(), spelling.as_str());
        }
        environment.add_template_owned(NAME, lists::rewrite(prepare(source))).map_err(|error| error.to_string())?;
        let mut template = Self {
            conventions: Conventions::default(),
            lists_tools: false,
            has_unknown_format: AtomicBool::new(false),
            takes_functions: ["+ functions", "+ datetime"].iter().all(|sign| source.contains(sign)),
            environment,
            needs_parts: false,
            inline_marker: None,
        };
        if !template.renders_user_text() {
            // Try again with content as a list of parts, and keep that form only if it helps.
            template.needs_parts = true;
            template.needs_parts = template.renders_user_text();
        }
        let renders_calls = source.contains("tool_calls");
        template.lists_tools = template.renders_tools();
        template.conventions = Conventions::of(source, template.lists_tools, renders_calls);
        template.has_unknown_format = AtomicBool::new(renders_calls && template.conventions.format.is_generic());
        Ok(template)
    }

    /// For when tools are offered. It logs at most once.
    pub fn log_unknown_format(&self) {
        if self.has_unknown_format.swap(false, Relaxed) {
            tracing::warn!(
                "the chat template has a tool-call format that Tallow does not know, so the model is asked to write \
                 calls in the generic one, which it may do less well"
            );
        }
    }

    fn renders_user_text(&self) -> bool {
        let prompt = self.render(&[Message::user(PROBE)], &Variables::new(), true);
        prompt.is_ok_and(|prompt| prompt.contains(PROBE))
    }

    fn renders_tools(&self) -> bool {
        let tool = Tool::new("probe", PROBE, json!(null));
        let variables = Variables::from_iter([("tools".into(), json!([tool.definition(self.conventions.format)]))]);
        let prompt = self.render(&[Message::user("Hi")], &variables, true);
        prompt.is_ok_and(|prompt| prompt.contains(PROBE))
    }

    /// Makes each image render as `marker`. If the template does not write that itself, it is passed in as text.
    pub fn mark_images(&mut self, marker: &'static str) {
        let parts = Value::from(vec![context! { type => "image" }, context! { type => "text", text => PROBE }]);
        let message = context! { role => "user", content => parts };
        let prompt = self.run(vec![message], &Variables::new(), FUEL, true);
        let renders_images = prompt.is_ok_and(|prompt| prompt.contains(marker));
        self.inline_marker = if renders_images { None } else { Some(marker) };
    }

    /// A message's `content`: a string if that can express it, and otherwise a list of parts.
    fn content(&self, message: &Message) -> Value {
        let has_image_parts = self.inline_marker.is_none() && message.images().next().is_some();
        if self.needs_parts || has_image_parts {
            let parts = message.parts().into_iter().map(|part| self.content_part(part));
            return Vec::from_iter(parts).into();
        }
        let mut content = String::new();
        for part in message.parts() {
            content += match part {
                ContentPart::Text(text) => text,
                ContentPart::Image(_) => self.inline_marker.unwrap_or_default(),
            };
        }
        content.into()
    }

    fn content_part(&self, part: ContentPart) -> Value {
        match (part, self.inline_marker) {
            (ContentPart::Text(text), _) | (ContentPart::Image(_), Some(text)) => context! { type => "text", text },
            (ContentPart::Image(_), None) => context! { type => "image" },
        }
    }

    /// Templates ask whether a message has a field at all, so the empty ones are left out.
    fn fields(&self, message: &Message) -> Value {
        let mut fields = vec![("role", message.role.as_str().into()), ("content", self.content(message))];
        let optional_texts = [
            ("reasoning_content", &message.reasoning),
            ("tool_call_id", &message.call_id),
            ("name", &message.tool_name),
        ];
        for (key, text) in optional_texts {
            if !text.is_empty() {
                fields.push((key, text.as_str().into()));
            }
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(tool_call_json).collect();
            fields.push(("tool_calls", from_json(&calls)));
        }
        Value::from_pairs(fields)
    }

    pub fn render(
        &self,
        messages: &[Message],
        variables: &Variables,
        add_generation_prompt: bool,
    ) -> Result<String, RenderError> {
        let fuel = fuel(messages, variables);
        let messages = messages.iter().map(|message| self.fields(message)).collect();
        self.run(messages, variables, fuel, add_generation_prompt)
    }

    fn run(
        &self,
        messages: Vec<Value>,
        variables: &Variables,
        fuel: u64,
        add_generation_prompt: bool,
    ) -> Result<String, RenderError> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        // Of two entries with the same name, the later one wins.
        let mut context = vec![("tools", Value::from(())), ("documents", Value::from(()))];
        if self.takes_functions {
            context.push(("functions", "".into()));
            context.push(("datetime", jiff::Zoned::now().strftime("%b %d %Y").to_string().into()));
        }
        for (name, value) in variables {
            context.push((name.as_str(), from_json(value)));
        }
        context.push(("messages", messages.into()));
        context.push(("add_generation_prompt", add_generation_prompt.into()));
        Ok(environment.get_template(NAME)?.render(Value::from_pairs(context))?)
    }

    /// Renders up to the end of the last message's text, leaving out whatever would close its turn. This is
    /// transformers' `continue_final_message`. `marker` must occur in no message: it is appended to the last one, and
    /// the prompt is cut where it appears.
    pub fn render_continuation(
        &self,
        messages: &[Message],
        variables: &Variables,
        marker: &str,
    ) -> Result<String, RenderError> {
        let mut messages = messages.to_vec();
        let text = messages.last().map(|last| last.content.clone()).unwrap_or_default();
        if let Some(last) = messages.last_mut() {
            last.content += marker;
            // Whether this space survives shows whether the template trims messages.
            last.content += " ";
        }
        let prompt = self.render(&messages, variables, false)?;
        let has_whole_message = prompt.contains(text.trim_matches(python::is_space));
        match prompt.rsplit_once(marker).filter(|_| has_whole_message) {
            Some((open, rest)) if rest.starts_with(' ') => Ok(open.to_owned()),
            // The template trims messages, so the model has never seen one that ends in white space.
            Some((open, _)) => Ok(open.trim_end_matches(python::is_space).to_owned()),
            None => Err(RenderError::Refused(
                "it leaves out all or part of the last message, so that cannot be continued".to_owned(),
            )),
        }
    }
}

fn from_json(value: &serde_json::Value) -> Value {
    Value::from(minijinja::value::Serde(value))
}

/// A tool call in OpenAI's shape, but with its arguments as an object, as transformers passes them.
fn tool_call_json(call: &ToolCall) -> serde_json::Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

/// What one rendering of these messages may spend.
fn fuel(messages: &[Message], variables: &Variables) -> u64 {
    let for_messages: u64 = messages.iter().map(message_fuel).sum();
    let for_variables: u64 = variables.values().map(json_fuel).sum();
    FUEL + for_messages + for_variables
}

fn message_fuel(message: &Message) -> u64 {
    let for_parts = FUEL_PER_MESSAGE * message.parts().len() as u64;
    let for_text = (message.content.len() + message.reasoning.len()) as u64;
    let for_calls: u64 = message.calls.iter().map(|call| FUEL_PER_MESSAGE + json_fuel(&call.arguments)).sum();
    for_parts + for_text + for_calls
}

fn json_fuel(value: &serde_json::Value) -> u64 {
    FUEL_PER_JSON_BYTE * value.to_string().len() as u64
}

/// Rewrites a template so that minijinja reads it as transformers does. Jinja reads every kind of line break as `\n`.
/// A `generation` block only marks text for training, so it becomes a `with` block, which does nothing and treats white
/// space the same.
fn prepare(source: &str) -> String {
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if !source.contains("endgeneration") {
        return source;
    }
    let tags = Regex::new(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}").expect("the expression is valid");
    let mut prepared = String::new();
    let mut done = 0;
    for tag in tags.find_iter(&source) {
        prepared += &source[done..tag.start()];
        prepared += &source[tag.range()].replace("endgeneration", "endwith").replace("generation", "with");
        done = tag.end();
    }
    prepared + &source[done..]
}
