//! The functions, filters and methods that templates have in transformers, where minijinja lacks them or differs.

use std::fmt::Write;

use minijinja::{
    Environment, Error, ErrorKind, Value,
    value::{Kwargs, Tuple, ValueKind},
};

/// `tojson` refuses deeper values, since a namespace can contain itself. This also caps the width of its indent.
const MAX_JSON_DEPTH: usize = 200;

/// The cause of an error that the template raised itself.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Raised(pub String);

pub fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        match value.as_str().and_then(|text| string_method(text, method, arguments)) {
            Some(result) => Ok(result),
            None => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
        }
    });
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
    });
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", |text: String, set: Option<String>| match set {
        Some(set) => text.trim_matches(|c| set.contains(c)).to_owned(),
        None => text.trim_matches(is_space).to_owned(),
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    });
}

/// Python counts the four ASCII separators as white space too.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

/// The methods of `str` that `pycompat` lacks. The first argument of each is a string.
fn string_method(text: &str, method: &str, arguments: &[Value]) -> Option<Value> {
    let part = arguments.first()?.as_str()?;
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Some(match method {
        "removeprefix" => text.strip_prefix(part).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part).unwrap_or(text).into(),
        "partition" => triple(text.split_once(part).map_or([text, "", ""], |(head, tail)| [head, part, tail])),
        "rpartition" => triple(text.rsplit_once(part).map_or(["", "", text], |(head, tail)| [head, part, tail])),
        "rsplit" => {
            let max_splits = arguments.get(1).and_then(Value::as_usize).unwrap_or(usize::MAX);
            let last_to_first = Vec::from_iter(text.rsplitn(max_splits.saturating_add(1), part));
            last_to_first.into_iter().rev().collect()
        }
        _ => return None,
    })
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
}

/// Python's `json.dumps`, with its spacing and its format for floats. Unlike Jinja's filter, it does not escape HTML.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(MAX_JSON_DEPTH)),
        None => indent.to_string(),
    });
    let mut item_separator = if indent.is_some() { "," } else { ", " }.to_owned();
    let mut key_separator = ": ".to_owned();
    if let Some(separators) = options.get::<Option<Value>>("separators")? {
        item_separator = separators.get_item_by_index(0)?.to_string();
        key_separator = separators.get_item_by_index(1)?.to_string();
    }
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut json = JsonWriter { out: String::new(), indent, item_separator, key_separator, ensure_ascii, sort_keys };
    json.value(value, 0)?;
    Ok(json.out)
}

/// A value that shares nothing with the original.
pub fn deep_copy(value: &Value) -> Result<Value, Error> {
    let json = tojson(value, None, Kwargs::from_iter(std::iter::empty::<(&str, Value)>()))?;
    Ok(super::from_json(&serde_json::from_str(&json).map_err(invalid)?))
}

struct JsonWriter {
    out: String,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_JSON_DEPTH {
            return Err(invalid("the value is nested too deeply for tojson"));
        }
        match value.kind() {
            ValueKind::String => self.string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            _ => self.out += &scalar(value)?,
        }
        Ok(())
    }

    fn container(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out += &self.item_separator;
            }
            self.new_line(depth + 1);
            if is_map {
                let key = match item.as_str() {
                    Some(key) => key.to_owned(),
                    None => scalar(item)?,
                };
                self.string(&key)?;
                self.out += &self.key_separator;
                self.value(&value.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        for c in serde_json::to_string(text).map_err(invalid)?.chars() {
            if self.ensure_ascii && c > '~' {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    write!(self.out, "\\u{unit:04x}")?;
                }
            } else {
                self.out.push(c);
            }
        }
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "null".to_owned(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => {
            // Rust's debug form changes to an exponent where Python does; Python gives that a sign and two digits.
            let text = format!("{:?}", f64::try_from(value.clone())?).replace("inf", "Infinity");
            if let Some((digits, exponent)) = text.split_once('e')
                && let Ok(exponent) = exponent.parse::<i32>()
            {
                format!("{digits}e{exponent:+03}")
            } else {
                text
            }
        }
        kind => return Err(invalid(format!("tojson cannot write a value of type {kind}"))),
    })
}
