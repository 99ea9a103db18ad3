//! Tests of [`Text`] on small vocabularies that are made here.

mod chats;
mod conversations;
mod folders;
mod headers;
mod oracles;
mod slips;
mod spelling;
mod tools;

use std::{collections::HashMap, path::Path};

pub(super) use spelling::Spelling;

use super::*;
use crate::source::Value;

const CHATML: &str = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}\
    {% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/// A GGUF header under construction.
struct Header(HashMap<String, Value>);

impl Header {
    /// SentencePiece: `<unk>`, `<s>`, `</s>`, the 256 bytes, a few markers, and `pieces` with their scores.
    fn sentencepiece(pieces: &[(&str, f32)]) -> Self {
        let markers = [("<|im_start|>", 3), ("<|im_end|>", 3), ("</think>", 3), ("<tool>", 4), ("▁", 1)];
        let tokens = ([("<unk>", 2), ("<s>", 3), ("</s>", 3)].into_iter().map(|(text, kind)| (text.into(), kind, 0.0)))
            .chain((0..256).map(|byte| (format!("<0x{byte:02X}>"), 6, 0.0)))
            .chain(markers.map(|(text, kind)| (text.into(), kind, 0.0)))
            .chain(pieces.iter().map(|&(text, score)| (text.into(), 1, score)));
        let (tokens, types, scores) = tokens.collect();
        (Self(HashMap::new()).with("ggml.model", Value::Text("llama".into())))
            .with("ggml.tokens", Value::Texts(tokens))
            .with("ggml.token_type", Value::Integers(types))
            .with("ggml.scores", Value::Floats(scores))
    }

    /// Byte-level BPE: the 256 bytes, and `words`.
    fn byte_level(pre: &str, words: &[&str], merges: &[&str]) -> Self {
        let mut tokens: Vec<_> =
            tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().map(String::from).collect();
        tokens.sort();
        tokens.extend(words.iter().map(|&word| word.into()));
        (Self(HashMap::new()).with("ggml.model", Value::Text("gpt2".into())))
            .with("ggml.pre", Value::Text(pre.into()))
            .with("ggml.tokens", Value::Texts(tokens))
            .with("ggml.merges", Value::Texts(merges.iter().map(|&merge| merge.into()).collect()))
    }

    fn with(mut self, key: &str, value: Value) -> Self {
        self.0.insert(format!("tokenizer.{key}"), value);
        self
    }

    fn load(self, template_override: Option<&str>) -> Result<Text> {
        Text::from_gguf(&Metadata::new(Path::new("model.gguf"), self.0), template_override)
    }
}

/// The text of each token.
fn pieces(text: &Text, ids: &[u32]) -> Vec<String> {
    ids.iter().map(|&id| String::from_utf8_lossy(text.token_bytes(id)).into()).collect()
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(words), "{words:?} is not in {message:?}");
}

/// Text that mixes everything on which pre-tokenizers differ.
pub(super) fn awkward_text(rng: &mut impl rand::Rng, atoms: usize) -> String {
    const ATOMS: [&str; 40] = [
        " ", " ", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", "\u{3000}", "a", "b", "ab", "the", "The", "THE", "é",
        "e\u{301}", "Ж", "ж", "中", "文", "の", "한", "कि", "1", "23", "4567", "½", "'s", "'LL", "'", ".", ",!", "/",
        "$", "`", "。", "🦙", "▁", "\u{1}",
    ];
    (0..rng.random_range(0..=atoms)).map(|_| ATOMS[rng.random_range(0..ATOMS.len())]).collect()
}
