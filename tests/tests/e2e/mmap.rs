//! Running from a packed copy of the weights that is mapped.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tallow::{Model, Options, Quant};
use tallow_tests::command::{Outcome, tallow};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, load, prompt, request};
use tallow_tests::shapes::TINY_QWEN3_MOE;
use tempfile::TempDir;

fn mapped(model: impl AsRef<Path>, copies: &TempDir, set: impl FnOnce(&mut Options)) -> Model {
    load(model, |options| {
        options.mmap = Some(true);
        options.packed_copies = Some(copies.path().into());
        set(options);
    })
}

fn bits(model: &Model) -> Vec<tallow::Token> {
    answer(model, request(&prompt(1, 40), 3)).0
}

fn only_copy(copies: &TempDir) -> PathBuf {
    let mut files = Vec::from_iter(copies.path().read_dir().unwrap().map(|entry| entry.unwrap().path()));
    files.retain(|file| file.extension().is_some_and(|kind| kind == "packed"));
    assert_eq!(files.len(), 1, "{files:?}");
    files.remove(0)
}

#[test]
fn each_model_gives_the_same_bits_mapped_and_its_plan_tells_the_two_apart() {
    let quants = [Quant::Q8_0, Quant::F16, Quant::Q4_0].into_iter().cycle();
    let gguf = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
    TINY_QWEN3_MOE.write(&gguf);
    let folders = fixtures::names().map(fixtures::model).zip(quants.map(Some));
    for (model, quant) in folders.chain([(gguf.to_path_buf(), None)]) {
        let copies = TempDir::new().unwrap();
        let resident = load(&model, |options| options.quant = quant);
        let mapped = mapped(&model, &copies, |options| options.quant = quant);
        assert!(bits(&mapped) == bits(&resident), "{model:?}");
        let [resident, mapped] = [resident.plan(), mapped.plan()];
        assert_eq!([mapped.weights_bytes, mapped.mapped_bytes, resident.mapped_bytes], [0, resident.weights_bytes, 0]);
    }
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn on_cuda_the_experts_that_stay_on_the_cpu_are_mapped() {
    let copies = TempDir::new().unwrap();
    let split = |options: &mut Options| {
        crate::cuda::on_gpu(options);
        options.cpu_moe_layers = Some(2);
        options.window = Some(64);
    };
    let model = fixtures::model("qwen3-moe");
    let mapped = mapped(&model, &copies, split);
    assert!(mapped.plan().mapped_bytes > 0 && mapped.plan().weights_bytes > 0);
    assert!(bits(&mapped) == bits(&load(&model, split)));
}

#[test]
fn a_second_start_maps_the_same_copy_and_a_stale_or_cut_one_is_written_again() {
    let [model, copies] = [0; 2].map(|_| TempDir::new().unwrap());
    let mut recipe = Recipe::of("llama3");
    recipe.write(model.path(), 1);
    let start = || bits(&mapped(&model, &copies, |_| ()));
    let expected = start();
    let copy = only_copy(&copies);
    let whole = fs::read(&copy).unwrap();
    let written_at = copy.metadata().unwrap().modified().unwrap();
    assert!(start() == expected && copy.metadata().unwrap().modified().unwrap() == written_at);

    // The file ends with 8 bytes of its time, and 44 of its header.
    let weights = ..whole.len() - 52;
    let mut otherwise_packed = whole.clone();
    otherwise_packed[weights].reverse();
    let mut touched = whole.clone();
    touched[weights.end / 2] ^= 1;
    for (damaged, keeps_its_time) in
        [(&whole[..whole.len() / 2], true), (&[], true), (&otherwise_packed, true), (&touched, false)]
    {
        fs::write(&copy, damaged).unwrap();
        if keeps_its_time {
            File::options().write(true).open(&copy).unwrap().set_modified(written_at).unwrap();
        }
        assert!(start() == expected && fs::read(&copy).unwrap()[weights] == whole[weights]);
    }

    // The model's own file is not mapped, and a running model keeps the copy that it has.
    let running = mapped(&model, &copies, |_| ());
    recipe.changes.push(("1.mlp.down_proj.weight".into(), 0.5, 0.0));
    recipe.write(model.path(), 1);
    assert!(start() == bits(&load(&model, |_| ())) && start() != expected);
    assert_eq!(only_copy(&copies), copy);
    File::create(model.path().join("model.safetensors")).unwrap();
    assert!(bits(&running) == expected);
}

fn run_in(home: &Path, model: &Path, flags: &[&str]) -> Outcome {
    let mut command = tallow();
    command.env("TALLOW_HOME", home).arg("run").arg(model).args(["Hi", "-n", "4", "--temp", "0", "-t", "1"]);
    Outcome::of(command.args(flags), "")
}

#[test]
fn with_no_place_for_the_copy_weights_that_fit_are_loaded_and_the_log_says_so() {
    let home = TempDir::new().unwrap();
    let model = fixtures::model("llama3");
    fs::write(home.path().join("packed"), "a file is in the folder's place").unwrap();
    let outcome = run_in(home.path(), &model, &["--mmap"]);
    assert!(outcome.stderr.contains("loaded into memory, and not mapped"), "{outcome:?}");
    assert_eq!(outcome.success(), run_in(home.path(), &model, &[]).success());
}

/// Its weights are a hole of over a terabyte in its file, which only some file systems allow.
#[test]
#[cfg(target_os = "linux")]
fn weights_that_do_not_fit_are_mapped_unasked_and_with_no_room_on_the_disk_the_error_has_both_sizes() {
    let [model, home] = [0; 2].map(|_| TempDir::new().unwrap());
    let mut recipe = Recipe::of("qwen3-moe");
    recipe.write(model.path(), 1);
    let sizes =
        serde_json::json!({"num_local_experts": 1024, "moe_intermediate_size": 1 << 20, "num_experts_per_tok": 1});
    recipe.config = tallow_tests::with(&recipe.config, sizes);
    for (name, shape) in &mut recipe.shapes {
        match name.rsplit("mlp.").next() {
            Some("gate.weight") => *shape = vec![1024, 64],
            Some("experts.gate_up_proj") => *shape = vec![1024, 2 << 20, 64],
            Some("experts.down_proj") => *shape = vec![1024, 64, 1 << 20],
            _ => {}
        }
    }
    recipe.write_zeros(model.path());
    let flags = ["-b", "1", "--quant", "f32"];
    let unasked = run_in(home.path(), model.path(), &flags);
    assert!(unasked.stderr.contains("weights are mapped, as with --mmap"), "{unasked:?}");
    unasked.assert_failure(&["packed copy of 2.3 TiB", "the disk has", "of memory, but"]);
    let refused = run_in(home.path(), model.path(), &[&flags[..], &["--no-mmap"]].concat());
    assert!(!refused.stderr.contains("mapped"), "{refused:?}");
    refused.assert_failure(&["of memory, but"]);
}
