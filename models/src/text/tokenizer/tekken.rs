//! Mistral's `tekken.json`. Its control tokens have the first ids. The others follow by their rank, and merge as
//! tiktoken's do.

use std::path::Path;

use serde::Deserialize;

use super::gguf::{self, GgufTokenizer};
use super::split::Splitter;
use super::steps::Step;
use super::tiktoken::{byte_level_header, derive_merges, spelling_of};
use super::vocabulary::Kind;
use crate::error::{Error, Result};
use crate::source::{Metadata, Value, read_json};
use crate::text::built_in_template;

/// The control tokens of the first files, which list none.
const FIRST_CONTROLS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] \
                              [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] \
                              [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

/// Published files have 1,000.
const MAX_CONTROLS: usize = 1 << 16;

#[derive(Deserialize)]
struct File {
    config: Config,
    vocab: Vec<Token>,
    special_tokens: Option<Vec<Control>>,
}

#[derive(Deserialize)]
struct Config {
    pattern: String,
    /// It counts the control tokens. The file may list more tokens than the model has.
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: Option<String>,
}

#[derive(Deserialize)]
struct Token {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct Control {
    rank: usize,
    token_str: String,
}

pub struct Tekken {
    /// The metadata that a GGUF file of the model would have.
    pub header: Metadata,
    pattern: String,
    /// Mistral renders chats in code, so a folder may have no template. This is the one for the file's version.
    pub template: Option<String>,
}

impl Tekken {
    /// None if the folder has no `tekken.json`, or has a `tokenizer.json` too.
    pub fn read(folder: &Path) -> Result<Option<Tekken>> {
        let path = folder.join("tekken.json");
        if folder.join("tokenizer.json").exists() || !path.exists() {
            return Ok(None);
        }
        let File { config, vocab, special_tokens } = read_json(&path)?;
        let controls = config.default_num_special_tokens;
        if controls > config.default_vocab_size.min(MAX_CONTROLS) {
            return Err(Error::corrupt(&path, format_args!("it cannot have {controls} control tokens")));
        }
        let mut ordinary = Vec::new();
        for (rank, token) in vocab.iter().enumerate().take(config.default_vocab_size - controls) {
            let spelling = spelling_of(&token.token_bytes).filter(|_| token.rank == rank);
            ordinary
                .push(spelling.ok_or_else(|| Error::corrupt(&path, format_args!("it has no token of rank {rank}")))?);
        }
        let merges = derive_merges(&ordinary);

        let mut tokens = control_spellings(controls, special_tokens);
        let id_of = |wanted: &str| tokens.iter().position(|token| token == wanted).map_or(Value::Null, Value::from);
        let settings =
            [("bos_token_id", id_of("<s>")), ("eos_token_id", id_of("</s>")), ("add_bos_token", Value::Bool(true))];
        let mut kinds = vec![Kind::Control; controls];
        kinds.resize(controls + ordinary.len(), Kind::Normal);
        tokens.extend(ordinary);
        let header = byte_level_header(&path, "tekken", tokens, kinds, merges, settings);
        let is_v3 = config.version.as_deref() == Some("v3");
        let template = built_in_template(if is_v3 { "mistral-v3-tekken" } else { "mistral-v7-tekken" });
        Ok(Some(Tekken { header, pattern: config.pattern, template }))
    }

    /// It splits words by the file's own expression, which llama.cpp's only approximates.
    pub fn tokenizer(&self) -> Result<GgufTokenizer> {
        let unsupported = |what| Error::unsupported(self.header.path(), what, "Use a GGUF file of the model.");
        let mut read = gguf::read(&self.header)?;
        read.tokenizer.steps = vec![Step::Split(Splitter::new(&self.pattern, true).map_err(unsupported)?)];
        Ok(read)
    }
}

fn control_spellings(count: usize, listed: Option<Vec<Control>>) -> Vec<String> {
    let first_controls = FIRST_CONTROLS.split(' ').enumerate();
    let listed =
        listed.unwrap_or_else(|| first_controls.map(|(rank, text)| Control { rank, token_str: text.into() }).collect());
    let mut spellings = Vec::from_iter((0..count).map(|id| format!("<SPECIAL_{id}>")));
    for control in listed.into_iter().filter(|control| control.rank < count) {
        spellings[control.rank] = control.token_str;
    }
    spellings
}
