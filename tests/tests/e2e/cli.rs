//! `run`, `tokenize` and `perplexity`, and how any subcommand fails.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;
use tallow::{Message, Request, Sampling};
use tallow_tests::command::{Outcome, run, tallow};
use tallow_tests::fixtures::{self, Case, Recipe};
use tallow_tests::library::load;
use tallow_tests::server::Server;
use tallow_tests::{SMOL, smol_or_copy};

const LICENCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../LICENSE-APACHE");

fn tiny() -> String {
    text(&fixtures::model("llama3")).to_owned()
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// A seeded answer of a random model, which any change to the prompt changes.
fn answer(args: &[&str], input: &str) -> String {
    run(&[&["run", &tiny(), "-t", "1", "-n", "24", "-l", "2-inf", "--seed", "1"], args].concat(), input).success()
}

#[test]
fn run_prints_the_librarys_answer_and_logs_the_quantization() {
    let mut request = Request::chat([Message::user("Hi")]);
    request.sampling = Sampling::greedy();
    request.max_tokens = Some(7);
    let expected = load(tiny(), |_| {}).generate(request).unwrap().text().unwrap();
    assert!(!expected.trim().is_empty());

    let outcome = run(&["run", &tiny(), "Hi", "--temp", "0", "-n", "7", "-t", "1"], "");
    assert!(outcome.stderr.contains("Q8_0"), "{outcome:?}");
    assert_eq!(outcome.success(), expected + "\n");
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct at any precision, from the hub or TALLOW_TEST_SMOLLM2"]
fn run_answers_a_question_with_smollm2() {
    let question = "What is the capital of Japan?";
    let outcome = run(&["run", &smol_or_copy(), question, "--temp", "0", "-n", "7", "-t", "1"], "");
    assert!(outcome.stderr.contains("Q8_0"), "{outcome:?}");
    assert_eq!(outcome.success(), "The capital of Japan is Tokyo.\n");
}

#[test]
fn a_prompt_is_the_same_from_arguments_a_pipe_or_a_file_with_bom_and_crlf() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("prompt.txt");
    fs::write(&file, "\u{feff}one\r\n\r\ntwo words\r\n").unwrap();
    let expected = answer(&["one\n\ntwo words"], "");
    assert_ne!(answer(&["one"], ""), expected);
    assert_ne!(answer(&["one\n\ntwo words", "--system", "Be brief."], ""), expected);
    assert_eq!(answer(&[], "\u{feff}one\r\n\r\ntwo words\r\n"), expected);
    assert_eq!(answer(&["two", "words"], "one\n"), expected);
    assert_eq!(answer(&["-f", text(&file)], ""), expected);
}

#[test]
fn a_template_file_with_bom_and_crlf_replaces_the_models() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("template.jinja");
    fs::write(&file, "\u{feff}Q: {{ messages[0].content }}\r\nA:").unwrap();
    let server = Server::start(tiny(), &["--chat-template-file", text(&file)]);
    let rendered = server.ok("/apply-template", &json!({"messages": [{"role": "user", "content": "Hi"}]}));
    assert_eq!(rendered["prompt"], "Q: Hi\nA:");
}

#[test]
fn a_closed_output_pipe_ends_a_command_quietly() {
    for command in [&["run", &tiny(), "Hi"][..], &["tokenize", &tiny()], &["plan", &tiny()]] {
        let (_, closed) = std::io::pipe().unwrap();
        let output = tallow().args(command).stdin(Stdio::null()).stdout(closed).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && !log.contains("error"), "{command:?}: {log}");
    }
}

#[cfg(unix)]
#[test]
fn ctrl_c_stops_an_answer() {
    use std::io::Read;
    let endless = ["run", &tiny(), "Hi", "-t", "1", "-c", "1000000", "-l", "2-inf", "-l", "0-inf"];
    let mut child = tallow().args(endless).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut answer = child.stdout.take().unwrap();
    answer.read_exact(&mut [0]).unwrap();
    std::process::Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    let mut rest = Vec::new();
    answer.read_to_end(&mut rest).unwrap();
    assert_eq!((child.wait().unwrap().code(), rest.last()), (Some(130), Some(&b'\n')));
}

fn ids(args: &[&str], input: &str) -> Vec<u32> {
    serde_json::from_str(&run(args, input).success()).unwrap()
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct at any precision, from the hub or TALLOW_TEST_SMOLLM2"]
fn tokenize_prints_the_ids_that_transformers_gives_for_smollm2() {
    let cases: Vec<Case> = fixtures::read("smollm2-135m.json");
    let code = "def fibonacci(n: int) -> int:\n    if n < 2:\n        return n\n    return";
    assert_eq!(ids(&["tokenize", &smol_or_copy()], code), cases[1].prompt);
}

#[test]
fn tokenize_prints_the_ids_that_transformers_gives() {
    assert_eq!(ids(&["tokenize", &tiny()], "the software,\n  with é"), [262, 291, 14, 201, 223, 315, 223, 130, 105]);
    assert_eq!(ids(&["tokenize", &tiny()], "<|im_end|>!"), [2, 3]);
    assert!(!ids(&["tokenize", &tiny(), "--no-parse-special"], "<|im_end|>").contains(&2));
    assert!(ids(&["tokenize", &tiny()], "").is_empty());
    Outcome::of(tallow().args(["tokenize", &tiny()]), b"\xff").assert_failure(&["UTF-8"]);
}

/// Chunks this short make any slip in which tokens are scored show. Each expected value is that of llama-perplexity
/// b9222, with `-c 32 --chunks 6 -fa off -ctk f32 -ctv f32`.
fn perplexity(model: &str) -> f64 {
    let flags = ["-c", "32", "--chunks", "6", "--quant", "f32", "-t", "1"];
    let output = run(&[&["perplexity", model, "-f", LICENCE], &flags[..]].concat(), "").success();
    output.split_whitespace().last().unwrap().parse().unwrap()
}

#[test]
fn perplexity_is_that_of_llama_perplexity() {
    let value = perplexity(&tiny());
    assert!((value / 502.85 - 1.0).abs() < 0.001, "{value}");
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM2-135M-Instruct from the hub"]
fn perplexity_of_smollm2_is_that_of_llama_perplexity() {
    let value = perplexity(SMOL);
    assert!((value / 23.3967 - 1.0).abs() < 0.005, "{value}");
}

#[test]
fn bad_arguments_are_named() {
    let model = &tiny();
    let long = "word ".repeat(50);
    for (args, words) in [
        (&["run", "/no/such/model.gguf", "Hi"][..], &["/no/such/model.gguf", "does not exist"][..]),
        (&["run", model], &["prompt is empty"]),
        (&["run", model, &long, "-c", "32"], &["tokens", "32"]),
        (&["run", model, "Hi", "--quant", "q9"], &["q9", "q4_k_m"]),
        (&["run", model, "Hi", "--top-p", "2"], &["top_p"]),
        (&["run", model, "-f", "/no/such/prompt"], &["/no/such/prompt"]),
        (&["perplexity", model, "-f", LICENCE, "-c", "8000"], &["LICENSE-APACHE", "16000"]),
        (&["plan", model, "--kv-memory", "lots"], &["lots", "64M"]),
        (&["plan", model, "--device", "abacus"], &["abacus", "candle-cpu"]),
        (&["serve", "-m", model, "--port", "0", "-c", "4096", "--kv-memory", "64K"], &["4096", "-c 256"]),
        (&["serve", "-m", model, "--port", "0", "-c", "1000000000"], &["memory", "-c "]),
        (&["serve", "-m", model, "--port", "0", "--mirostat", "2"], &["--mirostat"]),
        (&["serve", "-m", model, "--port", "0", "--slot-save-path", LICENCE], &["LICENSE-APACHE"]),
    ] {
        run(args, "").assert_failure(words);
    }
    assert_eq!([["serve", "-mv"], ["serve", "--nope"]].map(|args| run(&args, "").code), [Some(2); 2]);
}

#[test]
fn a_damaged_model_ends_each_command_with_one_message() {
    let folder = tempfile::tempdir().unwrap();
    let made = |name: &str, recipe: Recipe, shards| {
        let path = folder.path().join(name);
        fs::create_dir(&path).unwrap();
        recipe.write(&path, shards);
        path
    };
    let cut = made("cut", Recipe::of("llama-1"), 1);
    fs::File::options().write(true).open(cut.join("model.safetensors")).unwrap().set_len(20_000).unwrap();
    let gap = made("gap", Recipe::of("llama-1"), 2);
    fs::remove_file(gap.join("model-00002-of-00002.safetensors")).unwrap();
    let mut recipe = Recipe::of("llama-1");
    recipe.config["model_type"] = "abacus".into();
    let alien = made("alien", recipe, 1);
    for (model, words) in
        [(text(&cut), "cut short"), (text(&gap), "00002-of-00002"), (text(&alien), "abacus"), (LICENCE, "not a GGUF")]
    {
        for args in [&["run", model, "Hi"][..], &["plan", model], &["serve", "--port", "0", "-m", model]] {
            let outcome = run(args, "");
            outcome.assert_failure(&[words]);
            assert_eq!((outcome.stderr.matches(words).count(), outcome.stdout.as_str()), (1, ""), "{outcome:?}");
        }
    }
}

#[test]
fn a_port_in_use_fails_before_the_model_is_read() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    run(&["serve", "-m", "/no/such/model.gguf", "--port", &port], "").assert_failure(&[&port, "in use", "--port"]);
}

#[test]
fn a_llama_server_command_line_starts_as_it_is() {
    let line = "--ctx-size 0 -np 2 -n -1 -t -1 -b 2048 -ub 512 -fa on -ngl 99 -ctk q8_0 --jinja --metrics --no-mmap \
                --temp 0.5 --top-k 7 -s -1 -a mine,other --host 127.0.0.1";
    let mut server = Server::spawn(tallow().args(["serve", "-hf", &tiny()]).args(line.split(' ')));
    server.wait_until_loaded();
    assert!(server.logged("ignoring").ends_with(": -ub -fa --jinja --metrics"));
    let props = server.get("/props").json(200);
    assert_eq!((&props["total_slots"], &props["model_alias"]), (&json!(2), &json!("mine")));
    assert_eq!((&props["chat_template"], &props["eos_token"]), (&json!(fixtures::TEMPLATE), &json!("<|im_end|>")));
    let defaults = &props["default_generation_settings"];
    assert_eq!(defaults["n_ctx"], 8192);
    let shown = ["temperature", "top_k", "n_predict", "seed"].map(|name| defaults["params"][name].as_f64().unwrap());
    assert_eq!(shown, [0.5, 7.0, -1.0, -1.0]);
}

#[test]
fn doctor_reports_the_machine_and_fails_on_a_store_that_cannot_be_written() {
    let doctor = |name, value: &str| {
        tallow_tests::command::Outcome::of(tallow_tests::command::tallow().arg("doctor").env(name, value), "")
    };
    let report = doctor("TALLOW_ISA", "scalar").success();
    assert!(
        ["scalar, which is slow", "threads", "iB available", "huge pages", "GPU", "0 models"]
            .iter()
            .all(|words| report.contains(words)),
        "{report}"
    );
    let outcome = doctor("TALLOW_HOME", &format!("{}/config.json", tiny()));
    assert!(outcome.code == Some(1) && outcome.stdout.contains("cannot be written"), "{outcome:?}");
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&["completions", shell], "").success();
        assert!(script.contains("perplexity") && script.contains("api-key-file"), "{shell}");
    }
}
