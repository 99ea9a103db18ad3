//! The one request type that every caller and dialect uses.

mod event;
mod image;
mod meter;
pub mod ollama;
mod preset;
mod processor;
mod rows;

use std::sync::Arc;
use std::time::Duration;

pub use event::{Event, Finish, Prefill, Summary, Token};
pub use image::Image;
pub(crate) use meter::Charge;
pub use meter::Meter;
pub use preset::Preset;
pub use processor::{LogitsContext, LogitsProcessor};
pub use rows::{Row, Rows};

use crate::{Chat, Infill, Message, Sampling};

/// What the model continues.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// A conversation, rendered by the chat template. A control token's spelling in a message stays text.
    Chat(Chat),
    /// Raw text. Control tokens are parsed, and it starts with one BOS if the model wants one.
    Text(String),
    /// Like `Text`, with an image for each `<__media__>` in it.
    Media(String, Vec<Image>),
    /// A gap in a text, for a model that was trained to fill in the middle.
    Infill(Infill),
    /// Token ids, used as they are.
    Tokens(Vec<u32>),
}

/// The format of a structured output. Reasoning may come before it, and a chat with tools may call one instead.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Format {
    /// JSON that fits this schema.
    Json(serde_json::Value),
    /// Text in this GBNF grammar, whose first rule is `root`.
    Grammar(String),
    /// Text that this regular expression matches from its start to its end.
    Regex(String),
}

/// A prompt, and how to answer it. Start from a constructor and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What the model continues.
    pub prompt: Prompt,
    /// What is unset here comes from [`Options::sampling`](crate::Options::sampling), then from the model.
    pub sampling: Sampling,
    /// Changes the logits before those settings see them.
    pub logits_processor: Option<LogitsProcessor>,
    /// The most tokens to generate, cut to what the window has room for. With 0, the prompt is only prefilled.
    pub max_tokens: Option<usize>,
    /// The answer ends before the first of these. They do not count in reasoning or in a tool call.
    pub stop: Vec<String>,
    /// These end the answer too, as the model's own end tokens do.
    pub stop_tokens: Vec<u32>,
    /// The answer ends at the first line after its first that begins with fewer spaces and tabs than this.
    pub min_indent: usize,
    /// This long after its first token, the answer ends with the next line break.
    pub line_time_limit: Option<Duration>,
    /// After this many tokens of reasoning, the reasoning is closed for the model.
    pub reasoning_budget: Option<usize>,
    /// What the reasoning then ends with.
    pub reasoning_budget_message: String,
    /// Leave the reasoning in the answer's text, between its markers.
    pub inline_reasoning: bool,
    /// Only tokens that keep the answer in this format are picked. Where a keyword of a schema cannot be enforced, the
    /// finished answer is validated instead: see [`Stream::unenforced`](crate::Stream::unenforced).
    pub format: Option<Format>,
    /// Such a keyword is an error instead.
    pub strict_format: bool,
    /// Report each token's logprob, and this many of the likeliest tokens in its place.
    pub logprobs: Option<usize>,
    /// The logprobs of generated tokens are those that the samplers leave, and not the model's own.
    pub logprobs_after_sampling: bool,
    /// Report an [`Event::Prefill`] as the prompt is computed.
    pub report_prefill: bool,
    /// Report an [`Event::Scored`](crate::Event::Scored) for each prompt token from this index on. The first token
    /// has no logprob, so 0 means 1.
    pub score_from: Option<usize>,
    /// Report an [`Event::Row`] with the whole logits or the hidden state at each of some positions.
    pub rows: Option<Rows>,
    /// Never pick a token that ends the turn.
    pub ignore_eos: bool,
    /// A scale for each of [`Model::loras`](crate::Model::loras), in place of those. Streams with different scales share
    /// a batch, but nothing in the cache.
    pub lora_scales: Option<Vec<f32>>,
    /// Take what the prefix cache has of the prompt. Default true. What is computed is cached either way.
    pub cache_prompt: bool,
    /// Where text was removed from the slot's last prompt, shift runs of at least this many cached tokens to their new
    /// positions. That is approximate. 0 is off.
    pub cache_reuse: Option<usize>,
    /// Wait for this slot rather than take any.
    pub slot: Option<usize>,
    /// This stream's context length: at least 4, at most the trained one, and it must fit in memory. It becomes
    /// [`Model::window`](crate::Model::window). A request that names none gets the larger of that and the plan's.
    pub window: Option<usize>,
    /// Let a chat that fills the window lose its oldest whole turns. System messages and the last turn stay.
    pub drop_oldest: bool,
    /// Let a prompt without images that still fills the window lose the tokens after its first `keep`.
    pub cut_prompt: bool,
    /// When the answer fills the window, forget the older half of the tokens after the first `keep`, and go on. The rest
    /// are computed again, so the answer continues as a request with those tokens would. It is off for a prompt with images.
    pub context_shift: bool,
    /// The prompt's leading tokens that `cut_prompt` and `context_shift` spare, after BOS. They are at most half the window.
    pub keep: usize,
    /// Hold the events back until the answer is whole, which spares the reader a wake-up for each token.
    pub buffered: bool,
    /// Counts the memory that the request holds, and may refuse it more.
    pub meter: Option<Arc<dyn Meter>>,
}

impl Request {
    /// A request with every default.
    pub fn new(prompt: Prompt) -> Request {
        Request {
            prompt,
            sampling: Sampling::default(),
            logits_processor: None,
            max_tokens: None,
            stop: Vec::new(),
            stop_tokens: Vec::new(),
            min_indent: 0,
            line_time_limit: None,
            reasoning_budget: None,
            reasoning_budget_message: String::new(),
            inline_reasoning: false,
            format: None,
            strict_format: false,
            logprobs: None,
            logprobs_after_sampling: false,
            report_prefill: false,
            score_from: None,
            rows: None,
            ignore_eos: false,
            lora_scales: None,
            cache_prompt: true,
            cache_reuse: None,
            slot: None,
            window: None,
            drop_oldest: false,
            cut_prompt: false,
            context_shift: false,
            keep: 0,
            buffered: false,
            meter: None,
        }
    }

    /// Asks for the assistant's next turn.
    pub fn chat(messages: impl IntoIterator<Item = Message>) -> Request {
        Request::new(Prompt::Chat(Chat::new(messages)))
    }

    /// Asks for what follows raw text.
    pub fn text(text: impl Into<String>) -> Request {
        Request::new(Prompt::Text(text.into()))
    }

    /// Asks for what follows token ids.
    pub fn tokens(tokens: impl Into<Vec<u32>>) -> Request {
        Request::new(Prompt::Tokens(tokens.into()))
    }
}
