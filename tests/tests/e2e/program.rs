//! Both executors run one program.

use std::sync::{Arc, Mutex};

use serde_json::json;
use tallow::{Device, Observer, Quant};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{TINY_TOLERANCE, answer, load, prompt, request};

/// The name and the last node of each stage of one step, and how many nodes the graph has.
fn stages(name: &str, device: Device) -> (Vec<(&'static str, usize)>, usize) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&seen);
    let model = load(fixtures::model(name), |options| {
        options.device = device;
        options.observer = Some(Observer::new(move |run| log.lock().unwrap().push((run.op, run.node))));
    });
    // A longer prompt would take a recurrent model two steps, because it stops for a checkpoint.
    answer(&model, request(&prompt(1, 1), 1));
    let stages = seen.lock().unwrap().clone();
    (stages, model.plan().nodes)
}

#[test]
fn candle_runs_the_same_fused_stages_as_the_cpu() {
    for name in ["llama-biased", "gemma4", "qwen35-moe", "gpt2"] {
        let (on_cpu, nodes) = stages(name, Device::Cpu);
        assert!((1..nodes).contains(&on_cpu.len()), "{name} has {} stages of {nodes} nodes", on_cpu.len());
        assert_eq!(stages(name, Device::CandleCpu).0, on_cpu, "{name}");
    }
}

/// The CPU packs a matrix in strips of 32 rows. Candle has no such unit, so it is the reference.
#[test]
fn experts_and_latent_heads_may_have_any_number_of_rows() {
    let mut recipe = Recipe::of("kimi");
    let sizes = json!({"moe_intermediate_size": 20, "kv_lora_rank": 40, "v_head_dim": 24});
    recipe.config = tallow_tests::with(&recipe.config, sizes);
    for (_, shape) in recipe.shapes.iter_mut().filter(|(name, _)| name.contains("experts.")) {
        *shape = shape.iter().map(|&size| if size == 32 { 20 } else { size }).collect();
    }
    let latent_attention = [
        ("kv_a_layernorm", vec![40]),
        ("kv_a_proj_with_mqa", vec![40 + 16, 64]),
        ("kv_b_proj", vec![4 * (32 + 24), 40]),
        ("o_proj", vec![64, 4 * 24]),
    ];
    for (module, shape) in latent_attention {
        recipe.shapes.insert(format!("model.layers.2.self_attn.{module}.weight"), shape);
    }
    let folder = tempfile::tempdir().unwrap();
    recipe.write(folder.path(), 1);

    let [on_cpu, on_candle] = [Device::Cpu, Device::CandleCpu].map(|device| {
        let model = load(folder.path(), |options| {
            options.device = device;
            options.quant = Some(Quant::F32);
        });
        let mut scored = request(&prompt(2, 50), 0);
        scored.score_from = Some(1);
        Vec::from_iter(answer(&model, scored).0.iter().map(|token| token.logprob.unwrap()))
    });
    assert_eq!(on_cpu.len(), 49);
    for (ours, reference) in on_cpu.iter().zip(on_candle) {
        assert!((ours - reference).abs() < TINY_TOLERANCE, "{ours} is not {reference}");
    }
}
