//! Tiny models through the library.

use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tallow::{Device, Event, Model, Options, Quant, Request, Sampling, Stream, Summary, Token};

use crate::fixtures::Case;

/// Logits per token in the tiny models.
pub const VOCABULARY: usize = 320;

/// How far a tiny model's logprobs may be from transformers'. Rounding keys and values to f16 moves them by about 0.001.
pub const TINY_TOLERANCE: f32 = 0.005;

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

/// The fingerprint that a model writes into a saved slot, in hexadecimal.
pub fn fingerprint(model: &Model) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    model.save_slot(0, &file).unwrap();
    std::fs::read(&file).unwrap()[12..44].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The largest distance from transformers among the five likeliest tokens of each recorded place.
pub fn distance(model: &Model, case: &Case) -> f32 {
    let mut request = Request::tokens(case.prompt.clone());
    request.sampling.temperature = Some(0.0);
    (request.max_tokens, request.logprobs, request.score_from) = (Some(case.generated.len()), Some(20), Some(1));
    // One for each token after the first.
    let tops: Vec<_> = (model.generate(request).unwrap())
        .filter_map(|event| match event.unwrap() {
            Event::Scored(token) | Event::Token(token) => Some(token.top),
            _ => None,
        })
        .collect();
    assert_eq!(tops.len() + 1, case.prompt.len() + case.generated.len());
    let scored = case.scored.iter().map(|(index, top)| (*index, top));
    let distances = scored.chain((case.prompt.len()..).zip(&case.generated)).flat_map(|(index, expected)| {
        let logprob = |id| tops[index - 1].iter().find(|top| top.0 == id).map_or(f32::NEG_INFINITY, |top| top.1);
        expected.iter().map(|&(id, expected)| (logprob(id) - expected).abs()).collect::<Vec<_>>()
    });
    // Unlike `f32::max`, this lets a NaN win.
    distances.max_by(f32::total_cmp).unwrap()
}

/// Asserts that a model is within `tolerance` of transformers in each case, on both executors.
#[track_caller]
pub fn assert_matches(model: impl AsRef<Path>, quant: Option<Quant>, cases: &[Case], tolerance: f32) {
    let name = model.as_ref().to_str().unwrap();
    for device in [Device::Cpu, Device::CandleCpu] {
        let mut options = Options::default();
        // A prompt takes several steps, which end inside pages.
        (options.device, options.quant, options.batch_size, options.window) = (device, quant, 75, Some(2048));
        let model = Model::load(name, options).unwrap();
        for case in cases {
            let distance = distance(&model, case);
            let tokens = case.prompt.len();
            println!("{name} on {device:?}, {tokens} tokens: {distance}");
            assert!(distance < tolerance, "{name} on {device:?} is {distance} away on {tokens} tokens");
        }
    }
}
