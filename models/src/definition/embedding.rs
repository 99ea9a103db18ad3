//! Whether a model gives embeddings in place of text, and how it pools its tokens' outputs into one vector.

use std::path::Path;

use serde_json::Value as Json;

use crate::arch;
use crate::blocks::{Config, Name};
use crate::error::{Result, quoted};
use crate::source::{Source, Tensors, read_json};

/// Which tokens' outputs make the embedding of an input.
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
    /// sentence-transformers' `max_seq_length`: the most tokens that it would give the model.
    pub longest: Option<usize>,
}

impl Embedding {
    /// It returns None for a model that generates. An embedding model's `tensors` are renamed to what its architecture
    /// expects.
    pub(super) fn read(source: &Source, config: Config, tensors: &mut Tensors) -> Result<Option<Embedding>> {
        let bidirectional = arch::is_encoder(config.architecture);
        let mut longest = None;
        let declared_pooling = match source.folder() {
            Some(folder) if folder.join("modules.json").exists() => {
                longest = max_seq_length(folder)?;
                Some(pooling_from_modules(config, folder)?)
            }
            _ => pooling_from_gguf(config, bidirectional)?,
        };
        let pooling = match source.overrides.pooling.or(declared_pooling) {
            Some(pooling) => pooling,
            None if bidirectional => Pooling::Mean,
            None => return Ok(None),
        };
        if !config.is_gguf {
            *tensors = std::mem::take(tensors).renamed(|name| expected_name(name, bidirectional));
        }
        let has_weight = |module: &str| tensors.get(&format!("{module}.weight")).is_some();
        let ranks = has_weight(arch::CLASSIFIER.gguf()) || has_weight(arch::CLASSIFIER.transformers());
        let pooling = if ranks { Pooling::First } else { pooling };
        Ok(Some(Embedding { pooling, bidirectional, ranks, longest }))
    }
}

/// An encoder's tensors are looked up as those of the bare model, and a decoder's as those of the model with its head.
/// A checkpoint may be saved either way.
fn expected_name(name: &str, is_encoder: bool) -> String {
    if is_encoder {
        return name.trim_start_matches("bert.").to_owned();
    }
    let has_prefix = ["model.", "transformer.", "lm_head."].iter().any(|prefix| name.starts_with(prefix));
    if has_prefix { name.to_owned() } else { format!("model.{name}") }
}

fn max_seq_length(folder: &Path) -> Result<Option<usize>> {
    let path = folder.join("sentence_bert_config.json");
    if !path.exists() {
        return Ok(None);
    }
    let settings: Json = read_json(&path)?;
    Ok(settings["max_seq_length"].as_u64().map(|len| len as usize))
}

/// The numbers are those of `llama_pooling_type`: none, mean, CLS, last and rank.
fn pooling_from_gguf(config: Config, bidirectional: bool) -> Result<Option<Pooling>> {
    match config.get::<usize>(Name::gguf_only("pooling_type"))? {
        None | Some(0) => Ok(None),
        Some(1) => Ok(Some(Pooling::Mean)),
        Some(3) => Ok(Some(Pooling::Last)),
        Some(2 | 4) if bidirectional => Ok(Some(Pooling::First)),
        Some(other) => Err(config.unsupported(format_args!("pooling type {other}"), "Use another model.")),
    }
}

/// The pooling in sentence-transformers' list of modules.
fn pooling_from_modules(config: Config, folder: &Path) -> Result<Pooling> {
    let refuse = |what: &str| config.unsupported(what, "It runs a transformer, then CLS, mean or last-token pooling.");
    let modules: Vec<Json> = read_json(&folder.join("modules.json"))?;
    for module in &modules {
        let class = module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or_default();
        if !matches!(class, "Transformer" | "Pooling" | "Normalize") {
            return Err(refuse(&format!("the module {}", quoted(class))));
        }
    }
    if modules.len() < 2 {
        return Ok(Pooling::First);
    }
    let settings: serde_json::Map<String, Json> = read_json(&folder.join("1_Pooling/config.json"))?;
    // The settings have either a flag for each mode, or the name of one mode.
    let mut modes = Vec::new();
    for (key, value) in &settings {
        if *value == true
            && let Some(mode) = key.strip_prefix("pooling_mode_")
        {
            modes.push(mode);
        }
    }
    modes.extend(settings.get("pooling_mode").and_then(Json::as_str));
    match modes[..] {
        ["cls" | "cls_token"] => Ok(Pooling::First),
        ["mean" | "mean_tokens"] => Ok(Pooling::Mean),
        ["lasttoken"] => Ok(Pooling::Last),
        ref others => Err(refuse(&format!("the pooling {}", quoted(&others.join(" and "))))),
    }
}
