//! What each model of a catalog is loaded with, and what happens when its files or names change.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Barrier;

use serde_json::{Value, json};
use tallow::{Catalog, CatalogOptions, Error};
use tallow_tests::command::{Outcome, run, tallow};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::server::{Reply, Server};
use tallow_tests::{gguf, hub, items};
use tempfile::TempDir;

/// A scratch folder with a `--models-dir`, a home, a hub cache and an Ollama store.
struct Machine {
    root: TempDir,
}

impl Machine {
    fn new() -> Machine {
        let machine = Machine { root: TempDir::new().unwrap() };
        fs::create_dir(machine.path("models")).unwrap();
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Makes the folder that a file is about to be written to.
    fn new_path(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write_model(&self, name: &str, recipe: &str) {
        gguf::write(&Recipe::of(recipe), &self.new_path(name));
    }

    /// Writes a tiny vision model, with its projector beside it as `mmproj-NAME`.
    fn write_vision_model(&self, name: &str, recipe: &str) {
        let mut recipe = Recipe::of(recipe);
        if recipe.config["model_type"] == "gemma3" {
            // GGUF can only say that this is a head's width.
            recipe.config["text_config"]["query_pre_attn_scalar"] = 32.into();
        }
        let folder = TempDir::new().unwrap();
        let source = folder.path();
        recipe.write(source, 1);
        run(&["convert", source.to_str().unwrap(), self.new_path(name).to_str().unwrap()], "").success();
    }

    fn add_to_ollama(&self, name: &str, model: &Path) {
        let weights = fs::read(model).unwrap();
        let digest = hub::sha256(&weights);
        fs::write(self.new_path(&format!("ollama/blobs/sha256-{digest}")), weights).unwrap();
        let layer = json!({"mediaType": "application/vnd.ollama.image.model", "digest": format!("sha256:{digest}")});
        let manifest = self.new_path(&format!("ollama/manifests/registry.ollama.ai/library/{name}/latest"));
        fs::write(manifest, json!({"layers": [layer]}).to_string()).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = tallow();
        command.current_dir(self.root.path()).args(line.split_whitespace());
        command.env("TALLOW_HOME", self.path("home"));
        command.env("OLLAMA_MODELS", self.path("ollama"));
        command.env("HF_HUB_CACHE", self.path("hub"));
        command.env("HF_HUB_OFFLINE", "1");
        command
    }

    fn serve(&self, flags: &str) -> Server {
        let mut server = Server::spawn(&mut self.command(&format!("serve -t 1 --models-dir models {flags}")));
        server.wait_until_loaded();
        server
    }
}

fn generate(server: &Server, model: &str) -> Reply {
    let options = json!({"num_predict": 4, "temperature": 0});
    server.post("/api/generate", &json!({"model": model, "prompt": "Hi", "stream": false, "options": options}))
}

fn unload(server: &Server, model: &str) -> Reply {
    server.post("/api/generate", &json!({"model": model, "keep_alive": 0}))
}

fn loaded(server: &Server) -> Vec<Value> {
    let running = server.get("/api/ps").json(200);
    items(&running["models"]).iter().map(|model| model["name"].clone()).collect()
}

/// The prompt that a model makes of one question. `/api/show` has to name the template that made it.
fn prompt_of(server: &Server, model: &str) -> String {
    let chat = json!({"model": model, "messages": [{"role": "user", "content": "Hi"}]});
    let prompt = server.ok("/apply-template", &chat)["prompt"].as_str().unwrap().to_owned();
    let shown = server.ok("/api/show", &json!({"model": model}));
    assert_eq!(shown["template"] == fixtures::TEMPLATE, prompt == OWN_PROMPT, "{model}: {shown}");
    prompt
}

const OWN_PROMPT: &str = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n";

/// A machine with the models `a.gguf` and `b.gguf`, `listed` in its folder, `stored` in Ollama, and two templates.
fn machine_with_templates() -> Machine {
    let machine = Machine::new();
    for name in ["a.gguf", "b.gguf", "models/listed.gguf"] {
        machine.write_model(name, "llama-1");
    }
    machine.add_to_ollama("stored", &machine.path("a.gguf"));
    fs::write(machine.path("first.jinja"), "first {{ messages[0].content }}").unwrap();
    fs::write(machine.path("second.jinja"), "second {{ messages[0].content }}").unwrap();
    machine
}

#[test]
fn a_template_file_belongs_to_the_given_models() {
    let machine = machine_with_templates();
    // The last `-m` has the same file as a model that is not given, so the two must not share a loaded copy.
    let server = machine.serve("-m a.gguf --chat-template-file first.jinja -m models/listed.gguf --alias given");
    fs::create_dir(machine.path("models/linked")).unwrap();
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../listed.gguf", machine.path("models/linked/m.gguf")).unwrap();
        assert_eq!(prompt_of(&server, "given"), "first Hi");
        assert_eq!(prompt_of(&server, "linked"), OWN_PROMPT);
    }
    assert_eq!(prompt_of(&server, "a"), "first Hi");
    assert_eq!(prompt_of(&server, "given"), "first Hi");
    assert_eq!(prompt_of(&server, "stored"), OWN_PROMPT);
}

#[test]
fn a_template_file_reaches_every_model_where_none_is_given() {
    let machine = machine_with_templates();
    let server = machine.serve("--chat-template-file first.jinja");
    assert_eq!(prompt_of(&server, "listed"), "first Hi");
    assert_eq!(prompt_of(&server, "stored"), "first Hi");
}

#[test]
fn of_several_template_files_each_goes_with_the_model_before_it() {
    let machine = machine_with_templates();
    let server =
        machine.serve("-m a.gguf --chat-template-file first.jinja -m b.gguf --chat-template-file second.jinja");
    assert_eq!(prompt_of(&server, "a"), "first Hi");
    assert_eq!(prompt_of(&server, "b"), "second Hi");
    assert_eq!(prompt_of(&server, "listed"), OWN_PROMPT);
}

#[test]
fn a_draft_model_belongs_to_the_given_models() {
    let machine = Machine::new();
    // A model with sliding windows cannot draft for one without.
    machine.write_model("main.gguf", "gemma3");
    machine.write_model("models/other.gguf", "llama-1");
    let server = machine.serve("-m main.gguf -md main.gguf --ignore-eos");
    generate(&server, "other").json(200);
    let given = Outcome::of(&mut machine.command("serve --port 0 -m models/other.gguf -md main.gguf"), "");
    given.assert_failure(&["kinds of layer"]);
}

#[test]
fn a_logit_bias_belongs_to_the_given_models() {
    let machine = Machine::new();
    machine.write_model("main.gguf", "llama-1");
    machine.write_model("models/other.gguf", "llama-1");
    let unbiased = generate(&machine.serve(""), "other").json(200);
    let server = machine.serve("-m main.gguf --logit-bias 77+100");
    assert_eq!(generate(&server, "other").json(200)["context"], unbiased["context"]);
    let biased = generate(&server, "main").json(200);
    assert!(items(&biased["context"]).ends_with(&[77; 4].map(Value::from)), "{biased}");
}

fn sees(server: &Server, model: &str) -> bool {
    let shown = server.ok("/api/show", &json!({"model": model}));
    let question = json!({"model": model, "prompt": "Hi", "images": [fixtures::PIXEL], "options": {"num_predict": 1}});
    let takes_images = server.post("/api/generate", &question).status == 200;
    assert_eq!(items(&shown["capabilities"]).contains(&json!("vision")), takes_images, "{model}");
    takes_images
}

#[test]
fn a_text_model_loads_beside_a_projector_of_its_width() {
    let machine = Machine::new();
    machine.write_vision_model("models/mixed/eyes.gguf", "idefics3");
    machine.write_model("models/mixed/text.gguf", "llama-1");
    // This name does not say whose projector it is.
    fs::rename(machine.path("models/mixed/mmproj-eyes.gguf"), machine.path("models/mixed/mmproj-F16.gguf")).unwrap();
    let server = machine.serve("");
    generate(&server, "text").json(200);
    assert!(!sees(&server, "text"));
    assert!(sees(&server, "eyes"));
}

#[test]
fn of_several_projectors_in_a_folder_each_model_gets_its_own() {
    let machine = Machine::new();
    machine.write_vision_model("models/mixed/smol-Q8_0.gguf", "idefics3");
    machine.write_vision_model("models/mixed/gemma-Q8_0.gguf", "gemma3-vision");
    let server = machine.serve("");
    assert!(sees(&server, "smol-Q8_0"));
    assert!(sees(&server, "gemma-Q8_0"));
}

#[test]
fn a_given_projector_that_does_not_fit_is_an_error() {
    let machine = Machine::new();
    machine.write_vision_model("eyes.gguf", "idefics3");
    machine.write_model("text.gguf", "llama-1");
    let outcome = Outcome::of(&mut machine.command("run text.gguf --mmproj mmproj-eyes.gguf Hi"), "");
    outcome.assert_failure(&["another model's"]);
}

#[test]
fn a_replaced_file_takes_the_place_of_its_loaded_copy() {
    let machine = Machine::new();
    machine.write_model("models/m.gguf", "llama-1");
    let server = machine.serve("--keep-alive -1");
    generate(&server, "m").json(200);
    machine.write_model("models/m.gguf", "llama3");
    generate(&server, "m").json(200);
    assert_eq!(loaded(&server), ["m:latest"]);
    server.logged("\"m\" is unloaded");

    machine.write_model("models/m.gguf", "llama-1");
    assert_eq!(unload(&server, "m").json(200)["done_reason"], "unload");
    assert_eq!(loaded(&server), [""; 0]);
}

#[test]
fn a_replaced_projector_is_loaded_anew() {
    let machine = Machine::new();
    machine.write_vision_model("models/eyes/m.gguf", "idefics3");
    let projector = machine.path("models/eyes/mmproj-m.gguf");
    let whole = fs::read(&projector).unwrap();
    // This is what a request finds while the file is still being copied.
    fs::write(&projector, &whole[..whole.len() / 2]).unwrap();
    let server = machine.serve("--keep-alive -1");
    assert!(!sees(&server, "eyes"));
    fs::write(&projector, whole).unwrap();
    assert!(sees(&server, "eyes"));
}

#[test]
fn a_folder_whose_template_is_replaced_is_loaded_anew() {
    let machine = Machine::new();
    let template = machine.new_path("models/m/chat_template.jinja");
    Recipe::of("llama-1").write(&machine.path("models/m"), 1);
    let server = machine.serve("--keep-alive -1");
    assert_eq!(prompt_of(&server, "m"), OWN_PROMPT);
    fs::write(template, "new {{ messages[0].content }}").unwrap();
    assert_eq!(prompt_of(&server, "m"), "new Hi");
    assert_eq!(loaded(&server), ["m:latest"]);
}

#[test]
fn a_deleted_file_can_be_unloaded_and_leaves_once_it_is_missed() {
    let machine = Machine::new();
    for name in ["models/stopped.gguf", "models/missed.gguf", "given.gguf"] {
        machine.write_model(name, "llama-1");
    }
    let server = machine.serve("--keep-alive -1 -m given.gguf");
    generate(&server, "stopped").json(200);
    generate(&server, "missed").json(200);

    fs::remove_file(machine.path("models/stopped.gguf")).unwrap();
    assert_eq!(unload(&server, "stopped").json(200)["done_reason"], "unload");
    assert_eq!(loaded(&server), ["missed:latest", "given.gguf:latest"]);
    unload(&server, "never-there").json(404);

    fs::remove_file(machine.path("models/missed.gguf")).unwrap();
    fs::remove_file(machine.path("given.gguf")).unwrap();
    server.get("/api/tags").json(200);
    assert_eq!(loaded(&server), ["given.gguf:latest"]);
    server.logged("\"missed\" is unloaded");
    generate(&server, "given").json(200);
}

#[test]
fn a_name_that_was_deleted_meanwhile_is_unknown() {
    let machine = Machine::new();
    machine.write_model("models/m.gguf", "llama-1");
    let mut settings = CatalogOptions::default();
    settings.folders.push(machine.path("models"));
    settings.home = Some(machine.path("home"));
    settings.ollama = None;
    let catalog = Catalog::open(settings).unwrap();
    let copy = catalog.copy(&catalog.find("m").unwrap(), "mine").unwrap();
    catalog.remove(&copy).unwrap();
    assert!(matches!(catalog.remove(&copy), Err(Error::UnknownModel(_))));
    fs::remove_file(machine.path("models/m.gguf")).unwrap();
    assert!(matches!(catalog.copy(&copy, "again"), Err(Error::UnknownModel(_))));
}

/// Deletes all these names at once, and returns the statuses in ascending order.
fn delete_together(server: &Server, names: &[&str]) -> Vec<u16> {
    let start = Barrier::new(names.len());
    let delete = |name: &str| {
        start.wait();
        server.delete("/api/delete", &json!({"model": name})).status
    };
    let mut statuses: Vec<u16> = std::thread::scope(|scope| {
        let clients: Vec<_> = names.iter().map(|name| scope.spawn(|| delete(name))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    statuses.sort();
    statuses
}

#[test]
fn of_racing_deletes_one_wins_for_each_name_and_nothing_is_left() {
    const PULLED: &str = "hf.co/owner/name";
    let machine = Machine::new();
    let weights = b"A pull does not open the file.".to_vec();
    let blob = machine.path("hub/models--owner--name/blobs").join(hub::sha256(&weights));
    let endpoint = hub::start("m-Q8_0.gguf", weights);
    let mut command = machine.command("serve -t 1");
    command.env("HF_ENDPOINT", endpoint).env("NO_PROXY", "127.0.0.1").env_remove("HF_HUB_OFFLINE");
    let mut server = Server::spawn(&mut command);
    server.wait_until_loaded();
    for round in 0..40 {
        server.ok("/api/pull", &json!({"model": PULLED, "stream": false}));
        for copy in ["one", "two"] {
            assert_eq!(server.post("/api/copy", &json!({"source": PULLED, "destination": copy})).status, 200);
        }
        let statuses = delete_together(&server, &[PULLED, "one", "two"].repeat(3));
        assert_eq!(statuses, [200, 200, 200, 404, 404, 404, 404, 404, 404], "round {round}");
        assert_eq!(server.get("/api/tags").json(200)["models"], json!([]), "round {round}");
        assert!(!blob.exists(), "round {round}");
    }
}
