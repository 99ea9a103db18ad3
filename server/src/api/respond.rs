//! Sends a generation in a dialect's words: as one JSON body, or as a stream of events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use tallow::{Summary, Token};
use tokio::time::{Instant, timeout_at};

use super::app::off_thread;
use super::failure::Failure;
use super::generation::{Answer, Generation, Piece};
use super::memory::Account;

/// Clients and proxies give up on a stream that is silent through a long queue or prefill.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// One line of data, which is JSON but for OpenAI's `[DONE]`.
pub struct Event {
    pub name: Option<String>,
    pub data: String,
}

pub fn event(data: impl Serialize) -> Event {
    Event { name: None, data: serde_json::to_string(&data).expect("wire types have string keys, and so serialize") }
}

/// An event that is named after its `type`.
pub fn typed(data: serde_json::Value) -> Event {
    Event { name: data["type"].as_str().map(str::to_owned), ..event(data) }
}

/// How events are told apart.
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
        // The second tells nginx not to hold events back.
        (headers, [("x-accel-buffering", "no")], body).into_response()
    }
}

/// How one route spells its response.
pub trait ResponseFormat: Send + 'static {
    /// A response that is not streamed, written by [`super::json::respond`].
    fn whole(self, answers: &[Answer], account: &Arc<Account>) -> Result<Response, Failure>;

    fn framing(&self) -> Framing {
        Framing::ServerSent
    }

    /// The events that begin a stream.
    fn open(&mut self) -> Vec<Event> {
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

    /// An event that adds nothing. Not a comment, because many clients' timers never see those.
    fn idle(&mut self) -> Event;
}

pub async fn respond(generation: Generation, mut format: impl ResponseFormat) -> Result<Response, Failure> {
    if !generation.is_streamed() {
        let account = generation.account();
        let gathered = generation.gather().await?;
        let charged = Arc::clone(&account);
        // With logprobs, this can be megabytes of JSON.
        let write = move || {
            let response = format.whole(&gathered.answers, &charged);
            drop(gathered);
            response
        };
        return account.until_hang_up(off_thread(write)).await;
    }
    let (opening, framing) = (format.open(), format.framing());
    let summaries = vec![None; generation.streams().len()];
    let rest = stream::unfold(Some((generation.pieces(), format, summaries)), |state| async {
        let (mut pieces, mut format, mut summaries) = state?;
        let (deadline, mut events) = (Instant::now() + LONGEST_SILENCE, Vec::new());
        while events.is_empty() {
            events = match timeout_at(deadline, pieces.next()).await {
                Err(_) => vec![format.idle()],
                Ok(Some(Ok((choice, Piece::Token(token))))) => format.token(choice, token),
                Ok(Some(Ok((choice, Piece::Done(summary))))) => format.done(choice, summaries[choice].insert(summary)),
                Ok(Some(Err(failure))) => return Some((vec![format.failed(failure)], None)),
                Ok(None) => return Some((format.close(&Vec::from_iter(summaries.iter().flatten())), None)),
            };
        }
        Some((events, Some((pieces, format, summaries))))
    });
    Ok(framing.stream(stream::iter(opening).chain(rest.flat_map(stream::iter))))
}
