//! A checked request, and its answer as it grows.

use std::sync::Arc;
use std::time::Instant;

use tallow_models::text::{Ending, Read};
use tallow_models::{Embedding, Pooling};

use super::admission::Ticket;
use super::reasoning::ChatReader;
use super::tiles::PromptImages;
use crate::constraint::Constraint;
use crate::kv::{AdapterGains, Salt};
use crate::output::{LineLimits, Output};
use crate::request::Charge;
use crate::sample::Sampler;
use crate::{Event, Finish, LogitsProcessor, Request, Result, Rows, Token};

/// Unread events at which a stream pauses. This bounds what a reader that has stopped can pile up.
pub(super) const BACKLOG: usize = 1024;

/// What an answer needs to know of tokens.
pub(crate) trait Vocabulary: Send + Sync {
    /// The values in an output row: logits, or those of an embedding.
    fn output_width(&self) -> usize;
    /// What a token adds to the text. A control token adds nothing, unless it is one of `markers`.
    fn shown(&self, token: u32, markers: &[u32]) -> &[u8];
    fn ends_turn(&self, token: u32) -> bool;
}

/// A stream's events on their way to its reader.
pub(super) struct Outbox {
    events: flume::Sender<Result<Event>>,
    /// Events wait here until the snapshot that counts them is published.
    pub unsent: Vec<Result<Event>>,
    pub buffered: bool,
    /// Counts the events that are unsent or unread. The reader takes each off as it reads it.
    unread: Arc<Charge>,
}

impl Outbox {
    /// Adds an event, unless the request's meter refuses the memory for it.
    pub fn push(&mut self, event: Event) -> Result<()> {
        self.unread.add(event.metered_bytes())?;
        self.unsent.push(Ok(event));
        Ok(())
    }

    pub fn hung_up(&self) -> bool {
        self.events.is_disconnected()
    }

    pub fn is_behind(&self) -> bool {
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
    /// In a reranker's input, the position at which the document follows the query.
    pub second_segment: Option<usize>,
    pub sum: Vec<f32>,
}

/// What a stream may take from its slot's history besides an exact prefix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ApproximateReuse {
    Never,
    /// The common prefix, even where that was shifted or restored from other arithmetic.
    SlotPrefix,
    /// That, and chunks which have moved. This is `--cache-reuse`.
    Shift {
        min_chunk: usize,
    },
}

impl ApproximateReuse {
    fn of(request: &Request) -> ApproximateReuse {
        match request.cache_reuse {
            // Naming a slot asks for its state as it is.
            None if request.slot.is_some() => ApproximateReuse::SlotPrefix,
            None | Some(0) => ApproximateReuse::Never,
            Some(min_chunk) => ApproximateReuse::Shift { min_chunk },
        }
    }

    /// The shortest chunk to shift, if any are.
    pub fn min_chunk(self) -> Option<usize> {
        if let ApproximateReuse::Shift { min_chunk } = self { Some(min_chunk) } else { None }
    }
}

pub(crate) struct Job {
    /// The prompt, then what was generated, less what context shifts have discarded.
    pub(super) tokens: Vec<u32>,
    /// How many of `tokens` are the prompt's.
    pub(super) prompt_len: usize,
    /// The length of the prompt before any context shift.
    pub(super) whole_prompt_len: usize,
    generated: usize,
    /// The leading tokens that a context shift keeps. None if the answer ends when the window is full.
    kept_by_shift: Option<usize>,
    pub images: PromptImages,
    /// The first position whose output row is still to be used: to score or sample the token after it, or for pooling.
    /// The tokens before it may come from the cache. It only rises, so recomputing never repeats an event.
    pub(super) next_output: usize,
    /// The first token of the prompt whose logprob is reported. Earlier ones may be scored too, on the way to `rows`.
    first_reported: usize,
    /// Its positions are sorted.
    pub(super) rows: Option<Rows>,
    pub(super) max_tokens: usize,
    /// Whether that is the room in its window, and less than the request allows.
    window_is_limit: bool,
    pub(super) window: usize,
    pub(super) logprobs: Option<usize>,
    pub(super) logprobs_after_sampling: bool,
    pub(super) reports_prefill: bool,
    pub(super) slot: Option<usize>,
    pub(super) cache_prompt: bool,
    pub(super) approximate_reuse: ApproximateReuse,
    pub adapters: AdapterGains,
    /// Whether its window is long enough for LongRoPE's second set of frequencies.
    pub long_rope: bool,
    pub sampler: Sampler,
    pub(super) logits_processor: Option<LogitsProcessor>,
    pub constraint: Option<Constraint>,
    output: Output,
    /// In ascending order.
    stop_tokens: Vec<u32>,
    line_limits: LineLimits,
    /// For a chat that may reason or call tools.
    pub chat_reader: Option<ChatReader>,
    pub(super) reasoning_tokens: usize,
    pub(super) pooled: Option<Pooled>,
    pub(super) outbox: Outbox,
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
        let first_reported = request.score_from.map_or(prompt_len, |from| from.clamp(1, prompt_len));
        let first_row = request.rows.as_ref().and_then(|rows| rows.positions.first().copied());
        let shifts = request.context_shift && prompt_len < window && first_row.is_none();
        let room = if shifts { usize::MAX } else { window - prompt_len };
        let job = Job {
            tokens,
            prompt_len,
            whole_prompt_len: prompt_len,
            generated: 0,
            kept_by_shift: shifts.then_some(request.keep.min(prompt_len).min(window / 2)),
            images: PromptImages::default(),
            next_output: first_row.unwrap_or(usize::MAX).min(first_reported - 1),
            first_reported,
            rows: request.rows.clone(),
            max_tokens: request.max_tokens.unwrap_or(usize::MAX).min(room),
            window_is_limit: room < request.max_tokens.unwrap_or(usize::MAX),
            window,
            logprobs: request.logprobs,
            logprobs_after_sampling: request.logprobs_after_sampling,
            reports_prefill: request.report_prefill,
            slot: request.slot,
            cache_prompt: request.cache_prompt,
            approximate_reuse: ApproximateReuse::of(request),
            adapters: AdapterGains::default(),
            long_rope: false,
            sampler: Sampler::new(&request.sampling),
            logits_processor: request.logits_processor.clone(),
            constraint: None,
            chat_reader: None,
            reasoning_tokens: 0,
            pooled: None,
            output,
            stop_tokens: request.stop_tokens.clone(),
            line_limits: LineLimits::new(request.min_indent, request.line_time_limit),
            outbox: Outbox { events, unsent: Vec::new(), buffered: request.buffered, unread },
            ticket,
            charge: Charge::default(),
            arrived: Instant::now(),
        };
        (job, receiver)
    }

    /// The charge for its unread events, which its reader shares.
    pub fn unread(&self) -> Arc<Charge> {
        Arc::clone(&self.outbox.unread)
    }

    pub(super) fn salt(&self) -> Salt {
        Salt { adapters: self.adapters.key, long_rope: self.long_rope }
    }

    /// Makes it an input to embed.
    pub fn pool(&mut self, pooled: Pooled) {
        self.next_output = if pooled.kind.pooling == Pooling::Last { self.prompt_len - 1 } else { 0 };
        self.cache_prompt = !pooled.kind.bidirectional;
        self.pooled = Some(pooled);
    }

    /// Whether it is an input to an encoder such as BERT, whose tokens see all of each other.
    pub(super) fn is_bidirectional(&self) -> bool {
        self.pooled.as_ref().is_some_and(|pooled| pooled.kind.bidirectional)
    }

    pub(super) fn generated(&self) -> usize {
        self.generated
    }

    pub(super) fn has_filled_window(&self) -> bool {
        self.window_is_limit && self.generated == self.max_tokens && self.pooled.is_none()
    }

    /// The most tokens that its next step may generate.
    pub(super) fn room(&self) -> usize {
        // The caller's processor may have state, so it must see no token that the answer does not keep.
        if self.logits_processor.is_some() {
            return 1;
        }
        let in_budget = self.chat_reader.as_ref().map_or(usize::MAX, ChatReader::room);
        (self.max_tokens - self.generated).min(self.window - self.tokens.len()).min(in_budget)
    }

    pub(super) fn needs_context_shift(&self) -> bool {
        self.kept_by_shift.is_some() && self.tokens.len() == self.window
    }

    /// Discards the older half of the tokens that are not to be kept. Its page table must be closed first.
    pub(super) fn shift_context(&mut self) {
        let kept = self.kept_by_shift.unwrap_or(0);
        let discarded = ((self.tokens.len() - kept) / 2).max(1);
        self.tokens.drain(kept..kept + discarded);
        self.prompt_len = self.prompt_len.saturating_sub(discarded).max(kept).max(1);
        self.next_output = self.tokens.len() - 1;
        self.sampler.discarded += discarded;
    }

    /// Shortens a prefix of `len` tokens until it ends inside no tile. Only a whole tile's ids are sure to tell it apart.
    pub(super) fn round_down_to_tile(&self, len: usize) -> usize {
        self.images.tiles.iter().find(|tile| tile.positions.contains(&len)).map_or(len, |tile| tile.positions.start)
    }

    /// Takes the next scored or sampled token, and tells whether the answer ends with it.
    pub(super) fn accept(&mut self, mut token: Token, vocabulary: &dyn Vocabulary) -> Result<Option<Finish>> {
        self.next_output += 1;
        if self.next_output < self.prompt_len {
            if self.next_output >= self.first_reported {
                self.outbox.push(Event::Scored(token))?;
            }
            return Ok(None);
        }
        self.tokens.push(token.id);
        self.generated += 1;
        token.ends_turn = vocabulary.ends_turn(token.id) || self.stop_tokens.binary_search(&token.id).is_ok();
        if !token.ends_turn {
            let markers = self.chat_reader.as_ref().map_or(&[][..], |chat| &chat.markers);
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
        if self.line_limits.ends_with(&mut token.text) {
            finish = Some(Finish::Length);
        }
        if let Some(chat) = &mut self.chat_reader {
            let ending = match finish {
                None => Ending::NotYet,
                Some(Finish::EndOfTurn) => Ending::Turn,
                Some(_) => Ending::Cut,
            };
            let mut read = chat.push(token.id, &token.text, ending);
            let stopped = chat.stops.stopped().map(|stop| Finish::Stop(stop.to_owned()));
            let has_ended = token.ends_turn || stopped.is_some();
            finish = stopped.or(finish);
            self.reasoning_tokens += usize::from(!read.reasoning.is_empty());
            chat.inline(&mut read);
            Read { reasoning: token.reasoning, text: token.text, calls: token.calls } = read;
            let reader = &chat.reader;
            if reader.is_done() || (reader.has_called() && has_ended) {
                finish = Some(Finish::ToolCalls);
            }
        }
        self.outbox.push(Event::Token(token))?;
        Ok(finish)
    }
}
