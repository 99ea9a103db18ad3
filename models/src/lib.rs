//! What a model is: files in; graph, weights, tokenizer and template out.

pub mod graph;
pub mod text;
