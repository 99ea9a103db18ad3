//! What trainers and evaluation harnesses ask over HTTP: token ids, in vLLM's spelling.

use serde_json::{Value, json};
use tallow::{Chat, Message};
use tallow_tests::library::{answer, load, request};
use tallow_tests::server::Server;
use tallow_tests::{fixtures, items, with};

fn streamed_ids(events: &[Value]) -> Value {
    events.iter().filter_map(|event| event["choices"][0]["token_ids"].as_array()).flatten().cloned().collect()
}

#[test]
fn the_ids_of_a_prompt_and_its_answer_are_the_librarys() {
    let model = load(fixtures::model("llama3"), |_| {});
    let server = Server::start(fixtures::model("llama3"), &[]);
    let generated =
        |prompt: &[u32]| Value::from_iter(answer(&model, request(prompt, 6)).0.iter().map(|token| token.id));
    let settings = json!({"max_tokens": 6, "temperature": 0, "ignore_eos": true, "return_token_ids": true});

    let prompt = model.tokenizer().tokenize_chat(&Chat::new([Message::user("Hi")])).unwrap();
    let chat = with(&settings, json!({"messages": [{"role": "user", "content": "Hi"}]}));
    let whole = server.ok("/v1/chat/completions", &chat);
    assert_eq!((&whole["prompt_token_ids"], &whole["choices"][0]["token_ids"]), (&json!(prompt), &generated(&prompt)));
    let events = server.post("/v1/chat/completions", &with(&chat, json!({"stream": true}))).events();
    assert_eq!((&events[0]["prompt_token_ids"], streamed_ids(&events)), (&json!(prompt), generated(&prompt)));
    let unasked = server.ok("/v1/chat/completions", &with(&chat, json!({"return_token_ids": false})));
    assert!(!unasked.to_string().contains("token_ids"));

    let prompts = [vec![5, 6, 7], vec![8, 9]];
    for extra in [json!({}), json!({"echo": true, "logprobs": 1})] {
        let settings = with(&settings, extra);
        let whole = server.ok("/v1/completions", &with(&settings, json!({"prompt": prompts, "n": 2})));
        for (choice, prompt) in items(&whole["choices"]).iter().zip([0, 0, 1, 1].map(|index| &prompts[index])) {
            assert_eq!((&choice["prompt_token_ids"], &choice["token_ids"]), (&json!(prompt), &generated(prompt)));
        }
        let events =
            server.post("/v1/completions", &with(&settings, json!({"prompt": prompts[0], "stream": true}))).events();
        assert_eq!(events[0]["choices"][0]["prompt_token_ids"], json!(prompts[0]));
        assert_eq!(streamed_ids(&events), generated(&prompts[0]));
    }
}

/// The requests are those of `RemoteTokenizer` in lm-eval's `utils.py`.
#[test]
fn a_remote_tokenizer_gets_what_it_asks_for() {
    let server = Server::start(fixtures::model("llama3"), &[]);
    let info = server.get("/tokenizer_info").json(200);
    assert_eq!((&info["eos_token"], &info["chat_template"]), (&json!("<|im_end|>"), &json!(fixtures::TEMPLATE)));
    let tokens = server.ok("/tokenize", &json!({"prompt": "Hi there", "add_special_tokens": false}));
    assert_eq!(tokens, server.ok("/tokenize", &json!({"content": "Hi there"})));
    assert_eq!(server.ok("/detokenize", &tokens)["prompt"], "Hi there");
}
