//! What stands around each text that is embedded or ranked, and how a reranker's output becomes its score.

use tallow_models::Pair;
use tallow_models::text::Text;

use crate::{Error, Result};

/// Qwen3-Reranker's prompt, as it was trained with it.
const QUESTION_START: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query \
                              and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n\
                              <|im_start|>user\n";
const INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";
const QUESTION_END: &str = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// The tokens that all inputs of a request have in common.
#[derive(Debug)]
pub(super) struct Frame {
    /// Those before each text. For ranking they include the query's.
    pub head: Vec<u32>,
    /// What each text is tokenized after.
    pub text_prefix: &'static str,
    pub tail: Vec<u32>,
}

impl Frame {
    /// `query` is empty unless the model ranks a `pair`.
    pub fn new(text: &Text, pair: Option<Pair>, query: &str) -> Frame {
        let closing = Vec::from_iter(text.closing());
        let separators = match pair {
            None => 0,
            Some(Pair::Segments) => 1,
            Some(Pair::TwoSeparators) => 2,
            Some(Pair::Question) => {
                let mut head = text.encode(QUESTION_START, false, true);
                head.extend(text.encode(
                    &format!("<Instruct>: {INSTRUCTION}\n<Query>: {query}\n<Document>:"),
                    false,
                    false,
                ));
                return Frame { head, text_prefix: " ", tail: text.encode(QUESTION_END, false, true) };
            }
        };
        let head = [text.encode(query, true, false), closing.repeat(separators)].concat();
        Frame { head, text_prefix: "", tail: closing }
    }
}

/// Where the logits of "yes" and "no" are in the output of a model that is asked a [`Pair::Question`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Verdicts {
    yes: usize,
    no: usize,
}

impl Verdicts {
    /// A GGUF file that was made for ranking has only those two `outputs`. Otherwise they are the whole vocabulary.
    pub fn find(text: &Text, outputs: usize) -> Result<Verdicts> {
        if outputs == 2 {
            return Ok(Verdicts { yes: 0, no: 1 });
        }
        let index_of = |word: &str| match text.encode(word, false, false)[..] {
            [id] if (id as usize) < outputs => Ok(id as usize),
            _ => Err(Error::Unsupported(format!(
                "the model has no token for \"{word}\", so it cannot rank. Use another."
            ))),
        };
        Ok(Verdicts { yes: index_of("yes")?, no: index_of("no")? })
    }

    /// The probability of "yes", if the answer is one of the two.
    pub fn score(self, logits: &[f32]) -> f32 {
        1.0 / (1.0 + libm::expf(logits[self.no] - logits[self.yes]))
    }
}
