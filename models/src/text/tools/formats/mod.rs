//! The tool-call formats. Each is one file with its detection, parser and grammar, and a line in [`FORMATS`].

mod deepseek;
mod gemma;
mod glm;
pub(super) mod harmony;
mod hermes;
mod kimi;
mod llama;
mod mistral;
mod xml;

pub(super) use gemma::QUOTE as GEMMA_QUOTE;
pub(super) use hermes::GENERIC;
use serde_json::{Map, Value};

use super::grammar::AnswerGrammar;
use super::parse::{Cursor, MAX_RECOVERIES, ParseError, Parsed};
use super::rules::literal;
use super::values::{Elements, Notation};
use super::{Tool, ToolCall};
use crate::text::Message;
use crate::text::schema::Enforced;

/// The first whose signs a template has is its format. A template may have those of a later one too: GLM's and Qwen3.5's
/// both have Hermes's `<tool_call>`.
pub static FORMATS: &[&CallFormat] = &[
    &harmony::HARMONY,
    &gemma::GEMMA,
    &glm::GLM_LINES,
    &glm::GLM,
    &xml::XML,
    &kimi::KIMI,
    &deepseek::DEEPSEEK_R1,
    &deepseek::DEEPSEEK,
    &mistral::MISTRAL,
    &mistral::MISTRAL_LIST,
    &hermes::HERMES,
    &llama::LLAMA,
    &hermes::GENERIC,
];

/// How one family of models writes tool calls.
pub struct CallFormat {
    /// Its name in logs and tests.
    pub name: &'static str,
    /// A template has this format if its source has all of these.
    pub signs: &'static [&'static str],
    /// Each of these begins a block of calls, and is part of the block.
    pub(super) openers: &'static [&'static str],
    /// So does this, but only at the start of an answer. Such a block may also be an ordinary answer in JSON.
    pub(super) bare_opener: Option<&'static str>,
    /// The first of these ends a block, and the others may follow it. With none, a block runs to the end of the answer.
    pub(super) closers: &'static [&'static str],
    /// Its other markers that may be control tokens.
    pub(super) inner_markers: &'static [&'static str],
    /// Reads a block, up to its closer.
    pub(super) parse: fn(&mut Cursor) -> Parsed<Vec<ToolCall>>,
    /// An expression for one call of any of the tools, or if the flag is set, for one or more.
    pub(super) grammar: fn(&mut AnswerGrammar, &[&Tool], bool) -> Enforced<String>,
    pub(in crate::text) template: TemplateNeeds,
    /// Writes calls as the family's template does.
    #[cfg(test)]
    pub(in crate::text) spell: fn(&[ToolCall], &mut crate::text::tests::Spelling),
}

/// What a family's templates need of a conversation.
pub(in crate::text) struct TemplateNeeds {
    /// They render only one call of a message.
    pub one_call_per_turn: bool,
    /// They demand ids of nine letters or digits.
    pub short_ids: bool,
    /// They write schemas in a notation of their own, which has no `$ref` and no `anyOf`.
    pub inline_schemas: bool,
    /// If they take any `reasoning_effort`, the only ones that their models know.
    pub efforts: &'static [&'static str],
    /// For templates that do not list the tools themselves, the text that does so in the system message.
    pub instructions: Option<fn(&[Value]) -> String>,
    /// The last change to the messages before they are rendered.
    pub finish: fn(&mut [Message]),
}

impl TemplateNeeds {
    const NONE: TemplateNeeds = TemplateNeeds {
        one_call_per_turn: false,
        short_ids: false,
        inline_schemas: false,
        efforts: &[],
        instructions: None,
        finish: |_| (),
    };
}

impl CallFormat {
    /// Every marker in a call that may be a control token.
    pub fn markers(&self) -> impl Iterator<Item = &'static str> {
        self.openers.iter().chain(self.closers).chain(self.inner_markers).copied()
    }

    /// Whether it is the format that Tallow explains to a model whose template has none.
    pub fn is_generic(&self) -> bool {
        *self == GENERIC
    }
}

impl PartialEq for CallFormat {
    fn eq(&self, other: &CallFormat) -> bool {
        self.name == other.name
    }
}

impl std::fmt::Debug for CallFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.name)
    }
}
