//! Many requests at once: the plan, the queue, hang-ups and monitoring.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::server::{Server, wait_until};
use tallow_tests::{items, joined, with};

/// One slot, whose window is so long that an answer without a limit outlasts any test.
fn one_slot(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama-1"), &[&["-np", "1", "-c", "1000000", "--ignore-eos"], flags].concat())
}

fn occupy(server: &Server) -> TcpStream {
    let connection = server.open("/completion", &json!({"prompt": "a secret"}));
    server.wait_for_load(1, 0);
    connection
}

fn pages(server: &Server) -> [f64; 3] {
    ["used", "cached", "free"].map(|state| server.metric(&format!("tallow_kv_pages_{state}")))
}

fn ended(server: &Server, outcome: &str) -> f64 {
    server.metric(&format!("tallow_requests_total{{outcome=\"{outcome}\"}}"))
}

#[test]
fn a_48_layer_model_boots_by_its_plan_and_answers_at_any_parallel() {
    let model = fixtures::model("qwen2-48");
    let case = Recipe::of("qwen2-48").case;
    let expected = json!(Vec::from_iter(case.generated.iter().map(|top| top[0].0)));
    let mut constants = Vec::new();
    for parallel in [1, 2, 4, 64] {
        let flags = ["-c", "256", "--quant", "f32", "-t", "1", "--parallel", &parallel.to_string()];
        let plan = run(&[&["plan", model.to_str().unwrap(), "--json"], &flags[..]].concat(), "").success();
        let plan: Value = serde_json::from_str(&plan).unwrap();
        let figure = |name: &str| plan[name].as_u64().unwrap();
        assert_eq!(figure("arena_bytes"), figure("arena_shared_bytes") + parallel * figure("arena_per_stream_bytes"));
        // Tokens × layers × (K and V) × heads × their width × f16. A page pads heads as narrow as these.
        let unpadded = 256 * 48 * 2 * 2 * 16 * 2;
        assert!((unpadded..2 * unpadded).contains(&figure("kv_bytes_per_stream")));
        let kv = parallel * figure("kv_bytes_per_stream");
        assert_eq!(figure("total_bytes"), figure("weights_bytes") + figure("arena_bytes") + kv);
        constants.push(["nodes", "weights_bytes", "arena_shared_bytes", "arena_per_stream_bytes"].map(figure));

        let server = Server::start(&model, &flags);
        assert!(server.logged("plan: ").contains(&format!("{} nodes", figure("nodes"))));
        assert_eq!(pages(&server), [0.0, 0.0, (kv / figure("page_bytes")) as f64]);
        assert_eq!(items(&server.get("/slots").json(200)).len() as u64, parallel);
        let request = json!({"prompt": case.prompt, "n": 64, "n_predict": 8, "temperature": 0, "return_tokens": true});
        let answers = server.ok("/completion", &request);
        assert_eq!(items(&answers).iter().filter(|answer| answer["tokens"] == expected).count(), 64, "{answers}");
    }
    assert!(constants.iter().all(|figures| *figures == constants[0] && figures[0] > 48), "{constants:?}");
}

#[test]
fn requests_queue_in_order_and_a_full_queue_is_a_503() {
    let server = one_slot(&["--max-queue", "2"]);
    let holder = occupy(&server);
    let [first, second] = [1, 2].map(|place| {
        let connection = server.open("/completion", &json!({"prompt": vec![3; place as usize]}));
        server.wait_for_load(1, place);
        connection
    });
    for path in ["/completion", "/v1/completions"] {
        let reply = server.post(path, &json!({"prompt": "Hi", "stream": true}));
        assert!(reply.json(503)["error"]["message"].to_string().contains("queue is full"));
        assert_eq!(reply.headers["retry-after"], "1");
    }
    for (leaver, queued, next_prompt) in [(holder, 1, 1), (first, 0, 2)] {
        drop(leaver);
        server.wait_for_load(1, queued);
        assert_eq!(server.get("/slots").json(200)[0]["n_prompt_tokens"], next_prompt);
    }
    drop(second);
    assert_eq!(ended(&server, "refused"), 2.0);
}

#[test]
fn queued_bytes_are_bounded() {
    let server = one_slot(&["--max-queue-memory", "100K"]);
    let _holder = occupy(&server);
    let _small = server.open("/completion", &json!({"prompt": "Hi"}));
    server.wait_for_load(1, 1);
    server.post("/completion", &json!({"prompt": vec![3; 50_000]})).json(503);
}

#[test]
fn a_hang_up_frees_its_place_whether_queued_prefilling_or_decoding() {
    let server = one_slot(&[]);
    for (stream, token) in [(false, 3), (true, 4)] {
        let holder = server.open("/v1/completions", &json!({"prompt": "Hi", "stream": stream}));
        wait_until("it decodes", || server.get("/slots").json(200)[0]["next_token"][0]["has_next_token"] == true);
        let waiter = server.open("/completion", &json!({"prompt": "Hi", "stream": stream}));
        server.wait_for_load(1, 1);
        drop(waiter);
        server.wait_for_load(1, 0);
        drop(holder);
        server.wait_for_load(0, 0);

        let before = server.metric("llamacpp:prompt_tokens_total");
        let prefilling = server.open("/completion", &json!({"prompt": vec![token; 900_000], "stream": stream}));
        wait_until("it prefills", || server.metric("llamacpp:prompt_tokens_total") >= before + 500.0);
        drop(prefilling);
        server.wait_for_load(0, 0);
        let retry = server.ok("/completion", &json!({"prompt": vec![token; 500], "n_predict": 1}));
        assert_eq!(retry["timings"]["cache_n"], 499);
    }
    assert_eq!((ended(&server, "cancelled"), pages(&server)[0]), (6.0, 0.0));
}

#[test]
fn a_client_that_stops_reading_loses_its_slot() {
    let server = one_slot(&["--timeout", "1"]);
    let deaf = server.open("/completion", &json!({"prompt": "Hi", "stream": true, "n_probs": 100}));
    server.wait_for_load(1, 0);
    assert_eq!(server.ok("/completion", &json!({"prompt": "Hi", "n_predict": 2}))["tokens_predicted"], 2);
    let mut lines = BufReader::new(deaf).lines().map(Result::unwrap);
    assert!(lines.find(|line| line.starts_with("data: {\"error\"")).unwrap().contains("unread"));
}

#[test]
fn a_silent_raw_completion_sends_an_event_that_adds_nothing() {
    let server = one_slot(&[]);
    // Once it has filled the connection's buffers, it holds the slot and costs nothing.
    let _holder = server.open("/completion", &json!({"prompt": "Hi", "stream": true, "n_probs": 100}));
    server.wait_for_load(1, 0);
    let request = json!({"prompt": "Hi", "stream": true});
    let waiting = [("/completion", "/content"), ("/v1/completions", "/choices/0/text")];
    let waiting = waiting.map(|(path, text)| (server.open(path, &request), text));
    for (connection, text) in &waiting {
        let lines = BufReader::new(connection).lines().map(Result::unwrap);
        let mut events = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
        assert_eq!(events.next().unwrap().pointer(text).unwrap(), "");
    }
    server.wait_for_load(1, 2);
}

#[test]
fn monitoring_has_llama_servers_series_and_no_prompt_text() {
    let server = one_slot(&[]);
    server.ok("/completion", &json!({"prompt": [3, 4, 5], "n_predict": 4}));
    let text = server.get("/metrics").text;
    for (name, kind, value) in [
        ("prompt_tokens_total", "counter", Some(3.0)),
        ("prompt_seconds_total", "counter", None),
        ("tokens_predicted_total", "counter", Some(4.0)),
        ("tokens_predicted_seconds_total", "counter", None),
        ("n_decode_total", "counter", Some(4.0)),
        ("n_tokens_max", "counter", None),
        ("prompt_tokens_seconds", "gauge", None),
        ("predicted_tokens_seconds", "gauge", None),
        ("requests_processing", "gauge", Some(0.0)),
        ("requests_deferred", "gauge", Some(0.0)),
        ("n_busy_slots_per_decode", "gauge", Some(1.0)),
    ] {
        assert!(text.contains(&format!("\n# TYPE llamacpp:{name} {kind}\n")), "{name}");
        let actual = server.metric(&format!("llamacpp:{name}"));
        assert!(value.map_or(actual > 0.0, |value| actual == value), "{name} is {actual}");
    }
    for (name, count) in [("time_to_first_token", 1.0), ("inter_token_time", 3.0), ("queue_time", 1.0)] {
        for series in ["count", "bucket{le=\"250\"}", "bucket{le=\"+Inf\"}"] {
            assert_eq!(server.metric(&format!("tallow_{name}_seconds_{series}")), count, "{name} {series}");
        }
    }
    let _holder = occupy(&server);
    let slots = server.get("/slots");
    assert!(slots.json(200)[0]["is_processing"] == true && !slots.text.contains("secret"), "{}", slots.text);
}

/// One request of the soak: any route, whole or streamed, with a prefix that others share. A fifth hang up.
fn soak_request(server: &Server, random: &mut StdRng) {
    let shared = ["the software is ", "copy and modify ", "without warranty "][random.random_range(0..3)];
    let prompt = format!("{}{}", shared.repeat(random.random_range(1..12)), random.random::<u32>());
    let stream = random.random_bool(0.5);
    let count = random.random_range(1..40);
    let path = ["/completion", "/v1/completions", "/v1/chat/completions"][random.random_range(0..3)];
    let request = json!({
        "prompt": prompt, "messages": [{"role": "user", "content": prompt}], "max_tokens": count, "stream": stream,
        "stream_options": {"include_usage": true}, "seed": random.random::<u32>(),
    });
    if random.random_bool(0.2) {
        let mut connection = server.open(path, &with(&request, json!({"max_tokens": -1})));
        // Leaves in mid-answer, or once another request has come and gone.
        if stream {
            connection.read_exact(&mut vec![0; random.random_range(1..2000)]).unwrap();
        } else {
            server.get("/slots").json(200);
        }
        return;
    }
    let reply = server.post(path, &request);
    let events = if stream { reply.events() } else { vec![reply.json(200)] };
    assert_eq!(joined(&events, "/error/message"), "");
    assert_eq!(events.last().unwrap()["timings"]["predicted_n"], count);
}

fn resident_kib(server: &Server) -> u64 {
    let pid = Pid::from_u32(server.id());
    let mut system = System::new().unwrap();
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().with_memory(),
    );
    system.process(pid).unwrap().memory() >> 10
}

#[test]
fn two_thousand_mixed_requests_lose_no_page_and_no_memory() {
    // The pool holds two windows for eight slots, so streams are evicted and preempted.
    let flags = ["-np", "8", "-c", "256", "--kv-memory", "128K", "--ignore-eos", "--cache-reuse", "4"];
    let server = Server::start(fixtures::model("llama3"), &flags);
    assert_eq!(pages(&server), [0.0, 0.0, 16.0]);
    let resident_kib = [0, 1, 2, 3].map(|round| {
        std::thread::scope(|scope| {
            for client in 0..64 {
                let server = &server;
                let mut random = StdRng::seed_from_u64(round * 64 + client);
                scope.spawn(move || (0..8).for_each(|_| soak_request(server, &mut random)));
            }
            // Whether the others outgrow the pool is up to their timing. Eight whole windows at once must.
            server.ok("/completion", &json!({"prompt": Vec::from_iter((3..11).map(|id| [id])), "n_predict": 255}));
        });
        wait_until("all have ended", || pages(&server)[0] == 0.0 && server.metric("llamacpp:requests_deferred") == 0.0);
        resident_kib(&server)
    });
    let counts = ["finished", "cancelled", "failed", "refused"].map(|outcome| ended(&server, outcome));
    let preemptions = server.metric("tallow_preemptions_total");
    println!("outcomes {counts:?}, {preemptions} preemptions, KiB after each 512 requests {resident_kib:?}");
    assert!(counts[0] > 1500.0 && counts[1] > 100.0 && counts[2..] == [0.0; 2] && preemptions > 0.0);
    assert!(resident_kib[3] < resident_kib[0] + 4096);
    server.wait_for_load(0, 0);

    // Two whole windows at once need every page.
    server.ok("/completion", &json!({"prompt": [[3], [4]], "n_predict": 255}));
    server.wait_for_load(0, 0);
    assert_eq!((pages(&server), server.metric("tallow_preemptions_total")), ([0.0, 16.0, 0.0], preemptions));
}
