//! `tallow convert`. `tests/oracles/converted.py` has llama.cpp read the same files.

use std::path::Path;

use serde_json::{Value, json};
use tallow::{Options, Tokenizer};
use tallow_tests::command::{Outcome, run};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, load, request};
use tallow_tests::{smol_or_copy, with};

/// GGUF has no keys for some settings of these.
const NOT_CONVERTED: [&str; 2] = ["qwen2-sliding", "gpt2-unusual"];

fn convert(model: impl AsRef<Path>, out: &Path, quant: &str) -> Outcome {
    run(&["convert", model.as_ref().to_str().unwrap(), out.to_str().unwrap(), "--quant", quant], "")
}

#[test]
fn each_converted_model_matches_transformers() {
    // With this set, the files stay for the oracle.
    let scratch = tempfile::tempdir().unwrap();
    let kept = std::env::var_os("TALLOW_TEST_CONVERTED");
    let folder = kept.as_ref().map_or(scratch.path(), Path::new);
    for name in fixtures::names()
        .filter(|name| !NOT_CONVERTED.contains(name))
        .chain(["idefics3"])
        .chain(fixtures::ANY_SIZE_NAMES)
    {
        let out = folder.join(format!("{name}.gguf"));
        let projector = convert(fixtures::model(name), &out, "f32")
            .success()
            .lines()
            .find(|file| file.contains("mmproj-"))
            .map(Into::into);
        let distance = Recipe::of(name).distance(&load(&out, |options| options.projector = projector)).0;
        // Scaling a picture rounds a few pixels otherwise than in transformers.
        let tolerance = if fixtures::ANY_SIZE_NAMES.contains(&name) { 0.02 } else { 0.005 };
        assert!(distance < tolerance, "{name} is {distance} away");
    }
}

#[test]
fn gemma_3_sees_the_same_from_its_projector_file() {
    let mut recipe = Recipe::of("gemma3-vision");
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let out = folder.path().join("m.gguf");
    convert(fixtures::model("gemma3-vision"), &out, "f32").assert_failure(&["no keys", "scaling"]);
    // GGUF takes this to be a head's width.
    recipe.config["text_config"]["query_pre_attn_scalar"] = 32.into();
    std::fs::create_dir(&model).unwrap();
    recipe.write(&model, 1);
    convert(&model, &out, "f32").success();
    let converted = load(&out, |options| options.projector = Some(folder.path().join("mmproj-m.gguf")));
    let original = load(&model, |options| options.quant = Some(tallow::Quant::F32));
    assert!(answer(&converted, recipe.request()).0 == answer(&original, recipe.request()).0);
}

#[track_caller]
fn assert_same_tokens(converted: &Path, original: &str) {
    let [ours, theirs] =
        [converted.to_str().unwrap(), original].map(|model| Tokenizer::load(model, &Options::default()).unwrap());
    let text = include_str!("../../../LICENSE-APACHE").to_owned() + "<|im_end|> 12345 ünï 🦙";
    assert_eq!(ours.tokenize(&text, true, true), theirs.tokenize(&text, true, true));
}

#[test]
fn a_converted_model_has_its_tokenizer_template_and_answer() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("m.gguf");
    let original = fixtures::model("llama3");
    convert(&original, &out, "q8_0").success();
    assert_same_tokens(&out, original.to_str().unwrap());
    let [ours, theirs] = [out, original]
        .map(|model| run(&["run", model.to_str().unwrap(), "Hi", "--temp", "0", "-n", "16"], "").success());
    assert_eq!(ours, theirs);
    assert!(!ours.trim().is_empty());
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct at any precision, from the hub or TALLOW_TEST_SMOLLM2"]
fn a_converted_real_model_has_its_tokenizer_template_and_answer() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("smol.gguf");
    convert(smol_or_copy(), &out, "f16").success();
    assert_same_tokens(&out, &smol_or_copy());
    let line = ["run", out.to_str().unwrap(), "What is the capital of Japan?", "--temp", "0", "-n", "16"];
    assert_eq!(run(&line, "").success(), "The capital of Japan is Tokyo.\n");
}

#[test]
fn a_quantized_file_gives_the_bits_of_quantizing_on_load() {
    let model = fixtures::model("qwen3-moe");
    let folder = tempfile::tempdir().unwrap();
    convert(&model, &folder.path().join("m.gguf"), "q8_0").success();
    let [file, on_load] =
        [folder.path().join("m.gguf"), model].map(|model| answer(&load(model, |_| {}), request(&[5, 6, 7], 4)).0);
    assert!(file == on_load);
}

#[test]
fn what_gguf_cannot_say_is_refused_and_leaves_the_folder_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("m.gguf");
    std::fs::write(&out, "before").unwrap();
    convert(fixtures::model("qwen2-sliding"), &out, "f32").assert_failure(&["no keys", "sliding"]);
    assert_eq!(
        (folder.path().read_dir().unwrap().count(), std::fs::read_to_string(&out).unwrap()),
        (1, "before".into())
    );
    convert(fixtures::model("llama-1"), &folder.path().join("absent/m.gguf"), "f32").assert_failure(&["absent"]);
}

#[test]
fn a_second_start_reads_the_kept_copy_and_a_damaged_one_is_made_again() {
    // No copy is kept of a model with fewer than 2^25 weights.
    let mut recipe = Recipe::of("llama-1");
    recipe.resize([(64, 1024), (96, 11264), (32, 512)]);
    let sizes = json!({"hidden_size": 1024, "intermediate_size": 11264, "head_dim": 256});
    recipe.config = with(&recipe.config, sizes);
    let model = tempfile::tempdir().unwrap();
    recipe.write(model.path(), 1);

    let folder = tempfile::tempdir().unwrap();
    let ask = |copies: Option<&Path>| {
        answer(&load(&model, |options| options.quantized_copies = copies.map(Into::into)), request(&[5, 6, 7], 2)).0
    };
    let plain = ask(None);
    let first = ask(Some(folder.path()));
    let copy = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let file = std::fs::File::options().write(true).open(&copy).unwrap();
    let made = copy.metadata().unwrap();
    assert!(first == plain && ask(Some(folder.path())) == plain);
    assert_eq!(copy.metadata().unwrap().modified().unwrap(), made.modified().unwrap());
    // With zeros for its later weights, the answer shows that it is read.
    file.set_len(made.len() / 2).and_then(|()| file.set_len(made.len())).unwrap();
    assert!(ask(Some(folder.path())) != plain);
    file.set_len(made.len() / 2).unwrap();
    assert!(ask(Some(folder.path())) == plain);
}

#[test]
fn a_tokenizer_that_merges_characters_converts() {
    let text = "ab  abc\n\nbc é<|im_end|> cab";
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = ["▁", "a", "b", "c", "\n", "bc", "ab", "▁ab", "▁▁", "\n\n"].map(String::from);
    let tokens =
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"].map(String::from).into_iter().chain(bytes).chain(pieces);
    let model = json!({
        "type": "BPE", "byte_fallback": true, "vocab": serde_json::Map::from_iter(tokens.zip((0..).map(Into::<Value>::into))),
        "merges": [["b", "c"], ["a", "b"], ["▁", "ab"], ["▁", "▁"], ["\n", "\n"]],
    });
    let tokenizer = json!({
        "model": model, "added_tokens": fixtures::read::<Value>("tiny/tokenizer.json")["added_tokens"],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]},
    });
    for name in ["gemma3", "gemma4"] {
        let folder = tempfile::tempdir().unwrap();
        let out = folder.path().join("m.gguf");
        Recipe::of(name).write(folder.path(), 1);
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
        convert(folder.path(), &out, "f32").success();
        let converted = Tokenizer::load(out.to_str().unwrap(), &Options::default()).unwrap();
        let expected = [265, 267, 260, 264, 268, 264, 259, 3 + 0xc3, 3 + 0xa9, 2, 259, 262, 265];
        assert_eq!(converted.tokenize(text, false, true), expected, "{name}");
    }
}
