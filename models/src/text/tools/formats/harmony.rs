//! gpt-oss's harmony. An answer is a series of messages, each with a header that names its channel:
//!
//! ```text
//! <|channel|>analysis<|message|>reasoning<|end|>
//! <|start|>assistant<|channel|>final<|message|>text<|return|>
//! <|start|>assistant<|channel|>commentary to=functions.name <|constrain|>json<|message|>{…}<|call|>
//! ```
//!
//! The recipient may also come before the channel. `<|return|>` and `<|call|>` end the turn.

use super::*;
use crate::text::tools::reader::{Ending, Read, partial_marker_len};
use crate::text::tools::signatures::Signatures;

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const NAMESPACE: &str = "functions.";

/// What opens and closes reasoning.
pub const THOUGHT: [&str; 2] = ["<|channel|>analysis<|message|>", END];
/// What begins each message but the first, whose beginning is in the prompt.
pub const NEXT_MESSAGE: &str = "<|start|>assistant";
pub const FINAL_HEADER: &str = "<|channel|>final<|message|>";
/// What is longer than this is no header.
const MAX_HEADER_BYTES: usize = 1 << 10;

pub static HARMONY: CallFormat = CallFormat {
    name: "harmony",
    signs: &[CHANNEL, MESSAGE],
    openers: &[],
    bare_opener: None,
    closers: &[],
    inner_markers: &[START, CHANNEL, CONSTRAIN, MESSAGE, END],
    parse,
    grammar,
    template: TemplateNeeds {
        one_call_per_turn: true,
        inline_schemas: true,
        efforts: &["low", "medium", "high"],
        finish: join_reasoning_and_text,
        ..TemplateNeeds::NONE
    },
    #[cfg(test)]
    spell: |calls, out| {
        for call in out.separated(calls, "<|end|><|start|>assistant") {
            let recipient = format!(" to={NAMESPACE}{}", call.call.name);
            call.text(&recipient).mark(CHANNEL).text("commentary json").mark(MESSAGE).arguments();
        }
    },
};

fn recipient(header: &str) -> Option<&str> {
    let (before, rest) = header.split_once("to=")?;
    if !before.is_empty() && !before.ends_with(char::is_whitespace) {
        return None;
    }
    rest.split(|c: char| c.is_whitespace() || c == '<' || c == '{').next()
}

/// Reads one whole message.
fn parse(body: &mut Cursor) -> Parsed<Vec<ToolCall>> {
    let (header, arguments) = body.rest.split_at(body.rest.find('{').ok_or(ParseError::Malformed)?);
    let recipient = recipient(header).ok_or(ParseError::Malformed)?;
    let mut name = recipient.strip_prefix(NAMESPACE).unwrap_or(recipient);
    if !body.tools.has_tool(name) {
        // The channel may have followed without its marker.
        name = name.strip_suffix("commentary").unwrap_or(name);
    }
    body.rest = arguments;
    let call = body.call_with_json(name)?;
    if body.is_at_end() { Ok(vec![call]) } else { Err(ParseError::Malformed) }
}

/// A call ends the turn, so there is never a second.
fn grammar(grammar: &mut AnswerGrammar, tools: &[&Tool], _parallel: bool) -> Enforced<String> {
    let body = grammar.any_tool(tools, |grammar, tool| {
        let name = literal(&format!("commentary to={NAMESPACE}{} ", tool.name));
        let kind = grammar.markup(&format!("{CONSTRAIN}json{MESSAGE}"));
        Ok(format!("{name} {kind} {}", grammar.json_arguments(tool)?))
    })?;
    Ok(format!("{} {body}", grammar.markup(CHANNEL)))
}

/// The template renders the text beside a call as reasoning, and refuses a message that has both.
fn join_reasoning_and_text(messages: &mut [Message]) {
    for message in messages {
        if !message.calls.is_empty() && !message.reasoning.is_empty() {
            let gap = if message.content.is_empty() { "" } else { "\n\n" };
            message.content = format!("{}{gap}{}", std::mem::take(&mut message.reasoning), message.content);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Header,
    Reasoning,
    Text,
    /// A message to a tool. Its header stays in the buffer.
    Call,
}

/// Splits a streamed answer by its channels.
#[derive(Clone)]
pub struct Channels {
    part: Part,
    buffer: String,
    /// In a call, the search for its end resumes at this byte of the buffer.
    searched: usize,
}

impl Channels {
    /// Without `at_header`, the prompt ends inside a message of text.
    pub fn new(at_header: bool) -> Channels {
        Channels { part: if at_header { Part::Header } else { Part::Text }, buffer: String::new(), searched: 0 }
    }

    pub fn is_reasoning(&self) -> bool {
        self.part == Part::Reasoning
    }

    pub fn may_reason(&self) -> bool {
        matches!(self.part, Part::Header | Part::Reasoning)
    }

    pub fn push(&mut self, piece: &str, ending: Ending, tools: &Signatures) -> Read {
        let mut read = Read::default();
        self.buffer += piece;
        let is_last = ending != Ending::NotYet;
        loop {
            let next = match self.part {
                Part::Header => self.read_header(ending),
                Part::Reasoning => self.read_content(is_last, &mut read.reasoning),
                Part::Text => self.read_content(is_last, &mut read.text),
                Part::Call => self.read_call(is_last, tools, &mut read),
            };
            let Some(next) = next else { return read };
            self.part = next;
        }
    }

    fn read_header(&mut self, ending: Ending) -> Option<Part> {
        let searched = &self.buffer[..self.buffer.floor_char_boundary(MAX_HEADER_BYTES)];
        let Some((header, _)) = searched.split_once(MESSAGE) else {
            if ending == Ending::NotYet && self.buffer.len() < MAX_HEADER_BYTES {
                return None;
            }
            if recipient(searched).is_some() {
                return Some(Part::Call);
            }
            // A header that was cut off says nothing. Anything else is text that came without one.
            let is_cut_header =
                ending == Ending::Cut && [START, CHANNEL].iter().any(|start| searched.starts_with(start));
            return (!is_cut_header && !self.buffer.is_empty()).then_some(Part::Text);
        };
        if recipient(header).is_some() {
            return Some(Part::Call);
        }
        let part = if header.contains("analysis") { Part::Reasoning } else { Part::Text };
        self.buffer.drain(..header.len() + MESSAGE.len());
        Some(part)
    }

    fn read_content(&mut self, is_last: bool, out: &mut String) -> Option<Part> {
        if let Some(end) = self.buffer.find(END) {
            out.extend(self.buffer.drain(..end));
            self.buffer.drain(..END.len());
            return Some(Part::Header);
        }
        let held = if is_last { 0 } else { partial_marker_len(&self.buffer, &[END]) };
        out.extend(self.buffer.drain(..self.buffer.len() - held));
        None
    }

    fn read_call(&mut self, is_last: bool, tools: &Signatures, read: &mut Read) -> Option<Part> {
        let end = self.buffer[self.searched..].find(END).map(|distance| self.searched + distance);
        self.searched = self.buffer.len() - partial_marker_len(&self.buffer, &[END]);
        let message = &self.buffer[..end.or(is_last.then_some(self.buffer.len()))?];
        match parse(&mut Cursor::new(message, tools)) {
            Ok(calls) if !tools.is_empty() => read.calls.extend(calls),
            _ => read.text += message,
        }
        self.buffer.drain(..end.map_or(message.len(), |end| end + END.len()));
        self.searched = 0;
        Some(Part::Header)
    }
}
