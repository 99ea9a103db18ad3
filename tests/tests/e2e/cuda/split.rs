//! Sharing a model between the GPU and the CPU. A plan needs no GPU.

use std::sync::atomic::Ordering::Relaxed;

use serde_json::Value;
use tallow::{Device, Options, Plan};
use tallow_tests::command::{Outcome, run};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, prompt, request};
use tallow_tests::shapes::{QWEN3_8B, QWEN3_30B_A3B, Qwen3, TINY_QWEN3_MOE};

use super::{file_of, load_on_gpu};

const GIB: u64 = 1 << 30;

/// `tallow plan --json` for a model of this shape, whose weights are a hole in its file.
fn plan(shape: Qwen3, flags: &str) -> Outcome {
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    shape.write_sparse(file.path());
    let args = ["plan", "--json", file.path().to_str().unwrap()].into_iter().chain(flags.split(' '));
    run(&Vec::from_iter(args), "")
}

/// Looks up a figure of a plan that must have succeeded.
fn figures(outcome: Outcome) -> impl Fn(&str) -> u64 {
    let json: Value = serde_json::from_str(&outcome.success()).unwrap();
    move |name| json[name].as_u64().unwrap_or_else(|| panic!("{json} has no {name}"))
}

#[test]
fn a_30b_a3b_fits_12_gib_with_only_experts_on_the_cpu() {
    let outcome = plan(QWEN3_30B_A3B, "--gpu-memory 12G");
    let log = outcome.stderr.clone();
    let figure = figures(outcome);
    let moved = figure("cpu_moe_layers");
    assert!(log.contains(&format!("-ngl 49 --n-cpu-moe {moved}")), "{log}");
    assert!(figure("gpu_layers") == 49 && (1..48).contains(&moved) && figure("window") >= 8192);
    assert!((11 * GIB..=12 * GIB).contains(&figure("total_bytes")));
    // The published file has 18.6 GB, and each weight is on one side only.
    let weights = figure("weights_bytes") + figure("host_bytes");
    assert!((18_400_000_000..19_000_000_000).contains(&weights), "{weights}");
    // No more experts have moved than had to.
    plan(QWEN3_30B_A3B, &format!("--gpu-memory 12G -c 8192 --n-cpu-moe {}", moved - 1))
        .assert_failure(&["GPU's memory"]);
}

#[test]
fn the_flags_mean_what_they_do_in_llama_cpp() {
    let shape = Qwen3 { layers: 8, ..QWEN3_30B_A3B };
    // A layer's gate and up are 128 matrices of 768 × 2048 in Q4_K. So is its down, or else in Q6_K.
    let [q4_k, q6_k] = [144, 210].map(|block_bytes| 128 * 768 * 2048 / 256 * block_bytes);
    let output = 151_936 * 2048 / 256 * 210;
    let weights = |flags: &str| figures(plan(shape, &format!("--gpu-memory 80G -c 512 {flags}")))("weights_bytes");
    let whole = weights("-ngl 99");
    assert_eq!([weights("-ngl all"), weights("-ngl 9"), weights("--gpu-layers auto"), weights("-ncmoe 0")], [whole; 4]);
    // The first layer has more bits, and the second does not.
    assert_eq!(whole - weights("--n-cpu-moe 2"), 5 * q4_k + q6_k);
    assert_eq!(weights("--cpu-moe"), weights("-ncmoe 8"));
    // The output is the first to go to the GPU, with its norm.
    assert_eq!([weights("-ngl 0"), weights("-ngl 1")], [0, output + 4 * 2048]);
    // The CPU ignores them.
    figures(plan(TINY_QWEN3_MOE, "--device cpu -ngl 1 --cpu-moe"))("window");
}

#[test]
fn a_dense_model_keeps_its_first_layers_on_the_cpu() {
    let figure = figures(plan(QWEN3_8B, "--gpu-memory 4G"));
    assert!((10..37).contains(&figure("gpu_layers")) && figure("total_bytes") <= 4 * GIB && figure("window") >= 8192);
    let figure = figures(plan(QWEN3_8B, "--gpu-memory 12G"));
    assert!(figure("gpu_layers") == 37 && figure("host_bytes") < GIB / 16);
}

#[test]
fn an_8_bit_cache_takes_little_more_than_half_of_the_gpus_pages() {
    let page_bytes = |flags: &str| figures(plan(QWEN3_8B, &format!("--gpu-memory 12G {flags}")))("page_bytes");
    assert!(100 * page_bytes("-ctk q8_0 -ctv q8_0") <= 56 * page_bytes("-ctk f16"));
}

#[test]
fn a_split_that_does_not_fit_is_refused_with_one_that_would() {
    for asked in ["-ngl 99", "-ngl 40 -c 32768", "--n-cpu-moe 3"] {
        let refusal = plan(QWEN3_30B_A3B, &format!("--gpu-memory 12G {asked}"));
        refusal.assert_failure(&["of the GPU's memory", "Use a split that fits (-ngl 49 --n-cpu-moe"]);
        let suggested = refusal.stderr.split_once("that fits (").unwrap().1.split_once(')').unwrap().0;
        plan(QWEN3_30B_A3B, &format!("--gpu-memory 12G {asked} {suggested}")).success();
    }
    // Its weights fit, and leave room for only a few hundred tokens.
    let tight = figures(plan(QWEN3_8B, "--gpu-memory 80G -c 512 -np 1"))("total_bytes") - (300 << 20);
    plan(QWEN3_8B, &format!("--gpu-memory {} -ngl 99 -c 512", tight / 15 * 16)).success();
    plan(QWEN3_8B, &format!("--gpu-memory {} -ngl 99", tight / 15 * 16)).assert_failure(&["Use a split that fits"]);
    plan(QWEN3_8B, "--gpu-memory 12G -ngl 5 --kernel matmul=candle").assert_failure(&["only a whole model"]);
    plan(QWEN3_8B, "--gpu-memory 12G --kernel matmul=fast").assert_failure(&["matmul=mma", "matmul=candle"]);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_model_allocates_no_more_on_the_gpu_than_its_plan_says() {
    let file = file_of(TINY_QWEN3_MOE);
    // This much holds the model with only some of its experts.
    let mut whole = Options::default();
    whole.device = Device::Cuda(0);
    whole.gpu_memory = Some(GIB);
    whole.batch_size = 75;
    whole.window = Some(256);
    whole.parallel = 1;
    let too_little = Plan::of(file.to_str().unwrap(), &whole).unwrap().total_bytes - (1 << 20);

    let models = [
        (file.to_path_buf(), None, Some(too_little)),
        (file.to_path_buf(), Some(3), None),
        (fixtures::model("gemma4"), Some(4), None),
        (fixtures::model("qwen35"), Some(3), None),
        (fixtures::model("idefics3"), None, None),
    ];
    for (path, gpu_layers, gpu_memory) in models {
        let counters = Options::default().gpu_counters;
        let model = load_on_gpu(&path, |options| {
            options.gpu_layers = gpu_layers;
            options.gpu_memory = gpu_memory;
            options.gpu_counters = counters.clone();
        });
        answer(&model, request(&prompt(1, 80), 2));
        let plan = model.plan();
        let allocated = counters.allocated_bytes.load(Relaxed) as u64;
        assert!(allocated <= plan.total_bytes && allocated > plan.total_bytes / 100 * 99, "{allocated} for {plan}");
        if let Some(most) = gpu_memory {
            assert!(allocated <= most && plan.gpu_layers == 5 && (1..4).contains(&plan.cpu_moe_layers), "{plan:?}");
        }
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_window_that_grows_past_the_plan_changes_no_bit() {
    let with = |window| {
        load_on_gpu(fixtures::model("llama-1"), |options| {
            options.window = Some(window);
            options.parallel = 1;
        })
    };
    let small = with(32);
    // This captures graphs, which hold the addresses of pages that are about to move.
    answer(&small, request(&prompt(1, 10), 3));
    let mut long = request(&prompt(1, 1300), 3);
    long.window = Some(1400);
    assert!(answer(&small, long.clone()).0 == answer(&with(1400), long).0);
}
