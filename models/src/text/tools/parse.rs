//! The steps from which each format's parser is made.
//!
//! Models slip, so a parser passes over missing and doubled markers wherever the call's meaning is beyond doubt. Where it is
//! not, the block is malformed, and stays text.

use serde_json::{Map, Value};

use super::signatures::Signatures;
use super::{ToolCall, loose_json};

/// The most places at which one value, or one answer's reasoning, is tried for a slip. Each try may read all the rest.
pub(super) const MAX_RECOVERIES: usize = 16;
/// The keys that models give a call's arguments.
const ARGUMENT_KEYS: [&str; 3] = ["arguments", "parameters", "args"];

pub(super) enum ParseError {
    /// The body ends inside a value, so a closing marker that follows it is part of that value.
    Unterminated,
    Malformed,
}

pub(super) type Parsed<T> = Result<T, ParseError>;

/// Arguments as an object. They may also come as a string that holds one. Null or a blank string means no arguments.
pub(super) fn arguments(value: Value) -> Option<Value> {
    match value {
        Value::Null => Some(Map::new().into()),
        Value::String(text) if text.trim().is_empty() => Some(Map::new().into()),
        Value::String(text) => loose_json::whole(&text).filter(Value::is_object),
        other => Some(other).filter(Value::is_object),
    }
}

/// A block of calls, as far as it is still to be read.
pub(super) struct Cursor<'a> {
    pub rest: &'a str,
    pub tools: &'a Signatures,
    /// Whether its closing marker follows it.
    pub is_closed: bool,
    /// Whether the model ends its turn after it.
    pub ends_turn: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str, tools: &'a Signatures) -> Cursor<'a> {
        Cursor { rest: text, tools, is_closed: false, ends_turn: false }
    }

    /// A call, which has no id yet.
    pub fn call(name: &str, given: Value) -> Parsed<ToolCall> {
        if name.is_empty() || name.contains(char::is_whitespace) {
            return Err(ParseError::Malformed);
        }
        Ok(ToolCall::new("", name, arguments(given).ok_or(ParseError::Malformed)?))
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.trim_start().is_empty()
    }

    /// Passes over any number of these markers, with white space before each. Returns whether there was one.
    pub fn skip_all(&mut self, markers: &[&str]) -> bool {
        let len = self.rest.len();
        while let Some(rest) = markers.iter().find_map(|marker| self.rest.trim_start().strip_prefix(marker)) {
            self.rest = rest;
        }
        self.rest.len() < len
    }

    /// Reads one or more calls, each with `call`, and passes over the markers that may stand `between` them.
    pub fn each_call(&mut self, between: &[&str], call: fn(&mut Cursor) -> Parsed<ToolCall>) -> Parsed<Vec<ToolCall>> {
        let mut calls = Vec::new();
        self.skip_all(between);
        while calls.is_empty() || !self.is_at_end() {
            calls.push(call(self)?);
            self.skip_all(between);
        }
        Ok(calls)
    }

    /// Takes a word that stands outside quotes, up to white space, a marker or the arguments.
    pub fn name(&mut self) -> Parsed<&'a str> {
        let text = self.rest.trim_start();
        let (name, rest) =
            text.split_at(text.find(|c: char| c.is_whitespace() || "<[{`".contains(c)).unwrap_or(text.len()));
        self.rest = rest;
        Some(name.trim_matches(['"', '\''])).filter(|name| !name.is_empty()).ok_or(ParseError::Malformed)
    }

    /// Takes the JSON that has a call's arguments.
    pub fn call_with_json(&mut self, name: &str) -> Parsed<ToolCall> {
        Cursor::call(name, loose_json::take_value(&mut self.rest)?)
    }

    /// Reads objects that have a name and arguments. They may be in a list, or follow one another.
    pub fn named_objects(&mut self, openers: &[&str]) -> Parsed<Vec<ToolCall>> {
        let between = [openers, &["[", "]", ",", ";", "```json", "```"]].concat();
        self.each_call(&between, |body| {
            let Value::Object(object) = body.object()? else { return Err(ParseError::Malformed) };
            let call = body.named_object(object)?;
            // Only a brace that ends the block is surely one too many, and has not closed the arguments early.
            if body.rest.trim() == "}" {
                body.rest = "";
            }
            Ok(call)
        })
    }

    /// Takes a call's object. Its last brace may be missing, if there is no inner object that could have lost it instead.
    fn object(&mut self) -> Parsed<Value> {
        let text = self.rest;
        match loose_json::take_value(&mut self.rest) {
            Err(ParseError::Malformed)
                if self.is_closed && text.matches('{').count() == 2 && text.trim_end().ends_with('}') =>
            {
                self.rest = "";
                loose_json::whole(&format!("{text}}}")).ok_or(ParseError::Malformed)
            }
            other => other,
        }
    }

    fn named_object(&self, mut object: Map<String, Value>) -> Parsed<ToolCall> {
        if let Some(Value::Object(inner)) = object.get_mut("function") {
            object = std::mem::take(inner);
        }
        let Some(Value::String(name)) = object.shift_remove("name") else { return Err(ParseError::Malformed) };
        let name = name.trim();
        let given = ARGUMENT_KEYS.iter().find_map(|&key| object.shift_remove(key));
        let is_parameter = |key: &String| self.tools.declares(name, key);
        object.retain(|key, _| !matches!(key.as_str(), "id" | "type") || (given.is_none() && is_parameter(key)));
        match given {
            Some(given) if !object.keys().any(is_parameter) => Cursor::call(name, given),
            // The arguments stand beside the name.
            None if object.keys().all(is_parameter) => Cursor::call(name, object.into()),
            _ => Err(ParseError::Malformed),
        }
    }
}
