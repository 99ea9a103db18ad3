//! A model's formats for tool calls and reasoning, which are detected from its chat template.

/// A tool-call format.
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

/// Each format of reasoning, as its opening and its closing marker.
const REASONING_MARKERS: [[&str; 2]; 3] =
    [["<think>", "</think>"], ["[THINK]", "[/THINK]"], ["<|channel>", "<channel|>"]];

/// The text in a template's source that identifies each tool-call format. The first match wins, because a template may
/// also have the text of a later row: those for `Xml` have `<tool_call>` too.
const SYNTAX_SIGNS: [(&str, Syntax); 6] = [
    ("<|tool_call>", Syntax::Gemma),
    ("<function=", Syntax::Xml),
    (ARGS, Syntax::Mistral),
    ("[TOOL_CALLS]", Syntax::MistralList),
    ("<tool_call>", Syntax::Hermes),
    ("ipython", Syntax::Llama),
];

/// The formats in which a model writes tool calls and reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Conventions {
    /// Its tool-call format.
    pub syntax: Syntax,
    /// The markers that open and close its reasoning, if it is a reasoning model.
    pub thought: Option<[&'static str; 2]>,
}

impl Conventions {
    /// `lists_tools` is whether the template shows the model the tools that it is given.
    pub(in crate::text) fn of(source: &str, lists_tools: bool) -> Conventions {
        Conventions::by_signs(source, lists_tools && source.contains("tool_calls"))
    }

    /// `has_tools` is whether the template renders both the tools and their calls.
    pub(in crate::text) fn by_signs(source: &str, has_tools: bool) -> Conventions {
        let mut syntax = Syntax::Generic;
        if has_tools && let Some(&(_, detected)) = SYNTAX_SIGNS.iter().find(|(sign, _)| source.contains(sign)) {
            syntax = detected;
        }
        let thought =
            REASONING_MARKERS.into_iter().find(|markers| markers.iter().any(|marker| source.contains(marker)));
        Conventions { syntax, thought }
    }

    /// Whether `spelling` opens or closes reasoning. Templates look for these to remove reasoning from earlier turns.
    pub(in crate::text) fn marks_reasoning(spelling: &str) -> bool {
        REASONING_MARKERS.as_flattened().contains(&spelling)
    }
}

impl Syntax {
    /// The marker that opens a tool call.
    pub(super) fn opener(self) -> &'static str {
        match self {
            Syntax::Generic | Syntax::Hermes | Syntax::Xml => "<tool_call>",
            Syntax::Llama => PYTHON_TAG,
            Syntax::MistralList | Syntax::Mistral => "[TOOL_CALLS]",
            Syntax::Gemma => "<|tool_call>",
        }
    }

    /// The marker that closes a tool call. Without one, a call runs to the end of the answer.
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
