//! Batch invariance on a GPU. Each comparison is of every logprob in the vocabulary, unless it says otherwise.

use std::path::Path;

use tallow::{CacheType, Options, Quant, Request, Sampling, Speculation};
use tallow_tests::fixtures;
use tallow_tests::library::{VOCABULARY, answer, finish, prompt, request};
use tallow_tests::shapes::{Qwen3, TINY_QWEN3_MOE};

use super::{cold, emulator, file_of, load_on_gpu};

/// Between them they have every kernel.
const NAMES: [&str; 4] = ["gpt-oss", "gemma4", "qwen35", "deepseek3"];

fn assert_same_alone_and_together(model: &Path, set: impl Fn(&mut Options)) {
    // The longest goes past a segment of attention while it decodes.
    let requests = [126, 1, 2, 15, 16, 17, 33, 5].map(|len| request(&prompt(len as u64, len), 4));
    let with = |batch_size, kernel: &str| {
        load_on_gpu(model, |options| {
            options.parallel = 8;
            options.window = Some(160);
            options.batch_size = batch_size;
            options.kernels = vec![kernel.into()];
            set(options);
        })
    };
    let lone = with(512, "matmul=mma");
    let alone = requests.clone().map(|request| cold(&lone, request));
    assert!(alone.iter().all(|tokens| tokens.len() == 4 && tokens[0].top.len() == VOCABULARY));
    let batches = [(7, "matmul=mma"), (2048, "matmul=mma-wide"), (33, "matmul=mma-wide")];
    // The emulator is too slow for all three.
    for (batch_size, kernel) in batches.into_iter().take(if emulator().is_some() { 2 } else { 3 }) {
        let model_with_others = with(batch_size, kernel);
        let streams = requests.clone().map(|request| model_with_others.generate(request).unwrap());
        assert!(streams.map(|stream| finish(stream).0) == alone, "{model:?} in batches of {batch_size}");
        let snapshot = model_with_others.snapshot();
        assert!(snapshot.stream_steps > snapshot.steps, "no step was shared");
    }
    assert!(cold(&with(1, "matmul=mma"), requests[6].clone()) == alone[6], "{model:?} a token at a time");
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn logits_are_the_same_alone_and_among_seven_others_at_any_batch_size() {
    let names = if emulator().is_some() { Vec::from(NAMES) } else { Vec::from_iter(fixtures::names()) };
    let quants = [Quant::Q4_0, Quant::Q8_0, Quant::F16, Quant::Q8_0].into_iter().cycle();
    for (name, quant) in names.into_iter().zip(quants) {
        assert_same_alone_and_together(&fixtures::model(name), |options| options.quant = Some(quant));
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_split_model_in_k_quants_is_batch_invariant() {
    assert_same_alone_and_together(&file_of(Qwen3 { layers: 3, ..TINY_QWEN3_MOE }), |options| {
        options.gpu_layers = Some(3);
        options.cpu_moe_layers = Some(2);
    });
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn an_8_bit_cache_is_batch_invariant() {
    let model = fixtures::model("gemma4");
    assert_same_alone_and_together(&model, |options| options.cache_type = CacheType::Q8_0);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn prefix_hits_and_preemptions_change_nothing() {
    for (index, name) in NAMES.into_iter().enumerate() {
        let folder = fixtures::model(name);
        let cache_type = if index == 0 { CacheType::Q8_0 } else { CacheType::F16 };
        let set = |options: &mut Options| {
            options.window = Some(96);
            options.gpu_layers = (index % 2 == 1).then_some(3);
            options.cache_type = cache_type;
        };
        let lone = load_on_gpu(&folder, set);
        let starved = load_on_gpu(&folder, |options| {
            set(options);
            // Four pages, as the CPU counts them when it has every layer.
            let on_cpu = super::load_on_cpu(&folder, |options| options.cache_type = cache_type);
            options.kv_memory = Some(4 * on_cpu.plan().page_bytes);
        });
        // Two start with a page each, and grow to three.
        let firsts = [1, 2].map(|seed| request(&prompt(seed, 31), 36));
        let streams = firsts.clone().map(|request| starved.generate(request).unwrap());
        for (stream, request) in streams.into_iter().zip(firsts) {
            assert!(finish(stream).0 == cold(&lone, request), "{name} after a preemption");
        }
        assert!(starved.snapshot().preemptions > 0, "{name} was not starved");

        let prefix = prompt(4, 45);
        answer(&starved, request(&prefix, 0));
        let longer = request(&[prefix, prompt(5, 6)].concat(), 3);
        let (tokens, summary) = answer(&starved, longer.clone());
        assert!(summary.cached_tokens >= 40 && tokens == cold(&lone, longer), "{name} after a prefix hit");
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn speculation_changes_nothing() {
    // Two tokens have a chance, so the answer repeats itself in part. With few logprobs it takes the candidates.
    let requests = [VOCABULARY, 3].map(|logprobs| {
        let mut request = request(&prompt(1, 20), 40);
        request.sampling.logit_bias = vec![(70, 102.0), (71, 100.0)];
        request.sampling.temperature = Some(2.0);
        request.sampling.seed = Some(1);
        request.logprobs = Some(logprobs);
        request
    });
    for name in ["qwen3-moe", "qwen35"] {
        let folder = fixtures::model(name);
        let with = |speculation| {
            load_on_gpu(&folder, |options| {
                // The draft model is the same at Q8_0, which is cheap enough to be worth drafting with.
                options.quant = Some(Quant::F32);
                options.speculation = speculation;
                options.draft_max = 5;
            })
        };
        let plain = with(Speculation::Off);
        let expected = requests.clone().map(|request| cold(&plain, request));
        for speculation in [Speculation::Ngram, Speculation::Model(folder.to_str().unwrap().into())] {
            let model = with(speculation.clone());
            let answers = requests.clone().map(|request| model.generate(request).unwrap()).map(finish);
            let accepted: usize = answers.iter().map(|(_, summary)| summary.accepted_tokens).sum();
            let drafted: usize = answers.iter().map(|(_, summary)| summary.drafted_tokens).sum();
            println!("{name} with {speculation:?}: {accepted} of {drafted}");
            assert!(answers.map(|(tokens, _)| tokens) == expected, "{name} with {speculation:?}");
            assert!(accepted > 0, "{name} with {speculation:?}");
            assert!(speculation != Speculation::Ngram || accepted < drafted, "no draft was taken back");
        }
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_token_and_its_logprobs_are_the_same_from_the_candidates_as_from_the_whole_row() {
    const WIDTH: usize = 3001;
    type Setting = fn(&mut Sampling);
    let file = file_of(Qwen3 { layers: 1, vocabulary: WIDTH, ..tallow_tests::shapes::TINY_QWEN3 });
    let options = Options::default();
    let model = load_on_gpu(&file, |own| own.gpu_counters = options.gpu_counters.clone());
    let downloaded = || options.gpu_counters.downloaded_bytes.load(std::sync::atomic::Ordering::Relaxed);
    // Each has whether the candidates are enough for it.
    let settings: [(Setting, bool); 6] = [
        (|sampling| sampling.temperature = Some(0.0), true),
        (|_| (), true),
        (|sampling| sampling.repeat_penalty = Some(1.3), true),
        (|sampling| (sampling.top_k, sampling.top_p, sampling.min_p) = (Some(0), Some(1.0), Some(0.3)), true),
        // These two find out, row by row, that they are not.
        (|sampling| (sampling.top_k, sampling.top_p, sampling.min_p) = (Some(0), Some(1.0), Some(0.01)), false),
        (|sampling| sampling.logit_bias = (100..WIDTH as u32).map(|token| (token, -20.0)).collect(), false),
    ];
    for (seed, (set, candidates_are_enough)) in settings.into_iter().enumerate() {
        let with_logprobs = |logprobs| {
            let mut request: Request = request(&prompt(1, 3), 6);
            request.sampling = Sampling::default();
            request.sampling.seed = Some(seed as u64);
            set(&mut request.sampling);
            request.logprobs = Some(logprobs);
            cold(&model, request)
        };
        let mut whole = with_logprobs(200);
        whole.iter_mut().for_each(|token| token.top.truncate(5));
        let before = downloaded();
        assert!(with_logprobs(5) == whole, "setting {seed}");
        assert_eq!(downloaded() - before < 6 * 4 * WIDTH / 4, candidates_are_enough, "setting {seed}");
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_saved_slot_is_exact_only_under_the_same_split() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let tokens = prompt(1, 40);
    let longer = [&tokens[..], &prompt(2, 5)].concat();
    for name in ["gemma3", "qwen35"] {
        let with = |gpu_layers| {
            load_on_gpu(fixtures::model(name), |options| {
                options.quant = Some(Quant::F32);
                options.gpu_layers = gpu_layers;
            })
        };
        let saver = with(Some(3));
        answer(&saver, request(&tokens, 0));
        saver.save_slot(0, &file).unwrap();
        let expected = cold(&saver, request(&longer, 1));
        for (gpu_layers, is_exact) in [(Some(3), true), (None, false), (Some(0), false)] {
            let model = with(gpu_layers);
            for (slot, cached) in [(1, if is_exact { 40 } else { 0 }), (0, 40)] {
                model.restore_slot(0, &file).unwrap();
                let mut request = request(&longer, 1);
                request.slot = Some(slot);
                let (continued, summary) = answer(&model, request);
                assert!(
                    summary.cached_tokens >= cached && (summary.cached_tokens == 0) == (cached == 0),
                    "{name} with -ngl {gpu_layers:?} in slot {slot}"
                );
                assert!(if is_exact {
                    continued == expected
                } else {
                    super::mean_distance(&continued, &expected) < 0.02
                });
            }
        }
    }
}
