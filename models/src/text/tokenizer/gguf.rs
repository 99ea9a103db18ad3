//! Reads the tokenizer in a GGUF header, to tokenize as llama.cpp does.

use super::{
    Model, Roles, Tokenizer,
    bpe::{Bpe, Ranks, Unknown},
    pre,
    split::Splitter,
    steps::{Step, When},
    vocabulary::{Alphabet, Entry, Kind, SPACE_MARK, Vocabulary, spelled_byte},
    wordpiece::{self, Normalization},
};
use crate::{
    error::{Error, Result, quoted},
    source::Metadata,
};

const WAY_OUT: &str = "Use the model's transformers folder, whose tokenizer.json describes the tokenizer in full.";

/// The tokenizer, and the template variables that spell its special tokens.
pub fn read(header: &Metadata) -> Result<(Tokenizer, Vec<(String, String)>)> {
    let path = header.path();
    let model = header.require::<&str>("tokenizer.ggml.model")?;
    // Ollama names it in the other key.
    let is_gemma4 = model == "gemma4" || header.get("tokenizer.ggml.pre")? == Some("gemma4");
    let pre = match model {
        "llama" | "gemma4" | "bert" => None,
        "gpt2" => Some(pre_tokenizer(header)?),
        other => return Err(Error::unsupported(path, format_args!("the tokenizer {}", quoted(other)), WAY_OUT)),
    };
    let mut entries = entries(header)?;
    // llama.cpp writes -1 for a token that the model lacks, and assumes Llama 2's ids where SentencePiece has none.
    let id = |name: &str, usual: Option<u32>| -> Result<Option<u32>> {
        let stated = header.get::<i64>(&format!("tokenizer.ggml.{name}_token_id"))?;
        let id = stated.map_or(usual.filter(|_| pre.is_none()), |id| id.try_into().ok());
        Ok(id.filter(|&id| (id as usize) < entries.len()))
    };
    if model == "bert" {
        let named =
            [id("unknown", Some(100))?, id("cls", id("bos", Some(101))?)?, id("seperator", id("eos", Some(102))?)?];
        let normalization = Normalization {
            lowercase: header.get("tokenizer.ggml.normalizer.lowercase")?,
            strip_accents: header.get("tokenizer.ggml.normalizer.strip_accents")?,
        };
        let tokenizer = wordpiece::read(&entries, named, normalization).map_err(|cause| Error::corrupt(path, cause))?;
        return Ok((tokenizer, Vec::new()));
    }
    let (unknown, bos, eos) = (id("unknown", Some(0))?, id("bos", Some(1))?, id("eos", Some(2))?);
    let named = [("unk_token", unknown), ("bos_token", bos), ("eos_token", eos), ("pad_token", id("padding", None)?)];
    let spelled = |(name, id): (&str, Option<u32>)| Some((name.to_owned(), entries[id? as usize].spelling.to_owned()));
    let variables = named.into_iter().filter_map(spelled).collect();

    let mut ends: Vec<u32> = [id("eot", None)?, id("eom", None)?].into_iter().flatten().collect();
    let listed = header.get::<&[i64]>("tokenizer.ggml.eos_token_ids")?.unwrap_or_default();
    ends.extend(listed.iter().filter_map(|&id| u32::try_from(id).ok()));
    let like_llama3 = pre.is_some_and(|pre| pre.like_llama3);
    let adds_bos = is_gemma4 || header.get("tokenizer.ggml.add_bos_token")?.unwrap_or(pre.is_none() || like_llama3);
    let closing =
        eos.filter(|_| header.value("tokenizer.ggml.add_eos_token") == Some(&crate::source::Value::Bool(true)));
    let roles = Roles { bos, eos, adds_bos, closing, ends }.settle(&mut entries);
    restore_phi3_strips(header.get("general.name")?.unwrap_or_default(), &mut entries);

    let alphabet = if pre.is_some() { Alphabet::Bytes } else { Alphabet::Characters };
    let vocabulary = Vocabulary::new(&entries, alphabet);
    let corrupt = |cause| Error::corrupt(path, cause);
    let by_merges = || {
        let merges = header.require::<&[String]>("tokenizer.ggml.merges")?;
        Ok::<_, Error>(Ranks::from_merges(
            &vocabulary,
            merges.iter().map(|merge| merge.split_once(' ').unwrap_or_default()),
        ))
    };
    let (steps, ranks, unknown) = if let Some(pre) = pre {
        let steps = pre.expressions.iter().map(|expression| Splitter::new(expression, true).map(Step::Split));
        (steps.collect::<Result<_, _>>().map_err(corrupt)?, by_merges()?, Unknown::default())
    } else if is_gemma4 {
        (vec![Step::MarkSpaces], by_merges()?, Unknown { id: unknown, fuse: true })
    } else {
        let prefix = header.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        let steps = [Step::MarkSpaces].into_iter().chain(prefix.then_some(Step::Prefix(SPACE_MARK, When::Always)));
        let scores = per_token::<f32>(header, "tokenizer.ggml.scores", entries.len())?;
        let scores = (0..entries.len()).map(|id| scores.map_or(0.0, |scores| scores[id]));
        (steps.collect(), Ranks::from_scores(scores), Unknown { id: unknown, fuse: true })
    };
    let model = Model::Bpe(Bpe::new(&entries, &vocabulary, alphabet, ranks, unknown, like_llama3));
    Ok((Tokenizer::new(&entries, vocabulary, roles, steps, model).map_err(corrupt)?, variables))
}

fn pre_tokenizer(header: &Metadata) -> Result<&'static pre::Pre> {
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
    let kind = |id: usize, spelling| match types.map_or(Kind::Byte, |types| Kind::numbered(types[id])) {
        Kind::Byte if spelled_byte(spelling).is_none() => Kind::Normal,
        kind => kind,
    };
    Ok(spellings.iter().enumerate().map(|(id, spelling)| Entry::new(spelling, kind(id, spelling))).collect())
}

/// A list that, if it is there, has one item for each token.
fn per_token<'a, T>(header: &'a Metadata, key: &str, tokens: usize) -> Result<Option<&'a [T]>>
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

/// Phi-3's turn markers swallow the white space after them. GGUF has no field for that, so it goes by the name.
fn restore_phi3_strips(name: &str, entries: &mut [Entry]) {
    if ["phi-3", "phi3"].iter().any(|family| name.to_lowercase().contains(family)) {
        for entry in entries.iter_mut().filter(|entry| !["<unk>", "<s>", "<|endoftext|>"].contains(&entry.spelling)) {
            entry.strips.after = |c| c.is_ascii() && c.is_whitespace();
        }
    }
}
