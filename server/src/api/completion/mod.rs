//! The wire types that llama-server's routes and OpenAI's have in common, since llama-server takes either's fields on
//! both.

mod figures;
mod prompts;
mod settings;

pub use figures::{LogprobList, Timings};
pub use prompts::Prompts;
