//! A Jinja chat template, run as transformers runs it.

pub mod find;
mod python;

use minijinja::{AutoEscape, Environment, ErrorKind, Value, context, syntax::SyntaxConfig};
use regex_automata::meta::Regex;
use serde_json::json;

use super::chat::Part;
use super::{Conventions, Message, Tool, ToolCall};

const NAME: &str = "chat template";
const PROBE: &str = "A text that no template has";
/// What one rendering may spend, so that a template that loops without end is an error and not a hang. A unit buys
/// an instruction or a copy of 64 bytes, and each byte of a message adds one.
const FUEL: u64 = 5_000_000;
const FUEL_PER_MESSAGE: u64 = 20_000;
/// Some templates walk through tools and arguments by themselves.
const FUEL_PER_JSON_BYTE: u64 = 16;

/// Why a template gave no prompt.
#[derive(Debug)]
pub enum Failure {
    /// It called `raise_exception` with these words.
    Refused(String),
    /// It does not parse, or it went wrong.
    Broken(String),
}

impl From<minijinja::Error> for Failure {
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
    environment: Environment<'static>,
    /// Whether it spells a message's text only if that comes as a list of parts.
    needs_parts: bool,
    /// What to put in an image's place, if it does not spell images itself.
    inline_marker: Option<&'static str>,
}

impl Template {
    /// `tokens` are the variables that spell special tokens, such as `bos_token`. An error says what does not parse.
    pub fn new(source: &str, tokens: &[(String, String)]) -> Result<Self, String> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.map_err(|error| error.to_string())?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        python::install(&mut environment);
        for (name, spelling) in tokens {
            environment.add_global(name.clone(), spelling.as_str());
        }
        environment.add_template_owned(NAME, prepare(source)).map_err(|error| error.to_string())?;
        let mut template =
            Self { conventions: Conventions::default(), environment, needs_parts: false, inline_marker: None };
        let spells_text = |template: &Self| {
            template.render(&[Message::user(PROBE)], &Variables::new(), true).is_ok_and(|text| text.contains(PROBE))
        };
        if !spells_text(&template) {
            template.needs_parts = true;
            template.needs_parts = spells_text(&template);
        }
        let tools =
            Variables::from_iter([("tools".into(), json!([Tool::new("probe", PROBE, json!(null)).definition()]))]);
        let lists_tools = template.render(&[Message::user("Hi")], &tools, true).is_ok_and(|text| text.contains(PROBE));
        Ok(Self { conventions: Conventions::of(source, lists_tools), ..template })
    }

    /// Sees to it that each image becomes `marker`.
    pub fn mark_images(&mut self, marker: &'static str) {
        let parts = Value::from(vec![context! { type => "image" }, context! { type => "text", text => PROBE }]);
        let spelled = self.run(vec![context! { role => "user", content => parts }], &Variables::new(), FUEL, true);
        self.inline_marker = (!spelled.is_ok_and(|text| text.contains(marker))).then_some(marker);
    }

    fn content(&self, message: &Message) -> Value {
        let text = |text: &str| context! { type => "text", text };
        let parts = message.parts().into_iter();
        if !self.needs_parts && (self.inline_marker.is_some() || message.images().next().is_none()) {
            let spell = |part| if let Part::Text(text) = part { text } else { self.inline_marker.unwrap_or_default() };
            return parts.map(spell).collect::<String>().into();
        }
        let describe = |part| match (part, self.inline_marker) {
            (Part::Text(words), _) | (Part::Image(_), Some(words)) => text(words),
            (Part::Image(_), None) => context! { type => "image" },
        };
        Vec::from_iter(parts.map(describe)).into()
    }

    /// Templates ask whether a message has a field at all, so the empty ones are left out.
    fn fields(&self, message: &Message) -> Value {
        let mut fields = vec![("role", message.role.as_str().into()), ("content", self.content(message))];
        let Message { reasoning, call_id, tool_name, .. } = message;
        let texts = [("reasoning_content", reasoning), ("tool_call_id", call_id), ("name", tool_name)];
        fields.extend(
            texts.into_iter().filter(|field| !field.1.is_empty()).map(|(key, text)| (key, text.as_str().into())),
        );
        let call = |ToolCall { id, name, arguments }: &ToolCall| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        fields.extend(
            (!message.calls.is_empty()).then(|| ("tool_calls", from_json(&message.calls.iter().map(call).collect()))),
        );
        Value::from_pairs(fields)
    }

    pub fn render(
        &self,
        messages: &[Message],
        variables: &Variables,
        add_generation_prompt: bool,
    ) -> Result<String, Failure> {
        let allowance = |message: &Message| {
            let arguments: u64 = message.calls.iter().map(|call| FUEL_PER_MESSAGE + json_fuel(&call.arguments)).sum();
            let bytes = message.content.len() + message.reasoning.len();
            FUEL_PER_MESSAGE * message.parts().len() as u64 + bytes as u64 + arguments
        };
        let fuel = FUEL + messages.iter().map(allowance).chain(variables.values().map(json_fuel)).sum::<u64>();
        self.run(messages.iter().map(|message| self.fields(message)).collect(), variables, fuel, add_generation_prompt)
    }

    fn run(
        &self,
        messages: Vec<Value>,
        more: &Variables,
        fuel: u64,
        add_generation_prompt: bool,
    ) -> Result<String, Failure> {
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(fuel));
        let more = more.iter().map(|(name, value)| (name.as_str(), from_json(value)));
        let own = [("messages", messages.into()), ("add_generation_prompt", add_generation_prompt.into())];
        let variables = Value::from_pairs(
            ["tools", "documents"].map(|name| (name, Value::from(()))).into_iter().chain(more).chain(own),
        );
        Ok(environment.get_template(NAME)?.render(variables)?)
    }

    /// Renders up to the end of the last message's text, leaving out whatever would close its turn.
    pub fn render_open(&self, messages: &[Message], variables: &Variables, marker: &str) -> Result<String, Failure> {
        let mut messages = messages.to_vec();
        let text = messages.last().map(|last| last.content.clone()).unwrap_or_default();
        if let Some(last) = messages.last_mut() {
            last.content.extend([marker, " "]);
        }
        let prompt = self.render(&messages, variables, false)?;
        match prompt.rsplit_once(marker).filter(|_| prompt.contains(text.trim_matches(python::is_space))) {
            Some((open, rest)) if rest.starts_with(' ') => Ok(open.to_owned()),
            // The template trims messages, so the model has never seen one that ends in white space.
            Some((open, _)) => Ok(open.trim_end_matches(python::is_space).to_owned()),
            None => Err(Failure::Refused(
                "it leaves out all or part of the last message, so that cannot be continued".to_owned(),
            )),
        }
    }
}

fn from_json(value: &serde_json::Value) -> Value {
    Value::from(minijinja::value::Serde(value))
}

fn json_fuel(value: &serde_json::Value) -> u64 {
    FUEL_PER_JSON_BYTE * value.to_string().len() as u64
}

/// Jinja reads every kind of line break as `\n`. A `generation` block only marks text for training, so it becomes a
/// block that does nothing and treats white space the same.
fn prepare(source: &str) -> String {
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    if !source.contains("endgeneration") {
        return source;
    }
    let tags = Regex::new(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}").expect("the expression is valid");
    let (mut prepared, mut done) = (String::new(), 0);
    for tag in tags.find_iter(&source) {
        prepared += &source[done..tag.start()];
        prepared += &source[tag.range()].replace("endgeneration", "endwith").replace("generation", "with");
        done = tag.end();
    }
    prepared + &source[done..]
}
