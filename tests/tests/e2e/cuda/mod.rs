//! Whole models on a GPU. `TALLOW_TEST_CUDA` is `gpu`, or the emulator.

mod accuracy;
#[cfg(unix)]
mod faults;
mod lean;
mod mtp;
mod same_bits;
mod split;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tallow::{Device, Model, Options, Request, Token};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, load};
use tallow_tests::shapes::Qwen3;

/// The tiny models that have no op or shape which another lacks. The emulator is too slow to run those too.
const ALIKE: [&str; 18] = [
    "deepseek2",
    "deepseek3-fp8",
    "gemma3",
    "gemma4",
    "gemma4-unified",
    "glm-flash",
    "gpt-oss",
    "llama-1",
    "llama3",
    "mistral",
    "phi3",
    "qwen2-48",
    "qwen2-sliding",
    "qwen3",
    "qwen3-vl-moe",
    "qwen35",
    "qwen35-moe",
    "qwen35-vision",
];

/// Every tiny model on a real GPU, and one of each kind on the emulator.
fn kinds() -> impl Iterator<Item = &'static str> {
    let is_left_out = |name: &str| emulator().is_some() && ALIKE.contains(&name);
    fixtures::names().chain(fixtures::vision_names()).filter(move |name| !is_left_out(name))
}

/// None on a real GPU.
fn emulator() -> Option<PathBuf> {
    let target = std::env::var("TALLOW_TEST_CUDA").expect("TALLOW_TEST_CUDA");
    (target != "gpu").then(|| target.into())
}

pub(crate) fn on_gpu(options: &mut Options) {
    options.device = Device::Cuda(0);
    options.cuda_emulator = emulator();
}

/// Loads a model on the GPU. Its window is small, since the emulator copies a layer's pages for each launch.
fn load_on_gpu(model: impl AsRef<Path>, set: impl FnOnce(&mut Options)) -> Model {
    load(model, |options| {
        on_gpu(options);
        options.batch_size = 75;
        options.window = Some(256);
        options.parallel = 3;
        set(options);
    })
}

fn load_on_cpu(model: impl AsRef<Path>, set: impl FnOnce(&mut Options)) -> Model {
    load(model, |options| {
        options.device = Device::Cpu;
        options.window = Some(256);
        set(options);
    })
}

/// A file of this shape, which lasts as long as the result.
fn file_of(shape: Qwen3) -> tempfile::TempPath {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
    shape.write(&file);
    file
}

fn cold(model: &Model, mut request: Request) -> Vec<Token> {
    request.cache_prompt = false;
    answer(model, request).0
}

/// The mean difference between the logprobs that two answers give the same tokens in the same places.
fn mean_distance(a: &[Token], b: &[Token]) -> f32 {
    assert_eq!(a.len(), b.len());
    let mut distances = Vec::new();
    for (a, b) in a.iter().zip(b) {
        // In a padded vocabulary, the least likely tokens that are listed may differ.
        let in_b = HashMap::<_, _>::from_iter(b.top.iter().copied());
        distances.extend(a.top.iter().filter_map(|(id, logprob)| Some((logprob - in_b.get(id)?).abs())));
    }
    distances.iter().sum::<f32>() / distances.len() as f32
}
