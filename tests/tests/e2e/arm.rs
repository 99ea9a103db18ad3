//! An ARM build gives this machine's bits. `TALLOW_TEST_ARM` is the binary that `.ci/cross arm` builds, which QEMU runs.

use std::path::Path;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tallow_tests::command::tallow;
use tallow_tests::fixtures;
use tallow_tests::library::{VOCABULARY, prompt};
use tallow_tests::server::Server;
use tallow_tests::shapes::{Qwen3, TINY_QWEN3_MOE};

/// A processor of QEMU's for each level, and the instruction set that Tallow must choose on it.
const LEVELS: [(&str, &str); 3] = [("cortex-a72", "neon"), ("neoverse-n1", "dotprod"), ("max", "i8mm")];

/// The ARM binary on one of QEMU's processors, in the same environment as the native one.
fn emulated(processor: &str) -> Command {
    let mut command = Command::new("qemu-aarch64");
    for (name, value) in tallow().get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.args(["-L", "/usr/aarch64-linux-gnu", "-cpu", processor]);
    command.arg(std::env::var("TALLOW_TEST_ARM").expect("TALLOW_TEST_ARM"));
    command
}

/// Every logprob of a few sampled tokens, after a prompt that is long enough for the kernels of prefill.
fn logprobs(mut tallow: Command, model: &Path, flags: &[&str], prompt: &Value) -> Value {
    let mut server = Server::spawn(tallow.args(["serve", "-t", "2", "-c", "256", "-m"]).arg(model).args(flags));
    server.wait_until_loaded();
    let request = json!({"prompt": prompt, "n_predict": 3, "n_probs": VOCABULARY, "seed": 1, "ignore_eos": true});
    let logprobs = server.post("/completion", &request).json(200)["completion_probabilities"].take();
    assert_eq!(logprobs[2]["top_logprobs"].as_array().map(Vec::len), Some(VOCABULARY));
    logprobs
}

#[test]
#[ignore = "needs TALLOW_TEST_ARM"]
fn arm_gives_the_same_logprobs_to_the_bit_at_every_level() {
    let k_quants = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    Qwen3 { layers: 2, ..TINY_QWEN3_MOE }.write(k_quants.path());
    let tokens = json!(prompt(1, 29));
    let picture = STANDARD.encode(std::fs::read(fixtures::path("pictures/word.png")).unwrap());
    let with_picture = json!({"prompt_string": "What is <__media__>?", "multimodal_data": [picture]});
    let cases: [(&Path, &[&str], &Value); 5] = [
        (k_quants.path(), &[], &tokens),
        (&fixtures::model("llama3"), &["--quant", "q8_0", "-ctk", "q8_0", "-ctv", "q8_0"], &tokens),
        (&fixtures::model("gemma4"), &["--quant", "f16"], &tokens),
        (&fixtures::model("qwen3-next"), &["--quant", "q4_0"], &tokens),
        (&fixtures::model("idefics3"), &["--image-max-tokens", "9"], &with_picture),
    ];
    for (model, flags, prompt) in cases {
        let native = &logprobs(tallow(), model, flags, prompt);
        std::thread::scope(|scope| {
            for (processor, _) in LEVELS {
                let on_arm = move || logprobs(emulated(processor), model, flags, prompt);
                scope.spawn(move || assert!(on_arm() == *native, "{model:?} on {processor}"));
            }
        });
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_ARM"]
fn arm_chooses_the_fastest_instructions_that_its_processor_has() {
    for (processor, expected) in LEVELS {
        let report = String::from_utf8(emulated(processor).arg("doctor").output().unwrap().stdout).unwrap();
        assert!(report.contains(&format!("instruction set  {expected}\n")), "{processor}: {report}");
    }
}
