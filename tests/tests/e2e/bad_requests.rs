//! What the server does with requests that it cannot answer.

use std::net::TcpListener;

use serde_json::json;
use tallow_tests::command::tallow;
use tallow_tests::server::{Reply, Server};
use tallow_tests::{fixtures, with};

const ROUTES: [&str; 3] = ["/completion", "/v1/completions", "/v1/chat/completions"];

fn tiny(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama-1"), flags)
}

#[track_caller]
fn assert_error(reply: &Reply, status: u16, words: &str) {
    let error = &reply.json(status)["error"];
    assert!(error["type"].is_string() && error["message"].as_str().unwrap().contains(words), "{words:?}: {error}");
}

#[test]
fn every_route_says_503_while_the_model_loads() {
    // A hub that never answers keeps the model loading.
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let home = tempfile::tempdir().unwrap();
    let mut command = tallow();
    command.env_clear().env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env("HF_HOME", home.path());
    let server = Server::spawn(command.args(["serve", "-m", "owner/name"]));
    let asked = server.post("/v1/completions", &json!({"prompt": "Hi"}));
    for reply in [server.get("/health"), server.get("/v1/models"), asked] {
        assert_error(&reply, 503, "Loading model");
        assert_eq!(reply.headers["retry-after"], "1");
    }
}

#[test]
fn json_is_read_under_any_content_type_up_to_64_mib() {
    let server = tiny(&[]);
    let padded = |size: usize| {
        let mut body = "\u{feff}{\"content\": \"!\"}\r\n".as_bytes().to_vec();
        body.resize(size, b' ');
        body
    };
    for (content_type, size) in [("application/x-www-form-urlencoded", 30), ("text/plain", 64 << 20)] {
        assert_eq!(server.post_bytes("/tokenize", content_type, &padded(size)).json(200), json!({"tokens": [3]}));
    }
    assert_error(&server.post_bytes("/tokenize", "application/json", &padded((64 << 20) + 1)), 413, "64 MiB");
}

#[test]
fn bad_json_is_a_400_on_every_route() {
    let server = tiny(&[]);
    let deep = format!("{{\"stop\": {}", "[".repeat(100_000));
    let whole = r#"{"prompt": "a", "content": "a", "tokens": [], "messages": [{"role": "user"}]} x"#;
    for path in ROUTES.iter().chain(&["/tokenize", "/detokenize", "/apply-template"]) {
        for body in [&b""[..], b"[]", b"{", b"{}", b"{\"prompt\": \"\xff\"}", deep.as_bytes(), whole.as_bytes()] {
            assert_error(&server.post_bytes(path, "application/json", body), 400, "body");
        }
    }
}

#[test]
fn a_bad_field_is_named_before_anything_is_streamed() {
    let server = tiny(&[]);
    let good = json!({"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "stream": true});
    let refused = |path, extra, words| assert_error(&server.post(path, &with(&good, extra)), 400, words);
    for path in ROUTES {
        refused(path, json!({"temperature": "hot"}), "temperature");
        refused(path, json!({"temperature": -1}), "temperature");
        refused(path, json!({"top_p": 1e300}), "top_p");
        refused(path, json!({"max_tokens": -7}), "-7");
        refused(path, json!({"stop": 5}), "stop");
        refused(path, json!({"logit_bias": {"320": 1}}), "320");
        refused(path, json!({"id_slot": 4}), "slot");
        refused(path, json!({"n": 256, "stop": "a".repeat(1 << 20)}), "--max-queue-memory");
        refused(path, json!({"n": 0}), "n (0)");
        refused(path, json!({"n": u64::MAX}), "256");
    }
    for path in &ROUTES[..2] {
        refused(path, json!({"prompt": [3, 320]}), "320");
        refused(path, json!({"prompt": [[3], [3, 320]]}), "320");
        refused(path, json!({"prompt": [3, -1]}), "prompt");
        refused(path, json!({"prompt": []}), "empty");
        refused(path, json!({"prompt": null}), "prompt");
    }
    refused("/detokenize", json!({"tokens": [320]}), "320");
    refused(ROUTES[2], json!({"messages": []}), "messages");
    refused(ROUTES[2], json!({"messages": [{"role": "oracle"}]}), "messages[0].role");
    refused(ROUTES[2], json!({"messages": [{"role": "user", "content": 5}]}), "messages[0].content");
    server.wait_for_load(0, 0);
}

#[test]
fn a_prompt_beyond_the_window_gets_both_numbers_in_the_dialects_words() {
    let server = tiny(&["-c", "64"]);
    let request = json!({"prompt": vec![3; 65], "stream": true});
    let error = &server.post("/completion", &request).json(400)["error"];
    let expected = json!({"code": 400, "type": "exceed_context_size_error", "n_prompt_tokens": 65, "n_ctx": 64});
    assert_eq!(error, &with(error, expected));
    assert_error(&server.post("/completion", &request), 400, "65 tokens, but the window holds 64");
    let reply = server.post("/v1/completions", &request);
    assert_error(&reply, 400, "maximum context length is 64 tokens. However, your messages resulted in 65 tokens");
    assert_eq!(reply.json(400)["error"]["code"], "context_length_exceeded");
}

#[test]
fn an_unknown_route_or_method_fails_in_the_dialects_shape() {
    let server = tiny(&[]);
    assert_eq!(server.get("/nowhere").json(404)["error"]["type"], "not_found_error");
    assert_eq!(server.get("/v1/nowhere").json(404)["error"]["type"], "invalid_request_error");
    assert_error(&server.get("/completion"), 405, "GET");
}
