//! The chat templates that Tallow has itself: those that llama-server's `--chat-template` names, and those of the models
//! that Ollama renders in code.
//!
//! Formats that are alike share a file, which tells them apart by the variable `renderer`.

/// The Qwen formats have their JSON macros in common.
macro_rules! qwen {
    ($file:literal) => {
        concat!(include_str!("builtin/qwen-macros.jinja"), include_str!($file))
    };
}

/// The names, with a space between them, and their Jinja source.
const TEMPLATES: [(&str, &str); 10] = [
    ("chatml falcon3 granite llama3 monarch phi3 phi4 zephyr", include_str!("builtin/headers.jinja")),
    (
        "command-r deepseek deepseek2 deepseek3 mistral-v7 mistral-v7-tekken openchat smolvlm vicuna vicuna-orca",
        include_str!("builtin/labels.jinja"),
    ),
    (
        "llama2 llama2-sys llama2-sys-bos llama2-sys-strip mistral-v1 mistral-v3 mistral-v3-tekken",
        include_str!("builtin/inst.jinja"),
    ),
    ("gemma", include_str!("builtin/gemma.jinja")),
    ("gemma4-small gemma4-large", include_str!("builtin/gemma4.jinja")),
    ("functiongemma", include_str!("builtin/functiongemma.jinja")),
    ("qwen3-coder", qwen!("builtin/qwen3-coder.jinja")),
    ("qwen3-vl-instruct", qwen!("builtin/qwen3-vl-instruct.jinja")),
    ("qwen3-vl-thinking", qwen!("builtin/qwen3-vl-thinking.jinja")),
    ("qwen3.5 qwen3.8 ornith", qwen!("builtin/qwen3.5.jinja")),
];

/// The names that [`built_in_template`] knows.
pub fn built_in_template_names() -> impl Iterator<Item = &'static str> {
    TEMPLATES.iter().flat_map(|(names, _)| names.split(' '))
}

/// The Jinja source of the built-in template with this name.
pub fn built_in_template(name: &str) -> Option<String> {
    let (_, source) = TEMPLATES.iter().find(|(names, _)| names.split(' ').any(|own| own == name))?;
    Some(format!("{{%- set renderer = \"{name}\" -%}}\n{source}"))
}
