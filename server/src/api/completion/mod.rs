//! The wire types that llama-server's routes and OpenAI's share. llama-server accepts the fields of both APIs on the
//! routes of both, and so does Tallow.

mod budget;
mod figures;
mod guided;
mod loras;
mod prompts;
mod settings;

pub use budget::BudgetFields;
pub use figures::{LogprobList, PromptProgress, Timings};
pub use loras::LoraScale;
pub use prompts::Prompts;
