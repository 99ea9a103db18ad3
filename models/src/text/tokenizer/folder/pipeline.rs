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
        steps::{Step, When},
        vocabulary::{Alphabet, SPACE_MARK},
    },
};

/// Each step is a level of recursion. Real files have under ten.
const MOST_STAGES: usize = 64;

pub struct Pipeline {
    pub steps: Vec<Step>,
    pub alphabet: Alphabet,
}

/// Whether a step runs after words have been respelled in [`Alphabet::Bytes`].
pub fn respells_early<M>(file: &File<M>) -> bool {
    stages(&file.pre_tokenizer, "pretokenizers").iter().rev().skip(1).any(|stage| stage["type"] == "ByteLevel")
}

impl Pipeline {
    /// `respell` asks for words in the vocabulary's alphabet, as the library's models want them. An error names what
    /// is not supported.
    pub fn new<M>(file: &File<M>, respell: bool) -> Result<Self, String> {
        let normalizers = stages(&file.normalizer, "normalizers");
        let pre_tokenizers = stages(&file.pre_tokenizer, "pretokenizers");
        if normalizers.len() + pre_tokenizers.len() > MOST_STAGES {
            return Err(format!("more than {MOST_STAGES} normalizers and pre-tokenizers"));
        }
        let steps = normalizers.into_iter().map(normalizer).collect::<Result<_, _>>()?;
        let mut pipeline = Self { steps, alphabet: Alphabet::Characters };
        pre_tokenizers.into_iter().try_for_each(|stage| pipeline.pre_tokenizer(stage, respell))?;
        Ok(pipeline)
    }

    fn pre_tokenizer(&mut self, stage: &Value, respell: bool) -> Result<(), String> {
        let split = |expression: &str, keep_gaps| Splitter::new(expression, keep_gaps).map(Step::Split);
        let library =
            |stage: &Value| Deserialize::deserialize(stage).map(Step::PreTokenize).map_err(|_| unknown(stage));
        let on = |key: &str| stage[key] != false;
        let steps = &mut self.steps;
        match (stage["type"].as_str().unwrap_or_default(), stage["pattern"]["Regex"].as_str()) {
            ("ByteLevel", _) => {
                self.alphabet = Alphabet::Bytes;
                steps.extend(on("add_prefix_space").then_some(Step::Prefix(' ', When::Missing)));
                if on("use_regex") {
                    steps.push(split(BYTE_LEVEL, true)?);
                }
                if respell {
                    let alone = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
                    steps.push(library(&alone)?);
                }
            }
            ("Metaspace", _) if is_mark(&stage["replacement"]) => {
                steps.push(Step::MarkSpaces);
                if on("add_prefix_space") && stage["prepend_scheme"] != "never" {
                    let when = if stage["prepend_scheme"] == "first" { When::MissingAtStart } else { When::Missing };
                    steps.push(Step::Prefix(SPACE_MARK, when));
                }
                if on("split") {
                    steps.push(split("▁[^▁]*", true)?);
                }
            }
            ("Digits", _) => steps.push(split(if on("individual_digits") { r"\p{N}" } else { r"\p{N}+" }, true)?),
            ("Split", Some(expression)) => {
                // Compiled in any case: what needs backtracking must not reach the library, which may give up silently.
                let own = split(expression, stage["behavior"] == "Isolated")?;
                let fits =
                    stage["behavior"] == "Isolated" || (stage["behavior"] == "Removed" && stage["invert"] == true);
                steps.push(if fits { own } else { library(stage)? });
            }
            _ => steps.push(library(stage)?),
        }
        Ok(())
    }
}

fn normalizer(stage: &Value) -> Result<Step, String> {
    match stage["type"].as_str().unwrap_or_default() {
        "Prepend" if is_mark(&stage["prepend"]) => Ok(Step::Prefix(SPACE_MARK, When::Always)),
        "Replace" if stage["pattern"]["String"] == " " && is_mark(&stage["content"]) => Ok(Step::MarkSpaces),
        // By way of its wrapper, the library panics on a damaged table.
        "Precompiled" => match serde_json::from_str::<Precompiled>(&stage.to_string()) {
            Ok(table) => Ok(Step::Normalize(table.into())),
            Err(_) => Err(unknown(stage)),
        },
        _ => Deserialize::deserialize(stage).map(Step::Normalize).map_err(|_| unknown(stage)),
    }
}

fn is_mark(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.chars().eq([SPACE_MARK]))
}

fn unknown(stage: &Value) -> String {
    format!("a tokenizer step of type {}", quoted(stage["type"].as_str().unwrap_or_default()))
}
