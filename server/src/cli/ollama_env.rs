//! Ollama's environment variables, which apply where Tallow's own flags and variables say nothing.

use std::time::Duration;

use crate::api::ollama;

/// Reads a variable, and logs what becomes of it. As in Ollama, a value that cannot be read is no error.
fn read<T>(name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let value = std::env::var(name).ok()?;
    let text = value.trim().trim_matches(['"', '\'']);
    if text.is_empty() {
        return None;
    }
    let parsed = parse(text);
    match parsed {
        Some(_) => tracing::info!("using {name}={text:?}"),
        None => tracing::warn!("ignoring {name}, since {text:?} is not a value that Tallow can use"),
    }
    parsed
}

fn positive(text: &str) -> Option<usize> {
    text.parse().ok().filter(|&count| count > 0)
}

pub fn keep_alive() -> Option<Duration> {
    read("OLLAMA_KEEP_ALIVE", |text| ollama::keep_alive(text).ok())
}

pub fn origins() -> Option<Vec<String>> {
    read("OLLAMA_ORIGINS", |text| Some(text.split(',').map(|origin| origin.trim().to_owned()).collect()))
}

pub fn context_length() -> Option<usize> {
    read("OLLAMA_CONTEXT_LENGTH", positive)
}

pub fn parallel() -> Option<usize> {
    read("OLLAMA_NUM_PARALLEL", positive)
}
