//! Whether a model gives embeddings in place of text, and how it pools its tokens' outputs into one vector.

use std::path::Path;

use serde_json::Value as Json;

use crate::arch::{self, bert};
use crate::blocks::pooling::{CLASSIFIER, DENSE};
use crate::blocks::{Builder, Config, HIDDEN_SIZE, Name};
use crate::error::{Result, quoted};
use crate::source::{Source, Tensors, Value, read_json, safetensors};

const POOLING: Name = Name::gguf_only("pooling_type");
/// Tallow's own key for [`Embedding::longest`].
const LONGEST: Name = Name::gguf_only("max_sequence_length");

// The values of `llama_pooling_type`.
const MEAN: usize = 1;
const FIRST: usize = 2;
const LAST: usize = 3;
const RANK: usize = 4;

/// Which tokens' outputs make the embedding of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Pooling {
    First,
    Mean,
    Last,
}

/// How a reranking model takes a query and a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pair {
    /// BERT's way: a separator follows each, and the document has the second token type.
    Segments,
    /// RoBERTa's way: two separators stand between them.
    TwoSeparators,
    /// Qwen3-Reranker's way: a chat asks whether the document fits, and the score is the probability of "yes" against "no".
    Question,
}

/// What an embedding or reranking model does with an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Embedding {
    /// How it pools.
    pub pooling: Pooling,
    /// Whether each token sees all the others, and not only those before.
    pub bidirectional: bool,
    /// Set if it gives one score for a query and a document.
    pub ranks: Option<Pair>,
    /// sentence-transformers' `max_seq_length`: the most tokens that it would give the model.
    pub longest: Option<usize>,
}

impl Embedding {
    /// That of a decoder which is asked whether a document fits.
    pub const QUESTION: Embedding =
        Embedding { pooling: Pooling::Last, bidirectional: false, ranks: Some(Pair::Question), longest: None };

    /// It returns None for a model that generates. An embedding model's `tensors` are renamed to what its architecture
    /// expects, and get those of its `Dense` modules.
    pub(super) fn read(source: &Source, config: Config, tensors: &mut Tensors) -> Result<Option<Embedding>> {
        let bidirectional = arch::is_bidirectional(config);
        let mut longest = config.get(LONGEST)?;
        let mut modules = Modules::default();
        let declared_pooling = match source.folder() {
            Some(folder) if folder.join("modules.json").exists() => {
                longest = max_seq_length(folder)?;
                modules = Modules::read(config, folder)?;
                modules.pooling
            }
            _ => pooling_from_gguf(config, bidirectional)?,
        };
        let pooling = match source.overrides.pooling.or(declared_pooling) {
            Some(pooling) => pooling,
            None if bidirectional => Pooling::Mean,
            None => return Ok(None),
        };
        let is_bert = arch::is_bert(config.architecture);
        if !config.is_gguf {
            *tensors = std::mem::take(tensors).renamed(if is_bert { bert::tensor_name } else { decoder_tensor_name });
        }
        for dense in &DENSE[..modules.dense] {
            let own = safetensors::file(&source.path().join(dense.folder).join(safetensors::SINGLE))?;
            tensors.extend(own.renamed(|name| name.replace("linear", dense.name.transformers())));
        }

        let weight = |module: Name| {
            tensors.get(&format!("{}.weight", if config.is_gguf { module.gguf() } else { module.transformers() }))
        };
        if weight(CLASSIFIER).is_none() {
            return Ok(Some(Embedding { pooling, bidirectional, ranks: None, longest }));
        }
        if !is_bert {
            return Ok(Some(Embedding::QUESTION));
        }
        let type_values = weight(bert::TOKEN_TYPES).map_or(0, |types| types.shape.iter().product());
        let pair =
            if type_values >= 2 * config.size(HIDDEN_SIZE, None)? { Pair::Segments } else { Pair::TwoSeparators };
        Ok(Some(Embedding { pooling: Pooling::First, bidirectional, ranks: Some(pair), longest }))
    }

    /// Records it for a conversion.
    pub(super) fn record(&self, b: &mut Builder) {
        let pooling = match self.pooling {
            _ if self.ranks.is_some() => RANK,
            Pooling::Mean => MEAN,
            Pooling::First => FIRST,
            Pooling::Last => LAST,
        };
        b.record_setting(POOLING, pooling);
        b.record_setting(arch::CAUSAL, Value::Bool(!self.bidirectional));
        if let Some(longest) = self.longest {
            b.record_setting(LONGEST, longest.min(u32::MAX as usize));
        }
    }
}

/// Whether a model that generates is a Qwen3-Reranker, and so ranks too. Nothing but its name tells.
pub(super) fn is_named_reranker(source: &Source, config: Config) -> bool {
    let stated = ["general.name", "_name_or_path"].map(|key| config.metadata.get::<&str>(key).ok().flatten());
    let own = source.name();
    let is_reranker = |name: &str| name.to_lowercase().contains("reranker");
    arch::gguf_name(config.architecture) == "qwen3" && stated.into_iter().flatten().chain([&own[..]]).any(is_reranker)
}

/// A decoder's tensors are looked up as those of the model with its head. A checkpoint may be of the bare model.
fn decoder_tensor_name(name: &str) -> String {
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

fn pooling_from_gguf(config: Config, bidirectional: bool) -> Result<Option<Pooling>> {
    match config.get::<usize>(POOLING)? {
        None | Some(0) => Ok(None),
        Some(MEAN) => Ok(Some(Pooling::Mean)),
        Some(LAST) => Ok(Some(Pooling::Last)),
        Some(FIRST | RANK) if bidirectional => Ok(Some(Pooling::First)),
        Some(RANK) if config.architecture == "qwen3" => Ok(Some(Pooling::Last)),
        Some(other) => Err(config.unsupported(format_args!("pooling type {other}"), "Use another model.")),
    }
}

const MODULES_WAY_OUT: &str =
    "It runs a transformer, then CLS, mean or last-token pooling, and then up to two linear layers.";

/// What sentence-transformers' list of modules says.
#[derive(Default)]
struct Modules {
    /// None for a model that ranks by its own logits.
    pooling: Option<Pooling>,
    /// How many of [`DENSE`] it has.
    dense: usize,
}

impl Modules {
    fn read(config: Config, folder: &Path) -> Result<Modules> {
        let listed: Vec<Json> = read_json(&folder.join("modules.json"))?;
        let mut dense = 0;
        for (index, module) in listed.iter().enumerate() {
            let class = module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or_default();
            match (class, DENSE.get(dense)) {
                ("Transformer" | "Pooling", _) => {}
                ("Normalize", _) if index + 1 == listed.len() => {}
                ("LogitScore", _) if arch::gguf_name(config.architecture) == "qwen3" => return Ok(Modules::default()),
                ("Dense", Some(next)) if module["path"] == next.folder => {
                    check_linear(config, &folder.join(next.folder))?;
                    dense += 1;
                }
                _ => {
                    return Err(
                        config.unsupported(format_args!("the module {} in that place", quoted(class)), MODULES_WAY_OUT)
                    );
                }
            }
        }
        let pooling = if listed.len() < 2 { Pooling::First } else { read_pooling(config, folder)? };
        Ok(Modules { pooling: Some(pooling), dense })
    }
}

/// Fails if a `Dense` module has an activation, which is tanh unless its settings name another.
fn check_linear(config: Config, module: &Path) -> Result<()> {
    let settings: Json = read_json(&module.join("config.json"))?;
    match settings["activation_function"].as_str().unwrap_or("Tanh") {
        name if name.ends_with("Identity") => Ok(()),
        name => Err(config.unsupported(format_args!("a Dense module with {}", quoted(name)), MODULES_WAY_OUT)),
    }
}

fn read_pooling(config: Config, folder: &Path) -> Result<Pooling> {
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
        ref others => {
            Err(config.unsupported(format_args!("the pooling {}", quoted(&others.join(" and "))), MODULES_WAY_OUT))
        }
    }
}
