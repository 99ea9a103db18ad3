//! Grammar rules for the values that a schema admits, in JSON or in a model family's own notation for arguments.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::formats::GEMMA_QUOTE;
use super::rules::{Rules, literal};
use super::strings::{self, ANY_CHARACTER, UNESCAPED};
use crate::text::schema::{
    Array, Count, Enforced, Graph, Node, NumberGrammar, Object, Omissions, ROOT, Shape, Strings, Unlisted, search_regex,
};

/// The text of a key that the schema does not list. It has no `\u`, with which it could spell a listed key after all.
const JSON_KEY: &str = r#"/([^"\\\x00-\x1F\x7F]|\\["\\bfnrt])*/"#;
/// `patternProperties` applies to the decoded key, so a key that is matched against patterns may have no escapes.
const UNESCAPED_KEY: &str = r#"/[^"\\\x00-\x1F\x7F]*/"#;
const GEMMA_KEY: &str = "/[0-9A-Za-z_.-]+/";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Notation {
    /// On one line, with at most one space in a row, so that it cannot pad without end.
    Json,
    /// Keys are bare, and strings stand unescaped between Gemma's own quotes.
    Gemma,
    /// Each argument is an element. A string stands there as it is, and any other value as JSON.
    Elements(Elements),
}

/// The text around the key and the value of an argument that is an element.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Elements {
    pub before_key: &'static str,
    pub after_key: &'static str,
    pub before_end: &'static str,
    /// The tag that ends a value, and so cannot be in one.
    pub end: &'static str,
    pub after_end: &'static str,
    /// What follows the last argument.
    pub closer: &'static str,
}

/// Adds the rules for a whole schema, and returns the expression for its values.
pub(super) fn write_rules(
    rules: &mut Rules,
    graph: &Graph,
    notation: Notation,
    omissions: &mut Omissions,
) -> Enforced<String> {
    let mut writer = RuleWriter { rules, graph, notation, omissions, names: HashMap::new(), pending: Vec::new() };
    let root = match notation {
        Notation::Elements(elements) => writer.elements(elements)?,
        _ => writer.value(ROOT)?,
    };
    while let Some(node) = writer.pending.pop() {
        let expression = writer.any_of(graph.shapes(node).iter())?;
        writer.rules.define(&writer.names[&node], &expression);
    }
    Ok(root)
}

struct RuleWriter<'s, 'a> {
    rules: &'s mut Rules<'a>,
    graph: &'s Graph<'s>,
    notation: Notation,
    omissions: &'s mut Omissions,
    names: HashMap<Node, String>,
    /// Nodes that have a name, but no rule yet.
    pending: Vec<Node>,
}

/// The expressions for an object's properties, each with its key and its value.
struct Members<'m> {
    listed: Vec<Member>,
    /// Any one property whose name the answer chooses.
    unlisted: Option<String>,
    size: Count,
    separator: &'m str,
    closer: &'m str,
}

struct Member {
    expression: String,
    required: bool,
}

fn unsupported_in_notation(what: &str) -> String {
    format!("{what}, in this model's spelling of calls,")
}

impl<'s> RuleWriter<'s, '_> {
    fn has_value(&self, node: Node) -> bool {
        !self.graph.shapes(node).is_empty()
    }

    fn separator(&self) -> &'static str {
        if self.notation == Notation::Gemma { r#"",""# } else { "/, ?/" }
    }

    /// The name of a node's rule.
    fn value(&mut self, node: Node) -> Enforced<String> {
        if let Some(name) = self.names.get(&node) {
            return Ok(name.clone());
        }
        let shapes = self.graph.shapes(node);
        let name = if shapes.iter().any(|shape| matches!(shape, Shape::Array(_) | Shape::Object(_))) {
            self.pending.push(node);
            self.rules.reserve()
        } else {
            let expression = self.any_of(shapes.iter())?;
            self.rules.rule(&expression)
        };
        self.names.insert(node, name.clone());
        Ok(name)
    }

    fn any_of(&mut self, shapes: impl Iterator<Item = &'s Shape<'s>>) -> Enforced<String> {
        let mut alternatives = Vec::new();
        // These become one terminal each, so that a long `enum` is one item to the parser.
        let mut plain = Vec::new();
        let mut gemma_strings = Vec::new();
        let quote = self.rules.marker(GEMMA_QUOTE);
        for shape in shapes {
            self.rules.check_size()?;
            match shape {
                Shape::Constant(Value::String(text)) if self.notation == Notation::Gemma => match text.as_str() {
                    "" => alternatives.push(format!("{quote} {quote}")),
                    _ => gemma_strings.push(raw_literal(text, GEMMA_QUOTE)?),
                },
                Shape::Constant(value) => plain.push(literal(&value.to_string())),
                Shape::Number(numbers) => match numbers.grammar(self.omissions) {
                    NumberGrammar::Regex(regex) => plain.push(self.rules.terminal(&format!("/{regex}/"))),
                    NumberGrammar::Schema(schema) => alternatives.push(self.json(schema)),
                },
                Shape::String(strings) if self.notation == Notation::Gemma => {
                    alternatives.push(format!("{quote} {}", self.raw_string(strings, "", GEMMA_QUOTE)));
                }
                Shape::String(strings) => alternatives.push(match strings::json_schema(strings) {
                    Some(schema) => self.json(schema),
                    None => self.rules.terminal(&format!(r#""\"" {} "\"""#, strings::unescaped(strings, UNESCAPED))),
                }),
                Shape::Array(array) => alternatives.push(self.array(array)?),
                Shape::Object(object) => alternatives.push(self.object(object)?),
            }
        }
        if !plain.is_empty() {
            alternatives.push(self.rules.terminal(&plain.join(" | ")));
        }
        if !gemma_strings.is_empty() {
            alternatives.push(format!("{quote} {} {quote}", self.rules.terminal(&gemma_strings.join(" | "))));
        }
        alternatives.sort();
        alternatives.dedup();
        Ok(alternatives.join(" | "))
    }

    /// A rule for a string or a number, from a schema that llguidance compiles by itself.
    fn json(&mut self, mut schema: Value) -> String {
        schema["x-guidance"] = json!({"whitespace_flexible": false});
        self.rules.rule(&format!("%json {schema}"))
    }

    /// An expression for a string without escapes, then `padding`, and then the marker that ends it.
    fn raw_string(&mut self, strings: &Strings, padding: &str, end: &str) -> String {
        if !strings::is_constrained(strings) {
            return self.rules.until(end);
        }
        let ending = self.rules.marker(&format!("{padding}{end}"));
        let mut alternatives = Vec::from_iter(strings.admits_empty.then(|| ending.clone()));
        if strings.length.max != Some(0) {
            let content = format!("({} & {})", strings::unescaped(strings, ANY_CHARACTER), strings::without(end));
            // The lexer never backtracks, so a marker that is text has to be part of the same lexeme.
            alternatives.push(match self.rules.is_control(end) {
                true => format!(
                    "{} {}",
                    self.rules.terminal(&format!("{content} {}", literal(padding))),
                    self.rules.marker(end)
                ),
                false => self.rules.terminal(&format!("{content} {ending}")),
            });
        }
        self.rules.rule(&alternatives.join(" | "))
    }

    /// Items of the prefix get a rule each, built from the last to the first. The items after them share a repetition.
    fn array(&mut self, array: &Array) -> Enforced<String> {
        let Count { min, max } = array.length;
        let item_at = |index: usize| array.prefix.get(index).copied().unwrap_or(array.rest);
        // The first item is always spelled out, because it alone has no separator before it.
        let spelled_out = array.prefix.len().max(1);
        let first_impossible = (0..=spelled_out).find(|&index| !self.has_value(item_at(index)));
        // The array has to end before an item that no value fits.
        let max = max.into_iter().chain(first_impossible).min();
        let spelled_out = spelled_out.min(max.unwrap_or(usize::MAX));

        let mut following = r#""]""#.to_owned();
        if max != Some(spelled_out) {
            let more = Count { min: min.saturating_sub(spelled_out), max: max.map(|max| max - spelled_out) };
            following = format!("({} {}){} {following}", self.separator(), self.value(array.rest)?, repetition(more));
        }
        for index in (0..spelled_out).rev() {
            self.rules.check_size()?;
            let separator = if index == 0 { "" } else { self.separator() };
            let or_end = if index >= min { r#" | "]""# } else { "" };
            let item = self.value(item_at(index))?;
            following = self.rules.rule(&format!("{separator} {item} {following}{or_end}"));
        }
        Ok(format!(r#""[" {following}"#))
    }

    fn object(&mut self, object: &Object) -> Enforced<String> {
        let is_gemma = self.notation == Notation::Gemma;
        let colon = if is_gemma { r#"":""# } else { "/: ?/" };
        let mut listed = Vec::new();
        for property in &object.properties {
            if self.has_value(property.value) {
                let key = if is_gemma { bare_key(&property.name)? } else { literal(&literal(&property.name)) };
                let expression = format!("{key} {colon} {}", self.value(property.value)?);
                listed.push(Member { expression, required: property.required });
            }
        }
        let mut unlisted = Vec::new();
        for Unlisted { pattern, value } in &object.unlisted {
            // Gemma is known to spell only simple keys, so it chooses its own only where the schema lists none.
            if self.has_value(*value) && (!is_gemma || object.properties.is_empty()) {
                unlisted.push(format!("{} {colon} {}", self.unlisted_key(object, *pattern)?, self.value(*value)?));
            }
        }
        let unlisted = (!unlisted.is_empty()).then(|| self.rules.rule(&unlisted.join(" | ")));
        let members = Members { listed, unlisted, size: object.size, separator: self.separator(), closer: r#""}""# };
        Ok(format!(r#""{{" {}"#, self.members(members, object)?))
    }

    /// A key that is not listed, and that matches `pattern` alone among the object's patterns.
    fn unlisted_key(&mut self, object: &Object, pattern: Option<&str>) -> Enforced<String> {
        self.rules.check_size()?;
        let is_gemma = self.notation == Notation::Gemma;
        let any_key = if is_gemma {
            GEMMA_KEY
        } else if object.patterns.is_empty() {
            JSON_KEY
        } else {
            UNESCAPED_KEY
        };
        let mut conditions = vec![any_key.to_owned()];
        conditions.extend(object.keys.iter().map(|keys| strings::unescaped(keys, UNESCAPED)));
        for &candidate in &object.patterns {
            let negation = if pattern == Some(candidate) { "" } else { "~" };
            conditions.push(format!("{negation}/{}/", search_regex(candidate)));
        }
        if !object.properties.is_empty() {
            let escaped = |name: &str| {
                let quoted = literal(name);
                literal(&quoted[1..quoted.len() - 1])
            };
            let taken = Vec::from_iter(object.properties.iter().map(|property| escaped(&property.name)));
            conditions.push(format!("~({})", taken.join(" | ")));
        }
        let key = conditions.join(" & ");
        Ok(self.rules.terminal(&if is_gemma { key } else { format!(r#""\"" ({key}) "\"""#) }))
    }

    /// The listed properties in order, then any others, and then the closer.
    fn members(&mut self, mut members: Members, object: &Object) -> Enforced<String> {
        if let Some(expression) = self.counted_members(&members)? {
            return Ok(expression);
        }
        self.omissions.add("a minProperties that counts on properties which are not listed", object.origin);
        members.size.min = 0;
        self.counted_members(&members)?.ok_or_else(|| "an object that no value fits".into())
    }

    /// None if the object cannot be made to have as many properties as it must.
    ///
    /// There is one rule for each listed property and each count of the properties before it, and that rule admits the
    /// rest of the object. With no maximum, all counts from the minimum on are alike, and share a rule.
    fn counted_members(&mut self, members: &Members) -> Enforced<Option<String>> {
        let Members { listed, separator, size, .. } = members;
        // A bound that every object meets anyway is dropped, so that it needs no counting.
        let max = size.max.filter(|&max| members.unlisted.is_some() || max < listed.len());
        let mut required_before = listed.iter().filter(|member| member.required).count();
        let min = if size.min > required_before { size.min } else { 0 };
        let highest_count = max.unwrap_or(min.max(1));

        // The rules are built from the end. This holds the rule for the rest of the object, by the count so far.
        let mut following = HashMap::new();
        for count in required_before.min(highest_count)..=listed.len().min(highest_count) {
            let missing = Count { min: min.saturating_sub(count), max: max.map(|max| max - count) };
            if let Some(rule) = self.unlisted_members(members, missing, count == 0) {
                following.insert(count, rule);
            }
        }
        for (index, member) in listed.iter().enumerate().rev() {
            required_before -= usize::from(member.required);
            let mut from_here = HashMap::new();
            for count in required_before.min(highest_count)..=index.min(highest_count) {
                self.rules.check_size()?;
                let separator = if count == 0 { "" } else { separator };
                let next_count = if max.is_some() { count + 1 } else { highest_count.min(count + 1) };
                let mut ways = Vec::new();
                if let Some(rest) = following.get(&next_count) {
                    ways.push(format!("{separator} {} {rest}", member.expression));
                }
                if !member.required
                    && let Some(rest) = following.get(&count)
                {
                    ways.push(rest.clone());
                }
                if !ways.is_empty() {
                    from_here.insert(count, self.rules.rule(&ways.join(" | ")));
                }
            }
            following = from_here;
        }
        Ok(following.remove(&0))
    }

    /// The end of an object, with `count` properties that are not listed. None if there cannot be that many.
    fn unlisted_members(&mut self, members: &Members, count: Count, is_first: bool) -> Option<String> {
        let Members { separator, closer, .. } = members;
        let Some(member) = members.unlisted.as_ref().filter(|_| count.max != Some(0)) else {
            return (count.min == 0).then(|| closer.to_string());
        };
        // A grammar cannot make two free keys differ, and a repeated key counts once. So it can promise only one.
        if count.min > 1 {
            return None;
        }
        let more = Count { min: 0, max: count.max.map(|max| max - 1) };
        let more =
            if more.max == Some(0) { String::new() } else { format!("({separator} {member}){}", repetition(more)) };
        let before = if is_first { "" } else { separator };
        let or_none = if count.min == 0 { format!(" | {closer}") } else { String::new() };
        Some(self.rules.rule(&format!("{before} {member} {more} {closer}{or_none}")))
    }

    /// The arguments of a call as elements, and the closer after them.
    fn elements(&mut self, elements: Elements) -> Enforced<String> {
        let closer = self.rules.marker(elements.closer);
        let mut alternatives = Vec::new();
        for shape in self.graph.shapes(ROOT) {
            let Shape::Object(object) = shape else { continue };
            let mut listed = Vec::new();
            for property in &object.properties {
                if self.has_value(property.value) {
                    if property.name.contains(['<', '>', '\n']) || property.name != property.name.trim() {
                        return Err(unsupported_in_notation(&format!("the key \"{:.60}\"", property.name)));
                    }
                    let [before, after] = [elements.before_key, elements.after_key].map(|tag| self.rules.marker(tag));
                    let value = self.element_value(self.graph.shapes(property.value), elements)?;
                    let expression = format!("{before} {} {after} {value}", literal(&property.name));
                    listed.push(Member { expression, required: property.required });
                }
            }
            let members = Members { listed, unlisted: None, size: object.size, separator: "", closer: &closer };
            alternatives.push(self.members(members, object)?);
        }
        Ok(self.rules.rule(&alternatives.join(" | ")))
    }

    /// An element's value, and all that follows it in the element. `Signatures::argument` parses what this admits.
    fn element_value(&mut self, shapes: &'s [Shape<'s>], elements: Elements) -> Enforced<String> {
        let Elements { before_end, end, after_end, .. } = elements;
        let ending = self.rules.marker(&format!("{before_end}{end}{after_end}"));
        let takes_any_text = |shape: &Shape| matches!(shape, Shape::String(strings) if strings.declared);
        let mut alternatives = Vec::new();
        let mut string_constants = Vec::new();
        let mut in_json = Vec::new();
        for shape in shapes {
            match shape {
                Shape::String(strings) if strings.declared => {
                    let string = self.raw_string(strings, before_end, end);
                    let expression = format!("{string} {}", self.rules.marker(after_end));
                    // Any text is read as such a string, so the other shapes add nothing.
                    if !strings::is_constrained(strings) {
                        return Ok(expression);
                    }
                    alternatives.push(expression);
                }
                Shape::Constant(Value::String(text)) if text.is_empty() => alternatives.push(ending.clone()),
                Shape::Constant(Value::String(text)) => string_constants.push(raw_literal(text, end)?),
                // Beside a string, only null is read as JSON.
                Shape::Constant(Value::Null) => in_json.push(shape),
                other if !shapes.iter().any(takes_any_text) => in_json.push(other),
                _ => {}
            }
        }
        if !string_constants.is_empty() {
            let constants = format!("({})", string_constants.join(" | "));
            alternatives.push(match self.rules.is_control(end) {
                true => format!("{} {ending}", self.rules.terminal(&constants)),
                false => self.rules.terminal(&format!("{constants} {ending}")),
            });
        }
        if !in_json.is_empty() {
            alternatives.push(format!("({}) {ending}", self.any_of(in_json.into_iter())?));
        }
        Ok(self.rules.rule(&alternatives.join(" | ")))
    }
}

fn repetition(count: Count) -> String {
    match count {
        Count { min: 0, max: None } => "*".into(),
        Count { min, max: None } => format!("{{{min},}}"),
        Count { min, max: Some(max) } => format!("{{{min},{max}}}"),
    }
}

/// A literal for text that is written without escapes, and so cannot contain `end`, the marker that ends it.
fn raw_literal(text: &str, end: &str) -> Enforced<String> {
    if text.contains(end) { Err(unsupported_in_notation(&format!("\"{text:.60}\""))) } else { Ok(literal(text)) }
}

/// A literal for a key in Gemma's notation. It has no quotes, so the parser finds it by the punctuation around it.
fn bare_key(name: &str) -> Enforced<String> {
    if !super::loose_json::can_be_bare(name) {
        return Err(unsupported_in_notation(&format!("the key \"{name:.60}\"")));
    }
    Ok(literal(name))
}
