//! BERT's tokenizer in a GGUF header. There, a word's first piece begins with `▁`, where later ones would have `##`.

use serde_json::json;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;

use super::steps::Step;
use super::vocabulary::{Alphabet, Entry, Kind, SPACE_MARK, Vocabulary};
use super::{Model, Roles, Tokenizer};

/// GGUF does not say whether a model is cased. Like llama.cpp, this takes it to be uncased.
pub(super) fn read(entries: &[Entry], [unknown, opening, closing]: [Option<u32>; 3]) -> Result<Tokenizer, String> {
    let respell = |entry: &Entry| match entry.spelling.strip_prefix(SPACE_MARK) {
        Some(first) => first.to_owned(),
        None if entry.kind == Kind::Normal && !entry.spelling.starts_with('[') => format!("##{}", entry.spelling),
        None => entry.spelling.to_owned(),
    };
    let spellings = Vec::from_iter(entries.iter().map(respell));
    let mut entries = Vec::from_iter(spellings.iter().zip(entries).map(|(own, entry)| Entry::new(own, entry.kind)));
    let unknown = unknown.map(|id| &spellings[id as usize]).ok_or("it has no unknown token")?;
    let vocabulary = serde_json::Map::from_iter(spellings.iter().cloned().zip((0..).map(|id: u32| id.into())));
    let model = json!({
        "vocab": vocabulary, "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
    });
    let model: WordPiece = serde_json::from_str(&model.to_string()).map_err(|cause| cause.to_string())?;
    let roles = Roles { bos: opening, adds_bos: true, closing, ..Roles::default() }.settle(&mut entries);
    let steps = vec![Step::Normalize(BertNormalizer::default().into()), Step::PreTokenize(BertPreTokenizer.into())];
    let vocabulary = Vocabulary::new(&entries, Alphabet::Characters);
    Tokenizer::new(&entries, vocabulary, roles, steps, Model::Library(Box::new(model.into())))
}
