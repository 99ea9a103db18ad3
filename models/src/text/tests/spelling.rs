//! Tool calls as a format writes them, in pieces, so that a test can make one slip in them.

use std::cell::RefCell;

use serde_json::Value;

use crate::text::{CallFormat, ToolCall};

#[derive(Clone, Debug)]
pub enum Piece {
    /// A marker, which a model may leave out or write twice.
    Mark(String),
    /// A name, or the white space and punctuation of the markup.
    Text(String),
    Json(Value),
    /// A value without quotes or escapes. White space beside it would be part of it.
    Raw(String),
}

#[derive(Default)]
pub struct Spelling(RefCell<Vec<Piece>>);

/// Writes one call.
pub struct CallSpelling<'a> {
    pub call: &'a ToolCall,
    out: &'a Spelling,
}

impl Spelling {
    pub fn pieces(format: &CallFormat, calls: &[ToolCall]) -> Vec<Piece> {
        let mut spelling = Spelling::default();
        (format.spell)(calls, &mut spelling);
        spelling.0.into_inner()
    }

    pub fn mark(&self, marker: &str) -> &Self {
        self.0.borrow_mut().push(Piece::Mark(marker.into()));
        self
    }

    /// Writes `separator` before it yields each call but the first.
    pub fn separated<'a>(
        &'a self,
        calls: &'a [ToolCall],
        separator: &'a str,
    ) -> impl Iterator<Item = CallSpelling<'a>> {
        calls.iter().enumerate().map(move |(index, call)| {
            let spelling = CallSpelling { call, out: self };
            spelling.text(if index > 0 { separator } else { "" });
            spelling
        })
    }
}

impl CallSpelling<'_> {
    fn push(&self, piece: Piece) -> &Self {
        self.out.0.borrow_mut().push(piece);
        self
    }

    pub fn mark(&self, marker: &str) -> &Self {
        self.push(Piece::Mark(marker.into()))
    }

    pub fn text(&self, text: &str) -> &Self {
        self.push(Piece::Text(text.into()))
    }

    pub fn raw(&self, text: &str) -> &Self {
        self.push(Piece::Raw(text.into()))
    }

    pub fn name(&self) -> &Self {
        self.text(&self.call.name)
    }

    pub fn arguments(&self) -> &Self {
        self.push(Piece::Json(self.call.arguments.clone()))
    }

    pub fn named_object(&self, key: &str) -> &Self {
        self.push(Piece::Json(serde_json::json!({"name": self.call.name, key: self.call.arguments})))
    }

    /// Each key, with its string or else its JSON.
    pub fn raw_arguments(&self) -> Vec<(String, String)> {
        let text = |value: &Value| value.as_str().map_or_else(|| json(value, JSON), str::to_owned);
        self.call.arguments.as_object().unwrap().iter().map(|(key, value)| (key.clone(), text(value))).collect()
    }

    /// With bare keys, and strings between this quote.
    pub fn arguments_between(&self, quote: &str) -> &Self {
        self.value_between(&self.call.arguments, quote)
    }

    fn value_between(&self, value: &Value, quote: &str) -> &Self {
        let (opener, closer, members): (_, _, Vec<_>) = match value {
            Value::String(text) => return self.mark(quote).raw(text).mark(quote),
            Value::Array(items) => ("[", "]", items.iter().map(|item| (String::new(), item)).collect()),
            Value::Object(fields) => ("{", "}", fields.iter().map(|(key, field)| (format!("{key}:"), field)).collect()),
            other => return self.text(&other.to_string()),
        };
        self.text(opener);
        for (index, (key, member)) in members.into_iter().enumerate() {
            self.text(if index > 0 { "," } else { "" }).text(&key).value_between(member, quote);
        }
        self.text(closer)
    }
}

/// The quotes of strings, and the words for true, false and null.
#[derive(Clone, Copy)]
pub struct Style {
    quotes: [char; 2],
    words: [&'static str; 3],
}

pub const JSON: Style = Style { quotes: ['"', '"'], words: ["true", "false", "null"] };
pub const PYTHON: Style = Style { quotes: ['\'', '\''], words: ["True", "False", "None"] };
pub const CURLY: Style = Style { quotes: ['“', '”'], ..JSON };

/// With the spaces that Python's `json.dumps` writes.
fn json(value: &Value, style: Style) -> String {
    let [open, close] = style.quotes;
    match value {
        Value::Bool(flag) => style.words[usize::from(!flag)].into(),
        Value::Null => style.words[2].into(),
        Value::Number(number) => number.to_string(),
        Value::String(text) => {
            let escaped = text.replace('\\', r"\\").replace('\n', r"\n").replace(close, &format!("\\{close}"));
            format!("{open}{escaped}{close}")
        }
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(|item| json(item, style))).join(", ")),
        Value::Object(fields) => {
            let members = fields.iter().map(|(key, field)| format!("{open}{key}{close}: {}", json(field, style)));
            format!("{{{}}}", Vec::from_iter(members).join(", "))
        }
    }
}

pub fn joined(pieces: &[Piece], style: Style) -> String {
    let spell = |piece: &Piece| match piece {
        Piece::Mark(text) | Piece::Text(text) | Piece::Raw(text) => text.clone(),
        Piece::Json(value) => json(value, style),
    };
    pieces.iter().map(spell).collect()
}
