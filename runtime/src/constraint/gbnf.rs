//! llama.cpp's GBNF as Lark. The two differ only in spelling, so this goes word by word.
//!
//! A rule without recursion becomes a terminal, which the lexer matches far faster than the parser would.

use std::collections::{BTreeMap, HashSet};
use std::iter::Peekable;
use std::str::Chars;

/// Terminals nest this deep at most.
const DEEPEST: usize = 32;

#[derive(PartialEq)]
enum Word {
    Name(String),
    Defines,
    /// In Lark already.
    Other(String),
}

/// The name of the root, and the rules.
pub(super) fn to_lark(source: &str) -> Result<(String, String), String> {
    let words = words(source.trim_start_matches('\u{feff}'))?;
    let starts = Vec::from_iter((0..words.len()).filter(|&at| words.get(at + 1) == Some(&Word::Defines)));
    // In a fixed order, so that the compiler knows a grammar that it has seen.
    let mut rules = BTreeMap::new();
    for (index, &start) in starts.iter().enumerate() {
        let body = words.get(start + 2..starts.get(index + 1).copied().unwrap_or(words.len()));
        let (Word::Name(name), Some(body), 0) = (&words[start], body, starts[0]) else {
            return Err("a rule does not begin with a name and ::=".into());
        };
        rules.insert(name.as_str(), (index, body));
    }
    let mut terminals = HashSet::new();
    for _ in 0..DEEPEST {
        let is_flat = |word: &Word| !matches!(word, Word::Name(name) if !terminals.contains(name.as_str()));
        terminals = rules.iter().filter(|(_, rule)| rule.1.iter().all(is_flat)).map(|(name, _)| *name).collect();
    }
    let named = |name: &str| match rules.get(name) {
        Some((index, _)) => Ok(format!("{}{index}", if terminals.contains(name) { "RULE" } else { "rule" })),
        None => Err(format!("it has no rule {name:.40}")),
    };
    let mut lark = String::new();
    for (name, (_, body)) in &rules {
        lark += &format!("{}:", named(name)?);
        for word in *body {
            let spelled = match word {
                Word::Name(name) => &named(name)?,
                Word::Other(spelled) => spelled,
                Word::Defines => return Err("a rule has no name".into()),
            };
            lark.extend([" ", spelled]);
        }
        lark += "\n";
    }
    Ok((named("root")?, lark))
}

fn words(source: &str) -> Result<Vec<Word>, String> {
    let (mut chars, mut words) = (source.chars().peekable(), Vec::new());
    let in_name = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    while let Some(first) = chars.next() {
        words.push(match first {
            '#' => {
                chars.find(|&c| c == '\n');
                continue;
            }
            _ if first.is_whitespace() => continue,
            _ if in_name(&first) => {
                Word::Name([first].into_iter().chain(std::iter::from_fn(|| chars.next_if(in_name))).collect())
            }
            ':' if chars.by_ref().take(2).eq([':', '=']) => Word::Defines,
            '(' | ')' | '|' | '*' | '+' | '?' => Word::Other(first.into()),
            '.' => Word::Other("/(?s:.)/".into()),
            '{' => {
                let counts = String::from_iter(chars.by_ref().take_while(|&c| c != '}').filter(|c| !c.is_whitespace()));
                if !counts.chars().all(|c| c.is_ascii_digit() || c == ',') {
                    return Err("a repetition is not {m}, {m,} or {m,n}".into());
                }
                Word::Other(format!("{{{counts}}}"))
            }
            '"' => {
                let mut text = String::new();
                while chars.next_if_eq(&'"').is_none() {
                    text.push(character(&mut chars)?);
                }
                Word::Other(serde_json::Value::from(text).to_string())
            }
            '[' => Word::Other(class(&mut chars)?),
            other => return Err(format!("{other:?} has no meaning there")),
        });
    }
    Ok(words)
}

fn class(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let mut class = String::from(if chars.next_if_eq(&'^').is_some() { "/[^" } else { "/[" });
    let code = |c: char| format!("\\x{{{:x}}}", u32::from(c));
    while chars.next_if_eq(&']').is_none() {
        class += &code(character(chars)?);
        if chars.next_if_eq(&'-').is_some() {
            class += &if chars.peek() == Some(&']') { code('-') } else { format!("-{}", code(character(chars)?)) };
        }
    }
    Ok(class + "]/")
}

fn character(chars: &mut Peekable<Chars>) -> Result<char, String> {
    let mut next = || chars.next().ok_or("it ends inside a string or a class");
    let first = next()?;
    let digits = match if first == '\\' { next()? } else { return Ok(first) } {
        'x' => 2,
        'u' => 4,
        'U' => 8,
        'n' => return Ok('\n'),
        'r' => return Ok('\r'),
        't' => return Ok('\t'),
        other if other.is_ascii_punctuation() => return Ok(other),
        other => return Err(format!("\\{other} is no escape")),
    };
    let hex = String::from_iter(chars.take(digits));
    u32::from_str_radix(&hex, 16).ok().and_then(char::from_u32).ok_or_else(|| format!("{hex:?} is no character's code"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_grammar_is_spelled_the_same_each_time() {
        let source = String::from_iter((0..20).map(|index| format!("r{index} ::= \"a\"\n"))) + "root ::= r0";
        assert_eq!(super::to_lark(&source).unwrap(), super::to_lark(&source).unwrap());
    }
}
