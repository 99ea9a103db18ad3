//! The prefix cache, cache reuse and saved slots, as a client sees them.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tallow_tests::server::{Reply, Server};
use tallow_tests::{fixtures, items, with};

/// The tokens that were cached, and those that were computed.
fn split(answer: &Value) -> [u64; 2] {
    ["cache_n", "prompt_n"].map(|name| answer["timings"][name].as_u64().unwrap())
}

fn saving(model: &str, folder: &Path) -> Server {
    Server::start(fixtures::model(model), &["--slot-save-path", folder.to_str().unwrap()])
}

fn act(server: &Server, slot: usize, action: &str, filename: &str) -> Reply {
    server.post(&format!("/slots/{slot}?action={action}"), &json!({"filename": filename}))
}

fn continuation(prompt: &[u32], slot: usize) -> Value {
    json!({"prompt": prompt, "id_slot": slot, "n_predict": 8, "n_probs": 5, "seed": 1, "ignore_eos": true})
}

#[test]
fn a_prefix_is_shared_between_slots_to_the_token_unless_bypassed() {
    let server = Server::start(fixtures::model("llama3"), &[]);
    let prompt = Vec::from_iter(3..103);
    let prefilled = server.ok("/completion", &json!({"prompt": prompt[..71], "n_predict": 0, "id_slot": 1}));
    assert_eq!((split(&prefilled), &prefilled["id_slot"]), ([0, 71], &json!(1)));
    let warm = server.ok("/completion", &continuation(&prompt, 2));
    let cold = server.ok("/completion", &with(&continuation(&prompt, 2), json!({"cache_prompt": false})));
    assert_eq!((split(&warm), split(&cold)), ([71, 29], [0, 100]));
    assert_eq!(warm["completion_probabilities"], cold["completion_probabilities"]);
    let counted = ["tallow_cache_hits_total", "tallow_cached_tokens_total", "llamacpp:prompt_tokens_total"];
    assert_eq!(counted.map(|series| server.metric(series)), [1.0, 71.0, 200.0]);
}

#[test]
fn cache_reuse_shifts_what_follows_removed_text() {
    let server = Server::start(fixtures::model("llama3"), &["--cache-reuse", "4"]);
    let ask = |prompt: &str, extra| {
        split(&server.ok("/completion", &with(&json!({"prompt": prompt, "n_predict": 0, "id_slot": 0}), extra)))
    };
    let length = |text: &str| items(&server.ok("/tokenize", &json!({"content": text}))["tokens"]).len() as u64;

    let kept = " Alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu.";
    ask(&format!("REMOVE THIS PREFIX{kept}"), json!({}));
    assert_eq!(ask(kept, json!({"n_predict": 1})), [length(kept) - 1, 1]);
    assert_eq!(ask(kept, json!({"id_slot": 1})), [0, length(kept)], "shifted state served as an exact prefix");

    let [a, b, c, d, e] = [
        "Apples ripen late in the northern orchards.\n",
        "Bridges of stone outlast those made from wood.\n",
        "Comets return on long and narrow orbits.\n",
        "Deserts bloom for a week after rain.\n",
        "Engines turn heat into useful motion.\n",
    ];
    let all = [a, b, c, d, e].concat();
    let some = [a, c, e].concat();
    ask(&all, json!({}));
    assert_eq!(ask(&some, json!({"n_predict": 1})), [length(&some) - 1, 1]);
    ask(&all, json!({}));
    assert_eq!(ask(&some, json!({"n_cache_reuse": 0}))[0], length(a));
}

#[test]
fn a_slot_restored_in_a_new_process_continues_bit_for_bit() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = Vec::from_iter(3..103);
    let first = saving("qwen2-48", folder.path());
    first.ok("/completion", &json!({"prompt": prompt[..90], "n_predict": 0, "id_slot": 1}));
    let saved = act(&first, 1, "save", "chat é.bin").json(200);
    let size = fs::metadata(folder.path().join("chat é.bin")).unwrap().len();
    assert_eq!(saved, with(&saved, json!({"id_slot": 1, "filename": "chat é.bin", "n_saved": 90, "n_written": size})));
    let cold = first.ok("/completion", &with(&continuation(&prompt, 1), json!({"cache_prompt": false})));
    drop(first);

    let second = saving("qwen2-48", folder.path());
    let restored = act(&second, 3, "restore", "chat é.bin").json(200);
    assert_eq!(restored, with(&restored, json!({"id_slot": 3, "n_restored": 90, "n_read": size})));
    let warm = second.ok("/completion", &continuation(&prompt, 3));
    assert_eq!(split(&warm), [90, 10]);
    assert_eq!(warm["completion_probabilities"], cold["completion_probabilities"]);

    let erased = second.post_bytes("/slots/3?action=erase", "text/plain", b"").json(200);
    assert_eq!(erased, json!({"id_slot": 3, "n_erased": 107}));
    assert_eq!(split(&second.ok("/completion", &continuation(&prompt, 3))), [0, 100]);
}

#[test]
fn a_damaged_or_foreign_file_is_a_400_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = Vec::from_iter(3..50);
    let [server, other] = ["llama3", "llama-1"].map(|model| saving(model, folder.path()));
    for (server, name) in [(&server, "good"), (&other, "foreign")] {
        server.ok("/completion", &continuation(&prompt, 0));
        act(server, 0, "save", name).json(200);
    }
    let good = fs::read(folder.path().join("good")).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for (name, bytes) in [("flipped", &flipped[..]), ("cut", &good[..good.len() - 1]), ("empty", &[])] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    for name in ["flipped", "cut", "empty", "foreign", "missing"] {
        let error = &act(&server, 0, "restore", name).json(400)["error"];
        assert!(error["message"].as_str().unwrap().contains(name), "{error}");
    }
    act(&server, 0, "save", "again").json(200);
    assert_eq!(fs::read(folder.path().join("again")).unwrap(), good);
}

#[test]
fn a_file_name_is_never_a_path() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("slots");
    let server = saving("llama-1", &folder);
    let absolute = parent.path().join("out");
    let long = "a".repeat(256);
    for name in ["../out", absolute.to_str().unwrap(), "a/b", "a\\b", "..", ".", ".hidden", "", "a\0b", "a\nb", &long] {
        for action in ["save", "restore"] {
            assert!(act(&server, 0, action, name).json(400)["error"]["message"].to_string().contains("plain name"));
        }
    }
    assert_eq!([parent.path(), &folder].map(|path| fs::read_dir(path).unwrap().count()), [1, 0]);
    for path in ["/slots/4?action=save", "/slots/x?action=save", "/slots/0?action=fly", "/slots/0"] {
        server.post(path, &json!({"filename": "a"})).json(400);
    }
    let unprepared = act(&Server::start(fixtures::model("llama-1"), &[]), 0, "save", "a");
    assert!(unprepared.json(501)["error"]["message"].to_string().contains("--slot-save-path"));
}
