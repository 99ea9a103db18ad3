//! llama-server's and vLLM's settings for an answer, as flags and as fields.

use serde_json::{Value, json};
use tallow_tests::command::run;
use tallow_tests::fixtures::{self, TEMPLATE};
use tallow_tests::server::Server;
use tallow_tests::{items, with};
use tempfile::TempDir;

const CHAT: &str = "/v1/chat/completions";

fn start(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama3"), &[&["--chat-template", TEMPLATE], flags].concat())
}

fn question() -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 1, "seed": 1, "max_tokens": 40})
}

fn content(answer: &Value) -> &str {
    answer["choices"][0]["message"]["content"].as_str().unwrap()
}

#[test]
fn guided_fields_hold_the_answer_to_their_format() {
    let server = start(&[]);
    let schema = json!({"enum": [[1], [2]]});
    for (kind, value, allowed) in [
        ("json", schema.clone(), ["[1]", "[2]"]),
        ("json", schema.to_string().into(), ["[1]", "[2]"]),
        ("regex", json!("^(a/|b\\/)\n\\d{0}$"), ["a/\n", "b/\n"]),
        ("choice", json!(["(a|b).", "é*"]), ["(a|b).", "é*"]),
        ("grammar", json!(r#"root ::= "yes" | "no""#), ["yes", "no"]),
    ] {
        for fields in [json!({format!("guided_{kind}"): value}), json!({"structured_outputs": {kind: value}})] {
            let answer = server.ok(CHAT, &with(&question(), fields.clone()));
            assert!(allowed.contains(&&*content(&answer).replace(' ', "")), "{fields}: {answer}");
        }
    }
}

#[test]
fn fields_that_the_first_release_ignored_never_fail_a_request() {
    let server = start(&[]);
    let plain = server.ok(CHAT, &question());
    for fields in [json!({"guided_regex": "(?<=a)b"}), json!({"guided_json": 3}), json!({"guided_grammar": "start: A"})]
    {
        let reply = server.post(CHAT, &with(&question(), fields));
        assert_eq!(content(&reply.json(200)), content(&plain));
        assert_eq!(reply.headers["x-tallow-ignored"], "guided format");
    }
    let odd = json!({"stop_token_ids": "x", "n_keep": [], "dry_base": "x", "structured_outputs": 1, "mirostat": 2});
    for _ in 0..2 {
        assert_eq!(content(&server.ok(CHAT, &with(&question(), odd.clone()))), content(&plain));
    }
    server.logged("does not support mirostat");
    assert_eq!(server.log().matches("mirostat").count(), 1);
}

#[test]
fn stop_token_ids_end_the_answer() {
    let server = start(&[]);
    let body = json!({"prompt": [5, 6, 7], "n_predict": 8, "temperature": 1, "seed": 1, "return_tokens": true});
    let whole = server.ok("/completion", &body);
    let stopped = server.ok("/completion", &with(&body, json!({"stop_token_ids": [whole["tokens"][3]]})));
    assert_eq!(items(&stopped["tokens"]), &items(&whole["tokens"])[..4]);
    assert_eq!(stopped["stop_type"], "eos");
}

#[test]
fn a_grammar_or_stop_string_from_a_flag_applies_unless_the_request_has_its_own() {
    let server = start(&["--grammar", r#"root ::= "one\ntwo""#, "-r", "\\n"]);
    let answer = |fields| content(&server.ok(CHAT, &with(&question(), fields))).to_owned();
    assert_eq!(answer(json!({})), "one");
    assert_eq!(answer(json!({"stop": "w"})), "one\nt");
    assert_eq!(answer(json!({"grammar": r#"root ::= "x""#})), "x");
}

#[test]
fn the_template_gets_its_variables_from_flags_and_then_from_the_request() {
    let template = "{{ enable_thinking }} {{ reasoning_effort }} {{ mood }} {{ clear_thinking }}";
    let variables = ["--chat_template_kwargs", r#"{"mood": "a_b=c"}"#, "--reasoning-preserve"];
    let server =
        start(&[&["--chat-template", template, "-rea", "off", "--reasoning-effort", "low"], &variables[..]].concat());
    let prompt = |fields| server.ok("/apply-template", &with(&question(), fields))["prompt"].clone();
    assert_eq!(prompt(json!({})), "False low a_b=c False");
    assert_eq!(prompt(json!({"reasoning_effort": "high", "chat_template_kwargs": {"mood": 1}})), "True high 1 False");
}

#[test]
fn a_budget_closes_the_reasoning_which_may_stay_in_the_text() {
    let template = "{# </think> #}{{ messages[0].content }}<think>";
    let server =
        start(&["--chat-template", template, "--reasoning-budget", "5", "--reasoning-budget-message", "Enough"]);
    // The model can only say "a".
    let letter = server.ok("/tokenize", &json!({"content": "a"}))["tokens"][0].clone();
    let asked = with(&question(), json!({"logit_bias": [[letter, 100]]}));
    for (fields, expected) in [(json!({}), "aaaaaEnough"), (json!({"thinking_budget_tokens": 0}), "Enough")] {
        let answer = server.ok(CHAT, &with(&asked, fields));
        assert_eq!(answer["choices"][0]["message"]["reasoning_content"], expected);
        assert!(content(&answer).starts_with("aaa"), "{answer}");
    }
    let inline = server.ok(CHAT, &with(&asked, json!({"reasoning_format": "none"})));
    assert!(content(&inline).starts_with("<think>\naaaaaEnough\n</think>\n\naaa"), "{inline}");
}

#[test]
fn with_context_shift_an_answer_outgrows_the_window() {
    let body = json!({"prompt": [5, 6, 7], "n_predict": 100, "ignore_eos": true});
    for (flags, tokens) in
        [(&["--context-shift", "--keep", "2"][..], 100), (&["--context-shift", "--no-context-shift"], 29)]
    {
        let answer = start(&[&["-c", "32"], flags].concat()).ok("/completion", &body);
        assert_eq!([&answer["tokens_predicted"], &answer["truncated"]], [&json!(tokens), &json!(true)]);
    }
}

#[test]
fn progress_is_streamed_for_each_batch_and_token_counts_are_those_of_the_prompt() {
    let server = start(&["-b", "16"]);
    let body =
        json!({"prompt": vec![5; 40], "n_predict": 1, "stream": true, "return_progress": true, "cache_prompt": false});
    for path in ["/completion", "/v1/completions"] {
        let events = server.post(path, &body).events();
        let processed =
            Vec::from_iter(events.iter().filter_map(|event| event["prompt_progress"]["processed"].as_u64()));
        assert_eq!(processed, [0, 16, 32, 40], "{path}");
    }
    let counted = &server.ok(CHAT, &question())["usage"]["prompt_tokens"];
    assert_eq!(server.ok("/v1/chat/completions/input_tokens", &question())["input_tokens"], *counted);
    assert_eq!(server.ok("/v1/responses/input_tokens", &json!({"input": "Hi"}))["input_tokens"], *counted);
}

#[test]
fn metrics_count_the_drafts_that_answers_report() {
    let server = start(&["--spec-type", "ngram"]);
    let body = json!({"prompt": vec![5; 20], "n_predict": 30, "logit_bias": [[5, 100]]});
    let timings = server.ok("/completion", &body)["timings"].take();
    let counted = |name| server.metric(&format!("llamacpp:spec_decode_num_{name}_total"));
    assert_eq!(
        [&timings["draft_n"], &timings["draft_n_accepted"]].map(Value::as_f64),
        ["draft_tokens", "accepted_tokens"].map(counted).map(Some)
    );
    // The first token comes with the prompt, and each draft gives one token besides those that were right.
    assert!((1.0..=29.0 - counted("accepted_tokens")).contains(&counted("drafts")));
}

#[test]
fn the_log_goes_to_a_file_too_and_names_the_ignored_flags() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("log");
    let _server = start(&["--log-file", file.to_str().unwrap(), "-ctkd", "q8_0", "-dev", "none", "--mirostat", "0"]);
    assert!(std::fs::read_to_string(file).unwrap().contains("nothing to do in Tallow: -ctkd --mirostat"));
}

#[test]
fn a_flag_that_cannot_be_honoured_is_refused_with_a_way_out() {
    for (flags, words) in [
        (["--ssl-key-file", "key"], "reverse proxy"),
        (["--pooling", "none"], "mean, cls, last or rank"),
        (["--chat-template", "unheard"], "chatml"),
        (["--chat-template-kwargs", "[]"], "JSON object"),
        (["-dev", "Vulkan0"], "cuda"),
    ] {
        run(&[&["serve"], &flags[..]].concat(), "").assert_failure(&[words]);
    }
    run(&["serve", "--offline", "-hf", "owner/absent"], "").assert_failure(&["offline"]);
}
