//! How a model spells calls and reasoning, which its template tells.

/// Ways to spell a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    /// Like `Hermes`, for a template that knows no tools: Tallow explains it in the system message.
    #[default]
    Generic,
    /// `<tool_call>{"name": …, "arguments": {…}}</tool_call>`.
    Hermes,
    /// `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.
    Xml,
    /// The whole answer is `{"name": …, "parameters": {…}}`.
    Llama,
    /// `[TOOL_CALLS][{"name": …, "arguments": {…}}]`.
    MistralList,
    /// `[TOOL_CALLS]name[CALL_ID]id[ARGS]{…}`, with or without the id.
    Mistral,
    /// `<|tool_call>call:name{key:<|"|>value<|"|>}<tool_call|>`.
    Gemma,
}

pub(super) const GEMMA_QUOTE: &str = "<|\"|>";
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGS: &str = "[ARGS]";
pub(super) const PARAMETER_END: &str = "</parameter>";

/// What opens reasoning and what closes it.
const THOUGHTS: [[&str; 2]; 3] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"]];

/// What a template tells of its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conventions {
    /// How it calls tools.
    pub syntax: Syntax,
    /// What opens and closes its reasoning, if it reasons.
    pub thought: Option<[&'static str; 2]>,
}

impl Conventions {
    /// `lists_tools` is whether the template shows the model the tools that it is given.
    pub(in crate::text) fn of(source: &str, lists_tools: bool) -> Conventions {
        let signs = [
            ("<|tool_call>", Syntax::Gemma),
            ("<function=", Syntax::Xml),
            (ARGS, Syntax::Mistral),
            ("[TOOL_CALLS]", Syntax::MistralList),
            ("<tool_call>", Syntax::Hermes),
            ("ipython", Syntax::Llama),
        ];
        let own =
            signs.into_iter().find(|sign| lists_tools && source.contains(sign.0) && source.contains("tool_calls"));
        Conventions {
            syntax: own.map(|sign| sign.1).unwrap_or_default(),
            thought: THOUGHTS.into_iter().find(|markers| markers.iter().any(|marker| source.contains(marker))),
        }
    }

    /// Whether templates look for this in the model's earlier turns, to take its reasoning out.
    pub(in crate::text) fn marks_reasoning(spelling: &str) -> bool {
        THOUGHTS.as_flattened().contains(&spelling)
    }
}

impl Syntax {
    /// What a call begins with.
    pub(super) fn opener(self) -> &'static str {
        match self {
            Syntax::Generic | Syntax::Hermes | Syntax::Xml => "<tool_call>",
            Syntax::Llama => PYTHON_TAG,
            Syntax::MistralList | Syntax::Mistral => "[TOOL_CALLS]",
            Syntax::Gemma => "<|tool_call>",
        }
    }

    /// What it ends with, if not with the answer.
    pub(super) fn closer(self) -> Option<&'static str> {
        match self {
            Syntax::Generic | Syntax::Hermes | Syntax::Xml => Some("</tool_call>"),
            Syntax::Gemma => Some("<tool_call|>"),
            Syntax::Llama | Syntax::MistralList | Syntax::Mistral => None,
        }
    }

    /// Every marker in a call that may be a control token.
    pub(super) fn markers(self) -> impl Iterator<Item = &'static str> {
        [self.opener(), GEMMA_QUOTE, CALL_ID, ARGS].into_iter().chain(self.closer())
    }
}
