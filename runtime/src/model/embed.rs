//! Embeddings and reranking. Each input is a stream that generates nothing, and only a few are under way at once.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tallow_models::Embedding;

use super::Model;
use super::tokenizer::check_ids;
use crate::output::Output;
use crate::scheduler::{Job, Pooled, Submission};
use crate::{Error, Event, Request, Result, Stream};

/// Inputs of one request in the engine at once: enough to fill its steps, and few enough to leave others the queue.
const UNDER_WAY: usize = 32;

/// Texts to embed, or to rank against a query.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inputs {
    /// Each gives one vector.
    pub texts: Vec<String>,
    /// For a reranking model, whose vectors are then one score each.
    pub query: Option<String>,
    /// Cut a text that the window does not hold. Otherwise that is an error.
    pub truncate: bool,
    /// Keep only this many of each vector's first values.
    pub dimensions: Option<usize>,
    /// Scale each embedding to a length of 1. On by default.
    pub normalize: bool,
}

impl Inputs {
    /// These texts, with every default.
    pub fn new(texts: impl IntoIterator<Item = impl Into<String>>) -> Inputs {
        let texts = texts.into_iter().map(Into::into).collect();
        Inputs { texts, query: None, truncate: false, dimensions: None, normalize: true }
    }
}

/// Each input's vector in turn, as a blocking [`Iterator`] or an async [`Stream`](futures_core::Stream).
#[derive(Debug)]
#[must_use = "nothing is computed until it is read"]
pub struct Embeddings {
    model: Model,
    kind: Embedding,
    /// The tokens that every input begins with, which for ranking are the query's. They are kept once.
    head: Vec<u32>,
    /// The rest of each input's tokens.
    waiting: VecDeque<Vec<u32>>,
    running: VecDeque<Stream>,
    tokens: usize,
    dimensions: usize,
    normalize: bool,
}

impl Model {
    /// Tokenizes and checks all inputs on the calling thread. The model must be one that embeds, or with a query, one
    /// that ranks.
    ///
    /// ```no_run
    /// # use tallow::{Inputs, Model, Options};
    /// let model = Model::load("sentence-transformers/all-MiniLM-L6-v2", Options::default())?;
    /// let vectors = model.embed(Inputs::new(["A cat.", "A dog."]))?.collect::<Result<Vec<_>, _>>()?;
    /// # Ok::<(), tallow::Error>(())
    /// ```
    pub fn embed(&self, inputs: Inputs) -> Result<Embeddings> {
        let (text, name, window) = (&self.tokenizer().text, &self.info().name, self.plan().window);
        let kind = self.loaded.definition.embedding.filter(|kind| kind.ranks == inputs.query.is_some());
        let (verb, wanted) =
            if inputs.query.is_some() { ("rank", "a cross-encoder") } else { ("embed", "an embedding model") };
        let kind = kind.ok_or_else(|| Error::Invalid(format!("{name} is not made to {verb}. Use {wanted}.")))?;
        let width = self.graph().outputs();
        let dimensions = inputs.dimensions.unwrap_or(width);
        if !(1..=width).contains(&dimensions) {
            return Err(Error::Invalid(format!("dimensions is {dimensions}, but must be from 1 to {width}.")));
        }
        let mut head = text.encode(inputs.query.as_deref().unwrap_or_default(), true, false);
        head.extend(text.closing().filter(|_| kind.ranks));
        check_ids(&head, self.info().vocabulary)?;
        let encode = |input: &String| {
            let mut tokens = text.encode(input, false, false);
            let len = head.len() + tokens.len() + usize::from(text.closing().is_some());
            if len > window && (!inputs.truncate || head.len() + 1 >= window) {
                return Err(Error::PromptTooLong { tokens: len, window });
            } else if len == 0 {
                return Err(Error::Invalid("an input is empty. Give each some text.".into()));
            }
            tokens.truncate(tokens.len() - len.saturating_sub(window));
            tokens.extend(text.closing());
            tokens.shrink_to_fit();
            check_ids(&tokens, self.info().vocabulary)?;
            Ok(tokens)
        };
        let waiting: VecDeque<_> = inputs.texts.iter().map(encode).collect::<Result<_>>()?;
        let tokens = waiting.iter().map(|rest| head.len() + rest.len()).sum();
        let normalize = inputs.normalize && !kind.ranks;
        Ok(Embeddings {
            model: self.clone(),
            kind,
            head,
            waiting,
            running: VecDeque::new(),
            tokens,
            dimensions,
            normalize,
        })
    }
}

impl Embeddings {
    /// The tokens of all inputs.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Starts as many inputs as may run, and returns the oldest.
    fn oldest(&mut self) -> Option<Result<&mut Stream>> {
        while self.running.len() < UNDER_WAY
            && let Some(rest) = self.waiting.front()
        {
            let ticket = match self.model.loaded.admission.admit(size_of_val(&*self.head) + size_of_val(&**rest)) {
                Ok(ticket) => ticket,
                Err(_) if !self.running.is_empty() => break,
                Err(error) => return Some(Err(error)),
            };
            let tokens = [&self.head[..], &self.waiting.pop_front()?].concat();
            let second_segment = self.kind.ranks.then_some(self.head.len());
            let request = Request { max_tokens: Some(0), buffered: true, ..Request::tokens([]) };
            let (mut job, events) =
                Job::new(tokens, self.model.plan().window, &request, Output::new(&[], false), ticket);
            job.pool(Pooled { kind: self.kind, second_segment, sum: Vec::new() });
            self.running.push_back(Stream::new(events, job.unread(), Arc::default(), self.model.clone()));
            self.model.loaded.engine.submit(Submission::Generate(Box::new(job)));
        }
        self.running.front_mut().map(Ok)
    }

    /// An input's only event is its last. After an error, nothing more comes.
    fn finish(&mut self, event: Result<Event>) -> Result<Vec<f32>> {
        self.running.pop_front();
        let Event::Done(summary) = event.inspect_err(|_| (self.waiting, self.running) = Default::default())? else {
            return Err(Error::engine_gone());
        };
        let mut vector = summary.pooled;
        vector.truncate(self.dimensions);
        vector.shrink_to_fit();
        let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
        vector.iter_mut().filter(|_| self.normalize && length > 0.0).for_each(|value| *value /= length);
        Ok(vector)
    }
}

impl Iterator for Embeddings {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        let event = self.oldest()?.map_or_else(|error| Some(Err(error)), Iterator::next)?;
        Some(self.finish(event))
    }
}

impl futures_core::Stream for Embeddings {
    type Item = Result<Vec<f32>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event = match self.oldest() {
            Some(Ok(stream)) => ready!(Pin::new(stream).poll_next(context)),
            other => other.and_then(Result::err).map(Err),
        };
        Poll::Ready(event.map(|event| self.finish(event)))
    }
}
