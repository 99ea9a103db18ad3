//! llama-server's routes for completions and text.

use serde_json::{Value, json};
use tallow_tests::fixtures::{self, Recipe};
use tallow_tests::server::Server;
use tallow_tests::{items, joined, with};

fn tiny(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama3"), &[&["--quant", "f32"], flags].concat())
}

fn tokens(server: &Server, extra: Value) -> Value {
    let request = json!({"prompt": "Hello", "n_predict": 12, "return_tokens": true, "ignore_eos": true});
    server.ok("/completion", &with(&request, extra))["tokens"].clone()
}

#[test]
fn logprobs_are_the_models_own_at_full_precision() {
    let server = tiny(&[]);
    let case = Recipe::of("llama3").case;
    let request =
        json!({"prompt": case.prompt, "n_predict": 1, "n_probs": 5, "temperature": 0.3, "logit_bias": [[9, 99]]});
    let entry = &server.ok("/completion", &request)["completion_probabilities"][0];
    assert_eq!([&entry["id"], &entry["token"], &entry["bytes"]], [&json!(9), &json!("'"), &json!([39])]);
    assert!(entry["logprob"].as_f64().unwrap() < f64::from(case.generated[0][4].1));
    for (rank, (id, expected)) in case.generated[0].iter().enumerate() {
        let top = &entry["top_logprobs"][rank];
        let logprob = entry["top_logprobs"][rank]["logprob"].as_f64().unwrap();
        assert!(top["id"] == *id && (logprob - f64::from(*expected)).abs() < 0.01, "{top}");
        assert_eq!(f64::from(logprob as f32), logprob);
    }
}

#[test]
fn characters_that_span_tokens_stream_whole() {
    let server = tiny(&[]);
    // The two bytes of é are so favoured that they come in every order.
    let request = json!({
        "prompt": "Hello", "n_predict": 64, "seed": 3, "top_k": 2, "temperature": 100, "logit_bias": [["é", 100]],
        "return_tokens": true, "n_probs": 1,
    });
    let whole = server.ok("/completion", &request);
    let entries = items(&whole["completion_probabilities"]);
    let bytes = entries.iter().flat_map(|entry| items(&entry["bytes"])).map(|byte| byte.as_u64().unwrap() as u8);
    let expected = String::from_utf8_lossy(&Vec::from_iter(bytes)).into_owned();
    assert!(expected.contains('é') && whole["content"] == expected, "{whole}");

    let events = server.post("/completion", &with(&request, json!({"stream": true}))).events();
    let (last, parts) = events.split_last().unwrap();
    assert_eq!(joined(&events, "/content"), expected);
    assert!(parts.iter().map(|part| &part["tokens"][0]).eq(items(&whole["tokens"])));
    assert!(parts.iter().map(|part| &part["completion_probabilities"][0]).eq(entries));
    assert!(parts.iter().zip(1..).all(|(part, count)| part["stop"] == false && part["tokens_predicted"] == count));
    assert_eq!([&last["stop"], &last["timings"]["predicted_n"]], [&json!(true), &json!(64)]);
}

#[test]
fn an_answer_says_why_it_ended() {
    let server = tiny(&["-c", "40", "-n", "5"]);
    let ending = |extra| {
        let answer = server.ok("/completion", &with(&json!({"prompt": [4, 5], "logit_bias": {"3": 100}}), extra));
        json!(["stop_type", "stopping_word", "tokens_predicted", "truncated", "content"].map(|name| &answer[name]))
    };
    assert_eq!(ending(json!({})), json!(["limit", "", 5, false, "!!!!!"]));
    assert_eq!(ending(json!({"n_predict": 0})), json!(["limit", "", 0, false, ""]));
    assert_eq!(ending(json!({"n_predict": 1000})), json!(["limit", "", 38, true, "!".repeat(38)]));
    assert_eq!(ending(json!({"stop": ["?", "!!!"]})), json!(["word", "!!!", 3, false, ""]));
    let eager = json!({"logit_bias": [[2, 200], [3, 100]]});
    assert_eq!(ending(eager.clone()), json!(["eos", "", 1, false, ""]));
    assert_eq!(ending(with(&eager, json!({"ignore_eos": true}))), json!(["limit", "", 5, false, "!!!!!"]));
}

#[test]
fn a_sampling_value_comes_from_the_request_else_the_flag_else_the_model() {
    let folder = tempfile::tempdir().unwrap();
    Recipe::of("llama3").write(folder.path(), 1);
    std::fs::write(folder.path().join("generation_config.json"), r#"{"do_sample": true, "top_k": 1}"#).unwrap();
    let by_model = Server::start(folder.path(), &[]);
    let by_flag = Server::start(folder.path(), &["--top-k", "50"]);
    let greedy = tokens(&by_flag, json!({"temperature": 0}));
    let sampled = tokens(&by_flag, json!({"seed": 1}));
    assert_ne!(sampled, greedy);
    assert_eq!(tokens(&by_model, json!({"seed": 1})), greedy);
    assert_eq!(tokens(&by_model, json!({"seed": 1, "top_k": 50})), sampled);
    assert_eq!(tokens(&by_flag, json!({"seed": 1, "top_k": 1})), greedy);
}

#[test]
fn each_sampling_field_takes_effect() {
    let server = tiny(&["--seed", "1", "--logit-bias", "3+100"]);
    let greedy = tokens(&server, json!({"temperature": 0, "logit_bias": [[2, false]]}));
    for narrow in [json!({"top_p": 0.001}), json!({"min_p": 1})] {
        assert_eq!(tokens(&server, with(&narrow, json!({"logit_bias": [[2, false]]}))), greedy, "{narrow}");
    }
    let banned = tokens(&server, json!({"temperature": 0, "logit_bias": [[greedy[0], false]]}));
    assert_ne!(banned[0], greedy[0]);
    let repeats = |extra| items(&tokens(&server, extra)).iter().filter(|&id| id == 3).count();
    assert_eq!(repeats(json!({})), 12);
    assert_eq!(repeats(json!({"presence_penalty": 200})), 1);
    assert_eq!(repeats(json!({"frequency_penalty": 75})), 2);
    assert_eq!(repeats(json!({"repeat_penalty": 1000, "repeat_last_n": -1})), 1);
    assert_eq!(repeats(json!({"repetition_penalty": 1000, "repeat_last_n": 1})), 6);
}

#[test]
fn an_array_of_prompts_gets_an_array_of_answers() {
    let answers = tiny(&[]).ok("/completion", &json!({"prompt": ["!", [3, 3]], "n_predict": 1}));
    let seen =
        items(&answers).iter().map(|answer| json!([answer["index"], answer["tokens_evaluated"], answer["tokens"]]));
    assert_eq!(Value::from_iter(seen), json!([[0, 1, []], [1, 2, []]]));
}

#[test]
fn text_becomes_tokens_and_back() {
    let server = tiny(&[]);
    let text = "<|im_start|> the é";
    let ids = server.ok("/tokenize", &json!({"content": text}));
    assert_eq!(items(&ids["tokens"])[..2], [1, 269]);
    assert_eq!(server.ok("/detokenize", &ids)["content"], text);
    let plain = server.ok("/tokenize", &json!({"content": text, "parse_special": false}));
    assert!(plain["tokens"][0] != 1 && server.ok("/detokenize", &plain)["content"] == text);
    let spelled = server.ok("/tokenize", &json!({"content": text, "with_pieces": true}));
    let pieces = Value::from_iter(items(&spelled["tokens"]).iter().map(|token| token["piece"].clone()));
    assert_eq!(
        (pieces, &spelled["tokens"][1]["id"]),
        (json!(["<|im_start|>", " the", " ", [195], [169]]), &json!(269))
    );
}
