//! BERT's WordPiece tokenizer in a GGUF header.
//!
//! GGUF marks a word's first piece with `▁`, while WordPiece marks each later piece with `##`. The pieces are converted
//! back, so that the `tokenizers` crate can run the model.

use serde_json::json;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;

use super::steps::Step;
use super::vocabulary::{Alphabet, Entry, Kind, SPACE_MARK, Vocabulary};
use super::{Model, SpecialTokens, Tokenizer};

pub(super) struct BertTokens {
    pub unknown: Option<u32>,
    pub cls: Option<u32>,
    pub sep: Option<u32>,
}

/// The header's settings for BERT's normalizer. Older files have neither.
pub(super) struct Normalization {
    pub lowercase: Option<bool>,
    pub strip_accents: Option<bool>,
}

pub(super) fn read(entries: &[Entry], tokens: BertTokens, stated: Normalization) -> Result<Tokenizer, String> {
    let spellings = Vec::from_iter(entries.iter().map(wordpiece_spelling));
    let mut entries =
        Vec::from_iter(spellings.iter().zip(entries).map(|(spelling, entry)| Entry::new(spelling, entry.kind)));
    let unknown = tokens.unknown.map(|id| &spellings[id as usize]).ok_or("it has no unknown token")?;
    let mut vocab = serde_json::Map::new();
    for (id, spelling) in (0u32..).zip(&spellings) {
        vocab.insert(spelling.clone(), id.into());
    }
    let model = json!({
        "vocab": vocab, "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
    });
    let model: WordPiece = serde_json::from_str(&model.to_string()).map_err(|cause| cause.to_string())?;
    let special_tokens =
        SpecialTokens { bos: tokens.cls, adds_bos: true, closing: tokens.sep, ..SpecialTokens::default() };
    let special_tokens = special_tokens.reconcile(&mut entries);
    let lowercase = stated.lowercase.unwrap_or_else(|| !spellings.iter().any(|piece| is_capital_letter(piece)));
    let mut normalizer = BertNormalizer::default();
    normalizer.lowercase = lowercase;
    normalizer.strip_accents = stated.strip_accents;
    let steps = vec![Step::Normalize(normalizer.into()), Step::PreTokenize(BertPreTokenizer.into())];
    let vocabulary = Vocabulary::new(&entries, Alphabet::Characters);
    Tokenizer::new(&entries, vocabulary, special_tokens, steps, Model::Library(Box::new(model.into())))
}

/// Converts a piece from GGUF's spelling to the one in the model's `tokenizer.json`.
fn wordpiece_spelling(entry: &Entry) -> String {
    let spelling = entry.spelling;
    // Older converters put no mark before a placeholder such as `[unused0]`.
    let is_placeholder = spelling.len() > 2 && spelling.starts_with('[') && spelling.ends_with(']');
    // The mark alone is the piece `##▁`, since no piece is empty.
    match spelling.strip_prefix(SPACE_MARK).filter(|first| !first.is_empty()) {
        Some(first) => first.to_owned(),
        None if entry.kind == Kind::Normal && !is_placeholder => format!("##{spelling}"),
        None => spelling.to_owned(),
    }
}

/// Only a cased vocabulary has such a piece. An uncased one may have capitals in placeholders, such as `<S>`.
fn is_capital_letter(piece: &str) -> bool {
    matches!(piece.as_bytes(), [b'A'..=b'Z'])
}
