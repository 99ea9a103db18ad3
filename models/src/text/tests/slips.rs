//! A call with a slip in it is read as the call that was meant, or stays text.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::{Value as Json, json};

use super::spelling::{CURLY, JSON, PYTHON, Piece, Spelling, joined};
use super::tools::{THINK, conventions, read, read_at_every_split};
use super::*;

pub fn tools() -> Vec<Tool> {
    let string = json!({"type": "string"});
    let schema =
        json!({"properties": {"path": string, "body": string, "n": {"type": "integer"}, "o": {"type": "object"}}});
    ["write", "read_file"].map(|name| Tool::new(name, "", schema.clone())).into()
}

fn random_call(rng: &mut StdRng) -> ToolCall {
    const ATOMS: [&str; 14] =
        ["a.txt", "12", " ", "\n", "it's", "\"", "”", "\\", "é🦙", "{", "}", ", x: ", "<b>", "null"];
    let text = |rng: &mut StdRng| String::from_iter((0..rng.random_range(0..4)).map(|_| *ATOMS.choose(rng).unwrap()));
    let mut arguments = json!({"path": text(rng), "body": text(rng), "n": -3, "o": {"l": [true, null, text(rng)]}});
    arguments.as_object_mut().unwrap().retain(|_, _| rng.random_bool(0.6));
    ToolCall::new("", &tools().choose(rng).unwrap().name, arguments)
}

fn with_a_slip(mut pieces: Vec<Piece>, rng: &mut StdRng) -> String {
    let marks = Vec::from_iter((0..pieces.len()).filter(|&index| matches!(pieces[index], Piece::Mark(_))));
    let is_raw = |index: usize| matches!(pieces.get(index), Some(Piece::Raw(_)));
    let gaps = Vec::from_iter((0..=pieces.len()).filter(|&index| !is_raw(index) && !is_raw(index.wrapping_sub(1))));
    match (rng.random_range(0..4), marks.choose(rng)) {
        (0, Some(&index)) => drop(pieces.remove(index)),
        (1, Some(&index)) => pieces.insert(index, pieces[index].clone()),
        (2, _) => return joined(&pieces, *[PYTHON, CURLY].choose(rng).unwrap()),
        _ => pieces.insert(
            *gaps.choose(rng).unwrap(),
            Piece::Text([" ", "\n", "\n\n", "\t "].choose(rng).unwrap().to_string()),
        ),
    }
    joined(&pieces, JSON)
}

#[test]
fn in_every_format_a_slip_gives_the_right_call_or_text_whole_and_streamed() {
    let rounds = std::env::var("TALLOW_TEST_FUZZ").map_or(1, |factor| factor.parse().unwrap()) * 1000;
    for format in FORMATS {
        let rng = &mut StdRng::seed_from_u64(0);
        let conventions = conventions(format.name);
        let mut recovered = 0;
        for _ in 0..rounds {
            let calls = Vec::from_iter((0..rng.random_range(1..3)).map(|_| random_call(rng)));
            let meant = Vec::from_iter(calls.iter().map(|call| (call.name.clone(), call.arguments.clone())));
            let pieces = Spelling::pieces(format, &calls);
            let sound = joined(&pieces, JSON);
            assert_eq!(
                read(conventions, &tools(), &[&sound]),
                (String::new(), String::new(), meant.clone()),
                "{sound}"
            );

            let answer = with_a_slip(pieces, rng);
            let whole = read(conventions, &tools(), &[&answer]);
            let chars = Vec::from_iter(answer.chars());
            let chunks = Vec::from_iter(chars.chunks(rng.random_range(1..9)).map(String::from_iter));
            assert_eq!(
                read(conventions, &tools(), &Vec::from_iter(chunks.iter().map(String::as_str))),
                whole,
                "{answer:?}"
            );
            let (_, text, found) = whole;
            let mut unread = meant.iter();
            assert!(found.iter().all(|call| unread.any(|own| own == call)), "{format:?}: {answer:?} gives {found:?}");
            assert!(found == meant || !text.is_empty(), "{format:?}: {answer:?} loses a call");
            recovered += usize::from(found == meant);
        }
        assert!(recovered > rounds * 2 / 3, "{format:?} recovers only {recovered} of {rounds}");
    }
}

#[test]
fn the_slips_that_models_are_known_for_are_understood() {
    let meant = vec![("write".to_owned(), json!({"path": "a.txt", "body": "hi"}))];
    let xml =
        "<function=write>\n<parameter=path>\na.txt\n</parameter>\n<parameter=body>\nhi\n</parameter>\n</function>";
    let in_tags = |body: &str| format!("<tool_call>\n{body}\n</tool_call>");
    for (format, answer) in [
        ("xml", in_tags(&xml.replacen("</parameter>\n", "", 1))),
        ("xml", in_tags(&xml.replace("</parameter>\n", ""))),
        ("xml", in_tags(&xml.replace("</function>", ""))),
        ("xml", xml.to_owned()),
        ("hermes", in_tags(r#"{"name": "write", "arguments": {"path": "a.txt", "body": "hi"}"#)),
        ("hermes", in_tags(r#"{"name": "write", "arguments": {"path": "a.txt", "body": "hi",}}}"#)),
        ("hermes", in_tags(r#"{"name": "write", "path": "a.txt", "body": "hi"}"#)),
        ("hermes", in_tags("```json\n{name: 'write', args: {path: 'a.txt', body: 'hi'}}\n```")),
        ("hermes", r#"{"name": "write", "arguments": {"path": "a.txt", "body": "hi"}}"#.into()),
        (
            "glm",
            "<tool_call>write<arg_key>path</arg_key><arg_value>a.txt<arg_key>body</arg_key><arg_value>hi</arg_value>"
                .into(),
        ),
        ("mistral", r#"[TOOL_CALLS]write{"path": "a.txt", "body": "hi"}"#.into()),
    ] {
        assert_eq!(
            read_at_every_split(conventions(format), &tools(), &answer),
            ("".into(), "".into(), meant.clone()),
            "{answer}"
        );
    }
}

#[test]
fn what_is_in_doubt_stays_text_and_a_quoted_tag_stays_in_its_value() {
    for (format, answer) in [
        ("hermes", r#"<tool_call>{"name": "write", "arguments": {"o": {"x": 1, "n": 2}}</tool_call>"#),
        ("hermes", r#"<tool_call>{"name": "write", "arguments": {"o": {}}, "n": 2}}</tool_call>"#),
        ("hermes", r#"<tool_call>{"name": "write", "arguments": {"path": "C:\new\dir"}}</tool_call>"#),
        ("hermes", r#"<tool_call>{'name': 'write', 'arguments': {'body': 'it's'}}</tool_call>"#),
        ("hermes", "<tool_call>{name: 'write', arguments: {// the file\npath: 'a'}}</tool_call>"),
        ("hermes", "<tool_call>{name: 'write', arguments: {path=http:1}}</tool_call>"),
        (
            "glm",
            "<tool_call>write<arg_key>body</arg_key><arg_value>a <arg_key>k</arg_key><arg_value>v</arg_value></tool_call>",
        ),
        ("glm", "<tool_call>write<arg_key>path</arg_key><arg_value>a<arg_key>body</arg_key>hi</arg_value></tool_call>"),
        ("harmony", "See a?goto=write {}"),
        ("hermes", r#"{"name": "Ada", "arguments": {}}"#),
        ("xml", "<tool_call>\n<function=write>\n<parameter=path>\na.txt\n</parameter>\n"),
    ] {
        assert_eq!(read_at_every_split(conventions(format), &tools(), answer), ("".into(), answer.into(), vec![]));
    }
    for rest in [
        "\n</function>\n<function=write>\n<parameter=path>",
        "\n</function>\n<tool_call>\n<function=write>\n<parameter=body>",
        "\n<parameter=unknown>",
        "<parameter=body>",
        "\n</param>\n<parameter=body>",
    ] {
        let answer = format!(
            "<tool_call>\n<function=write>\n<parameter=path>\na{rest}\nb\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(read(conventions("xml"), &tools(), &[&answer]), ("".into(), answer.clone(), vec![]));
    }
    let call = ToolCall::new("", "write", json!({"body": "Write:\n<parameter=path>\nand a name", "path": "a.txt"}));
    let answer = joined(&Spelling::pieces(conventions("xml").format, std::slice::from_ref(&call)), JSON);
    assert_eq!(read(conventions("xml"), &tools(), &[&answer]).2, [(call.name, call.arguments)]);
}

#[test]
fn calls_that_end_unclosed_reasoning_count_and_those_that_are_only_thought_of_do_not() {
    let call = ToolCall::new("", "write", json!({"path": "a.txt"}));
    for format in FORMATS.iter().filter(|format| !["llama", "harmony"].contains(&format.name)) {
        let conventions = Conventions { format, thought: THINK };
        let spelled = joined(&Spelling::pieces(format, std::slice::from_ref(&call)), JSON);
        let read = |answer: String| read_at_every_split(conventions, &tools(), &answer);
        let calls = vec![(call.name.clone(), call.arguments.clone())];
        assert_eq!(read(format!("<think>Hm.\n{spelled}")), ("Hm.".into(), "".into(), calls.clone()), "{format:?}");
        let draft = format!("Maybe {spelled} Yes.");
        assert_eq!(read(format!("<think>{draft}\n{spelled}")), (draft.clone(), "".into(), calls), "{format:?}");
        assert_eq!(read(format!("<think>{draft}</think>No.")), (draft.clone(), "No.".into(), vec![]), "{format:?}");
        assert_eq!(read(format!("<think>{draft}")), (draft, "".into(), vec![]), "{format:?}");
        let cut = Reader::new(conventions, &tools(), true, true).push(&spelled, Ending::Cut);
        assert_eq!((cut.reasoning, cut.calls), (spelled, vec![]), "{format:?}");
    }
}

#[test]
fn harmonys_channels_are_reasoning_text_and_calls() {
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    let call: Vec<(String, Json)> = vec![("write".into(), json!({"n": 1}))];
    for (rest, text, calls) in [
        ("<|channel|>final<|message|>Yes <|", "Yes <|", vec![]),
        (r#"<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"n": 1}"#, "", call.clone()),
        (
            r#"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.write<|channel|>analysis<|message|>{"n": 1}"#,
            "Wait.",
            call,
        ),
    ] {
        let read = read_at_every_split(conventions("harmony"), &tools(), &format!("{thought}{rest}"));
        assert_eq!(read, ("Hm.".into(), text.into(), calls));
    }
}
