//! LongRoPE's two sets of factors. The tiny Phi-4 has the short ones in a window of up to 64 tokens.

use candle_core::{DType, Tensor};
use tallow::{Device, Model, Quant, Request};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::gguf;
use tallow_tests::library::{TINY_TOLERANCE, answer, distance, finish, load, prompt, request};

const SHORT: usize = 64;
const LONG: usize = 65;

fn phi4(window: usize, device: Device) -> Model {
    load(fixtures::model("phi4"), |options| {
        options.window = Some(window);
        options.device = device;
        options.quant = Some(Quant::F32);
    })
}

fn in_window(tokens: &[u32], window: usize) -> Request {
    let mut request = request(tokens, 4);
    request.window = Some(window);
    request
}

#[test]
fn the_short_factors_serve_the_original_window_and_no_longer_one() {
    let case = Recipe::of("phi4").short_case.unwrap();
    for device in [Device::Cpu, Device::CandleCpu] {
        let [short, long] = [SHORT, LONG].map(|window| distance(&phi4(window, device), &case));
        assert!(short < TINY_TOLERANCE && long > 0.05, "{device}: {short} and {long}");
    }
}

#[test]
fn streams_with_either_set_share_steps_but_no_pages() {
    let tokens = prompt(1, 50);
    let alone = [SHORT, LONG].map(|window| answer(&phi4(window, Device::Cpu), request(&tokens, 4)).0);
    let model = phi4(1024, Device::Cpu);
    for cached_tokens in [0, 49] {
        let streams = [SHORT, LONG].map(|window| model.generate(in_window(&tokens, window)).unwrap());
        for ((answer, summary), alone) in streams.map(finish).into_iter().zip(&alone) {
            assert!(answer == *alone);
            assert_eq!(summary.cached_tokens, cached_tokens);
        }
    }
}

#[test]
fn a_saved_slot_serves_only_streams_with_its_set() {
    let tokens = prompt(1, 50);
    let file = tempfile::NamedTempFile::new().unwrap();
    for saved_window in [SHORT, LONG] {
        let saver = phi4(saved_window, Device::Cpu);
        answer(&saver, request(&tokens[..40], 0));
        saver.save_slot(0, &file).unwrap();
        for window in [SHORT, LONG] {
            let model = phi4(1024, Device::Cpu);
            model.restore_slot(0, &file).unwrap();
            let (continued, summary) = answer(&model, in_window(&tokens, window));
            assert!(continued == answer(&phi4(window, Device::Cpu), request(&tokens, 4)).0);
            assert_eq!(summary.cached_tokens, if window == saved_window { 40 } else { 0 });
        }
    }
}

#[test]
fn empty_lists_of_factors_are_none_as_in_ollamas_files() {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
    run(&["convert", fixtures::model("phi3").to_str().unwrap(), file.to_str().unwrap(), "--quant", "f32"], "")
        .success();
    gguf::edit(&file, |contents| {
        let empty = Tensor::zeros(0, DType::F32, &candle_core::Device::Cpu).unwrap();
        contents.tensors.extend(["short", "long"].map(|set| (format!("rope_factors_{set}.weight"), empty.clone())));
    });
    assert!(distance(&load(&file, |_| ()), &Recipe::of("phi3").case) < TINY_TOLERANCE);
}
