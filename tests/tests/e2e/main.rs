//! The end-to-end tests: one binary with a module for each subject, because each test binary takes a while to link.

mod bad_requests;
mod cli;
mod llama;
mod openai;
mod oracles;
mod slots;
mod streams;
