//! What agents' clients send in a conversation is understood: it reaches the prompt, is a hint, or is refused by name.

use serde_json::{Value, json};
use tallow_tests::fixtures;
use tallow_tests::server::Server;
use tallow_tests::with;

/// A template that shows all that it is given.
const SHOW: &str = "{# tool_calls <tool_call> #}{{ tools | tojson }}{{ messages | tojson }}";

fn start(flags: &[&str]) -> Server {
    Server::start(fixtures::model("llama3"), &[&["--chat-template", SHOW, "--alias", "m", "-n", "3"], flags].concat())
}

/// The tokens of the prompt of the same conversation, written in OpenAI's plainest form.
fn plain_count(server: &Server, conversation: Value) -> Value {
    server.ok("/v1/chat/completions/input_tokens", &conversation)["input_tokens"].take()
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn calling(name: &str, arguments: Value) -> Value {
    json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}]})
}

fn result(text: &str) -> Value {
    json!({"role": "tool", "tool_call_id": "1", "content": text})
}

fn function(name: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": {"type": "object"}}})
}

#[test]
fn anthropics_blocks_become_what_they_stand_for() {
    let server = start(&[]);
    let tool = |name| json!({"name": name, "input_schema": {"type": "object"}});
    let from = |role, blocks: Value| json!({"role": role, "content": blocks});
    let call = from("assistant", json!([{"type": "tool_use", "id": "1", "name": "old", "input": {}}]));
    let returning = |fields| from("user", json!([with(&json!({"type": "tool_result", "tool_use_id": "1"}), fields)]));
    let picture = json!({"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}});
    let changes = json!([
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("a_new_tool")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]);
    let documents = json!([
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "One"}},
        {"type": "search_result", "title": "Page", "source": "a.example", "content": [{"type": "text", "text": "Two"}]},
        {"type": "compaction", "content": "Three"},
        {"type": "fallback", "to": {}},
    ]);
    let searched = json!([
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"q": "x"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"title": "T", "encrypted_content": "x"}]},
    ]);
    let told = "The tool a_new_tool is available.\nThe tool old is no longer available.";
    let old_call = calling("old", json!({}));
    for (given, expected, offered) in [
        (
            json!([user("Go"), from("system", changes)]),
            json!([user("Go"), {"role": "system", "content": told}]),
            "a_new_tool",
        ),
        (json!([from("user", documents)]), json!([user("Notes\nOne\nPage\na.example\nTwo\nThree")]), "old"),
        (
            json!([
                user("Go"),
                call,
                returning(json!({"content": [{"type": "tool_reference", "tool_name": "old"}, picture]}))
            ]),
            json!([user("Go"), old_call, result("The tool old is available.\n[a image block, which cannot be shown]")]),
            "old",
        ),
        (
            json!([user("Go"), call, returning(json!({"content": "No file", "is_error": true}))]),
            json!([user("Go"), old_call, result("Error:\nNo file")]),
            "old",
        ),
        (
            json!([user("Go"), from("assistant", searched), {"role": "system", "output_config": {}}, user("And?")]),
            json!([user("Go"), calling("web_search", json!({"q": "x"})), result(r#"[{"title":"T"}]"#), user("And?")]),
            "old",
        ),
    ] {
        let counted = server.ok("/v1/messages/count_tokens", &json!({"messages": given, "tools": [tool("old")]}));
        let expected = plain_count(&server, json!({"messages": expected, "tools": [function(offered)]}));
        assert_eq!(counted["input_tokens"], expected, "{given}");
    }
    let pdf = json!([{"type": "document", "source": {"type": "base64", "data": ""}}]);
    assert!(
        server
            .post("/v1/messages", &json!({"messages": [from("user", pdf)]}))
            .json(400)
            .to_string()
            .contains("document")
    );
}

#[test]
fn a_tool_that_cannot_be_offered_is_named_in_a_header_in_every_dialect() {
    let server = start(&[]);
    let search = json!([{"type": "search\n🦙", "name": "s"}]);
    let gemini = json!({"contents": {"parts": {"text": "Hi"}}, "tools": [{"search\n🦙": {}}]});
    for (path, body) in [
        ("/v1/messages", json!({"messages": [user("Hi")], "tools": search})),
        ("/v1/responses", json!({"input": "Hi", "tools": search})),
        ("/v1beta/models/m:generateContent", gemini),
    ] {
        assert_eq!(server.post(path, &body).headers["x-tallow-ignored"], r"the tool search\u{a}\u{1f999}", "{path}");
    }
}

#[test]
fn half_a_surrogate_pair_is_the_replacement_character() {
    let server = start(&[]);
    let tokens = |escaped: &str| {
        server.post_bytes("/tokenize", "", format!(r#"{{"content": "{escaped}"}}"#).as_bytes()).json(200)
    };
    for (escaped, expected) in
        [(r"a\ud83e", "a\u{fffd}"), (r"\udd99a\uD83E\ud83e\udd99", "\u{fffd}a\u{fffd}🦙"), (r"\\ud83e\n", "\\ud83e\n")]
    {
        assert_eq!(tokens(escaped), server.ok("/tokenize", &json!({"content": expected})), "{escaped}");
    }
    let prompt = |arguments: Value| server.ok("/apply-template", &json!({"messages": [calling("f", arguments)]}));
    assert_eq!(prompt(json!(r#"{"s": "\ud83e"}"#)), prompt(json!({"s": "\u{fffd}"})));
}

#[test]
fn a_picture_in_a_result_does_not_end_a_text_models_conversation_and_allowed_tools_are_the_only_ones() {
    let server = start(&[]);
    let png = base64::Engine::encode(
        &base64::prelude::BASE64_STANDARD,
        std::fs::read(fixtures::path("pictures/circle.png")).unwrap(),
    );
    let picture = json!([{"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{png}")}}]);
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("kept")]}});
    let messages = json!([user("Go"), calling("kept", json!({})), with(&result(""), json!({"content": picture}))]);
    let body = json!({"messages": messages, "tools": [function("kept"), function("other")], "tool_choice": allowed});
    let prompt = server.ok("/apply-template", &body)["prompt"].to_string();
    assert!(prompt.contains("an image, which this model cannot see") && !prompt.contains("other"), "{prompt}");
}

#[test]
fn the_calls_of_openais_own_tools_reach_the_prompt() {
    let server = start(&[]);
    let input = json!([
        user("Go"),
        {"type": "shell_call", "call_id": "1", "status": "completed", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a"}]},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "function", "name": "f", "parameters": {"type": "object"}}]},
    ]);
    let messages =
        json!([user("Go"), calling("shell", json!({"action": {"commands": ["ls"]}})), result(r#"[{"stdout":"a"}]"#)]);
    let expected = plain_count(&server, json!({"messages": messages, "tools": [function("f")]}));
    assert_eq!(server.ok("/v1/responses/input_tokens", &json!({"input": input}))["input_tokens"], expected);
}

#[test]
fn a_recent_response_or_its_items_can_be_referred_to_until_memory_is_needed() {
    let server = start(&["--response-memory", "8K"]);
    let ask = |body: Value| server.post("/v1/responses", &with(&json!({"temperature": 0}), body));
    let outcome =
        |response: Value| [response["usage"]["input_tokens"].clone(), response["output"][0]["content"].clone()];
    let first = ask(json!({"input": "Go", "instructions": "Only now"})).json(200);
    let answer = &first["output"][0];
    let whole = ask(json!({"input": [user("Go"), answer, user("On")], "store": false})).json(200);
    let by_response = json!({"previous_response_id": first["id"], "input": "On"});
    let by_item = json!({"input": [user("Go"), {"type": "item_reference", "id": answer["id"]}, user("On")]});
    for body in [&by_response, &by_item, &json!({"input": [user("Go"), {"id": answer["id"]}, user("On")]})] {
        assert_eq!(outcome(ask(body.clone()).json(200)), outcome(whole.clone()), "{body}");
    }
    assert!(ask(json!({"previous_response_id": whole["id"]})).json(400).to_string().contains("not found"));

    // What is used stays, and what is not makes room.
    for _ in 0..20 {
        ask(by_item.clone()).json(200);
    }
    ask(by_response).json(400);
}
