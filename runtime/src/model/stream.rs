//! The reading end of a request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::request::Charge;
use crate::{Error, Event, Model, Result};

/// What the choices of a request have in common.
#[derive(Default)]
pub(crate) struct SharedPrompt {
    pub tokens: Vec<u32>,
    pub dropped_messages: usize,
    pub dropped_tokens: usize,
    /// The charge to the request's meter for the tokens and the images' tiles.
    pub _charge: Charge,
}

/// A request's events, as a blocking [`Iterator`] or an async [`Stream`](futures_core::Stream). The last item is
/// [`Event::Done`] or an error. Dropping it cancels the request; until then it keeps the model loaded.
#[must_use = "dropping a stream cancels its request"]
pub struct Stream {
    // Declared before `_model`, so that the engine sees the hang-up before it is asked to stop.
    events: flume::r#async::RecvStream<'static, Result<Event>>,
    /// The same channel, for the [`Iterator`].
    blocking: flume::Receiver<Result<Event>>,
    /// The charge to the request's meter for events that have been sent and not yet read.
    unread: Arc<Charge>,
    prompt: Arc<SharedPrompt>,
    ended: bool,
    _model: Model,
}

impl Stream {
    pub(crate) fn new(
        events: flume::Receiver<Result<Event>>,
        unread: Arc<Charge>,
        prompt: Arc<SharedPrompt>,
        model: Model,
    ) -> Stream {
        let blocking = events.clone();
        let events = events.into_stream();
        Stream { blocking, events, unread, prompt, ended: false, _model: model }
    }

    /// The token ids of the whole prompt. An image's are beyond the vocabulary.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt.tokens
    }

    /// The messages that [`Request::drop_oldest`](crate::Request::drop_oldest) left out.
    pub fn dropped_messages(&self) -> usize {
        self.prompt.dropped_messages
    }

    /// The tokens that [`Request::cut_prompt`](crate::Request::cut_prompt) left out.
    pub fn dropped_tokens(&self) -> usize {
        self.prompt.dropped_tokens
    }

    /// Waits for the rest of the answer, and returns its text.
    pub fn text(self) -> Result<String> {
        let mut text = String::new();
        for event in self {
            text.push_str(event?.text());
        }
        Ok(text)
    }

    /// Releases an event's charge, and notes whether it is the last. A channel that has closed early gives an error.
    fn receive(&mut self, received: Option<Result<Event>>) -> Result<Event> {
        let item = received.unwrap_or_else(|| Err(Error::engine_gone()));
        if let Ok(event) = &item {
            self.unread.remove(event.metered_bytes());
        }
        self.ended = matches!(item, Ok(Event::Done(_)) | Err(_));
        item
    }
}

impl Iterator for Stream {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Result<Event>> {
        if self.ended {
            return None;
        }
        let received = self.blocking.recv().ok();
        Some(self.receive(received))
    }
}

impl futures_core::Stream for Stream {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        Pin::new(&mut self.events).poll_next(context).map(|received| Some(self.receive(received)))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("prompt_tokens", &self.prompt.tokens.len()).finish_non_exhaustive()
    }
}
