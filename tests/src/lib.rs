//! What the end-to-end tests share: the binary under test, a client for it, and models to run.

pub mod command;
pub mod fixtures;
pub mod server;

/// The small real model, for tests in which the text matters. It is downloaded on first use.
pub const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
