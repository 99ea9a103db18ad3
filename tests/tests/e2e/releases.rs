//! Holds this build to what each release promised.
//!
//! `tests/fixtures/releases` has a folder for each, which is never edited. This file may be: it adapts them to the
//! helpers of the day.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};
use tallow::{Catalog, CatalogOptions, Model, Stay};
use tallow_tests::command::{Outcome, run, tallow};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::hub;
use tallow_tests::server::{Reply, Server};
use tempfile::TempDir;

// Neither a new lint nor a new formatter may ask for an edit of these.
#[rustfmt::skip]
#[allow(warnings, clippy::all)]
#[path = "../../fixtures/releases/0.1.0/library.rs"]
mod library_0_1_0;
#[rustfmt::skip]
#[allow(warnings, clippy::all)]
#[path = "../../fixtures/releases/0.2.0/library.rs"]
mod library_0_2_0;

/// Each release, and the [`tree_digest`] of its folder. A line is added at each release, and none is ever changed.
const RELEASES: [(&str, &str); 2] = [
    ("0.1.0", "1339fe026129773e03f734afa5713f9e012039c2a2ced2bd668d87817dc8a677"),
    ("0.2.0", "7a30e0382ba2419722c3505ce8c4252b1fb03ce6aa9ad47e06721e8ab966b6cb"),
];

fn tiny_model(name: &str) -> PathBuf {
    fixtures::model(name)
}

/// A PEFT folder with an adapter for the tiny `llama3`.
fn tiny_adapter(parent: &Path) -> PathBuf {
    crate::adapters::both_adapters(parent).remove(0).path
}

fn picture() -> PathBuf {
    fixtures::path("pictures/circle.png")
}

/// A tiny decoder that sentence-transformers would pool.
fn tiny_embedder() -> TempDir {
    let folder = TempDir::new().unwrap();
    Recipe::of("llama-1").write(folder.path(), 1);
    let modules = json!([{"type": "Transformer"}, {"type": "Pooling"}]);
    fs::write(folder.path().join("modules.json"), modules.to_string()).unwrap();
    fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    fs::write(folder.path().join("1_Pooling/config.json"), json!({"pooling_mode": "lasttoken"}).to_string()).unwrap();
    folder
}

/// What `tests/oracles/release.py` recorded of a released binary.
#[derive(Deserialize)]
struct Interface {
    /// The folder in which the binary kept its files. The catalog's records have paths that begin with it.
    root: String,
    /// For each command, the flags that it took, each with a value if it needs one.
    flags: BTreeMap<String, Vec<String>>,
    /// The variable that stands for each flag of `serve`.
    flag_variables: BTreeMap<String, String>,
    /// The other variables.
    variables: Vec<String>,
    /// The arguments of the server that answered the calls.
    serve: String,
    calls: Vec<Call>,
    /// Each `# TYPE` line, and each series with its labels.
    metrics: Vec<String>,
    plan_fields: Vec<String>,
}

#[derive(Deserialize)]
struct Call {
    method: String,
    path: String,
    body: Value,
    status: u16,
    /// As [`add_fields`] spells them.
    fields: Vec<String>,
}

struct Release {
    folder: PathBuf,
    interface: Interface,
}

fn releases() -> [Release; RELEASES.len()] {
    RELEASES.map(|(version, _)| Release {
        folder: fixtures::path("releases").join(version),
        interface: fixtures::read(&format!("releases/{version}/interface.json")),
    })
}

/// A SHA-256 of the names and contents of all that a folder holds.
fn tree_digest(path: &Path) -> String {
    if path.is_file() {
        return hub::sha256(&fs::read(path).unwrap());
    }
    let entries = path.read_dir().unwrap().map(Result::unwrap);
    let digests = BTreeMap::from_iter(entries.map(|entry| (entry.file_name(), tree_digest(&entry.path()))));
    let lines = Vec::from_iter(digests.iter().map(|(name, digest)| format!("{digest} {}", name.display())));
    hub::sha256(lines.join("\n").as_bytes())
}

#[test]
fn no_release_has_been_edited_or_left_out() {
    let entries = fixtures::path("releases").read_dir().unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.path().is_dir());
    let found = folders.map(|entry| (entry.file_name().into_string().unwrap(), tree_digest(&entry.path())));
    let recorded = RELEASES.map(|(version, digest)| (version.to_owned(), digest.to_owned()));
    assert_eq!(BTreeMap::from_iter(found), BTreeMap::from(recorded));
}

fn copy_tree(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_tree(&entry.path(), &to.join(entry.file_name()));
        } else {
            fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

impl Release {
    /// A scratch copy of what the release stored. Only the start of each path in its records is changed.
    fn install(&self) -> TempDir {
        let root = TempDir::new().unwrap();
        copy_tree(&self.folder, root.path());
        let new_root = json!(root.path()).to_string();
        for record in root.path().join("home/models").read_dir().unwrap() {
            let record = record.unwrap().path();
            let text = fs::read_to_string(&record).unwrap();
            fs::write(&record, text.replace(&self.interface.root, new_root.trim_matches('"'))).unwrap();
        }
        root
    }
}

fn command_in(root: &Path, line: &str) -> Command {
    let mut command = tallow();
    command.current_dir(root).args(line.split(' '));
    command.env("TALLOW_HOME", root.join("home"));
    command.env("OLLAMA_MODELS", root.join("ollama"));
    command.env("HF_HUB_CACHE", root.join("hub"));
    command.env("HF_ENDPOINT", hub::start("unused", Vec::new())).env("HF_HUB_OFFLINE", "1");
    command
}

#[test]
fn every_released_command_and_flag_is_accepted() {
    let mut refused = Vec::new();
    for release in releases() {
        for (command, flags) in &release.interface.flags {
            for flag in flags {
                // The parser reads from the left, so it gets to `--help` only past a flag and a value that it takes.
                let line = format!("{command} {flag} --help");
                let outcome = run(&Vec::from_iter(line.split_whitespace()), "");
                if outcome.code != Some(0) || !outcome.stdout.contains("Usage:") {
                    refused.push(line);
                }
            }
        }
    }
    assert_eq!(refused, [""; 0]);
}

#[test]
fn every_released_variable_of_serve_stands_for_its_flag() {
    let help = run(&["serve", "--help"], "").success();
    let mut today = BTreeMap::new();
    let mut flag = "";
    for line in help.lines().map(str::trim) {
        if line.starts_with('-') {
            flag = line.split(' ').find(|word| word.starts_with("--")).unwrap_or(flag);
        }
        if let Some((_, rest)) = line.split_once("[env: ") {
            today.insert(rest.split(['=', ']']).next().unwrap(), flag);
        }
    }
    for release in releases() {
        for (variable, flag) in &release.interface.flag_variables {
            assert_eq!(today.get(&**variable), Some(&&**flag), "{variable}");
        }
    }
}

/// The head of the first request that `command` sends to the loopback address in `variable`.
fn first_request(command: &mut Command, variable: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    command.env(variable, format!("http://{}", listener.local_addr().unwrap()));
    let (sender, heads) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map_while(Result::ok);
            sender.send(lines.take_while(|line| !line.is_empty()).collect::<String>()).ok();
        }
    });
    Outcome::of(command, "");
    heads.try_recv().unwrap_or_default()
}

/// Whether setting a variable has the effect that its release documented.
fn has_effect(variable: &str, root: &Path) -> bool {
    let bare = |line: &str| {
        let mut command = Command::new(tallow().get_program());
        command.env_clear().env("HOME", root.join("nobody")).current_dir(root).args(line.split(' '));
        command.env("USERPROFILE", root.join("nobody"));
        // The dynamic loader may need the first, and Windows' sockets need the second.
        for name in ["LD_LIBRARY_PATH", "SYSTEMROOT"] {
            command.envs(std::env::var_os(name).map(|value| (name, value)));
        }
        command
    };
    let says = |command: &mut Command, words: &str| {
        let outcome = Outcome::of(command, "");
        outcome.stdout.contains(words) || outcome.stderr.contains(words)
    };
    let mut fetch = bare("plan owner/absent");
    match variable {
        "TALLOW_HOME" => says(bare("list").env(variable, root.join("home")), "hf.co/owner/name"),
        "OLLAMA_MODELS" => says(bare("list").env(variable, root.join("ollama")), "stored:latest"),
        "TALLOW_ISA" => says(bare("doctor").env(variable, "scalar"), "scalar, which is slow"),
        "TALLOW_LOG" => {
            says(&mut bare("list --jinja"), "--jinja") && !says(bare("list --jinja").env(variable, "warn"), "--jinja")
        }
        "HF_HOME" | "HF_HUB_CACHE" | "HUGGINGFACE_HUB_CACHE" | "XDG_CACHE_HOME" => {
            fetch.env("HF_ENDPOINT", hub::start("unused", Vec::new())).env("HF_HUB_OFFLINE", "1");
            says(fetch.env(variable, "chosen-cache"), "chosen-cache")
        }
        "HF_HUB_OFFLINE" => first_request(fetch.env(variable, "1"), "HF_ENDPOINT").is_empty(),
        "HF_ENDPOINT" => first_request(&mut fetch, variable).contains("owner/absent"),
        "HF_TOKEN" => first_request(fetch.env(variable, "made-up"), "HF_ENDPOINT").contains("Bearer made-up"),
        "HF_TOKEN_PATH" => {
            fs::write(root.join("token"), "made-up").unwrap();
            first_request(fetch.env(variable, "token"), "HF_ENDPOINT").contains("Bearer made-up")
        }
        "TALLOW_REGISTRY" => first_request(&mut bare("pull absent:1b"), variable).contains("/absent/manifests/1b"),
        "OLLAMA_KEEP_ALIVE" | "OLLAMA_ORIGINS" | "OLLAMA_CONTEXT_LENGTH" | "OLLAMA_NUM_PARALLEL" => {
            let server = Server::spawn(bare("serve -t 1").env(variable, "64"));
            server.logged(variable).contains(&format!("using {variable}="))
        }
        _ => panic!("there is no check for {variable}. Add one."),
    }
}

#[test]
fn every_other_released_variable_has_its_effect() {
    for release in releases() {
        let root = release.install();
        for variable in &release.interface.variables {
            assert!(has_effect(variable, root.path()), "{variable}");
        }
    }
}

/// Adds the path and type of each value in a JSON document, as in `.choices[].text:string`. Nulls promise nothing.
fn add_fields(value: &Value, path: &str, fields: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| add_fields(item, &format!("{path}[]"), fields));
            "array"
        }
        Value::Object(members) => {
            members.iter().for_each(|(key, member)| add_fields(member, &format!("{path}.{key}"), fields));
            "object"
        }
    };
    fields.insert(format!("{path}:{kind}"));
}

/// The fields of a JSON response, or of all the events of a stream.
fn fields_of(reply: &Reply) -> BTreeSet<String> {
    let mut fields = BTreeSet::new();
    for line in reply.text.lines() {
        if let Ok(event) = serde_json::from_str(line.trim_start_matches("data: ")) {
            add_fields(&event, "", &mut fields);
        }
    }
    fields
}

fn missing<'a>(promised: &'a [String], today: &BTreeSet<String>) -> Vec<&'a str> {
    promised.iter().filter(|item| !today.contains(*item)).map(String::as_str).collect()
}

#[test]
fn every_released_route_field_and_metric_is_there() {
    for release in releases() {
        let root = release.install();
        copy_tree(tiny_embedder().path(), &root.path().join("embedder"));
        let mut server = Server::spawn(&mut command_in(root.path(), &release.interface.serve));
        server.wait_until_loaded();
        for call in &release.interface.calls {
            let reply = match &*call.method {
                "GET" => server.get(&call.path),
                "DELETE" => server.delete(&call.path, &call.body),
                _ => server.post(&call.path, &call.body),
            };
            let context = format!("{} {} {} gave {}", call.method, call.path, call.body, reply.text);
            assert_eq!(reply.status, call.status, "{context}");
            assert_eq!(missing(&call.fields, &fields_of(&reply)), [""; 0], "{context}");
        }
        let metrics = server.get("/metrics").text;
        let without_value = |line: &str| match line.rsplit_once(' ') {
            Some((series, _)) if !line.starts_with('#') => series.to_owned(),
            _ => line.to_owned(),
        };
        assert_eq!(missing(&release.interface.metrics, &metrics.lines().map(without_value).collect()), [""; 0]);
    }
}

#[test]
fn every_released_figure_of_a_plan_is_there() {
    let plan = run(&["plan", "--json", tiny_model("llama-1").to_str().unwrap()], "").success();
    let mut fields = BTreeSet::new();
    add_fields(&serde_json::from_str(&plan).unwrap(), "", &mut fields);
    for release in releases() {
        assert_eq!(missing(&release.interface.plan_fields, &fields), [""; 0]);
    }
}

fn acquire(catalog: &Catalog, name: &str) -> Model {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(catalog.acquire(&catalog.find(name).unwrap(), Stay::default())).unwrap()
}

#[test]
fn released_records_lead_to_converted_models_that_answer_as_transformers_does() {
    for release in releases() {
        let root = release.install();
        let mut settings = CatalogOptions::default();
        settings.home = Some(root.path().join("home"));
        settings.ollama = None;
        let catalog = Catalog::open(settings).unwrap();
        for (name, recipe) in [("hf.co/owner/name:F16", "idefics3"), ("copied", "idefics3"), ("from-ollama", "llama-1")]
        {
            let model = acquire(&catalog, name);
            let (distance, _) = Recipe::of(recipe).distance(&model);
            assert!(distance < 0.02, "{name} of {} is {distance} away", release.folder.display());
            assert_eq!(model.tokenizer().chat_template(), Some(fixtures::TEMPLATE));
        }
        assert_eq!(catalog.find("from-ollama").unwrap().preset.system.as_deref(), Some("Be brief."));

        // Release 0.1.0 could not create models.
        if !release.folder.ends_with("0.1.0") {
            assert_eq!(catalog.find("created").unwrap().preset.system.as_deref(), Some("Be kind."));
            assert!(Recipe::of("llama-1").distance(&acquire(&catalog, "created")).0 < 0.02);
        }

        // The pull's record lists what it downloaded, which goes with the last name that uses it.
        let weights = catalog.find("copied").unwrap().path.clone();
        for (name, kept) in [("hf.co/owner/name:F16", true), ("copied", false)] {
            catalog.remove(&catalog.find(name).unwrap()).unwrap();
            assert_eq!(weights.exists(), kept, "{name}");
        }
    }
}
