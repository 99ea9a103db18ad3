//! What a GPU computes, against transformers and against the CPU.

use tallow::{CacheType, Device, Options, Quant, Request, Token};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, finish, prompt, request};
use tallow_tests::shapes::{TINY_QWEN3, TINY_QWEN3_MOE};

use super::{cold, emulator, file_of, kinds, load_on_cpu, load_on_gpu, mean_distance};

fn assert_match_transformers(set: impl Fn(&mut Options)) {
    for name in kinds() {
        let recipe = Recipe::of(name);
        let model = load_on_gpu(fixtures::model(name), |options| {
            options.quant = Some(Quant::F32);
            options.window = Some(512);
            set(options);
        });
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
fn models_match_transformers_among_other_streams_and_from_the_cache() {
    assert_match_transformers(|_| ());
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn the_plain_path_matches_transformers_too() {
    assert_match_transformers(|options| options.kernels = vec!["matmul=candle".into()]);
}

/// The last 12 tokens of a prompt are scored, and one is generated. So both devices see the same tokens.
fn scoring(mut request: Request, prompt_len: usize) -> Request {
    request.max_tokens = Some(1);
    request.score_from = Some(prompt_len - 12);
    request
}

/// How far apart the devices may be with float weights.
const FLOAT_TOLERANCE: f32 = 0.002;

/// With quantized weights, each device rounds activations to bytes, and a last bit can tip one to its neighbour. So they
/// may differ by this many times what that rounding does to the CPU's own answer. Independent errors would give √2.
const ROUNDING_ERRORS: f32 = 1.5;

/// That rounding can also settle a near tie between experts the other way, and the median leaves out such a token.
fn median_distance(a: &[Token], b: &[Token]) -> f32 {
    assert_eq!(a.len(), b.len());
    let mut distances = Vec::from_iter(a.chunks(1).zip(b.chunks(1)).map(|(a, b)| mean_distance(a, b)));
    distances.sort_by(f32::total_cmp);
    distances[distances.len() / 2]
}

/// The whole model, and then the splits of a model of `layers`.
fn splits(layers: usize) -> [[Option<usize>; 2]; 3] {
    [[None, None], [Some(layers / 2 + 1), None], [None, Some(2)]]
}

fn assert_agrees_whole_and_split(name: &str, path: &std::path::Path, quant: Option<Quant>, request: Request) {
    let cpu = load_on_cpu(path, |options| {
        options.quant = quant;
        options.window = Some(512);
    });
    let expected = cold(&cpu, request.clone());
    let unrounded = load_on_cpu(path, |options| {
        options.quant = quant;
        options.window = Some(512);
        options.kernels = vec!["matmul=plain".into()];
    });
    let tolerance =
        FLOAT_TOLERANCE.max(ROUNDING_ERRORS * median_distance(&cold(&unrounded, request.clone()), &expected));
    for [gpu_layers, cpu_moe_layers] in splits(cpu.plan().layers) {
        let gpu = load_on_gpu(path, |options| {
            options.quant = quant;
            options.window = Some(512);
            options.parallel = 1;
            options.gpu_layers = gpu_layers;
            options.cpu_moe_layers = cpu_moe_layers;
        });
        if cpu_moe_layers.is_some() && gpu.plan().cpu_moe_layers == 0 {
            continue;
        }
        assert_eq!(gpu.plan().gpu_layers < gpu.plan().layers, gpu_layers.is_some(), "{name}");
        let distance = median_distance(&cold(&gpu, request.clone()), &expected);
        let what = format!("{name} as {quant:?} with -ngl {gpu_layers:?} --n-cpu-moe {cpu_moe_layers:?}");
        println!("{what}: {distance} of {tolerance}");
        assert!(distance < tolerance, "{what}: {distance}, not under {tolerance}");
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn each_kind_agrees_with_the_cpu_whole_and_split_as_floats_and_quantized() {
    let quants = [Quant::Q8_0, Quant::Q4_0, Quant::Q4_K_M].into_iter().cycle();
    for (name, quant) in kinds().zip(quants) {
        let recipe = Recipe::of(name);
        let request = if fixtures::vision_names().any(|seeing| seeing == name) {
            let mut request = recipe.request();
            request.max_tokens = Some(1);
            request
        } else {
            scoring(request(&prompt(1, 50), 1), 50)
        };
        // On the emulator, floats are left to the comparison with transformers.
        for quant in emulator().is_none().then_some(Quant::F32).into_iter().chain([quant]) {
            assert_agrees_whole_and_split(name, &fixtures::model(name), Some(quant), request.clone());
        }
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn k_quants_and_halves_agree_with_the_cpu_whole_and_split() {
    let request = scoring(request(&prompt(1, 40), 1), 40);
    for (name, shape) in [("Qwen3", TINY_QWEN3), ("Qwen3-MoE", TINY_QWEN3_MOE)] {
        assert_agrees_whole_and_split(name, &file_of(shape), None, request.clone());
    }
    for quant in [Quant::F16, Quant::BF16] {
        assert_agrees_whole_and_split("qwen3-moe", &fixtures::model("qwen3-moe"), Some(quant), request.clone());
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn a_shift_and_a_saved_slot_match_the_cpus() {
    let long = prompt(1, 90);
    let folder = tempfile::tempdir().unwrap();
    let llama = fixtures::model("llama3");
    let with = |set: &dyn Fn(&mut Options)| {
        let model = load_on_gpu(&llama, |options| {
            options.quant = Some(Quant::F32);
            set(options);
        });
        answer(&model, request(&long, 0));
        model.save_slot(0, folder.path().join("slot")).unwrap();
        model.erase_slot(0).unwrap();
        model.restore_slot(0, folder.path().join("slot")).unwrap();
        let mut short = request(&long[37..], 1);
        short.cache_reuse = Some(4);
        let (tokens, summary) = answer(&model, short);
        assert_eq!(summary.cached_tokens, 52);
        tokens
    };
    let in_8_bits = |device, gpu_layers| {
        with(&|options| {
            options.cache_type = CacheType::Q8_0;
            options.device = device;
            options.gpu_layers = gpu_layers;
        })
    };
    let cpu = in_8_bits(Device::Cpu, None);
    for gpu_layers in [None, Some(2)] {
        let distance = mean_distance(&in_8_bits(Device::Cuda(0), gpu_layers), &cpu);
        assert!(distance < 0.02, "an 8-bit cache with -ngl {gpu_layers:?}: {distance}");
    }
    let cpu = with(&|options| options.device = Device::Cpu);
    assert!(mean_distance(&with(&|_| ()), &cpu) < 0.002);
    assert!(mean_distance(&with(&|options| options.gpu_layers = Some(2)), &cpu) < 0.002);
    assert!(mean_distance(&with(&|options| options.kernels = vec!["matmul=candle".into()]), &cpu) < 0.002);
}
