//! The grammar of a whole answer, in llguidance's dialect of Lark: maybe reasoning, and then calls or a format.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::syntax::{ARGS, CALL_ID, GEMMA_QUOTE};
use super::{Syntax, Tool};
use crate::text::Text;

/// The levels of arguments that are spelled out where they are not JSON. Each choice and reference counts as one.
const DEEPEST: usize = 32;
/// The types that JSON has.
const TYPES: usize = 7;

/// The keywords that are refused for values which are not spelled as JSON.
const UNENFORCED: [&str; 16] = [
    "pattern",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "uniqueItems",
    "prefixItems",
    "contains",
    "allOf",
    "not",
    "if",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
];

/// A Lark expression for JSON that fits `schema`. It has at most one space in a row, so it cannot pad without end.
pub fn json_rule(schema: &Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    schema["x-guidance"] = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?"});
    format!("%json {schema}")
}

/// Collects the rules.
pub struct AnswerGrammar<'a> {
    text: &'a Text,
    rules: Vec<String>,
    bytes: usize,
}

type Spelled = Result<String, String>;

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

impl<'a> AnswerGrammar<'a> {
    /// The longest grammar. A rule may hold a copy of all of a tool's definitions, so rules can far outgrow their schema.
    pub const MOST_BYTES: usize = 4 << 20;

    /// For the model whose text this is.
    pub fn new(text: &'a Text) -> Self {
        AnswerGrammar { text, rules: Vec::new(), bytes: 0 }
    }

    /// Names an expression.
    pub fn rule(&mut self, expression: &str) -> String {
        self.bytes += expression.len() + 16;
        self.rules.push(format!("part{}: {expression}", self.rules.len()));
        format!("part{}", self.rules.len() - 1)
    }

    fn has_room(&self) -> Result<(), String> {
        if self.bytes <= Self::MOST_BYTES { Ok(()) } else { Err("a schema this large".into()) }
    }

    /// Text never matches a control token, so that is named by its id.
    fn marker(&self, spelling: &str) -> String {
        self.text.control(spelling).map_or_else(|| literal(spelling), |id| format!("<[{id}]>"))
    }

    /// Any text, up to and with a marker.
    fn until(&mut self, spelling: &str) -> String {
        if self.text.control(spelling).is_some() {
            return self.rule(&format!("/(?s:.+)/? {}", self.marker(spelling)));
        }
        self.rules.push(format!("part{}[lazy]: /(?s:.*)/ {}", self.rules.len(), literal(spelling)));
        format!("part{}", self.rules.len() - 1)
    }

    /// The whole grammar. `reasoning` is whether the prompt has opened it, or None where there can be none.
    pub fn finish(mut self, answers: &[String], reasoning: Option<bool>) -> String {
        let before = match self.text.conventions().thought.zip(reasoning) {
            Some(([_, closer], true)) => format!("{} /\\n{{1,2}}/?", self.until(closer)),
            Some(([opener, closer], false)) => {
                format!("({} {} /\\n{{1,2}}/?)?", self.marker(opener), self.until(closer))
            }
            None => String::new(),
        };
        format!("start: {before} ({})\n{}\n", answers.join(" | "), self.rules.join("\n"))
    }

    /// An expression for one call of any of `tools`, or several. An error names what cannot be enforced.
    pub fn calls(&mut self, tools: &[&Tool], parallel: bool) -> Spelled {
        let syntax = self.text.conventions().syntax;
        let each =
            tools.iter().map(|tool| self.call(syntax, tool).map_err(|cause| format!("{cause} in {}", tool.name)));
        let any = each.collect::<Result<Vec<_>, _>>()?.join(" | ");
        let any = self.rule(&any);
        let (opener, closer) = (self.marker(syntax.opener()), self.marker(syntax.closer().unwrap_or_default()));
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

    fn call(&mut self, syntax: Syntax, Tool { name, parameters, .. }: &Tool) -> Spelled {
        let mut schema = if parameters.is_object() { parameters.clone() } else { json!({}) };
        schema["type"] = "object".into();
        // Left to themselves, models make up arguments that no tool would read.
        if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
            schema["additionalProperties"] = false.into();
        }
        Ok(match syntax {
            Syntax::Xml => {
                let parameter = |own: &mut Self, key: &str, field: &Value| {
                    Ok(format!("{} {}", literal(&format!("<parameter={key}>\n")), own.parameter(field, &schema, 0)?))
                };
                let fields = self.fields(&schema, "", parameter)?;
                format!(r#"{} {fields} "</function>""#, literal(&format!("<function={name}>\n")))
            }
            Syntax::Gemma => format!("{} {}", literal(&format!("call:{name}")), self.gemma(&schema, &schema, 0)?),
            Syntax::Mistral => {
                let (id, args) = (self.marker(CALL_ID), self.marker(ARGS));
                format!("{} ({id} /[a-zA-Z0-9]{{9}}/)? {args} {}", literal(name), self.rule(&json_rule(&schema)))
            }
            _ => {
                let key = if syntax == Syntax::Llama { "parameters" } else { "arguments" };
                let head = literal(&format!("{{\"name\": {}, \"{key}\": ", literal(name)));
                format!(r#"{head} {} "}}""#, self.rule(&json_rule(&schema)))
            }
        })
    }

    /// An object's properties in order, with `between` between them. Those that are not required may be left out.
    fn fields(
        &mut self,
        schema: &Value,
        between: &str,
        mut spell: impl FnMut(&mut Self, &str, &Value) -> Spelled,
    ) -> Spelled {
        enforceable(schema)?;
        if let Some(keyword) = ["$ref", "anyOf", "oneOf"].into_iter().find(|keyword| schema.get(keyword).is_some()) {
            return Err(format!("{keyword} in place of properties"));
        }
        let required: HashSet<&str> =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        // From the last one back: what may follow a property, and what may begin the object.
        let (mut later, mut first) = (String::new(), String::new());
        for (key, field) in schema["properties"].as_object().into_iter().flatten().rev() {
            self.has_room()?;
            let own = spell(self, key, field)?;
            let own = self.rule(&own);
            (first, later) = match required.contains(key.as_str()) {
                true => (format!("{own} {later}"), format!("{between} {own} {later}")),
                false if first.is_empty() => (format!("{own}?"), format!("({between} {own})?")),
                false => (format!("{own} {later} | {first}"), format!("({between} {own})? {later}")),
            };
            (first, later) = (self.rule(&first), self.rule(&later));
        }
        Ok(first)
    }

    /// JSON that fits a part of `root`, whose definitions it may refer to.
    fn json(&mut self, schema: &Value, root: &Value) -> String {
        let mut whole = json!({"allOf": [schema]});
        ["$defs", "definitions"].iter().for_each(|key| whole[key] = root.get(key).cloned().unwrap_or(json!({})));
        self.rule(&json_rule(&whole))
    }

    /// A value in XML, and the tag that ends it.
    fn parameter(&mut self, schema: &Value, root: &Value, depth: usize) -> Spelled {
        let (choices, tail) = (self.choices(schema, root, depth)?, "\n</parameter>\n");
        if constants(schema).is_some() || !choices.is_empty() || schema["type"] == "string" {
            enforceable(schema)?;
        }
        let spelled = match constants(schema) {
            Some(all) => {
                let spell = |one: &Value| literal(&one.as_str().map_or(one.to_string(), str::to_owned));
                format!("({}) {}", Vec::from_iter(all.iter().map(spell)).join(" | "), literal(tail))
            }
            _ if !choices.is_empty() => choices
                .iter()
                .map(|one| self.parameter(one, root, depth + 1))
                .collect::<Result<Vec<_>, _>>()?
                .join(" | "),
            _ if schema["type"] == "string" => format!(r#"{} "\n""#, self.until(tail.trim())),
            _ => format!("{} {}", self.json(schema, root), literal(tail)),
        };
        Ok(self.rule(&spelled))
    }

    /// The schemas that one stands for, if it is a reference or a choice. They are copies, so they take room too.
    fn choices(&mut self, schema: &Value, root: &Value, depth: usize) -> Result<Vec<Value>, String> {
        self.has_room()?;
        let of_type = |kind: &Value| {
            let mut one = schema.clone();
            one["type"] = kind.clone();
            one
        };
        let choices = match (schema["$ref"].as_str(), schema.get("anyOf").or(schema.get("oneOf")), &schema["type"]) {
            _ if depth > DEEPEST => return Err("arguments this deep".into()),
            (Some(path), ..) => vec![root.pointer(path.trim_start_matches('#')).ok_or("an unknown $ref")?.clone()],
            (_, Some(Value::Array(choices)), _) => choices.clone(),
            (.., Value::Array(kinds)) => kinds.iter().take(TYPES).map(of_type).collect(),
            _ => Vec::new(),
        };
        self.bytes += choices.iter().map(|one| one.to_string().len()).sum::<usize>();
        Ok(choices)
    }

    fn gemma(&mut self, schema: &Value, root: &Value, depth: usize) -> Spelled {
        enforceable(schema)?;
        let (choices, quote) = (self.choices(schema, root, depth)?, self.marker(GEMMA_QUOTE));
        let spelled = match (constants(schema), schema["type"].as_str()) {
            (Some(all), _) => {
                let spell = |one: &Value| {
                    one.as_str().map_or(literal(&one.to_string()), |text| format!("{quote} {} {quote}", literal(text)))
                };
                Vec::from_iter(all.iter().map(spell)).join(" | ")
            }
            _ if !choices.is_empty() => {
                choices.iter().map(|one| self.gemma(one, root, depth + 1)).collect::<Result<Vec<_>, _>>()?.join(" | ")
            }
            (_, Some("object")) => {
                let field = |own: &mut Self, key: &str, field: &Value| {
                    Ok(format!("{} {}", literal(&format!("{key}:")), own.gemma(field, root, depth + 1)?))
                };
                format!(r#""{{" {} "}}""#, self.fields(schema, r#"",""#, field)?)
            }
            (_, Some("array")) => {
                let item = self.gemma(&schema["items"], root, depth + 1)?;
                format!(r#""[" ({item} ("," {item})*)? "]""#)
            }
            (_, Some("string") | None) => format!("{quote} {}", self.until(GEMMA_QUOTE)),
            _ => return Ok(self.json(schema, root)),
        };
        Ok(self.rule(&spelled))
    }
}

fn constants(schema: &Value) -> Option<&[Value]> {
    schema["enum"].as_array().map(Vec::as_slice).or(schema.get("const").map(std::slice::from_ref))
}

fn enforceable(schema: &Value) -> Result<(), String> {
    let found = UNENFORCED.into_iter().find(|keyword| schema.get(keyword).is_some());
    found.map_or(Ok(()), |keyword| Err(format!("{keyword}, in this model's spelling of calls,")))
}
