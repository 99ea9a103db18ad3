//! Logprobs against transformers', on every executor, through prefill and decode.

use serde_json::json;
use tallow::{Model, Options, Quant};
use tallow_tests::fixtures::{self, Case, Recipe};
use tallow_tests::library::{TINY_TOLERANCE, assert_matches};
use tallow_tests::{SMOL, gguf};
use tempfile::TempDir;

/// Rounding keys and values to f16 moves SmolLM2's logprobs by 0.011.
const SMOL_TOLERANCE: f32 = 0.02;

#[test]
fn tiny_models_match_transformers() {
    for name in fixtures::names() {
        assert_matches(fixtures::model(name), Some(Quant::F32), &[Recipe::of(name).case], TINY_TOLERANCE);
    }
}

#[test]
fn tiny_models_match_transformers_from_gguf() {
    let folder = TempDir::new().unwrap();
    for name in ["qwen2-48", "llama3", "llama-biased", "mistral", "qwen3", "qwen3-moe", "gemma3"] {
        let recipe = Recipe::of(name);
        let path = folder.path().join(format!("{name}.gguf"));
        gguf::write(&recipe, &path);
        assert_matches(path, None, &[recipe.case], TINY_TOLERANCE);
    }
}

#[test]
fn sharded_folders_with_the_settings_of_transformers_4_match_too() {
    for name in ["llama3", "qwen2-sliding", "qwen3", "qwen3-moe"] {
        let mut recipe = Recipe::of(name);
        let folder = TempDir::new().unwrap();
        let config = recipe.config.as_object_mut().unwrap();
        let mut rope = config.remove("rope_parameters").unwrap();
        config.insert("rope_theta".into(), rope.as_object_mut().unwrap().remove("rope_theta").unwrap());
        config.insert("rope_scaling".into(), if rope["rope_type"] != "default" { rope } else { json!(null) });
        config.retain(|key, _| key != "layer_types" && (key != "head_dim" || name.starts_with("qwen3")));
        recipe.experts_apart = true;
        recipe.write(folder.path(), 3);
        assert_matches(folder.path(), Some(Quant::F32), &[recipe.case], TINY_TOLERANCE);
    }
}

#[test]
fn text_models_inside_larger_ones_match_too() {
    for (name, outer) in [("gemma4", "gemma4"), ("qwen35", "qwen3_5"), ("qwen35-moe", "qwen3_5_moe")] {
        let mut recipe = Recipe::of(name);
        let folder = TempDir::new().unwrap();
        recipe.shapes = Vec::from_iter(recipe.shapes)
            .into_iter()
            .chain(["visual.pos.weight", "audio_tower.x.weight", "mtp.fc.weight"].map(|name| (name.into(), vec![8, 8])))
            .collect();
        recipe.renamed = vec![("model.", "model.language_model."), ("visual.", "model.visual.")];
        let config = recipe.config.as_object_mut().unwrap();
        if let Some(layers) = config.remove("per_layer_config") {
            config.insert(
                "global_head_dim".into(),
                layers.as_object().unwrap().values().next().unwrap()["head_dim"].clone(),
            );
        }
        recipe.write(folder.path(), 2);
        let config = json!({"model_type": outer, "text_config": recipe.config, "vision_config": {"hidden_size": 8}});
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_matches(folder.path(), Some(Quant::F32), &[recipe.case], TINY_TOLERANCE);
    }
}

#[test]
fn mistral_3_keeps_its_own_head_although_its_outer_settings_tie_it() {
    let mut recipe = Recipe::of("ministral3");
    let folder = TempDir::new().unwrap();
    recipe.renamed = vec![("model.", "language_model.model."), ("lm_head.", "language_model.lm_head.")];
    recipe.write(folder.path(), 1);
    let config = json!({"model_type": "mistral3", "tie_word_embeddings": true, "text_config": recipe.config});
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    assert_matches(folder.path(), Some(Quant::F32), &[recipe.case], TINY_TOLERANCE);
}

#[test]
fn a_setting_that_is_not_implemented_or_a_missing_tensor_is_named() {
    let refusal = |name, change: &dyn Fn(&mut Recipe)| {
        let mut recipe = Recipe::of(name);
        let folder = TempDir::new().unwrap();
        change(&mut recipe);
        recipe.write(folder.path(), 1);
        Model::load(folder.path().to_str().unwrap(), Options::default()).err().unwrap().to_string()
    };
    for (name, key) in [("gemma4", "hidden_activation"), ("qwen35", "hidden_act"), ("kimi", "hidden_act")] {
        let message = refusal(name, &|recipe| recipe.config[key] = "mish".into());
        assert!(message.contains("mish"), "{message}");
    }
    for (name, tensor) in [("gemma4", "per_layer_input_gate"), ("qwen3-next", "A_log"), ("kimi", "kv_b_proj")] {
        let missing = refusal(name, &|recipe| recipe.shapes.retain(|name, _| !name.contains(tensor)));
        let misshapen = refusal(name, &|recipe| {
            recipe.shapes.iter_mut().filter(|own| own.0.contains(tensor)).for_each(|own| own.1[0] += 1)
        });
        assert!(missing.contains(tensor) && misshapen.contains(tensor), "{missing}\n{misshapen}");
    }
}

#[test]
fn a_bias_on_a_fused_projection_is_refused() {
    let mut recipe = Recipe::of("qwen3-next");
    let folder = TempDir::new().unwrap();
    recipe.shapes.insert("model.layers.0.linear_attn.in_proj_qkvz.bias".into(), vec![384]);
    recipe.write(folder.path(), 1);
    let error = Model::load(folder.path().to_str().unwrap(), Options::default()).unwrap_err().to_string();
    assert!(error.contains("in_proj_qkvz.bias"), "{error}");
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM2-135M-Instruct from the hub"]
fn smollm2_matches_transformers_from_safetensors() {
    assert_matches(SMOL, Some(Quant::F32), &fixtures::read::<Vec<Case>>("smollm2-135m.json"), SMOL_TOLERANCE);
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM2-135M-Instruct as an F16 GGUF file, named by TALLOW_TEST_F16_GGUF"]
fn smollm2_matches_transformers_from_an_f16_gguf() {
    let path = std::env::var_os("TALLOW_TEST_F16_GGUF").expect("TALLOW_TEST_F16_GGUF");
    assert_matches(path, None, &fixtures::read::<Vec<Case>>("smollm2-135m.json"), SMOL_TOLERANCE);
}
