use std::cell::RefCell;
use std::fs;
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use super::mock::{Mock, Refusal, content, sha256};
use super::*;
use crate::Quant;
use crate::definition::tests::sample::Sample;

const MODEL: &str = "m-Q4_K_M.gguf";

/// A mock hub, and a user with an empty `HF_HOME`.
struct World {
    mock: Mock,
    home: TempDir,
}

impl World {
    fn new(files: &[&str]) -> World {
        World { mock: Mock::serving(files), home: TempDir::new().unwrap() }
    }

    fn hub(&self, extra: &[(&str, &str)]) -> Hub {
        let usual = [("HF_ENDPOINT", &*self.mock.url), ("HF_HOME", self.home.path().to_str().unwrap())];
        Hub::new(|key| extra.iter().chain(&usual).find(|pair| pair.0 == key).map(|pair| pair.1.into())).unwrap()
    }

    fn locate_with(&self, name: &str, env: &[(&str, &str)]) -> Result<Location> {
        self.hub(env).locate(&HubName::parse(name).unwrap(), &|_| {})
    }

    fn locate(&self, name: &str) -> Result<Location> {
        self.locate_with(name, &[])
    }

    /// What `owner/name` now holds.
    fn read(&self) -> Vec<u8> {
        fs::read(self.locate("owner/name").unwrap().path).unwrap()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--name").join(path)
    }

    fn downloaded(&self) -> Vec<String> {
        self.mock.downloads().into_iter().map(|(file, _)| file).collect()
    }

    fn starts(&self) -> Vec<usize> {
        self.mock.downloads().into_iter().map(|(_, start)| start).collect()
    }
}

#[track_caller]
fn assert_fails(result: Result<Location>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_download_lands_in_the_standard_layout_and_happens_once() {
    let world = World::new(&["config.json", "model.safetensors", "pytorch_model.bin", "tokenizer.json"]);
    let location = world.locate("owner/name:q4_k_m").unwrap();
    let commit = "a".repeat(40);
    assert_eq!(
        location,
        Location { path: world.cached("snapshots").join(&commit), projector: None, quant: Some(Quant::Q4_K_M) }
    );
    assert_eq!(world.downloaded(), ["config.json", "tokenizer.json", "model.safetensors"]);
    assert_eq!(fs::read_to_string(world.cached("refs/main")).unwrap(), commit);
    assert_eq!(crate::source::Source::open(&location.path).unwrap().name(), "owner/name");
    // The second is what `git hash-object` prints.
    let blobs = [
        ("model.safetensors", &*sha256(&content("model.safetensors"))),
        ("config.json", "230d5f4da0da586aad26ead694ea67cd15bd6df1"),
    ];
    for (file, hash) in blobs {
        // Windows gets a hard link.
        let link = cfg!(unix).then(|| Path::new("../../blobs").join(hash));
        assert_eq!(fs::read_link(location.path.join(file)).ok(), link);
        assert_eq!(fs::read(location.path.join(file)).unwrap(), content(file));
    }
    assert_eq!(world.locate("owner/name").unwrap(), Location { quant: None, ..location });
    assert_eq!(world.downloaded(), [""; 0]);
    assert_fails(world.locate("owner/name:Q3_K_S"), "Choose one of f32, f16");
}

#[test]
fn a_tag_picks_one_gguf_model_with_its_shards_and_its_projector() {
    let shards = ["Q8_0/my #1-Q8_0-00001-of-00002.gguf", "Q8_0/my #1-Q8_0-00002-of-00002.gguf"];
    let others = ["m-BF16.gguf", "mmproj-F16.gguf", "m-Q4_0_4_4.gguf", MODEL, "m-Q6_K-00001-of-00002.gguf"];
    let world = World::new(&[&shards[..], &others].concat());
    for (name, files) in [("owner/name", &[MODEL][..]), ("owner/name:q8_0", &shards), ("owner/name:bf16", &others[..1])]
    {
        let Location { path, projector, .. } = world.locate(name).unwrap();
        assert_eq!([path, projector.unwrap()].map(|file| fs::read(file).unwrap()), [files[0], others[1]].map(content));
        // The first name brings the projector.
        assert_eq!(world.downloaded(), [&others[1..][..usize::from(files == [MODEL])], files].concat());
    }
    for tag in ["F16", "Q4_0", "Q4_K"] {
        assert_fails(world.locate(&format!("owner/name:{tag}")), "for one of \"m-BF16.gguf\", \"m-Q4_K_M.gguf\"");
    }
    assert_fails(world.locate("owner/name:Q6_K"), "lacks the shard \"m-Q6_K-00002-of-00002.gguf\"");
    assert_eq!(world.downloaded(), [""; 0]);
    assert_fails(World::new(&["mmproj-F16.gguf"]).locate("owner/name"), "holds no GGUF or safetensors model");
    assert_eq!(World::new(&["mmproj-F16.gguf", "only.gguf"]).read(), content("only.gguf"));
}

#[test]
fn sharded_safetensors_follow_their_index() {
    let world =
        World::new(&["config.json", "a.safetensors", "b.safetensors", "consolidated.safetensors", "tokenizer.json"]);
    let index = br#"{"weight_map": {"x": "b.safetensors", "y": "a.safetensors", "z": "a.safetensors"}}"#;
    world.mock.state().files.insert("model.safetensors.index.json".into(), index.to_vec());
    world.locate("owner/name").unwrap();
    assert_eq!(
        world.downloaded(),
        ["config.json", "tokenizer.json", "model.safetensors.index.json", "a.safetensors", "b.safetensors"]
    );
}

#[test]
fn a_model_that_cannot_run_is_refused_before_its_weights_are_fetched() {
    let llama = |setting: serde_json::Value| Sample::folder().with(setting).settings.to_string();
    for (config, words) in [
        (r#"{"model_type": "mamba"}"#.to_owned(), "the architecture \"mamba\""),
        (llama(json!({"hidden_act": "mish"})), "mish"),
        (llama(json!({"rope_scaling": {"type": "dynamic", "factor": 2}})), "dynamic"),
        (llama(json!({"quantization_config": {"quant_method": "gptq"}})), "gptq"),
    ] {
        let world = World::new(&["model.safetensors", "tokenizer.json"]);
        world.mock.state().files.insert("config.json".into(), config.into());
        assert_fails(world.locate("owner/name"), words);
        assert_eq!(world.downloaded(), ["config.json", "tokenizer.json"]);
    }
}

#[test]
fn a_repository_with_no_tokenizer_is_refused_before_its_weights_are_fetched() {
    let world = World::new(&["config.json", "model.safetensors", "vocab.txt"]);
    assert_fails(world.locate("owner/name"), "tokenizer.json");
    assert_eq!(world.downloaded(), ["config.json"]);
}

#[test]
fn a_gguf_file_that_cannot_run_is_refused_by_its_first_bytes() {
    for (setting, words) in
        [(json!({"general.architecture": "mamba"}), "mamba"), (json!({"llama.rope.scaling.type": "odd"}), "odd")]
    {
        let world = World::new(&[]);
        world.mock.state().files.insert(MODEL.into(), Sample::gguf().with(setting).bytes());
        assert_fails(world.locate("owner/name"), words);
        assert_eq!(cache::files_in(&world.cached("")), [""; 0]);
    }
}

#[test]
fn a_drafter_is_taken_for_the_model_only_if_the_tag_names_it() {
    let drafters = ["MTP/m-Q4_0-MTP.gguf", "mtp-m-Q4_0.gguf", "eagle3-m-Q4_K_M.gguf", "dflash-m-Q4_0.gguf"];
    // This one is a whole model with its head inside.
    let model = "a-longer-name-MTP-Q8_0.gguf";
    let world = World::new(&[&drafters[..], &[model]].concat());
    assert_eq!(world.read(), content(model));
    assert_fails(world.locate("owner/name:Q4_0"), "has no Q4_0 file");
    assert_eq!(fs::read(world.locate("owner/name:Q4_0-MTP").unwrap().path).unwrap(), content(drafters[0]));
}

#[test]
fn a_broken_download_resumes_in_the_next_run() {
    let world = World::new(&[MODEL]);
    world.mock.state().stop_at = Some(400);
    assert_fails(world.locate("owner/name"), "broke off at byte 400 of 1,000");
    assert_fails(world.locate_with("owner/name", &[("HF_HUB_OFFLINE", "1")]), "HF_HUB_OFFLINE");
    assert_eq!(world.starts(), [0, 400, 400, 400]);

    world.mock.state().stop_at = None;
    let reports = RefCell::new(Vec::new());
    let report =
        |download: Download| reports.borrow_mut().push((download.file.to_owned(), download.done, download.total));
    let location = world.hub(&[]).locate(&HubName::parse("owner/name").unwrap(), &report).unwrap();
    assert_eq!((fs::read(location.path).unwrap(), world.starts()), (content(MODEL), vec![400]));
    let reports = reports.into_inner();
    assert_eq!([&reports[0], reports.last().unwrap()], [&(MODEL.into(), 400, 1000), &(MODEL.into(), 1000, 1000)]);
}

#[test]
fn a_download_outlasts_a_connection_that_keeps_dropping() {
    let world = World::new(&[MODEL]);
    world.mock.state().bytes_per_answer = Some(220);
    assert_eq!((world.read(), world.starts()), (content(MODEL), vec![0, 220, 440, 660, 880]));
}

#[test]
fn a_useless_partial_file_is_replaced() {
    for (partial, ignore_range, starts) in [(300, true, &[300][..]), (300, false, &[300, 0]), (2000, false, &[0])] {
        let world = World::new(&[MODEL]);
        world.mock.state().ignore_range = ignore_range;
        fs::create_dir_all(world.cached("blobs")).unwrap();
        fs::write(world.cached(&format!("blobs/{}.incomplete", sha256(&content(MODEL)))), vec![0; partial]).unwrap();
        assert_eq!((world.read(), &world.starts()[..]), (content(MODEL), starts));
    }
}

#[test]
fn a_file_with_the_wrong_hash_is_not_kept() {
    for files in [&[MODEL][..], &["config.json", "model.safetensors"]] {
        let world = World::new(files);
        world.mock.state().flip_a_bit = true;
        assert_fails(world.locate("owner/name"), &format!("{:?} of owner/name arrived damaged", files[0]));
        assert_eq!(cache::files_in(&world.cached("")), [""; 0]);
    }
}

#[test]
fn a_cached_file_that_was_cut_or_lost_is_fetched_again() {
    let world = World::new(&[MODEL]);
    let blob = world.locate("owner/name").unwrap().path.canonicalize().unwrap();
    fs::write(&blob, "cut").unwrap();
    assert_eq!(world.read(), content(MODEL));
    fs::remove_file(&blob).unwrap();
    assert_eq!(world.read(), content(MODEL));
}

#[test]
fn the_cached_copy_serves_when_the_hub_does_not() {
    let world = World::new(&[MODEL, "m-Q8_0.gguf"]);
    let old = world.locate("owner/name").unwrap();
    world.mock.state().commit = "b".repeat(40);
    let new = world.locate("owner/name:Q8_0").unwrap();
    for (status, words) in [(0, "cannot download owner/name"), (503, "answered 503"), (401, "set HF_TOKEN")] {
        world.mock.state().status = Some(status);
        assert_eq!(world.locate("owner/name:Q4_K_M").unwrap(), old);
        assert_eq!(world.locate("owner/name:Q8_0").unwrap(), new);
        assert_fails(world.locate("owner/name:F16"), words);
    }
    world.mock.state().requests.clear();
    assert_eq!(world.locate_with("owner/name:Q8_0", &[("HF_HUB_OFFLINE", "True")]).unwrap(), new);
    assert!(world.mock.state().requests.is_empty());
}

#[test]
fn a_refusal_gives_its_status_and_its_words() {
    let page = "<html><style>p { color: red }</style><h1>Blocked</h1>\n<p>by your proxy</p></html>";
    let cases = [
        (403, "X-Error-Message: Access is restricted.\r\n", "other", r#"403 Forbidden: "Access is restricted.""#),
        (401, "", r#"{"error": "Invalid credentials"}"#, r#"401 Unauthorized: "Invalid credentials""#),
        (404, "", "", "404 Not Found. "),
        (403, "", page, r#"403 Forbidden: "Blocked by your proxy""#),
        (451, "", "Not in\r\nyour \x1b region", r#"451 Unavailable For Legal Reasons: "Not in your region""#),
        (400, "", "Bad header: Bearer made-up", r#"400 Bad Request: "Bad header: Bearer ***""#),
        (500, "", &"é".repeat(100_000), &format!("500 Internal Server Error: \"{}…\"", "é".repeat(400))),
    ];
    for (status, headers, body, words) in cases {
        for path in ["/revision/", "/tree/", "/resolve/"] {
            let world = World::new(&[MODEL]);
            world.mock.state().refusal = Some(Refusal { path, headers, body: body.into(), ..Refusal::always(status) });
            assert_fails(world.locate_with("owner/name", &[("HF_TOKEN", "made-up")]), words);
        }
    }
}

#[test]
fn a_rate_limit_is_waited_out_for_as_long_as_its_headers_say() {
    let dates = "Date: Sun, 06 Nov 1994 08:49:37 GMT\r\nRetry-After: Sun, 06 Nov 1994 08:49:39 GMT\r\n";
    let cases = [
        ("/revision/", "Retry-After: 2\r\n", 2),
        ("/tree/", dates, 2),
        // A quota that is not used up is no reason to wait, or this one would be too long to wait for.
        ("/resolve/", "RateLimit: \"api\";r=7;t=9000, \"resolvers\";r=0;t=2\r\n", 2),
        ("/resolve/", "Retry-After: soon\r\n", 1),
    ];
    std::thread::scope(|scope| {
        for (path, headers, seconds) in cases {
            scope.spawn(move || {
                let world = World::new(&[MODEL]);
                world.mock.state().refusal = Some(Refusal { path, headers, times: 1, ..Refusal::always(429) });
                assert_eq!(world.read(), content(MODEL));
                let mut requests = world.mock.state().requests.clone();
                requests.retain(|request| request.path.contains(path));
                assert_eq!(requests.len(), 2, "{headers}");
                assert!(requests[1].arrived - requests[0].arrived >= Duration::from_secs(seconds), "{headers}");
            });
        }
    });
}

#[test]
fn a_rate_limit_that_is_too_long_or_never_ends_is_an_error() {
    let cases = [
        ("Retry-After: 3600\r\n", "in 3600 s", 1),
        ("Retry-After: 18446744073709551615\r\n", "in 18446744073709551615 s", 1),
        ("Retry-After: 0\r\n", "in 0 s", 6),
    ];
    for (headers, when, tries) in cases {
        let world = World::new(&[MODEL]);
        let refusal = Refusal { path: "/resolve/", headers, body: "Slow down".into(), ..Refusal::always(429) };
        world.mock.state().refusal = Some(refusal);
        assert_fails(world.locate("owner/name"), &format!("429 Too Many Requests: \"Slow down\". Try again {when}"));
        assert_eq!(world.downloaded().len(), tries, "{headers}");
    }
}

#[test]
fn no_rate_limit_is_waited_out_when_a_cached_copy_would_do() {
    let world = World::new(&[MODEL]);
    let cached = world.locate("owner/name").unwrap();
    world.mock.state().requests.clear();
    world.mock.state().refusal = Some(Refusal { headers: "Retry-After: 1\r\n", ..Refusal::always(429) });
    assert_eq!(world.locate("owner/name").unwrap(), cached);
    assert_eq!(world.mock.state().requests.len(), 1);
}

#[test]
fn a_new_commit_fetches_only_what_changed() {
    let world = World::new(&["config.json", "model.safetensors", "tokenizer.json"]);
    world.locate("owner/name").unwrap();
    world.mock.downloads();
    world.mock.state().commit = "b".repeat(40);
    let changed = [content("tokenizer.json"), b"\n".to_vec()].concat();
    world.mock.state().files.insert("tokenizer.json".into(), changed.clone());
    let location = world.locate("owner/name").unwrap();
    assert_eq!(world.downloaded(), ["tokenizer.json"]);
    assert_eq!(fs::read(location.path.join("tokenizer.json")).unwrap(), changed);
    assert_eq!(world.locate_with("owner/name", &[("HF_HUB_OFFLINE", "1")]).unwrap(), location);
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let world = World::new(&[MODEL, "m-Q8_0.gguf"]);
    let storage = Mock::serving(&[MODEL]);
    let tokens = |mock: &Mock| {
        let mut tokens: Vec<_> = mock.state().requests.drain(..).map(|request| request.authorization).collect();
        tokens.dedup();
        tokens
    };
    fs::write(world.home.path().join("token"), "stored\r\n").unwrap();
    world.mock.state().redirect = Some(storage.url.clone());
    world.locate_with("owner/name", &[("HF_TOKEN", "given")]).unwrap();
    assert_eq!((tokens(&world.mock), tokens(&storage)), (vec![Some("Bearer given".into())], vec![None]));

    world.mock.state().redirect = Some(String::new());
    world.locate_with("owner/name:Q8_0", &[("HF_TOKEN", "")]).unwrap();
    assert_eq!(tokens(&world.mock), [Some("Bearer stored".into())]);
}

#[test]
fn names_from_the_hub_stay_inside_the_cache() {
    let outside = TempDir::new().unwrap();
    let absolute = format!("{}/m-Q4_K_M.gguf", outside.path().display());
    let world = World::new(&["../../../../m-Q4_K_M.gguf", &absolute, "..\\m-Q4_K_M.gguf"]);
    assert_fails(world.locate("owner/name"), "holds no GGUF");

    world.mock.state().files.insert(MODEL.into(), content(MODEL));
    world.mock.state().false_hash = Some("../../../blob");
    assert_fails(world.locate("owner/name"), "gated");
    world.mock.state().commit = "../../../commit".into();
    assert_fails(world.locate("owner/name"), "is not a commit");
    assert_eq!([cache::files_in(world.home.path()), cache::files_in(outside.path())].concat(), [""; 0]);
}

#[test]
fn callers_that_want_one_file_at_once_download_it_once() {
    let world = World::new(&[MODEL]);
    // Each broken answer makes the downloader pause, so the others surely arrive meanwhile.
    world.mock.state().bytes_per_answer = Some(500);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_eq!(world.read(), content(MODEL)));
        }
    });
    assert_eq!(world.starts(), [0, 500]);
}

#[test]
fn the_cache_is_where_the_environment_says() {
    let world = World::new(&[]);
    let cache = |env| world.hub(env).cache;
    assert_eq!(cache(&[("HF_HUB_CACHE", "/c"), ("HF_HOME", "/h")]), Path::new("/c"));
    assert_eq!(cache(&[("HF_HOME", "/h"), ("XDG_CACHE_HOME", "/x")]), Path::new("/h/hub"));
    assert_eq!(cache(&[("HF_HOME", ""), ("XDG_CACHE_HOME", "/x")]), Path::new("/x/huggingface/hub"));
    assert_eq!(cache(&[("HF_HOME", "~/h")]), std::env::home_dir().unwrap().join("h/hub"));
    assert_fails(world.locate_with("owner/name", &[("HF_ENDPOINT", "no scheme")]), "HF_ENDPOINT is \"no scheme\"");
}
