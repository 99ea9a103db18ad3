//! Splits an answer, as it is streamed, into reasoning, text and tool calls. The result does not depend on how the
//! answer is cut into pieces.
//!
//! A call is buffered until it is complete, because one that turns out malformed stays text. White space around
//! reasoning and calls belongs to their markup, and is dropped.

use std::sync::Arc;

use super::formats::harmony::Channels;
use super::parse::{Cursor, MAX_RECOVERIES, ParseError};
use super::signatures::Signatures;
use super::{Conventions, Tool, ToolCall};
use crate::text::mask::random_key;

/// A block is parsed anew at each closing marker. With more than this many in its values, it runs to the end of the answer.
const MAX_QUOTED_CLOSERS: usize = 256;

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

/// Whether a piece is an answer's last, and why.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// More may come.
    NotYet,
    /// The model has ended its turn.
    Turn,
    /// A limit has cut the answer off.
    Cut,
}

/// Where in the answer the reader is. It goes through these in order, and then around the last three.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// At the start, where reasoning may still begin.
    Start,
    /// Just after the marker that opens reasoning, where Gemma names the channel.
    ReasoningHeader,
    Reasoning,
    /// In reasoning, from a call's opening marker on. This is held back: if the reasoning is never closed, it may be the
    /// answer's calls.
    CallInReasoning,
    /// After any reasoning, where a call may begin with no marker.
    AnswerStart,
    Text,
    /// In a block of calls, which is at the front of the buffer.
    Call {
        is_bare: bool,
    },
    /// After a block of calls, where further closing markers are dropped.
    AfterCall,
}

/// Reads one answer.
#[derive(Clone)]
pub struct Reader {
    conventions: Conventions,
    tools: Arc<Signatures>,
    parallel: bool,
    /// This reads an answer in channels, in place of the modes.
    channels: Option<Channels>,
    mode: Mode,
    /// The input that has been neither released nor dropped.
    buffer: String,
    /// The search for a closing marker resumes at this byte of the buffer.
    searched: usize,
    /// How many closing markers have turned out to be inside the current block's values.
    quoted_closers: usize,
    /// Whether white space is dropped until something else comes.
    trimming: bool,
    call_count: usize,
}

/// How many bytes at the end of `text` may be the start of one of these markers.
pub(super) fn partial_marker_len(text: &str, markers: &[&str]) -> usize {
    let longest = |marker: &&str| {
        marker.char_indices().map(|(len, _)| len).rfind(|&len| text.ends_with(&marker[..len])).unwrap_or(0)
    };
    markers.iter().map(longest).max().unwrap_or(0)
}

impl Reader {
    /// `reasoning` is whether the prompt has opened the reasoning. Unless `parallel`, only the first call counts.
    pub fn new(conventions: Conventions, tools: &[Tool], parallel: bool, reasoning: bool) -> Reader {
        Reader {
            conventions,
            tools: Arc::new(Signatures::new(tools)),
            parallel,
            channels: conventions.has_channels().then(|| Channels::new(conventions.thought.is_some())),
            mode: if reasoning { Mode::Reasoning } else { Mode::Start },
            buffer: String::new(),
            searched: 0,
            quoted_closers: 0,
            trimming: reasoning,
            call_count: 0,
        }
    }

    /// The markers that it looks for. The caller has to pass these on even if they are control tokens.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        let calls = self.conventions.format.markers().filter(|_| !self.tools.is_empty() || self.channels.is_some());
        calls.chain(self.conventions.thought.into_iter().flatten())
    }

    /// Whether the reasoning is open.
    pub fn is_reasoning(&self) -> bool {
        let by_mode = matches!(self.mode, Mode::ReasoningHeader | Mode::Reasoning | Mode::CallInReasoning);
        self.channels.as_ref().map_or(by_mode, Channels::is_reasoning)
    }

    /// Whether the reasoning is open, or may still be opened.
    pub fn may_reason(&self) -> bool {
        self.channels.as_ref().map_or(self.mode == Mode::Start || self.is_reasoning(), Channels::may_reason)
    }

    /// Whether the answer has made a call.
    pub fn has_called(&self) -> bool {
        self.call_count > 0
    }

    /// Whether it has made all the calls that it may.
    pub fn is_done(&self) -> bool {
        self.has_called() && !self.parallel
    }

    /// Takes the next piece of the answer. If it is the last, nothing stays buffered.
    pub fn push(&mut self, piece: &str, ending: Ending) -> Read {
        if let Some(channels) = &mut self.channels {
            let mut read = channels.push(piece, ending, &self.tools);
            let calls = std::mem::take(&mut read.calls);
            self.release_calls(calls, &mut read);
            return read;
        }
        let mut read = Read::default();
        self.buffer += piece;
        while !self.is_done()
            && let Some(mode) = self.advance(ending, &mut read)
        {
            self.mode = mode;
            self.searched = 0;
            self.quoted_closers = 0;
        }
        read
    }

    /// Consumes what it can in the current mode. Returns the next mode, or None if it needs more input.
    fn advance(&mut self, ending: Ending, read: &mut Read) -> Option<Mode> {
        if self.trimming {
            let leading_space = self.buffer.len() - self.buffer.trim_start().len();
            self.buffer.drain(..leading_space);
            self.trimming = self.buffer.is_empty();
        }
        let last = ending != Ending::NotYet;
        let Conventions { format, thought } = self.conventions;
        let has_tools = !self.tools.is_empty();
        let openers = if has_tools { format.openers } else { &[] };
        match (self.mode, thought) {
            (Mode::Start, Some([opener, _])) => {
                let opens_reasoning = self.skip(&[opener], last)?;
                Some(if opens_reasoning { Mode::ReasoningHeader } else { Mode::AnswerStart })
            }
            (Mode::ReasoningHeader, Some(["<|channel>", _])) => {
                self.skip(&["thought\n"], last)?;
                Some(Mode::Reasoning)
            }
            (Mode::ReasoningHeader, _) => Some(Mode::Reasoning),
            (Mode::Reasoning, Some([_, closer])) => {
                self.release_until(&[openers, &[closer]].concat(), last, &mut read.reasoning)?;
                Some(if self.skip(&[closer], true)? { Mode::AnswerStart } else { Mode::CallInReasoning })
            }
            (Mode::CallInReasoning, Some([_, closer])) => {
                if self.find_from_searched(closer).is_none() {
                    if last {
                        self.end_in_reasoning(ending, read);
                    }
                    return None;
                }
                self.release_until(&[closer], last, &mut read.reasoning)?;
                self.skip(&[closer], last)?;
                Some(Mode::AnswerStart)
            }
            (Mode::Start | Mode::Reasoning | Mode::CallInReasoning, None) => Some(Mode::AnswerStart),
            (Mode::AnswerStart, _) => {
                let bare_opener = format.bare_opener.filter(|_| has_tools);
                let is_bare = self.next_marker(bare_opener.as_slice(), last)?.is_some();
                Some(if is_bare { Mode::Call { is_bare } } else { Mode::Text })
            }
            (Mode::Text, _) if has_tools => {
                self.release_until(openers, last, &mut read.text)?;
                Some(Mode::Call { is_bare: false })
            }
            (Mode::Text, _) => {
                read.text += &std::mem::take(&mut self.buffer);
                None
            }
            (Mode::Call { is_bare }, _) => {
                let CallBlock { mut calls, len } = self.find_call_block(ending)?;
                let text = String::from_iter(self.buffer.drain(..len));
                // Bare JSON may be an ordinary answer, so there the name has to be a tool's.
                if is_bare && !calls.iter().all(|call| self.tools.has_tool(&call.name)) {
                    calls.clear();
                }
                if calls.is_empty() {
                    read.text += &text;
                    return Some(Mode::Text);
                }
                self.release_calls(calls, read);
                self.trimming = true;
                Some(Mode::AfterCall)
            }
            (Mode::AfterCall, _) => Some(if self.skip(format.closers, last)? { Mode::AfterCall } else { Mode::Text }),
        }
    }

    /// Which of the markers comes next, after white space. Returns None if more input is needed to tell.
    fn next_marker<'m>(&self, markers: &[&'m str], last: bool) -> Option<Option<&'m str>> {
        let next = self.buffer.trim_start();
        let found = markers.iter().copied().find(|marker| next.starts_with(marker));
        let may_still_come = found.is_none() && !last && markers.iter().any(|marker| marker.starts_with(next));
        (!may_still_come).then_some(found)
    }

    /// Drops one of the markers if it comes next, and returns whether it did. Returns None if more input is needed to tell.
    fn skip(&mut self, markers: &[&str], last: bool) -> Option<bool> {
        let Some(marker) = self.next_marker(markers, last)? else { return Some(false) };
        self.buffer = self.buffer.trim_start()[marker.len()..].to_owned();
        self.trimming = true;
        Some(true)
    }

    /// Moves to `out` the text that surely comes before any of the markers. The marker, or what may be its start, stays in
    /// the buffer, and so does the white space before it. Returns None if no marker is there.
    fn release_until(&mut self, markers: &[&str], last: bool, out: &mut String) -> Option<()> {
        let found = markers.iter().filter_map(|marker| self.buffer.find(marker)).min();
        let released = match found {
            Some(start) => self.buffer[..start].trim_end().len(),
            None if last => self.buffer.len(),
            None => self.buffer[..self.buffer.len() - partial_marker_len(&self.buffer, markers)].trim_end().len(),
        };
        out.extend(self.buffer.drain(..released));
        found.map(drop)
    }

    /// Where the next `marker` begins. The next search goes on after it, or where this one has to stop.
    fn find_from_searched(&mut self, marker: &str) -> Option<usize> {
        let found = self.buffer[self.searched..].find(marker).map(|distance| self.searched + distance);
        let unsearched = self.buffer.len() - partial_marker_len(&self.buffer[self.searched..], &[marker]);
        self.searched = found.map_or(unsearched, |start| start + marker.len());
        found
    }

    /// Ends an answer whose reasoning was never closed. If the turn ends with whole calls, the model forgot to close it.
    fn end_in_reasoning(&mut self, ending: Ending, read: &mut Read) {
        let held = std::mem::take(&mut self.buffer);
        let openers = self.conventions.format.openers;
        let mut starts = Vec::from_iter(openers.iter().flat_map(|opener| held.match_indices(opener)).map(|(at, _)| at));
        starts.sort_unstable();
        for start in starts.into_iter().take(MAX_RECOVERIES).filter(|_| ending == Ending::Turn) {
            let mut trial = Reader { mode: Mode::Text, searched: 0, parallel: true, ..self.clone() };
            let Read { text, calls, .. } = trial.push(&held[start..], ending);
            if text.is_empty() {
                read.reasoning += held[..start].trim_end();
                return self.release_calls(calls, read);
            }
        }
        read.reasoning += &held;
    }

    /// Finds the end of the buffered block and parses it. Returns None if the end has not come yet.
    fn find_call_block(&mut self, ending: Ending) -> Option<CallBlock> {
        let format = self.conventions.format;
        while let Some(closer) = format.closers.first()
            && self.quoted_closers < MAX_QUOTED_CLOSERS
            && let Some(end) = self.find_from_searched(closer)
        {
            match (format.parse)(&mut Cursor { is_closed: true, ..Cursor::new(&self.buffer[..end], &self.tools) }) {
                // This closing marker is part of an argument's value, so the call goes on.
                Err(ParseError::Unterminated) => self.quoted_closers += 1,
                parsed => return Some(CallBlock { calls: parsed.unwrap_or_default(), len: self.searched }),
            }
        }
        if ending == Ending::NotYet {
            return None;
        }
        let mut body = Cursor { ends_turn: ending == Ending::Turn, ..Cursor::new(&self.buffer, &self.tools) };
        Some(CallBlock { calls: (format.parse)(&mut body).unwrap_or_default(), len: self.buffer.len() })
    }

    /// Gives the calls their ids.
    fn release_calls(&mut self, calls: Vec<ToolCall>, read: &mut Read) {
        for call in calls {
            if !self.is_done() {
                read.calls.push(ToolCall { id: format!("call_{}", random_key()), ..call });
                self.call_count += 1;
            }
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
