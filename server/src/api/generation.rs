//! A request's streams, and what they yield. A request has one stream for each of its choices.
//!
//! The streams live in the handler's future or in the response's body. A hang-up drops those, and so cancels them.

use std::sync::Arc;

use axum::http::{HeaderMap, HeaderValue};
use futures_util::stream::select_all;
use futures_util::{Stream, StreamExt};
use tallow::{Event, Model, Prefill, Prompt, Request, Summary, Token, Tokenizer};

use super::body::BodyCharges;
use super::failure::Failure;
use super::memory::{Account, Hold};

/// The most choices in one request, over all its prompts.
const MAX_CHOICES: usize = 256;
/// Proxies refuse a response whose headers have more than a few kilobytes.
const MAX_HEADER_CHARS: usize = 1024;

/// A lower bound on the size of one logprob in any dialect's JSON: its token, and a number of many digits.
const LOGPROB_JSON_BYTES: usize = 20;

/// One finished choice. If the prompt was scored, `tokens` has the prompt's tokens before the generated ones.
pub struct Answer {
    pub tokens: Vec<Token>,
    pub summary: Summary,
}

pub fn text_of(tokens: &[Token]) -> String {
    tokens.iter().map(|token| token.text.as_str()).collect()
}

/// The length of the text of these ids, in bytes. An id of two digits may stand for hundreds of bytes, so callers
/// charge for the text before they build it.
pub fn detokenized_len(tokenizer: &Tokenizer, ids: &[u32]) -> usize {
    ids.iter().map(|&id| tokenizer.token_bytes(id).unwrap_or_default().len()).sum()
}

/// The reasoning in these tokens, or `None` if it is empty.
pub fn reasoning_of(tokens: &[Token]) -> Option<String> {
    let reasoning: String = tokens.iter().map(|token| token.reasoning.as_str()).collect();
    if reasoning.is_empty() { None } else { Some(reasoning) }
}

pub fn calls_of(tokens: &[Token]) -> impl Iterator<Item = &tallow::ToolCall> {
    tokens.iter().flat_map(|token| &token.calls)
}

/// Whether a token gives a client anything to show.
pub fn has_output(token: &Token) -> bool {
    !token.text.is_empty() || !token.reasoning.is_empty() || !token.calls.is_empty() || token.logprob.is_some()
}

/// What a choice yields.
pub enum ChoiceEvent {
    Prefill(Prefill),
    Token(Token),
    Done(Summary),
}

pub struct Generation {
    /// These go on the response, and tell what was left out of the request.
    pub headers: HeaderMap,
    streams: Vec<tallow::Stream>,
    streamed: bool,
    account: Arc<Account>,
    /// Keeps the request's body charged for as long as it is being answered.
    body: Hold,
}

/// The answers of a request that is not streamed.
pub struct Gathered {
    pub answers: Vec<Answer>,
    /// Keeps their tokens charged.
    _hold: Hold,
}

impl Generation {
    /// Takes one stream for each choice. The body's JSON values have become prompts, so their charge is released.
    pub fn new(streams: Vec<tallow::Stream>, streamed: bool, charges: BodyCharges) -> Generation {
        let BodyCharges { account, text, values, .. } = charges;
        drop(values);
        account.begin_answer();
        let mut headers = HeaderMap::new();
        let messages: usize = streams.iter().map(tallow::Stream::dropped_messages).sum();
        let tokens: usize = streams.iter().map(tallow::Stream::dropped_tokens).sum();
        for (name, count) in [("x-tallow-dropped-messages", messages), ("x-tallow-dropped-tokens", tokens)] {
            if count > 0 {
                headers.insert(name, count.into());
            }
        }
        let unenforced = streams.first().map(|stream| stream.unenforced().to_vec()).unwrap_or_default();
        let mut generation = Generation { headers, streams, streamed, account, body: text };
        generation.list_in_header("x-tallow-unenforced", &unenforced);
        generation
    }

    /// The items may have a user's text, so all but printable ASCII is escaped.
    pub fn list_in_header(&mut self, name: &'static str, items: &[String]) {
        let escape =
            |c: char| if c == ' ' || c.is_ascii_graphic() { c.to_string() } else { c.escape_unicode().to_string() };
        let escaped: String = items.join("; ").chars().take(MAX_HEADER_CHARS).map(escape).collect();
        if let Ok(value) = HeaderValue::try_from(format!("{escaped:.MAX_HEADER_CHARS$}"))
            && !items.is_empty()
        {
            self.headers.insert(name, value);
        }
    }

    pub fn account(&self) -> Arc<Account> {
        Arc::clone(&self.account)
    }

    pub fn is_streamed(&self) -> bool {
        self.streamed
    }

    /// One stream for each choice.
    pub fn streams(&self) -> &[tallow::Stream] {
        &self.streams
    }

    /// The events of all choices in order of arrival, each with its choice's index.
    pub fn events(self) -> impl Stream<Item = Result<(usize, ChoiceEvent), Failure>> + Unpin {
        let Generation { streams, body, .. } = self;
        // A streamed response is polled outside the request's tracing span, so the span is carried along.
        let span = tracing::Span::current();
        let numbered = streams
            .into_iter()
            .enumerate()
            .map(|(choice, stream)| StreamExt::map(stream, move |event| (choice, event)));
        select_all(numbered).filter_map(move |(choice, event)| {
            // Naming the charge moves it into this closure, so that it lasts as long as the streams.
            let _charged = &body;
            std::future::ready(match event {
                Ok(event) => span.in_scope(|| to_choice_event(event)).map(|event| Ok((choice, event))),
                Err(error) => Some(Err(error.into())),
            })
        })
    }

    /// Waits for every choice to end.
    pub async fn gather(self) -> Result<Gathered, Failure> {
        let mut hold = self.account.hold();
        // Room for the JSON is taken as the tokens come, so that an answer which could never be sent fails early.
        let mut room_for_json = self.account.hold();
        let mut tokens = vec![Vec::new(); self.streams.len()];
        let mut summaries = vec![None; self.streams.len()];
        let mut events = self.events();
        while let Some(next) = events.next().await {
            let (choice, event) = next?;
            match event {
                ChoiceEvent::Token(token) => {
                    hold.grow(token.memory())?;
                    room_for_json.grow(token.top.len() * LOGPROB_JSON_BYTES)?;
                    tokens[choice].push(token);
                }
                ChoiceEvent::Done(summary) => summaries[choice] = Some(summary),
                ChoiceEvent::Prefill(_) => {}
            }
        }
        // Every stream ends with a summary or an error, and an error has returned above. So no choice is skipped here.
        let mut answers = Vec::new();
        for (tokens, summary) in tokens.into_iter().zip(summaries) {
            if let Some(summary) = summary {
                answers.push(Answer { tokens, summary });
            }
        }
        Ok(Gathered { answers, _hold: hold })
    }
}

/// Keeps the events that dialects send, and logs each choice that ends.
fn to_choice_event(event: Event) -> Option<ChoiceEvent> {
    match event {
        Event::Prefill(prefill) => Some(ChoiceEvent::Prefill(prefill)),
        Event::Scored(token) | Event::Token(token) => Some(ChoiceEvent::Token(token)),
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
            Some(ChoiceEvent::Done(summary))
        }
        _ => None,
    }
}

/// The number of choices in a request with `n` for each prompt, or an error if that is 0 or too many.
pub fn count_choices(prompts: usize, n: usize) -> Result<usize, Failure> {
    let choices = prompts.saturating_mul(n);
    if (1..=MAX_CHOICES).contains(&choices) {
        return Ok(choices);
    }
    Err(Failure::invalid(format!("the number of prompts ({prompts}) times n ({n}) must be from 1 to {MAX_CHOICES}.")))
}

/// A lower bound on the memory for one choice that is not streamed. Only two lengths are known in advance: that of a
/// scored prompt, and that of an answer which cannot end before its token limit.
pub fn min_answer_bytes(model: &Model, request: &Request, prompt: &Prompt) -> usize {
    let info = model.info();
    let window = request.window.map_or_else(|| model.default_window(), |asked| asked.min(info.trained_window));
    let scored = match prompt {
        Prompt::Tokens(ids) if request.score_from.is_some() => ids.len(),
        _ => 0,
    };
    let runs_to_its_limit =
        request.ignore_eos && request.stop.is_empty() && request.stop_tokens.is_empty() && request.format.is_none();
    // Clients send a limit of a whole window or more to mean no limit, and a long prompt would cut that answer short.
    let generated = request.max_tokens.filter(|&limit| runs_to_its_limit && limit < window).unwrap_or(0);
    let alternatives = request.logprobs.unwrap_or(0).min(info.vocabulary);
    let token_bytes = size_of::<Token>() + alternatives * (size_of::<(u32, f32)>() + LOGPROB_JSON_BYTES);
    (scored + generated).min(window).saturating_mul(token_bytes)
}
