//! From text to token ids, in three stages:
//!
//! 1. `matcher.rs` finds the control tokens and the added tokens, which are never split or merged.
//! 2. `steps.rs` normalizes the text between them and pre-tokenizes it into words.
//! 3. The model, which is usually `bpe.rs`, turns each word into tokens.
//!
//! GGUF and `tokenizer.json` describe this pipeline in different terms, so both are read into one [`Tokenizer`].
//! Regex splitting and BPE are implemented here, because loading and long prompts spend their time in them, and because
//! GGUF's SentencePiece has scores where the `tokenizers` crate needs merges. Normalizers, the rarer pre-tokenizers and
//! the other kinds of model come from that crate.

mod bpe;
pub mod folder;
pub mod gguf;
mod infill_tokens;
mod matcher;
mod pre;
mod split;
mod steps;
pub mod tekken;
pub mod tiktoken;
mod unigram;
mod vocabulary;
mod wordpiece;

use bpe::{Bpe, Scratch};
pub use infill_tokens::InfillTokens;
use matcher::Fragment;
pub use matcher::TokenMatcher;
use steps::Step;
use tokenizers::{Model as _, ModelWrapper};
use vocabulary::{Entry, SPACE_MARK, Vocabulary};
pub use vocabulary::{Kind, spelled_byte};

/// These end generation in every model that has them, even if the model's files do not list them as doing so.
const KNOWN_END_TOKENS: [&str; 15] = [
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
    "<|observation|>",
    "<|return|>",
    "<|call|>",
];

/// One value of `tokenizer.ggml.pre` for each supported pre-tokenizer.
pub fn pre_names() -> impl Iterator<Item = &'static str> {
    pre::TABLE.iter().map(|pre| pre.names[0])
}

/// A chat template's variable that holds the spelling of a special token, such as `bos_token`.
pub struct TokenVariable {
    pub name: String,
    pub spelling: String,
}

/// The ids of the tokens that begin and end a sequence.
#[derive(Default)]
pub struct SpecialTokens {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    /// Whether the model expects its input to begin with `bos`.
    pub adds_bos: bool,
    /// The token that is appended to the input of an embedding model: EOS, or SEP in BERT.
    pub closing: Option<u32>,
    /// Every end-of-generation token, in order of id.
    pub ends: Vec<u32>,
    pub infill: InfillTokens,
}

impl SpecialTokens {
    /// Drops the ids that are outside the vocabulary, and adds the well-known end-of-generation tokens. It also makes
    /// control tokens of the `entries` that are markup, because files often leave those unmarked.
    fn reconcile(mut self, entries: &mut [Entry]) -> Self {
        let exists = |id: &u32| (*id as usize) < entries.len();
        self.bos = self.bos.filter(exists);
        self.eos = self.eos.filter(exists);
        self.adds_bos &= self.bos.is_some();
        self.ends.extend(self.eos);
        self.ends.retain(exists);
        self.infill.find_by_spelling(entries);
        // In harmony, `<|end|>` ends one message of an answer, and the others end the turn.
        let find = |spelling| (0..).zip(&*entries).find(|(_, entry)| entry.spelling == spelling).map(|(id, _)| id);
        let message_end = find("<|return|>").and_then(|_| find("<|end|>"));
        for (id, entry) in (0..).zip(entries) {
            let Entry { spelling, kind, .. } = *entry;
            let is_known_end = spelling.starts_with('<') && KNOWN_END_TOKENS.contains(&spelling);
            let is_added_markup = kind == Kind::Added && (looks_like_markup(spelling) || self.ends.contains(&id));
            if is_known_end {
                self.ends.push(id);
            }
            let is_bos_or_eos = self.bos == Some(id) || self.eos == Some(id);
            // A model's EOS may be ordinary text, such as a line break, which must stay text.
            let is_ordinary_text = || kind == Kind::Normal && !is_enclosed(spelling, "<", ">");
            if is_known_end || is_added_markup || (is_bos_or_eos && !is_ordinary_text()) {
                entry.kind = Kind::Control;
            }
        }
        self.ends.retain(|&id| Some(id) != message_end);
        self.ends.sort_unstable();
        self.ends.dedup();
        self
    }
}

/// Whether a token is spelled like those with which chat templates mark turns and images.
fn looks_like_markup(spelling: &str) -> bool {
    is_enclosed(spelling, "<|", "|>")
        || is_enclosed(spelling, "<｜", "｜>")
        || ["<start_of_turn>", "<start_of_image>", "<end_of_image>"].contains(&spelling)
}

fn is_enclosed(spelling: &str, open: &str, close: &str) -> bool {
    spelling.starts_with(open) && spelling.ends_with(close)
}

/// The algorithm that turns one word into tokens.
enum Model {
    Bpe(Bpe),
    /// A model of the `tokenizers` crate, such as WordPiece or Unigram.
    Library(Box<ModelWrapper>),
}

pub struct Tokenizer {
    pub vocabulary: Vocabulary,
    pub special_tokens: SpecialTokens,
    pub control_tokens: TokenMatcher,
    added_tokens: TokenMatcher,
    steps: Vec<Step>,
    model: Model,
}

impl Tokenizer {
    fn new(
        entries: &[Entry],
        vocabulary: Vocabulary,
        special_tokens: SpecialTokens,
        steps: Vec<Step>,
        model: Model,
    ) -> Result<Self, String> {
        let control_tokens = TokenMatcher::new(entries, Kind::Control)?;
        let added_tokens = TokenMatcher::new(entries, Kind::Added)?;
        Ok(Self { vocabulary, special_tokens, control_tokens, added_tokens, steps, model })
    }

    /// Whether encoding puts a space before the text.
    pub fn marks_first_word(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::Prefix(SPACE_MARK, _)))
    }

    /// Encodes text in which the spelling of a control token is text like any other.
    pub fn encode_plain(&self, text: &str, out: &mut Vec<u32>) {
        let mut scratch = Scratch::default();
        self.added_tokens.split(text, |fragment| match fragment {
            Fragment::Token(id) => out.push(id),
            Fragment::Text(run) => steps::run(&self.steps, run, out.is_empty(), &mut |word| match &self.model {
                Model::Bpe(bpe) => bpe.encode(&self.vocabulary, word, &mut scratch, out),
                Model::Library(model) => self.encode_by_library(model, word, out),
            }),
        });
    }

    /// Encodes text in which the spelling of a control token is that token. The text between control tokens passes
    /// through `rewrite` first, and no control token is looked for in what that returns.
    pub fn encode_with_controls(
        &self,
        text: &str,
        rewrite: impl Fn(&str) -> std::borrow::Cow<str>,
        out: &mut Vec<u32>,
    ) {
        self.control_tokens.split(text, |fragment| match fragment {
            Fragment::Token(id) => out.push(id),
            Fragment::Text(run) => self.encode_plain(&rewrite(run), out),
        });
    }

    fn encode_by_library(&self, model: &ModelWrapper, word: &str, out: &mut Vec<u32>) {
        // `tokenize` fails only if the model has no unknown token, and such a model does not load.
        let tokenize = |text: &str| model.tokenize(text).unwrap_or_default();
        for token in tokenize(word) {
            let source = word.get(token.offsets.0..token.offsets.1).unwrap_or_default();
            if self.vocabulary.kind(token.id) == Kind::Control && self.vocabulary.bytes(token.id) == source.as_bytes() {
                // The library matched a control token in plain text. Encoding each character alone keeps it text.
                out.extend(source.split_inclusive(|_| true).flat_map(tokenize).map(|token| token.id));
            } else {
                out.push(token.id);
            }
        }
    }
}
