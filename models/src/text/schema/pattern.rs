//! A schema's patterns, which are JavaScript's regexes, for matching names and constants, and for grammars.

use regex_automata::meta::Regex;
use regex_automata::util::syntax;

use super::{Enforced, Explorer};

/// The least that compiling a regex costs, in the units of a `WorkBudget`.
const MIN_COMPILE_COST: usize = 500;
const MAX_LOOKAHEADS: usize = 8;

impl Explorer<'_, '_> {
    /// Whether `pattern` is found in `text`, or None if the pattern does not compile.
    pub(super) fn matches(&mut self, pattern: &str, text: &str) -> Enforced<Option<bool>> {
        self.budget.spend(1 + (pattern.len() + text.len()) / 16)?;
        if !self.regexes.contains_key(pattern) {
            let compiled = Regex::new(&alternatives(pattern).join("|"));
            // A regex that failed at the size limit took as long as one of that size, and is charged so.
            let bytes = compiled.as_ref().map_or_else(|error| error.size_limit().unwrap_or(0), Regex::memory_usage);
            self.budget.spend(MIN_COMPILE_COST + bytes / 16)?;
            self.regexes.insert(pattern.to_owned(), compiled.ok());
        }
        Ok(self.regexes[pattern].as_ref().map(|regex| regex.is_match(text)))
    }

    pub(super) fn pattern_matches(&mut self, pattern: &Pattern, text: &str) -> Enforced<bool> {
        let mut matches = self.matches(&pattern.rest, text)? != Some(false);
        for Lookahead { is_negative, regex } in &pattern.lookaheads {
            matches &= self.matches(regex, text)? != Some(*is_negative);
        }
        Ok(matches)
    }
}

/// A pattern that a grammar can enforce.
pub(in crate::text) struct Pattern<'a> {
    pub source: &'a str,
    /// Those at the very start, as in `^(?!\.)(?=.*@)…`. Each is one more regex that the whole text must, or must not, match.
    pub lookaheads: Vec<Lookahead>,
    /// The pattern without those.
    rest: String,
}

pub(in crate::text) struct Lookahead {
    is_negative: bool,
    regex: String,
}

impl<'a> Pattern<'a> {
    /// None if it has a back-reference, a word boundary, or any other lookaround.
    pub(super) fn parse(source: &'a str) -> Option<Pattern<'a>> {
        let mut lookaheads = Vec::new();
        let mut rest = source.to_owned();
        while (rest.starts_with("^(?=") || rest.starts_with("^(?!")) && alternatives(&rest).len() == 1 {
            if lookaheads.len() == MAX_LOOKAHEADS {
                return None;
            }
            let end = first_group_end(&rest)?;
            let branches = alternatives(&rest["^(?=".len()..end]).into_iter().map(|branch| format!("^{branch}"));
            lookaheads
                .push(Lookahead { is_negative: rest.starts_with("^(?!"), regex: Vec::from_iter(branches).join("|") });
            rest = format!("^{}", &rest[end + 1..]);
        }
        let is_regular = |regex: &String| {
            let parsed = syntax::parse(&alternatives(regex).join("|"));
            parsed.is_ok_and(|tree| !tree.properties().look_set().contains_word())
        };
        let all_regular = lookaheads.iter().map(|lookahead| &lookahead.regex).chain([&rest]).all(is_regular);
        all_regular.then_some(Pattern { source, lookaheads, rest })
    }

    /// A terminal's expression for the texts that it matches.
    pub fn to_lark(&self) -> String {
        let mut conditions = vec![format!("/{}/", search_regex(&self.rest))];
        for Lookahead { is_negative, regex } in &self.lookaheads {
            conditions.push(format!("{}/{}/", if *is_negative { "~" } else { "" }, search_regex(regex)));
        }
        conditions.join(" & ")
    }
}

/// Where the parenthesis is that closes a pattern's first group.
fn first_group_end(pattern: &str) -> Option<usize> {
    let mut open_groups = 0;
    let mut in_class = false;
    let mut chars = pattern.char_indices();
    while let Some((index, next)) = chars.next() {
        match next {
            '\\' => drop(chars.next()),
            '[' => in_class = true,
            ']' => in_class = false,
            '(' if !in_class => open_groups += 1,
            ')' if !in_class && open_groups == 1 => return Some(index),
            ')' if !in_class => open_groups -= 1,
            _ => {}
        }
    }
    None
}

/// A schema's pattern may match anywhere in a text, while a Lark regex has to match all of it. This converts the first
/// to the second, in a form that can stand between Lark's slashes.
pub(in crate::text) fn search_regex(pattern: &str) -> String {
    let whole = |alternative: String| {
        let before = if alternative.starts_with('^') { "" } else { "(?s:.*)" };
        let backslashes = alternative.chars().rev().skip(1).take_while(|&c| c == '\\').count();
        let is_anchored = alternative.ends_with('$') && backslashes % 2 == 0;
        let after = if is_anchored { "" } else { "(?s:.*)" };
        format!("{before}(?:{alternative}){after}")
    };
    Vec::from_iter(alternatives(pattern).into_iter().map(whole)).join("|")
}

/// Splits a pattern at its outermost bars. It also spells out `\d` and `\w`, which in JavaScript match only ASCII.
fn alternatives(pattern: &str) -> Vec<String> {
    let mut alternatives = Vec::new();
    let mut current = String::new();
    let mut open_groups = 0;
    let mut in_class = false;
    let mut chars = pattern.chars();
    while let Some(next) = chars.next() {
        match next {
            '\\' => match chars.next() {
                Some('d') => current += "[0-9]",
                Some('D') => current += "[^0-9]",
                Some('w') => current += "[0-9A-Za-z_]",
                Some('W') => current += "[^0-9A-Za-z_]",
                Some(escaped) if escaped == '/' || escaped.is_control() => current += &hex_escape(escaped),
                Some(escaped) => current.extend(['\\', escaped]),
                None => current += r"\\",
            },
            '|' if open_groups == 0 && !in_class => alternatives.push(std::mem::take(&mut current)),
            _ if next == '/' || next.is_control() => current += &hex_escape(next),
            _ => {
                match next {
                    '[' => in_class = true,
                    ']' => in_class = false,
                    '(' if !in_class => open_groups += 1,
                    ')' if !in_class => open_groups -= 1,
                    _ => {}
                }
                current.push(next);
            }
        }
    }
    alternatives.push(current);
    alternatives
}

fn hex_escape(character: char) -> String {
    format!("\\x{{{:x}}}", u32::from(character))
}
