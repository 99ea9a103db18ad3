//! Splits an answer, as it is streamed, into reasoning, text and tool calls. The result does not depend on how the
//! answer is cut into pieces.
//!
//! A call is buffered until it is complete, because one that turns out malformed stays text. White space around
//! reasoning and calls belongs to their markup, and is dropped.

use std::sync::Arc;

use super::parse::{self, ParseError};
use super::signatures::Signatures;
use super::{Conventions, Syntax, Tool, ToolCall};
use crate::text::mask::random_key;

/// The output that one more piece of an answer releases. No later piece can change it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Read {
    /// More of the reasoning.
    pub reasoning: String,
    /// More of the answer itself.
    pub text: String,
    /// The tool calls that are now complete.
    pub calls: Vec<ToolCall>,
}

/// Where in the answer the reader is. It goes through these in order, and then alternates between the last two.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// At the start, where reasoning may still begin.
    Start,
    /// Just after the marker that opens reasoning, where Gemma names the channel.
    ReasoningHeader,
    Reasoning,
    /// After any reasoning, where a call in Llama's format may begin with no marker.
    AnswerStart,
    Text,
    /// In a tool call, whose body begins at this byte of the buffer.
    Call {
        body_start: usize,
    },
}

/// Reads one answer.
#[derive(Clone)]
pub struct Reader {
    conventions: Conventions,
    tools: Arc<Signatures>,
    parallel: bool,
    mode: Mode,
    /// The input that has been neither released nor dropped.
    buffer: String,
    /// The search for the current call's closing marker resumes at this byte of the buffer.
    searched: usize,
    /// Whether white space is dropped until something else comes.
    trimming: bool,
    call_count: usize,
}

impl Reader {
    /// `reasoning` is whether the prompt has opened the reasoning. Unless `parallel`, only the first call counts.
    pub fn new(conventions: Conventions, tools: &[Tool], parallel: bool, reasoning: bool) -> Reader {
        let mode = if reasoning { Mode::Reasoning } else { Mode::Start };
        let tools = Arc::new(Signatures::new(conventions.syntax, tools));
        Reader {
            conventions,
            tools,
            parallel,
            mode,
            buffer: String::new(),
            searched: 0,
            trimming: reasoning,
            call_count: 0,
        }
    }

    /// The markers that it looks for. The caller has to pass these on even if they are control tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let calls = self.conventions.syntax.markers().filter(|_| !self.tools.is_empty());
        calls.chain(self.conventions.thought.into_iter().flatten())
    }

    /// Whether the reasoning is open.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.mode, Mode::ReasoningHeader | Mode::Reasoning)
    }

    /// Whether the reasoning is open, or may still be opened.
    pub fn may_reason(&self) -> bool {
        self.mode == Mode::Start || self.is_reasoning()
    }

    /// Whether the answer has made a call.
    pub fn has_called(&self) -> bool {
        self.call_count > 0
    }

    /// Whether it has made all the calls that it may.
    pub fn is_done(&self) -> bool {
        self.has_called() && !self.parallel
    }

    /// Takes the next piece of the answer. If it is the `last`, nothing stays buffered.
    pub fn push(&mut self, piece: &str, last: bool) -> Read {
        let mut read = Read::default();
        self.buffer += piece;
        while !self.is_done()
            && let Some(mode) = self.advance(last, &mut read)
        {
            self.mode = mode;
            self.searched = 0;
        }
        read
    }

    /// Consumes what it can in the current mode. Returns the next mode, or None if it needs more input.
    fn advance(&mut self, last: bool, read: &mut Read) -> Option<Mode> {
        if self.trimming {
            let leading_space = self.buffer.len() - self.buffer.trim_start().len();
            self.buffer.drain(..leading_space);
            self.trimming = self.buffer.is_empty();
        }
        let Conventions { syntax, thought } = self.conventions;
        let has_tools = !self.tools.is_empty();
        match (self.mode, thought) {
            (Mode::Start, Some([opener, _])) => {
                let opens_reasoning = self.skip(opener, last)?;
                Some(if opens_reasoning { Mode::ReasoningHeader } else { Mode::AnswerStart })
            }
            (Mode::ReasoningHeader, Some(["<|channel>", _])) => {
                self.skip("thought\n", last)?;
                Some(Mode::Reasoning)
            }
            (Mode::ReasoningHeader, _) => Some(Mode::Reasoning),
            (Mode::Reasoning, Some([_, closer])) => {
                self.release_until(closer, last, &mut read.reasoning)?;
                self.skip(closer, last)?;
                Some(Mode::AnswerStart)
            }
            (Mode::Start | Mode::Reasoning, None) => Some(Mode::AnswerStart),
            (Mode::AnswerStart, _) if has_tools && syntax == Syntax::Llama => {
                match self.buffer.trim_start().chars().next() {
                    Some('{') => Some(Mode::Call { body_start: 0 }),
                    None if !last => None,
                    _ => Some(Mode::Text),
                }
            }
            (Mode::AnswerStart, _) => Some(Mode::Text),
            (Mode::Text, _) if has_tools => {
                let body_start = self.release_until(syntax.opener(), last, &mut read.text)?;
                Some(Mode::Call { body_start })
            }
            (Mode::Text, _) => {
                read.text += &std::mem::take(&mut self.buffer);
                None
            }
            (Mode::Call { body_start }, _) => {
                let block = self.find_call_block(body_start, last)?;
                self.release_call_block(block, read);
                Some(Mode::Text)
            }
        }
    }

    /// Drops `marker` if it comes next, and returns whether it did. Returns None if more input is needed to tell.
    fn skip(&mut self, marker: &str, last: bool) -> Option<bool> {
        let next = self.buffer.trim_start();
        let Some(rest) = next.strip_prefix(marker) else {
            let may_still_come = !last && marker.starts_with(next);
            return if may_still_come { None } else { Some(false) };
        };
        self.buffer = rest.to_owned();
        self.trimming = true;
        Some(true)
    }

    /// Moves to `out` the text that surely comes before `marker`. The marker, or what may be its start, stays in the
    /// buffer, and so does the white space before it. If the marker is there, returns where it now ends in the buffer.
    fn release_until(&mut self, marker: &str, last: bool, out: &mut String) -> Option<usize> {
        let found = self.buffer.find(marker);
        let released = match found {
            Some(start) => self.buffer[..start].trim_end().len(),
            None if last => self.buffer.len(),
            None => {
                let partial = (1..marker.len()).rev().find(|&len| self.buffer.ends_with(&marker[..len])).unwrap_or(0);
                self.buffer[..self.buffer.len() - partial].trim_end().len()
            }
        };
        out.extend(self.buffer.drain(..released));
        found.map(|start| start - released + marker.len())
    }

    /// Finds the end of the buffered call and parses it. Returns None if the end has not come yet.
    fn find_call_block(&mut self, body_start: usize, last: bool) -> Option<CallBlock> {
        let syntax = self.conventions.syntax;
        if let Some(closer) = syntax.closer() {
            self.searched = self.searched.max(body_start);
            while let Some(distance) = self.buffer[self.searched..].find(closer) {
                let body_end = self.searched + distance;
                let len = body_end + closer.len();
                match parse::calls(syntax, &self.buffer[body_start..body_end], &self.tools) {
                    // This closing marker is part of an argument's value, so the call goes on.
                    Err(ParseError::Unterminated) => self.searched = len,
                    parsed => return Some(CallBlock { calls: parsed.unwrap_or_default(), len }),
                }
            }
            // The buffer may end in the start of a closing marker, so its tail has to be searched again.
            let tail = self.buffer.floor_char_boundary(self.buffer.len().saturating_sub(closer.len()));
            self.searched = self.searched.max(tail);
        }
        if !last {
            return None;
        }
        let calls = parse::calls(syntax, &self.buffer[body_start..], &self.tools).unwrap_or_default();
        Some(CallBlock { calls, len: self.buffer.len() })
    }

    /// Takes a block out of the buffer, and releases its calls with new ids, or its text if it is malformed.
    fn release_call_block(&mut self, block: CallBlock, read: &mut Read) {
        let text = String::from_iter(self.buffer.drain(..block.len));
        self.trimming = !block.calls.is_empty();
        if block.calls.is_empty() {
            read.text += &text;
        }
        let max_calls = if self.parallel { usize::MAX } else { 1 };
        for call in block.calls.into_iter().take(max_calls) {
            read.calls.push(ToolCall { id: format!("call_{}", random_key()), ..call });
            self.call_count += 1;
        }
    }
}

/// The front of the buffer, up to a call's closing marker or the end of the answer.
struct CallBlock {
    /// There are none if the block is malformed.
    calls: Vec<ToolCall>,
    /// Its length in bytes, markers included.
    len: usize,
}
