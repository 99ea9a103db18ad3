//! What a steady decode step asks of the GPU.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tallow::{Options, Sampling};
use tallow_tests::library::{finish, prompt, request};
use tallow_tests::shapes::{Qwen3, TINY_QWEN3, TINY_QWEN3_MOE};

use super::{file_of, load_on_gpu};

const ANSWER_LEN: usize = 12;

/// Checks that a decode step of so many streams is lean, and returns how many kernels it has.
fn kernels_in_a_step(shape: Qwen3, streams: usize) -> usize {
    let counters = Options::default().gpu_counters;
    let file = file_of(Qwen3 { vocabulary: 1024, ..shape });
    let model = load_on_gpu(&file, |options| {
        options.parallel = streams;
        options.window = Some(64);
        options.gpu_counters = counters.clone();
    });
    let take = |counter: &AtomicUsize| counter.swap(0, Relaxed);
    take(&counters.allocations);
    take(&counters.uploads);

    // A prompt of one token makes every step a decode step. The sampling is the default one.
    let start = |seed| {
        let mut request = request(&prompt(seed as u64, 1), ANSWER_LEN);
        request.sampling = Sampling::default();
        request.sampling.seed = Some(1);
        request.logprobs = None;
        request.cache_prompt = false;
        model.generate(request).unwrap()
    };
    for stream in Vec::from_iter((0..streams).map(start)) {
        assert_eq!(finish(stream).0.len(), ANSWER_LEN);
    }
    let snapshot = model.snapshot();
    let steps = snapshot.steps as usize;
    // The streams may start a few steps apart, but some steps must have had them all.
    assert!(steps < 2 * ANSWER_LEN - 1, "{steps} steps");

    assert_eq!(take(&counters.allocations), 0);
    assert_eq!(take(&counters.uploads), steps);
    assert_eq!(take(&counters.downloads), steps);
    assert!(take(&counters.downloaded_bytes) < streams * ANSWER_LEN * 4 * 1024 * 2 / 3, "whole rows came down");
    // The body and the tail are a graph each, which is captured once for each bucket of batch sizes.
    assert_eq!(take(&counters.replays), 2 * steps);
    assert!(take(&counters.captures) <= 2 * (1 + streams.ilog2() as usize));
    let kernels = take(&counters.kernels);
    assert!(kernels.is_multiple_of(steps), "{kernels} kernels in {steps} steps");
    kernels / steps
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_decode_step_allocates_nothing_copies_once_each_way_and_has_few_kernels() {
    for (shape, most_for_a_layer) in [(TINY_QWEN3, 8), (TINY_QWEN3_MOE, 12)] {
        for streams in [1, 16] {
            // One of the two more layers has its values in Q6_K, beside queries and keys in Q4_K.
            let [one, three] = [1, 3].map(|layers| kernels_in_a_step(Qwen3 { layers, ..shape }, streams));
            println!("{} experts, {streams} streams: {one} and {three} kernels", shape.experts);
            assert!(three - one <= 2 * most_for_a_layer, "{one} kernels with one layer, and {three} with three");
            // Outside the layers: the lookup, two selections, the last norm, the output, and two for the candidates.
            assert!(one <= most_for_a_layer + 7, "{one} kernels with one layer");
        }
    }
}
