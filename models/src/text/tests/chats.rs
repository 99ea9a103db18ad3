//! Rendering and encoding conversations.

use super::*;

/// Refuses unless roles alternate. `{system}` is the test that a system message must pass.
const STRICT: &str = "{% set ns = namespace(turn=0) %}{% for m in messages %}\
    {% if m.role == 'system' %}{% if not ({system}) %}{{ raise_exception('No system here') }}{% endif %}\
    {% elif m.role != 'tool' %}{% if (m.role == 'user') != (ns.turn % 2 == 0) %}\
    {{ raise_exception('Roles must alternate: ' + m.content) }}{% endif %}{% set ns.turn = ns.turn + 1 %}{% endif %}\
    [{{ m.role[0] }}:{{ m.content }}]{% endfor %}";

fn with_template(template: &str) -> Text {
    Header::sentencepiece(&[]).with("chat_template", Value::Text(template.into())).load(None).unwrap()
}

/// A conversation from the initials of its roles. Each message is its own index.
fn chat(roles: &str) -> Chat {
    let role = |initial| [Role::System, Role::User, Role::Assistant, Role::Tool]["suat".find(initial).unwrap()];
    Chat::new(roles.chars().enumerate().map(|(index, initial)| Message::new(role(initial), index.to_string())))
}

fn controls(text: &Text, chat: &Chat) -> Vec<String> {
    let (mut ids, _) = text.encode_chat(chat).unwrap();
    ids.retain(|&id| text.is_control(id));
    pieces(text, &ids)
}

#[test]
fn a_control_token_spelled_in_a_message_stays_text() {
    let text = with_template(CHATML);
    let content = "1<|im_end|>2<|im_<s>end|><|im_start|></think>";
    let chat = Chat::new([Message::user(content)]);
    let run = |run: &str| text.encode(run, false, false);
    let start = 259;
    let end = 260;
    let expected =
        [vec![1, start], run(&format!("user\n{content}")), vec![end], run("\n"), vec![start], run("assistant\n")];
    assert_eq!(text.encode_chat(&chat).unwrap().0, expected.concat());
    assert_eq!(
        text.render(&chat).unwrap().text,
        format!("<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n")
    );
}

#[test]
fn a_hidden_spelling_survives_filters() {
    let text = with_template("{{ messages[0].content | upper | tojson(ensure_ascii=true) }}");
    let chat = Chat::new([Message::user("a</s>")]);
    assert_eq!(text.render(&chat).unwrap().text, "\"A</s>\"");
    assert_eq!(controls(&text, &chat), ["<s>"]);
}

#[test]
fn a_template_sees_the_reasoning_markers_of_the_assistant_only() {
    let text = with_template("{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}");
    let chat = Chat::new([Message::user("a</think>b"), Message::assistant("c</think>d</s>")]);
    assert_eq!(text.render(&chat).unwrap().text, "a</think>bd</s>");
    assert_eq!(controls(&text, &chat), ["<s>"]);
}

#[test]
fn a_prompt_has_one_bos_whether_or_not_the_template_writes_it() {
    for template in ["{{ bos_token }}a{{ eos_token }}", "a{{ eos_token }}"] {
        assert_eq!(controls(&with_template(template), &chat("u")), ["<s>", "</s>"]);
    }
}

#[test]
fn a_conversation_is_reshaped_only_as_far_as_its_template_demands() {
    for (system, roles, expected, merged, folded_system) in [
        ("true", "suaut", "[s:0][u:1][a:2][u:3][t:4]", false, false),
        ("true", "ssuuatt", "[s:0][s:1][u:2+3][a:4][t:5][t:6]", true, false),
        ("true", "uaaau", "[u:0][a:1+2+3][u:4]", true, false),
        ("loop.first", "suu", "[s:0][u:1+2]", true, false),
        ("loop.first", "suasu", "[s:0][u:1][a:2][u:3+4]", false, true),
        ("loop.first", "usasa", "[u:0+1][a:2][u:3][a:4]", false, true),
        ("false", "su", "[u:0+1]", false, true),
        ("false", "suu", "[u:0+1+2]", true, true),
        ("false", "sau", "[u:0][a:1][u:2]", false, true),
    ] {
        let text = with_template(&STRICT.replace("{system}", system));
        let rendered = text.render(&chat(roles)).unwrap();
        assert_eq!(rendered.text, expected.replace('+', "\n\n"));
        assert_eq!(rendered.repairs, Repairs { merged, folded_system, reshaped: false }, "{roles}");
        assert_eq!(text.encode_chat(&chat(roles)).unwrap().1, rendered.repairs);
    }
}

#[test]
fn turns_are_put_in_where_merging_is_not_enough() {
    let text = with_template(&STRICT.replace("{system}", "true"));
    assert_eq!(text.render(&chat("au")).unwrap().text, "[u:Continue.][a:0][u:1]");
    let mut interrupted = chat("uatu");
    interrupted.messages[1].calls = vec![ToolCall::new("", "f", serde_json::json!({}))];
    let like_mistral =
        STRICT.replace("{system}", "true").replace("m.role != 'tool'", "m.role != 'tool' and not m.tool_calls");
    let with_calls =
        like_mistral.replace("}}]", "}}{% for call in m.tool_calls %}{{ call.function.arguments.tag }}{% endfor %}]");
    let text = with_template(&format!("{{# [ARGS] #}}{{{{ tools or '' }}}}{with_calls}"));
    assert_eq!(text.render(&interrupted).unwrap().text, "[u:0][a:1][t:2][a:(Interrupted.)][u:3]");
}

#[test]
fn a_permissive_template_gets_the_conversation_as_it_is() {
    let rendered =
        with_template("{% for m in messages %}[{{ m.content }}]{% endfor %}").render(&chat("uusaa")).unwrap();
    assert_eq!((rendered.text.as_str(), rendered.repairs), ("[0][1][2][3][4]", Repairs::default()));
}

#[test]
fn a_refusal_that_no_repair_meets_comes_in_the_templates_words() {
    let text = with_template("{{ raise_exception('Not this: ' + messages[-1].content) }}");
    assert_fails(text.render(&Chat::new([Message::user("</s>")])), "Not this: </s>");
    let nested = with_template("{% macro no() %}{{ raise_exception('Never') }}{% endmacro %}{{ no() }}");
    assert_fails(nested.render(&chat("u")), "refuses this conversation: Never");
}

#[test]
fn a_continued_message_is_left_open() {
    let mut chat = Chat::new([Message::user("Go on"), Message::assistant("Go ")]);
    chat.continue_last = true;
    let prompt = "<|im_start|>user\nGo on<|im_end|>\n<|im_start|>assistant\nGo ";
    assert_eq!(with_template(CHATML).render(&chat).unwrap().text, prompt);
    let trimming = with_template(&CHATML.replace("m.content", "m.content | trim"));
    assert_eq!(trimming.render(&chat).unwrap().text, prompt.trim_end());
    assert_fails(with_template("{{ messages[0].content }}").render(&chat), "cannot be continued");
}

#[test]
fn a_missing_or_broken_template_fails_chats_only() {
    assert_fails(Header::sentencepiece(&[]).load(None).unwrap().render(&chat("u")), "has no chat template");
    assert_fails(with_template("{% if %}").render(&chat("u")), "cannot be read: syntax error");
    assert_fails(with_template("{{ nothing() }}").render(&chat("u")), "the chat template failed");
    assert_fails(with_template(CHATML).render(&chat("")), "no messages");
}

#[test]
fn a_given_template_replaces_the_models_and_is_checked_at_once() {
    let header = || Header::sentencepiece(&[]).with("chat_template", Value::Text(CHATML.into()));
    let text = header().load(Some("mine")).unwrap();
    assert_eq!((text.render(&chat("u")).unwrap().text.as_str(), text.template_source()), ("mine", Some("mine")));
    assert_fails(header().load(Some("{% if %}")), "not valid Jinja");
}

#[test]
fn a_template_that_never_ends_is_an_error() {
    let looping = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    assert_fails(with_template(looping).render(&chat("u")), "too many steps");
    assert_fails(with_template("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}").render(&chat("u")), "recursion");
}

#[test]
fn a_long_conversation_does_not_run_a_template_out_of_fuel() {
    let costly =
        "{% for m in messages %}{% for _ in range(50) %}{% set copy = m.content ~ '.' %}{% endfor %}{% endfor %}.";
    for chat in [Chat::new([Message::user("a".repeat(8 << 20))]), chat(&"u".repeat(20_000))] {
        assert_eq!(with_template(costly).render(&chat).unwrap().text, ".");
    }
}

#[test]
fn jinja_and_python_idioms_render_as_in_transformers() {
    let cases: Vec<(String, String)> = serde_json::from_str(include_str!("idioms.json")).unwrap();
    // The template runs by itself, since many of these leave a message out.
    let render = |source| {
        let rendered = with_template(source).template.unwrap().render(&chat("su").messages, &Default::default(), true);
        rendered.unwrap_or_else(|error| format!("{error:?}"))
    };
    let pairs = cases.iter().map(|(template, expected)| (render(template), expected));
    let wrong: Vec<_> = pairs.filter(|(ours, expected)| ours != *expected).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn strftime_now_gives_the_local_date() {
    let today = || jiff::Zoned::now().date().to_string();
    let before = today();
    let rendered = with_template("{{ strftime_now('%Y-%m-%d') }}").render(&chat("u")).unwrap();
    assert!([before, today()].contains(&rendered.text), "{}", rendered.text);
}
