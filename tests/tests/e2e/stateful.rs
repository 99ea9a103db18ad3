//! Caching and planning for models with sliding-window or recurrent layers.

use serde_json::json;
use tallow::{Device, Message, Model, Options, Plan, Quant, Request, Role};
use tallow_tests::fixtures;
use tallow_tests::library::{answer, load, prompt, request};
use tallow_tests::server::Server;

/// The tiny models that have such layers.
fn stateful() -> Vec<&'static str> {
    let names = Vec::from_iter(fixtures::names().filter(|name| plan(name, 1, 256).state_bytes > 0));
    assert!(["mistral", "gemma4", "qwen35"].iter().all(|name| names.contains(name)));
    names
}

/// Returns the tokens that came from the cache, and those of the prompt.
#[track_caller]
fn assert_same_as_cold(model: &Model, cold: &Model, mut request: Request) -> (usize, usize) {
    let (tokens, summary) = answer(model, request.clone());
    request.cache_prompt = false;
    assert!(tokens == answer(cold, request).0, "{}", model.info().name);
    (summary.cached_tokens, summary.prompt_tokens)
}

fn chat(turns: &[&str]) -> Request {
    let roles = [Role::User, Role::Assistant].into_iter().cycle();
    // Each turn is several windows long.
    let messages = roles.zip(turns).map(|(role, turn)| Message::new(role, turn.repeat(150)));
    let mut chat = request(&[], 6);
    chat.prompt = Request::chat(Vec::from_iter(messages)).prompt;
    chat
}

#[test]
fn repeating_extending_and_editing_a_chat_reuse_the_cache_past_the_window() {
    for name in stateful() {
        let [model, cold] = [0; 2].map(|_| load(fixtures::model(name), |options| options.batch_size = 40));
        let ask = |turns: &[&str]| assert_same_as_cold(&model, &cold, chat(turns));
        let (_, first) = ask(&["1"]);
        assert_eq!(ask(&["1"]).0, first - 1, "{name}, repeated");
        let (cached, second) = ask(&["1", "2", "3"]);
        assert!(cached >= first - 1, "{name}, extended: {cached} of {first}");
        let (cached, _) = ask(&["1", "2", "4"]);
        // All but the last turn and the markup around it.
        assert!(cached + 150 + 25 > second, "{name}, edited: {cached} of {second}");
    }
}

#[test]
fn a_restored_slot_continues_bit_for_bit() {
    let folder = tempfile::tempdir().unwrap();
    let tokens = prompt(1, 300);
    let file = folder.path().join("slot");
    for name in stateful() {
        // A ring's length follows the batch size.
        let [first, second] = [64, 16].map(|size| load(fixtures::model(name), |options| options.batch_size = size));
        answer(&first, request(&tokens[..280], 0));
        first.save_slot(0, &file).unwrap();
        second.restore_slot(1, &file).unwrap();
        assert_eq!(assert_same_as_cold(&second, &first, request(&tokens, 5)).0, 280, "{name}");
    }
}

#[test]
fn candle_resumes_from_checkpoints_too() {
    for name in stateful() {
        let model = load(fixtures::model(name), |options| {
            (options.device, options.quant, options.batch_size) = (Device::CandleCpu, Some(Quant::F32), 40);
        });
        let recipe = fixtures::Recipe::of(name);
        let [_, (distance, cached)] = [0; 2].map(|_| recipe.distance(&model));
        assert!(distance < 0.005 && cached + 1 == recipe.case.prompt.len(), "{name}: {distance}, {cached} cached");
    }
}

#[test]
fn cache_reuse_falls_back_to_the_exact_prefix_and_says_so() {
    let server = Server::start(fixtures::model("qwen35"), &["--cache-reuse", "4"]);
    let long = prompt(1, 200);
    let cached = |tokens: &[u32]| {
        server.ok("/completion", &json!({"prompt": tokens, "n_predict": 1}))["timings"]["cache_n"].clone()
    };
    assert_eq!([cached(&long), cached(&long[37..]), cached(&long[37..])], [0, 0, 162]);
    server.logged("exact prefix");
}

fn plan(name: &str, parallel: usize, window: usize) -> Plan {
    let mut options = Options::default();
    (options.parallel, options.window, options.batch_size) = (parallel, Some(window), 32);
    Plan::of(fixtures::model(name).to_str().unwrap(), &options).unwrap()
}

#[test]
fn the_graph_is_the_same_for_any_number_of_streams() {
    for name in fixtures::names() {
        let nodes = [1, 2, 4].map(|parallel| plan(name, parallel, 256).nodes);
        assert!(nodes[0] > 10 && nodes == [nodes[0]; 3], "{name}: {nodes:?}");
    }
}

#[test]
fn only_layers_that_see_everything_grow_with_the_window() {
    for name in stateful() {
        let [short, long] = [1024, 8192].map(|window| plan(name, 1, window));
        assert!(short.state_bytes > 0 && short.state_bytes == long.state_bytes, "{name}");
    }
    // One of its six layers sees everything. The others have a window of 24, and a batch.
    let plan = plan("gemma3", 1, 8192);
    let config = fixtures::Recipe::of("gemma3").config;
    let token = 2 * 2 * config["num_key_value_heads"].as_u64().unwrap() * config["head_dim"].as_u64().unwrap();
    assert_eq!(plan.kv_bytes_per_stream, 8192 * token);
    assert!(plan.state_bytes <= 5 * token * (24 + 32 + 2 * plan.page_tokens as u64));
    assert!(plan.to_string().contains("state"), "{plan}");
}

#[test]
fn latent_attention_stores_only_the_latent_and_the_shared_part_of_the_key() {
    // Three layers have a latent of 64 and a rotated part of 16, in f16.
    assert_eq!(plan("deepseek3", 1, 1024).kv_bytes_per_stream, 1024 * 3 * (64 + 16) * 2);
}
