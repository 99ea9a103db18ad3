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

#[doc(hidden)]
pub mod bench;
mod catalog;
mod constraint;
mod convert;
mod engine;
mod error;
mod event;
mod exec;
mod files;
mod host;
mod image;
mod kv;
mod machine;
mod meter;
mod model;
mod observe;
mod options;
mod output;
mod plan;
mod request;
mod roofline;
mod sample;
mod scheduler;
mod snapshot;
mod stream;
mod tokenizer;

pub use catalog::{Catalog, CatalogOptions, Entry, Loaded, Offer, Preset, Stay};
pub use convert::convert;
pub use error::{Error, Result};
pub use event::{Event, Finish, Summary, Token};
pub use image::Image;
pub use machine::Machine;
pub use meter::Meter;
pub use model::{Embeddings, Info, Inputs, Model, SlotFile, Task};
pub use observe::{Observer, OpRun};
pub use options::{CacheType, Device, Lora, Options, Progress, Speculation};
pub use plan::Plan;
pub use request::{Format, Prompt, Request};
pub use sample::Sampling;
pub use snapshot::{Histogram, Slot, Snapshot};
pub use stream::Stream;
pub use tallow_models::source::Download;
pub use tallow_models::text::{Chat, Message, Role, Tool, ToolCall, ToolChoice};
pub use tallow_models::{Quant, UnknownQuant};
pub use tokenizer::Tokenizer;

/// Reads a text file as Tallow reads a model's own: without a byte-order mark, and with CRLF as LF.
pub fn read_text(path: impl AsRef<std::path::Path>) -> Result<String> {
    Ok(tallow_models::source::read_text(path.as_ref())?)
}
