//! Finds the tokens that are matched whole, before any splitting or merging.

use aho_corasick::{AhoCorasick, MatchKind};

use super::vocabulary::{Entry, Kind, Strips};

pub enum Part<'a> {
    /// Never empty.
    Text(&'a str),
    Token(u32),
}

pub struct WholeTokens {
    finder: AhoCorasick,
    tokens: Vec<(u32, Strips)>,
}

impl WholeTokens {
    pub fn new(entries: &[Entry], kind: Kind) -> Result<Self, String> {
        let chosen = (0..).zip(entries).filter(|(_, entry)| entry.kind == kind && !entry.spelling.is_empty());
        let (spellings, tokens): (Vec<_>, _) = chosen.map(|(id, entry)| (entry.spelling, (id, entry.strips))).unzip();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(spellings);
        Ok(Self { finder: finder.map_err(|error| format!("its added tokens cannot be indexed ({error})"))?, tokens })
    }

    /// Each occurrence in `text`, with its id.
    pub fn find<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (std::ops::Range<usize>, u32)> {
        self.finder.find_iter(text).map(|found| (found.range(), self.tokens[found.pattern().as_usize()].0))
    }

    /// Passes on the tokens in `text` and the runs between them, in order.
    pub fn split(&self, text: &str, mut visit: impl FnMut(Part)) {
        let (mut start, mut previous) = (0, Strips::NONE);
        let ends =
            self.finder.find_iter(text).map(|found| (found.range(), Some(self.tokens[found.pattern().as_usize()])));
        for (range, token) in ends.chain([(text.len()..text.len(), None)]) {
            let strips = token.map_or(Strips::NONE, |(_, strips)| strips);
            let run = text[start..range.start].trim_start_matches(previous.after).trim_end_matches(strips.before);
            if !run.is_empty() {
                visit(Part::Text(run));
            }
            if let Some((id, _)) = token {
                visit(Part::Token(id));
            }
            (start, previous) = (range.end, strips);
        }
    }
}
