//! A pure-Rust inference runtime for language models.
//!
//! ```no_run
//! use tallow::{Message, Model, Options, Request};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", Options::default())?;
//! for event in model.generate(Request::chat([Message::user("Why is the sky blue?")]))? {
//!     print!("{}", event?.text());
//! }
//! # Ok::<(), tallow::Error>(())
//! ```
//!
//! A [`Model`] is a handle: clone it, and requests from any thread or task are batched together. The library touches
//! no signal or standard stream, nor on the `cpu` device a global thread pool, and logs through `tracing`.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

#[doc(hidden)]
pub mod bench;
mod catalog;
mod constraint;
mod disk;
mod engine;
mod error;
mod exec;
mod files;
mod kv;
#[cfg(test)]
mod layers;
mod memory;
mod model;
mod monitor;
mod options;
mod output;
mod request;
mod sample;
mod scheduler;

pub use catalog::{Catalog, CatalogOptions, Entry, Loaded, Offer, Stay};
pub use error::{Error, Result};
pub use memory::{Machine, Plan};
pub use model::{Embeddings, Info, Inputs, Model, SlotFile, Stream, Task, Tokenizer, convert};
pub use monitor::{Histogram, Observer, OpRun, Slot, Snapshot};
pub use options::{CacheType, Device, Lora, Options, Progress, Speculation};
pub use request::{
    Event, Finish, Format, Image, LogitsContext, LogitsProcessor, Meter, Prefill, Preset, Prompt, Request, Row, Rows,
    Summary, Token,
};
pub use sample::{Sampling, SamplingStep};
pub use tallow_models::source::Download;
pub use tallow_models::text::{Chat, Infill, Message, Role, Tool, ToolCall, ToolChoice};
#[doc(hidden)]
pub use tallow_models::{
    Pooling,
    source::{RopeOverrides, Setting},
    text::{EditorContext, FORMATS as CALL_FORMATS, Snippet, built_in_template, built_in_template_names},
};
pub use tallow_models::{Quant, UnknownQuant};

/// Looking into the prefix cache of [`Options::cache_dir`], and emptying it.
pub mod disk_cache {
    pub use crate::disk::{CachedModel, clear, list};
}

/// What the server needs for Ollama's API. Like all that is hidden from the docs, it is no part of the library's promise.
#[doc(hidden)]
pub mod ollama {
    pub use crate::catalog::{Creation, Digest, Directives, Files, Modelfile, StoredMessage, Upload, may_be_ollamas};
    pub use crate::request::ollama::{Integer, Parameters, lenient};
}

/// Reads a text file as Tallow reads a model's own: without a byte-order mark, and with CRLF as LF.
pub fn read_text(path: impl AsRef<std::path::Path>) -> Result<String> {
    Ok(tallow_models::source::read_text(path.as_ref())?)
}
