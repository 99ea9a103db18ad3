//! GPT-2, and `tallow run` on plain text. The tiny GPT-2 is also among the models that other modules go through.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;
use tallow::{Error, Model, Options, Quant, Speculation, Tokenizer};
use tallow_tests::command::{Outcome, run, tallow};
use tallow_tests::fixtures::{self, Case, Recipe};
use tallow_tests::gguf;
use tallow_tests::library::{TINY_TOLERANCE, answer, assert_matches, load, prompt, request};
use tempfile::TempDir;

const GPT2: &str = "openai-community/gpt2";
const GPT2_VOCABULARY: u32 = 50_257;
const GPT2_TOLERANCE: f32 = 0.02;

/// The rows in the tiny GPT-2's table of positions.
const TINY_POSITIONS: usize = 256;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn written(recipe: &Recipe) -> TempDir {
    let folder = TempDir::new().unwrap();
    recipe.write(folder.path(), 1);
    folder
}

#[test]
fn a_gguf_file_laid_out_as_llama_cpp_does_matches_transformers() {
    let recipe = Recipe::of("gpt2");
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("gpt2.gguf");
    gguf::write_gpt2(&recipe, &file);
    assert_matches(file, None, &[recipe.case], TINY_TOLERANCE);
}

#[test]
fn openais_tensor_names_and_stored_masks_match_transformers() {
    let mut recipe = Recipe::of("gpt2");
    recipe.renamed = vec![("transformer.", "")];
    recipe.shapes.insert("h.0.attn.bias".into(), vec![1, 1, TINY_POSITIONS, TINY_POSITIONS]);
    recipe.shapes.insert("h.0.attn.masked_bias".into(), vec![]);
    assert_matches(written(&recipe), Some(Quant::F32), &[recipe.case], TINY_TOLERANCE);
}

#[test]
fn the_settings_of_gpt_2s_relatives_match_transformers_and_are_not_lost_in_a_conversion() {
    let folder = fixtures::model("gpt2-unusual");
    assert_matches(&folder, Some(Quant::F32), &[Recipe::of("gpt2-unusual").case], TINY_TOLERANCE);
    let out = TempDir::new().unwrap();
    run(&["convert", text(&folder), text(&out.path().join("m.gguf"))], "").assert_failure(&["no keys"]);
}

#[test]
fn a_window_is_cut_to_the_learned_positions() {
    for speculation in [Speculation::Off, Speculation::Model(text(&fixtures::model("gpt2")).into())] {
        let model = load(fixtures::model("gpt2"), |options| {
            options.window = Some(2 * TINY_POSITIONS);
            options.speculation = speculation;
        });
        assert_eq!(model.plan().window, TINY_POSITIONS);

        let mut to_the_end = request(&prompt(0, TINY_POSITIONS - 20), 100);
        to_the_end.window = Some(4 * TINY_POSITIONS);
        assert_eq!(answer(&model, to_the_end).1.generated_tokens, 20);

        let error = model.generate(request(&prompt(0, TINY_POSITIONS + 1), 1)).err();
        assert!(matches!(error, Some(Error::PromptTooLong { window: TINY_POSITIONS, .. })), "{error:?}");
    }
}

#[test]
fn settings_that_promise_more_positions_than_were_learned_are_refused() {
    let mut recipe = Recipe::of("gpt2");
    recipe.config["n_positions"] = json!(TINY_POSITIONS + 1);
    let error = Model::load(text(written(&recipe).path()), Options::default()).unwrap_err();
    assert!(error.to_string().contains("wpe"), "{error}");
}

#[test]
fn it_cannot_draft_for_a_model_with_more_positions() {
    let mut options = Options::default();
    options.speculation = Speculation::Model(text(&fixtures::model("gpt2")).into());
    let error = Model::load(text(&fixtures::model("llama-1")), options).unwrap_err();
    assert!(error.to_string().contains("only 256 positions"), "{error}");
}

#[test]
fn cache_reuse_takes_only_the_exact_prefix() {
    let [start, removed, end] = [1, 2, 3].map(|seed| prompt(seed, 40));
    let whole = [&start[..], &removed, &end].concat();
    let shortened = [&start[..], &end].concat();
    let after_whole = |name| {
        let model = load(fixtures::model(name), |options| options.cache_reuse = 8);
        answer(&model, request(&whole, 1));
        answer(&model, request(&shortened, 4))
    };
    assert_eq!(after_whole("llama-1").1.cached_tokens, 79, "with RoPE, this prompt is shifted");

    let (tokens, summary) = after_whole("gpt2");
    assert_eq!(summary.cached_tokens, 40);
    assert!(tokens == answer(&load(fixtures::model("gpt2"), |_| {}), request(&shortened, 4)).0);
}

/// What `tallow run` prints, with greedy sampling.
fn run_greedily(model: &Path, arguments: &[&str], input: &str) -> Outcome {
    run(&[&["run", text(model), "--temp", "0", "-n", "8", "--quant", "f32"], arguments].concat(), input)
}

/// What the library continues exactly this text with, and the line break that `tallow run` ends on.
fn continuation(model: &Path, prompt: &str) -> String {
    let mut request = tallow::Request::text(prompt);
    request.sampling = tallow::Sampling::greedy();
    request.max_tokens = Some(8);
    let model = load(model, |options| options.quant = Some(Quant::F32));
    model.generate(request).unwrap().text().unwrap() + "\n"
}

#[test]
fn run_continues_plain_text_with_a_model_that_has_no_chat_template() {
    let folder = written(&Recipe::of("llama3"));
    let model = folder.path();
    std::fs::remove_file(model.join("tokenizer_config.json")).unwrap();
    assert_eq!(run_greedily(model, &["The tide"], "").success(), continuation(model, "The tide"));
    run_greedily(model, &["The tide", "--system", "Be brief."], "").assert_failure(&["no chat template", "--system"]);
}

#[test]
fn run_with_raw_leaves_out_the_chat_template_and_keeps_white_space() {
    let model = &fixtures::model("llama3");
    let raw = |arguments: &[&str], input| run_greedily(model, &[&["--raw"], arguments].concat(), input).success();
    assert_eq!(raw(&["The tide"], ""), continuation(model, "The tide"));
    assert_eq!(raw(&["The tide\n"], ""), continuation(model, "The tide\n"));
    assert_eq!(raw(&[], "\u{feff}The tide\r\n\r\n"), continuation(model, "The tide\n"));
    assert_eq!(raw(&["tide"], "The\n"), continuation(model, "The\ntide"));

    let as_chat = run_greedily(model, &["The tide"], "").success();
    assert_ne!(as_chat, continuation(model, "The tide"));
    assert_eq!(as_chat, raw(&["<|im_start|>user\nThe tide<|im_end|>\n<|im_start|>assistant\n"], ""));
    run_greedily(model, &["--raw", "The tide", "--system", "Be brief."], "").assert_failure(&["--raw", "--system"]);
}

/// One of the cases of `tests/oracles/gpt2.py`: "The tide", a count from one to five, and a whole window of text.
#[derive(Deserialize)]
struct Published {
    prompt: Vec<u32>,
    /// transformers' greedy continuation, of eight tokens.
    answer: String,
}

fn file_names(folder: &Path) -> Vec<String> {
    let mut names = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name()));
    names.sort();
    names.into_iter().map(|name| name.into_string().unwrap()).collect()
}

#[test]
#[ignore = "needs openai-community/gpt2 from the hub"]
fn gpt_2_is_downloaded_and_answers_on_the_quantized_kernels() {
    let home = TempDir::new().unwrap();
    let cache = home.path().join("hub");
    let ask = |prompt: &str, flags: &[&str]| {
        let mut command = tallow();
        command.env("HF_HUB_CACHE", &cache).env("TALLOW_HOME", home.path());
        Outcome::of(command.args(["run", GPT2, prompt, "--temp", "0", "-n", "8"]).args(flags), "")
    };
    let cases: Vec<Published> = fixtures::read("gpt2.json");

    // Counting leaves no near tie for rounding to tip. The second start reads the quantized copy of the first.
    for _ in 0..2 {
        let counted = ask("One, two, three, four, five,", &[]);
        assert!(counted.stderr.contains("quantized to Q8_0"), "{counted:?}");
        assert_eq!(counted.success(), format!("{}\n", cases[1].answer));
    }
    assert_eq!(ask("The tide", &["--quant", "f32"]).success(), format!("{}\n", cases[0].answer));

    // The repository also holds the same weights for PyTorch, TensorFlow, Flax, Rust and ONNX.
    let snapshots = cache.join("models--openai-community--gpt2/snapshots");
    let snapshot = snapshots.join(&file_names(&snapshots)[0]);
    let needed =
        ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    assert_eq!(file_names(&snapshot), needed);
}

#[test]
#[ignore = "needs openai-community/gpt2 from the hub"]
fn gpt_2_matches_transformers_from_safetensors() {
    assert_matches(GPT2, Some(Quant::F32), &fixtures::read::<Vec<Case>>("gpt2.json"), GPT2_TOLERANCE);
}

#[test]
#[ignore = "needs openai-community/gpt2 from the hub"]
fn gpt_2_matches_transformers_as_a_converted_gguf_file() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("gpt2.gguf");
    run(&["convert", GPT2, text(&file), "--quant", "f32"], "").success();
    assert_matches(&file, None, &fixtures::read::<Vec<Case>>("gpt2.json"), GPT2_TOLERANCE);

    let cases: Vec<Published> = fixtures::read("gpt2.json");
    let tokenizer = Tokenizer::load(text(&file), &Options::default()).unwrap();
    assert_eq!(tokenizer.tokenize("One, two, three, four, five,", true, true), cases[1].prompt);
    let folders = Tokenizer::load(GPT2, &Options::default()).unwrap();
    for id in 0..GPT2_VOCABULARY {
        let word = folders.detokenize(&[id]).unwrap();
        assert_eq!(tokenizer.detokenize(&[id]).unwrap(), word);
        let text = format!("{word} x{word}");
        assert_eq!(tokenizer.tokenize(&text, true, true), folders.tokenize(&text, true, true), "{text:?}");
    }
    assert_eq!(run_greedily(&file, &["The tide"], "").success(), format!("{}\n", cases[0].answer));
}
