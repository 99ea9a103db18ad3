//! Reads JSON as models write it. Besides JSON it takes only what has no second meaning:
//!
//! - Strings in single, curly or Gemma's quotes, and with raw line breaks. Keys without quotes.
//! - Python's `True`, `False` and `None`, and a comma before a closing bracket.
//! - Half a surrogate pair, which stands for U+FFFD.

use serde_json::{Map, Value};

use super::formats::GEMMA_QUOTE;
use super::parse::{ParseError, Parsed};

/// As in serde_json.
const MAX_DEPTH: usize = 127;
/// Each opening quote with its closing one.
const QUOTES: [(char, char); 4] = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

/// Takes one value from the front of `text`.
pub(super) fn take_value(text: &mut &str) -> Parsed<Value> {
    value(text, 0)
}

/// The value that all of `text` is, if it is one.
pub(super) fn whole(mut text: &str) -> Option<Value> {
    take_value(&mut text).ok().filter(|_| text.trim().is_empty())
}

fn skip(text: &mut &str, punctuation: char) -> bool {
    text.trim_start().strip_prefix(punctuation).map(|rest| *text = rest).is_some()
}

fn value(text: &mut &str, depth: usize) -> Parsed<Value> {
    if depth > MAX_DEPTH {
        return Err(ParseError::Malformed);
    }
    if skip(text, '{') {
        let mut fields = Map::new();
        members(text, '}', |text| {
            let key = key(text)?;
            fields.insert(key, value(text, depth + 1)?);
            Ok(())
        })?;
        return Ok(fields.into());
    }
    if skip(text, '[') {
        let mut items = Vec::new();
        members(text, ']', |text| value(text, depth + 1).map(|item| items.push(item)))?;
        return Ok(items.into());
    }
    if let Some(string) = string(text)? {
        return Ok(string.into());
    }
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
    let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
    *text = rest;
    match word {
        "True" => Ok(true.into()),
        "False" => Ok(false.into()),
        "None" => Ok(Value::Null),
        _ => serde_json::from_str(word).map_err(|_| ParseError::Malformed),
    }
}

fn members(text: &mut &str, closer: char, mut member: impl FnMut(&mut &str) -> Parsed<()>) -> Parsed<()> {
    while !skip(text, closer) {
        member(text)?;
        if !skip(text, ',') && !text.trim_start().starts_with(closer) {
            return Err(ParseError::Malformed);
        }
    }
    Ok(())
}

/// Whether a key without quotes is surely this key, and not a comment or another notation.
pub(super) fn can_be_bare(key: &str) -> bool {
    let is_plain = |c: char| c.is_alphanumeric() || " _-.$@/".contains(c);
    !key.is_empty() && key == key.trim() && !key.starts_with("//") && key.chars().all(is_plain)
}

/// Takes a key and its colon.
fn key(text: &mut &str) -> Parsed<String> {
    let key = match string(text)? {
        Some(quoted) => quoted,
        None => {
            let (bare, rest) = text.split_at(text.find([':', '{', '[', ',', '"']).unwrap_or(0));
            *text = rest;
            Some(bare.trim_end().to_owned()).filter(|key| can_be_bare(key)).ok_or(ParseError::Malformed)?
        }
    };
    if skip(text, ':') { Ok(key) } else { Err(ParseError::Malformed) }
}

/// Takes white space, and then a string if one comes next.
fn string(text: &mut &str) -> Parsed<Option<String>> {
    *text = text.trim_start();
    if let Some(rest) = text.strip_prefix(GEMMA_QUOTE) {
        let (content, rest) = rest.split_once(GEMMA_QUOTE).ok_or(ParseError::Unterminated)?;
        *text = rest;
        return Ok(Some(content.to_owned()));
    }
    let mut chars = text.chars();
    let opener = chars.next();
    let Some(&(_, closer)) = QUOTES.iter().find(|(own, _)| Some(*own) == opener) else { return Ok(None) };
    // An escape gives one unit of UTF-16, so all is collected in those.
    let mut units = Vec::new();
    loop {
        match chars.next().ok_or(ParseError::Unterminated)? {
            '\\' => units.push(escape(&mut chars)?),
            end if end == closer => break,
            plain => units.extend_from_slice(plain.encode_utf16(&mut [0; 2])),
        }
    }
    *text = chars.as_str();
    Ok(Some(String::from_utf16_lossy(&units)))
}

/// An unknown escape is an error: where a path has `\d`, its `\n` is probably no line break either.
fn escape(chars: &mut std::str::Chars) -> Parsed<u16> {
    Ok(match chars.next().ok_or(ParseError::Unterminated)? {
        'b' => 0x8,
        't' => 0x9,
        'n' => 0xa,
        'f' => 0xc,
        'r' => 0xd,
        'u' => {
            let digit = |unit: u16, digit: char| Some(unit << 4 | digit.to_digit(16)? as u16);
            chars.take(4).try_fold(0, digit).ok_or(ParseError::Malformed)?
        }
        itself @ ('"' | '\'' | '\\' | '/' | '“' | '”' | '‘' | '’') => itself as u16,
        _ => return Err(ParseError::Malformed),
    })
}
