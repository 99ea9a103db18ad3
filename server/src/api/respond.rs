//! Sends a generation in a dialect's words: as one JSON body, or as server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tallow::{Summary, Token};

use super::app::off_thread;
use super::failure::Failure;
use super::generation::{Answer, Generation, Piece};

/// Clients and proxies give up on a stream that is silent through a long queue or prefill.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// How one route spells its response.
pub trait Spelling: Send + 'static {
    /// The body of a response that is not streamed.
    fn whole(self, answers: &[Answer]) -> Response;

    /// The events that begin a stream.
    fn open(&mut self) -> Vec<Event>;

    /// The events for a choice's next token.
    fn token(&mut self, choice: usize, token: Token) -> Vec<Event>;

    /// The events that end a choice.
    fn done(&mut self, choice: usize, summary: &Summary) -> Vec<Event>;

    /// The events that end a stream, given each choice's summary.
    fn close(&mut self, summaries: &[&Summary]) -> Vec<Event>;

    /// The event that ends a stream that has failed.
    fn failed(&self, failure: Failure) -> Event;

    /// An event that adds nothing. Not a comment, because many clients' timers never see those.
    fn idle(&self) -> Event;
}

pub fn event(data: impl Serialize) -> Event {
    Event::default().json_data(data).expect("wire types have string keys, and so serialize")
}

pub async fn respond(generation: Generation, mut spelling: impl Spelling) -> Result<Response, Failure> {
    if !generation.is_streamed() {
        let answers = generation.answers().await?;
        // With logprobs, this can be megabytes of JSON.
        return off_thread(move || Ok(spelling.whole(&answers))).await;
    }
    let (opening, idle) = (spelling.open(), spelling.idle());
    let summaries = vec![None; generation.prompt_tokens().len()];
    let rest = stream::unfold(Some((generation.pieces(), spelling, summaries)), |state| async {
        let (mut pieces, mut spelling, mut summaries) = state?;
        let events = match pieces.next().await {
            Some(Ok((choice, Piece::Token(token)))) => spelling.token(choice, token),
            Some(Ok((choice, Piece::Done(summary)))) => spelling.done(choice, summaries[choice].insert(summary)),
            Some(Err(failure)) => return Some((vec![spelling.failed(failure)], None)),
            None => return Some((spelling.close(&Vec::from_iter(summaries.iter().flatten())), None)),
        };
        Some((events, Some((pieces, spelling, summaries))))
    });
    let events = stream::iter(opening).chain(rest.flat_map(stream::iter)).map(Ok::<_, Infallible>);
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(LONGEST_SILENCE).event(idle));
    // Tells nginx not to hold events back.
    Ok(([("x-accel-buffering", "no")], events).into_response())
}
