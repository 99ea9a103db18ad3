//! Finds control tokens or added tokens in text, before any pre-tokenizing or merging.

use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};

use super::vocabulary::{Entry, Kind, Strips};

pub enum Fragment<'a> {
    /// The text between two tokens. It is never empty.
    Text(&'a str),
    Token(u32),
}

/// An occurrence of a token's spelling in a text.
pub struct TokenMatch {
    pub range: Range<usize>,
    pub id: u32,
}

struct MatchedToken {
    id: u32,
    strips: Strips,
}

/// Matches the tokens of one [`Kind`]. Where spellings overlap, the leftmost wins, and then the longest.
pub struct TokenMatcher {
    finder: AhoCorasick,
    /// The token of each of the finder's patterns.
    tokens: Vec<MatchedToken>,
}

impl TokenMatcher {
    pub fn new(entries: &[Entry], kind: Kind) -> Result<Self, String> {
        let mut spellings = Vec::new();
        let mut tokens = Vec::new();
        for (id, entry) in (0..).zip(entries) {
            if entry.kind == kind && !entry.spelling.is_empty() {
                spellings.push(entry.spelling);
                tokens.push(MatchedToken { id, strips: entry.strips });
            }
        }
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        let finder = finder.map_err(|error| format!("its added tokens cannot be indexed ({error})"))?;
        Ok(Self { finder, tokens })
    }

    /// Each occurrence of a token in `text`, in order.
    pub fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = TokenMatch> {
        self.finder.find_iter(text).map(|found| {
            let token = &self.tokens[found.pattern().as_usize()];
            TokenMatch { range: found.range(), id: token.id }
        })
    }

    /// Visits the tokens in `text` and the text between them, in order. What a token strips is left out.
    pub fn split(&self, text: &str, mut visit: impl FnMut(Fragment)) {
        let mut start = 0;
        let mut previous = Strips::NONE;
        for found in self.finder.find_iter(text) {
            let token = &self.tokens[found.pattern().as_usize()];
            let between = &text[start..found.start()];
            let between = between.trim_start_matches(previous.after).trim_end_matches(token.strips.before);
            if !between.is_empty() {
                visit(Fragment::Text(between));
            }
            visit(Fragment::Token(token.id));
            start = found.end();
            previous = token.strips;
        }
        let rest = text[start..].trim_start_matches(previous.after);
        if !rest.is_empty() {
            visit(Fragment::Text(rest));
        }
    }
}
