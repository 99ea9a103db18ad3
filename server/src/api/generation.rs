//! A request's streams, and what they yield. A request has one stream for each of its choices.
//!
//! The streams live in the handler's future or in the response's body. A hang-up drops those, and so cancels them.

use std::sync::Arc;

use futures_util::stream::select_all;
use futures_util::{Stream, StreamExt};
use tallow::{Event, Model, Prompt, Request, Summary, Token, Tokenizer};

use super::body::Spent;
use super::failure::Failure;
use super::memory::{Account, Hold};

/// Choices in one request, over all its prompts.
const MOST_CHOICES: usize = 256;

/// The least that one logprob takes in any dialect's JSON: its token, and a number of many digits.
const LOGPROB_JSON_BYTES: usize = 20;

/// One choice's tokens, scored ones first, and how it ended.
pub struct Answer {
    pub tokens: Vec<Token>,
    pub summary: Summary,
}

pub fn text_of(tokens: &[Token]) -> String {
    tokens.iter().map(|token| token.text.as_str()).collect()
}

/// The length of the text of these ids. An id of two digits may stand for hundreds of bytes, so their text is charged
/// before it is made.
pub fn spelled_bytes(tokenizer: &Tokenizer, ids: &[u32]) -> usize {
    ids.iter().map(|&id| tokenizer.token_bytes(id).unwrap_or_default().len()).sum()
}

/// None if there is none.
pub fn reasoning_of(tokens: &[Token]) -> Option<String> {
    Some(tokens.iter().map(|token| token.reasoning.as_str()).collect()).filter(|all: &String| !all.is_empty())
}

pub fn calls_of(tokens: &[Token]) -> impl Iterator<Item = &tallow::ToolCall> {
    tokens.iter().flat_map(|token| &token.calls)
}

/// Whether a token gives a client anything to show.
pub fn says_something(token: &Token) -> bool {
    !token.text.is_empty() || !token.reasoning.is_empty() || !token.calls.is_empty() || token.logprob.is_some()
}

/// What a choice yields.
pub enum Piece {
    Token(Token),
    Done(Summary),
}

pub struct Generation {
    streams: Vec<tallow::Stream>,
    streamed: bool,
    account: Arc<Account>,
    /// Counts the request's body for as long as it is being answered.
    body: Hold,
}

/// The answers of a request that is not streamed.
pub struct Gathered {
    pub answers: Vec<Answer>,
    /// Counts their tokens.
    _hold: Hold,
}

impl Generation {
    /// Takes one stream for each choice. The body's values have become their prompts, so those stop counting.
    pub fn new(streams: Vec<tallow::Stream>, streamed: bool, body: Spent) -> Generation {
        let Spent { account, text, values, .. } = body;
        drop(values);
        account.begin_answer();
        Generation { streams, streamed, account, body: text }
    }

    pub fn account(&self) -> Arc<Account> {
        Arc::clone(&self.account)
    }

    pub fn is_streamed(&self) -> bool {
        self.streamed
    }

    /// One for each choice.
    pub fn streams(&self) -> &[tallow::Stream] {
        &self.streams
    }

    /// The pieces of all choices as they come, each with its choice's index.
    pub fn pieces(self) -> impl Stream<Item = Result<(usize, Piece), Failure>> + Unpin {
        let Generation { streams, body, .. } = self;
        // A streamed body is read outside the request's span.
        let span = tracing::Span::current();
        let numbered = streams
            .into_iter()
            .enumerate()
            .map(|(choice, stream)| StreamExt::map(stream, move |event| (choice, event)));
        select_all(numbered).filter_map(move |(choice, event)| {
            let _counted = &body;
            std::future::ready(match event {
                Ok(event) => span.in_scope(|| piece(event)).map(|piece| Ok((choice, piece))),
                Err(error) => Some(Err(error.into())),
            })
        })
    }

    /// Waits for every choice to end.
    pub async fn gather(self) -> Result<Gathered, Failure> {
        let mut hold = self.account.hold();
        // Room for the JSON is taken as the tokens come, so that an answer which could never be sent fails early.
        let mut room_for_json = self.account.hold();
        let mut choices = vec![(Vec::new(), None); self.streams.len()];
        let mut pieces = self.pieces();
        while let Some(next) = pieces.next().await {
            match next? {
                (choice, Piece::Token(token)) => {
                    hold.grow(token.memory())?;
                    room_for_json.grow(token.top.len() * LOGPROB_JSON_BYTES)?;
                    choices[choice].0.push(token);
                }
                (choice, Piece::Done(summary)) => choices[choice].1 = Some(summary),
            }
        }
        // A stream that does not end with its summary ends with an error, so none is left out.
        let answers = choices.into_iter().filter_map(|(tokens, summary)| Some(Answer { tokens, summary: summary? }));
        Ok(Gathered { answers: answers.collect(), _hold: hold })
    }
}

fn piece(event: Event) -> Option<Piece> {
    match event {
        Event::Scored(token) | Event::Token(token) => Some(Piece::Token(token)),
        Event::Done(summary) => {
            tracing::info!(
                slot = summary.slot,
                prompt_tokens = summary.prompt_tokens,
                cached_tokens = summary.cached_tokens,
                generated_tokens = summary.generated_tokens,
                queue_ms = summary.queue_time.as_millis() as u64,
                prompt_ms = summary.prompt_time.as_millis() as u64,
                generation_ms = summary.generation_time.as_millis() as u64,
                "answered"
            );
            Some(Piece::Done(summary))
        }
        _ => None,
    }
}

/// The choices in a request, if there may be that many.
pub fn count_choices(prompts: usize, copies: usize) -> Result<usize, Failure> {
    if let choices @ 1..=MOST_CHOICES = prompts.saturating_mul(copies) {
        return Ok(choices);
    }
    Err(Failure::invalid(format!(
        "the number of prompts ({prompts}) times n ({copies}) must be from 1 to {MOST_CHOICES}."
    )))
}

/// The memory that one choice is sure to need if it is gathered. Only a scored prompt, and an answer that cannot end
/// before its token limit, are known in advance.
pub fn least_memory(model: &Model, request: &Request, prompt: &Prompt) -> usize {
    let info = model.info();
    let window = request.window.map_or_else(|| model.default_window(), |own| own.min(info.trained_window));
    let scored = match prompt {
        Prompt::Tokens(ids) if request.score_from.is_some() => ids.len(),
        _ => 0,
    };
    let runs_to_its_limit = request.ignore_eos && request.stop.is_empty() && request.format.is_none();
    // A limit of a whole window or more is a way to name none, and a long prompt would cut it short.
    let generated = request.max_tokens.filter(|&limit| runs_to_its_limit && limit < window).unwrap_or(0);
    let alternatives = request.logprobs.unwrap_or(0).min(info.vocabulary);
    let token_bytes = size_of::<Token>() + alternatives * (size_of::<(u32, f32)>() + LOGPROB_JSON_BYTES);
    (scored + generated).min(window).saturating_mul(token_bytes)
}
