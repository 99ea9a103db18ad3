//! Splitting a chat's answer into reasoning, text and tool calls, and holding the reasoning to its budget.

use tallow_models::text::{Ending, Read, Reader};

use crate::output::Output;

/// The most tokens that the model may reason for.
#[derive(Clone)]
pub(crate) struct ReasoningBudget {
    pub tokens: usize,
    /// What the answer is made to go on with after those. It ends with the marker that closes reasoning.
    pub closing: Vec<u32>,
}

#[derive(Clone)]
pub(crate) struct ChatReader {
    pub reader: Reader,
    /// Watches the answer's own text for stop strings, which do not count in reasoning or in a call.
    pub stops: Output,
    /// The control tokens whose text it has to see.
    pub markers: Vec<u32>,
    pub budget: Option<ReasoningBudget>,
    /// If the reasoning is to stay in the text, the markers to put around it.
    pub inline_markers: Option<[&'static str; 2]>,
    /// The tokens that came while the reasoning was open.
    spent: usize,
    /// How many tokens of the budget's closing have been taken in a row.
    closed: usize,
    /// Whether the text has the opening marker, and still lacks the closing one.
    is_inline_open: bool,
}

impl ChatReader {
    pub fn new(reader: Reader, markers: Vec<u32>, stops: &[String]) -> ChatReader {
        ChatReader {
            reader,
            stops: Output::new(stops, false),
            markers,
            budget: None,
            inline_markers: None,
            spent: 0,
            closed: 0,
            is_inline_open: false,
        }
    }

    /// Takes one token, and its text.
    pub(super) fn push(&mut self, id: u32, text: &str, ending: Ending) -> Read {
        // A grammar overrules a forced token, as in the middle of a character. The closing then begins again.
        self.closed = if self.forced_token() == Some(id) { self.closed + 1 } else { 0 };
        self.spent += usize::from(self.reader.is_reasoning());
        let mut read = self.reader.push(text, ending);
        read.text = self.stops.push(read.text.as_bytes());
        if ending != Ending::NotYet || !read.calls.is_empty() {
            read.text += &self.stops.flush();
        }
        read
    }

    /// Moves the reasoning of the latest token into its text, if that was asked for.
    pub(super) fn inline(&mut self, read: &mut Read) {
        let Some([opener, closer]) = self.inline_markers else { return };
        let mut text = std::mem::take(&mut read.reasoning);
        if !text.is_empty() && !self.is_inline_open {
            text = format!("{opener}\n{text}");
            self.is_inline_open = true;
        }
        if self.is_inline_open && !self.reader.is_reasoning() {
            text = format!("{text}\n{closer}\n\n");
            self.is_inline_open = false;
        }
        read.text.insert_str(0, &text);
    }

    /// The token that must come next, once the budget is spent.
    pub(super) fn forced_token(&self) -> Option<u32> {
        let budget = self.budget.as_ref().filter(|budget| self.reader.is_reasoning() && self.spent >= budget.tokens)?;
        budget.closing.get(self.closed).copied()
    }

    /// How many tokens one step may give. Only the first of a step can be forced.
    pub(super) fn room(&self) -> usize {
        match &self.budget {
            Some(budget) if self.reader.may_reason() => budget.tokens.saturating_sub(self.spent).max(1),
            _ => usize::MAX,
        }
    }
}
