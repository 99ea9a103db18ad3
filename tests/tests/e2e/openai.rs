//! OpenAI's routes.

use serde_json::{Value, json};
use tallow_tests::fixtures::{self, Case, Recipe};
use tallow_tests::server::Server;
use tallow_tests::{items, joined, smol_or_copy, with};

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

fn tiny() -> Server {
    Server::start(fixtures::model("llama3"), &["--quant", "f32", "--ignore-eos"])
}

fn ask(question: &str) -> Value {
    json!({"model": "any", "messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 16})
}

/// What a chat must come to.
struct Expected<'a> {
    model: &'a str,
    answer: &'a str,
    prompt_tokens: usize,
    /// With the token that ends the turn.
    completion_tokens: usize,
    /// A stop string that spans several tokens of the answer.
    stop: &'a str,
    before_stop: &'a str,
}

fn assert_same_whole_and_streamed(server: &Server, request: &Value, expected: &Expected) {
    let request = with(request, json!({"logprobs": true, "top_logprobs": 2}));
    let whole = server.ok(CHAT, &request);
    let choice = &whole["choices"][0];
    assert_eq!(choice["message"], json!({"role": "assistant", "content": expected.answer}));
    assert_eq!(
        [&whole["object"], &whole["model"], &choice["finish_reason"]],
        ["chat.completion", expected.model, "stop"]
    );
    let usage = json!({
        "prompt_tokens": expected.prompt_tokens,
        "completion_tokens": expected.completion_tokens,
        "total_tokens": expected.prompt_tokens + expected.completion_tokens,
    });
    let details = |cached| json!({"prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": {"reasoning_tokens": 0}});
    assert_eq!(whole["usage"], with(&usage, details(0)));
    let logprobs = items(&choice["logprobs"]["content"]);
    assert_eq!(joined(logprobs, "/token"), expected.answer);
    assert!(logprobs.iter().all(|entry| items(&entry["top_logprobs"]).len() == 2));

    let reply = server.post(CHAT, &with(&request, json!({"stream": true, "stream_options": {"include_usage": true}})));
    assert!(reply.text.ends_with("data: [DONE]\n\n"));
    let chunks = reply.events();
    let [first, .., finish, last] = &chunks[..] else { panic!("{chunks:?}") };
    assert!(chunks.iter().all(|chunk| chunk["id"] == first["id"] && chunk["object"] == "chat.completion.chunk"));
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), expected.answer);
    assert!(chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/logprobs/content/0")).eq(logprobs));
    assert_eq!((&finish["choices"][0]["finish_reason"], &last["choices"]), (&json!("stop"), &json!([])));
    assert_eq!(last["usage"], with(&usage, details(expected.prompt_tokens - 1)));

    let chunks = server.post(CHAT, &with(&request, json!({"stream": true, "stop": expected.stop}))).events();
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), expected.before_stop);
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
    assert!(chunks.iter().all(|chunk| chunk.get("usage").is_none()));
}

#[test]
fn a_chat_is_the_same_whole_and_streamed() {
    let server = Server::start(fixtures::model("llama3"), &["--alias", "tiny"]);
    // A grammar makes the random model say this. Its vocabulary spells capitals in one way only, a token for each.
    let expected = Expected {
        model: "tiny",
        answer: "THE CAPITAL IS PARIS.",
        prompt_tokens: 34,
        completion_tokens: 22,
        stop: "AL IS P",
        before_stop: "THE CAPIT",
    };
    let forced = json!({"grammar": format!("root ::= {:?}", expected.answer), "max_tokens": 32});
    assert_same_whole_and_streamed(&server, &with(&ask("What is the capital of France?"), forced), &expected);
}

#[test]
#[ignore = "needs SmolLM2-135M-Instruct at any precision, from the hub or TALLOW_TEST_SMOLLM2"]
fn a_chat_with_smollm2_is_the_same_whole_and_streamed() {
    let server = Server::start(smol_or_copy(), &["--alias", "smol"]);
    let expected = Expected {
        model: "smol",
        answer: "The capital of Japan is Tokyo.",
        prompt_tokens: 37,
        completion_tokens: 8,
        stop: "an is T",
        before_stop: "The capital of Jap",
    };
    assert_same_whole_and_streamed(&server, &ask("What is the capital of Japan?"), &expected);

    let case = &fixtures::read::<Vec<Case>>("smollm2-135m.json")[0];
    let answer = server.ok(CHAT, &with(&ask("Why is the sky blue?"), json!({"max_tokens": 1, "logprobs": true})));
    assert_eq!(answer["usage"]["prompt_tokens"], case.prompt.len());
    assert_eq!(answer["choices"][0]["logprobs"]["content"][0]["id"], case.generated[0][0].0);
}

#[test]
fn content_is_a_string_parts_or_null_and_a_developer_is_the_system() {
    let server = tiny();
    let conversation = json!({"messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "x", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "tool_calls": []},
    ]});
    let turns = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n";
    let rendered = |extra| server.ok("/apply-template", &with(&conversation, extra))["prompt"].clone();
    assert_eq!(rendered(json!({})), format!("{turns}<|im_end|>\n<|im_start|>assistant\n"));
    assert_eq!(rendered(json!({"add_generation_prompt": false})), format!("{turns}<|im_end|>\n"));
    let begun = json!({"messages": [{"role": "assistant", "content": "Once"}], "continue_final_message": true});
    assert_eq!(rendered(begun), "<|im_start|>assistant\nOnce");

    let answer = server.ok(CHAT, &with(&conversation, json!({"max_completion_tokens": 3, "max_tokens": 9})));
    let ids = server.ok("/tokenize", &json!({"content": rendered(json!({}))}));
    assert_eq!(answer["usage"]["prompt_tokens"], items(&ids["tokens"]).len());
    assert_eq!(answer["usage"]["completion_tokens"], 3);
    assert_eq!(answer["choices"][0]["finish_reason"], "length");
}

#[test]
fn a_control_tokens_spelling_is_text_in_a_message_and_a_token_in_a_prompt() {
    let server = tiny();
    let length = |path, request| server.ok(path, &request)["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(length(TEXT, json!({"prompt": "<|im_end|>", "max_tokens": 0})), 1);
    assert!(length(CHAT, ask("<|im_end|>")) > length(CHAT, ask("!")) + 5);
}

#[test]
fn seeded_choices_differ_and_repeat() {
    let server = tiny();
    let request = with(&ask("Hi"), json!({"n": 3, "temperature": 1, "seed": 7}));
    let whole = server.ok(CHAT, &request);
    let chunks = server.post(CHAT, &with(&request, json!({"stream": true}))).events();
    let texts = [0, 1, 2].map(|index| {
        let own = Vec::from_iter(chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == index).cloned());
        assert_eq!(joined(&own, "/choices/0/finish_reason"), "length");
        assert_eq!(whole["choices"][index]["message"]["content"], joined(&own, "/choices/0/delta/content"));
        &whole["choices"][index]["message"]["content"]
    });
    assert!(texts[0] != texts[1] && texts[1] != texts[2]);
    let lone = server.ok(CHAT, &with(&request, json!({"n": 1})));
    assert_eq!(&lone["choices"][0]["message"]["content"], texts[0]);
    assert_eq!(whole["usage"]["prompt_tokens"], lone["usage"]["prompt_tokens"]);
    assert_eq!(whole["usage"]["completion_tokens"], 48);
}

#[test]
fn echo_scores_each_of_an_array_of_prompts_as_transformers_does() {
    let server = tiny();
    let case = Recipe::of("llama3").case;
    let prompts = [&case.prompt[..], &case.prompt[..50]];
    let request = json!({"prompt": prompts, "echo": true, "logprobs": 5, "max_tokens": 1, "temperature": 0});
    // The second time, the cache holds both prompts.
    for answer in [server.ok(TEXT, &request), server.ok(TEXT, &request)] {
        assert_eq!(answer["usage"]["prompt_tokens"], 150);
        for (choice, prompt) in items(&answer["choices"]).iter().zip(prompts) {
            let own = items(&choice["logprobs"]["token_logprobs"]);
            let top = &choice["logprobs"]["top_logprobs"];
            assert_eq!((own.len(), &own[0], &top[0]), (prompt.len() + 1, &Value::Null, &Value::Null));
            for (index, expected) in case.scored.iter().filter(|(index, _)| *index < prompt.len()) {
                let alternatives = top[index].as_object().unwrap();
                assert_eq!(alternatives[choice["logprobs"]["tokens"][index].as_str().unwrap()], own[*index]);
                for (actual, (_, expected)) in alternatives.values().zip(expected) {
                    assert!((actual.as_f64().unwrap() - f64::from(*expected)).abs() < 0.01, "{actual} at {index}");
                }
            }
        }
    }
}

#[test]
fn an_echo_has_offsets_in_characters_whole_or_streamed() {
    let server = tiny();
    let request = json!({"prompt": ["é the!", "x"], "echo": true, "logprobs": 0, "max_tokens": 0});
    let whole = server.ok(TEXT, &request);
    assert_eq!([&whole["choices"][0]["text"], &whole["choices"][1]["text"]], ["é the!", "x"]);
    let logprobs = &whole["choices"][0]["logprobs"];
    assert_eq!(logprobs["tokens"], json!(["bytes:\\xc3", "bytes:\\xa9", " the", "!"]));
    assert_eq!(logprobs["text_offset"], json!([0, 1, 1, 5]));
    let chunks = server.post(TEXT, &with(&request, json!({"prompt": "é the!", "stream": true}))).events();
    assert_eq!(joined(&chunks, "/choices/0/text"), "é the!");
    for field in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        let streamed = chunks.iter().flat_map(|chunk| items(&chunk["choices"][0]["logprobs"][field]));
        assert!(streamed.eq(items(&logprobs[field])), "{field}");
    }
}

#[test]
fn the_model_is_listed_by_its_file_name() {
    let server = tiny();
    let list = server.get("/v1/models").json(200);
    assert_eq!([&list["object"], &list["data"][0]["id"], &list["data"][0]["object"]], ["list", "llama3", "model"]);
    assert_eq!(server.get("/v1/models/llama3").json(200), list["data"][0]);
}

#[test]
fn only_a_field_whose_neglect_would_mislead_is_refused() {
    let server = tiny();
    let request = with(&ask("Hi"), json!({"prompt": "Hi"}));
    let tools = json!([{"function": {"name": "f"}}]);
    let sound = json!([{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}]);
    for (path, extra, words) in [
        (CHAT, json!({"tools": [{"type": "web_search"}]}), "function tools"),
        (CHAT, json!({"response_format": {"type": "yaml"}}), "format"),
        (CHAT, json!({"modalities": ["text", "audio"]}), "modality"),
        (CHAT, json!({"messages": sound}), "input_audio"),
        (CHAT, json!({"functions": tools}), "functions"),
        (TEXT, json!({"suffix": "end"}), "suffix"),
        (TEXT, json!({"best_of": 2}), "best_of"),
        (TEXT, json!({"grammar": "root ::= \"a\"", "json_schema": {}}), "only one"),
    ] {
        let error = &server.post(path, &with(&request, extra)).json(400)["error"];
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    let harmless = json!({
        "tools": tools, "tool_choice": "none", "response_format": {"type": "text"}, "user": "x", "store": false,
        "stop": null, "seed": null, "n": null, "logit_bias": {}, "top_k": -1, "best_of": 1, "json_schema": null,
    });
    for path in [CHAT, TEXT] {
        assert_eq!(server.ok(path, &with(&request, harmless.clone()))["choices"], server.ok(path, &request)["choices"]);
    }
}
