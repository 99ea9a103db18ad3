//! Collects the rules of a grammar, in llguidance's dialect of Lark.

use std::collections::HashMap;

use serde_json::Value;

use crate::text::Text;
use crate::text::schema::Enforced;

/// The size limit of a grammar, in bytes.
pub(super) const MOST_BYTES: usize = 4 << 20;

/// Quotes `text` as a Lark string, which is a valid JSON string too. Only Lark needs the delete character escaped.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

pub(super) struct Rules<'a> {
    text: &'a Text,
    pub lines: String,
    /// How many names have been given out.
    count: usize,
    /// The name of each expression, so that one which comes up again adds no rule.
    names: HashMap<String, String>,
}

impl<'a> Rules<'a> {
    pub fn new(text: &'a Text) -> Self {
        Rules { text, lines: String::new(), count: 0, names: HashMap::new() }
    }

    pub fn checkpoint(&self) -> usize {
        self.lines.len()
    }

    /// Drops the rules that were defined after a checkpoint. Their names are not given out again.
    pub fn roll_back(&mut self, checkpoint: usize) {
        self.lines.truncate(checkpoint);
        self.names.clear();
    }

    /// A name for a rule that is defined later, so that it can refer to itself.
    pub fn reserve(&mut self) -> String {
        self.count += 1;
        format!("part{}", self.count)
    }

    pub fn define(&mut self, name: &str, expression: &str) {
        self.lines.extend([name, ": ", expression, "\n"]);
    }

    /// Defines a parser rule for `expression`, and returns its name.
    pub fn rule(&mut self, expression: &str) -> String {
        self.named("part", "", expression)
    }

    /// Defines a terminal for an expression of literals and regexes, and returns its name. The lexer matches it as one
    /// piece, far faster than the parser would.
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

    pub fn check_size(&self) -> Enforced<()> {
        if self.lines.len() <= MOST_BYTES { Ok(()) } else { Err("a schema this large".into()) }
    }

    pub fn is_control(&self, spelling: &str) -> bool {
        self.text.control(spelling).is_some()
    }

    /// An expression for text with markers. In llguidance a literal never matches a control token, so one is given by its id.
    pub fn marker(&self, spelling: &str) -> String {
        let mut pieces = Vec::new();
        let mut done = 0;
        for found in self.text.tokenizer.control_tokens.find(spelling) {
            pieces.extend((found.range.start > done).then(|| literal(&spelling[done..found.range.start])));
            pieces.push(format!("<[{}]>", found.id));
            done = found.range.end;
        }
        pieces.extend((done < spelling.len()).then(|| literal(&spelling[done..])));
        pieces.join(" ")
    }

    /// A rule for any text up to and including a marker.
    pub fn until(&mut self, spelling: &str) -> String {
        match self.text.control(spelling) {
            Some(_) => self.rule(&format!("/(?s:.+)/? {}", self.marker(spelling))),
            None => self.named("part", "[lazy]", &format!("/(?s:.*)/ {}", literal(spelling))),
        }
    }
}
