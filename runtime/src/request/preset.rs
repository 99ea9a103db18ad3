//! Defaults that a catalog's entry gives its requests.

use crate::Sampling;

/// The settings that a model has in an Ollama store. A request's own settings, and then the
/// [`Options`](crate::Options), take precedence over these.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Preset {
    /// The system message of a chat that begins without one.
    pub system: Option<String>,
    /// See [`Request::sampling`](crate::Request::sampling).
    pub sampling: Sampling,
    /// See [`Request::stop`](crate::Request::stop).
    pub stop: Vec<String>,
    /// See [`Request::max_tokens`](crate::Request::max_tokens).
    pub max_tokens: Option<usize>,
    /// See [`Options::window`](crate::Options::window).
    pub window: Option<usize>,
}
