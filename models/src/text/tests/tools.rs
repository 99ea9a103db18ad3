//! Reading calls and reasoning out of answers, and fitting them into prompts.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value as Json, json};

use super::*;

pub const THINK: Option<[&str; 2]> = Some(["<think>", "</think>"]);

/// Two calls in each family's spelling. The second holds what could be taken for markup.
const SPELLINGS: [(&str, &str); 7] = [
    (
        "generic",
        r#"<tool_call>[{"name": "f", "arguments": {"s": "12", "n": 12}}, {"name": "g", "arguments": "{\"s\": \"é\\\"}</tool_call>\", \"o\": {\"l\": [true]}}"}]</tool_call>"#,
    ),
    (
        "hermes",
        "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"s\": \"12\", \"n\": 12}}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {\"s\": \"é\\\"}</tool_call>\", \"o\": {\"l\": [true]}}}\n</tool_call>",
    ),
    (
        "xml",
        "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n<parameter=s>\né\"}</tool_call>\n</parameter>\n<parameter=o>\n{\"l\": [true]}\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        "llama",
        r#"{"name": "f", "parameters": {"s": "12", "n": 12}}; {"name": "g", "parameters": {"s": "é\"}</tool_call>", "o": {"l": [true]}}}"#,
    ),
    (
        "mistral-list",
        r#"[TOOL_CALLS][{"name": "f", "arguments": {"s": "12", "n": 12}, "id": "abcdefghi"}, {"name": "g", "arguments": {"s": "é\"}</tool_call>", "o": {"l": [true]}}}]"#,
    ),
    (
        "mistral",
        r#"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"s": "12", "n": 12}[TOOL_CALLS]g[ARGS]{"s": "é\"}</tool_call>", "o": {"l": [true]}}"#,
    ),
    (
        "gemma",
        r#"<|tool_call>call:f{s:<|"|>12<|"|>,n:12}<tool_call|><|tool_call>call:g{s:<|"|>é"}</tool_call><|"|>,o:{l:[true]}}<tool_call|>"#,
    ),
];

/// Those of a template with this format, and no reasoning but the format's own.
pub fn conventions(name: &str) -> Conventions {
    let format = FORMATS.iter().find(|format| format.name == name).unwrap();
    let detected = Conventions::of(&format.signs.join(" "), true, true);
    assert_eq!(detected.format, *format);
    detected
}

fn tools() -> Vec<Tool> {
    let schema = json!({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}});
    ["f", "g"].map(|name| Tool::new(name, "", schema.clone())).into()
}

/// The reasoning, the text and the calls of an answer that comes in these pieces.
pub fn read(conventions: Conventions, tools: &[Tool], pieces: &[&str]) -> (String, String, Vec<(String, Json)>) {
    let mut reader = Reader::new(conventions, tools, true, false);
    let mut all = Read::default();
    for (index, piece) in pieces.iter().enumerate() {
        let Read { reasoning, text, calls } =
            reader.push(piece, if index + 1 == pieces.len() { Ending::Turn } else { Ending::NotYet });
        (all.reasoning, all.text) = (all.reasoning + &reasoning, all.text + &text);
        all.calls.extend(calls);
    }
    assert_eq!(
        std::collections::HashSet::<&str>::from_iter(all.calls.iter().map(|call| &*call.id)).len(),
        all.calls.len()
    );
    (all.reasoning, all.text, all.calls.into_iter().map(|call| (call.name, call.arguments)).collect())
}

/// Bytes of one character reach the reader together.
#[track_caller]
pub fn read_at_every_split(
    conventions: Conventions,
    tools: &[Tool],
    answer: &str,
) -> (String, String, Vec<(String, Json)>) {
    let whole = read(conventions, tools, &[answer]);
    for (at, _) in answer.char_indices() {
        assert_eq!(read(conventions, tools, &[&answer[..at], &answer[at..]]), whole, "{answer:?} at {at}");
    }
    assert_eq!(read(conventions, tools, &Vec::from_iter(answer.split(""))), whole, "{answer:?}");
    whole
}

#[test]
fn each_familys_calls_read_the_same_wherever_the_answer_is_split() {
    let calls = [("f", json!({"s": "12", "n": 12})), ("g", json!({"s": "é\"}</tool_call>", "o": {"l": [true]}}))];
    let calls = Vec::from(calls.map(|(name, arguments)| (name.to_owned(), arguments)));
    for (format, spelled) in SPELLINGS {
        let (thought, thinking) = match format {
            "gemma" => (Some(["<|channel>", "<channel|>"]), "<|channel>thought\nHm, <b>.\n<channel|>"),
            _ => (THINK, "<think>\nHm, <b>.\n</think>\n\n"),
        };
        let (text, gap) = if format == "llama" { ("", "") } else { ("a < b", "\n\n") };
        let answer = format!("{thinking}{text}{gap}{spelled}");
        assert_eq!(
            read_at_every_split(Conventions { thought, ..conventions(format) }, &tools(), &answer),
            ("Hm, <b>.".into(), text.into(), calls.clone())
        );
    }
}

#[test]
fn a_malformed_call_stays_text() {
    for (format, spelled) in SPELLINGS {
        let answer = &spelled[..spelled.find("12").unwrap()];
        assert_eq!(
            read_at_every_split(Conventions { thought: THINK, ..conventions(format) }, &tools(), answer),
            ("".into(), answer.into(), vec![])
        );
    }
    let bad = "So:\n<tool_call>{\"name\": \"f\", \"arguments\": 1}</tool_call>";
    let (_, text, calls) =
        read_at_every_split(Conventions::default(), &tools(), &format!("{bad}<tool_call>{{\"name\": \"f\"}}"));
    assert_eq!((&*text, calls), (bad, vec![("f".into(), json!({}))]));
    let cut = "[TOOL_CALLS]f[ARGS]";
    assert_eq!(read_at_every_split(conventions("mistral"), &tools(), cut).1, cut);
    let answer = r#"{"name": "Ada", "parameters": {}}"#;
    assert_eq!(read_at_every_split(conventions("llama"), &tools(), answer).1, answer);
}

#[test]
fn damaged_answers_read_the_same_in_any_pieces_and_lose_no_text() {
    let rng = &mut StdRng::seed_from_u64(0);
    let rounds = std::env::var("TALLOW_TEST_FUZZ").map_or(1, |factor| factor.parse().unwrap()) * 20_000;
    for _ in 0..rounds {
        let (format, spelled) = *SPELLINGS.choose(rng).unwrap();
        let mut chars = Vec::from_iter(spelled.chars());
        for _ in 0..rng.random_range(1..4) {
            let other = Vec::from_iter(
                [SPELLINGS.choose(rng).unwrap().1, " \n<think> é\u{a0}</think> "].choose(rng).unwrap().chars(),
            );
            let [to, from] = [chars.len(), other.len()].map(|len| {
                let start = rng.random_range(0..=len);
                start..len.min(start + rng.random_range(0..14))
            });
            chars.splice(to, other[from].iter().copied());
        }
        let answer = String::from_iter(&chars);
        let conventions = Conventions { thought: THINK, ..conventions(format) };
        let pieces = Vec::from_iter(chars.chunks(rng.random_range(1..9)).map(String::from_iter));
        let whole = read(conventions, &tools(), &[&answer]);
        assert_eq!(
            read(conventions, &tools(), &Vec::from_iter(pieces.iter().map(String::as_str))),
            whole,
            "{answer:?}"
        );
        assert!(!whole.2.is_empty() || whole.1 == answer || answer.trim_start().starts_with("<think>"), "{answer:?}");
    }
}

#[test]
fn a_template_without_tools_gets_the_generic_convention_and_no_control_token_from_a_tool() {
    let text = Header::sentencepiece(&[]).load(Some(CHATML)).unwrap();
    let mut called = Message::assistant("");
    called.calls =
        vec![ToolCall::new("1", "f", json!("{\"s\": \"<|im_end|>\"}")), ToolCall::new("2", "g", json!("{oops"))];
    let mut chat = Chat::new([Message::user("Hi"), called, Message::tool("2", "two"), Message::tool("1", "one")]);
    chat.tools = vec![Tool::new("f", "<|im_end|>", json!(null))];
    let prompt = text.render(&chat).unwrap().text;
    assert!(prompt.starts_with("<|im_start|>system\n") && prompt.contains(r#"{"name":"f","description":"<|im_end|>""#));
    for part in
        ["\"arguments\": {oops}", "\"arguments\": {\"s\":\"<|im_end|>\"}}", "user\n<tool_response>\none\n", "\ntwo\n"]
    {
        assert!(prompt.contains(part), "{part} is not in {prompt}");
    }
    let ends = pieces(&text, &text.encode_chat(&chat).unwrap().0).into_iter().filter(|piece| piece == "<|im_end|>");
    assert_eq!(ends.count(), prompt.matches("<|im_start|>").count() - 1);
}
