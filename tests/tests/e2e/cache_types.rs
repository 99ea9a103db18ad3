//! The 8-bit KV cache: its size, its accuracy, its flags, and saved slots of the other type. `same_bits` has its batch
//! invariance.

use std::collections::BTreeMap;

use tallow::{CacheType, Device, Model, Quant, Token};
use tallow_tests::command::{run, tallow};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, load, prompt, request};
use tallow_tests::server::Server;

/// How far 8-bit keys, values, queries and weights may move the worst of a tiny model's logprobs.
const ROUNDING_ERROR: f32 = 0.1;

fn model(name: &str, cache_type: CacheType) -> Model {
    load(fixtures::model(name), |options| {
        options.quant = Some(Quant::F32);
        options.cache_type = cache_type;
    })
}

/// The largest difference between a row's logprobs and some expected ones.
fn distance(row: &Token, expected: &[(u32, f32)]) -> f32 {
    let ours = BTreeMap::from_iter(row.top.iter().copied());
    expected.iter().map(|(id, logprob)| (ours[id] - logprob).abs()).fold(0.0, f32::max)
}

#[test]
fn an_8_bit_cache_stays_close_to_an_f16_one() {
    let tokens = prompt(1, 300);
    for name in ["llama3", "mistral", "qwen3", "gemma3", "qwen35"] {
        let (full, _) = answer(&model(name, CacheType::F16), request(&tokens, 1));
        let (rounded, _) = answer(&model(name, CacheType::Q8_0), request(&tokens, 1));
        let error = distance(&rounded[0], &full[0].top);
        assert!(error > 0.0 && error < ROUNDING_ERROR, "{name} is off by {error}");
    }
}

#[test]
fn a_slot_restores_under_its_own_cache_type_exactly_and_under_the_other_as_approximate() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let tokens = prompt(1, 110);
    let in_slot = |slot: usize| {
        let mut request = request(&tokens, 1);
        request.slot = Some(slot);
        request
    };
    for name in ["llama3", "gemma3", "qwen35"] {
        for saved_as in [CacheType::F16, CacheType::Q8_0] {
            let first = model(name, saved_as);
            answer(&first, request(&tokens[..100], 0));
            let written = first.save_slot(0, &file).unwrap();
            assert_eq!(written.bytes, file.path().metadata().unwrap().len());

            for restored_as in [CacheType::F16, CacheType::Q8_0] {
                let case = format!("{name} from {saved_as} to {restored_as}");
                let second = model(name, restored_as);
                assert_eq!(second.restore_slot(1, &file), Ok(written), "{case}");
                let (cold, elsewhere) = answer(&second, in_slot(2));
                assert_eq!(elsewhere.cached_tokens, if saved_as == restored_as { 100 } else { 0 }, "{case}");

                let third = model(name, restored_as);
                third.restore_slot(1, &file).unwrap();
                let (resumed, summary) = answer(&third, in_slot(1));
                assert_eq!(summary.cached_tokens, 100, "{case}");
                let error = distance(&resumed[0], &cold[0].top);
                assert!(error < ROUNDING_ERROR && (error == 0.0) == (saved_as == restored_as), "{case}: {error}");
            }
        }
    }
}

#[test]
fn slots_of_format_1_open_under_an_8_bit_cache() {
    let tokens = Vec::from_iter(3..12);
    for name in ["llama3", "gemma3", "gemma4", "qwen3-next", "kimi"] {
        let restored = model(name, CacheType::Q8_0);
        restored.restore_slot(0, fixtures::path(&format!("slots/1-{name}"))).unwrap();
        let mut resumed = request(&tokens, 1);
        resumed.slot = Some(0);
        let (ours, summary) = answer(&restored, resumed);
        let (cold, _) = answer(&model(name, CacheType::F16), request(&tokens, 1));
        let error = distance(&ours[0], &cold[0].top);
        assert!(summary.cached_tokens == 6 && error < ROUNDING_ERROR, "{name}: {error}, {summary:?}");
    }
}

#[test]
fn a_device_without_an_8_bit_cache_keeps_f16() {
    let on_candle = |cache_type| {
        let model = load(fixtures::model("llama3"), |options| {
            options.device = Device::CandleCpu;
            options.cache_type = cache_type;
        });
        answer(&model, request(&prompt(1, 40), 0));
        let file = tempfile::NamedTempFile::new().unwrap();
        model.save_slot(0, &file).unwrap();
        std::fs::read(&file).unwrap()
    };
    assert!(on_candle(CacheType::Q8_0) == on_candle(CacheType::F16));
}

#[test]
fn llama_cpps_flags_choose_the_cache_type_and_a_substitute_is_logged() {
    let folder = fixtures::model("llama3");
    let folder = folder.to_str().unwrap();
    let plan = |flags: &[&str]| run(&[&["plan", folder], flags].concat(), "").success();
    let in_8_bits = plan(&["-ctk", "q8_0", "-ctv", "q8_0"]);
    assert_ne!(in_8_bits, plan(&[]));
    assert_eq!(plan(&["--cache-type-k=q4_0", "--cache-type-v", "q5_1"]), in_8_bits);
    assert_eq!(plan(&["-ctk", "q8_0"]), plan(&[]));

    let server = Server::spawn(tallow().args(["serve", "-m", folder, "-ctk", "q4_0", "-ctv", "q4_0"]));
    assert!(server.logged("the KV cache is q8_0").contains("q4_0"));
    // A command without a cache ignores them.
    run(&["tokenize", folder, "-ctk", "q8_0"], "Hi").success();
}
