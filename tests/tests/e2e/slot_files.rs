//! The files of saved slots: those of earlier releases, and forged ones.

use std::collections::BTreeMap;

use tallow::Quant;
use tallow_tests::fixtures;
use tallow_tests::library::{answer, fingerprint, load, prompt, request};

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
        let distances = ours[0].top.iter().zip(&cold[0].top).map(|(ours, cold)| (ours.1 - cold.1).abs());
        let distance = distances.max_by(f32::total_cmp).unwrap();
        assert!(summary.cached_tokens == 6 && distance < 0.005, "{name}: {distance}, {summary:?}");
    }
}

/// Each file holds the tokens from 3 on, as release 0.1.0 saved them at this precision with its default kernels.
///
/// If only the last check fails, this build rounds otherwise than 0.1.0 but claims not to. Then change `ROUNDING` in
/// `runtime/src/model/slots.rs`, expect these files to restore as approximate, and add files of the new rounding.
#[test]
fn slots_of_release_0_1_0_are_exact_and_have_this_builds_bits() {
    // Keys and values are f16, which hides most changes of a last bit. A recurrent state is f32, and shows them.
    let files = [("llama3", Quant::Q8_0), ("qwen3-moe", Quant::Q4_0), ("gemma4", Quant::F16), ("qwen35", Quant::F32)];
    for (name, quant) in files {
        let model = || load(fixtures::model(name), |options| options.quant = Some(quant));
        let restored = model();
        let saved = restored.restore_slot(1, fixtures::path(&format!("slots/0.1.0-{name}"))).unwrap().tokens;
        let tokens = Vec::from_iter((3..).take(saved + 3));

        // Only exact state serves another slot than its own.
        let mut elsewhere = request(&tokens, 1);
        elsewhere.slot = Some(0);
        let (resumed, summary) = answer(&restored, elsewhere);
        assert_eq!(summary.cached_tokens, saved, "{name} was restored as approximate");
        let (cold, _) = answer(&model(), request(&tokens, 1));
        assert!(resumed == cold, "{name} is rounded otherwise than in 0.1.0");
    }
}

#[test]
fn models_have_the_fingerprints_that_0_1_0_gave_them() {
    let released: BTreeMap<String, String> = fixtures::read("slots/0.1.0-fingerprints.json");
    assert_eq!(released.len(), 17);
    for (name, released) in released {
        assert_eq!(fingerprint(&load(fixtures::model(&name), |_| {})), released, "{name}");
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
