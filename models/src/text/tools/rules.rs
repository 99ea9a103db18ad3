//! The rules of a grammar in llguidance's dialect of Lark, as they are collected.

use std::collections::HashMap;

use serde_json::Value;

use crate::text::Text;
use crate::text::schema::Enforced;

/// The longest grammar.
pub(super) const MOST_BYTES: usize = 4 << 20;

/// A string in Lark, which is one in JSON too. Lark alone needs the delete character escaped.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) struct Rules<'a> {
    text: &'a Text,
    pub lines: String,
    count: usize,
    /// The name of each expression, so that one which comes up again adds no rule.
    names: HashMap<String, String>,
}

impl<'a> Rules<'a> {
    pub fn new(text: &'a Text) -> Self {
        Rules { text, lines: String::new(), count: 0, names: HashMap::new() }
    }

    /// A name for a rule that is defined later, so that it can refer to itself.
    pub fn reserve(&mut self) -> String {
        self.count += 1;
        format!("part{}", self.count)
    }

    pub fn define(&mut self, name: &str, expression: &str) {
        self.lines.extend([name, ": ", expression, "\n"]);
    }

    /// Names an expression for the parser.
    pub fn rule(&mut self, expression: &str) -> String {
        self.named("part", "", expression)
    }

    /// Names an expression of literals and regexes. The lexer matches it as one piece, far faster than the parser would.
    pub fn terminal(&mut self, expression: &str) -> String {
        self.named("PART", "", expression)
    }

    fn named(&mut self, stem: &str, attributes: &str, expression: &str) -> String {
        let key = format!("{stem}{attributes}:{expression}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        self.count += 1;
        let name = format!("{stem}{}", self.count);
        self.define(&format!("{name}{attributes}"), expression);
        self.names.insert(key, name.clone());
        name
    }

    pub fn has_room(&self) -> Enforced<()> {
        if self.lines.len() <= MOST_BYTES { Ok(()) } else { Err("a schema this large".into()) }
    }

    /// Text never matches a control token, so that is named by its id.
    pub fn marker(&self, spelling: &str) -> String {
        self.text.control(spelling).map_or_else(|| literal(spelling), |id| format!("<[{id}]>"))
    }

    /// Any text, up to and with a marker.
    pub fn until(&mut self, spelling: &str) -> String {
        match self.text.control(spelling) {
            Some(_) => self.rule(&format!("/(?s:.+)/? {}", self.marker(spelling))),
            None => self.named("part", "[lazy]", &format!("/(?s:.*)/ {}", literal(spelling))),
        }
    }
}
