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
    Model, SpecialTokens, TokenVariable, Tokenizer,
    bpe::{Bpe, Ranks, Unknown},
    vocabulary::{Entry, Kind, Strips, Vocabulary, spelled_byte},
};
use crate::{
    error::{Error, Result},
    source::{read_json, read_text},
};

const WAY_OUT: &str = "Use a GGUF file of the model.";
/// How far the ids may outrun the number of tokens before the file counts as damaged.
const MAX_UNUSED_IDS: usize = 1 << 16;

/// What the files beside `tokenizer.json` say.
pub struct Settings {
    /// `tokenizer_config.json`, with its gaps filled from `special_tokens_map.json`.
    pub tokenizer: Value,
    /// `generation_config.json` and `config.json`.
    model_configs: [Value; 2],
}

/// The object in a JSON file, or an empty one if the file does not exist.
pub fn optional_json(path: &Path) -> Result<Map<String, Value>> {
    if path.exists() { read_json(path) } else { Ok(Map::new()) }
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |name| optional_json(&folder.join(name));
        let mut tokenizer = read("special_tokens_map.json")?;
        tokenizer.extend(read("tokenizer_config.json")?.into_iter().filter(|(_, value)| !value.is_null()));
        let model_configs = [read("generation_config.json")?.into(), read("config.json")?.into()];
        Ok(Self { tokenizer: tokenizer.into(), model_configs })
    }

    /// The template variables that spell special tokens.
    pub fn variables(&self) -> Vec<TokenVariable> {
        let mut variables = Vec::new();
        for name in self.tokenizer.as_object().into_iter().flat_map(Map::keys) {
            if name.ends_with("_token")
                && let Some(spelling) = self.spelling(name)
            {
                variables.push(TokenVariable { name: name.clone(), spelling: spelling.to_owned() });
            }
        }
        variables
    }

    /// The spelling of a special token such as `bos_token`, which is a string, or an object with a `content`.
    pub(super) fn spelling(&self, name: &str) -> Option<&str> {
        self.tokenizer[name].as_str().or(self.tokenizer[name]["content"].as_str())
    }

    /// Every id that the model's configs give under `key`, alone or in a list.
    pub(super) fn ids(&self, key: &str) -> impl Iterator<Item = u32> {
        let values = self.model_configs.iter().flat_map(move |config| [&config[key], &config["text_config"][key]]);
        let values = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        values.filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// The tokens in `added_tokens_decoder`. Malformed ones are skipped.
    fn added_tokens(&self) -> Vec<AddedToken> {
        let mut tokens = Vec::new();
        for (id, token) in self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten() {
            if let Ok(id) = id.parse()
                && let Ok(token) = AddedToken::deserialize(token)
            {
                tokens.push(AddedToken { id, ..token });
            }
        }
        tokens
    }

    fn special_tokens(&self, entries: &[Entry], post_processor: &Value) -> SpecialTokens {
        let find = |spelling: &str| Some(entries.iter().position(|entry| entry.spelling == spelling)? as u32);
        let named = |name| self.spelling(name).and_then(find);
        // A `TemplateProcessing` stage lists under `single` what it puts around one sequence. The stages of BERT and
        // RoBERTa name those tokens `cls` and `sep`.
        let processors = stages(post_processor, "processors");
        let special_token = |piece: &Value| find(piece["SpecialToken"]["id"].as_str()?);
        let named_in = |stage: &Value, name: &str| find(stage[name][0].as_str()?);
        let opening = processors.iter().find_map(|stage| special_token(&stage["single"][0]).or(named_in(stage, "cls")));
        let last_piece = |stage: &Value| special_token(stage["single"].as_array()?.last()?);
        let closing = processors.iter().find_map(|stage| last_piece(stage).or(named_in(stage, "sep")));
        SpecialTokens {
            infill: Default::default(),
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
        return Err(Error::NotFound(format!("{} has no tokenizer.json or tekken.json. {way_out}", folder.display())));
    }
    let text = read_text(path)?;
    match serde_json::from_str::<File<BpeModel>>(&text) {
        Ok(file) if has_word_affixes(&file.model) => {
            Err(Error::unsupported(path, "byte-pair encoding with word prefixes or suffixes", WAY_OUT))
        }
        Ok(file) if !pipeline::has_step_after_byte_level(&file) => read_bpe(path, &file, settings),
        _ => {
            // If the file is not JSON at all, `read_json` has the clearer error message.
            read_json::<IgnoredAny>(path)?;
            let file = serde_json::from_str(&text).map_err(|cause| Error::corrupt(path, cause))?;
            read_library_model(path, file, settings)
        }
    }
}

fn has_word_affixes(model: &BpeModel) -> bool {
    let is_set = |affix: &Option<String>| affix.as_ref().is_some_and(|affix| !affix.is_empty());
    is_set(&model.continuing_subword_prefix) || is_set(&model.end_of_word_suffix)
}

/// Reads a tokenizer that Tallow's own BPE can run.
fn read_bpe(path: &Path, file: &File<BpeModel>, settings: &Settings) -> Result<Tokenizer> {
    let Pipeline { steps, alphabet } =
        Pipeline::new(file, false).map_err(|what| Error::unsupported(path, what, WAY_OUT))?;
    let model = &file.model;
    let configured = settings.added_tokens();
    let tokens = model.vocab.iter().map(|(spelling, id)| (&*spelling.0, *id));
    let mut entries = entries(path, tokens, [&configured, &file.added_tokens], model.byte_fallback == Some(true))?;
    let special_tokens = settings.special_tokens(&entries, &file.post_processor).reconcile(&mut entries);
    let vocabulary = Vocabulary::new(&entries, alphabet);
    let ranks = Ranks::from_merges(&vocabulary, model.merges.iter().map(file::Merge::halves));
    let id_of = |wanted: &str| model.vocab.iter().find(|(spelling, _)| spelling.0 == wanted).map(|&(_, id)| id);
    let unknown = Unknown { id: model.unk_token.as_deref().and_then(id_of), fuse: model.fuse_unk == Some(true) };
    let bpe = Bpe::new(&entries, &vocabulary, alphabet, ranks, unknown, model.ignore_merges == Some(true));
    Tokenizer::new(&entries, vocabulary, special_tokens, steps, Model::Bpe(bpe))
        .map_err(|cause| Error::corrupt(path, cause))
}

/// Reads a tokenizer whose model the `tokenizers` crate runs.
fn read_library_model(path: &Path, file: File<ModelWrapper>, settings: &Settings) -> Result<Tokenizer> {
    let Pipeline { steps, alphabet } =
        Pipeline::new(&file, true).map_err(|what| Error::unsupported(path, what, WAY_OUT))?;
    // No vocabulary has this noncharacter, so a model without an unknown token fails here, and not on a prompt.
    file.model.tokenize("\u{10ffff}").map_err(|cause| Error::corrupt(path, cause))?;
    let vocab = file.model.get_vocab();
    let configured = settings.added_tokens();
    let tokens = vocab.iter().map(|(spelling, id)| (spelling.as_str(), *id));
    let mut entries = entries(path, tokens, [&configured, &file.added_tokens], true)?;
    let special_tokens = settings.special_tokens(&entries, &file.post_processor).reconcile(&mut entries);
    let vocabulary = Vocabulary::new(&entries, alphabet);
    let model = Model::Library(Box::new(file.model));
    Tokenizer::new(&entries, vocabulary, special_tokens, steps, model).map_err(|cause| Error::corrupt(path, cause))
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
        let stripped = |is_on: bool| if is_on { char::is_whitespace } else { |_| false };
        let strips = Strips { before: stripped(token.lstrip), after: stripped(token.rstrip) };
        (token.id, Entry { spelling: &token.content, kind, strips })
    });
    let mut entries = Vec::with_capacity(count);
    for (id, entry) in tokens.chain(added) {
        let id = id as usize;
        if id >= count + MAX_UNUSED_IDS {
            return Err(Error::corrupt(path, format_args!("it has {count} tokens, but one has the id {id}")));
        }
        entries.resize(entries.len().max(id + 1), Entry::new("", Kind::Unused));
        entries[id] = entry;
    }
    if entries.is_empty() { Err(Error::corrupt(path, "its vocabulary is empty")) } else { Ok(entries) }
}
