//! The reading end of a request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::constraint::Validator;
use crate::request::Charge;
use crate::{Error, Event, Finish, Model, Result};

/// What the choices of a request have in common.
#[derive(Default)]
pub(crate) struct SharedPrompt {
    pub tokens: Vec<u32>,
    pub dropped_messages: usize,
    pub dropped_tokens: usize,
    pub unenforced: Vec<String>,
    pub validation: Option<Validation>,
    /// The charge to the request's meter for the tokens and the images' tiles.
    pub _charge: Charge,
}

/// How a finished answer is checked. Its reader does that, so that the engine's thread does not have to.
pub(crate) struct Validation {
    pub validator: Validator,
    /// If reasoning stays in the text, the marker after which the answer begins.
    pub inline_closer: Option<&'static str>,
}

impl Validation {
    fn check(&self, text: &str) -> Result<()> {
        let after_reasoning = self.inline_closer.and_then(|closer| text.split_once(closer));
        self.validator.check(after_reasoning.map_or(text, |(_, answer)| answer))
    }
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
    /// The text so far, if it is to be validated.
    answer: String,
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
        Stream { blocking, events, unread, prompt, answer: String::new(), ended: false, _model: model }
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

    /// The keywords of the format's or the tools' schemas that the answer's grammar leaves out, each with its path. An answer
    /// that then breaks its format ends with [`Error::BrokeSchema`]. A call's arguments are the caller's to check.
    pub fn unenforced(&self) -> &[String] {
        &self.prompt.unenforced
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
        match (&item, &self.prompt.validation) {
            (Ok(Event::Done(summary)), Some(validation))
                if matches!(summary.finish, Finish::EndOfTurn | Finish::Stop(_)) =>
            {
                validation.check(&self.answer)?
            }
            (Ok(event), Some(_)) => self.answer += event.text(),
            _ => {}
        }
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
