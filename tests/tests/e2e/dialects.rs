//! What holds on all five chat routes. The official clients check each dialect's details, in `tests/clients`.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};
use tallow_tests::server::Server;
use tallow_tests::{fixtures, joined, with};

/// A route, and where its answer has the text, a streamed piece of text, and the prompt's tokens.
const ROUTES: [[&str; 4]; 5] = [
    ["/v1/chat/completions", "/choices/0/message/content", "/choices/0/delta/content", "/usage/prompt_tokens"],
    ["/v1/responses", "/output/0/content/0/text", "/delta", "/usage/input_tokens"],
    ["/api/chat", "/message/content", "/message/content", "/prompt_eval_count"],
    ["/v1/messages", "/content/0/text", "/delta/text", "/usage/input_tokens"],
    [
        GEMINI,
        "/candidates/0/content/parts/0/text",
        "/candidates/0/content/parts/0/text",
        "/usageMetadata/promptTokenCount",
    ],
];
const GEMINI: &str = "/v1beta/models/m:generateContent";

fn start(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama3"), &[&["-a", "m", "--temp", "0", "--ignore-eos"], flags].concat())
}

/// One body that every dialect can read, since each ignores the others' fields.
fn ask(route: &str, turns: &[(&str, &str)], stream: bool) -> (String, Value) {
    let messages = Vec::from_iter(turns.iter().map(|(role, text)| json!({"role": role, "content": text})));
    let content =
        |(role, text): &(&str, &str)| json!({"role": role.replace("assistant", "model"), "parts": [{"text": text}]});
    let (system, rest): (Vec<_>, Vec<_>) = turns.iter().map(content).partition(|turn| turn["role"] == "system");
    let body = json!({
        "model": "m", "stream": stream, "messages": messages, "input": messages, "contents": rest,
        "systemInstruction": system.first(), "truncate": false, "num_gpu": 9, "include": ["x"],
    });
    (if stream { route.replace(":generateContent", ":streamGenerateContent?alt=sse") } else { route.into() }, body)
}

#[test]
fn a_refused_conversation_is_repaired_alike_on_every_route_and_counted() {
    let strict = "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}\
                  {{ raise_exception('Take turns') }}{% endif %}[{{ m.content }}]{% endfor %}";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, strict).unwrap();
    let server = start(&["-n", "12", "--no-cache-prompt", "--chat-template-file", file.path().to_str().unwrap()]);
    let expected = server.ok("/completion", &json!({"prompt": "[S\n\na\n\nb][c\n\nd][e]"}));
    let turns = [("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c"), ("assistant", "d"), ("user", "e")];
    for [route, text, piece, tokens] in ROUTES {
        let (path, body) = ask(route, &turns, false);
        let whole = server.post_bytes(&path, "text/plain", body.to_string().as_bytes()).json(200);
        assert_eq!(
            [whole.pointer(text), whole.pointer(tokens)],
            ["content", "tokens_evaluated"].map(|key| expected.get(key)),
            "{route}"
        );
        let (path, body) = ask(route, &turns, true);
        let reply = server.post(&path, &body);
        assert_eq!(
            joined(&if route == "/api/chat" { reply.lines() } else { reply.events() }, piece),
            expected["content"]
        );
        let (path, body) = ask(route, &[("assistant", "a"), ("user", "b")], true);
        assert_eq!(server.post(&path, &body).status, 200, "{route}");
    }
    let repairs = ["merged", "folded_system", "reshaped"]
        .map(|kind| server.metric(&format!("tallow_chat_repairs_total{{kind=\"{kind}\"}}")));
    assert_eq!(repairs, [10.0, 10.0, 5.0]);
}

#[test]
fn gemini_streams_an_array_unless_asked_for_events() {
    let server = start(&["-n", "9"]);
    let (_, body) = ask(GEMINI, &[("user", "Hi")], false);
    let chunks = server.ok("/v1beta/models/m:streamGenerateContent", &body);
    assert_eq!(
        joined(tallow_tests::items(&chunks), ROUTES[4][2]),
        *server.ok(GEMINI, &body).pointer(ROUTES[4][1]).unwrap()
    );
    assert_eq!(server.post("/v1beta/models/m:dance", &body).json(404)["error"]["status"], "NOT_FOUND");
}

#[test]
fn anthropics_billing_header_does_not_defeat_the_cache() {
    let server = start(&["-n", "1"]);
    let usage = ["1", "2"].map(|serial| {
        let header = json!({"type": "text", "text": format!("x-anthropic-billing-header: cch={serial};")});
        let system = json!([header, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]);
        server.ok("/v1/messages", &json!({"system": system, "messages": [{"role": "user", "content": "Hi"}]}))["usage"]
            .clone()
    });
    assert_eq!(usage[1]["input_tokens"], 1);
    assert_eq!(usage[1]["cache_read_input_tokens"], usage[0]["input_tokens"].as_u64().unwrap() - 1);
}

#[test]
fn a_field_whose_neglect_would_make_the_answer_wrong_is_refused() {
    let server = start(&["-n", "1"]);
    for (route, field) in [("/v1/responses", "conversation"), (GEMINI, "cachedContent"), ("/api/generate", "suffix")] {
        let body = with(&ask(route, &[("user", "Hi")], false).1, json!({"prompt": "Hi", field: "x"}));
        assert!(server.post(route, &body).json(400).to_string().contains(field));
    }
}

#[test]
fn a_silent_stream_sends_its_dialects_own_no_op() {
    let server = start(&["-np", "1", "-c", "1000000"]);
    // Once it has filled the connection's buffers, it holds the slot and costs nothing.
    let _holder = server.open("/completion", &json!({"prompt": "Hi", "stream": true, "n_probs": 100}));
    server.wait_for_load(1, 0);
    let waiting =
        ROUTES.map(|[route, ..]| ask(route, &[("user", "Hi")], true)).map(|(path, body)| server.open(&path, &body));
    let expected = [
        (1, ROUTES[0][2], ""),
        (4, "/type", "response.in_progress"),
        (0, ROUTES[2][2], ""),
        (2, "/type", "ping"),
        (0, ROUTES[4][2], ""),
    ];
    for (connection, (opening, pointer, text)) in waiting.into_iter().zip(expected) {
        let lines = BufReader::new(connection).lines().map(Result::unwrap);
        let mut events = lines.filter_map(|line| serde_json::from_str::<Value>(&line[line.find('{')?..]).ok());
        assert_eq!(events.nth(opening).unwrap().pointer(pointer).unwrap(), text);
    }
}

#[test]
#[ignore = "needs the publishers' templates, in the folder that TALLOW_TEST_TEMPLATES names"]
fn real_templates_get_the_merged_conversation_only_if_they_refuse() {
    let folder = std::env::var("TALLOW_TEST_TEMPLATES").expect("TALLOW_TEST_TEMPLATES");
    for (name, merges) in [
        ("google-gemma-2-2b-it", true),
        ("mistralai-Mistral-Nemo-Instruct-2407", true),
        ("Qwen-Qwen2.5-7B-Instruct", false),
    ] {
        let server = start(&["--chat-template-file", &format!("{folder}/{name}.jinja")]);
        let render = |turns: &[(&str, &str)]| server.ok("/apply-template", &ask("", turns, false).1)["prompt"].clone();
        let system = ("system", "S");
        let user = |text| ("user", text);
        let said = |text| ("assistant", text);
        assert_eq!(render(&[system, user("a"), user("b")]) == render(&[system, user("a\n\nb")]), merges, "{name}");
        let merged = render(&[user("a"), said("b\n\nc"), user("d")]);
        assert_eq!(render(&[user("a"), said("b"), said("c"), user("d")]) == merged, merges, "{name}");
    }
}
