//! What can go wrong, in kinds that a caller can act on.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// A result whose error is Tallow's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model did not load or a request was not answered. The message names the thing, the cause and the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No such model or file.
    #[error("{0}")]
    NotFound(String),
    /// No model of a [`Catalog`](crate::Catalog) has this name.
    #[error("{0}")]
    UnknownModel(String),
    /// A sound model that Tallow cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// A file that is damaged, cut short, of another kind or for another model.
    #[error("{0}")]
    Corrupt(String),
    /// A download failed.
    #[error("{0}")]
    Download(String),
    /// A file could not be read or written.
    #[error("{0}")]
    Io(String),
    /// The model, or the window asked for, does not fit in memory.
    #[error("{0}")]
    OutOfMemory(String),
    /// A request or an option holds a value that cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The chat template is missing, or refused the conversation.
    #[error("{0}")]
    Template(String),
    /// The prompt is longer than the window.
    #[error("the prompt has {tokens} tokens, but the window holds {window}. Shorten it, or use a larger window.")]
    #[non_exhaustive]
    PromptTooLong {
        /// Tokens in the prompt.
        tokens: usize,
        /// Tokens that the window holds.
        window: usize,
    },
    /// Every slot is taken and the queue is full.
    #[error("every slot is taken and the queue is full. Try again shortly.")]
    Busy,
    /// The stream's events went unread for [`Options::stall_timeout`](crate::Options::stall_timeout).
    #[error("the answer went unread for too long, so it lost its slot. Read a stream as it comes.")]
    Stalled,
    /// The finished answer breaks a keyword of its schema that no grammar could enforce. Another attempt may succeed.
    #[error("{0}")]
    BrokeSchema(String),
    /// The device or the engine failed. The request was not at fault, and later ones may succeed.
    #[error("{0}")]
    Engine(String),
    /// The GPU failed for good. No request will succeed until the process is restarted.
    #[error("{0}")]
    DeviceLost(String),
    /// For a [`Meter`](crate::Meter) to return when other requests hold the memory that this one needs. A later attempt
    /// may succeed.
    #[error("{0}")]
    Overloaded(String),
}

impl Error {
    pub(crate) fn files_changed() -> Error {
        Error::Corrupt("the model's files have changed since it was loaded. Load it again.".into())
    }

    pub(crate) fn engine_gone() -> Error {
        Error::Engine("the engine dropped the request after an internal fault. The log says more.".into())
    }
}

#[doc(hidden)]
impl From<tallow_models::Error> for Error {
    fn from(error: tallow_models::Error) -> Error {
        use tallow_models::Error as Cause;
        match error {
            Cause::NotFound(message) => Error::NotFound(message),
            Cause::Unsupported(message) => Error::Unsupported(message),
            Cause::Corrupt(message) => Error::Corrupt(message),
            Cause::Download(message) => Error::Download(message),
            Cause::Template(message) => Error::Template(message),
            Cause::Image(message) => Error::Invalid(message),
            Cause::Io { .. } => Error::Io(error.to_string()),
        }
    }
}

/// Turns a panic into an error.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Engine(format!("the engine hit an internal fault: {}", message.unwrap_or("a panic"))))
    })
}
