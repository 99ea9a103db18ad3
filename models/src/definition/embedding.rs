//! Whether a model gives vectors in place of text, and how it makes one of many tokens'.

use serde_json::Value as Json;

use crate::arch;
use crate::blocks::{Config, Name};
use crate::error::{Result, quoted};
use crate::source::{Source, Tensors, read_json};

/// Which tokens' outputs make an input's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Pooling {
    First,
    Mean,
    Last,
}

/// What an embedding or reranking model does with an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedding {
    /// How it pools.
    pub pooling: Pooling,
    /// Whether each token sees all the others, and not only those before.
    pub bidirectional: bool,
    /// Whether it gives one score for a query and a document.
    pub ranks: bool,
    /// The most tokens that sentence-transformers would give it.
    pub longest: Option<usize>,
}

impl Embedding {
    /// None for a model that generates. A bare decoder's `tensors` are renamed to a whole model's.
    pub(super) fn read(source: &Source, config: Config, tensors: &mut Tensors) -> Result<Option<Embedding>> {
        let bidirectional = arch::is_encoder(config.architecture);
        let (named, longest) = match source.folder().filter(|folder| folder.join("modules.json").exists()) {
            Some(folder) => {
                let lengths = folder.join("sentence_bert_config.json");
                let lengths: Json = if lengths.exists() { read_json(&lengths)? } else { Json::Null };
                (Some(modules(config, folder)?), lengths["max_seq_length"].as_u64().map(|len| len as usize))
            }
            None => match config.get::<usize>(Name("pooling_type", ""))? {
                None | Some(0) => (None, None),
                Some(1) => (Some(Pooling::Mean), None),
                Some(3) => (Some(Pooling::Last), None),
                Some(2 | 4) if bidirectional => (Some(Pooling::First), None),
                Some(other) => {
                    return Err(config.unsupported(format_args!("pooling type {other}"), "Use another model."));
                }
            },
        };
        let Some(pooling) = named.or(bidirectional.then_some(Pooling::Mean)) else { return Ok(None) };
        if !config.is_gguf {
            *tensors = std::mem::take(tensors).renamed(|name| match bidirectional {
                true => name.trim_start_matches("bert.").to_owned(),
                false if ["model.", "transformer.", "lm_head."].iter().any(|start| name.starts_with(start)) => {
                    name.to_owned()
                }
                false => format!("model.{name}"),
            });
        }
        let ranks = [arch::CLASSIFIER.0, arch::CLASSIFIER.1]
            .iter()
            .any(|name| tensors.get(&format!("{name}.weight")).is_some());
        Ok(Some(Embedding { pooling: if ranks { Pooling::First } else { pooling }, bidirectional, ranks, longest }))
    }
}

/// The pooling in sentence-transformers' list of modules.
fn modules(config: Config, folder: &std::path::Path) -> Result<Pooling> {
    let refuse = |what: &str| config.unsupported(what, "It runs a transformer, then CLS, mean or last-token pooling.");
    let modules: Vec<Json> = read_json(&folder.join("modules.json"))?;
    let mut kinds = modules.iter().map(|module| module["type"].as_str().and_then(|kind| kind.rsplit('.').next()));
    if let Some(other) = kinds.find(|kind| !matches!(kind, Some("Transformer" | "Pooling" | "Normalize"))) {
        return Err(refuse(&format!("the module {}", quoted(other.unwrap_or_default()))));
    } else if modules.len() < 2 {
        return Ok(Pooling::First);
    }
    let settings: serde_json::Map<String, Json> = read_json(&folder.join("1_Pooling/config.json"))?;
    let flagged =
        settings.iter().filter(|(_, on)| **on == true).filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    match Vec::from_iter(flagged.chain(settings.get("pooling_mode").and_then(Json::as_str)))[..] {
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["lasttoken"] => Ok(Pooling::Last),
        ref others => Err(refuse(&format!("the pooling {}", quoted(&others.join(" and "))))),
    }
}
