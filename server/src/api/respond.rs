//! Sends a generation in a dialect's response format: as one JSON body, or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use tallow::{Prefill, Summary, Token};
use tokio::time::{Instant, timeout_at};

use super::app::off_thread;
use super::failure::Failure;
use super::generation::{Answer, ChoiceEvent, Generation};
use super::memory::Account;

/// A stream that has been silent for this long gets a heartbeat. Otherwise clients and proxies would give up on it
/// during a long queue or prefill.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(10);

/// One event of a streamed response. `data` is one line of JSON, except in OpenAI's final `[DONE]`.
pub struct Event {
    pub name: Option<String>,
    pub data: String,
}

pub fn event(data: impl Serialize) -> Event {
    Event { name: None, data: serde_json::to_string(&data).expect("wire types have string keys, and so serialize") }
}

/// An event whose SSE name is the `type` field of its data.
pub fn typed(data: serde_json::Value) -> Event {
    Event { name: data["type"].as_str().map(str::to_owned), ..event(data) }
}

/// How the events of a stream are delimited.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    ServerSent,
    Lines,
    /// The items of one JSON array.
    Array,
}

impl Framing {
    fn frame(self, index: usize, Event { name, data }: Event) -> String {
        match (self, name) {
            (Framing::ServerSent, Some(name)) => format!("event: {name}\ndata: {data}\n\n"),
            (Framing::ServerSent, None) => format!("data: {data}\n\n"),
            (Framing::Lines, _) => data + "\n",
            (Framing::Array, _) => format!("{}{data}\n", if index == 0 { '[' } else { ',' }),
        }
    }

    /// The response that streams `events`, of which there is at least one.
    pub fn stream(self, events: impl Stream<Item = Event> + Send + 'static) -> Response {
        let frames = events.enumerate().map(move |(index, event)| self.frame(index, event));
        let frames = frames.chain(stream::iter((self == Framing::Array).then(|| "]".to_owned())));
        let content_type = match self {
            Framing::ServerSent => "text/event-stream",
            Framing::Lines => "application/x-ndjson",
            Framing::Array => "application/json",
        };
        let headers = [(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-cache")];
        let body = axum::body::Body::from_stream(frames.map(Ok::<_, Infallible>));
        // `x-accel-buffering` tells nginx not to buffer the events.
        (headers, [("x-accel-buffering", "no")], body).into_response()
    }
}

/// How one route writes its response.
pub trait ResponseFormat: Send + 'static {
    /// A response that is not streamed, written by [`super::json::respond`].
    fn non_streaming(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure>;

    fn framing(&self) -> Framing {
        Framing::ServerSent
    }

    /// The events that begin a stream.
    fn open(&mut self) -> Vec<Event> {
        Vec::new()
    }

    /// The events that tell how much of a choice's prompt is computed, for a request that asked.
    fn prefill(&mut self, _choice: usize, _prefill: &Prefill) -> Vec<Event> {
        Vec::new()
    }

    /// The events for a choice's next token.
    fn token(&mut self, choice: usize, token: Token) -> Vec<Event>;

    /// The events that end a choice.
    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event>;

    /// The events that end a stream, given each choice's summary.
    fn close(&mut self, _summaries: &[&Summary]) -> Vec<Event> {
        Vec::new()
    }

    /// The event that ends a stream that has failed.
    fn failed(&mut self, failure: Failure) -> Event;

    /// An event that adds nothing to the answer. An SSE comment would not do: it does not reset many clients' timeouts.
    fn heartbeat(&mut self) -> Event;
}

pub async fn respond(mut generation: Generation, format: impl ResponseFormat) -> Result<Response, Failure> {
    let headers = std::mem::take(&mut generation.headers);
    Ok((headers, answer(generation, format).await?).into_response())
}

async fn answer(generation: Generation, mut format: impl ResponseFormat) -> Result<Response, Failure> {
    if !generation.is_streamed() {
        let account = generation.account();
        let gathered = generation.gather().await?;
        let charged = Arc::clone(&account);
        // With logprobs this can be megabytes of JSON, so it is written off the thread that serves connections.
        let write = move || {
            let response = format.non_streaming(&gathered.answers, &charged);
            drop(gathered);
            response
        };
        return account.until_hang_up(off_thread(write)).await;
    }
    let opening = format.open();
    let framing = format.framing();
    let summaries = vec![None; generation.streams().len()];
    let streaming = Streaming { source: generation.events(), format, summaries };
    let rest = stream::unfold(Some(streaming), |streaming| async { Some(streaming?.advance().await) });
    Ok(framing.stream(stream::iter(opening).chain(rest.flat_map(stream::iter))))
}

/// A streamed response that has not ended.
struct Streaming<S, F> {
    source: S,
    format: F,
    /// The summary of each choice that has ended.
    summaries: Vec<Option<Summary>>,
}

impl<S, F> Streaming<S, F>
where
    S: Stream<Item = Result<(usize, ChoiceEvent), Failure>> + Unpin,
    F: ResponseFormat,
{
    /// Waits for the next events to send. Returns itself with them, unless they end the response.
    async fn advance(self) -> (Vec<Event>, Option<Self>) {
        let Streaming { mut source, mut format, mut summaries } = self;
        let deadline = Instant::now() + HEARTBEAT_INTERVAL;
        let mut events = Vec::new();
        while events.is_empty() {
            let Ok(next) = timeout_at(deadline, source.next()).await else {
                events.push(format.heartbeat());
                break;
            };
            events = match next {
                Some(Ok((choice, ChoiceEvent::Prefill(prefill)))) => format.prefill(choice, &prefill),
                Some(Ok((choice, ChoiceEvent::Token(token)))) => format.token(choice, token),
                Some(Ok((choice, ChoiceEvent::Done(summary)))) => {
                    let summary = summaries[choice].insert(summary);
                    format.done(choice, summary)
                }
                Some(Err(failure)) => return (vec![format.failed(failure)], None),
                None => {
                    let summaries = Vec::from_iter(summaries.iter().flatten());
                    return (format.close(&summaries), None);
                }
            };
        }
        (events, Some(Streaming { source, format, summaries }))
    }
}
