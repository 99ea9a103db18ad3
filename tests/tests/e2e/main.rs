//! The end-to-end tests: one binary with a module for each subject, because each test binary takes a while to link.

mod adapters;
mod agents;
mod bad_requests;
mod bench;
mod catalog;
mod cli;
mod convert;
mod cuda;
mod dialects;
mod embeddings;
mod faults;
mod guard;
mod library;
mod llama;
mod num_ctx;
mod openai;
mod oracles;
mod same_bits;
mod slot_files;
mod slots;
mod smolvlm;
mod speculation;
mod stateful;
mod streams;
mod vision;
