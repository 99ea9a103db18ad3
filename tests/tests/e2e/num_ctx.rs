//! A request's own window, and chats that are longer than it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::{Value, json};
use tallow_tests::server::{Reply, Server};
use tallow_tests::{fixtures, items, with};

fn start(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama-1"), &[&["--alias", "m,alias", "-c", "64", "--ignore-eos"], flags].concat())
}

/// Generates until the window is full.
fn fill(server: &Server, model: &str, num_ctx: Option<u64>) -> Reply {
    let options = json!({"num_ctx": num_ctx, "num_predict": -1});
    server.post(
        "/api/generate",
        &json!({"model": model, "prompt": "!", "raw": true, "stream": false, "options": options}),
    )
}

fn window_of(reply: Reply) -> u64 {
    let body = reply.json(200);
    assert_eq!(body["done_reason"], "length");
    body["prompt_eval_count"].as_u64().unwrap() + body["eval_count"].as_u64().unwrap()
}

/// The current window, and the counts of loads and reloads.
fn state(server: &Server) -> (u64, [f64; 2]) {
    let counts =
        ["loaded", "reloaded"].map(|why| server.metric(&format!("tallow_model_loads_total{{reason=\"{why}\"}}")));
    (server.get("/api/ps").json(200)["models"][0]["context_length"].as_u64().unwrap(), counts)
}

#[test]
fn each_change_of_window_is_one_reload_and_a_request_without_one_gets_the_larger() {
    let server = start(&[]);
    for (asked, given, current, reloads) in [
        (Some(64), 64, 64, 0.0),
        (Some(20), 20, 20, 1.0),
        (Some(20), 20, 20, 1.0),
        (None, 64, 20, 1.0),
        (Some(100), 100, 100, 2.0),
        (None, 100, 100, 2.0),
        (Some(1), 4, 4, 3.0),
        (Some(1 << 40), 8192, 8192, 4.0),
    ] {
        assert_eq!(
            (window_of(fill(&server, "m", asked)), state(&server)),
            (given, (current, [1.0, reloads])),
            "{asked:?}"
        );
    }
    server.ok("/api/generate", &json!({"model": "m", "options": {"num_ctx": 90}}));
    assert_eq!(server.ok("/v1/completions", &json!({"prompt": "!"}))["usage"]["total_tokens"], 90);
}

#[test]
fn a_reload_keeps_the_cache_and_the_whole_prompt_is_counted() {
    let server = start(&[]);
    let ask = |num_ctx: u32| {
        let options = json!({"num_ctx": num_ctx, "num_predict": 1});
        server.ok(
            "/api/generate",
            &json!({"model": "m", "prompt": "!".repeat(40), "raw": true, "stream": false, "options": options}),
        )
    };
    assert_eq!([50, 200].map(|num_ctx| ask(num_ctx)["prompt_eval_count"].clone()), [40, 40]);
    assert_eq!((server.metric("tallow_cached_tokens_total"), state(&server)), (39.0, (200, [1.0, 2.0])));
}

#[test]
fn a_reload_does_not_wait_for_a_running_stream_which_keeps_its_window() {
    let server = start(&["-c", "1000000"]);
    let _endless = server.open("/completion", &json!({"prompt": "!"}));
    server.wait_for_load(1, 0);
    assert_eq!((window_of(fill(&server, "m", Some(8))), state(&server).0), (8, 8));
    let slots = server.get("/slots").json(200);
    assert!(items(&slots).iter().any(|slot| slot["is_processing"] == true && slot["n_ctx"] == 1_000_000), "{slots}");
}

#[test]
fn a_window_that_cannot_fit_is_refused_and_changes_nothing() {
    let server = start(&["--kv-memory", "64K"]);
    let error = fill(&server, "m", Some(4096)).json(400)["error"].to_string();
    assert!(error.contains("4096") && error.contains("memory"), "{error}");
    assert_eq!((state(&server), window_of(fill(&server, "m", None))), ((64, [1.0, 0.0]), 64));
}

#[test]
fn the_rules_hold_under_steady_traffic_through_an_alias() {
    let server = start(&["--kv-memory", "1M"]);
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    assert!([64, 128].contains(&window_of(fill(&server, "alias:latest", None))));
                }
            });
        }
        let turn = |window| {
            (window_of(fill(&server, "m", Some(window))), fill(&server, "alias", Some(8000)).status, state(&server))
        };
        let seen = Vec::from_iter([16, 128].repeat(10).into_iter().map(|window| (window, turn(window))));
        done.store(true, Relaxed);
        for (reloads, (window, seen)) in (1..).zip(seen) {
            assert_eq!(seen, (window, 400, (window, [1.0, f64::from(reloads)])));
        }
    });
}

fn chat(turns: &[&str]) -> Value {
    let roles = ["system"].into_iter().chain(["user", "assistant"].into_iter().cycle());
    json!(Vec::from_iter(roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text}))))
}

#[test]
fn a_long_chat_loses_its_oldest_turns_on_ollamas_routes_only() {
    let server = start(&["-c", "100"]);
    let long = "!".repeat(60);
    let options = json!({"num_predict": 4, "temperature": 0});
    let body = |turns: &[&str]| json!({"model": "m", "messages": chat(turns), "stream": false, "options": options});
    let whole = body(&["S", &long, "a", &long, "b", "c", "d", "e"]);
    let cut = server.post("/api/chat", &whole);
    let short = server.post("/api/chat", &body(&["S", "c", "d", "e"]));
    assert_eq!(
        (&cut.headers["x-tallow-dropped-messages"], short.headers.get("x-tallow-dropped-messages")),
        (&4.into(), None)
    );
    assert!(["message", "prompt_eval_count"].iter().all(|field| cut.json(200)[field] == short.json(200)[field]));
    server.logged("dropped the 4 oldest");
    assert_eq!(
        server.post("/api/chat", &with(&whole, json!({"stream": true}))).headers["x-tallow-dropped-messages"],
        "4"
    );

    let tokens = server.ok("/v1/messages/count_tokens", &whole)["input_tokens"].to_string();
    let error = server.post("/api/chat", &with(&whole, json!({"truncate": false}))).json(400)["error"].to_string();
    assert!(error.contains(&tokens) && error.contains("100"), "{error}");
    server.post("/api/chat", &body(&["S", "a", "b", &long.repeat(2)])).json(400);
    ["/v1/chat/completions", "/v1/messages"].iter().for_each(|route| _ = server.post(route, &whole).json(400));
}
