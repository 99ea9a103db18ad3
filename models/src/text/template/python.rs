//! The Python that transformers lends to templates, where minijinja lacks it or differs.

use std::fmt::Write;

use minijinja::{
    Environment, Error, ErrorKind, Value,
    value::{Kwargs, Tuple, ValueKind},
};

/// Deeper values are taken for a namespace that contains itself.
const DEEPEST: usize = 200;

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
    environment.add_function("raise_exception", |words: String| -> Result<Value, Error> {
        Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(words)))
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

/// The methods of `str` that `pycompat` lacks. Each takes a string first.
fn string_method(text: &str, method: &str, arguments: &[Value]) -> Option<Value> {
    let part = arguments.first()?.as_str()?;
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Some(match method {
        "removeprefix" => text.strip_prefix(part).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part).unwrap_or(text).into(),
        "partition" => triple(text.split_once(part).map_or([text, "", ""], |(head, tail)| [head, part, tail])),
        "rpartition" => triple(text.rsplit_once(part).map_or(["", "", text], |(head, tail)| [head, part, tail])),
        "rsplit" => {
            let most = arguments.get(1).and_then(Value::as_usize).unwrap_or(usize::MAX);
            text.rsplitn(most.saturating_add(1), part).collect::<Vec<_>>().into_iter().rev().collect()
        }
        _ => return None,
    })
}

fn invalid(words: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, words.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(invalid)
}

/// `json.dumps`, with its spaces and its floats, and without Jinja's escapes for HTML.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width.min(DEEPEST)),
        None => indent.to_string(),
    });
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    let mut json = Json { out: String::new(), indent, comma, colon, ascii, sort_keys };
    json.value(value, 0)?;
    Ok(json.out)
}

struct Json {
    out: String,
    indent: Option<String>,
    comma: String,
    colon: String,
    ascii: bool,
    sort_keys: bool,
}

impl Json {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > DEEPEST => return Err(invalid("the value is nested too deeply for tojson")),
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
                self.out += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.as_str().map_or_else(|| scalar(item), |key| Ok(key.to_owned()))?)?;
                self.out += &self.colon;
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
            if self.ascii && c > '~' {
                c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(self.out, "\\u{unit:04x}"))?;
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
            match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
                Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
                None => text,
            }
        }
        kind => return Err(invalid(format!("tojson cannot write a value of type {kind}"))),
    })
}
