//! What requests make the server hold, and the work of preparing their prompts.

use std::io::{BufRead, BufReader};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tallow::{Error, Format, Image, Message, Meter, Request};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::library::{answer, finish, load, prompt, request};
use tallow_tests::server::{Reply, Server, wait_until};
use tallow_tests::{items, with};

const BUDGET: [&str; 2] = ["--max-queue-memory", "32M"];
const MIB: f64 = (1 << 20) as f64;

fn tiny(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama-1"), &[&["--ignore-eos"], &BUDGET[..], flags].concat())
}

fn held(server: &Server) -> f64 {
    server.metric("tallow_request_memory_bytes")
}

/// The most memory that the process has had. Only Linux tells.
fn peak_mib(server: &Server) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).ok()?;
    let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
    Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? >> 10)
}

#[track_caller]
fn assert_too_large(reply: &Reply) {
    assert!(reply.status == 400 && reply.text.contains("--max-queue-memory"), "{}: {:.300}", reply.status, reply.text);
}

#[test]
fn an_answer_that_is_sure_to_exceed_the_budget_is_refused_before_any_work() {
    let server = tiny(&[]);
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let many_logprobs =
        json!({"messages": messages, "n": 256, "max_tokens": 1000, "logprobs": true, "top_logprobs": 100});
    let long_echoes = json!({"prompt": prompt(1, 2000), "n": 256, "max_tokens": 0, "echo": true, "logprobs": 100});
    let copied_stops = json!({"prompt": "Hi", "n": 256, "stream": true, "stop": "a".repeat(200_000)});
    assert_too_large(&server.post("/v1/chat/completions", &many_logprobs));
    assert_too_large(&server.post("/v1/completions", &long_echoes));
    assert_too_large(&server.post("/completion", &copied_stops));
    assert_eq!(server.metric("llamacpp:prompt_tokens_total"), 0.0);
}

#[test]
fn an_answer_that_outgrows_the_budget_fails_in_every_dialect_and_the_server_stays_small() {
    let server = tiny(&["-c", "4096"]);
    let before = peak_mib(&server);
    // The stop string never comes, but nobody can know that in advance.
    let stop = ["never said"];
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let choices = json!({"prompt": "Hi", "messages": messages, "n": 32, "max_tokens": 500, "stop": stop});
    let candidates = json!({
        "candidateCount": 32, "maxOutputTokens": 500, "stopSequences": stop, "responseLogprobs": true, "logprobs": 100,
    });
    let gemini = json!({"contents": [{"parts": [{"text": "Hi"}]}], "generationConfig": candidates});
    let ollama = json!({
        "model": "llama-1", "messages": messages, "stream": false, "logprobs": true, "top_logprobs": 320,
        "options": {"num_predict": 2000, "stop": stop},
    });
    for (path, body) in [
        ("/v1/chat/completions", with(&choices, json!({"logprobs": true, "top_logprobs": 100}))),
        ("/v1/completions", with(&choices, json!({"logprobs": 100}))),
        ("/completion", with(&choices, json!({"n_probs": 100}))),
        ("/v1beta/models/llama-1:generateContent", gemini),
        ("/api/chat", ollama),
    ] {
        assert_too_large(&server.post(path, &body));
        wait_until("the request's memory is released", || held(&server) == 0.0);
    }
    assert_eq!(server.ok("/completion", &json!({"prompt": "Hi", "n_predict": 2000}))["tokens_predicted"], 2000);
    match before.zip(peak_mib(&server)) {
        // The allocator keeps some of what each thread has freed.
        Some((before, after)) => assert!(after - before < 3 * 32, "it grew from {before} to {after} MiB"),
        None => println!("peak memory was not checked, because this system does not tell it"),
    }
}

#[test]
fn choices_that_end_unread_count_against_the_budget_and_an_ordinary_answer_goes_on() {
    let server = tiny(&["-c", "1024"]);
    // Each choice ends before it has enough unread events to pause, and so leaves its slot to the next.
    let flood = json!({"prompt": "Hi", "stream": true, "n": 32, "n_predict": 500, "n_probs": 320});
    let unread = server.open("/completion", &flood);
    wait_until("a choice is refused memory", || server.metric("tallow_requests_total{outcome=\"failed\"}") > 0.0);
    server.wait_for_load(0, 0);
    assert!((20.0 * MIB..=32.0 * MIB).contains(&held(&server)), "{}", held(&server));

    assert_eq!(server.ok("/completion", &json!({"prompt": "Hi", "n_predict": 1000}))["tokens_predicted"], 1000);
    let large = server.post("/completion", &json!({"prompt": "Hi", "n_predict": 1000, "n_probs": 320}));
    assert!(large.json(503).to_string().contains("Try again"));

    let mut lines = BufReader::new(unread).lines().map(Result::unwrap);
    let error = lines.find(|line| line.starts_with("data: {\"error\"")).unwrap();
    assert!(error.contains("--max-queue-memory"), "{error}");
    wait_until("the request's memory is released", || held(&server) == 0.0);
}

#[test]
fn a_large_response_counts_until_it_is_read_and_equals_its_stream() {
    let server = tiny(&[]);
    let ask = json!({"prompt": "Hi", "n_predict": 1000, "n_probs": 250, "temperature": 0});
    let unread = server.open("/completion", &ask);
    // The first byte comes once all of the JSON has been written.
    unread.peek(&mut [0]).unwrap();
    assert!(held(&server) > MIB, "{}", held(&server));
    drop(unread);
    wait_until("the response's memory is released", || held(&server) == 0.0);

    let ask = with(&ask, json!({"n_predict": 100}));
    let whole = server.ok("/completion", &ask);
    let events = server.post("/completion", &with(&ask, json!({"stream": true}))).events();
    let streamed = events.iter().filter_map(|event| event["completion_probabilities"].get(0));
    assert_eq!(items(&whole["completion_probabilities"]).len(), 100);
    assert!(streamed.eq(items(&whole["completion_probabilities"])));
}

#[test]
fn biases_of_one_token_are_held_as_their_sum() {
    let server = tiny(&[]);
    // A copy of this list for each choice would take 98 MiB.
    let biases = vec![(3, 0.01); 50_000];
    let ask = json!({"prompt": "Hi", "n": 256, "n_predict": 1, "logit_bias": biases, "return_tokens": true});
    let choices = server.ok("/completion", &ask);
    assert_eq!(Vec::from_iter(items(&choices).iter().map(|choice| &choice["tokens"])), [&json!([3]); 256]);
}

#[test]
fn the_pieces_of_a_text_count_against_the_budget() {
    let server = tiny(&[]);
    let ask = json!({"content": "! ".repeat(1_000_000)});
    assert_too_large(&server.post("/tokenize", &with(&ask, json!({"with_pieces": true}))));
    assert_eq!(server.post("/tokenize", &ask).status, 200);
}

#[test]
fn more_vectors_than_the_budget_holds_are_refused_before_most_are_computed() {
    let folder = tempfile::tempdir().unwrap();
    let mut recipe = Recipe::of("qwen3");
    // It becomes 512 wide, with as many heads of 32 as that holds.
    recipe.resize([(64, 512), (128, 512)]);
    let wider = json!({"hidden_size": 512, "num_attention_heads": 16, "num_key_value_heads": 16});
    recipe.config = with(&recipe.config, wider);
    recipe.renamed = vec![("model.", "")];
    recipe.write(folder.path(), 1);
    let write = |name: &str, json: Value| std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    std::fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    write("modules.json", json!([{"type": "models.Transformer"}, {"type": "models.Pooling"}]));
    write("1_Pooling/config.json", json!({"pooling_mode_lasttoken": true, "pooling_mode_cls_token": false}));

    let server = Server::start(folder.path(), &[&["-a", "e", "--quant", "f32"], &BUDGET[..]].concat());
    for path in ["/v1/embeddings", "/api/embed"] {
        // 16,384 vectors of 512 floats are 32 MiB.
        assert_too_large(&server.post(path, &json!({"model": "e", "input": vec!["a"; 16_384]})));
        // These are 8 MiB, and their JSON is three times as much.
        assert_too_large(&server.post(path, &json!({"model": "e", "input": vec!["a"; 4096]})));
        server.ok(path, &json!({"model": "e", "input": vec!["a"; 100]}));
    }
    assert!(server.metric("tallow_requests_total{outcome=\"finished\"}") < 1000.0);
}

/// A GIF of 43 bytes whose one pixel lies on a canvas of this side. Decoding and scaling it take time and memory.
fn blank_gif(side: u16) -> Vec<u8> {
    let mut file = BASE64_STANDARD.decode(fixtures::PIXEL).unwrap();
    file[6..8].copy_from_slice(&side.to_le_bytes());
    file[8..10].copy_from_slice(&side.to_le_bytes());
    file
}

fn chat_about_blanks(side: u16, count: usize) -> Value {
    let url = format!("data:image/gif;base64,{}", BASE64_STANDARD.encode(blank_gif(side)));
    let content = vec![json!({"type": "image_url", "image_url": {"url": url}}); count];
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
}

#[test]
fn large_images_are_in_memory_one_at_a_time() {
    let server = Server::start(fixtures::model("gemma3-vision"), &[]);
    let ask = chat_about_blanks(5000, 2);
    server.ok("/v1/chat/completions", &ask);
    let alone = peak_mib(&server);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| server.ok("/v1/chat/completions", &ask));
        }
    });
    match alone.zip(peak_mib(&server)) {
        // The pixels of one take 95 MiB.
        Some((alone, together)) => assert!(together - alone < 95, "it grew from {alone} to {together} MiB"),
        None => println!("peak memory was not checked, because this system does not tell it"),
    }
}

#[test]
fn images_that_are_being_decoded_hold_up_no_text_and_are_dropped_when_their_client_leaves() {
    let server = Server::start(fixtures::model("gemma3-vision"), &[]);
    let slow = chat_about_blanks(4000, 256);
    let clients = Vec::from_iter((0..8).map(|_| server.open("/v1/chat/completions", &slow)));
    wait_until("all have arrived", || held(&server) >= 8.0 * slow.to_string().len() as f64);

    for _ in 0..10 {
        assert_eq!(server.ok("/tokenize", &json!({"content": "!"})), json!({"tokens": [3]}));
        server.ok("/completion", &json!({"prompt": "Hi", "n_predict": 1, "grammar": "root ::= [a-z]+"}));
    }
    drop(clients);
    wait_until("their work has stopped", || held(&server) == 0.0);
    // A prompt that had been prepared to its end would have reached the engine, and been counted there.
    let ended = |outcome| server.metric(&format!("tallow_requests_total{{outcome=\"{outcome}\"}}"));
    assert_eq!((ended("finished"), ended("cancelled")), (10.0, 0.0));
}

#[derive(Debug, Default)]
struct Ledger {
    charges: Vec<usize>,
    released: usize,
}

/// Records what it hears, and refuses every charge after the first `patience`.
#[derive(Debug)]
struct Recorder {
    patience: usize,
    ledger: Mutex<Ledger>,
}

impl Recorder {
    fn attach(request: &mut Request, patience: usize) -> Arc<Recorder> {
        let recorder = Arc::new(Recorder { patience, ledger: Mutex::default() });
        request.meter = Some(recorder.clone());
        recorder
    }

    fn wait_until_all_is_released(&self) {
        wait_until("all that was charged is released", || {
            let ledger = self.ledger.lock().unwrap();
            ledger.released == ledger.charges.iter().sum::<usize>()
        });
    }
}

fn refusal() -> Error {
    Error::Overloaded("no more".into())
}

impl Meter for Recorder {
    fn charge(&self, bytes: usize) -> tallow::Result<()> {
        let mut ledger = self.ledger.lock().unwrap();
        if ledger.charges.len() == self.patience {
            return Err(refusal());
        }
        ledger.charges.push(bytes);
        Ok(())
    }

    fn release(&self, bytes: usize) {
        self.ledger.lock().unwrap().released += bytes;
    }
}

fn about(images: impl IntoIterator<Item = Vec<u8>>) -> Request {
    let mut message = Message::user("What is this?");
    images.into_iter().for_each(|file| message.push_image(Image::new(file).unwrap()));
    let mut about = request(&[], 6);
    about.prompt = Request::chat([message]).prompt;
    about
}

#[test]
fn choices_share_one_decoded_image_and_each_equals_a_request_with_its_seed() {
    let model = load(fixtures::model("gemma3-vision"), |_| {});
    let mut shared = about([blank_gif(9)]);
    shared.format = Some(Format::Grammar("root ::= [a-z]+".into()));
    shared.sampling.temperature = Some(5.0);
    let alone = [7, 8, 9].map(|seed| {
        let mut own = shared.clone();
        own.sampling.seed = Some(seed);
        answer(&model, own).0
    });
    assert!(alone[0] != alone[1] && alone[1] != alone[2]);

    shared.sampling.seed = Some(7);
    let recorder = Recorder::attach(&mut shared, usize::MAX);
    let choices = model.generate_choices(shared, 3).unwrap();
    assert!(choices.into_iter().map(|stream| finish(stream).0).eq(alone));
    recorder.wait_until_all_is_released();
    let side = Recipe::of("gemma3-vision").config["vision_config"]["image_size"].as_u64().unwrap() as usize;
    let ledger = recorder.ledger.lock().unwrap();
    assert_eq!(ledger.charges.iter().filter(|&&bytes| bytes == 3 * side * side).count(), 1, "{ledger:?}");
}

#[test]
fn a_meter_that_refuses_stops_the_decoding_of_images_or_the_answer() {
    let model = load(fixtures::model("gemma3-vision"), |_| {});
    // Only decoding the second image can tell that it is damaged.
    let mut damaged = std::fs::read(fixtures::path("pictures/tower.png")).unwrap();
    damaged.truncate(damaged.len() / 2);
    let mut two_images = about([blank_gif(9), damaged]);
    assert!(matches!(model.generate(two_images.clone()), Err(Error::Invalid(_))));
    let recorder = Recorder::attach(&mut two_images, 1);
    assert_eq!(model.generate(two_images).unwrap_err(), refusal());
    recorder.wait_until_all_is_released();

    let mut long = request(&prompt(1, 5), 50);
    let recorder = Recorder::attach(&mut long, 10);
    let events = Vec::from_iter(model.generate(long).unwrap());
    assert!((2..=10).contains(&events.len()) && events.last() == Some(&Err(refusal())), "{events:?}");
    recorder.wait_until_all_is_released();
}
