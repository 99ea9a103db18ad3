//! Ends a code completion at a line: the first that is indented too little, or the first after its time is up.

use std::time::{Duration, Instant};

pub struct LineLimits {
    min_indent: usize,
    time_limit: Option<Duration>,
    first_token_at: Option<Instant>,
    /// The spaces and tabs of a line that has nothing else yet. The answer's first line has none: it continues the prompt.
    indent: Option<usize>,
}

impl LineLimits {
    pub fn new(min_indent: usize, time_limit: Option<Duration>) -> LineLimits {
        LineLimits { min_indent, time_limit, first_token_at: None, indent: None }
    }

    /// Takes one token's text, and tells whether the answer ends with it. What begins an outdented line is cut off.
    pub fn ends_with(&mut self, text: &mut String) -> bool {
        for (at, byte) in text.bytes().enumerate() {
            self.indent = match (self.indent, byte) {
                (Some(indent), b' ' | b'\t') => Some(indent + 1),
                (Some(indent), _) if indent < self.min_indent => {
                    text.truncate(at);
                    return true;
                }
                (_, b'\n') => Some(0),
                _ => None,
            };
        }
        self.time_limit.is_some_and(|limit| {
            let elapsed = self.first_token_at.get_or_insert_with(Instant::now).elapsed();
            elapsed >= limit && text.contains('\n')
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kept(mut limits: LineLimits, tokens: &[&str]) -> String {
        let mut answer = String::new();
        for token in tokens {
            let mut text = token.to_string();
            let ends = limits.ends_with(&mut text);
            answer += &text;
            if ends {
                break;
            }
        }
        answer
    }

    #[test]
    fn an_answer_ends_at_the_first_later_line_with_too_little_indentation() {
        let tokens = ["a\n", " ", "\tb", "\n   c\n é", "d"];
        assert_eq!(kept(LineLimits::new(2, None), &tokens), "a\n \tb\n   c\n ");
        assert_eq!(kept(LineLimits::new(1, None), &tokens), tokens.concat());
    }

    #[test]
    fn once_the_time_is_up_an_answer_ends_with_its_line() {
        let tokens = ["a", "b", ";\n", "c"];
        assert_eq!(kept(LineLimits::new(0, Some(Duration::ZERO)), &tokens), "ab;\n");
        assert_eq!(kept(LineLimits::new(0, Some(Duration::MAX)), &tokens), "ab;\nc");
    }
}
