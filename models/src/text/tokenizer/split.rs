//! Cuts text into words by a tokenizer's regular expression, without backtracking.
//!
//! A backtracking engine gives up on a long enough word, and the words after it would be tokenized wrongly. The one
//! construct in these expressions that seems to need one is the alternative `\s+(?!\S)`: white space, less its last
//! character if something follows. It equals the two alternatives `\s+\z` and `\s+\s`, where the second gives its
//! last character back, and those a finite automaton can run.

use std::ops::Range;

use regex_automata::{Anchored, Input, Match, PatternID, meta::Regex};

use crate::error::quoted;

const SPACE_BEFORE_WORD: &str = r"|\s+(?!\S)";

pub struct Splitter {
    regex: Regex,
    /// The alternative that matches one character too many.
    overshoots: Option<PatternID>,
    /// Whether the text between matches makes words too.
    keep_gaps: bool,
}

impl Splitter {
    /// An error is a phrase that names the unsupported expression.
    pub fn new(expression: &str, keep_gaps: bool) -> Result<Self, String> {
        // `regex_automata` would read the possessive `?+` as two repetitions. A plain `?` matches the same text here,
        // because what follows it never overlaps its class.
        let plain = expression.replace("]?+", "]?");
        let mut patterns = vec![plain.as_str()];
        let mut overshoots = None;
        if let Some((before, after)) = plain.split_once(SPACE_BEFORE_WORD)
            && (after.is_empty() || after.starts_with('|'))
        {
            patterns = vec![before, r"\s+\z", r"\s+\s"];
            patterns.extend(after.strip_prefix('|'));
            overshoots = Some(PatternID::must(2));
        }
        // The lazy automaton does all the work; the other engines would only slow down loading.
        let config = Regex::config().dfa(false).onepass(false).backtrack(false).auto_prefilter(false);
        let regex = Regex::builder().configure(config).build_many(&patterns);
        let regex = regex.map_err(|_| format!("the splitting expression {}", quoted(expression)))?;
        Ok(Self { regex, overshoots, keep_gaps })
    }

    /// Visits each word, with its byte offset in `text`. A word is never empty.
    pub fn split(&self, text: &str, mut visit: impl FnMut(usize, &str)) {
        let mut emit = |start: usize, end: usize, wanted: bool| {
            if wanted && start < end {
                visit(start, &text[start..end]);
            }
        };
        let mut done = 0;
        let mut from = 0;
        while let Some(Range { start, end }) = self.find(text, from) {
            emit(done, start, self.keep_gaps);
            emit(start, end, true);
            done = end;
            // After an empty match the search has to move on by a character, or it would find the same match again.
            from = if end > start { end } else { text.ceil_char_boundary(end + 1) };
        }
        emit(done, text.len(), self.keep_gaps);
    }

    /// The first match that starts at or after `from`.
    fn find(&self, text: &str, from: usize) -> Option<Range<usize>> {
        if from == text.len() {
            return None;
        }
        // A word nearly always starts where the last one ended, which spares the backward search for its start.
        let input = Input::new(text).range(from..);
        let found = match self.regex.search_half(&input.clone().anchored(Anchored::Yes)) {
            Some(end) => Match::new(end.pattern(), from..end.offset()),
            None => self.regex.search(&input)?,
        };
        let mut word = found.range();
        if Some(found.pattern()) == self.overshoots {
            word.end = text.floor_char_boundary(word.end - 1);
        }
        Some(word)
    }
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng};

    use super::*;
    use crate::text::{tests::awkward_text, tokenizer::pre::TABLE};

    #[test]
    fn every_expression_finds_the_words_that_backtracking_finds() {
        let mut rng = StdRng::seed_from_u64(0);
        for expression in TABLE.iter().flat_map(|pre| pre.expressions).chain(&["a*"]) {
            let splitter = Splitter::new(expression, false).unwrap();
            let reference = fancy_regex::Regex::new(expression).unwrap();
            for _ in 0..100 {
                let text = awkward_text(&mut rng, 40);
                let mut words = Vec::new();
                splitter.split(&text, |start, word| words.push(start..start + word.len()));
                let expected = reference.find_iter(&text).map(|found| found.unwrap().range());
                assert_eq!(
                    words,
                    expected.filter(|word| !word.is_empty()).collect::<Vec<_>>(),
                    "{expression} on {text:?}"
                );
            }
        }
    }
}
