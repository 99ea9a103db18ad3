//! The end-to-end tests: one binary with a module for each subject, because each test binary takes a while to link.

mod bad_requests;
mod cli;
mod library;
mod llama;
mod openai;
mod oracles;
mod same_bits;
mod slots;
mod streams;
