//! A checked request, and its answer as it grows.

use std::sync::Arc;
use std::time::Instant;

use tallow_models::text::{Read, Reader};
use tallow_models::{Embedding, Pooling};

use super::desk::Ticket;
use super::vision::Placed;
use crate::constraint::Constraint;
use crate::meter::Charge;
use crate::output::Output;
use crate::sample::Sampler;
use crate::{Event, Finish, Request, Result, Token};

/// Unread events at which a stream pauses. This bounds what a reader that has stopped can pile up.
pub(super) const BACKLOG: usize = 1024;

/// What an answer needs to know of tokens.
pub(crate) trait Vocabulary: Send + Sync {
    /// Logits in a row.
    fn logits(&self) -> usize;
    /// What a token adds to the text. A control token adds nothing, unless it is one of `markers`.
    fn shown(&self, token: u32, markers: &[u32]) -> &[u8];
    fn ends_turn(&self, token: u32) -> bool;
}

/// The way back to the reader.
pub(super) struct Reply {
    events: flume::Sender<Result<Event>>,
    /// Events wait here until the snapshot that counts them is published.
    pub unsent: Vec<Result<Event>>,
    pub buffered: bool,
    /// Counts the events that are unsent or unread. The reader takes each off as it reads it.
    unread: Arc<Charge>,
}

impl Reply {
    /// Adds an event, unless the request's meter refuses the memory for it.
    fn push(&mut self, event: Event) -> Result<()> {
        self.unread.add(event.metered_bytes())?;
        self.unsent.push(Ok(event));
        Ok(())
    }

    pub fn hung_up(&self) -> bool {
        self.events.is_disconnected()
    }

    pub fn behind(&self) -> bool {
        self.events.len() >= BACKLOG
    }

    pub fn send(&mut self) {
        for event in self.unsent.drain(..) {
            self.events.send(event).ok();
        }
    }
}

/// An input to embed, and the sum of its outputs so far.
pub(crate) struct Pooled {
    pub kind: Embedding,
    /// The position at which the second text of a pair begins.
    pub second: usize,
    pub sum: Vec<f32>,
}

pub(crate) struct Job {
    /// The prompt, then what was generated.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    /// The tiles of its images, in order.
    pub tiles: Vec<Placed>,
    /// The index of the next token to score or pick. It only rises, so recomputing never repeats an event.
    pub(super) next: usize,
    pub(super) max_tokens: usize,
    pub(super) window: usize,
    pub(super) logprobs: Option<usize>,
    pub(super) slot: Option<usize>,
    pub(super) cache_prompt: bool,
    /// None if it takes nothing approximate. Else the shortest run to shift, or 0 to take its slot's state as it lies.
    pub(super) cache_reuse: Option<usize>,
    pub(super) sampler: Sampler,
    pub constraint: Option<Constraint>,
    output: Output,
    /// For a chat that may reason or call tools, with the control tokens that it has to see.
    pub reader: Option<(Reader, Vec<u32>)>,
    pub(super) reasoning_tokens: usize,
    pub(super) pooled: Option<Pooled>,
    pub(super) reply: Reply,
    pub(super) ticket: Ticket,
    /// Counts its own copies of the prompt and the rules for as long as it lives.
    pub charge: Charge,
    pub(super) arrived: Instant,
}

impl Job {
    /// `request` has every default filled in, and `tokens` is its prompt, which is not empty and fits `window`.
    pub fn new(
        tokens: Vec<u32>,
        window: usize,
        request: &Request,
        output: Output,
        ticket: Ticket,
    ) -> (Job, flume::Receiver<Result<Event>>) {
        let (events, receiver) = flume::unbounded();
        let unread = Arc::new(Charge::new(request.meter.clone()));
        let prompt_len = tokens.len();
        let cache_reuse = match request.cache_reuse {
            None => request.slot.map(|_| 0),
            asked => asked.filter(|&shortest| shortest > 0),
        };
        let job = Job {
            tokens,
            prompt_len,
            tiles: Vec::new(),
            next: request.score_from.map_or(prompt_len, |from| from.clamp(1, prompt_len)),
            max_tokens: request.max_tokens.unwrap_or(usize::MAX).min(window - prompt_len),
            window,
            logprobs: request.logprobs,
            slot: request.slot,
            cache_prompt: request.cache_prompt,
            cache_reuse,
            sampler: Sampler::new(&request.sampling),
            constraint: None,
            reader: None,
            reasoning_tokens: 0,
            pooled: None,
            output,
            reply: Reply { events, unsent: Vec::new(), buffered: request.buffered, unread },
            ticket,
            charge: Charge::default(),
            arrived: Instant::now(),
        };
        (job, receiver)
    }

    /// The charge for its unread events, which its reader shares.
    pub fn unread(&self) -> Arc<Charge> {
        Arc::clone(&self.reply.unread)
    }

    /// Makes it an input to embed. Then `next` is one more than the first position whose output is yet to be added.
    pub fn pool(&mut self, pooled: Pooled) {
        self.next = if pooled.kind.pooling == Pooling::Last { self.prompt_len } else { 1 };
        self.cache_prompt = !pooled.kind.mutual;
        self.pooled = Some(pooled);
    }

    pub(super) fn is_mutual(&self) -> bool {
        self.pooled.as_ref().is_some_and(|pooled| pooled.kind.mutual)
    }

    pub(super) fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_len
    }

    /// Leading tokens whose logits are not needed, and which may therefore come from the cache.
    pub(super) fn reusable(&self) -> usize {
        self.next - 1
    }

    /// The longest prefix of at most `len` tokens that ends inside no tile. Only a whole tile is sure to be the same.
    pub(super) fn before_tile(&self, len: usize) -> usize {
        self.tiles.iter().find(|placed| placed.tokens.contains(&len)).map_or(len, |placed| placed.tokens.start)
    }

    /// Takes the token at `next`, scored or picked, and tells whether the answer ends with it.
    pub(super) fn accept(&mut self, mut token: Token, vocabulary: &dyn Vocabulary) -> Result<Option<Finish>> {
        self.next += 1;
        if self.next <= self.prompt_len {
            self.reply.push(Event::Scored(token))?;
            return Ok(None);
        }
        self.tokens.push(token.id);
        token.ends_turn = vocabulary.ends_turn(token.id);
        if !token.ends_turn {
            let markers = self.reader.as_ref().map_or(&[][..], |reader| &reader.1);
            token.text = self.output.push(vocabulary.shown(token.id, markers));
        }
        let mut finish = match self.output.stopped() {
            Some(stop) => Some(Finish::Stop(stop.to_owned())),
            None if token.ends_turn => Some(Finish::EndOfTurn),
            None => (self.generated() == self.max_tokens).then_some(Finish::Length),
        };
        if finish.is_some() {
            token.text += &self.output.flush();
        }
        if let Some((reader, _)) = &mut self.reader {
            Read { reasoning: token.reasoning, text: token.text, calls: token.calls } =
                reader.push(&token.text, finish.is_some());
            self.reasoning_tokens += usize::from(!token.reasoning.is_empty());
            if reader.is_done() || reader.has_called() && token.ends_turn {
                finish = Some(Finish::ToolCalls);
            }
        }
        self.reply.push(Event::Token(token))?;
        Ok(finish)
    }
}
