//! The grammar of a whole answer, in llguidance's dialect of Lark: optional reasoning, and then tool calls or text in
//! the requested format.

use serde_json::{Value, json};

use super::formats::harmony;
use super::rules::{self, Rules, literal};
use super::values::{self, Notation};
use super::{Conventions, Tool};
use crate::text::Text;
use crate::text::schema::{Enforced, Graph, Omissions, WorkBudget};

/// How much of a schema a grammar tries to enforce. Only compiling a grammar shows for sure whether it can.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    /// All that is known to be possible.
    Full,
    /// Not the keywords that llguidance itself compiles: `pattern` and `multipleOf`.
    Structure,
}

/// Puts a grammar together. An error is a phrase that names what cannot be enforced.
pub struct AnswerGrammar<'a> {
    conventions: Conventions,
    rules: Rules<'a>,
    budget: WorkBudget,
    coverage: Coverage,
    /// A phrase for each keyword that has been left out, with its path.
    pub omitted: Vec<String>,
}

impl<'a> AnswerGrammar<'a> {
    /// The size limit of a grammar, in bytes.
    pub const MOST_BYTES: usize = rules::MOST_BYTES;

    /// Starts a grammar for the model that has this tokenizer and these formats.
    pub fn new(text: &'a Text, conventions: Conventions, coverage: Coverage) -> Self {
        AnswerGrammar { conventions, rules: Rules::new(text), budget: WorkBudget::new(), coverage, omitted: Vec::new() }
    }

    /// An expression for JSON that fits `schema`. With `strict`, nothing may be left out.
    pub fn json(&mut self, schema: &Value, strict: bool) -> Enforced<String> {
        self.values(schema, Notation::Json, strict, "")
    }

    /// An expression for an answer whose text is `expression`.
    pub fn text_answer(&self, expression: &str) -> String {
        let header = if self.conventions.has_channels() && self.conventions.thought.is_some() {
            harmony::FINAL_HEADER
        } else {
            ""
        };
        format!("{} {expression}", self.markup(header))
    }

    /// An expression for one call of any of `tools`, or with `parallel`, for one or more.
    pub fn calls(&mut self, tools: &[&Tool], parallel: bool) -> Enforced<String> {
        (self.conventions.format.grammar)(self, tools, parallel)
    }

    /// The whole grammar, which admits any one of the expressions in `answers`. `reasoning` says whether the prompt has
    /// already opened the reasoning, and is None if the answer can have none.
    pub fn finish(mut self, answers: &[String], reasoning: Option<bool>) -> String {
        let gap =
            if self.conventions.has_channels() { self.markup(harmony::NEXT_MESSAGE) } else { r"/\n{1,2}/?".into() };
        let reasoning_prefix = match self.conventions.thought.zip(reasoning) {
            Some(([_, closer], true)) => format!("{} {gap}", self.rules.until(closer)),
            Some(([opener, closer], false)) => format!("({} {} {gap})?", self.markup(opener), self.rules.until(closer)),
            None => String::new(),
        };
        format!("start: {reasoning_prefix} ({})\n{}", answers.join(" | "), self.rules.lines)
    }

    fn values(&mut self, schema: &Value, notation: Notation, strict: bool, place: &str) -> Enforced<String> {
        let mut omissions = Omissions::default();
        let graph = Graph::of(schema, &mut self.budget, self.coverage == Coverage::Full, &mut omissions)?;
        let expression = values::write_rules(&mut self.rules, &graph, notation, &mut omissions)?;
        let mut omitted = omissions.describe(schema).into_iter();
        if strict && let Some(first) = omitted.next() {
            return Err(first);
        }
        self.omitted.extend(omitted.map(|what| what + place));
        Ok(expression)
    }
}

/// The steps from which each format's grammar is made.
impl AnswerGrammar<'_> {
    /// An expression for text that may have control tokens in it.
    pub(super) fn markup(&self, spelling: &str) -> String {
        self.rules.marker(spelling)
    }

    /// A rule for what `body` gives for any one of the tools.
    pub(super) fn any_tool(
        &mut self,
        tools: &[&Tool],
        body: impl Fn(&mut AnswerGrammar, &Tool) -> Enforced<String>,
    ) -> Enforced<String> {
        let mut bodies = Vec::new();
        for tool in tools {
            bodies.push(body(self, tool).map_err(|what| format!("{what} in {:.60}", tool.name))?);
        }
        Ok(self.rules.rule(&bodies.join(" | ")))
    }

    pub(super) fn repeated(&self, call: &str, separator: &str, parallel: bool) -> String {
        if parallel { format!("{call} ({} {call})*", self.markup(separator)) } else { call.to_owned() }
    }

    /// Calls that each stand between the markers of `call`, and together between those of `section`.
    pub(super) fn section(&self, section: [&str; 2], call: [&str; 2], body: &str, parallel: bool) -> String {
        let enclosed = |[opener, closer]: [&str; 2], inner: &str| {
            format!("{} {inner} {}", self.markup(opener), self.markup(closer))
        };
        let calls = self.repeated(&enclosed(call, body), "", parallel);
        enclosed(section, &calls)
    }

    /// The arguments are the client's to judge. So unless the tool is strict, a schema that is of no use admits any.
    pub(super) fn arguments(&mut self, tool: &Tool, notation: Notation) -> Enforced<String> {
        let place = format!(" in {:.60}", tool.name);
        let rules_before = self.rules.checkpoint();
        match self.values(&arguments_schema(&tool.parameters), notation, tool.strict, &place) {
            Err(what) if !tool.strict => {
                self.omitted.push(what + &place);
                self.rules.roll_back(rules_before);
                let budget = std::mem::replace(&mut self.budget, WorkBudget::new());
                let any = self.values(&json!({"type": "object"}), notation, false, &place);
                self.budget = budget;
                any
            }
            expression => expression,
        }
    }

    pub(super) fn json_arguments(&mut self, tool: &Tool) -> Enforced<String> {
        self.arguments(tool, Notation::Json)
    }

    /// `{"name": …, key: {…}}`.
    pub(super) fn named_object(&mut self, tool: &Tool, key: &str) -> Enforced<String> {
        // These are separate lexemes because the lexer never backtracks. If the answer may also be JSON, a longer first
        // lexeme would consume the start of that.
        let pieces = ["{", r#""name""#, ": ", &literal(&tool.name), ", ", &literal(key), ": "];
        Ok(format!(r#"{} {} "}}""#, pieces.map(literal).join(" "), self.json_arguments(tool)?))
    }
}

/// A tool's schema, narrowed to an object with no properties but those that it names. Left to themselves, models make
/// up arguments that no tool would read.
fn arguments_schema(parameters: &Value) -> Value {
    let mut schema = if parameters.is_object() { parameters.clone() } else { json!({}) };
    schema["type"] = "object".into();
    if schema["properties"].is_object() && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = false.into();
        for name in parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
            if schema["properties"].get(name).is_none() {
                schema["properties"][name] = true.into();
            }
        }
    }
    schema
}
