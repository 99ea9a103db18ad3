//! What a stream computes depends on its tokens alone. Each comparison is of every logprob in the vocabulary.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tallow::{CacheType, Device, Model, Quant, Request, Token};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, finish, load, prompt, request};

fn cold(model: &Model, mut request: Request) -> Vec<Token> {
    request.cache_prompt = false;
    answer(model, request).0
}

#[test]
fn logits_are_the_same_alone_and_among_seven_others_at_any_batch_size_and_thread_count() {
    let quants = [Quant::Q8_0, Quant::F32, Quant::Q4_0, Quant::F16, Quant::Q8_0, Quant::BF16].into_iter().cycle();
    let in_f16 = fixtures::names().zip(quants).map(|(name, quant)| (name, quant, CacheType::F16));
    let in_8_bits = ["llama3", "gpt-oss", "gemma4", "qwen35", "kimi"].map(|name| (name, Quant::Q8_0, CacheType::Q8_0));
    // Each model takes the next three of these.
    let mut settings = [(1, 2), (7, 3), (33, 1), (64, 5), (2048, 2)].into_iter().cycle();
    for (name, quant, cache_type) in in_f16.chain(in_8_bits) {
        let model = |batch_size, threads| {
            load(fixtures::model(name), |options| {
                (options.quant, options.parallel) = (Some(quant), 8);
                options.cache_type = cache_type;
                (options.batch_size, options.threads) = (batch_size, Some(threads));
            })
        };
        let lone = model(512, 1);
        // The longest is deep enough that threads share out one token's attention.
        let requests = [1100, 1, 31, 32, 33, 70, 129, 300].map(|len: usize| {
            let len = len.min(lone.info().window - 12);
            let mut request = request(&prompt(len as u64, len), 12);
            request.score_from = Some(len.saturating_sub(40));
            request
        });
        let alone = requests.clone().map(|request| cold(&lone, request));
        assert!(alone.iter().all(|tokens| tokens.len() >= 12 && tokens[0].top.len() == lone.info().vocabulary));
        for (batch_size, threads) in settings.by_ref().take(3) {
            let model = model(batch_size, threads);
            let together =
                requests.clone().map(|request| model.generate(request).unwrap()).map(|stream| finish(stream).0);
            assert!(
                together == alone,
                "{name} as {quant} with {cache_type}, in batches of {batch_size} on {threads} threads"
            );
            let snapshot = model.snapshot();
            assert!(batch_size == 1 || snapshot.stream_steps > snapshot.steps, "no step was shared");
        }
    }
}

#[test]
fn random_arrivals_prefixes_and_cancellations_in_a_starved_pool_change_nothing() {
    let mut preemptions = 0;
    let mut cached = 0;
    let runs = fixtures::names().flat_map(|name| [(name, CacheType::F16), (name, CacheType::Q8_0)]);
    for (seed, (name, cache_type)) in (0..).zip(runs) {
        let folder = fixtures::model(name);
        let lone = load(&folder, |options| {
            options.window = Some(192);
            options.cache_type = cache_type;
        });
        let random = &mut StdRng::seed_from_u64(seed);
        let pages = random.random_range(6..12);
        let model = load(&folder, |options| {
            (options.window, options.kv_memory) = (Some(192), Some(pages * lone.plan().page_bytes));
            options.cache_type = cache_type;
            (options.parallel, options.batch_size) = (random.random_range(2..7), *[5, 48, 512].choose(random).unwrap());
        });
        let mut streams = Vec::new();
        for _ in 0..30 {
            let shared = prompt(random.random_range(0..3), random.random_range(0..100));
            let own = prompt(random.random(), random.random_range(1..20));
            let mut request = request(&[shared, own].concat(), random.random_range(0..120));
            (request.sampling.temperature, request.sampling.seed) =
                (Some(random.random_range(0..2) as f32), Some(seed));
            let mut stream = model.generate(request.clone()).unwrap();
            match random.random_range(0..10) {
                0 => drop(stream),
                1 => stream.by_ref().take(3).for_each(drop),
                _ => streams.push((request, stream)),
            }
        }
        for (request, stream) in streams {
            assert!(finish(stream).0 == cold(&lone, request), "{name} with seed {seed}");
        }
        tallow_tests::server::wait_until("every stream has ended", || model.snapshot().running == 0);
        // Only if no page was lost can one stream have a whole window.
        assert_eq!(answer(&model, request(&prompt(9, 190), 5)).1.generated_tokens, 2);
        let snapshot = model.snapshot();
        assert_eq!((snapshot.pages_used, snapshot.pages_cached + snapshot.pages_free), (0, pages as usize));
        (preemptions, cached) = (preemptions + snapshot.preemptions, cached + snapshot.cached_tokens);
    }
    assert!(preemptions > 0 && cached > 0, "{preemptions} preemptions, {cached} cached tokens");
}

/// The largest difference between the logprobs that two rows give the same token.
fn distance(a: &Token, b: &Token) -> f32 {
    let [a, b] = [a, b].map(|token| token.top.iter().copied().collect::<std::collections::BTreeMap<_, _>>());
    a.iter().map(|(id, logprob)| (logprob - b[id]).abs()).fold(0.0, f32::max)
}

#[test]
fn in_one_layer_shifted_logits_match_a_cold_run() {
    let [a, b, c, d, e] = [37, 50, 71, 9, 45].map(|len| prompt(len as u64, len));
    let whole = [&a[..], &b, &c, &d, &e].concat();
    let ace = [&a[..], &c, &e].concat();
    // A shifted key is rounded twice.
    let caches = [
        (Device::Cpu, CacheType::F16, 2e-3),
        (Device::CandleCpu, CacheType::F16, 2e-3),
        (Device::Cpu, CacheType::Q8_0, 4e-2),
    ];
    for (device, cache_type, tolerance) in caches {
        for kept in [&whole[23..], &ace] {
            let model = load(fixtures::model("llama-1"), |options| {
                (options.device, options.quant, options.cache_reuse) = (device, Some(Quant::F32), 4);
                options.cache_type = cache_type;
            });
            let (unshifted, _) = answer(&model, request(&whole, 1));
            let (shifted, summary) = answer(&model, request(kept, 1));
            assert_eq!(summary.cached_tokens, kept.len() - 1);
            let cold = &cold(&model, request(kept, 1))[0];
            let error = distance(&shifted[0], cold);
            let signal = distance(&unshifted[0], cold);
            assert!(
                error < tolerance && signal > 5e-2,
                "{device}: off by {error}, where the removal matters by {signal}"
            );
        }
    }
}

#[test]
fn a_restored_slot_continues_bit_for_bit_shifted_or_not() {
    let folder = tempfile::tempdir().unwrap();
    let whole = prompt(1, 150);
    let file = folder.path().join("slot");
    let in_slot = |tokens: &[u32], slot, max_tokens| {
        let mut request = request(tokens, max_tokens);
        request.slot = Some(slot);
        request
    };
    for (saved, exact) in [(&whole[..], true), (&whole[20..], false)] {
        let first = load(fixtures::model("llama3"), |options| options.cache_reuse = 4);
        for tokens in [&whole[..], saved] {
            answer(&first, in_slot(tokens, 0, 0));
        }
        let written = first.save_slot(0, &file).unwrap();
        assert_eq!((written.tokens, written.bytes), (saved.len(), file.metadata().unwrap().len()));

        let second = load(fixtures::model("llama3"), |_| ());
        let longer = [saved, &prompt(2, 9)].concat();
        assert_eq!(second.restore_slot(2, &file), Ok(written));
        let (elsewhere, summary) = answer(&second, in_slot(&longer[..saved.len() - 40], 1, 1));
        assert_eq!(summary.cached_tokens > 0, exact);
        assert!(elsewhere == cold(&second, in_slot(&longer[..saved.len() - 40], 1, 1)));
        let (continued, summary) = answer(&second, in_slot(&longer, 2, 20));
        assert_eq!(summary.cached_tokens, saved.len());
        assert!(continued == answer(&first, in_slot(&longer, 0, 20)).0);
        assert_eq!(continued == cold(&second, request(&longer, 20)), exact);
    }
}

#[test]
fn a_slot_saved_on_one_device_serves_only_itself_on_the_other() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = prompt(1, 70);
    for devices in [[Device::Cpu, Device::CandleCpu], [Device::CandleCpu, Device::Cpu]] {
        let [from, to] = devices.map(|device| {
            load(fixtures::model("llama3"), |options| (options.device, options.quant) = (device, Some(Quant::F32)))
        });
        let (original, _) = answer(&from, request(&tokens, 1));
        from.save_slot(0, folder.path().join("slot")).unwrap();
        to.restore_slot(0, folder.path().join("slot")).unwrap();
        for (slot, cached) in [(0, 69), (1, 0)] {
            let mut request = request(&tokens, 1);
            request.slot = Some(slot);
            let (restored, summary) = answer(&to, request);
            assert_eq!(summary.cached_tokens, cached);
            assert!(distance(&restored[0], &original[0]) < 5e-3);
        }
    }
}
