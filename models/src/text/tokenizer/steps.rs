//! The normalizers and pre-tokenizers, which rewrite a run of text and cut it into words for the model.

use tokenizers::{
    NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use super::{split::Splitter, vocabulary::SPACE_MARK};

/// Which runs of text get a prefix. A run is the text between two added or control tokens.
#[derive(Clone, Copy)]
pub enum PrependScheme {
    Always,
    /// Each run that does not already start with it.
    Missing,
    /// Only the run that opens the whole text, if it lacks one.
    MissingAtStart,
}

pub enum Step {
    /// Turns spaces into [`SPACE_MARK`].
    MarkSpaces,
    Prefix(char, PrependScheme),
    Split(Splitter),
    Normalize(NormalizerWrapper),
    PreTokenize(PreTokenizerWrapper),
}

/// Visits the words that `steps` make of `text`. `at_start` says that `text` begins the whole input.
pub fn run(steps: &[Step], text: &str, at_start: bool, visit: &mut impl FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((step, rest)) = steps.split_first() else { return visit(text) };
    let mut next = |offset: usize, text: &str| run(rest, text, at_start && offset == 0, visit);
    match step {
        Step::MarkSpaces => next(0, &text.replace(' ', SPACE_MARK.encode_utf8(&mut [0; 4]))),
        Step::Prefix(mark, PrependScheme::Missing | PrependScheme::MissingAtStart) if text.starts_with(*mark) => {
            next(0, text)
        }
        Step::Prefix(_, PrependScheme::MissingAtStart) if !at_start => next(0, text),
        Step::Prefix(mark, _) => next(0, &format!("{mark}{text}")),
        Step::Split(splitter) => splitter.split(text, next),
        Step::Normalize(NormalizerWrapper::NFC(_)) if text.is_ascii() => next(0, text),
        // The library's two traits can return an error, although none of its own steps does. If one ever fails, the
        // text goes on unchanged, so that none is lost.
        Step::Normalize(normalizer) => {
            let mut normalized = NormalizedString::from(text);
            let outcome = normalizer.normalize(&mut normalized);
            next(0, outcome.map_or(text, |()| normalized.get()));
        }
        Step::PreTokenize(pre_tokenizer) => {
            let mut words = PreTokenizedString::from(text);
            if pre_tokenizer.pre_tokenize(&mut words).is_err() {
                return next(0, text);
            }
            for (word, (offset, _), _) in words.get_splits(OffsetReferential::Original, OffsetType::Byte) {
                next(offset, word);
            }
        }
    }
}
