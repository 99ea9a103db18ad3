//! Tiny models through the library.

use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tallow::{Event, Model, Options, Request, Sampling, Stream, Summary, Token};

/// Logits per token in the tiny models.
pub const VOCABULARY: usize = 320;

/// Loads a model with the default options, as changed by `set`.
pub fn load(folder: impl AsRef<Path>, set: impl FnOnce(&mut Options)) -> Model {
    let mut options = Options::default();
    set(&mut options);
    Model::load(folder.as_ref().to_str().unwrap(), options).unwrap()
}

/// Random ordinary tokens.
pub fn prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..len).map(|_| random.random_range(3..VOCABULARY as u32)).collect()
}

/// A greedy request for exactly `max_tokens` tokens, each with the logprobs of the whole vocabulary.
pub fn request(prompt: &[u32], max_tokens: usize) -> Request {
    let mut request = Request::tokens(prompt);
    (request.sampling, request.ignore_eos) = (Sampling::greedy(), true);
    (request.max_tokens, request.logprobs) = (Some(max_tokens), Some(VOCABULARY));
    request
}

/// Reads a stream to its end: the scored and generated tokens, and the summary.
pub fn finish(stream: Stream) -> (Vec<Token>, Summary) {
    let mut tokens = Vec::new();
    for event in stream {
        match event.unwrap() {
            Event::Scored(token) | Event::Token(token) => tokens.push(token),
            Event::Done(summary) => return (tokens, summary),
            other => panic!("unexpected {other:?}"),
        }
    }
    panic!("the stream ended without a summary")
}

/// Runs a request to its end.
pub fn answer(model: &Model, request: Request) -> (Vec<Token>, Summary) {
    finish(model.generate(request).unwrap())
}
