//! Heads for multi-token prediction, on a GPU and split.

use tallow::Quant;
use tallow_tests::heads::WithHead;
use tallow_tests::library::finish;

use super::{cold, load_on_gpu, on_gpu};
use crate::mtp::{assert_logits_match, requests};

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_heads_logits_are_its_oracles_whole_and_split() {
    // In that split of Gemma, the keys that the head reads are on the CPU.
    for (name, gpu_layers) in [("qwen35", None), ("qwen35-moe", Some(1)), ("gemma4", Some(4))] {
        assert_logits_match(name, |options| {
            on_gpu(options);
            options.window = Some(256);
            options.parallel = 1;
            options.gpu_layers = gpu_layers;
        });
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn answers_are_the_same_to_the_bit_with_and_without_a_head() {
    for name in ["qwen35", "gemma4"] {
        let written = WithHead::of(name).write();
        let [first, second, _] = requests(40);
        let plain = load_on_gpu(&written.model, |options| options.quant = Some(Quant::Q8_0));
        let model = load_on_gpu(&written.model, |options| {
            written.apply(options);
            options.quant = Some(Quant::Q8_0);
        });
        let answers = [&first, &second].map(|request| model.generate(request.clone()).unwrap()).map(finish);
        assert!(answers.iter().any(|(_, summary)| summary.accepted_tokens > 0), "{name}");
        assert!(answers.iter().any(|(_, summary)| summary.accepted_tokens < summary.drafted_tokens), "{name}");
        assert!(answers.map(|(tokens, _)| tokens) == [first, second].map(|request| cold(&plain, request)), "{name}");
    }
}
