//! Finds the tokens that are matched whole, before any splitting or merging.

use aho_corasick::{AhoCorasick, MatchKind};

use super::vocabulary::{Entry, Kind};

pub enum Part<'a> {
    /// Never empty.
    Text(&'a str),
    Token(u32),
}

pub struct WholeTokens {
    finder: AhoCorasick,
    tokens: Vec<(u32, (bool, bool))>,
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
        let (mut start, mut strip_start) = (0, false);
        let ends =
            self.finder.find_iter(text).map(|found| (found.range(), Some(self.tokens[found.pattern().as_usize()])));
        for (range, token) in ends.chain([(text.len()..text.len(), None)]) {
            let (strip_end, strip_next) = token.map_or((false, false), |(_, strips)| strips);
            let run = &text[start..range.start];
            let run = if strip_start { run.trim_start() } else { run };
            let run = if strip_end { run.trim_end() } else { run };
            if !run.is_empty() {
                visit(Part::Text(run));
            }
            if let Some((id, _)) = token {
                visit(Part::Token(id));
            }
            (start, strip_start) = (range.end, strip_next);
        }
    }
}
