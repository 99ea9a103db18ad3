//! LoRA adapters against PEFT: see `tests/oracles/adapters.py`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::{self, Value as Setting};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device as Candle, Tensor};
use serde::Deserialize;
use serde_json::{Value, json};
use tallow::{Device, Error, Lora, Model, Options, Plan, Quant};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Case, Recipe};
use tallow_tests::library::{answer, finish, load, prompt, request};
use tallow_tests::server::Server;
use tallow_tests::{gguf, with};
use tempfile::TempDir;

#[derive(Deserialize)]
struct Expected {
    adapters: Vec<Adapter>,
    case: Case,
}

#[derive(Deserialize)]
struct Adapter {
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
    strength: f32,
}

impl Adapter {
    fn tensors(&self) -> impl Iterator<Item = (&String, Tensor)> {
        self.shapes.iter().map(|(name, shape)| {
            (name, Tensor::from_vec(fixtures::weight(name, shape), &shape[..], &Candle::Cpu).unwrap())
        })
    }

    fn as_peft(&self, folder: &Path) -> Lora {
        fs::create_dir(folder).unwrap();
        fs::write(folder.join("adapter_config.json"), self.config.to_string()).unwrap();
        candle_core::safetensors::save(&self.tensors().collect(), folder.join("adapter_model.safetensors")).unwrap();
        Lora::new(folder, self.strength)
    }

    /// As llama.cpp's converter writes it, which folds PEFT's two kinds of scaling into one.
    fn as_gguf(&self, path: &Path) -> Lora {
        let tensors = Vec::from_iter(self.tensors().map(|(name, tensor)| {
            let turns = name.ends_with("q_proj.lora_B.weight") || name.ends_with("k_proj.lora_B.weight");
            let tensor = if turns { gguf::interleaved(&tensor, 32) } else { tensor };
            let name = name
                .replace("base_model.model.", "")
                .replace("lora_A.weight", "weight.lora_a")
                .replace("lora_B.weight", "weight.lora_b");
            (gguf::renamed(name), QTensor::quantize(&tensor, GgmlDType::F32).unwrap())
        }));
        let [rank, alpha] = ["r", "lora_alpha"].map(|key| self.config[key].as_f64().unwrap() as f32);
        let alpha = Setting::F32(if self.config["use_rslora"] == true { alpha * rank.sqrt() } else { alpha });
        let [llama, lora] = ["llama", "lora"].map(|text| Setting::String(text.into()));
        let settings = [("general.architecture", &llama), ("adapter.type", &lora), ("adapter.lora.alpha", &alpha)];
        let tensors = Vec::from_iter(tensors.iter().map(|(name, tensor)| (&name[..], tensor)));
        gguf_file::write(&mut fs::File::create(path).unwrap(), &settings, &tensors).unwrap();
        Lora::new(path, self.strength)
    }
}

#[test]
fn adapters_of_either_kind_match_peft_on_a_model_of_either_kind() {
    let Expected { adapters, case } = fixtures::read("tiny/adapters.json");
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    let mut recipe = Recipe::of("llama3");
    gguf::write(&recipe, &path("model.gguf"));
    recipe.case = case;
    let peft = vec![adapters[0].as_peft(&path("0")), adapters[1].as_peft(&path("1"))];
    let files = vec![adapters[0].as_gguf(&path("0.gguf")), adapters[1].as_gguf(&path("1.gguf"))];
    for (model, device) in [
        (fixtures::model("llama3"), Device::Cpu),
        (path("model.gguf"), Device::Cpu),
        (path("model.gguf"), Device::CandleCpu),
    ] {
        for (loras, quant, tolerance) in
            [(&peft, Quant::F32, 0.005), (&files, Quant::F32, 0.005), (&peft, Quant::Q8_0, 0.15)]
        {
            let model = load(&model, |options| {
                (options.loras, options.quant, options.device) = (loras.clone(), Some(quant), device)
            });
            let distance = recipe.distance(&model).0;
            assert!(distance < tolerance, "{loras:?} at {quant} on {device} is {distance} away");
        }
    }
    assert!(recipe.distance(&load(fixtures::model("llama3"), |_| {})).0 > 1.0);
}

#[test]
fn an_adapter_counts_in_the_plan_and_the_fingerprint() {
    let Expected { adapters, .. } = fixtures::read("tiny/adapters.json");
    let folder = TempDir::new().unwrap();
    let model = fixtures::model("llama3");
    let lora = adapters[0].as_peft(&folder.path().join("0"));
    let slot = folder.path().join("slot");
    let plain = Plan::of(model.to_str().unwrap(), &Options::default()).unwrap().weights_bytes;
    let [whole, half] =
        [1.0, 0.5].map(|scale| load(&model, |options| options.loras = vec![Lora::new(&lora.path, scale)]));
    let values: usize = adapters[0].shapes.values().map(|shape| shape[0] * shape[1]).sum();
    assert!(whole.plan().weights_bytes >= plain + 4 * values as u64);
    answer(&whole, request(&[5, 6], 0));
    whole.save_slot(0, &slot).unwrap();
    assert!(matches!(half.restore_slot(0, &slot), Err(Error::Corrupt(_))) && whole.restore_slot(0, &slot).is_ok());
}

/// Both adapters as PEFT folders, at their own strengths.
pub(crate) fn both_adapters(folder: &Path) -> Vec<Lora> {
    let Expected { adapters, .. } = fixtures::read("tiny/adapters.json");
    vec![adapters[0].as_peft(&folder.join("0")), adapters[1].as_peft(&folder.join("1"))]
}

/// The tiny model with these adapters. `place` chooses the device.
fn load_with(place: fn(&mut Options), loras: &[Lora]) -> Model {
    load(fixtures::model("llama3"), |options| {
        place(options);
        options.window = Some(128);
        options.loras = loras.to_vec();
    })
}

/// Streams with one adapter, the other, both and neither run together on one prompt. `place` chooses the device.
fn assert_each_stream_has_its_own_adapters(place: fn(&mut Options)) {
    let folder = TempDir::new().unwrap();
    let loras = both_adapters(folder.path());
    let asked = request(&prompt(1, 40), 3);
    let [first, second] = [loras[0].scale, loras[1].scale];
    let choices =
        [([first, 0.0], &loras[..1]), ([0.0, second], &loras[1..]), ([first, second], &loras), ([0.0; 2], &[])];
    let shared = load_with(place, &loras);
    let start = |scales: [f32; 2]| {
        let mut asked = asked.clone();
        asked.lora_scales = Some(scales.into());
        shared.generate(asked).unwrap()
    };
    let alone = choices.map(|(_, own)| answer(&load_with(place, own), asked.clone()).0);
    assert!(alone[0] != alone[1] && alone[0] != alone[2] && alone[0] != alone[3]);
    for cached_tokens in [0, 39] {
        for (stream, alone) in choices.map(|(scales, _)| start(scales)).into_iter().zip(&alone) {
            let (tokens, summary) = finish(stream);
            assert!(tokens == *alone);
            assert_eq!(summary.cached_tokens, cached_tokens);
        }
    }
    let snapshot = shared.snapshot();
    assert!(snapshot.stream_steps > snapshot.steps, "no step had two streams");
}

#[test]
fn streams_with_different_adapters_share_a_batch_and_each_has_the_bits_of_its_lone_run() {
    assert_each_stream_has_its_own_adapters(|options| options.device = Device::Cpu);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn streams_with_different_adapters_share_a_batch_on_cuda_too() {
    assert_each_stream_has_its_own_adapters(crate::cuda::on_gpu);
}

/// A training loop's use: each new adapter is written over the last, and swapped in while a stream runs.
fn assert_adapters_come_and_go(place: fn(&mut Options)) {
    let Expected { adapters, .. } = fixtures::read("tiny/adapters.json");
    let folder = TempDir::new().unwrap();
    let loras = both_adapters(folder.path());
    let asked = request(&prompt(1, 40), 4);
    let [neither, first, second, both] =
        [&[], &loras[..1], &loras[1..], &loras].map(|own| answer(&load_with(place, own), asked.clone()).0);
    let model = load_with(place, &[]);
    let assert_answer = |expected: &[tallow::Token], cached_tokens: usize| {
        let (tokens, summary) = answer(&model, asked.clone());
        assert!(tokens == expected);
        assert_eq!(summary.cached_tokens, cached_tokens);
    };
    let checkpoint = folder.path().join("checkpoint");
    let load_checkpoint = |index: usize| {
        let loaded = model.load_lora(adapters[index].as_peft(&checkpoint)).unwrap();
        fs::remove_dir_all(&checkpoint).unwrap();
        loaded
    };
    // This stream is slow until it is released, so that the changes fall between its steps.
    let start_held = || {
        let (permit, permits) = std::sync::mpsc::channel::<()>();
        let permits = std::sync::Mutex::new(permits);
        let mut held = asked.clone();
        held.logits_processor = Some(tallow::LogitsProcessor::new(move |_, _| {
            permits.lock().unwrap().recv_timeout(std::time::Duration::from_millis(50)).ok();
        }));
        (model.generate(held).unwrap(), permit)
    };

    let (without, release) = start_held();
    assert_eq!(load_checkpoint(0), 0);
    drop(release);
    assert!(finish(without).0 == neither);
    assert_answer(&first, 0);

    let (with_first, release) = start_held();
    model.drop_lora(0).unwrap();
    assert_eq!(load_checkpoint(1), 0);
    drop(release);
    assert!(finish(with_first).0 == first);
    assert_answer(&second, 0);

    // The first comes back in the place that the second had.
    model.drop_lora(0).unwrap();
    load_checkpoint(0);
    assert!(answer(&model, asked.clone()).0 == first);
    assert_eq!(load_checkpoint(1), 1);
    assert_answer(&both, 0);
    model.drop_lora(0).unwrap();
    model.drop_lora(0).unwrap();
    assert!(answer(&model, asked.clone()).0 == neither);
    assert!(matches!(model.drop_lora(0), Err(Error::Invalid(_))));

    let loaded_with_both = load_with(place, &loras);
    answer(&loaded_with_both, asked.clone());
    loaded_with_both.drop_lora(0).unwrap();
    assert!(answer(&loaded_with_both, asked).0 == second);
}

#[test]
fn adapters_that_come_and_go_while_serving_give_the_bits_of_a_model_loaded_with_them() {
    assert_adapters_come_and_go(|options| options.device = Device::Cpu);
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn adapters_come_and_go_on_a_model_that_is_split_with_a_gpu() {
    assert_adapters_come_and_go(|options| {
        crate::cuda::on_gpu(options);
        options.gpu_layers = Some(2);
    });
}

#[test]
fn an_adapter_that_cannot_be_loaded_while_serving_changes_nothing() {
    let Expected { mut adapters, .. } = fixtures::read("tiny/adapters.json");
    let folder = TempDir::new().unwrap();
    let model = load(fixtures::model("llama3"), |_| {});
    let asked = request(&prompt(1, 10), 2);
    let before = answer(&model, asked.clone()).0;

    let diverged = adapters[0].as_peft(&folder.path().join("diverged"));
    let with_nan = adapters[0].tensors().map(|(name, tensor)| {
        let factor = if name.contains("lora_A") { f64::NAN } else { 1.0 };
        (name, (tensor * factor).unwrap())
    });
    candle_core::safetensors::save(&with_nan.collect(), diverged.path.join("adapter_model.safetensors")).unwrap();
    adapters[0].shapes.insert("base_model.model.model.layers.7.mlp.up_proj.lora_A.weight".into(), vec![4, 128]);
    let foreign = adapters[0].as_peft(&folder.path().join("foreign"));
    let absent = Lora::new(folder.path().join("absent"), 1.0);
    for (lora, words) in [(diverged, "NaN"), (foreign, "another model"), (absent, "absent")] {
        let refusal = model.load_lora(lora).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    assert!(model.loras().is_empty() && answer(&model, asked).0 == before);
}

#[test]
fn adapters_that_are_loaded_at_other_scales_can_be_set_to_match_peft() {
    let folder = TempDir::new().unwrap();
    let loras = both_adapters(folder.path());
    let mut recipe = Recipe::of("llama3");
    recipe.case = fixtures::read::<Expected>("tiny/adapters.json").case;
    for device in [Device::Cpu, Device::CandleCpu] {
        let model: Model = load(fixtures::model("llama3"), |options| {
            options.loras = vec![Lora::new(&loras[0].path, 0.0), Lora::new(&loras[1].path, -3.0)];
            options.quant = Some(Quant::F32);
            options.device = device;
        });
        assert!(recipe.distance(&model).0 > 1.0);
        model.set_lora_scales(&[loras[0].scale, loras[1].scale]).unwrap();
        assert!(recipe.distance(&model).0 < 0.005);
        let refused = (0..2).filter_map(|slot| model.save_slot(slot, folder.path().join("slot")).err());
        assert!(refused.into_iter().any(|error| error.to_string().contains("other LoRA scales")));
    }
}

#[test]
fn a_request_or_the_route_sets_the_scales_over_http() {
    let folder = TempDir::new().unwrap();
    let path = both_adapters(folder.path()).remove(0).path;
    let server =
        Server::start(fixtures::model("llama3"), &["--lora", path.to_str().unwrap(), "--lora-init-without-apply"]);
    let body = json!({"prompt": "Hi", "n_predict": 12, "temperature": 0});
    let ask = |extra| server.ok("/completion", &with(&body, extra))["content"].clone();
    let listed = || server.get("/lora-adapters").json(200);
    assert_eq!(listed(), json!([{"id": 0, "path": path, "scale": 0.0}]));
    let plain = ask(json!({}));
    let adapted = ask(json!({"lora": [{"id": 0, "scale": 1}]}));
    assert_ne!(adapted, plain);

    server.ok("/lora-adapters", &json!([{"id": 0, "scale": 1}]));
    assert_eq!((&listed()[0]["scale"], ask(json!({}))), (&json!(1.0), adapted));
    assert_eq!(ask(json!({"lora": [{"id": 0, "scale": 0}]})), plain);
    let refusal = server.post("/completion", &with(&body, json!({"lora": [{"id": 1, "scale": 1}]})));
    assert!(refusal.json(400).to_string().contains("no LoRA adapter 1"));
}

#[test]
fn the_flags_take_llama_servers_spellings_and_name_a_bad_adapter() {
    let Expected { mut adapters, .. } = fixtures::read("tiny/adapters.json");
    let folder = TempDir::new().unwrap();
    let text = |path: PathBuf| path.into_os_string().into_string().unwrap();
    let lora = text(adapters[0].as_peft(&folder.path().join("0")).path);
    let ask = |model: &str, flags: &[&str]| {
        run(&[&["run", &text(fixtures::model(model)), "Hi", "-n", "12", "-s", "1"], flags].concat(), "")
    };
    let answer = |flags: &[&str]| ask("llama3", flags).success();
    assert_eq!(answer(&["--lora-scaled", &lora, "0"]), answer(&[]));
    assert_eq!(answer(&["--lora-scaled", &format!("{lora}:1")]), answer(&["--lora", &lora]));
    assert_ne!(answer(&["--lora", &lora]), answer(&[]));
    ask("mistral", &["--lora", &lora]).assert_failure(&["another model", "shape"]);
    adapters[0].shapes.insert("base_model.model.model.layers.7.mlp.up_proj.lora_A.weight".into(), vec![4, 128]);
    ask("llama3", &["--lora", &text(adapters[0].as_peft(&folder.path().join("1")).path)])
        .assert_failure(&["another model", "layers.7"]);
    adapters[1].shapes.insert("base_model.model.model.vision_model.q_proj.lora_A.weight".into(), vec![4, 128]);
    ask("llama3", &["--lora", &text(adapters[1].as_peft(&folder.path().join("3")).path)])
        .assert_failure(&["vision encoder"]);
    adapters[1].config = with(&adapters[1].config, json!({"use_dora": true}));
    ask("llama3", &["--lora", &text(adapters[1].as_peft(&folder.path().join("2")).path)]).assert_failure(&["use_dora"]);
}
