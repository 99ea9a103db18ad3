//! From text to token ids: match whole tokens, rewrite and split what lies between them, and merge each word.
//!
//! GGUF and `tokenizer.json` describe the same pipeline in different terms, so both are read into one. Splitting and
//! byte-pair merging are done here, because they are what loading and long prompts wait for, and because GGUF's
//! SentencePiece has scores where the `tokenizers` crate needs merges. Normalizers, the rarer pre-tokenizers and the
//! other kinds of model are that crate's.

mod bpe;
pub mod folder;
pub mod gguf;

mod pre;
mod split;
mod steps;
pub mod tiktoken;
mod vocabulary;
mod whole;
mod wordpiece;

use bpe::{Bpe, Scratch};
use steps::Step;
use tokenizers::{Model as _, ModelWrapper};
use vocabulary::{Entry, SPACE_MARK, Vocabulary};
pub use vocabulary::{Kind, spelled_byte};
use whole::Part;
pub use whole::WholeTokens;

/// Spellings that end a turn in every model that has them, though its files may forget to say so.
const ENDS: [&str; 12] = [
    "<end_of_utterance>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|END_OF_TURN_TOKEN|>",
    "<｜end▁of▁sentence｜>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
];

/// One name for each of GGUF's ways to split text.
pub fn pre_names() -> impl Iterator<Item = &'static str> {
    pre::TABLE.iter().map(|pre| pre.names[0])
}

/// The tokens to which a model gives a role.
#[derive(Default)]
pub struct Roles {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// Whether the model expects its input to begin with `bos`.
    pub adds_bos: bool,
    /// What an input to embed ends with.
    pub closing: Option<u32>,
    /// Every token that ends a turn, in order of id.
    pub ends: Vec<u32>,
}

impl Roles {
    /// Completes the roles from the vocabulary, and marks as control tokens those that files often leave unmarked.
    fn settle(mut self, entries: &mut [Entry]) -> Self {
        let exists = |id: &u32| (*id as usize) < entries.len();
        (self.bos, self.eos) = (self.bos.filter(exists), self.eos.filter(exists));
        self.adds_bos &= self.bos.is_some();
        self.ends.extend(self.eos);
        self.ends.retain(exists);
        for (id, entry) in (0..).zip(entries) {
            let Entry { spelling, kind, .. } = *entry;
            let bracketed = |(open, close)| spelling.starts_with(open) && spelling.ends_with(close);
            let known_end = spelling.starts_with('<') && ENDS.contains(&spelling);
            let structural = kind == Kind::Added
                && ([("<|", "|>"), ("<｜", "｜>")].into_iter().any(bracketed)
                    || ["<start_of_turn>", "<start_of_image>", "<end_of_image>"].contains(&spelling)
                    || self.ends.contains(&id));
            if known_end {
                self.ends.push(id);
            }
            // A model may end on ordinary text, such as a line break, which must stay text.
            let named = [self.bos, self.eos].contains(&Some(id)) && (kind != Kind::Normal || bracketed(("<", ">")));
            if known_end || structural || named {
                entry.kind = Kind::Control;
            }
        }
        self.ends.sort_unstable();
        self.ends.dedup();
        self
    }
}

enum Model {
    Bpe(Bpe),
    Library(Box<ModelWrapper>),
}

pub struct Tokenizer {
    pub vocabulary: Vocabulary,
    pub roles: Roles,
    pub controls: WholeTokens,
    added: WholeTokens,
    steps: Vec<Step>,
    model: Model,
}

impl Tokenizer {
    fn new(
        entries: &[Entry],
        vocabulary: Vocabulary,
        roles: Roles,
        steps: Vec<Step>,
        model: Model,
    ) -> Result<Self, String> {
        let (controls, added) = (WholeTokens::new(entries, Kind::Control)?, WholeTokens::new(entries, Kind::Added)?);
        Ok(Self { vocabulary, roles, controls, added, steps, model })
    }

    /// Whether encoding puts a space before the text.
    pub fn marks_first_word(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Prefix(SPACE_MARK, _)))
    }

    /// Encodes text in which the spelling of a control token is text like any other.
    pub fn encode_plain(&self, text: &str, out: &mut Vec<u32>) {
        let mut scratch = Scratch::default();
        self.added.split(text, |part| match part {
            Part::Token(id) => out.push(id),
            Part::Text(run) => steps::run(&self.steps, run, out.is_empty(), &mut |word| match &self.model {
                Model::Bpe(bpe) => bpe.encode(&self.vocabulary, word, &mut scratch, out),
                Model::Library(model) => self.encode_by_library(model, word, out),
            }),
        });
    }

    /// Encodes text with its control tokens. What lies between them passes through `rewrite` first.
    pub fn encode_with_controls(
        &self,
        text: &str,
        rewrite: impl Fn(&str) -> std::borrow::Cow<str>,
        out: &mut Vec<u32>,
    ) {
        self.controls.split(text, |part| match part {
            Part::Token(id) => out.push(id),
            Part::Text(run) => self.encode_plain(&rewrite(run), out),
        });
    }

    fn encode_by_library(&self, model: &ModelWrapper, word: &str, out: &mut Vec<u32>) {
        // A model fails only for want of an unknown token, which loading has ruled out.
        let tokenize = |text: &str| model.tokenize(text).unwrap_or_default();
        for token in tokenize(word) {
            let source = word.get(token.offsets.0..token.offsets.1).unwrap_or_default();
            if self.vocabulary.kind(token.id) == Kind::Control && self.vocabulary.bytes(token.id) == source.as_bytes() {
                out.extend(source.split_inclusive(|_| true).flat_map(tokenize).map(|token| token.id));
            } else {
                out.push(token.id);
            }
        }
    }
}
