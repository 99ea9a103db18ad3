//! Starts a request's streams, and gathers what they yield. A request has one stream for each of its choices.
//!
//! The streams live in the handler's future or in the response's body. A hang-up drops those, and so cancels them.

use futures_util::stream::select_all;
use futures_util::{Stream, StreamExt};
use tallow::{Event, Model, Prompt, Request, Summary, Token};

use super::failure::Failure;

/// Choices in one request, over all its prompts.
const MOST_CHOICES: usize = 256;

/// Any answer may have this many alternatives for each token.
const FEW_ALTERNATIVES: usize = 100;

/// With more, this bounds their number in the whole response, which is held in memory.
const MOST_ALTERNATIVES: usize = 1 << 21;

/// One choice's tokens, scored ones first, and how it ended.
pub struct Answer {
    pub tokens: Vec<Token>,
    pub summary: Summary,
}

pub fn text_of(tokens: &[Token]) -> String {
    tokens.iter().map(|token| token.text.as_str()).collect()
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
}

impl Generation {
    /// Starts `copies` choices for each request. It tokenizes, so it belongs in [`super::App::compute`]. Whatever is
    /// wrong with any of them is an error here, before a byte of the response is sent.
    pub fn start(model: &Model, requests: Vec<Request>, copies: usize, streamed: bool) -> Result<Generation, Failure> {
        let mut streams = Vec::with_capacity(count_choices(requests.len(), copies)?);
        check_alternatives(model, &requests, copies)?;
        for mut request in requests {
            request.buffered = !streamed;
            let seed = request.sampling.seed.or(model.info().sampling.seed);
            for (copy, mut request) in (0..).zip(std::iter::repeat_n(request, copies)) {
                request.sampling.seed = seed.map(|seed| seed.wrapping_add(copy));
                streams.push(model.generate(request)?);
            }
        }
        Ok(Generation { streams, streamed })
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
        // A streamed body is read outside the request's span.
        select_all(self.streams.into_iter().enumerate().map(|(choice, stream)| {
            let span = tracing::Span::current();
            StreamExt::filter_map(stream, move |event| {
                std::future::ready(
                    event
                        .map(|event| span.in_scope(|| piece(event)))
                        .map_err(Failure::from)
                        .transpose()
                        .map(|piece| Ok((choice, piece?))),
                )
            })
        }))
    }

    /// Waits for every choice to end.
    pub async fn answers(self) -> Result<Vec<Answer>, Failure> {
        let mut choices = vec![(Vec::new(), None); self.streams.len()];
        let mut pieces = self.pieces();
        while let Some(next) = pieces.next().await {
            match next? {
                (choice, Piece::Token(token)) => choices[choice].0.push(token),
                (choice, Piece::Done(summary)) => choices[choice].1 = Some(summary),
            }
        }
        // A stream that does not end with its summary ends with an error, so none is left out.
        Ok(choices.into_iter().filter_map(|(tokens, summary)| Some(Answer { tokens, summary: summary? })).collect())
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

fn check_alternatives(model: &Model, requests: &[Request], copies: usize) -> Result<(), Failure> {
    let info = model.info();
    let alternatives = requests.iter().map(|request| {
        let window = request.window.map_or_else(|| model.default_window(), |own| own.min(info.trained_window));
        let scored = match &request.prompt {
            Prompt::Tokens(ids) if request.score_from.is_some() => ids.len(),
            _ => 0,
        };
        let tokens = scored + request.max_tokens.or(info.max_tokens).unwrap_or(window).min(window);
        request
            .logprobs
            .filter(|&count| count > FEW_ALTERNATIVES)
            .map_or(0, |count| count.min(info.vocabulary) * tokens)
    });
    match alternatives.sum::<usize>() * copies {
        ..=MOST_ALTERNATIVES => Ok(()),
        count => Err(Failure::invalid(format!(
            "the answer could hold {count} logprobs, and the limit is {MOST_ALTERNATIVES}. Ask for fewer tokens, or \
             for at most {FEW_ALTERNATIVES} logprobs with each."
        ))),
    }
}
