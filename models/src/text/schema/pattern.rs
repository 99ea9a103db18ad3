//! A schema's patterns, which are JavaScript's regexes, for matching names and constants.

use regex_automata::meta::Regex;

use super::{Enforced, Explorer};

/// The least that compiling a regex costs, in the units of a `WorkBudget`.
const MIN_COMPILE_COST: usize = 500;

impl<'a> Explorer<'a, '_> {
    /// Whether `pattern` is found in `text`, or None if the pattern does not compile.
    pub(super) fn matches(&mut self, pattern: &'a str, text: &str) -> Enforced<Option<bool>> {
        self.budget.spend(1 + (pattern.len() + text.len()) / 16)?;
        if !self.regexes.contains_key(pattern) {
            let compiled = Regex::new(&alternatives(pattern).join("|"));
            // A regex that failed at the size limit took as long as one of that size, and is charged so.
            let bytes = compiled.as_ref().map_or_else(|error| error.size_limit().unwrap_or(0), Regex::memory_usage);
            self.budget.spend(MIN_COMPILE_COST + bytes / 16)?;
            self.regexes.insert(pattern, compiled.ok());
        }
        let found = self.regexes[pattern].as_ref().map(|regex| regex.is_match(text));
        if found.is_none() {
            self.mark_unenforced(format!("the pattern \"{pattern:.60}\""));
        }
        Ok(found)
    }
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
