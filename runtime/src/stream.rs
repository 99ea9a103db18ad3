//! The reading end of a request.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::{Error, Event, Model, Result};

/// A request's events, as a blocking [`Iterator`] or an async [`Stream`](futures_core::Stream). The last item is
/// [`Event::Done`] or an error. Dropping it cancels the request; until then it keeps the model loaded.
#[must_use = "dropping a stream cancels its request"]
pub struct Stream {
    // Declared before `_model`, so that the engine sees the hang-up before it is asked to stop.
    events: flume::r#async::RecvStream<'static, Result<Event>>,
    blocking: flume::Receiver<Result<Event>>,
    prompt: Vec<u32>,
    dropped_messages: usize,
    ended: bool,
    _model: Model,
}

impl Stream {
    pub(crate) fn new(
        events: flume::Receiver<Result<Event>>,
        prompt: Vec<u32>,
        dropped_messages: usize,
        model: Model,
    ) -> Stream {
        let (blocking, events) = (events.clone(), events.into_stream());
        Stream { blocking, events, prompt, dropped_messages, ended: false, _model: model }
    }

    /// The token ids of the whole prompt. An image's are beyond the vocabulary.
    pub fn prompt(&self) -> &[u32] {
        &self.prompt
    }

    /// The messages that [`Request::drop_oldest`](crate::Request::drop_oldest) left out.
    pub fn dropped_messages(&self) -> usize {
        self.dropped_messages
    }

    /// Waits for the rest of the answer, and returns its text.
    pub fn text(self) -> Result<String> {
        let mut text = String::new();
        for event in self {
            text.push_str(event?.text());
        }
        Ok(text)
    }

    fn pass(&mut self, received: Option<Result<Event>>) -> Result<Event> {
        let item = received.unwrap_or_else(|| Err(Error::engine_gone()));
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
        Some(self.pass(received))
    }
}

impl futures_core::Stream for Stream {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        if self.ended {
            return Poll::Ready(None);
        }
        Pin::new(&mut self.events).poll_next(context).map(|received| Some(self.pass(received)))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("prompt_tokens", &self.prompt.len()).finish_non_exhaustive()
    }
}
