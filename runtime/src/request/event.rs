//! What comes back from a request.

use std::time::Duration;

use super::Row;
use super::meter::json_bytes;
use crate::ToolCall;

/// One piece of an answer. Scored tokens come first, then generated ones, then `Done`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A prompt token that [`Request::score_from`](crate::Request::score_from) asked about. It has a logprob and no
    /// text.
    Scored(Token),
    /// How far the prompt has come, if [`Request::report_prefill`](crate::Request::report_prefill) asked.
    Prefill(Prefill),
    /// A row that [`Request::rows`](crate::Request::rows) asked for. It comes before the token that it is about.
    Row(Row),
    /// A generated token.
    Token(Token),
    /// The last event.
    Done(Summary),
}

impl Event {
    /// The text that this event adds to the answer.
    pub fn text(&self) -> &str {
        match self {
            Event::Token(token) => &token.text,
            Event::Scored(_) | Event::Prefill(_) | Event::Row(_) | Event::Done(_) => "",
        }
    }

    /// What it adds to its request's meter while it is unread. The last event is free, so that it can always be sent.
    pub(crate) fn metered_bytes(&self) -> usize {
        match self {
            Event::Scored(token) | Event::Token(token) => size_of::<Event>() - size_of::<Token>() + token.memory(),
            Event::Prefill(_) => size_of::<Event>(),
            Event::Row(row) => size_of::<Event>() + size_of_val(&*row.logits) + size_of_val(&*row.hidden),
            Event::Done(_) => 0,
        }
    }
}

/// The progress of a prompt. It comes before the first step, and after each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefill {
    /// Tokens in the whole prompt.
    pub total: usize,
    /// Those that came from the cache.
    pub cached: usize,
    /// Those that are done, the cached ones included.
    pub done: usize,
    /// The time since the first report.
    pub elapsed: Duration,
}

/// A token, with its text and logprobs.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The text that it makes safe to show. Part of a character, or what may begin a stop string, comes with a later
    /// token; the last token brings all that is left. Control tokens have no text.
    pub text: String,
    /// Like `text`, for what a chat model thinks before it answers.
    pub reasoning: String,
    /// The tool calls that it completes.
    pub calls: Vec<ToolCall>,
    /// Whether this is the token with which the model ended its turn.
    pub ends_turn: bool,
    /// The model's own logprob, before any sampling setting, if the request asked for it.
    pub logprob: Option<f32>,
    /// The likeliest tokens in this place as `(id, logprob)`, best first.
    pub top: Vec<(u32, f32)>,
}

impl Token {
    pub(crate) fn new(id: u32, logprob: Option<f32>, mut top: Vec<(u32, f32)>) -> Token {
        // The alternatives were cut from a longer list, which with ties is as long as the vocabulary.
        top.shrink_to_fit();
        Token { id, text: String::new(), reasoning: String::new(), calls: Vec::new(), ends_turn: false, logprob, top }
    }

    /// About how many bytes it takes, with its text, calls and alternatives.
    pub fn memory(&self) -> usize {
        let calls = self.calls.iter().map(|call| call.id.len() + call.name.len() + json_bytes(&call.arguments));
        size_of::<Token>() + self.text.len() + self.reasoning.len() + size_of_val(&*self.top) + calls.sum::<usize>()
    }
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn.
    EndOfTurn,
    /// The model ended its turn, and waits for the results of its calls.
    ToolCalls,
    /// This stop string came up.
    Stop(String),
    /// A limit on tokens, indentation or time was reached, or the window is full: see [`Summary::window_full`].
    Length,
}

/// How a request went.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// Whether it ended with [`Finish::Length`] because its window was full, before any limit of the request was reached.
    pub window_full: bool,
    /// Tokens in the whole prompt, cached ones included.
    pub prompt_tokens: usize,
    /// Prompt tokens that came from the cache.
    pub cached_tokens: usize,
    /// Tokens generated, the one that ended the turn included.
    pub generated_tokens: usize,
    /// Those of them that were reasoning.
    pub reasoning_tokens: usize,
    /// Tokens that speculative decoding drafted.
    pub drafted_tokens: usize,
    /// Those of them that were accepted.
    pub accepted_tokens: usize,
    /// Tokens that [`Request::context_shift`](crate::Request::context_shift) made it forget.
    pub discarded_tokens: usize,
    /// For an input to embed, its vector.
    pub(crate) pooled: Vec<f32>,
    /// The window that it ran in.
    pub window: usize,
    /// The slot that it ran in.
    pub slot: usize,
    /// The wait for a slot.
    pub queue_time: Duration,
    /// From getting a slot to the first token.
    pub prompt_time: Duration,
    /// From the first token to the last.
    pub generation_time: Duration,
}
