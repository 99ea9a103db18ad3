//! Signals, broken weights, overload, and writes that are cut off.
#![cfg(unix)]

use std::io::Read;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use tallow_tests::command::{Outcome, tallow};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::prompt;
use tallow_tests::server::{Server, wait_until};
use tallow_tests::{gguf, hub};
use tempfile::TempDir;

fn terminate(server: &Server) {
    assert!(Command::new("sh").args(["-c", &format!("kill {}", server.id())]).status().unwrap().success());
}

#[test]
fn sigterm_stops_admitting_and_drains_within_the_timeout() {
    for (timeout, tokens, drains) in [("600", 400, true), ("0", 8000, false)] {
        let mut server = Server::start(fixtures::model("qwen2-48"), &["--ignore-eos", "--shutdown-timeout", timeout]);
        let mut running = server.open("/completion", &json!({"prompt": "Hi", "n_predict": tokens}));
        let _idle = TcpStream::connect(server.address);
        server.wait_for_load(1, 0);
        terminate(&server);
        server.logged("shutting down");
        assert!(TcpStream::connect(server.address).is_err());
        let mut response = String::new();
        running.read_to_string(&mut response).ok();
        assert_eq!((response.contains("\"predicted_n\":400"), server.exit_code()), (drains, Some(0)), "{response}");
    }
}

#[test]
fn logits_that_are_not_finite_fail_only_their_request_and_spoil_no_page() {
    let folder = TempDir::new().unwrap();
    let name = "llama3";
    Recipe::of(name).write(folder.path(), 1);
    // The embedding of token 1, which no ordinary prompt has.
    let file = folder.path().join("model.safetensors");
    let embeddings = &Recipe::of(name).tensors()["model.embed_tokens.weight"];
    let mut bytes = std::fs::read(&file).unwrap();
    let row: &[u8] = bytemuck::cast_slice(&embeddings.1[embeddings.0[1]..][..4]);
    let at = bytes.windows(row.len()).position(|own| own == row).unwrap();
    bytes[at..at + 4].copy_from_slice(&f32::NAN.to_le_bytes());
    std::fs::write(&file, bytes).unwrap();
    for device in ["cpu", "candle-cpu"] {
        let flags = ["--quant", "f32", "-b", "32", "-c", "256", "-np", "1", "--device", device, "-l", "1-inf"];
        let server = Server::start(folder.path(), &flags);
        let sound = Server::start(fixtures::model(name), &flags);
        let ask = |tokens: &[u32]| json!({"prompt": tokens, "n_predict": 40, "temperature": 0, "ignore_eos": true});
        let poisoned = ask(&[&prompt(1, 5)[..], &[1], &prompt(2, 150), &[1]].concat());
        assert!(server.post("/completion", &poisoned).json(500).to_string().contains("not finite"));
        assert_eq!(["used", "cached"].map(|kind| server.metric(&format!("tallow_kv_pages_{kind}"))), [0.0; 2]);
        let [ours, expected] =
            [&server, &sound].map(|server| server.ok("/completion", &ask(&prompt(3, 7)))["content"].clone());
        assert_eq!(ours, expected, "{device}");
    }
}

#[test]
fn bodies_beyond_the_memory_for_requests_get_503_and_small_ones_go_on() {
    let server = Server::start(fixtures::model("qwen2-48"), &["--ignore-eos", "--max-queue-memory", "1M"]);
    let large = |tokens| json!({"prompt": "Hi", "n_predict": tokens, "padding": "x".repeat(700_000)});
    let running = server.open("/completion", &large(8000));
    server.wait_for_load(1, 0);
    assert_eq!(server.post("/completion", &large(1)).headers["retry-after"], "1");
    server.ok("/completion", &json!({"prompt": "Hi", "n_predict": 1}));
    drop(running);
    wait_until("the memory is free again", || server.post("/completion", &large(1)).status == 200);
}

/// `tallow`, with files of at most 32 KiB. Past that, either a write fails as on a full disk, or the kernel kills the
/// process on the spot.
fn cramped(folder: &Path, killed: Option<bool>) -> Command {
    let script = match killed {
        Some(true) => "ulimit -c 0; ulimit -f 64; exec \"$@\"",
        Some(false) => "trap '' XFSZ; ulimit -f 64; exec \"$@\"",
        None => "exec \"$@\"",
    };
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh"]).arg(tallow().get_program()).current_dir(folder).env_remove("HF_HUB_OFFLINE");
    command.envs(["TALLOW_HOME", "OLLAMA_MODELS", "HF_HOME", "HF_HUB_CACHE"].map(|name| (name, folder.join(name))));
    command
}

#[test]
fn a_pull_or_conversion_that_is_cut_off_leaves_nothing_that_looks_whole() {
    let source = tempfile::NamedTempFile::new().unwrap();
    let model = fixtures::model("llama3");
    gguf::write(&Recipe::of("llama3"), source.path());
    let endpoint = hub::start("m-Q8_0.gguf", std::fs::read(&source).unwrap());
    for killed in [true, false] {
        let folder = TempDir::new().unwrap();
        let run = |killed, args: &[&str]| {
            Outcome::of(cramped(folder.path(), killed).env("HF_ENDPOINT", &endpoint).args(args), "")
        };
        for (write, name) in [
            (&["pull", "owner/name"][..], "hf.co/owner/name"),
            (&["convert", model.to_str().unwrap(), "m.gguf"], "m.gguf"),
        ] {
            let outcome = run(Some(killed), write);
            assert!(if killed { outcome.code.is_none() } else { outcome.stderr.contains("too large") }, "{outcome:?}");
            assert!(!run(None, &["list"]).stdout.contains(name) && !folder.path().join(name).exists());
            run(None, write).success();
            run(None, &["run", name, "Hi", "-n", "1"]).success();
        }
    }
}

#[test]
fn a_slot_save_that_is_cut_off_leaves_the_earlier_file() {
    for killed in [true, false] {
        let folder = TempDir::new().unwrap();
        let mut server = Server::spawn(
            cramped(folder.path(), Some(killed))
                .args(["serve", "--slot-save-path", ".", "-m"])
                .arg(fixtures::model("llama3")),
        );
        server.wait_until_loaded();
        let save = json!({"filename": "s"});
        let file = folder.path().join("s");
        let fill = |len| server.ok("/completion", &json!({"prompt": prompt(1, len), "n_predict": 0, "id_slot": 0}));
        fill(5);
        server.ok("/slots/0?action=save", &save);
        let earlier = std::fs::read(&file).unwrap();
        fill(2000);
        if killed {
            let _saving = server.open("/slots/0?action=save", &save);
            assert_eq!(server.exit_code(), None);
        } else {
            assert!(server.post("/slots/0?action=save", &save).json(500).to_string().contains("too large"));
            assert_eq!(server.ok("/slots/1?action=restore", &save)["n_restored"], 5);
        }
        assert!(std::fs::read(&file).unwrap() == earlier);
    }
}
