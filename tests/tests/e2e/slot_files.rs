//! The files of saved slots: those of earlier releases, and forged ones.

use std::collections::BTreeMap;

use tallow::{CacheType, Quant, Token};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, fingerprint, load, prompt, request};

/// The greatest difference between two tokens' logprobs of the same rank.
fn distance(a: &Token, b: &Token) -> f32 {
    a.top.iter().zip(&b.top).map(|(a, b)| (a.1 - b.1).abs()).max_by(f32::total_cmp).unwrap()
}

/// Each file is tokens 3 to 8, saved at F32 with `--kernel matmul=plain`, so that its arithmetic is never this build's.
/// They stand for what users have stored: never write them anew.
#[test]
fn slots_of_format_1_continue_as_a_cold_run_does() {
    let tokens = Vec::from_iter(3..12);
    for name in ["llama3", "qwen3-moe", "gemma3", "gemma4", "qwen3-next", "kimi", "idefics3"] {
        let model = || load(fixtures::model(name), |options| options.quant = Some(Quant::F32));
        let restored = model();
        let mut resumed = request(&tokens, 1);
        restored.restore_slot(0, fixtures::path(&format!("slots/1-{name}"))).unwrap();
        resumed.slot = Some(0);
        let [(ours, summary), (cold, _)] = [answer(&restored, resumed), answer(&model(), request(&tokens, 1))];
        let distance = distance(&ours[0], &cold[0]);
        assert!(summary.cached_tokens == 6 && distance < 0.005, "{name}: {distance}, {summary:?}");
    }
}

/// The models that have a file for each rounding, with the tokens from 3 on as the default kernels saved them.
///
/// Keys and values are f16, which hides most changes of a last bit. A recurrent state is f32, and shows them.
const SAVED: [(&str, Quant); 4] =
    [("llama3", Quant::Q8_0), ("qwen3-moe", Quant::Q4_0), ("gemma4", Quant::F16), ("qwen35", Quant::F32)];

/// If only the last check fails, this build rounds otherwise than the files' did, but claims not to. Then change
/// `ROUNDING_VERSION` in `runtime/src/model/slots.rs`, move these files to the next test, and add new ones.
#[test]
fn slots_of_the_present_rounding_are_exact_and_have_this_builds_bits() {
    for (name, quant) in SAVED {
        let model = || load(fixtures::model(name), |options| options.quant = Some(quant));
        let restored = model();
        let saved = restored.restore_slot(1, fixtures::path(&format!("slots/rounding-2-{name}"))).unwrap().tokens;
        let tokens = Vec::from_iter((3..).take(saved + 3));

        // Only exact state serves another slot than its own.
        let mut elsewhere = request(&tokens, 1);
        elsewhere.slot = Some(0);
        let (resumed, summary) = answer(&restored, elsewhere);
        assert_eq!(summary.cached_tokens, saved, "{name} was restored as approximate");
        let (cold, _) = answer(&model(), request(&tokens, 1));
        assert!(resumed == cold, "{name} is rounded otherwise than its file");
    }
}

#[test]
fn slots_of_release_0_1_0_continue_in_their_own_slot_and_serve_no_other() {
    for (name, quant) in SAVED {
        let model = load(fixtures::model(name), |options| options.quant = Some(quant));
        let saved = model.restore_slot(1, fixtures::path(&format!("slots/0.1.0-{name}"))).unwrap().tokens;
        let ask_in = |slot| {
            let mut request = request(&Vec::from_iter((3..).take(saved + 3)), 1);
            request.slot = Some(slot);
            answer(&model, request)
        };
        let (resumed, summary) = ask_in(1);
        assert_eq!(summary.cached_tokens, saved, "{name}");
        let (cold, summary) = ask_in(0);
        assert_eq!(summary.cached_tokens, 0, "{name} was restored as exact");
        assert!(distance(&resumed[0], &cold[0]) < 0.005, "{name}");
    }
}

/// They have what that release added: format 2, which is for an 8-bit cache, latent attention, and sinks.
#[test]
fn slots_of_release_0_2_0_continue_as_a_cold_run_does() {
    for (name, cache_type) in [("llama3", CacheType::Q8_0), ("deepseek3", CacheType::F16), ("gpt-oss", CacheType::F16)]
    {
        let model = || load(fixtures::model(name), |options| options.cache_type = cache_type);
        let restored = model();
        restored.restore_slot(0, fixtures::path(&format!("slots/0.2.0-{name}"))).unwrap();
        let mut asked = request(&Vec::from_iter(3..12), 1);
        asked.slot = Some(0);
        let (resumed, summary) = answer(&restored, asked.clone());
        assert_eq!(summary.cached_tokens, 6, "{name}");
        assert!(distance(&resumed[0], &answer(&model(), asked).0[0]) < 0.005, "{name}");
    }
}

#[test]
fn models_have_the_fingerprints_that_their_first_release_gave_them() {
    for (release, count) in [("0.1.0", 17), ("0.2.0", 17)] {
        let released: BTreeMap<String, String> = fixtures::read(&format!("slots/{release}-fingerprints.json"));
        assert_eq!(released.len(), count);
        for (name, released) in released {
            assert_eq!(fingerprint(&load(fixtures::model(&name), |_| {})), released, "{name}");
        }
    }
}

/// The checksum is mended, so each change reaches what lies behind it.
#[test]
fn no_forged_slot_file_brings_a_panic() {
    use rand::{Rng, SeedableRng};
    use sha2::{Digest, Sha256};

    let file = tempfile::NamedTempFile::new().unwrap();
    let random = &mut rand::rngs::StdRng::seed_from_u64(0);
    let tokens = prompt(1, 120);
    let mut restored = 0;
    for name in ["llama3", "gemma3", "qwen35"] {
        let model = load(fixtures::model(name), |options| options.batch_size = 16);
        answer(&model, request(&tokens[..100], 0));
        model.save_slot(0, &file).unwrap();
        let sound = std::fs::read(&file).unwrap();
        let checkpoints = 60 + 100 * (4 + model.plan().page_bytes as usize / model.plan().page_tokens);
        for _ in 0..100 * std::env::var("TALLOW_TEST_FUZZ").map_or(1, |factor| factor.parse().unwrap()) {
            let mut bytes = sound[..sound.len() - 32].to_vec();
            let at = [52, 56, 60 + 4 * random.random_range(0..100), checkpoints, checkpoints + 4]
                [random.random_range(0..5)]
            .min(bytes.len() - 4);
            let number: u32 = if random.random() { random.random_range(0..130) } else { random.random() };
            bytes[at..at + 4].copy_from_slice(&number.to_le_bytes());
            std::fs::write(&file, [&bytes[..], &Sha256::digest(&bytes)].concat()).unwrap();
            match model.restore_slot(1, &file) {
                Ok(_) => restored += 1,
                Err(error) => {
                    assert!(matches!(error, tallow::Error::Corrupt(_) | tallow::Error::Invalid(_)), "{error}")
                }
            }
            let mut request = request(&tokens, 2);
            request.slot = Some(1);
            let error = model.generate(request).unwrap().text().err().map(|error| error.to_string());
            assert!(error.as_ref().is_none_or(|error| error.contains("not finite")), "{name}: {error:?}");
            model.erase_slot(1).unwrap();
        }
    }
    assert!(restored > 30, "{restored}");
}
