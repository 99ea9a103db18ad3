//! GPUs that are missing, faulty or lost. The emulator stands in for each.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use serde_json::json;
use tallow_tests::command::{Outcome, run};
use tallow_tests::fixtures;
use tallow_tests::server::Server;
use tempfile::TempDir;

/// A script that runs the emulator with a fault.
fn emulator_with(fault: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("emulator");
    let emulator = super::emulator().expect("only the emulator can be given a fault");
    std::fs::write(&script, format!("#!/bin/sh\nexec {emulator:?} forward {fault}\n")).unwrap();
    std::fs::set_permissions(&script, std::fs::Permissions::from_mode(0o755)).unwrap();
    (folder, script)
}

/// The place of the first line in one of the kernels' files that has this text.
fn line_of(file: &str, source: &str, text: &str) -> String {
    format!("{file}:{}", 1 + source.lines().position(|line| line.contains(text)).unwrap())
}

/// A barrier without which matmuls are wrong.
fn matmul_barrier() -> String {
    line_of("matmul.cu", include_str!("../../../../kernels/cuda/matmul.cu"), "__syncthreads")
}

/// A greedy answer, with the log.
fn answer_with(fault: &str, flags: &[&str]) -> Outcome {
    let (_folder, emulator) = emulator_with(fault);
    let model = fixtures::model("llama3");
    let line = ["run", "-v", model.to_str().unwrap(), "Hi", "-n", "4", "--temp", "0", "--quant", "f32", "-c", "64"];
    run(&[&line[..], &["--device", "cuda", "--cuda-emulator", emulator.to_str().unwrap()], flags].concat(), "")
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA to name the emulator"]
fn a_faulty_kernel_or_capture_is_named_and_avoided() {
    let sound = answer_with("", &[]);
    assert!(!sound.stderr.contains("WARN") && !sound.stderr.contains("warning"), "{sound:?}");
    let expected = sound.success();
    for (fault, flags, said) in [
        (matmul_barrier(), &[][..], "The plain path runs instead"),
        (matmul_barrier(), &["-ngl", "2"], "runs on the CPU instead"),
        ("capture".to_owned(), &[], "a CUDA graph cannot be captured"),
    ] {
        let outcome = answer_with(&fault, flags);
        assert!(outcome.stderr.contains(said), "{outcome:?}");
        assert_eq!(outcome.stderr.contains("differs from the CPU's"), fault != "capture", "{outcome:?}");
        assert_eq!(outcome.success(), expected);
    }
    // A stray access ends the emulator, as it would spoil a GPU.
    let stray = line_of("embed.cu", include_str!("../../../../kernels/cuda/embed.cu"), "WITHIN");
    answer_with(&stray, &[]).assert_failure(&["GPU is lost", "--kernel matmul=candle"]);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA to name the emulator, and a long run"]
fn doctor_runs_the_same_check() {
    let doctor = |fault: &str| {
        let (_folder, emulator) = emulator_with(fault);
        run(&["doctor", "--cuda-emulator", emulator.to_str().unwrap()], "")
    };
    assert!(doctor("").success().contains("all agree with the CPU's"));
    let outcome = doctor(&matmul_barrier());
    outcome.assert_failure(&["the GPU has faults"]);
    assert!(outcome.stdout.contains("Q4_K matmul differs from the CPU's"), "{outcome:?}");
}

#[test]
fn a_lost_device_fails_its_requests_and_turns_health_to_503() {
    // An emulator that ends at once.
    let server = Server::start(fixtures::model("llama-1"), &["--device", "candle-cpu", "--cuda-emulator", "true"]);
    assert!(server.post("/completion", &json!({"prompt": "Hi"})).json(500).to_string().contains("GPU is lost"));
    assert!(server.get("/health").json(503).to_string().contains("GPU is lost"));
}

#[test]
fn a_gpu_that_cannot_be_had_is_named_with_the_way_out() {
    let model = fixtures::model("llama-1");
    run(&["run", model.to_str().unwrap(), "Hi", "--device", "cuda:99"], "")
        .assert_failure(&["cuda:99", "--device cpu"]);
}
