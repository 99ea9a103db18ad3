//! Reads the tokenizer in a GGUF header, to tokenize as llama.cpp does.

use super::{
    InfillTokens, Model, SpecialTokens, TokenVariable, Tokenizer,
    bpe::{Bpe, Ranks, Unknown},
    pre,
    split::Splitter,
    steps::{PrependScheme, Step},
    unigram,
    vocabulary::{Alphabet, Entry, Kind, SPACE_MARK, Vocabulary, spelled_byte},
    wordpiece::{self, BertTokens, Normalization},
};
use crate::{
    error::{Error, Result, quoted},
    source::{Metadata, Value},
};

const WAY_OUT: &str = "Use the model's transformers folder, whose tokenizer.json describes the tokenizer in full.";

pub struct GgufTokenizer {
    pub tokenizer: Tokenizer,
    pub variables: Vec<TokenVariable>,
}

pub fn read(header: &Metadata) -> Result<GgufTokenizer> {
    let path = header.path();
    let model = header.require::<&str>("tokenizer.ggml.model")?;
    let is_gemma4 = model == "gemma4";
    // Only byte-level BPE has a pre-tokenizer.
    let pre = match model {
        "llama" | "gemma4" | "bert" | "t5" => None,
        "gpt2" => Some(pre_tokenizer(header)?),
        other => return Err(Error::unsupported(path, format_args!("the tokenizer {}", quoted(other)), WAY_OUT)),
    };
    let mut entries = entries(header)?;
    // llama.cpp writes -1 for a token that the model lacks, and assumes Llama 2's ids where SentencePiece has none.
    let id = |name: &str, usual: Option<u32>| -> Result<Option<u32>> {
        let stated = header.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
        let id = match stated {
            Some(id) => u32::try_from(id).ok(),
            None if pre.is_none() => usual,
            None => None,
        };
        Ok(id.filter(|&id| (id as usize) < entries.len()))
    };
    if model == "bert" {
        let tokens = BertTokens {
            unknown: id("unknown", Some(100))?,
            cls: id("cls", id("bos", Some(101))?)?,
            // The key has this misspelling in GGUF.
            sep: id("seperator", id("eos", Some(102))?)?,
        };
        let normalization = Normalization {
            lowercase: header.get("tokenizer.ggml.normalizer.lowercase")?,
            strip_accents: header.get("tokenizer.ggml.normalizer.strip_accents")?,
        };
        let tokenizer =
            wordpiece::read(&entries, tokens, normalization).map_err(|cause| Error::corrupt(path, cause))?;
        return Ok(GgufTokenizer { tokenizer, variables: Vec::new() });
    }
    // llama.cpp's converter may not name XLM-RoBERTa's, which is not the first token.
    let spelled_unknown = entries.iter().position(|entry| entry.spelling == "<unk>").filter(|_| model == "t5");
    let unknown = id("unknown", Some(spelled_unknown.unwrap_or(0) as u32))?;
    let bos = id("bos", Some(1))?;
    let eos = id("eos", Some(2))?;
    let padding = id("padding", None)?;
    let mut variables = Vec::new();
    for (name, id) in [("unk_token", unknown), ("bos_token", bos), ("eos_token", eos), ("pad_token", padding)] {
        if let Some(id) = id {
            let spelling = entries[id as usize].spelling.to_owned();
            variables.push(TokenVariable { name: name.to_owned(), spelling });
        }
    }

    let mut ends: Vec<u32> = [id("eot", None)?, id("eom", None)?].into_iter().flatten().collect();
    let listed = header.get::<&[i64]>("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
    ends.extend(listed.iter().filter_map(|&id| u32::try_from(id).ok()));
    let like_llama3 = pre.is_some_and(|pre| pre.like_llama3);
    let adds_bos = is_gemma4 || header.get("tokenizer.ggml.add_bos_token")?.unwrap_or(pre.is_none() || like_llama3);
    let adds_eos = header.value("tokenizer.ggml.add_eos_token") == Some(&Value::Bool(true));
    let closing = if adds_eos { eos } else { None };
    let infill = InfillTokens {
        prefix: id("fim_pre", None)?.or(id("prefix", None)?),
        suffix: id("fim_suf", None)?.or(id("suffix", None)?),
        middle: id("fim_mid", None)?.or(id("middle", None)?),
        padding: id("fim_pad", None)?,
        repository: id("fim_rep", None)?,
        file: id("fim_sep", None)?,
    };
    let special_tokens = SpecialTokens { bos, eos, adds_bos, closing, ends, infill }.reconcile(&mut entries);
    restore_phi3_strips(header.get("general.name")?.unwrap_or_default(), &mut entries);

    let alphabet = if pre.is_some() { Alphabet::Bytes } else { Alphabet::Characters };
    let vocabulary = Vocabulary::new(&entries, alphabet);
    let corrupt = |cause| Error::corrupt(path, cause);
    if model == "t5" {
        let model = unigram::model(header, &entries, unknown)?;
        let tokenizer = Tokenizer::new(&entries, vocabulary, special_tokens, unigram::steps(header)?, model);
        return Ok(GgufTokenizer { tokenizer: tokenizer.map_err(corrupt)?, variables });
    }
    let mut steps = Vec::new();
    let ranks = if let Some(pre) = pre {
        for expression in pre.expressions {
            steps.push(Step::Split(Splitter::new(expression, true).map_err(corrupt)?));
        }
        ranks_from_merges(header, &vocabulary)?
    } else if is_gemma4 {
        steps.push(Step::MarkSpaces);
        ranks_from_merges(header, &vocabulary)?
    } else {
        steps.push(Step::MarkSpaces);
        if header.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) {
            steps.push(Step::Prefix(SPACE_MARK, PrependScheme::Always));
        }
        ranks_from_scores(header, entries.len())?
    };
    let unknown = match alphabet {
        Alphabet::Bytes => Unknown::default(),
        Alphabet::Characters => Unknown { id: unknown, fuse: true },
    };
    let model = Model::Bpe(Bpe::new(&entries, &vocabulary, alphabet, ranks, unknown, like_llama3));
    let tokenizer = Tokenizer::new(&entries, vocabulary, special_tokens, steps, model).map_err(corrupt)?;
    Ok(GgufTokenizer { tokenizer, variables })
}

fn ranks_from_merges(header: &Metadata, vocabulary: &Vocabulary) -> Result<Ranks> {
    let merges = header.require::<&[String]>("tokenizer.ggml.merges")?;
    let halves = merges.iter().map(|merge| merge.split_once(' ').unwrap_or_default());
    Ok(Ranks::from_merges(vocabulary, halves))
}

/// In a file without scores, all tokens have the same rank.
fn ranks_from_scores(header: &Metadata, tokens: usize) -> Result<Ranks> {
    let scores = per_token::<f32>(header, "tokenizer.ggml.scores", tokens)?;
    let score = |id: usize| scores.map_or(0.0, |scores| scores[id]);
    Ok(Ranks::from_scores((0..tokens).map(score)))
}

fn pre_tokenizer(header: &Metadata) -> Result<&'static pre::PreTokenizer> {
    let name = header.get::<&str>("tokenizer.ggml.pre")?.unwrap_or_else(|| {
        let path = header.path().display();
        tracing::warn!("{path} names no pre-tokenizer, so its answers may be worse. Use a newer file of the model.");
        "default"
    });
    let unknown = || Error::unsupported(header.path(), format_args!("the pre-tokenizer {}", quoted(name)), WAY_OUT);
    pre::TABLE.iter().find(|pre| pre.names.contains(&name)).ok_or_else(unknown)
}

fn entries(header: &Metadata) -> Result<Vec<Entry<'_>>> {
    let spellings = header.require::<&[String]>("tokenizer.ggml.tokens")?;
    if spellings.is_empty() {
        return Err(Error::corrupt(header.path(), "its vocabulary is empty"));
    }
    let types = per_token::<i64>(header, "tokenizer.ggml.token_type", spellings.len())?;
    // In a file without types, a token is a byte if it is spelled like one, and otherwise normal.
    let kind = |id: usize, spelling| match types.map_or(Kind::Byte, |types| Kind::numbered(types[id])) {
        Kind::Byte if spelled_byte(spelling).is_none() => Kind::Normal,
        kind => kind,
    };
    Ok(spellings.iter().enumerate().map(|(id, spelling)| Entry::new(spelling, kind(id, spelling))).collect())
}

/// A list that, if it is there, has one item for each token.
pub(super) fn per_token<'a, T>(header: &'a Metadata, key: &str, tokens: usize) -> Result<Option<&'a [T]>>
where
    &'a [T]: crate::source::FromValue<'a>,
{
    match header.get::<&[T]>(key)? {
        Some(list) if list.len() != tokens => {
            Err(Error::corrupt(header.path(), format_args!("{key} has {} items for {tokens} tokens", list.len())))
        }
        list => Ok(list),
    }
}

/// Phi-3's turn markers strip the white space after them. GGUF has no field for that, so the model's name decides.
fn restore_phi3_strips(name: &str, entries: &mut [Entry]) {
    if ["phi-3", "phi3"].iter().any(|family| name.to_lowercase().contains(family)) {
        for entry in entries.iter_mut().filter(|entry| !["<unk>", "<s>", "<|endoftext|>"].contains(&entry.spelling)) {
            entry.strips.after = |c| c.is_ascii() && c.is_whitespace();
        }
    }
}
