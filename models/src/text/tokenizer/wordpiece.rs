//! BERT's tokenizer in a GGUF header. There, a word's first piece begins with `▁`, where later ones would have `##`.

use serde_json::json;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;

use super::steps::Step;
use super::vocabulary::{Alphabet, Entry, Kind, SPACE_MARK, Vocabulary};
use super::{Model, Roles, Tokenizer};

/// What a header says is done to text before it is cut into words. Older files say nothing.
pub(super) struct Normalization {
    pub lowercase: Option<bool>,
    pub strip_accents: Option<bool>,
}

pub(super) fn read(
    entries: &[Entry],
    [unknown, opening, closing]: [Option<u32>; 3],
    stated: Normalization,
) -> Result<Tokenizer, String> {
    let spellings = Vec::from_iter(entries.iter().map(respell));
    let mut entries = Vec::from_iter(spellings.iter().zip(entries).map(|(own, entry)| Entry::new(own, entry.kind)));
    let unknown = unknown.map(|id| &spellings[id as usize]).ok_or("it has no unknown token")?;
    let vocabulary = serde_json::Map::from_iter(spellings.iter().cloned().zip((0..).map(|id: u32| id.into())));
    let model = json!({
        "vocab": vocabulary, "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
    });
    let model: WordPiece = serde_json::from_str(&model.to_string()).map_err(|cause| cause.to_string())?;
    let roles = Roles { bos: opening, adds_bos: true, closing, ..Roles::default() }.settle(&mut entries);
    let lowercase = stated.lowercase.unwrap_or_else(|| !spellings.iter().any(|piece| is_capital_letter(piece)));
    let mut normalizer = BertNormalizer::default();
    normalizer.lowercase = lowercase;
    normalizer.strip_accents = stated.strip_accents;
    let steps = vec![Step::Normalize(normalizer.into()), Step::PreTokenize(BertPreTokenizer.into())];
    let vocabulary = Vocabulary::new(&entries, Alphabet::Characters);
    Tokenizer::new(&entries, vocabulary, roles, steps, Model::Library(Box::new(model.into())))
}

/// The spelling that a piece has in the model's folder.
fn respell(entry: &Entry) -> String {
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
