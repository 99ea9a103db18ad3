//! Defaults that a catalog's entry gives its requests.

use crate::{Message, Sampling};

/// The settings that a model has from its Modelfile. A request's own settings, and then the
/// [`Options`](crate::Options), take precedence over these.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Preset {
    /// The system message of a chat that begins without one.
    pub system: Option<String>,
    /// Messages that come before those of each chat.
    pub messages: Vec<Message>,
    /// The [`Chat::go_template`](crate::Chat::go_template) of a chat that has none, unless the model's own template can
    /// do more or the options have one.
    pub template: Option<String>,
    /// See [`Request::sampling`](crate::Request::sampling).
    pub sampling: Sampling,
    /// See [`Request::stop`](crate::Request::stop).
    pub stop: Vec<String>,
    /// See [`Request::max_tokens`](crate::Request::max_tokens).
    pub max_tokens: Option<usize>,
    /// See [`Options::window`](crate::Options::window).
    pub window: Option<usize>,
}
