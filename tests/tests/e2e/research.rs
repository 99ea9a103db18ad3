//! What the library offers researchers: whole rows, their own logits processor, and the ways to load a model.

use std::sync::{Arc, Mutex};

use tallow::{Device, Error, Event, Finish, LogitsProcessor, Model, Options, Quant, Request, Row, Rows, Speculation};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{TINY_TOLERANCE, VOCABULARY, answer, load, prompt, request};

fn with_rows(mut request: Request, positions: impl IntoIterator<Item = usize>) -> Request {
    let mut rows = Rows::at(positions);
    rows.hidden = true;
    request.rows = Some(rows);
    request
}

fn rows(model: &Model, request: Request) -> Vec<Row> {
    let events = model.generate(request).unwrap().map(Result::unwrap);
    let only_rows = events.filter_map(|event| match event {
        Event::Row(row) => Some(row),
        Event::Scored(token) => panic!("nobody asked to score {token:?}"),
        _ => None,
    });
    only_rows.collect()
}

/// The logits are held to transformers', and the hidden states to being what the output matrix makes those logits of.
fn assert_rows_are_the_models(place: impl Fn(&mut Options)) {
    let recipe = Recipe::of("llama3");
    let tensors = recipe.tensors();
    let (shape, values) = tensors.get("lm_head.weight").unwrap_or(&tensors["model.embed_tokens.weight"]);
    let output = Vec::from_iter(values.chunks(shape[1]));
    let model = load(fixtures::model("llama3"), |options| {
        options.quant = Some(Quant::F32);
        options.batch_size = 75;
        options.window = Some(512);
        place(options);
    });
    let case = &recipe.case;
    let last = case.prompt.len() - 1;
    let scored = case.scored.iter().map(|(index, top)| (index - 1, top));
    let expected = Vec::from_iter(scored.chain([(last, &case.generated[0])]));
    // With no token to generate, the last row is computed for its own sake.
    let asked = with_rows(request(&case.prompt, 0), expected.iter().rev().map(|(position, _)| *position));
    let found = rows(&model, asked);
    assert_eq!(found.len(), expected.len());
    for (row, (position, top)) in found.iter().zip(expected) {
        assert_eq!((row.position, row.logits.len()), (position, VOCABULARY));
        let log_sum = row.logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        for &(id, logprob) in top {
            assert!((row.logits[id as usize] - log_sum - logprob).abs() < TINY_TOLERANCE, "at {position}");
        }
        assert_eq!(row.hidden.len(), output[0].len());
        for (weights, logit) in output.iter().zip(&row.logits) {
            let product: f32 = weights.iter().zip(&row.hidden).map(|(weight, value)| weight * value).sum();
            assert!((product - logit).abs() < TINY_TOLERANCE, "{product} is not {logit}");
        }
    }
}

#[test]
fn rows_have_the_logits_of_transformers_and_the_hidden_states_behind_them() {
    for device in [Device::Cpu, Device::CandleCpu] {
        assert_rows_are_the_models(|options| options.device = device);
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn rows_come_from_cuda_too() {
    assert_rows_are_the_models(crate::cuda::on_gpu);
}

#[test]
fn in_every_family_a_row_has_the_same_bits_from_decode_and_from_prefill() {
    for name in fixtures::names() {
        let model = load(fixtures::model(name), |options| options.window = Some(64));
        let prompt = prompt(1, 20);
        let positions = [3, 19, 22, 27, 28, 500];
        let decoded = rows(&model, with_rows(request(&prompt, 9), positions));
        assert_eq!(Vec::from_iter(decoded.iter().map(|row| row.position)), positions[..4], "{name}");
        let generated = answer(&model, request(&prompt, 8)).0;
        let whole = Vec::from_iter(prompt.iter().copied().chain(generated.iter().map(|token| token.id)));
        assert!(rows(&model, with_rows(request(&whole, 0), positions)) == decoded, "{name}");
    }
}

#[test]
fn a_logits_processor_sees_each_token_once_and_leaves_the_logprobs_alone() {
    let model = load(fixtures::model("llama3"), |options| options.speculation = Speculation::Ngram);
    // The answer repeats the prompt, which n-grams would draft.
    let cycle = Vec::from_iter((0..40).map(|index| 10 + index % 5));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = Arc::clone(&seen);
    let mut forced = request(&cycle[..30], 10);
    forced.logits_processor = Some(LogitsProcessor::new(move |context, logits| {
        noted.lock().unwrap().push((context.prompt_len, context.tokens.to_vec()));
        logits.fill(f32::NEG_INFINITY);
        logits[10 + context.tokens.len() % 5] = 0.0;
    }));
    let generated = answer(&model, forced).0;
    assert_eq!(*seen.lock().unwrap(), Vec::from_iter((30..40).map(|len| (30, cycle[..len].to_vec()))));

    let mut scoring = request(&cycle, 0);
    scoring.score_from = Some(30);
    let scored = answer(&model, scoring).0;
    assert!(
        generated
            .iter()
            .map(|token| (token.id, token.logprob))
            .eq(scored.iter().map(|token| (token.id, token.logprob)))
    );
}

#[test]
fn a_faulty_logits_processor_fails_only_its_own_request() {
    let model = load(fixtures::model("llama3"), |_| {});
    let plain = request(&prompt(1, 10), 40);
    let alone = answer(&model, plain.clone()).0;
    for (processor, words) in [
        (LogitsProcessor::new(|_, _| panic!("on purpose")), "panicked"),
        (LogitsProcessor::new(|_, logits| logits[7] = f32::NAN), "NaN"),
        (LogitsProcessor::new(|_, logits| logits.fill(f32::NEG_INFINITY)), "every token"),
    ] {
        let mut faulty = plain.clone();
        faulty.logits_processor = Some(processor);
        let [neighbour, faulty] = [plain.clone(), faulty].map(|request| model.generate(request).unwrap());
        assert!(matches!(faulty.text(), Err(Error::Invalid(cause)) if cause.contains(words)));
        assert!(tallow_tests::library::finish(neighbour).0 == alone);
    }
}

#[test]
fn a_grammar_does_not_bring_back_a_token_that_the_processor_banned() {
    let model = load(fixtures::model("llama3"), |_| {});
    let letter = model.tokenizer().tokenize("x", false, false)[0] as usize;
    let mut digits = request(&prompt(1, 10), 2);
    digits.format = Some(tallow::Format::Regex("[0-9]+".into()));
    digits.logits_processor = Some(LogitsProcessor::new(move |_, logits| {
        logits.fill(f32::NEG_INFINITY);
        logits[letter] = 0.0;
    }));
    let answered = model.generate(digits).unwrap().text();
    assert!(matches!(&answered, Err(Error::Invalid(cause)) if cause.contains("grammar")), "{answered:?}");
}

#[test]
fn a_summary_tells_a_full_window_from_the_token_limit() {
    let model = load(fixtures::model("llama3"), |options| options.window = Some(32));
    for (prompt_len, limit, window_full) in
        [(20, 11, false), (20, 12, false), (20, 13, true), (32, 1, true), (32, 0, false)]
    {
        let summary = answer(&model, request(&prompt(1, prompt_len), limit)).1;
        assert_eq!((summary.finish, summary.window_full), (Finish::Length, window_full), "{prompt_len} and {limit}");
    }
}

#[tokio::test]
async fn a_path_is_opened_off_the_runtime_and_is_never_a_hub_name() {
    let loading = Model::open_async(fixtures::model("llama3"), Options::default());
    let mut loading = std::pin::pin!(loading);
    // A load that blocked would be ready the first time that it is polled.
    assert!(futures_util::FutureExt::now_or_never(&mut loading).is_none());
    assert_eq!(loading.await.unwrap().info().architecture, "llama");
    let refused = Model::open("owner/name", Options::default());
    assert!(matches!(refused, Err(Error::NotFound(cause)) if cause.starts_with("owner/name does not exist")));
}

#[cfg(target_os = "linux")]
#[test]
fn a_path_need_not_be_utf8() {
    use std::os::unix::ffi::OsStrExt;

    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    std::fs::create_dir(&folder).unwrap();
    Recipe::of("llama-1").write(&folder, 1);
    assert_eq!(Model::open(folder, Options::default()).unwrap().info().layers, 1);
}
