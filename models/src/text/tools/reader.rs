//! Splits an answer, as it comes, into reasoning, text and calls. Where its pieces end makes no difference.
//!
//! A call is held back until it is whole, because one that turns out malformed stays text. White space around
//! reasoning and calls belongs to their markup, and is dropped.

use std::sync::Arc;

use super::parse::{self, Unfit};
use super::signatures::Signatures;
use super::{Conventions, Syntax, Tool, ToolCall};
use crate::text::mask::random_key;

/// What a piece of an answer makes certain.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Read {
    /// More of the reasoning.
    pub reasoning: String,
    /// More of the answer itself.
    pub text: String,
    /// Calls that are now whole.
    pub calls: Vec<ToolCall>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// Reasoning may yet begin.
    Start,
    /// Just inside reasoning, where Gemma names the channel.
    Heading,
    Reasoning,
    /// A bare call may yet begin.
    Answer,
    Text,
    /// Its body begins at this byte of what is held.
    Call(usize),
}

/// Reads one answer.
#[derive(Clone)]
pub struct Reader {
    conventions: Conventions,
    tools: Arc<Signatures>,
    parallel: bool,
    mode: Mode,
    held: String,
    /// How much of what is held has no marker that matters.
    searched: usize,
    /// Whether white space is dropped until something else comes.
    trimming: bool,
    calls: usize,
}

impl Reader {
    /// `reasoning` is whether the prompt has opened the reasoning. Unless `parallel`, only the first call counts.
    pub fn new(conventions: Conventions, tools: &[Tool], parallel: bool, reasoning: bool) -> Reader {
        let (mode, held) = (if reasoning { Mode::Reasoning } else { Mode::Start }, String::new());
        let tools = Arc::new(Signatures::new(conventions.syntax, tools));
        Reader { conventions, tools, parallel, mode, held, searched: 0, trimming: reasoning, calls: 0 }
    }

    /// The spellings that it has to see, even of control tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let calls = self.conventions.syntax.markers().filter(|_| !self.tools.is_empty());
        calls.chain(self.conventions.thought.into_iter().flatten())
    }

    /// Whether the answer has made a call.
    pub fn has_called(&self) -> bool {
        self.calls > 0
    }

    /// Whether it has made all the calls that it may.
    pub fn is_done(&self) -> bool {
        self.has_called() && !self.parallel
    }

    /// Takes the next piece. With the `last`, nothing is held back.
    pub fn push(&mut self, piece: &str, last: bool) -> Read {
        let mut read = Read::default();
        self.held += piece;
        while !self.is_done()
            && let Some(mode) = self.advance(last, &mut read)
        {
            (self.mode, self.searched) = (mode, 0);
        }
        read
    }

    /// Reads on in this mode, and returns the next if that has begun.
    fn advance(&mut self, last: bool, read: &mut Read) -> Option<Mode> {
        if self.trimming {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
            self.trimming = self.held.is_empty();
        }
        let (Conventions { syntax, thought }, offers) = (self.conventions, !self.tools.is_empty());
        match (self.mode, thought) {
            (Mode::Start, Some([opener, _])) => {
                Some(if self.skip(opener, last)? { Mode::Heading } else { Mode::Answer })
            }
            (Mode::Heading, Some(["<|channel>", _])) => self.skip("thought\n", last).map(|_| Mode::Reasoning),
            (Mode::Heading, _) => Some(Mode::Reasoning),
            (Mode::Reasoning, Some([_, closer])) => {
                self.pass_until(closer, last, &mut read.reasoning)?;
                self.skip(closer, last).map(|_| Mode::Answer)
            }
            (Mode::Start | Mode::Reasoning, None) => Some(Mode::Answer),
            (Mode::Answer, _) if offers && syntax == Syntax::Llama => match self.held.trim_start().chars().next() {
                Some('{') => Some(Mode::Call(0)),
                first => (first.is_some() || last).then_some(Mode::Text),
            },
            (Mode::Answer, _) => Some(Mode::Text),
            (Mode::Text, _) if offers => self.pass_until(syntax.opener(), last, &mut read.text).map(Mode::Call),
            (Mode::Text, _) => {
                read.text += &std::mem::take(&mut self.held);
                None
            }
            (Mode::Call(start), _) => self.call(start, last, read).map(|()| Mode::Text),
        }
    }

    /// Drops `marker` if that comes next, and tells whether it did. None while that is undecided.
    fn skip(&mut self, marker: &str, last: bool) -> Option<bool> {
        let next = self.held.trim_start();
        let Some(rest) = next.strip_prefix(marker) else { return (last || !marker.starts_with(next)).then_some(false) };
        (self.held, self.trimming) = (rest.to_owned(), true);
        Some(true)
    }

    /// Passes on what surely comes before `marker` and the white space ahead of it. Once that has come, returns where
    /// it ends.
    fn pass_until(&mut self, marker: &str, last: bool, out: &mut String) -> Option<usize> {
        let found = self.held.find(marker);
        let begun = (1..marker.len()).rev().find(|&len| self.held.ends_with(&marker[..len])).unwrap_or(0);
        let sure = match found {
            None if last => self.held.len(),
            _ => self.held[..found.unwrap_or(self.held.len() - begun)].trim_end().len(),
        };
        out.extend(self.held.drain(..sure));
        found.map(|at| at - sure + marker.len())
    }

    /// Ends the call that is held, if it is all there.
    fn call(&mut self, start: usize, last: bool, read: &mut Read) -> Option<()> {
        let syntax = self.conventions.syntax;
        let (calls, end) = loop {
            let from = self.searched.max(start);
            let closed =
                syntax.closer().and_then(|closer| Some((from + self.held[from..].find(closer)?, closer.len())));
            let Some((at, len)) = closed.or(last.then_some((self.held.len(), 0))) else {
                let unsure = syntax.closer().map_or(0, str::len);
                self.searched = from.max(self.held.floor_char_boundary(self.held.len().saturating_sub(unsure)));
                return None;
            };
            match parse::calls(syntax, &self.held[start..at], &self.tools) {
                Err(Unfit::Open) if closed.is_some() => self.searched = at + len,
                parsed => break (parsed.unwrap_or_default(), at + len),
            }
        };
        let spelled = String::from_iter(self.held.drain(..end));
        self.trimming = !calls.is_empty();
        if calls.is_empty() {
            read.text += &spelled;
        }
        for call in calls.into_iter().take(if self.parallel { usize::MAX } else { 1 }) {
            read.calls.push(ToolCall { id: format!("call_{}", random_key()), ..call });
            self.calls += 1;
        }
        Some(())
    }
}
