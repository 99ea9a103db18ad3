//! The grammar of a whole answer, in llguidance's dialect of Lark: optional reasoning, and then tool calls or text in
//! the requested format.

use serde_json::{Value, json};

use super::rules::{self, Rules, literal};
use super::syntax::{ARGS, CALL_ID};
use super::values::{self, Notation};
use super::{Conventions, Syntax, Tool};
use crate::text::Text;
use crate::text::schema::{Graph, WorkBudget};

/// Puts a grammar together. An error is a phrase that names what cannot be enforced.
pub struct AnswerGrammar<'a> {
    conventions: Conventions,
    rules: Rules<'a>,
    budget: WorkBudget,
}

impl<'a> AnswerGrammar<'a> {
    /// The size limit of a grammar, in bytes.
    pub const MOST_BYTES: usize = rules::MOST_BYTES;

    /// Starts a grammar for the model that has this tokenizer and these formats.
    pub fn new(text: &'a Text, conventions: Conventions) -> Self {
        AnswerGrammar { conventions, rules: Rules::new(text), budget: WorkBudget::new() }
    }

    /// An expression for JSON that fits `schema`.
    pub fn json(&mut self, schema: &Value) -> Result<String, String> {
        self.values(schema, Notation::Json)
    }

    /// The whole grammar, which admits any one of the expressions in `answers`. `reasoning` says whether the prompt has
    /// already opened the reasoning, and is None if the answer can have none.
    pub fn finish(mut self, answers: &[String], reasoning: Option<bool>) -> String {
        let reasoning_prefix = match self.conventions.thought.zip(reasoning) {
            Some(([_, closer], true)) => format!("{} /\\n{{1,2}}/?", self.rules.until(closer)),
            Some(([opener, closer], false)) => {
                format!("({} {} /\\n{{1,2}}/?)?", self.rules.marker(opener), self.rules.until(closer))
            }
            None => String::new(),
        };
        format!("start: {reasoning_prefix} ({})\n{}", answers.join(" | "), self.rules.lines)
    }

    /// An expression for one call of any of `tools`, or with `parallel`, for one or more.
    pub fn calls(&mut self, tools: &[&Tool], parallel: bool) -> Result<String, String> {
        let syntax = self.conventions.syntax;
        let mut bodies = Vec::new();
        for tool in tools {
            bodies.push(self.call_body(syntax, tool).map_err(|what| format!("{what} in {:.60}", tool.name))?);
        }
        let body = self.rules.rule(&bodies.join(" | "));
        let opener = self.rules.marker(syntax.opener());
        let closer = self.rules.marker(syntax.closer().unwrap_or_default());
        let call = match syntax {
            Syntax::Llama => return Ok(body),
            Syntax::MistralList => body,
            Syntax::Mistral => format!("{opener} {body}"),
            Syntax::Gemma => format!("{opener} {body} {closer}"),
            Syntax::Generic | Syntax::Hermes | Syntax::Xml => format!(r#"{opener} "\n" {body} "\n" {closer}"#),
        };
        let separator = match syntax {
            Syntax::MistralList => r#"", ""#,
            Syntax::Llama | Syntax::Mistral | Syntax::Gemma => "",
            Syntax::Generic | Syntax::Hermes | Syntax::Xml => r#""\n""#,
        };
        let calls = if parallel { format!("{call} ({separator} {call})*") } else { call };
        Ok(if syntax == Syntax::MistralList { format!(r#"{opener} "[" {calls} "]""#) } else { calls })
    }

    /// An expression for one call of this tool, without its opening and closing markers.
    fn call_body(&mut self, syntax: Syntax, Tool { name, parameters, .. }: &Tool) -> Result<String, String> {
        let schema = arguments_schema(parameters);
        Ok(match syntax {
            Syntax::Xml => {
                format!("{} {}", literal(&format!("<function={name}>\n")), self.values(&schema, Notation::Xml)?)
            }
            Syntax::Gemma => format!("{} {}", literal(&format!("call:{name}")), self.values(&schema, Notation::Gemma)?),
            Syntax::Mistral => {
                let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", self.rules.marker(CALL_ID));
                format!("{} {id} {} {}", literal(name), self.rules.marker(ARGS), self.json(&schema)?)
            }
            _ => {
                let key = if syntax == Syntax::Llama { "parameters" } else { "arguments" };
                // These are separate lexemes because the lexer never backtracks. If the answer may also be JSON, a
                // longer first lexeme would consume the start of that.
                let pieces = ["{", r#""name""#, ": ", &literal(name), ", ", &literal(key), ": "];
                format!(r#"{} {} "}}""#, pieces.map(literal).join(" "), self.json(&schema)?)
            }
        })
    }

    fn values(&mut self, schema: &Value, notation: Notation) -> Result<String, String> {
        let graph = Graph::of(schema, &mut self.budget)?;
        values::write_rules(&mut self.rules, &graph, notation)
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
