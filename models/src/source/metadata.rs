//! Typed settings by key, from a GGUF header or a JSON file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// One setting. Every width of integer and float is held in the widest.
#[allow(missing_docs)]
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    /// This is only for writing GGUF. A list of booleans is read as [`Value::Integers`].
    Bools(Vec<bool>),
    /// This is only for writing GGUF. A list of bytes is read as [`Value::Integers`].
    Bytes(Vec<u8>),
    Integers(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    /// A list of lists or of mixed kinds, or the place of a JSON object, whose members have keys of their own.
    Other,
}

impl From<usize> for Value {
    fn from(number: usize) -> Value {
        Value::Integer(number as i128)
    }
}

impl FromIterator<usize> for Value {
    fn from_iter<I: IntoIterator<Item = usize>>(numbers: I) -> Value {
        Value::Integers(numbers.into_iter().map(|number| number as i64).collect())
    }
}

impl From<f32> for Value {
    fn from(number: f32) -> Value {
        Value::Float(number.into())
    }
}

/// A type that a setting can be read as.
pub trait FromValue<'a>: Sized {
    /// What an error message calls this type.
    const EXPECTED: &'static str;

    /// The setting, if it is of this type and in its range.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty, $expected:literal, { $($pattern:pat => $result:expr),+ })+) => {$(
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $result,)+
                    _ => None,
                }
            }
        }
    )+};
}

from_value! {
    bool, "true or false", { Value::Bool(flag) => Some(*flag) }
    u32, "an unsigned 32-bit integer", { Value::Integer(number) => (*number).try_into().ok() }
    usize, "an unsigned integer", { Value::Integer(number) => (*number).try_into().ok() }
    i64, "an integer", { Value::Integer(number) => (*number).try_into().ok() }
    f32, "a finite number", {
        Value::Float(number) => Some(*number as f32).filter(|number| number.is_finite()),
        Value::Integer(number) => Some(*number as f32)
    }
    &'a str, "a string", { Value::Text(text) => Some(text) }
    &'a [i64], "a list of integers", { Value::Integers(list) => Some(list) }
    &'a [f32], "a list of floats", { Value::Floats(list) => Some(list) }
    &'a [String], "a list of strings", { Value::Texts(list) => Some(list) }
}

/// The settings of one file.
#[derive(Clone, Debug)]
pub struct Metadata {
    path: PathBuf,
    values: HashMap<String, Value>,
}

impl Metadata {
    /// Settings whose errors will name `path`.
    pub fn new(path: &Path, values: HashMap<String, Value>) -> Metadata {
        Metadata { path: path.to_owned(), values }
    }

    /// Reads a JSON object. The keys of nested objects are joined by dots, as GGUF's are.
    pub fn read_json(path: &Path) -> Result<Metadata> {
        let mut values = HashMap::new();
        flatten("", super::read_json(path)?, &mut values);
        Ok(Metadata::new(path, values))
    }

    /// The settings inside one object, as if they stood alone.
    pub fn section(&self, name: &str) -> Metadata {
        let prefix = format!("{name}.");
        let inner =
            self.values.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.into(), value.clone())));
        Metadata::new(&self.path, inner.collect())
    }

    /// Sets a key that is absent.
    pub fn default_to(&mut self, key: &str, value: &Value) {
        self.values.entry(key.to_owned()).or_insert_with(|| value.clone());
    }

    /// Sets a key.
    pub fn set(&mut self, key: &str, value: &Value) {
        self.values.insert(key.to_owned(), value.clone());
    }

    /// Shortens a list to `len` items.
    pub fn truncate_list(&mut self, key: &str, len: usize) {
        match self.values.get_mut(key) {
            Some(Value::Integers(list)) => list.truncate(len),
            Some(Value::Floats(list)) => list.truncate(len),
            Some(Value::Texts(list)) => list.truncate(len),
            _ => {}
        }
    }

    /// A copy without the tokenizer, which is nearly all of a header.
    pub fn without_tokenizer(&self) -> Metadata {
        let kept = self.values.iter().filter(|(key, _)| !key.starts_with("tokenizer."));
        Metadata::new(&self.path, kept.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    /// The file that these came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every setting, in the order of their keys.
    pub fn into_settings(self) -> Vec<(String, Value)> {
        let mut settings = Vec::from_iter(self.values);
        settings.sort_by(|a, b| a.0.cmp(&b.0));
        settings
    }

    /// Every key, in no order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// A setting of whatever type.
    pub fn value(&self, key: &str) -> Option<&Value> {
        self.values.get(key)
    }

    /// A setting that may be absent or null. One of another type is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong = || Error::corrupt(&self.path, format_args!("{key} is not {}", T::EXPECTED));
        match self.value(key) {
            None | Some(Value::Null) => Ok(None),
            Some(value) => T::from_value(value).map(Some).ok_or_else(wrong),
        }
    }

    /// A setting that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::corrupt(&self.path, format_args!("it has no {key}")))
    }
}

fn flatten(prefix: &str, object: serde_json::Map<String, serde_json::Value>, out: &mut HashMap<String, Value>) {
    use serde_json::Value as Json;
    for (key, json) in object {
        let value = match json {
            Json::Object(inner) => {
                flatten(&format!("{prefix}{key}."), inner, out);
                Value::Other
            }
            Json::Null => Value::Null,
            Json::Bool(flag) => Value::Bool(flag),
            Json::Number(number) => {
                number.as_i128().map(Value::Integer).or(number.as_f64().map(Value::Float)).unwrap_or(Value::Other)
            }
            Json::String(text) => Value::Text(text),
            Json::Array(items) => list_value(&items),
        };
        out.insert(format!("{prefix}{key}"), value);
    }
}

/// A list of integers, of floats or of strings: the first of those that fits every item.
fn list_value(items: &[serde_json::Value]) -> Value {
    if let Some(integers) = items.iter().map(|item| item.as_i64()).collect() {
        return Value::Integers(integers);
    }
    if let Some(floats) = items.iter().map(|item| item.as_f64().map(|number| number as f32)).collect() {
        return Value::Floats(floats);
    }
    if let Some(texts) = items.iter().map(|item| item.as_str().map(str::to_owned)).collect() {
        return Value::Texts(texts);
    }
    Value::Other
}
