//! Conversations in any order, and tools with any schema, through real templates.

use std::path::PathBuf;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;

use super::slips::tools;
use super::spelling::{JSON, Spelling, joined};
use super::*;

fn with_template(source: &str) -> Text {
    Header::sentencepiece(&[]).load(Some(source)).unwrap()
}

/// Each published template, by its file's name.
fn published() -> Vec<(String, Text)> {
    let folder =
        PathBuf::from(std::env::var_os("TALLOW_TEST_TEMPLATES").expect("TALLOW_TEST_TEMPLATES names a folder"));
    let files =
        [folder.with_file_name("tool-templates"), folder].into_iter().flat_map(|folder| folder.read_dir().unwrap());
    let load = |path: PathBuf| {
        let name = path.file_stem().unwrap().display().to_string();
        (name, with_template(&crate::source::read_text(&path).unwrap()))
    };
    files.map(|file| load(file.unwrap().path())).collect()
}

/// A conversation, and the texts that its prompt has to have.
fn random_chat(rng: &mut StdRng) -> (Chat, Vec<String>) {
    let mut texts = Vec::new();
    let mut next_text = || texts.push_mut(format!("text{}.", texts.len())).clone();
    let mut chat = Chat::default();
    let mut unanswered = Vec::new();
    for _ in 0..rng.random_range(1..9) {
        let mut roles = vec![Role::System, Role::User, Role::User, Role::Assistant, Role::Assistant, Role::Tool];
        roles.extend(vec![Role::Tool; 6 * unanswered.len()]);
        let role = *roles.choose(rng).unwrap();
        let mut message = Message::new(role, if rng.random_bool(0.8) { next_text() } else { String::new() });
        if role == Role::Assistant {
            message.reasoning = ["", "Hm."].choose(rng).unwrap().to_string();
            for _ in 0..rng.random_range(0..3) {
                let id = next_text();
                message.calls.push(ToolCall::new(&id, "write", json!({"path": id})));
                unanswered.push(id);
            }
        }
        if role == Role::Tool {
            message.call_id = unanswered.pop().unwrap_or_else(|| ["", "lost"].choose(rng).unwrap().to_string());
        }
        chat.messages.push(message);
    }
    chat.tools = if rng.random_bool(0.7) { tools() } else { Vec::new() };
    (chat, texts)
}

fn assert_any_conversation_renders_whole(name: &str, text: &Text, rounds: usize) {
    let rng = &mut StdRng::seed_from_u64(0);
    for _ in 0..rounds * std::env::var("TALLOW_TEST_FUZZ").map_or(1, |factor| factor.parse().unwrap()) {
        let (chat, texts) = random_chat(rng);
        let prompt = text.render(&chat).unwrap_or_else(|error| panic!("{name}: {error} for {:#?}", chat.messages)).text;
        let lost = Vec::from_iter(texts.iter().filter(|own| !prompt.contains(*own)));
        assert!(lost.is_empty(), "{name} loses {lost:?} of {:#?} in {prompt}", chat.messages);
    }
}

#[test]
#[ignore = "needs the publishers' templates"]
fn no_published_template_refuses_a_conversation_or_loses_its_text() {
    for (name, text) in published() {
        assert_any_conversation_renders_whole(&name, &text, 200);
    }
}

#[test]
fn no_built_in_template_refuses_a_conversation_or_loses_its_text() {
    for name in built_in_template_names() {
        assert_any_conversation_renders_whole(name, &with_template(&built_in_template(name).unwrap()), 30);
    }
}

/// This ties each format's file to its publisher: the other tests take their calls from that file's `spell`.
#[test]
#[ignore = "needs the publishers' templates"]
fn each_published_template_gets_its_own_format_and_spells_calls_as_that_does() {
    let mut calling = Message::assistant("");
    calling.calls = vec![ToolCall::new("1", "write", json!({"body": "é\n", "n": 1, "o": {"l": [true]}}))];
    let mut chat = Chat::new([Message::user("Hi"), calling.clone(), Message::tool("1", "Done")]);
    chat.tools = tools();
    let mut formats = Vec::new();
    for (name, text) in published() {
        let format = text.conventions().format;
        let prompt = text.render(&chat).unwrap().text;
        assert!(prompt.contains("read_file"), "{name} lists no tools: {prompt}");
        let spelled = joined(&Spelling::pieces(format, &calling.calls), JSON);
        // Mistral's templates differ in whether they write the call's id, and where.
        let without_ids = |text: &str| text.replace(r#", "id": "call00000""#, "").replace("[CALL_ID]call00000", "");
        assert!(
            format.is_generic() || without_ids(&prompt).contains(&without_ids(&spelled)),
            "{name}: {spelled} in {prompt}"
        );
        formats.push((name, format.name));
    }
    for (start, expected) in [
        ("GLM-4.6", "glm-lines"),
        ("GLM-4.7", "glm"),
        ("Kimi", "kimi"),
        ("deepseek-ai-DeepSeek-V3.1", "deepseek"),
        ("openai-gpt-oss", "harmony"),
        ("Qwen3-Coder", "xml"),
        ("mistralai-Ministral", "mistral"),
    ] {
        assert!(formats.iter().any(|(name, format)| name.starts_with(start) && *format == expected), "{formats:?}");
    }
}

#[test]
#[ignore = "needs the publishers' templates"]
fn a_user_may_interrupt_after_a_result_and_the_call_keeps_its_format() {
    let mut calling = Message::assistant("");
    calling.calls = vec![ToolCall::new("1", "write", json!({}))];
    let chat = Chat::new([Message::user("Go"), calling, Message::tool("1", "Done"), Message::user("Stop")]);
    let mistrals = Vec::from_iter(published().into_iter().filter(|(name, _)| name.to_lowercase().contains("mistral")));
    assert_eq!(mistrals.len(), 3);
    for (name, text) in mistrals {
        let prompt = text.render(&chat).unwrap().text;
        assert!(prompt.contains("[TOOL_RESULTS]") && prompt.ends_with("[INST]Stop[/INST]"), "{name}: {prompt}");
    }
}

#[test]
fn an_effort_that_the_template_rejects_becomes_the_nearest_that_it_takes() {
    let text = with_template(
        "{% set effort = reasoning_effort | default('usual') %}\
         {% if effort not in ['xhigh', 'medium', 'low', 'usual'] %}{{ raise_exception('No') }}{% endif %}{{ effort }}",
    );
    for (asked, expected) in
        [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("medium", "medium"), ("odd", "usual")]
    {
        let mut chat = Chat::new([Message::user("Hi")]);
        chat.variables.insert("reasoning_effort".into(), asked.into());
        assert_eq!(text.render(&chat).unwrap().text, expected);
    }
}

#[test]
fn harmony_gets_only_the_efforts_that_its_models_know() {
    let text = with_template("{# <|channel|> <|message|> #}{{ reasoning_effort }}");
    for (asked, expected) in [("none", "low"), ("medium", "medium"), ("xhigh", "high")] {
        let mut chat = Chat::new([Message::user("Hi")]);
        chat.variables.insert("reasoning_effort".into(), asked.into());
        assert_eq!(text.render(&chat).unwrap().text, expected);
    }
}

#[test]
fn gemma_is_shown_what_references_and_nullable_choices_stand_for() {
    let unit = json!({"type": "string", "enum": ["C"]});
    let properties = json!({
        "unit": {"$ref": "#/$defs/unit", "description": "In"},
        "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "next": {"$ref": "#"},
    });
    let mut chat = Chat::new([Message::user("Hi")]);
    chat.tools = vec![Tool::new("f", "", json!({"type": "object", "properties": properties, "$defs": {"unit": unit}}))];
    let text = with_template("{# tool_calls <|tool_call> #}{{ tools[0].function | tojson }}");
    let shown: serde_json::Value = serde_json::from_str(&text.render(&chat).unwrap().text).unwrap();
    let expected = json!({
        "unit": {"type": "string", "enum": ["C"], "description": "In"},
        "days": {"type": "integer", "nullable": true},
        "next": {"type": "object"},
    });
    assert_eq!(shown["parameters"], json!({"type": "object", "properties": expected}));
}
