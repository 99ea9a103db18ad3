//! Reads the tokenizer in a transformers folder.

pub mod file;
mod pipeline;

use std::path::Path;

use file::{AddedToken, BpeModel, File, stages};
use pipeline::Pipeline;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};
use tokenizers::{Model as _, ModelWrapper};

use super::{
    Model, Roles, Tokenizer,
    bpe::{Bpe, Ranks, Unknown},
    vocabulary::{Entry, Kind, Strips, Vocabulary, spelled_byte},
};
use crate::{
    error::{Error, Result},
    source::{read_json, read_text},
};

const WAY_OUT: &str = "Use a GGUF file of the model.";
/// How far the ids may outrun the number of tokens before the file counts as damaged.
const MOST_UNUSED: usize = 1 << 16;

/// What the files beside `tokenizer.json` say.
pub struct Settings {
    /// `tokenizer_config.json`, with its gaps filled from `special_tokens_map.json`.
    pub tokenizer: Value,
    /// `generation_config.json` and `config.json`.
    models: [Value; 2],
}

/// The object in a JSON file that need not exist.
pub fn optional_json(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |name| optional_json(&folder.join(name));
        let mut tokenizer = read("special_tokens_map.json")?;
        tokenizer.extend(read("tokenizer_config.json")?.into_iter().filter(|(_, value)| !value.is_null()));
        let models = [read("generation_config.json")?.into(), read("config.json")?.into()];
        Ok(Self { tokenizer: tokenizer.into(), models })
    }

    /// The template variables that spell special tokens.
    pub fn variables(&self) -> Vec<(String, String)> {
        let names = self.tokenizer.as_object().into_iter().flat_map(Map::keys).filter(|name| name.ends_with("_token"));
        names.filter_map(|name| Some((name.clone(), self.spelling(name)?.to_owned()))).collect()
    }

    pub(super) fn spelling(&self, name: &str) -> Option<&str> {
        self.tokenizer[name].as_str().or(self.tokenizer[name]["content"].as_str())
    }

    /// Every id that the model's configs give under `key`, alone or in a list.
    pub(super) fn ids(&self, key: &str) -> impl Iterator<Item = u32> {
        let values = self.models.iter().flat_map(move |config| [&config[key], &config["text_config"][key]]);
        let values = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        values.filter_map(|id| id.as_u64()?.try_into().ok())
    }

    fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let tokens = self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
        tokens
            .filter_map(|(id, token)| Some(AddedToken { id: id.parse().ok()?, ..AddedToken::deserialize(token).ok()? }))
    }

    fn roles(&self, entries: &[Entry], post_processor: &Value) -> Roles {
        let find = |spelling: &str| Some(entries.iter().position(|entry| entry.spelling == spelling)? as u32);
        let named = |name| self.spelling(name).and_then(find);
        let opening = stages(post_processor, "processors")
            .into_iter()
            .find_map(|stage| find(stage["single"][0]["SpecialToken"]["id"].as_str()?));
        let closing = stages(post_processor, "processors")
            .into_iter()
            .find_map(|stage| find(stage["single"].as_array()?.last()?["SpecialToken"]["id"].as_str()?));
        Roles {
            closing,
            bos: opening.or(named("bos_token")).or(self.ids("bos_token_id").next()),
            eos: named("eos_token").or(self.ids("eos_token_id").next()),
            adds_bos: opening.is_some() || self.tokenizer["add_bos_token"] == true,
            ends: self.ids("eos_token_id").collect(),
        }
    }
}

pub fn read(folder: &Path, settings: &Settings) -> Result<Tokenizer> {
    let path = &folder.join("tokenizer.json");
    if !path.exists() {
        let way_out = "Save its tokenizer again with transformers' save_pretrained, or use a GGUF file of the model.";
        return Err(Error::NotFound(format!("{} has no tokenizer.json. {way_out}", folder.display())));
    }
    let text = read_text(path)?;
    match serde_json::from_str::<File<BpeModel>>(&text) {
        Ok(file)
            if [&file.model.continuing_subword_prefix, &file.model.end_of_word_suffix]
                .into_iter()
                .flatten()
                .any(|affix| !affix.is_empty()) =>
        {
            Err(Error::unsupported(path, "byte-pair encoding with word prefixes or suffixes", WAY_OUT))
        }
        Ok(file) if !pipeline::respells_early(&file) => read_bpe(path, &file, settings),
        _ => {
            // A file that is not JSON at all gets the more telling message.
            read_json::<IgnoredAny>(path)?;
            let file = serde_json::from_str(&text).map_err(|cause| Error::corrupt(path, cause))?;
            read_other(path, file, settings)
        }
    }
}

fn read_bpe(path: &Path, file: &File<BpeModel>, settings: &Settings) -> Result<Tokenizer> {
    let Pipeline { steps, alphabet } =
        Pipeline::new(file, false).map_err(|what| Error::unsupported(path, what, WAY_OUT))?;
    let model = &file.model;
    let configured: Vec<_> = settings.added_tokens().collect();
    let tokens = model.vocab.iter().map(|(spelling, id)| (&*spelling.0, *id));
    let mut entries = entries(path, tokens, [&configured, &file.added_tokens], model.byte_fallback == Some(true))?;
    let roles = settings.roles(&entries, &file.post_processor).settle(&mut entries);
    let vocabulary = Vocabulary::new(&entries, alphabet);
    let ranks = Ranks::from_merges(&vocabulary, model.merges.iter().map(file::Merge::halves));
    let unknown = model.unk_token.as_ref().and_then(|unknown| model.vocab.iter().find(|token| token.0.0 == *unknown));
    let unknown = Unknown { id: unknown.map(|token| token.1), fuse: model.fuse_unk == Some(true) };
    let bpe = Bpe::new(&entries, &vocabulary, alphabet, ranks, unknown, model.ignore_merges == Some(true));
    Tokenizer::new(&entries, vocabulary, roles, steps, Model::Bpe(bpe)).map_err(|cause| Error::corrupt(path, cause))
}

fn read_other(path: &Path, file: File<ModelWrapper>, settings: &Settings) -> Result<Tokenizer> {
    let Pipeline { steps, alphabet } =
        Pipeline::new(&file, true).map_err(|what| Error::unsupported(path, what, WAY_OUT))?;
    // No vocabulary has this noncharacter, so a model that cannot spell what it does not know fails here.
    file.model.tokenize("\u{10ffff}").map_err(|cause| Error::corrupt(path, cause))?;
    let (vocab, configured) = (file.model.get_vocab(), settings.added_tokens().collect::<Vec<_>>());
    let tokens = vocab.iter().map(|(spelling, id)| (spelling.as_str(), *id));
    let mut entries = entries(path, tokens, [&configured, &file.added_tokens], true)?;
    let roles = settings.roles(&entries, &file.post_processor).settle(&mut entries);
    let (vocabulary, model) = (Vocabulary::new(&entries, alphabet), Model::Library(Box::new(file.model)));
    Tokenizer::new(&entries, vocabulary, roles, steps, model).map_err(|cause| Error::corrupt(path, cause))
}

/// Puts tokens in order of id. Where two claim an id, the later one wins.
fn entries<'a>(
    path: &Path,
    tokens: impl ExactSizeIterator<Item = (&'a str, u32)>,
    added: [&'a [AddedToken]; 2],
    byte_fallback: bool,
) -> Result<Vec<Entry<'a>>> {
    let count = tokens.len() + added[0].len() + added[1].len();
    let tokens = tokens.map(|(spelling, id)| {
        let is_byte = byte_fallback && spelled_byte(spelling).is_some();
        (id, Entry::new(spelling, if is_byte { Kind::Byte } else { Kind::Normal }))
    });
    let added = added.into_iter().flatten().map(|token| {
        let kind = if token.special { Kind::Control } else { Kind::Added };
        let [before, after] = [token.lstrip, token.rstrip].map(|on| if on { char::is_whitespace } else { |_| false });
        (token.id, Entry { spelling: &token.content, kind, strips: Strips { before, after } })
    });
    let mut entries = Vec::with_capacity(count);
    for (id, entry) in tokens.chain(added) {
        let id = id as usize;
        if id >= count + MOST_UNUSED {
            return Err(Error::corrupt(path, format_args!("it has {count} tokens, but one has the id {id}")));
        }
        entries.resize(entries.len().max(id + 1), Entry::new("", Kind::Unused));
        entries[id] = entry;
    }
    if entries.is_empty() { Err(Error::corrupt(path, "its vocabulary is empty")) } else { Ok(entries) }
}
