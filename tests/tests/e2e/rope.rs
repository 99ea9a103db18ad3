//! Each kind of RoPE in each kind of attention, against transformers. `tests/oracles/rope_kinds.py` writes the cases.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tallow::{Device, Quant};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Case, Recipe};
use tallow_tests::library::{TINY_TOLERANCE, answer, distance, fingerprint, load, request};
use tempfile::TempDir;

/// A tiny model with other RoPE settings, and what transformers computed with it.
#[derive(Deserialize)]
struct Crossing {
    model: String,
    kind: String,
    rope_parameters: Value,
    case: Case,
}

impl Crossing {
    fn all() -> Vec<Crossing> {
        fixtures::read("tiny/rope-kinds.json")
    }

    fn write(&self) -> TempDir {
        let mut recipe = Recipe::of(&self.model);
        recipe.config["rope_parameters"] = self.rope_parameters.clone();
        let folder = TempDir::new().unwrap();
        recipe.write(folder.path(), 1);
        folder
    }

    /// Whether GGUF has keys for these settings. It has none for YaRN's gain, nor for scaling in Gemma's sliding layers.
    fn fits_gguf(&self) -> bool {
        match &*self.model {
            "qwen2-sliding" => false,
            "gemma3" | "gemma4" => self.kind == "default",
            _ => self.kind != "yarn with its own gain",
        }
    }
}

#[test]
fn each_kind_of_rope_matches_transformers_in_each_kind_of_attention() {
    let mut wrong = Vec::new();
    for crossing in Crossing::all() {
        let folder = crossing.write();
        for device in [Device::Cpu, Device::CandleCpu] {
            let model = load(&folder, |options| {
                options.device = device;
                options.quant = Some(Quant::F32);
                options.window = Some(128);
            });
            let distance = distance(&model, &crossing.case);
            if distance.is_nan() || distance > TINY_TOLERANCE {
                wrong.push(format!("{} with {} on {device:?}: {distance}", crossing.model, crossing.kind));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn each_of_them_matches_from_gguf_too_or_is_not_converted() {
    let mut wrong = Vec::new();
    for crossing in Crossing::all() {
        let folder = crossing.write();
        let file = folder.path().join("model.gguf");
        let outcome = run(&["convert", folder.path().to_str().unwrap(), file.to_str().unwrap(), "--quant", "f32"], "");
        if !crossing.fits_gguf() {
            outcome.assert_failure(&["no keys"]);
            continue;
        }
        outcome.success();
        let distance = distance(&load(&file, |options| options.window = Some(128)), &crossing.case);
        if distance.is_nan() || distance > TINY_TOLERANCE {
            wrong.push(format!("{} with {}: {distance}", crossing.model, crossing.kind));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn only_yarn_on_partly_rotated_heads_has_another_fingerprint_than_in_0_1_0() {
    let released: BTreeMap<String, String> = fixtures::read("slots/0.1.0-rope-fingerprints.json");
    for crossing in Crossing::all() {
        let name = format!("{} with {}", crossing.model, crossing.kind);
        let was_wrong = matches!(&*crossing.model, "qwen35" | "qwen3-next") && crossing.kind.starts_with("yarn");
        let has_moved = fingerprint(&load(crossing.write(), |_| {})) != released[&name];
        assert_eq!(has_moved, was_wrong, "{name}");
    }
}

/// Release 0.1.0 scaled the whole score of these models, and saved the file from tokens 3 to 8 with its default kernels.
#[test]
fn a_slot_that_0_1_0_saved_with_yarn_on_partly_rotated_heads_restores_as_approximate() {
    let crossings = Crossing::all();
    let with_kind = |kind: &str| crossings.iter().find(|one| one.model == "qwen3-next" && one.kind == kind).unwrap();
    let file = fixtures::path("slots/0.1.0-qwen3-next-yarn");
    let tokens = Vec::from_iter(3..12);

    let folder = with_kind("yarn").write();
    let model = load(&folder, |_| {});
    assert_eq!(model.restore_slot(0, &file).unwrap().tokens, 6);
    let ask_in = |slot| {
        let mut request = request(&tokens, 1);
        request.slot = Some(slot);
        answer(&model, request)
    };
    let (resumed, summary) = ask_in(0);
    assert_eq!(summary.cached_tokens, 6);
    let (cold, summary) = ask_in(1);
    assert_eq!(summary.cached_tokens, 0, "approximate state served another slot");
    // Its one layer of attention is the last, so nothing that the slot holds came through the wrong scale.
    assert!(resumed[0].top.iter().zip(&cold[0].top).all(|(resumed, cold)| (resumed.1 - cold.1).abs() < 0.005));

    let folder = with_kind("yarn with its own gain").write();
    let error = load(&folder, |_| {}).restore_slot(0, &file).unwrap_err();
    assert!(error.to_string().contains("another model"), "{error}");
}
