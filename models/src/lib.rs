//! What a model is: files in; graph, weights, tokenizer and template out.

mod arch;
mod blocks;
mod definition;
mod error;
mod fingerprint;
mod generation;
pub mod graph;
mod quant;
pub mod source;
pub mod text;

pub use definition::Definition;
pub use error::{Error, Result};
pub use generation::Generation;
pub use quant::Quant;
