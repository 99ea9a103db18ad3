//! Many models: names, stores, and who is loaded when.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use tallow_tests::command::{Outcome, tallow};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::server::{Reply, Server, wait_until};
use tallow_tests::{gguf, hub, items, with};
use tempfile::TempDir;

/// A command whose home, hub cache and Ollama store are in `folder`.
fn command(folder: &Path, args: &[&str]) -> Command {
    let mut command = tallow();
    command.envs(
        [("TALLOW_HOME", "home"), ("HF_HUB_CACHE", "hub"), ("OLLAMA_MODELS", "ollama")]
            .map(|(name, own)| (name, folder.join(own))),
    );
    command.env("NO_PROXY", "127.0.0.1").env_remove("HF_HUB_OFFLINE").args(args);
    command
}

fn ready(command: &mut Command) -> Server {
    let mut server = Server::spawn(command.args(["-t", "1"]));
    server.wait_until_loaded();
    server
}

/// A server of the models `a`, `b` and `c`, which are alike but for their files.
fn three(flags: &[&str]) -> (Server, TempDir) {
    let folder = TempDir::new().unwrap();
    let mut command = command(folder.path(), &["serve", "--ignore-eos"]);
    for name in ["a", "b", "c"] {
        let path = folder.path().join(format!("{name}.gguf"));
        gguf::write(&Recipe::of("llama-1"), &path);
        command.arg("-m").arg(path).args(["--alias", &format!("{name},{name}2")]);
    }
    (ready(command.args(flags)), folder)
}

fn ask(server: &Server, model: &str, extra: Value) -> Reply {
    let body = json!({"model": model, "prompt": "Hi", "stream": false, "options": {"num_predict": 4}});
    server.post("/api/generate", &with(&body, extra))
}

fn names(server: &Server, route: &str) -> String {
    let listed = server.get(route).json(200);
    let mut names = Vec::from_iter(items(&listed["models"]).iter().map(|model| model["name"].as_str().unwrap()));
    names.sort();
    names.join(" ").replace(":latest", "")
}

fn loads(server: &Server) -> f64 {
    server.metric("tallow_model_loads_total{reason=\"loaded\"}")
}

#[test]
fn every_name_of_a_model_is_one_loaded_copy_and_no_path_is_a_name() {
    let (server, folder) = three(&[]);
    assert_eq!((names(&server, "/api/tags"), names(&server, "/api/ps")), ("a b c".into(), "".into()));
    let digest = server.get("/api/tags").json(200)["models"][0]["digest"].as_str().unwrap().to_owned();
    std::thread::scope(|scope| {
        for name in
            ["a", "A:latest", "a2", "a.gguf", &digest, &digest[..12], &format!("sha256:{digest}")].map(str::to_owned)
        {
            let server = &server;
            scope.spawn(move || assert_eq!(ask(server, &name, json!({})).json(200)["model"], name));
        }
    });
    assert_eq!((loads(&server), names(&server, "/api/ps")), (1.0, "a".into()));
    for name in ["d", folder.path().join("a.gguf").to_str().unwrap(), "../a", "HuggingFaceTB/SmolLM2-135M-Instruct"] {
        assert!(ask(&server, name, json!({})).json(404)["error"].as_str().unwrap().contains("not found"));
        let reply = server.post("/v1/completions", &json!({"model": name, "prompt": "Hi"}));
        assert_eq!(reply.json(404)["error"]["code"], "model_not_found");
    }
    server.post("/completion", &json!({"prompt": "Hi"})).json(400);
}

#[test]
fn a_lone_model_answers_to_any_name_but_on_ollamas_routes() {
    let server = Server::start(fixtures::model("llama-1"), &["-n", "1"]);
    assert_eq!(server.ok("/v1/completions", &json!({"model": "other", "prompt": "Hi"}))["model"], "llama-1");
    ask(&server, "other", json!({})).json(404);
}

#[test]
fn the_least_recently_used_idle_model_leaves_and_its_totals_stay() {
    let (server, _folder) = three(&["--max-loaded-models", "2"]);
    for (name, loaded) in [("a", "a"), ("b", "a b"), ("a", "a b"), ("c", "a c"), ("b", "b c")] {
        ask(&server, name, json!({})).json(200);
        assert_eq!(names(&server, "/api/ps"), loaded);
    }
    assert_eq!((loads(&server), server.metric("llamacpp:tokens_predicted_total")), (4.0, 20.0));
}

#[test]
fn a_model_leaves_when_memory_cannot_hold_the_next() {
    // Each window of 8,192 takes 1.5 MiB of pages.
    let (server, _folder) = three(&["--kv-memory", "3500K", "-np", "1"]);
    for name in ["a", "b", "c"] {
        ask(&server, name, json!({})).json(200);
    }
    assert_eq!(names(&server, "/api/ps"), "b c");
}

#[test]
fn steady_traffic_on_one_model_does_not_starve_another() {
    let (server, _folder) = three(&["--max-loaded-models", "1"]);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    assert_eq!(
                        ask(&server, "a", json!({"options": {"num_predict": 200}})).json(200)["eval_count"],
                        200
                    );
                }
            });
        }
        wait_until("a is busy", || server.metric("llamacpp:requests_deferred") > 0.0 && loads(&server) == 1.0);
        let replies = ["b", "c"].map(|name| ask(&server, name, json!({})).status);
        done.store(true, Relaxed);
        assert_eq!(replies, [200; 2]);
    });
}

#[test]
fn keep_alive_is_a_number_or_a_string() {
    let (server, _folder) = three(&[]);
    let year = || server.get("/api/ps").json(200)["models"][0]["expires_at"].as_str().unwrap()[..4].to_owned();
    for (keep_alive, for_good) in [(json!("5m"), false), (json!(-1), true), (json!(600), false), (json!("-1"), true)] {
        let reply = ask(&server, "a", json!({"prompt": "", "keep_alive": keep_alive})).json(200);
        assert_eq!(
            (&reply["done"], &reply["done_reason"], year().as_str() > "2200"),
            (&json!(true), &json!("load"), for_good)
        );
    }
    assert_eq!(ask(&server, "a", json!({"prompt": "", "keep_alive": 0})).json(200)["done_reason"], "unload");
    assert_eq!(names(&server, "/api/ps"), "");
    for (name, keep_alive) in [("b", json!(0)), ("c", json!("50ms"))] {
        assert_eq!(ask(&server, name, json!({"keep_alive": keep_alive})).json(200)["eval_count"], 4);
        server.logged(&format!("\"{name}\" is unloaded"));
    }
    assert!(ask(&server, "a", json!({"keep_alive": "soon"})).json(400)["error"].to_string().contains("keep_alive"));
}

/// Puts a model with these layers into an Ollama store, and returns its digest.
fn store(folder: &Path, name: &str, layers: &[(&str, &[u8])]) -> String {
    let blobs = folder.join("ollama/blobs");
    let manifest = folder.join("ollama/manifests/registry.ollama.ai").join(name);
    [&blobs, manifest.parent().unwrap()].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    let layers = layers.iter().map(|(kind, bytes)| {
        fs::write(blobs.join(format!("sha256-{}", hub::sha256(bytes))), bytes).unwrap();
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{}", hub::sha256(bytes))})
    });
    let text = json!({"schemaVersion": 2, "layers": Vec::from_iter(layers)}).to_string();
    fs::write(manifest, &text).unwrap();
    hub::sha256(text.as_bytes())
}

fn weights(folder: &Path) -> Vec<u8> {
    gguf::write(&Recipe::of("llama3"), &folder.join("w.gguf"));
    fs::read(folder.join("w.gguf")).unwrap()
}

#[test]
fn an_ollama_store_is_served_in_place_with_its_params_and_system() {
    let folder = TempDir::new().unwrap();
    let (folder, weights) = (folder.path(), weights(folder.path()));
    let params = br#"{"temperature": 0, "num_predict": 3, "stop": ["never"]}"#;
    store(folder, "library/plain/latest", &[("model", &weights)]);
    let digest = store(folder, "me/tuned/1b", &[("model", &weights), ("params", params), ("system", b"Be brief.")]);
    store(folder, "library/cloud/latest", &[]);
    store(folder, "library/broken/latest", &[("model", b"no model")]);
    let server = ready(&mut command(folder, &["serve"]));
    assert_eq!(names(&server, "/api/tags"), "broken cloud me/tuned:1b plain");

    let spelled = json!({"system": "Be brief.", "options": {"temperature": 0, "num_predict": 3}});
    let expected = ask(&server, "plain", spelled).json(200)["context"].clone();
    server.post("/api/copy", &json!({"source": "me/tuned:1b", "destination": "mine"}));
    for name in ["me/tuned:1b", &digest, "mine"] {
        assert_eq!(ask(&server, name, json!({"options": {}})).json(200)["context"], expected);
    }
    assert_eq!(loads(&server), 1.0);
    let shown = server.ok("/api/show", &json!({"model": "me/tuned:1b"}));
    assert!(shown["system"] == "Be brief." && shown["parameters"].to_string().contains("never"), "{shown}");
    assert_eq!(
        (&shown["model_info"]["llama.context_length"], &shown["details"]["quantization_level"]),
        (&json!(8192), &json!("F32"))
    );
    for name in ["cloud", "broken"] {
        let error = ask(&server, name, json!({})).json(400)["error"].to_string();
        assert!(error.contains(name) && error.contains("hf.co/"), "{error}");
    }
    assert!(
        server.delete("/api/delete", &json!({"model": "plain"})).json(400)["error"].to_string().contains("only reads")
    );
    ask(&server, "plain", json!({})).json(200);
}

#[test]
fn ollama_models_that_share_their_weights_each_have_their_own_num_ctx() {
    let folder = TempDir::new().unwrap();
    let (folder, weights) = (folder.path(), weights(folder.path()));
    for (name, params) in [("small", r#"{"num_ctx": 100}"#), ("big", r#"{"num_ctx": 300}"#), ("plain", "{}")] {
        store(folder, &format!("library/{name}/latest"), &[("model", &weights), ("params", params.as_bytes())]);
    }
    let fits = |server: &Server, model: &str, tokens: usize| {
        let body = json!({"model": model, "prompt": vec![5; tokens], "max_tokens": 1});
        server.post("/v1/completions", &body).status == 200
    };
    let server = ready(&mut command(folder, &["serve", "--max-queue", &usize::MAX.to_string()]));
    for (name, expected) in [("small", [false; 2]), ("big", [true, false]), ("plain", [true; 2]), ("small", [false; 2])]
    {
        assert_eq!([200, 400].map(|tokens| fits(&server, name, tokens)), expected, "{name}");
    }
    assert!(fits(&ready(&mut command(folder, &["serve", "-c", "500"])), "small", 400));
}

#[test]
fn a_folders_models_are_offered_as_they_appear() {
    let folder = TempDir::new().unwrap();
    let server = ready(command(folder.path(), &["serve", "--models-dir"]).arg(folder.path()));
    let weights = weights(folder.path());
    ["nested", "tensors"].iter().for_each(|name| fs::create_dir(folder.path().join(name)).unwrap());
    fs::write(folder.path().join("nested/x-Q8_0.gguf"), weights).unwrap();
    fs::write(folder.path().join("mmproj-w.gguf"), "").unwrap();
    Recipe::of("llama-1").write(&folder.path().join("tensors"), 1);
    assert_eq!(names(&server, "/api/tags"), "nested tensors w");
    ["nested", "tensors", "w"].iter().for_each(|name| _ = ask(&server, name, json!({})).json(200));
}

#[test]
fn a_pulled_model_is_served_copied_and_deleted_with_its_last_name() {
    const NAME: &str = "hf.co/owner/name:Q8_0";
    let folder = TempDir::new().unwrap();
    let (folder, weights) = (folder.path(), weights(folder.path()));
    let blob = folder.join("hub/models--owner--name/blobs").join(hub::sha256(&weights));
    let size = weights.len();
    let endpoint = hub::start("m-Q8_0.gguf", weights);
    let server = ready(command(folder, &["serve"]).env("HF_ENDPOINT", &endpoint));
    let reports = server.post("/api/pull", &json!({"model": NAME})).lines();
    assert!(reports.iter().any(|report| report["completed"] == size && report["total"] == size), "{reports:?}");
    assert_eq!(reports.last().unwrap()["status"], "success");
    for (name, words) in
        [("llama3.2.gguf", "hf.co/owner/name"), ("hf.co/owner/other", "owner/other"), ("hf.co/../w", "name")]
    {
        assert!(server.post("/api/pull", &json!({"model": name})).json(400)["error"].to_string().contains(words));
    }
    assert_eq!(server.post("/api/copy", &json!({"source": NAME, "destination": "mine"})).status, 200);
    server.post("/api/copy", &json!({"source": NAME, "destination": "../x"})).json(400);
    [NAME, "mine"].iter().for_each(|name| _ = ask(&server, name, json!({})).json(200));
    assert_eq!((loads(&server), names(&server, "/api/tags")), (1.0, format!("{NAME} mine")));
    for (name, kept) in [(NAME, true), ("mine", false)] {
        assert_eq!((server.delete("/api/delete", &json!({"model": name})).status, blob.exists()), (200, kept));
    }
    server.delete("/api/delete", &json!({"model": "mine"})).json(404);

    let cli = |args: &[&str]| Outcome::of(command(folder, args).env("HF_ENDPOINT", &endpoint), "");
    cli(&["pull", "owner/name:Q8_0"]).success();
    assert!(cli(&["list"]).success().contains(NAME) && cli(&["show", NAME]).success().contains("8192"));
    assert_eq!(names(&server, "/api/tags"), NAME);
    cli(&["rm", NAME]).success();
    cli(&["show", NAME]).assert_failure(&["not found"]);
    cli(&["pull", "llama3.2.gguf"]).assert_failure(&["hf.co/"]);
}

#[test]
#[cfg(unix)]
fn a_file_stays_while_a_name_from_another_commit_uses_it() {
    let folder = TempDir::new().unwrap();
    let (folder, weights) = (folder.path(), weights(folder.path()));
    let blob = folder.join("hub/models--owner--name/blobs").join(hub::sha256(&weights));
    let endpoint = hub::start("m-Q8_0.gguf", weights);
    let cli = |args: &[&str]| Outcome::of(command(folder, args).env("HF_ENDPOINT", &endpoint), "").success();
    cli(&["pull", "https://hf.co/owner/name"]);
    let link = folder.join("hub/models--owner--name/snapshots/later/m-Q8_0.gguf");
    fs::create_dir(link.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(&blob, &link).unwrap();
    let record = json!({"version": 1, "name": "later", "path": link, "downloaded": []});
    fs::write(folder.join(format!("home/models/{}.json", hub::sha256(b"later"))), record.to_string()).unwrap();
    for (name, kept) in [("hf.co/owner/name", true), ("later", false)] {
        cli(&["rm", name]);
        assert_eq!(blob.exists(), kept, "{name}");
    }
}

#[test]
fn a_record_of_format_1_opens() {
    const NAME: &str = "hf.co/Owner/Name:F16";
    let folder = TempDir::new().unwrap();
    let file = format!("home/models/{}.json", hub::sha256(b"owner/name:f16"));
    let downloaded = folder.path().join("file");
    let record = json!({"version": 1, "name": NAME, "path": fixtures::model("llama-1"), "projector": null, "quant": "F16", "manifest": null, "downloaded": [downloaded]});
    fs::create_dir_all(folder.path().join("home/models")).unwrap();
    fs::write(folder.path().join(file), record.to_string()).unwrap();
    fs::write(&downloaded, "").unwrap();
    assert!(Outcome::of(&mut command(folder.path(), &["show", NAME]), "").success().contains("F16"));
    Outcome::of(&mut command(folder.path(), &["rm", NAME]), "").success();
    assert!(!downloaded.exists());
}

/// The record is written out here, because what users have stored must keep opening.
#[test]
fn a_record_of_version_2_opens_with_all_of_its_directives() {
    let home = TempDir::new().unwrap();
    let blob = format!("blobs/sha256-{}", "0".repeat(64));
    let directives = json!({
        "template": "{{ range .Messages }}{{ .Role }}={{ .Content }};{{ end }}",
        "system": "Be brief",
        "parameters": {"num_predict": 2, "stop": ["x"]},
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}],
        "licenses": ["Free"],
        "renderer": null,
        "parser": null,
    });
    let record = json!({
        "version": 2, "name": "kept", "path": blob, "projector": null, "quant": null, "manifest": null,
        "downloaded": [], "directives": directives, "digest": "1".repeat(64),
    });
    let files =
        [(blob, weights(home.path())), (format!("models/{}.json", hub::sha256(b"kept")), record.to_string().into())];
    for (name, bytes) in files {
        let path = home.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    let server = ready(command(home.path(), &["serve"]).env("TALLOW_HOME", home.path()));
    let shown = server.ok("/api/show", &json!({"model": "1".repeat(12)}));
    assert!(["template", "system", "messages"].iter().all(|key| shown[key] == directives[key]), "{shown}");
    assert_eq!(shown["license"], "Free");
    let defaults = &server.get("/props?model=kept").json(200)["default_generation_settings"]["params"];
    assert_eq!([&defaults["n_predict"], &defaults["stop"]], [&json!(2), &json!(["x"])]);
}
