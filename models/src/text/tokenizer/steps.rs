//! What happens to a run of text before merging: it is rewritten and cut into words, step by step.

use tokenizers::{
    NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper,
};

use super::{split::Splitter, vocabulary::SPACE_MARK};

/// Which runs get a prefix.
#[derive(Clone, Copy)]
pub enum When {
    Always,
    Missing,
    /// Only the run that opens the whole text, if it lacks one.
    MissingAtStart,
}

pub enum Step {
    /// Turns spaces into [`SPACE_MARK`].
    MarkSpaces,
    Prefix(char, When),
    Split(Splitter),
    Normalize(NormalizerWrapper),
    PreTokenize(PreTokenizerWrapper),
}

/// Passes on the words that `steps` make of `text`. `at_start` says that nothing comes before it.
pub fn run(steps: &[Step], text: &str, at_start: bool, visit: &mut impl FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((step, rest)) = steps.split_first() else { return visit(text) };
    let mut next = |offset: usize, text: &str| run(rest, text, at_start && offset == 0, visit);
    match step {
        Step::MarkSpaces => next(0, &text.replace(' ', SPACE_MARK.encode_utf8(&mut [0; 4]))),
        Step::Prefix(mark, When::Missing | When::MissingAtStart) if text.starts_with(*mark) => next(0, text),
        Step::Prefix(_, When::MissingAtStart) if !at_start => next(0, text),
        Step::Prefix(mark, _) => next(0, &format!("{mark}{text}")),
        Step::Split(splitter) => splitter.split(text, next),
        Step::Normalize(NormalizerWrapper::NFC(_)) if text.is_ascii() => next(0, text),
        // These two traits allow for failure, which none of the library's own steps has. Should one fail, no text is lost.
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
