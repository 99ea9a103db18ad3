//! What a model is: files in; graph, weights, tokenizer and template out.
//!
//! It is internal to Tallow, and any release may change what the `tallow` crate does not export from it.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod arch;
mod blocks;
pub mod convert;
mod definition;
mod error;
pub mod graph;
pub mod image;
pub mod pending;
mod quant;
pub mod source;
pub mod text;

pub use arch::check_architecture;
pub use definition::{Definition, Embedding, Generation, HeadNetwork, Network, Pair, Pooling, Vision};
pub use error::{Error, Result};
pub use quant::{Quant, UnknownQuant};
