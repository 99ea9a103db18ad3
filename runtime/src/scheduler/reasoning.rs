//! Splitting a chat's answer into reasoning, text and tool calls, and holding the reasoning to its budget.

use tallow_models::text::{Read, Reader};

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
    /// The control tokens whose text it has to see.
    pub markers: Vec<u32>,
    pub budget: Option<ReasoningBudget>,
    /// If the reasoning is to stay in the text, the markers to put around it.
    pub inline_markers: Option<[&'static str; 2]>,
    /// The tokens that came while the reasoning was open.
    spent: usize,
    /// Whether the text has the opening marker, and still lacks the closing one.
    is_inline_open: bool,
}

impl ChatReader {
    pub fn new(reader: Reader, markers: Vec<u32>) -> ChatReader {
        ChatReader { reader, markers, budget: None, inline_markers: None, spent: 0, is_inline_open: false }
    }

    /// Takes one token's text.
    pub(super) fn push(&mut self, text: &str, is_last: bool) -> Read {
        self.spent += usize::from(self.reader.is_reasoning());
        self.reader.push(text, is_last)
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
        let budget = self.budget.as_ref().filter(|_| self.reader.is_reasoning())?;
        budget.closing.get(self.spent.checked_sub(budget.tokens)?).copied()
    }

    /// How many tokens one step may give. Only the first of a step can be forced.
    pub(super) fn room(&self) -> usize {
        match &self.budget {
            Some(budget) if self.reader.may_reason() => budget.tokens.saturating_sub(self.spent).max(1),
            _ => usize::MAX,
        }
    }
}
