//! Real vocabularies and templates, against what `tests/oracles/text.py` had their reference implementations say.

use std::path::PathBuf;

use serde::Deserialize;

use super::*;

#[derive(Deserialize)]
struct Cases {
    tokenizers: Vec<TokenizerCase>,
    templates: Vec<TemplateCase>,
}

#[derive(Deserialize)]
struct TokenizerCase {
    model: PathBuf,
    parse_special: bool,
    texts: Vec<(String, Vec<u32>)>,
}

#[derive(Deserialize)]
struct TemplateCase {
    model: PathBuf,
    template: PathBuf,
    chats: Vec<ChatCase>,
    tool_loop: Option<String>,
}

#[derive(Debug, Deserialize)]
struct ChatCase {
    messages: Vec<(String, String)>,
    add_generation_prompt: bool,
    continue_last: bool,
    /// The prompt, or the words of the refusal.
    expected: Result<String, String>,
    repaired: bool,
}

fn cases() -> Cases {
    let path = std::env::var_os("TALLOW_TEXT_CASES").expect("TALLOW_TEXT_CASES names the file that text.py wrote");
    crate::source::read_json(Path::new(&path)).unwrap()
}

#[test]
#[ignore = "needs the cases that tests/oracles/text.py writes"]
fn real_vocabularies_tokenize_as_their_references_do() {
    let mut checked = 0;
    let mut wrong = Vec::new();
    for case in cases().tokenizers {
        let text = Text::load(&Source::open(&case.model).unwrap(), None).unwrap();
        for (input, expected) in case.texts {
            let ids = text.encode(&input, false, case.parse_special);
            checked += 1;
            if ids != expected {
                let same = ids.iter().zip(&expected).take_while(|(a, b)| a == b).count().saturating_sub(3);
                let [ours, theirs] = [&ids, &expected].map(|ids| pieces(&text, &ids[same..ids.len().min(same + 8)]));
                wrong.push(format!("{}: {ours:?}, not {theirs:?}", case.model.display()));
            }
        }
    }
    assert!(checked > 0 && wrong.is_empty(), "{} of {checked} differ:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
#[ignore = "needs the cases that tests/oracles/text.py writes of the publishers' templates"]
fn real_templates_render_as_transformers_does() {
    let mut checked = 0;
    let mut wrong = Vec::new();
    for case in cases().templates {
        let template = crate::source::read_text(&case.template).unwrap();
        let text = Text::load(&Source::open(&case.model).unwrap(), Some(&template)).unwrap();
        for given in case.chats {
            let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
            let role = |name| roles.into_iter().find(|role| role.as_str() == name).unwrap();
            let mut chat = Chat::new(given.messages.iter().map(|(name, content)| Message::new(role(name), content)));
            (chat.add_generation_prompt, chat.continue_last) = (given.add_generation_prompt, given.continue_last);
            let outcome = text.render(&chat);
            let agrees = match (&outcome, &given.expected) {
                (Ok(ours), Ok(theirs)) => {
                    ours.text == *theirs && (ours.repairs != Repairs::default()) == given.repaired
                }
                // Tallow has further repairs, for conversations that transformers refuses or renders in part.
                (Ok(ours), Err(_)) => ours.repairs != Repairs::default(),
                (Err(ours), Err(theirs)) => ours.to_string().contains(theirs),
                _ => false,
            };
            checked += 1;
            if !agrees {
                wrong.push(format!("{}: {outcome:?} for {given:?}", case.template.display()));
            }
        }
    }
    assert!(checked > 0 && wrong.is_empty(), "{} of {checked} differ:\n{}", wrong.len(), wrong.join("\n"));
}

#[test]
#[ignore = "needs the cases that tests/oracles/text.py writes of the publishers' templates"]
fn real_templates_spell_a_tool_loop() {
    use serde_json::json;

    let schema =
        json!({"type": "object", "properties": {"city": {"type": "string", "description": "é"}}, "required": ["city"]});
    let mut chat = Chat::new([Message::user("Hi")]);
    let mut formats = std::collections::BTreeSet::new();
    chat.tools = vec![Tool::new("weather", "Now.", schema)];
    for turn in [0..1, 1..3, 3..4] {
        let call =
            |index| ToolCall::new(format!("toolu_{index}"), "weather", json!(format!(r#"{{"city": "c{index}"}}"#)));
        chat.messages.push(Message {
            reasoning: "Hm.".into(),
            calls: turn.clone().map(call).collect(),
            ..Message::assistant("")
        });
        chat.messages.extend(turn.rev().map(|index| Message::tool(format!("toolu_{index}"), format!("r{index}"))));
    }
    for case in cases().templates {
        let template = crate::source::read_text(&case.template).unwrap();
        let text = Text::load(&Source::open(&case.model).unwrap(), Some(&template)).unwrap();
        let prompt = text.render(&chat).unwrap().text;
        let format = text.conventions().format;
        assert_eq!(case.tool_loop.is_none(), format.is_generic(), "{}", case.template.display());
        case.tool_loop
            .iter()
            .filter(|expected| !expected.is_empty())
            .for_each(|expected| assert_eq!(prompt, *expected));
        assert!(["Now.", "c0", "r1", "c2", "r3"].iter().all(|part| prompt.contains(part)), "{prompt}");
        formats.insert(format.name);
    }
    // No template of this set has R1's format and lists tools.
    assert!(FORMATS.iter().all(|format| formats.contains(format.name) || format.name == "deepseek-r1"), "{formats:?}");
}
