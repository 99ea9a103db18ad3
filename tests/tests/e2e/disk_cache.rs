//! The prefix cache on disk, with real kernels. Dropping a model waits until its pages are written.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tallow::{CacheType, Model, Options, Quant, Request, Speculation};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, load, prompt, request};
use tallow_tests::server::{Server, wait_until};
use tempfile::TempDir;

fn cached_in(cache: &TempDir, model: impl AsRef<Path>, set: impl FnOnce(&mut Options)) -> Model {
    load(model, |options| {
        options.cache_dir = Some(cache.path().into());
        options.window = Some(512);
        set(options);
    })
}

/// Asserts that the answer is the cold one, and returns how many tokens were cached.
#[track_caller]
fn cached_tokens(model: &Model, mut request: Request) -> usize {
    let (tokens, summary) = answer(model, request.clone());
    request.cache_prompt = false;
    assert!(tokens == answer(model, request).0, "{}", model.info().name);
    summary.cached_tokens
}

/// The pages and checkpoints in a cache.
fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] });
    files.filter(|file| file.extension().is_some_and(|kind| kind == "page" || kind == "checkpoint")).collect()
}

/// A prompt is repeated and extended after a restart, which also changes the size of any ring.
fn assert_survives_a_restart(model: &Path, len: usize, set: impl Fn(&mut Options)) {
    let cache = TempDir::new().unwrap();
    let start = |batch_size| {
        cached_in(&cache, model, |options| {
            set(options);
            options.batch_size = batch_size;
        })
    };
    let first = prompt(1, len);
    let generated = answer(&start(512), request(&first, 4)).0;
    assert!(cached_tokens(&start(40), request(&first, 2)) >= len / 32 * 32, "{model:?}, repeated");
    let extended = [first, generated.iter().map(|token| token.id).collect(), prompt(2, 9)].concat();
    let restarted = start(40);
    let cached = cached_tokens(&restarted, request(&extended, 2));
    let expected = if restarted.plan().states > 0 { len + 3 } else { len / 32 * 32 };
    assert_eq!((cached, restarted.snapshot().disk_hits), (expected, 1), "{model:?}, extended");
}

#[test]
fn each_model_answers_from_the_disk_as_it_does_cold() {
    let cache_types = [CacheType::F16, CacheType::Q8_0].into_iter().cycle();
    for (name, cache_type) in fixtures::names().zip(cache_types) {
        assert_survives_a_restart(&fixtures::model(name), 140, |options| options.cache_type = cache_type);
    }
}

#[test]
fn so_does_a_model_with_a_draft_model() {
    let model = fixtures::model("gemma3");
    assert_survives_a_restart(&model, 140, |options| {
        options.quant = Some(Quant::F32);
        options.speculation = Speculation::Model(model.to_str().unwrap().into());
    });
}

#[test]
#[ignore = "needs TALLOW_TEST_CUDA"]
fn so_does_a_model_on_cuda_whole_and_split() {
    for (name, gpu_layers) in [("gpt-oss", None), ("qwen35", Some(3))] {
        assert_survives_a_restart(&fixtures::model(name), 40, |options| {
            crate::cuda::on_gpu(options);
            options.gpu_layers = gpu_layers;
            options.window = Some(64);
            options.parallel = 1;
        });
    }
}

#[test]
fn a_prompt_with_images_comes_back_and_spares_the_encoder() {
    for name in ["idefics3", "qwen35-vision", "gemma4-vision-large"] {
        let cache = TempDir::new().unwrap();
        let start = || cached_in(&cache, fixtures::model(name), |_| ());
        let recipe = Recipe::of(name);
        let first = start();
        let cold = answer(&first, recipe.request()).0;
        let tiles = first.snapshot().encoded_tiles;
        drop(first);
        let restarted = start();
        let (tokens, summary) = answer(&restarted, recipe.request());
        assert!(tokens == cold && summary.cached_tokens > summary.prompt_tokens / 2, "{name}: {summary:?}");
        assert!(restarted.snapshot().encoded_tiles < tiles, "{name}");
    }
}

#[test]
fn evicted_pages_come_back() {
    let cache = TempDir::new().unwrap();
    let model = cached_in(&cache, fixtures::model("llama3"), |options| {
        options.parallel = 1;
        options.window = Some(128);
    });
    for seed in [1, 2] {
        answer(&model, request(&prompt(seed, 120), 1));
        wait_until("the pages are written", || model.snapshot().disk_backlog == 0);
    }
    assert_eq!(cached_tokens(&model, request(&prompt(1, 120), 1)), 96);
}

#[test]
fn pages_of_other_weights_or_arithmetic_never_match_and_those_of_a_copy_do() {
    let cache = TempDir::new().unwrap();
    let [original, copy] = [0; 2].map(|_| TempDir::new().unwrap());
    let mut recipe = Recipe::of("llama3");
    recipe.write(original.path(), 1);
    recipe.write(copy.path(), 2);
    let cached = |model: &TempDir, set: fn(&mut Options)| {
        // A first start has to hash the weights before it finds anything.
        drop(answer(&cached_in(&cache, model, set), request(&prompt(2, 40), 0)));
        cached_tokens(&cached_in(&cache, model, set), request(&prompt(1, 100), 1))
    };
    assert_eq!([cached(&original, |_| ()), cached(&copy, |_| ())], [0, 96]);
    assert_eq!(cached(&original, |options| options.quant = Some(Quant::F16)), 0);
    assert_eq!(cached(&original, |options| options.cache_type = CacheType::Q8_0), 0);
    assert_eq!(cached(&original, |options| options.kernels = vec!["matmul=plain".into()]), 0);

    // The file keeps its name, its size and its date.
    let weights = original.path().join("model.safetensors");
    let modified = weights.metadata().unwrap().modified().unwrap();
    recipe.changes.push(("k_proj.weight".into(), 0.5, 0.0));
    recipe.write(original.path(), 1);
    fs::File::options().write(true).open(weights).unwrap().set_modified(modified).unwrap();
    if cfg!(unix) {
        assert_eq!(cached(&original, |_| ()), 0);
    }
}

fn complete(server: &Server, tokens: &[u32]) -> Value {
    let ask = json!({"prompt": tokens, "n_predict": 3, "temperature": 0, "n_probs": 5, "ignore_eos": true});
    server.ok("/completion", &ask)["completion_probabilities"].take()
}

fn serve(name: &str, cache: &Path, flags: &[&str]) -> Server {
    Server::start(fixtures::model(name), &[&["--cache-dir", cache.to_str().unwrap(), "-b", "48"], flags].concat())
}

#[test]
fn a_server_that_is_killed_at_random_and_whose_files_are_damaged_answers_as_a_cold_one() {
    let random = &mut StdRng::seed_from_u64(0);
    for name in ["llama3", "qwen35"] {
        let cache = TempDir::new().unwrap();
        let prompts = Vec::from_iter((0..3).map(|seed| [prompt(9, 100), prompt(seed, 200)].concat()));
        let cold = Server::start(fixtures::model(name), &[]);
        let expected = Vec::from_iter(prompts.iter().map(|tokens| complete(&cold, tokens)));
        let [mut hits, mut failed_reads] = [0.0; 2];
        for round in 0..10 {
            let server = serve(name, cache.path(), &[]);
            for (tokens, expected) in prompts.iter().zip(&expected) {
                assert_eq!(complete(&server, tokens), *expected, "{name} in round {round}");
            }
            hits += server.metric("tallow_disk_cache_hits_total");
            failed_reads += server.metric("tallow_disk_cache_failed_reads_total");
            // It is killed while it writes the pages of another prompt.
            let _connection = server.open("/completion", &json!({"prompt": prompt(100 + round, 2000), "n_predict": 1}));
            std::thread::sleep(Duration::from_micros(random.random_range(0..30_000)));
            drop(server);

            let files = files_in(cache.path());
            for file in files.choose_multiple(random, files.len() / 8) {
                let mut bytes = fs::read(file).unwrap();
                let at = random.random_range(0..bytes.len());
                if random.random_bool(0.8) {
                    bytes[at] ^= random.random_range(1..=255)
                } else {
                    bytes.truncate(at.max(1))
                }
                fs::write(file, bytes).unwrap();
            }
        }
        assert!(hits > 0.0 && failed_reads > 0.0, "{name}: {hits} hits, {failed_reads} failed reads");
    }
}

#[test]
fn the_cache_is_its_owners_alone_stays_under_its_limit_and_can_be_shown_and_cleared() {
    let cache = TempDir::new().unwrap();
    let folder = cache.path().to_str().unwrap();
    fs::write(cache.path().join("mine.page"), "not Tallow's").unwrap();
    let server = serve("llama3", cache.path(), &["--cache-disk", "128K"]);
    complete(&server, &prompt(1, 1000));
    wait_until("the pages are written", || server.metric("tallow_disk_cache_backlog") == 0.0);
    // A page has 32 tokens of 2 layers, with a key and a value of 32 halves. With its header it takes three blocks of 4 KiB.
    assert_eq!(server.metric("tallow_disk_cache_written_bytes_total"), 31.0 * 8192.0);
    let own_files = files_in(&cache.path().join("tallow-kv-1"));
    assert_eq!(own_files.len(), 10);
    #[cfg(unix)]
    for path in own_files[0].ancestors().take(3) {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0, "{path:?}");
    }
    let shown = run(&["cache", "--cache-dir", folder], "").success();
    let row = Vec::from_iter(shown.lines().nth(1).unwrap().split_whitespace());
    assert_eq!(row[..5], ["llama3", "10", "0", "120.00", "KiB"], "{shown}");

    run(&["cache", "clear", "--cache-dir", folder], "").success();
    assert_eq!(files_in(cache.path()), [cache.path().join("mine.page")]);
    complete(&server, &prompt(2, 40));
    wait_until("the cache fills again", || files_in(cache.path()).len() == 2);
    run(&["cache", "--cache-dir", "/no/such/folder"], "").assert_failure(&["/no/such/folder"]);
}

#[test]
fn a_folder_that_cannot_be_written_costs_only_the_cache_and_is_logged_once() {
    let cache = TempDir::new().unwrap();
    let file = cache.path().join("a file");
    fs::write(&file, "").unwrap();
    let without = serve("llama3", &file, &[]);
    without.logged("there is no cache on disk");

    let server = serve("llama3", cache.path(), &[]);
    let own_folder = cache.path().join("tallow-kv-1");
    wait_until("the folder is gone", || fs::remove_dir_all(&own_folder).is_ok() && fs::write(&own_folder, "").is_ok());
    for seed in 0..3 {
        assert_eq!(complete(&server, &prompt(seed, 200)), complete(&without, &prompt(seed, 200)));
    }
    wait_until("it has given up on the pages", || server.metric("tallow_disk_cache_backlog") == 0.0);
    server.logged("cannot write the cache");
    assert_eq!(server.log().matches("cannot write the cache").count(), 1);
}
