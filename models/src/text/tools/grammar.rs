//! The grammar of a whole answer, in llguidance's dialect of Lark: maybe reasoning, and then calls or a format.

use serde_json::{Value, json};

use super::rules::{self, Rules, literal};
use super::syntax::{ARGS, CALL_ID};
use super::values::{self, Notation};
use super::{Syntax, Tool};
use crate::text::Text;
use crate::text::schema::{Allowance, Graph};

/// Puts a grammar together. An error is a phrase that names what cannot be enforced.
pub struct AnswerGrammar<'a> {
    text: &'a Text,
    rules: Rules<'a>,
    allowance: Allowance,
}

impl<'a> AnswerGrammar<'a> {
    /// The longest grammar.
    pub const MOST_BYTES: usize = rules::MOST_BYTES;

    /// For the model whose text this is.
    pub fn new(text: &'a Text) -> Self {
        AnswerGrammar { text, rules: Rules::new(text), allowance: Allowance::new() }
    }

    /// An expression for JSON that fits `schema`.
    pub fn json(&mut self, schema: &Value) -> Result<String, String> {
        self.values(schema, Notation::Json)
    }

    /// The whole grammar. `reasoning` is whether the prompt has opened it, or None where there can be none.
    pub fn finish(mut self, answers: &[String], reasoning: Option<bool>) -> String {
        let before = match self.text.conventions().thought.zip(reasoning) {
            Some(([_, closer], true)) => format!("{} /\\n{{1,2}}/?", self.rules.until(closer)),
            Some(([opener, closer], false)) => {
                format!("({} {} /\\n{{1,2}}/?)?", self.rules.marker(opener), self.rules.until(closer))
            }
            None => String::new(),
        };
        format!("start: {before} ({})\n{}", answers.join(" | "), self.rules.lines)
    }

    /// An expression for one call of any of `tools`, or several.
    pub fn calls(&mut self, tools: &[&Tool], parallel: bool) -> Result<String, String> {
        let syntax = self.text.conventions().syntax;
        let mut each = Vec::new();
        for tool in tools {
            each.push(self.call(syntax, tool).map_err(|what| format!("{what} in {:.60}", tool.name))?);
        }
        let any = self.rules.rule(&each.join(" | "));
        let opener = self.rules.marker(syntax.opener());
        let closer = self.rules.marker(syntax.closer().unwrap_or_default());
        let (one, between) = match syntax {
            Syntax::Llama => return Ok(any),
            Syntax::MistralList => (any, r#"", ""#),
            Syntax::Mistral => (format!("{opener} {any}"), ""),
            Syntax::Gemma => (format!("{opener} {any} {closer}"), ""),
            Syntax::Generic | Syntax::Hermes | Syntax::Xml => {
                (format!(r#"{opener} "\n" {any} "\n" {closer}"#), r#""\n""#)
            }
        };
        let all = if parallel { format!("{one} ({between} {one})*") } else { one };
        Ok(if syntax == Syntax::MistralList { format!(r#"{opener} "[" {all} "]""#) } else { all })
    }

    fn call(&mut self, syntax: Syntax, Tool { name, parameters, .. }: &Tool) -> Result<String, String> {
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
                // The lexer never goes back, so a longer first piece would swallow the start of an answer in JSON.
                let pieces = ["{", r#""name""#, ": ", &literal(name), ", ", &literal(key), ": "];
                format!(r#"{} {} "}}""#, pieces.map(literal).join(" "), self.json(&schema)?)
            }
        })
    }

    fn values(&mut self, schema: &Value, notation: Notation) -> Result<String, String> {
        let graph = Graph::of(schema, &mut self.allowance)?;
        values::spell(&mut self.rules, &graph, notation)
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
