//! Speculation changes no bit. Each comparison is of every logprob in the vocabulary.

use serde_json::{Value, json};
use tallow::{Format, Model, Options, Quant, Request, Speculation};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{VOCABULARY, answer, finish, load, prompt, request};
use tallow_tests::server::Server;

/// Greedy, seeded, and under a grammar. Few tokens have a chance, so the answers repeat themselves in part.
fn requests() -> [Request; 3] {
    [0, 1, 2].map(|kind| {
        let mut request = request(&prompt(kind, 70), 150);
        request.sampling.logit_bias = vec![(70, 9.0), (71, 7.0), (72, 6.0)];
        (request.sampling.temperature, request.sampling.seed) = (Some(kind.min(1) as f32), Some(kind));
        request.sampling.repeat_penalty = Some(1.05);
        request.format = (kind == 2).then(|| Format::Grammar("root ::= (\"0123456789012345\" [x-z])+".into()));
        request
    })
}

#[test]
fn answers_are_the_same_with_each_kind_alone_and_together() {
    for name in ["llama3", "gemma4", "qwen35", "kimi"] {
        let folder = fixtures::model(name);
        let with = |speculation| {
            load(&folder, |options| {
                (options.quant, options.speculation, options.batch_size) = (Some(Quant::F32), speculation, 20)
            })
        };
        let plain = with(Speculation::Off);
        let expected = requests().map(|request| answer(&plain, request).0);
        // At another precision, the model is a draft that is mostly right.
        for speculation in [Speculation::Ngram, Speculation::Model(folder.to_str().unwrap().into())] {
            let model = with(speculation.clone());
            let mut counts = (0, 0);
            let alone = requests().map(|request| answer(&model, request));
            let together = requests().map(|request| model.generate(request).unwrap()).map(finish);
            for ((tokens, summary), expected) in alone.iter().chain(&together).zip(expected.iter().cycle()) {
                assert!(tokens == expected, "{name} with {speculation:?}");
                counts = (counts.0 + summary.accepted_tokens, counts.1 + summary.drafted_tokens);
            }
            assert!(0 < counts.0 && counts.0 < counts.1, "{name} with {speculation:?}: {counts:?}");
        }
    }
}

#[test]
fn the_server_drafts_by_default_only_where_there_is_batch_invariance() {
    let drafted = |flags: &[&str]| {
        let server = Server::start(fixtures::model("llama-1"), flags);
        let request = json!({"prompt": prompt(1, 9), "n_predict": 40, "logit_bias": [[70, 100]]});
        server.ok("/completion", &request)["timings"]["draft_n"].as_u64().unwrap()
    };
    assert!(drafted(&[]) > 0);
    assert_eq!(drafted(&["--spec-type", "none"]), 0);
    assert_eq!(drafted(&["--device", "candle-cpu"]), 0);
    assert!(drafted(&["--device", "candle-cpu", "--spec-type", "ngram"]) > 0);
}

#[test]
fn a_draft_models_cache_follows_a_prefix_hit_and_a_shift() {
    let model = fixtures::model("llama-1");
    // At Q8_0 it is its own draft, and mostly right if it has the same cache.
    let server = Server::start(
        &model,
        &["-md", model.to_str().unwrap(), "--cache-reuse", "4", "--ignore-eos", "--quant", "f32", "--temp", "0"],
    );
    let long = prompt(1, 200);
    let mut cached = Vec::new();
    for tokens in [&long[..], &long[..150], &long[40..150]] {
        let timings = &server.ok("/completion", &json!({"prompt": tokens, "n_predict": 60, "id_slot": 0}))["timings"];
        assert!(timings["draft_n_accepted"].as_u64() > Some(35), "{timings}");
        cached.push(timings["cache_n"].clone());
    }
    assert_eq!(cached, [0, 149, 109]);
}

#[test]
fn a_draft_model_of_another_family_is_refused() {
    // The same llama, but its ordinary tokens have their ids in reverse.
    let reversed = tempfile::tempdir().unwrap();
    Recipe::of("llama3").write(reversed.path(), 1);
    let mut tokenizer: Value = fixtures::read("tiny/tokenizer.json");
    for id in tokenizer["model"]["vocab"].as_object_mut().unwrap().values_mut().skip(3) {
        *id = json!(VOCABULARY as u64 + 2 - id.as_u64().unwrap());
    }
    std::fs::write(reversed.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();

    let main = fixtures::model("llama3");
    for (draft, words) in [(reversed.path(), "another vocabulary"), (&fixtures::model("qwen35"), "kinds of layer")] {
        let mut options = Options::default();
        options.speculation = Speculation::Model(draft.to_str().unwrap().into());
        let error = Model::load(main.to_str().unwrap(), options).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
