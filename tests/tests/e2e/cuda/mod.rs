//! Whole models with the CUDA kernels in the loop. `TALLOW_TEST_CUDA` is `gpu`, or the emulator.

use serde_json::json;
use tallow::{Device, Options, Quant};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, finish, load, prompt, request};
use tallow_tests::server::Server;

fn target() -> String {
    std::env::var("TALLOW_TEST_CUDA").expect("TALLOW_TEST_CUDA")
}

fn on_cuda(options: &mut Options) {
    (options.quant, options.batch_size, options.window) = (Some(Quant::F32), 75, Some(512));
    match target() {
        gpu if gpu == "gpu" => options.device = Device::Cuda(0),
        emulator => (options.device, options.cuda_emulator) = (Device::CandleCpu, Some(emulator.into())),
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn models_match_transformers_among_other_streams_and_from_the_cache() {
    let text =
        ["llama3", "qwen2-sliding", "qwen3-moe", "gemma3", "gemma4", "gemma4-moe", "qwen35", "qwen3-next", "kimi"];
    for name in text.into_iter().chain(["gemma3-vision", "idefics3"]) {
        let recipe = Recipe::of(name);
        let model = load(fixtures::model(name), on_cuda);
        for round in 0..2 {
            let others = [1, 2].map(|seed| model.generate(request(&prompt(2 * round + seed, 20), 6)).unwrap());
            let (distance, cached) = recipe.distance(&model);
            println!("{name}: {distance}");
            assert!(distance < 0.02 && (cached > 70) == (round == 1), "{name}: {distance} away, {cached} cached");
            assert_eq!(others.map(|other| finish(other).0.len()), [6; 2]);
        }
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_shift_and_a_saved_slot_match_the_cpus() {
    let long = prompt(1, 90);
    let folder = tempfile::tempdir().unwrap();
    let on_cpu = |options: &mut Options| (options.device, options.quant) = (Device::Cpu, Some(Quant::F32));
    let [cpu, cuda] = [on_cpu, on_cuda].map(|set| {
        let model = load(fixtures::model("llama3"), set);
        answer(&model, request(&long, 0));
        model.save_slot(0, folder.path().join("slot")).unwrap();
        model.erase_slot(0).unwrap();
        model.restore_slot(0, folder.path().join("slot")).unwrap();
        let mut short = request(&long[37..], 1);
        short.cache_reuse = Some(4);
        let (mut tokens, summary) = answer(&model, short);
        assert_eq!(summary.cached_tokens, 52);
        tokens[0].top.sort_by_key(|top| top.0);
        tokens.remove(0).top
    });
    assert!(cpu.len() == 320 && cpu.iter().zip(&cuda).all(|(cpu, cuda)| (cpu.1 - cuda.1).abs() < 0.02));
}

#[cfg(unix)]
#[test]
fn a_lost_device_fails_its_requests_and_turns_health_to_503() {
    // An emulator that ends at once.
    let server = Server::start(fixtures::model("llama-1"), &["--device", "candle-cpu", "--cuda-emulator", "true"]);
    assert!(server.post("/completion", &json!({"prompt": "Hi"})).json(500).to_string().contains("GPU is lost"));
    assert!(server.get("/health").json(503).to_string().contains("GPU is lost"));
}

#[test]
fn a_gpu_that_cannot_be_had_is_named_with_the_way_out() {
    let model = fixtures::model("llama-1");
    run(&["run", model.to_str().unwrap(), "Hi", "--device", "cuda:99"], "")
        .assert_failure(&["cuda:99", "--device cpu"]);
}
