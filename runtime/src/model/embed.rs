//! Embeddings and reranking. Each input is a stream that generates nothing, and only a few are in flight at once.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tallow_models::{Embedding, Pair};

use super::Model;
use super::pairs::{Frame, Verdicts};
use super::tokenizer::check_ids;
use crate::kv::AdapterGains;
use crate::output::Output;
use crate::scheduler::{Job, Pooled, Submission};
use crate::{Error, Event, Request, Result, Stream};

/// The most inputs of one request that are in the engine at once. This is enough to fill its steps, and leaves room in
/// the queue for other requests.
const MAX_IN_FLIGHT: usize = 32;

/// Texts to embed, or to rank against a query.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inputs {
    /// Each gives one vector.
    pub texts: Vec<String>,
    /// Token ids to use in place of the text with that index. They get the model's first and last token if they lack those.
    #[doc(hidden)]
    pub token_ids: BTreeMap<usize, Vec<u32>>,
    /// The query, for a reranking model. Each text's vector is then a single score.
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
        Inputs { texts, token_ids: BTreeMap::new(), query: None, truncate: false, dimensions: None, normalize: true }
    }
}

/// Each input's vector in turn, as a blocking [`Iterator`] or an async [`Stream`](futures_core::Stream).
#[derive(Debug)]
#[must_use = "nothing is computed until it is read"]
pub struct Embeddings {
    model: Model,
    kind: Embedding,
    adapters: AdapterGains,
    /// The tokens that every input begins with, which for ranking are the query's. They are kept once.
    head: Vec<u32>,
    /// The tokens after the head, for each input that has not been submitted.
    waiting: VecDeque<Vec<u32>>,
    /// The submitted inputs, oldest first.
    running: VecDeque<Stream>,
    tokens: usize,
    dimensions: usize,
    normalize: bool,
    verdicts: Option<Verdicts>,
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
        let kind = self.embedding_kind(inputs.query.is_some())?;
        let width = self.graph().outputs();
        let dimensions = inputs.dimensions.unwrap_or(width);
        if !(1..=width).contains(&dimensions) {
            return Err(Error::Invalid(format!("dimensions is {dimensions}, but must be from 1 to {width}.")));
        }
        let text = &self.tokenizer().text;
        let frame = Frame::new(text, kind.ranks, inputs.query.as_deref().unwrap_or_default());
        let verdicts = (kind.ranks == Some(Pair::Question)).then(|| Verdicts::find(text, width)).transpose()?;
        check_ids(&frame.head, self.info().vocabulary)?;
        let mut waiting = VecDeque::new();
        for (index, input) in inputs.texts.iter().enumerate() {
            let tokens = match inputs.token_ids.get(&index) {
                Some(ids) => {
                    let ids = ids.strip_prefix(&frame.head[..]).unwrap_or(ids);
                    ids.strip_suffix(&frame.tail[..]).unwrap_or(ids).to_vec()
                }
                None => text.encode(&[frame.text_prefix, input].concat(), false, false),
            };
            waiting.push_back(self.fit_input(tokens, &frame, inputs.truncate)?);
        }
        let head = frame.head;
        let tokens = waiting.iter().map(|rest| head.len() + rest.len()).sum();
        let normalize = inputs.normalize && kind.ranks.is_none();
        Ok(Embeddings {
            model: self.clone(),
            kind,
            adapters: self.adapter_gains(None)?,
            head,
            waiting,
            running: VecDeque::new(),
            tokens,
            dimensions,
            normalize,
            verdicts,
        })
    }

    /// How the model embeds. It must be a reranking model if there is a query, and an embedding model if not.
    fn embedding_kind(&self, has_query: bool) -> Result<Embedding> {
        let name = &self.info().name;
        match self.inner.definition.embedding {
            Some(kind) if kind.ranks.is_some() == has_query => Ok(kind),
            None if has_query && self.inner.definition.also_ranks => Ok(Embedding::QUESTION),
            _ if has_query => Err(Error::Invalid(format!("{name} is not made to rank. Use a cross-encoder."))),
            _ => Err(Error::Invalid(format!("{name} is not made to embed. Use an embedding model."))),
        }
    }

    /// The tokens of one input that follow the frame's head, with its tail at their end.
    fn fit_input(&self, mut tokens: Vec<u32>, frame: &Frame, truncate: bool) -> Result<Vec<u32>> {
        let window = self.plan().window;
        let frame_len = frame.head.len() + frame.tail.len();
        let total_len = frame_len + tokens.len();
        // Only the input's own text is cut, so truncating cannot help if the frame leaves no room for it.
        let can_truncate = truncate && frame_len < window;
        if total_len > window && !can_truncate {
            return Err(Error::PromptTooLong { tokens: total_len, window });
        }
        if total_len == 0 {
            return Err(Error::Invalid("an input is empty. Give each some text.".into()));
        }
        let excess = total_len.saturating_sub(window);
        tokens.truncate(tokens.len() - excess);
        tokens.extend(&frame.tail);
        tokens.shrink_to_fit();
        check_ids(&tokens, self.info().vocabulary)?;
        Ok(tokens)
    }
}

impl Embeddings {
    /// The tokens of all inputs.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Submits as many waiting inputs as may be in flight. A full queue is an error only if none is running, since
    /// otherwise there is another chance when that one ends.
    fn submit_waiting(&mut self) -> Result<()> {
        while self.running.len() < MAX_IN_FLIGHT
            && let Some(rest) = self.waiting.front()
        {
            let queued_bytes = size_of_val(&*self.head) + size_of_val(&**rest);
            let ticket = match self.model.inner.admission.admit(queued_bytes) {
                Ok(ticket) => ticket,
                Err(_) if !self.running.is_empty() => break,
                Err(error) => return Err(error),
            };
            let tokens = [&self.head[..], &rest[..]].concat();
            self.waiting.pop_front();
            let second_segment = (self.kind.ranks == Some(Pair::Segments)).then_some(self.head.len());
            let request = Request { max_tokens: Some(0), buffered: true, ..Request::tokens([]) };
            let output = Output::new(&[], false);
            let (mut job, events) = Job::new(tokens, self.model.plan().window, &request, output, ticket);
            job.adapters = self.adapters.clone();
            job.long_rope = self.model.takes_long_rope(self.model.plan().window);
            job.pool(Pooled { kind: self.kind, second_segment, sum: Vec::new() });
            self.running.push_back(Stream::new(events, job.unread(), Arc::default(), self.model.clone()));
            self.model.inner.engine.submit(Submission::Generate(Box::new(job)));
        }
        Ok(())
    }

    /// The next event of the oldest input, after submitting what can be. None when no input is left.
    fn next_event(&mut self) -> Option<Result<Event>> {
        if let Err(error) = self.submit_waiting() {
            return Some(Err(error));
        }
        self.running.front_mut()?.next()
    }

    /// [`Embeddings::next_event`] without blocking.
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event>>> {
        if let Err(error) = self.submit_waiting() {
            return Poll::Ready(Some(Err(error)));
        }
        match self.running.front_mut() {
            Some(oldest) => futures_core::Stream::poll_next(Pin::new(oldest), context),
            None => Poll::Ready(None),
        }
    }

    /// Turns the oldest input's only event into its vector. An error cancels all the other inputs.
    fn finish_oldest(&mut self, event: Result<Event>) -> Result<Vec<f32>> {
        self.running.pop_front();
        let mut vector = match event {
            Ok(Event::Done(summary)) => summary.pooled,
            Ok(_) => return Err(Error::engine_gone()),
            Err(error) => {
                self.waiting = VecDeque::new();
                self.running = VecDeque::new();
                return Err(error);
            }
        };
        if let Some(verdicts) = self.verdicts {
            return Ok(vec![verdicts.score(&vector)]);
        }
        vector.truncate(self.dimensions);
        vector.shrink_to_fit();
        if self.normalize {
            l2_normalize(&mut vector);
        }
        Ok(vector)
    }
}

/// Scales a vector to a length of 1. A vector of zeros stays as it is.
fn l2_normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    if length > 0.0 {
        for value in vector {
            *value /= length;
        }
    }
}

impl Iterator for Embeddings {
    type Item = Result<Vec<f32>>;

    fn next(&mut self) -> Option<Self::Item> {
        let event = self.next_event()?;
        Some(self.finish_oldest(event))
    }
}

impl futures_core::Stream for Embeddings {
    type Item = Result<Vec<f32>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event = ready!(self.poll_event(context));
        Poll::Ready(event.map(|event| self.finish_oldest(event)))
    }
}
