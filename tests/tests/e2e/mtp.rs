//! Heads for multi-token prediction. A wrong head would leave every answer right, so these look at the head itself too.

use std::path::Path;

use tallow::{Device, Error, Model, Options, Plan, Quant, Request, Speculation};
use tallow_tests::fixtures::{self, Recipe, Tensor};
use tallow_tests::heads::{self, HeadWatcher, WithHead};
use tallow_tests::library::{VOCABULARY, answer, fingerprint, finish, load, prompt, request};

const TOLERANCE: f32 = 0.02;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// `set` chooses the device.
pub(crate) fn assert_logits_match(name: &str, set: impl FnOnce(&mut Options)) {
    let fixture = WithHead::of(name);
    let written = fixture.write();
    let watcher = HeadWatcher::default();
    let model = load(&written.model, |options| {
        written.apply(options);
        watcher.attach(options);
        // The prompt takes several steps.
        options.batch_size = 40;
        set(options);
    });
    let (cold, _) = fixture.drafts(&model, &watcher);
    let distance = fixture.distance(&cold);
    println!("{name}: {distance}");
    assert!(distance < TOLERANCE, "{name}: {distance}");

    let (again, summary) = fixture.drafts(&model, &watcher);
    assert!(summary.cached_tokens > 50, "{name}");
    assert!(again == cold, "{name}: the head's logits changed with a prefix hit");
}

#[test]
fn a_heads_logits_are_its_oracles_cold_and_from_the_cache() {
    heads::NAMES.into_iter().for_each(|name| assert_logits_match(name, |_| ()));
}

#[test]
fn a_converted_head_has_the_same_logits() {
    for name in heads::NAMES {
        let fixture = WithHead::of(name);
        let mut written = fixture.write();
        let mut options = Options::default();
        options.quant = Some(Quant::F32);
        for folder in std::iter::once(&mut written.model).chain(&mut written.drafter) {
            let file = folder.with_extension("gguf");
            tallow::convert(text(folder), &file, &options, |_, _, _| ()).unwrap();
            *folder = file;
        }
        let watcher = HeadWatcher::default();
        let model = load(&written.model, |options| {
            written.apply(options);
            watcher.attach(options);
        });
        let distance = fixture.distance(&fixture.drafts(&model, &watcher).0);
        assert!(distance < TOLERANCE, "{name}: {distance}");
    }
}

/// Few tokens have a chance, so that even a random head is often right. The last two share their prompt, which ends
/// where a page does.
pub(crate) fn requests(max_tokens: usize) -> [Request; 3] {
    [0, 1, 1].map(|kind| {
        let mut request = request(&prompt(kind, 64), max_tokens);
        request.sampling.logit_bias = vec![(70, 104.0), (71, 100.0)];
        request.sampling.temperature = Some(2.0);
        request.sampling.seed = Some(kind);
        request
    })
}

#[test]
fn answers_are_the_same_to_the_bit_with_and_without_a_head() {
    for name in heads::NAMES {
        let written = WithHead::of(name).write();
        for quant in [Quant::F32, Quant::Q8_0] {
            let plain = load(&written.model, |options| options.quant = Some(quant));
            let expected = requests(60).map(|request| answer(&plain, request).0);
            let model = load(&written.model, |options| {
                written.apply(options);
                options.quant = Some(quant);
            });
            let together = requests(60).map(|request| model.generate(request).unwrap()).map(finish);
            let alone = requests(60).map(|request| answer(&model, request));
            let all = || together.iter().chain(&alone);
            assert!(all().zip(expected.iter().cycle()).all(|((tokens, _), expected)| tokens == expected), "{name}");
            let accepted: usize = all().map(|(_, summary)| summary.accepted_tokens).sum();
            let drafted: usize = all().map(|(_, summary)| summary.drafted_tokens).sum();
            assert!(0 < accepted && accepted < drafted, "{name}: {accepted} of {drafted}");
        }
    }
}

#[test]
fn a_hybrid_model_computes_no_accepted_guess_again() {
    let written = WithHead::of("qwen35").write();
    let model = load(&written.model, |options| written.apply(options));
    let [request, ..] = requests(100);
    let (_, summary) = answer(&model, request);
    assert!(summary.accepted_tokens + 3 < summary.drafted_tokens);
    assert_eq!(model.snapshot().prompt_tokens, summary.prompt_tokens as u64);
}

/// A matrix with the values that `inner` gives, and zeros elsewhere.
fn padded(rows: usize, cols: usize, inner: impl Fn(usize, usize) -> Option<f32>) -> Tensor {
    (vec![rows, cols], (0..rows * cols).map(|at| inner(at / cols, at % cols).unwrap_or(0.0)).collect())
}

/// Makes layers add next to nothing, so that the next token is a random function of the last. The head gets the same
/// function.
fn predictable(name: &str) -> WithHead {
    const WIDTH: usize = 64;
    let mut fixture = WithHead::of(name);
    let model = &mut fixture.model;
    model.config["tie_word_embeddings"] = false.into();
    model.shapes.insert("lm_head.weight".into(), vec![VOCABULARY, WIDTH]);
    let own = model.tensors();
    let (_, output) = &own["lm_head.weight"];
    let norm = &own["model.norm.weight"];
    let takes_embedding = |rows| padded(rows, 2 * WIDTH, |row, col| (row == col && row < WIDTH).then_some(1.0));
    let damp = |recipe: &mut Recipe, ends: &[&str]| {
        recipe.changes.extend(ends.iter().map(|end| (format!("{end}.weight"), 0.001, 0.0)));
    };
    let Some(drafter) = &mut fixture.drafter else {
        damp(model, &["o_proj", "out_proj", "down_proj"]);
        model.replaced.insert("mtp.fc.weight".into(), takes_embedding(WIDTH));
        model.replaced.insert("mtp.pre_fc_norm_embedding.weight".into(), (vec![WIDTH], vec![0.0; WIDTH]));
        model.replaced.insert("mtp.norm.weight".into(), norm.clone());
        return fixture;
    };
    let after_blocks = ["post_attention_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm"];
    damp(model, &after_blocks);
    damp(drafter, &after_blocks);
    let width = drafter.shapes["model.norm.weight"][0];
    let table = padded(VOCABULARY, width, |row, col| (col < WIDTH).then(|| output[row * WIDTH + col]));
    drafter.replaced.insert("pre_projection.weight".into(), takes_embedding(width));
    drafter.replaced.insert("model.embed_tokens.weight".into(), table);
    drafter
        .replaced
        .insert("model.norm.weight".into(), (vec![width], padded(1, width, |_, col| norm.1.get(col).copied()).1));
    fixture
}

#[test]
fn most_guesses_of_a_predictable_model_are_accepted_also_after_a_prefix_hit() {
    for name in ["qwen35", "gemma4"] {
        let written = predictable(name).write();
        let model = load(&written.model, |options| written.apply(options));
        for is_cached in [false, true] {
            let (tokens, summary) = answer(&model, request(&prompt(3, 100), 60));
            assert!(tokens.windows(2).filter(|pair| pair[0].id != pair[1].id).count() > 50, "{name} only repeats");
            assert_eq!(summary.cached_tokens > 50, is_cached, "{name}");
            let [accepted, drafted] = [summary.accepted_tokens, summary.drafted_tokens];
            println!("{name}: {accepted} of {drafted}");
            assert!(drafted > 30 && accepted * 10 >= drafted * 8, "{name}: {accepted} of {drafted}");
        }
    }
}

#[test]
fn a_slot_is_the_same_file_with_and_without_a_head() {
    let written = WithHead::of("qwen35").write();
    let with = load(&written.model, |options| written.apply(options));
    let without = load(&written.model, |options| options.quant = Some(Quant::F32));
    assert_eq!(fingerprint(&with), fingerprint(&without));
    let mut first = request(&prompt(5, 70), 9);
    first.slot = Some(0);
    let file = written.model.with_file_name("slot");
    let saved = [&with, &without].map(|model| {
        let (tokens, _) = answer(model, first.clone());
        model.save_slot(0, &file).unwrap();
        (tokens, std::fs::read(&file).unwrap())
    });
    assert!(saved[0] == saved[1]);

    let restored = load(&written.model, |options| written.apply(options));
    restored.restore_slot(0, &file).unwrap();
    let so_far = [prompt(5, 70), saved[0].0.iter().map(|token| token.id).collect()].concat();
    let (tokens, summary) = answer(&restored, request(&so_far, 9));
    assert_eq!(summary.cached_tokens, so_far.len() - 1);
    assert!(tokens == answer(&without, request(&so_far, 9)).0);
}

fn weights_bytes(model: &Path, set: impl FnOnce(&mut Options)) -> u64 {
    let mut options = Options::default();
    set(&mut options);
    Plan::of(text(model), &options).unwrap().weights_bytes
}

#[test]
fn a_files_own_head_is_used_by_default_and_left_out_where_it_cannot_be() {
    let mut fixture = WithHead::of("qwen35");
    let written = fixture.write();
    let plain = weights_bytes(&written.model, |_| ());
    let auto = |options: &mut Options| options.speculation = Speculation::Auto;
    assert!(weights_bytes(&written.model, auto) > plain);
    assert_eq!(weights_bytes(&written.model, |options| options.speculation = Speculation::Ngram), plain);

    // The window's pages just fit without the head's layer.
    let mut options = Options::default();
    options.window = Some(256);
    let kv_bytes = Plan::of(text(&written.model), &options).unwrap().kv_bytes_per_stream;
    let tight = |options: &mut Options| {
        auto(options);
        options.window = Some(256);
        options.kv_memory = Some(kv_bytes);
    };
    assert_eq!(weights_bytes(&written.model, tight), plain);

    let shortened = |options: &mut Options| {
        auto(options);
        options.kv_memory = Some(4 * kv_bytes);
    };
    assert_eq!(weights_bytes(&written.model, shortened), plain);

    let on_candle = load(&written.model, |options| {
        written.apply(options);
        options.device = Device::CandleCpu;
    });
    assert_eq!(answer(&on_candle, request(&prompt(0, 9), 5)).1.drafted_tokens, 0);

    fixture.model.shapes.remove("mtp.norm.weight");
    assert_eq!(weights_bytes(&fixture.write().model, auto), plain);
}

#[test]
fn the_drafter_of_another_model_is_refused_with_both_names() {
    let written = WithHead::of("gemma4").write();
    let drafter = text(written.drafter.as_ref().unwrap());
    let mut options = Options::default();
    written.apply(&mut options);
    for other in ["gemma3", "gemma4-moe", "qwen35", "gpt2"] {
        let Err(Error::Unsupported(message)) = Model::load(text(&fixtures::model(other)), options.clone()) else {
            panic!("{other} took it");
        };
        assert!(message.contains(&format!("{drafter} cannot draft for {other}")), "{message}");
    }
    let message = Model::load(drafter, Options::default()).err().unwrap().to_string();
    assert!(message.contains("is a drafter") && message.contains("-md"), "{message}");
}
