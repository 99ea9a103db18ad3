//! Turns the normalizer and pre-tokenizer of `tokenizer.json` into steps.

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::normalizers::Precompiled;

use super::file::{File, stages};
use crate::{
    error::quoted,
    text::tokenizer::{
        pre::BYTE_LEVEL,
        split::Splitter,
        steps::{PrependScheme, Step},
        vocabulary::{Alphabet, SPACE_MARK},
    },
};

/// Each step adds a level of recursion to encoding, so this bounds the stack. Real files have under ten.
const MAX_STAGES: usize = 64;

pub struct Pipeline {
    pub steps: Vec<Step>,
    pub alphabet: Alphabet,
}

/// Whether another pre-tokenizer follows `ByteLevel`, and so has to see words in [`Alphabet::Bytes`]. Tallow's own BPE
/// takes words as raw bytes, so such a file needs the library's model.
pub fn has_step_after_byte_level<M>(file: &File<M>) -> bool {
    stages(&file.pre_tokenizer, "pretokenizers").iter().rev().skip(1).any(|stage| stage["type"] == "ByteLevel")
}

impl Pipeline {
    /// With `map_bytes`, a `ByteLevel` stage maps words to the vocabulary's alphabet, for the library's models.
    /// An error is a phrase that names what is not supported.
    pub fn new<M>(file: &File<M>, map_bytes: bool) -> Result<Self, String> {
        let normalizers = stages(&file.normalizer, "normalizers");
        let pre_tokenizers = stages(&file.pre_tokenizer, "pretokenizers");
        if normalizers.len() + pre_tokenizers.len() > MAX_STAGES {
            return Err(format!("more than {MAX_STAGES} normalizers and pre-tokenizers"));
        }
        let steps = normalizers.into_iter().map(normalizer).collect::<Result<_, _>>()?;
        let mut pipeline = Self { steps, alphabet: Alphabet::Characters };
        for stage in pre_tokenizers {
            pipeline.pre_tokenizer(stage, map_bytes)?;
        }
        Ok(pipeline)
    }

    fn pre_tokenizer(&mut self, stage: &Value, map_bytes: bool) -> Result<(), String> {
        let split = |expression: &str, keep_gaps| Splitter::new(expression, keep_gaps).map(Step::Split);
        let library =
            |stage: &Value| Deserialize::deserialize(stage).map(Step::PreTokenize).map_err(|_| unsupported_step(stage));
        // A flag that is absent counts as on.
        let is_on = |key: &str| stage[key] != false;
        let steps = &mut self.steps;
        match (stage["type"].as_str().unwrap_or_default(), stage["pattern"]["Regex"].as_str()) {
            ("ByteLevel", _) => {
                self.alphabet = Alphabet::Bytes;
                if is_on("add_prefix_space") {
                    steps.push(Step::Prefix(' ', PrependScheme::Missing));
                }
                if is_on("use_regex") {
                    steps.push(split(BYTE_LEVEL, true)?);
                }
                if map_bytes {
                    let mapping_only = json!({
                        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
                    });
                    steps.push(library(&mapping_only)?);
                }
            }
            ("Metaspace", _) if is_space_mark(&stage["replacement"]) => {
                steps.push(Step::MarkSpaces);
                if is_on("add_prefix_space") && stage["prepend_scheme"] != "never" {
                    let scheme = if stage["prepend_scheme"] == "first" {
                        PrependScheme::MissingAtStart
                    } else {
                        PrependScheme::Missing
                    };
                    steps.push(Step::Prefix(SPACE_MARK, scheme));
                }
                if is_on("split") {
                    steps.push(split("▁[^▁]*", true)?);
                }
            }
            ("Digits", _) => steps.push(split(if is_on("individual_digits") { r"\p{N}" } else { r"\p{N}+" }, true)?),
            ("Split", Some(expression)) => {
                let is_isolated = stage["behavior"] == "Isolated";
                let keeps_only_matches = stage["behavior"] == "Removed" && stage["invert"] == true;
                // The expression is compiled even if the library will run it. That rejects one that needs backtracking,
                // on which the library may give up silently.
                let splitter = split(expression, is_isolated)?;
                steps.push(if is_isolated || keeps_only_matches { splitter } else { library(stage)? });
            }
            _ => steps.push(library(stage)?),
        }
        Ok(())
    }
}

fn normalizer(stage: &Value) -> Result<Step, String> {
    match stage["type"].as_str().unwrap_or_default() {
        "Prepend" if is_space_mark(&stage["prepend"]) => Ok(Step::Prefix(SPACE_MARK, PrependScheme::Always)),
        "Replace" if stage["pattern"]["String"] == " " && is_space_mark(&stage["content"]) => Ok(Step::MarkSpaces),
        // Deserializing a damaged table through `NormalizerWrapper` panics, so this goes around the wrapper.
        "Precompiled" => match serde_json::from_str::<Precompiled>(&stage.to_string()) {
            Ok(table) => Ok(Step::Normalize(table.into())),
            Err(_) => Err(unsupported_step(stage)),
        },
        _ => Deserialize::deserialize(stage).map(Step::Normalize).map_err(|_| unsupported_step(stage)),
    }
}

fn is_space_mark(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.chars().eq([SPACE_MARK]))
}

fn unsupported_step(stage: &Value) -> String {
    format!("a tokenizer step of type {}", quoted(stage["type"].as_str().unwrap_or_default()))
}
