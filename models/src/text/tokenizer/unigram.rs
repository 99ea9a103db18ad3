//! SentencePiece's Unigram tokenizer in a GGUF header, which calls it `t5`. XLM-RoBERTa has it.

use base64::Engine;
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::replace::ReplacePattern;
use tokenizers::normalizers::{Precompiled, Replace, Strip};

use super::split::Splitter;
use super::steps::{PrependScheme, Step};
use super::vocabulary::{Entry, SPACE_MARK};
use super::{Model, gguf};
use crate::error::{Error, Result};
use crate::source::{Metadata, Value};

const CHARACTER_MAP: &str = "tokenizer.ggml.precompiled_charsmap";

pub(super) fn model(header: &Metadata, entries: &[Entry], unknown: Option<u32>) -> Result<Model> {
    let corrupt = |cause: &dyn std::fmt::Display| Error::corrupt(header.path(), cause);
    let scores = gguf::per_token::<f32>(header, "tokenizer.ggml.scores", entries.len())?;
    let scores = scores.ok_or_else(|| corrupt(&"its tokens have no scores"))?;
    let unknown = unknown.ok_or_else(|| corrupt(&"it has no unknown token"))?;
    let pieces = entries.iter().zip(scores).map(|(entry, &score)| (entry.spelling.to_owned(), f64::from(score)));
    let unigram = Unigram::from(pieces.collect(), Some(unknown as usize), false).map_err(|cause| corrupt(&cause))?;
    Ok(Model::Library(Box::new(unigram.into())))
}

/// SentencePiece's normalizer, and then a split into words, since no piece spans two.
pub(super) fn steps(header: &Metadata) -> Result<Vec<Step>> {
    let mut steps = Vec::new();
    if let Some(table) = character_map(header)? {
        steps.push(Step::Normalize(table.into()));
    }
    if header.get("tokenizer.ggml.remove_extra_whitespaces")? == Some(true) {
        let one_space = Replace::new(ReplacePattern::Regex(" {2,}".into()), " ").expect("the expression is valid");
        steps.extend([Step::Normalize(Strip::new(true, true).into()), Step::Normalize(one_space.into())]);
    }
    steps.push(Step::MarkSpaces);
    if header.get("tokenizer.ggml.add_space_prefix")? == Some(true) {
        steps.push(Step::Prefix(SPACE_MARK, PrependScheme::Missing));
    }
    steps.push(Step::Split(Splitter::new("▁[^▁]*", true).expect("the expression is valid")));
    Ok(steps)
}

fn character_map(header: &Metadata) -> Result<Option<Precompiled>> {
    let damaged = || Error::corrupt(header.path(), format_args!("{CHARACTER_MAP} is damaged"));
    let bytes = match header.value(CHARACTER_MAP) {
        None => return Ok(None),
        Some(Value::Bytes(bytes)) => bytes.clone(),
        Some(Value::Integers(numbers)) => numbers.iter().map(|&number| number as u8).collect(),
        // Ollama's converter writes base64, with a string for each character.
        Some(Value::Texts(texts)) => base64::prelude::BASE64_STANDARD.decode(texts.concat()).map_err(|_| damaged())?,
        Some(_) => return Err(damaged()),
    };
    if bytes.is_empty() {
        return Ok(None);
    }
    if !is_sound(&bytes) {
        return Err(damaged());
    }
    Precompiled::from(&bytes).map(Some).map_err(|_| damaged())
}

/// Whether every lookup in a character map stays inside it, which the library does not check.
///
/// The map is its trie's length in bytes, a darts-clone double array, and then the replacements.
fn is_sound(map: &[u8]) -> bool {
    const IS_VALUE: u32 = 1 << 31;
    const HAS_WIDE_OFFSET: u32 = 1 << 9;
    const HAS_LEAF: u32 = 1 << 8;
    let Some((&trie_len, rest)) = map.split_first_chunk() else { return false };
    let Some((trie, replacements)) = rest.split_at_checked(u32::from_le_bytes(trie_len) as usize) else { return false };
    let (Ok(replacements), (units, [])) = (str::from_utf8(replacements), trie.as_chunks()) else { return false };
    let units = Vec::from_iter(units.iter().map(|&unit| u32::from_le_bytes(unit)));
    let is_sound_node = |(index, &unit): (usize, &u32)| {
        let offset = if unit & HAS_WIDE_OFFSET == 0 { unit >> 10 } else { unit >> 10 << 8 };
        // Its child for a byte is at this index, exclusive-or that byte.
        let children = index ^ offset as usize;
        let has_sound_leaf = || replacements.is_char_boundary((units[children] & !IS_VALUE) as usize);
        (children | 0xFF) < units.len() && (unit & HAS_LEAF == 0 || has_sound_leaf())
    };
    let mut nodes = units.iter().enumerate().filter(|&(index, unit)| index == 0 || unit & IS_VALUE == 0);
    !units.is_empty() && nodes.all(is_sound_node)
}
