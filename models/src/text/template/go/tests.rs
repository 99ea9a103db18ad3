//! What needs no Ollama. `tests/clients/test_modelfiles.py` compares prompts with its own.

use super::*;

fn render(source: &str, messages: &[Message]) -> Result<String, RenderError> {
    GoTemplate::parse(source).unwrap().render(messages, &Variables::new(), "")
}

#[test]
fn a_template_that_does_not_parse_is_refused_with_its_line() {
    for source in [
        "a\nb\n{{ if .X }",
        "\n\n{{ shout .Prompt }}",
        "{{ if .A }}\n{{ end }}\n{{ end }}",
        "\n\n{{ \"a }}",
        "a\n\n{{ else }}\nb",
        "\n\n{{ range .A }}\n{{ if .B }}{{ end }}",
    ] {
        let message = GoTemplate::parse(source).err().unwrap().to_string();
        assert!(message.contains("line 3"), "{source:?}: {message}");
    }
}

#[test]
fn a_chain_of_branches_cannot_overflow_the_stack() {
    let chain =
        |keyword: &str, len| format!("{{{{if 0}}}}{}{{{{end}}}}", format!("{{{{else {keyword} 0}}}}").repeat(len));
    assert!(GoTemplate::parse(&chain("if", 50)).is_ok());
    assert!(["if", "with"].iter().all(|keyword| GoTemplate::parse(&chain(keyword, 100_000)).is_err()));
}

#[test]
fn a_template_without_messages_runs_for_each_exchange_and_ends_at_the_last_response() {
    let chat = [Message::system("s"), Message::user("a"), Message::assistant("b"), Message::user("c")];
    let source = "{{ if .System }}({{ .System }}){{ end }}<{{ .Prompt }}>{{ if true }}{{ .Response }};{{ end }}.";
    assert_eq!(render(source, &chat).unwrap(), "(s)<a>b;.<c>");
    assert_eq!(render("{{ .Prompt }}:", &chat).unwrap(), "a:bc:");
}

#[test]
fn a_template_that_would_never_end_or_fill_memory_is_stopped() {
    let sources = [
        "{{ range 100000000000 }}{{ end }}".to_owned(),
        "{{ range 100000 }}{{ range 100000 }}x{{ end }}{{ end }}".to_owned(),
        r#"{{ $s := "xx" }}{{ range 60 }}{{ $s = print $s $s }}{{ end }}"#.to_owned(),
        r#"{{ $s := "\\" }}{{ range 60 }}{{ $s = json $s }}{{ end }}"#.to_owned(),
        format!(r#"{{{{ printf "{}" 1 }}}}"#, "%60000[1]d".repeat(100_000)),
        r#"{{ define "r" }}{{ if lt (len .) 40 }}{{ template "r" (print . 1) }}{{ template "r" (print . 1) }}{{ end }}{{ end }}{{ template "r" "" }}"#.to_owned(),
        r#"{{ define "r" }}{{ template "r" . }}{{ end }}{{ template "r" . }}"#.to_owned(),
    ];
    for source in sources {
        let Err(RenderError::Broken(cause)) = render(&source, &[Message::user("Hi")]) else { panic!("{source:.80}") };
        assert!(cause.contains("too many steps") || cause.contains("recursion"), "{source:.80}: {cause}");
    }
}

/// The cases follow `shouldPreferChatTemplate` in Ollama's `server/images.go`.
#[test]
fn the_jinja_template_is_chosen_only_where_it_can_do_more() {
    let plain = "{{ .Prompt }}";
    let lists = "{{ .Tools }}{{ .Prompt }}";
    let calls = r#"{{ .Tools }}{{ range .Messages }}{{ if eq .Role "tool" }}{{ end }}{{ .ToolCalls }}{{ end }}"#;
    let infills = "{{ .Prompt }}{{ .Suffix }}";
    let jinja_lists = "{{ tools }}";
    let jinja_calls = "{{ tools }}{{ message.tool_calls }}<tool_response>";
    let thinking = |jinja: &str| format!("{jinja}<think></think>");
    for (go, jinja, yields) in [
        (plain, "{{ messages }}", false),
        (plain, jinja_lists, true),
        (plain, &thinking(""), true),
        (lists, jinja_lists, false),
        (lists, jinja_calls, true),
        (calls, jinja_calls, false),
        (calls, &thinking(jinja_lists), false),
        (calls, &thinking(jinja_calls), true),
        (infills, jinja_calls, false),
    ] {
        assert_eq!(GoTemplate::parse(go).unwrap().yields_to(jinja), yields, "{go} and {jinja}");
    }
}
