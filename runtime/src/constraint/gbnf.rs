//! Translates llama.cpp's GBNF to Lark. The two have the same structure, so this goes lexeme by lexeme.
//!
//! A rule without recursion becomes a terminal, which the lexer matches far faster than the parser would.

use std::collections::{BTreeMap, HashSet};
use std::iter::Peekable;
use std::str::Chars;

use super::LarkFragment;

/// Terminals nest this deep at most. A rule above that stays a rule of the parser.
const MAX_TERMINAL_DEPTH: usize = 32;

#[derive(PartialEq)]
enum Lexeme {
    /// The name of a rule.
    Name(String),
    /// `::=`
    Defines,
    /// A string, class, operator or repetition, already translated to Lark.
    Lark(String),
}

struct Rule<'a> {
    /// Its place in the source, which numbers its name in Lark.
    index: usize,
    body: &'a [Lexeme],
}

/// The rules by name. They are sorted so that a source always gives the same text, by which the compiler recognizes a
/// grammar that it has cached.
type Rules<'a> = BTreeMap<&'a str, Rule<'a>>;

/// The fragment's expression is the name of the root rule.
pub(super) fn to_lark(source: &str) -> Result<LarkFragment, String> {
    let lexemes = lex(source.trim_start_matches('\u{feff}'))?;
    let rules = split_rules(&lexemes)?;
    let terminals = find_terminals(&rules);
    // Lark tells a terminal from a rule by the case of its name.
    let lark_name = |name: &str| match rules.get(name) {
        Some(rule) if terminals.contains(name) => Ok(format!("RULE{}", rule.index)),
        Some(rule) => Ok(format!("rule{}", rule.index)),
        None => Err(format!("it has no rule {name:.40}")),
    };
    let mut lark = String::new();
    for (name, rule) in &rules {
        lark += &lark_name(name)?;
        lark += ":";
        for lexeme in rule.body {
            lark += " ";
            match lexeme {
                Lexeme::Name(name) => lark += &lark_name(name)?,
                Lexeme::Lark(text) => lark += text,
                Lexeme::Defines => return Err("a rule has no name".into()),
            }
        }
        lark += "\n";
    }
    Ok(LarkFragment { expression: lark_name("root")?, rules: lark })
}

/// A rule starts with the lexeme before a `::=`, and ends where the next one starts.
fn split_rules(lexemes: &[Lexeme]) -> Result<Rules<'_>, String> {
    let malformed = || "a rule does not begin with a name and ::=".to_owned();
    let starts = Vec::from_iter((0..lexemes.len()).filter(|&at| lexemes.get(at + 1) == Some(&Lexeme::Defines)));
    if starts.first().is_some_and(|&first| first > 0) {
        return Err(malformed());
    }
    let mut rules = BTreeMap::new();
    for (index, &start) in starts.iter().enumerate() {
        let end = starts.get(index + 1).copied().unwrap_or(lexemes.len());
        let [Lexeme::Name(name), Lexeme::Defines, body @ ..] = &lexemes[start..end] else { return Err(malformed()) };
        rules.insert(name.as_str(), Rule { index, body });
    }
    Ok(rules)
}

/// The rules that can be terminals. Each round adds those that refer only to the terminals of the round before, so a
/// recursive rule is never added.
fn find_terminals<'a>(rules: &Rules<'a>) -> HashSet<&'a str> {
    let mut terminals = HashSet::new();
    for _ in 0..MAX_TERMINAL_DEPTH {
        let is_terminal = |lexeme: &Lexeme| match lexeme {
            Lexeme::Name(name) => terminals.contains(name.as_str()),
            _ => true,
        };
        terminals = rules.iter().filter(|(_, rule)| rule.body.iter().all(is_terminal)).map(|(name, _)| *name).collect();
    }
    terminals
}

fn lex(source: &str) -> Result<Vec<Lexeme>, String> {
    let mut chars = source.chars().peekable();
    let mut lexemes = Vec::new();
    while let Some(first) = chars.next() {
        let lexeme = match first {
            '#' => {
                // A comment runs to the end of its line.
                chars.find(|&c| c == '\n');
                continue;
            }
            _ if first.is_whitespace() => continue,
            _ if is_name_char(&first) => Lexeme::Name(read_name(first, &mut chars)),
            ':' if chars.by_ref().take(2).eq([':', '=']) => Lexeme::Defines,
            '(' | ')' | '|' | '*' | '+' | '?' => Lexeme::Lark(first.into()),
            '.' => Lexeme::Lark("/(?s:.)/".into()),
            '{' => Lexeme::Lark(read_repetition(&mut chars)?),
            '"' => Lexeme::Lark(read_string(&mut chars)?),
            '[' => Lexeme::Lark(read_class(&mut chars)?),
            other => return Err(format!("{other:?} has no meaning there")),
        };
        lexemes.push(lexeme);
    }
    Ok(lexemes)
}

fn is_name_char(c: &char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_')
}

fn read_name(first: char, chars: &mut Peekable<Chars>) -> String {
    let mut name = String::from(first);
    while let Some(next) = chars.next_if(is_name_char) {
        name.push(next);
    }
    name
}

/// Reads a repetition after its `{`.
fn read_repetition(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let counts = String::from_iter(chars.take_while(|&c| c != '}').filter(|c| !c.is_whitespace()));
    if !counts.chars().all(|c| c.is_ascii_digit() || c == ',') {
        return Err("a repetition is not {m}, {m,} or {m,n}".into());
    }
    Ok(format!("{{{counts}}}"))
}

/// Reads a string after its opening quote. Lark's strings are quoted as JSON's are.
fn read_string(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let mut text = String::new();
    while chars.next_if_eq(&'"').is_none() {
        text.push(read_char(chars)?);
    }
    Ok(serde_json::Value::from(text).to_string())
}

/// Reads a character class after its `[`, as a regular expression. Each character is written by its code, so that none
/// has a special meaning there.
fn read_class(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let code = |c: char| format!("\\x{{{:x}}}", u32::from(c));
    let mut class = String::from("/[");
    if chars.next_if_eq(&'^').is_some() {
        class += "^";
    }
    while chars.next_if_eq(&']').is_none() {
        class += &code(read_char(chars)?);
        if chars.next_if_eq(&'-').is_none() {
            continue;
        }
        if chars.peek() == Some(&']') {
            // A hyphen at the end of a class stands for itself.
            class += &code('-');
        } else {
            class += "-";
            class += &code(read_char(chars)?);
        }
    }
    Ok(class + "]/")
}

/// Reads one character of a string or a class, which may be an escape.
fn read_char(chars: &mut Peekable<Chars>) -> Result<char, String> {
    let mut next = || chars.next().ok_or("it ends inside a string or a class");
    let first = next()?;
    if first != '\\' {
        return Ok(first);
    }
    let digits = match next()? {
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
