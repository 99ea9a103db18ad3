//! Text in, token ids out, and back: a model's tokenizer and chat template.

mod chat;

pub use chat::{Chat, Message, Role};
