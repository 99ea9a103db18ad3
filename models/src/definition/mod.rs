//! A model as an executor needs it: its graph, and its weights on request.

mod embedding;
mod fingerprint;
mod generation;
mod head;
mod network;
mod precision;
#[cfg(feature = "hub")]
pub(crate) mod preflight;
#[cfg(test)]
pub(crate) mod tests;
mod vision;

use std::path::Path;
use std::sync::OnceLock;

use crate::blocks::{BuildRecord, Builder, CONTEXT_LENGTH, Config};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::source::{Adapter, Encoding, Metadata, Source};
use crate::{Quant, arch};
pub use embedding::{Embedding, Pair, Pooling};
use fingerprint::{Fingerprints, Weights};
pub use generation::Generation;
pub(crate) use generation::SUPPRESSED_IN_GGUF;
pub(crate) use head::HeadFiles;
pub use head::HeadNetwork;
pub(crate) use network::CopiedWeight;
pub use network::Network;
pub use vision::Vision;

/// A checked model. It keeps its files open, but no weight and none of the header's vocabulary.
#[derive(Debug)]
pub struct Definition {
    /// See [`Source::name`].
    pub name: String,
    /// The architecture's name, as the model's files spell it.
    pub architecture: String,
    /// What the formats of its weights are called together, such as `Q4_K_M`.
    pub precision: String,
    /// The language model.
    pub text: Network,
    /// The vision encoder and its image processor, if the model takes images.
    pub vision: Option<Vision>,
    /// An encoder that was left out. The fingerprint covers it all the same.
    unused_vision: Option<Vision>,
    /// The MTP head that it runs with, if one has been added.
    pub(crate) head: Option<HeadNetwork>,
    /// How it embeds, if it is an embedding or reranking model. Such a model generates nothing.
    pub embedding: Option<Embedding>,
    /// Whether it generates, and yet ranks too, as [`Embedding::QUESTION`] says.
    pub also_ranks: bool,
    /// The context length that the model was trained with.
    pub trained_window: usize,
    /// The model's own sampling defaults.
    pub generation: Generation,
    /// What its matrices are converted to on load; `None` for a GGUF file that runs as it is.
    pub quant: Option<Quant>,
    /// Its LoRA adapters, in the order in which they are applied.
    pub adapters: Vec<Adapter>,
    /// With adapters, the graph at their loaded scales. Only what was computed at those can be saved.
    fixed_graph: Option<Graph>,
    /// The graph that release 0.1.0 built of the same weights, if that was wrong.
    former_graph: Option<Graph>,
    fingerprint: OnceLock<Fingerprints>,
    former_fingerprint: OnceLock<Fingerprints>,
}

/// A model's settings, from either kind of file.
struct Settings<'a> {
    source: &'a Source,
    /// A folder's `config.json`.
    json: Option<Metadata>,
    /// The language model's part of that.
    text: Option<Metadata>,
}

impl Settings<'_> {
    fn read(source: &Source) -> Result<Settings<'_>> {
        let json = source.folder().map(|folder| Metadata::read_json(&folder.join("config.json"))).transpose()?;
        let mut text = json.as_ref().map(arch::text_settings).transpose()?;
        if let Some(text) = &mut text {
            source.overrides.apply_to_config(text);
        }
        Ok(Settings { source, json, text })
    }

    fn config(&self) -> Result<Config<'_>> {
        match &self.text {
            Some(text) => Config::new(text, false),
            None => Config::new(self.source.gguf().expect("it is a file or a folder"), true),
        }
    }
}

/// What a graph is built for.
#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Running,
    Fingerprint,
    FormerFingerprint,
}

impl Definition {
    /// Builds the graph from the headers, and checks every tensor's place and shape.
    ///
    /// Without a `quant`, a GGUF file runs as it is and safetensors are quantized to Q8_0, or an encoder's to F16.
    pub fn read(source: &Source, quant: Option<Quant>) -> Result<Definition> {
        Definition::adapted(source, quant, &[])
    }

    /// Like [`Definition::read`], with LoRA adapters, each at a strength.
    pub fn adapted(source: &Source, quant: Option<Quant>, loras: &[(&Path, f32)]) -> Result<Definition> {
        let read = |(index, &(path, strength))| Adapter::read(path, strength, index, index);
        Definition::with_adapters(source, quant, loras.iter().enumerate().map(read).collect::<Result<_>>()?)
    }

    /// Like [`Definition::adapted`], with adapters whose headers have been read.
    pub fn with_adapters(source: &Source, quant: Option<Quant>, adapters: Vec<Adapter>) -> Result<Definition> {
        let settings = Settings::read(source)?;
        let config = settings.config()?;
        let build = arch::find(config)?;
        let (mut tensors, vision_tensors) = source.tensors()?.normalized()?.split_text_and_vision();
        let path = source.path().display();
        if arch::heads::is_head_alone(config, &tensors) {
            return Err(arch::heads::not_a_model_error(source.path()));
        }
        if tensors.names().next().is_none() {
            return Err(Error::Unsupported(format!("{path} has no weights. Give the model's full file.")));
        }
        let embedding = Embedding::read(source, config, &mut tensors)?;
        // Encoders are not quantized unless the user asks: they are small, and a search index works only with vectors
        // like those that it was built with.
        let is_encoder = embedding.is_some_and(|embedding| embedding.bidirectional);
        let quant = match quant {
            Some(quant) => Some(quant),
            None if config.is_gguf => None,
            None if is_encoder => Some(Quant::F16),
            None => Some(Quant::Q8_0),
        };
        let max_input_tokens = embedding.and_then(|embedding| embedding.longest).unwrap_or(usize::MAX).max(4);
        for adapter in &adapters {
            tensors.extend(adapter.tensors.clone());
        }
        let build_graph = |record: &mut BuildRecord, purpose: Purpose| {
            let config = match (&source.unrepaired, purpose) {
                (Some(metadata), Purpose::FormerFingerprint) => Config { metadata, ..config },
                _ => config,
            };
            let mut builder = Builder::new(config, source.path(), &tensors, quant, record);
            builder.record_setting(CONTEXT_LENGTH, config.size(CONTEXT_LENGTH, None)?);
            builder.is_embedder = embedding.is_some();
            if let Some(embedding) = embedding {
                embedding.record(&mut builder);
            }
            builder.as_release_0_1_0 = purpose == Purpose::FormerFingerprint;
            builder.fixes_adapters = purpose != Purpose::Running;
            build(builder.with_adapters(&adapters)?)
        };
        let mut record = BuildRecord::default();
        let graph = build_graph(&mut record, Purpose::Running)?;
        let mut fixed_graph = None;
        if !adapters.is_empty() {
            fixed_graph = Some(build_graph(&mut BuildRecord::default(), Purpose::Fingerprint)?);
        }
        let mut former_graph = None;
        if record.differs_from_0_1_0 {
            former_graph = Some(build_graph(&mut BuildRecord::default(), Purpose::FormerFingerprint)?);
        } else if source.unrepaired.is_some() {
            // That release refused most such files, and then there is no slot of them.
            former_graph = build_graph(&mut BuildRecord::default(), Purpose::FormerFingerprint).ok();
            former_graph.take_if(|former| former == fixed_graph.as_ref().unwrap_or(&graph));
        }

        let mut definition = Definition {
            name: source.name(),
            architecture: config.architecture.to_owned(),
            precision: precision::name(quant, config.metadata, &graph),
            text: Network::new(graph, tensors, record),
            vision: None,
            unused_vision: None,
            head: None,
            embedding,
            also_ranks: embedding.is_none() && embedding::is_named_reranker(source, config),
            trained_window: config.size(CONTEXT_LENGTH, None)?.min(max_input_tokens),
            generation: Generation::read(source)?,
            quant,
            adapters,
            fixed_graph,
            former_graph,
            fingerprint: OnceLock::new(),
            former_fingerprint: OnceLock::new(),
        };
        definition.add_own_encoder(source, settings.json.as_ref(), vision_tensors)?;
        Ok(definition)
    }

    /// Tells apart models that differ in a weight, a format or a setting, whatever their paths.
    ///
    /// The first call reads all the weights again, so keep it off the thread that runs the model.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        Ok(self.present_fingerprints()?.whole)
    }

    /// The other fingerprints under which this model's state may have been saved: without its vision encoder, and by an
    /// earlier release whose graph has been corrected since. Such state has the right layout, but counts as approximate.
    /// The first call may read all the weights again.
    pub fn former_fingerprints(&self) -> Result<Vec<[u8; 32]>> {
        let mut all = vec![self.present_fingerprints()?.text];
        if let Some(graph) = &self.former_graph {
            let former = self.fingerprints_of(graph, &self.former_fingerprint)?;
            all.extend([former.whole, former.text]);
        }
        Ok(all)
    }

    fn present_fingerprints(&self) -> Result<Fingerprints> {
        self.fingerprints_of(self.fixed_graph.as_ref().unwrap_or(&self.text.graph), &self.fingerprint)
    }

    fn fingerprints_of(&self, graph: &Graph, known: &OnceLock<Fingerprints>) -> Result<Fingerprints> {
        if let Some(known) = known.get() {
            return Ok(*known);
        }
        let computed = self.hash(graph, Weights::Bytes)?;
        Ok(*known.get_or_init(|| computed))
    }

    fn hash(&self, graph: &Graph, weights: Weights) -> Result<Fingerprints> {
        fingerprint::compute(graph, &self.text, self.vision.as_ref().or(self.unused_vision.as_ref()), weights)
    }

    /// Like [`Definition::fingerprint`], but it covers every adapter, also one that was loaded with a scale of 0.
    pub fn fingerprint_for_any_scales(&self) -> Result<[u8; 32]> {
        match self.fixed_graph {
            Some(_) => Ok(self.hash(&self.text.graph, Weights::Bytes)?.whole),
            None => self.fingerprint(),
        }
    }

    /// A hash of the running graph, and of the sizes and dates of its files. It reads no weight. Models with the same
    /// stamp have the same fingerprint, but a copy of a model has another stamp.
    pub fn stamp(&self) -> Result<[u8; 32]> {
        Ok(self.hash(self.running_graph(), Weights::Files)?.whole)
    }

    /// Logs which conversion the weights get on load. `asked` is whether the user chose it.
    pub fn log_conversion(&self, asked: bool) {
        let Some(quant) = self.quant else { return };
        let mut last_converted = None;
        let mut requantizes = false;
        for matrix in self.text.graph.weights.iter().filter(|weight| weight.rows > 1) {
            let tensor = self.text.stored(matrix);
            let stored = tensor.format;
            if let Encoding::Fp8(_) = tensor.pieces[0].encoding {
                last_converted = Some("FP8".to_owned());
            } else if stored != matrix.format {
                last_converted = Some(stored.to_string());
                requantizes |= stored.block_len() > 1 && matrix.format.block_len() > 1;
            }
        }
        let Some(from) = last_converted else { return };
        let verb = if matches!(quant, Quant::F32 | Quant::F16 | Quant::BF16) { "converted" } else { "quantized" };
        let hint = if asked { "" } else { " (--quant chooses another precision)" };
        tracing::info!("{from} weights are {verb} to {quant} on load{hint}");
        if requantizes {
            tracing::warn!("this file is already quantized, so its own {quant} release would answer better");
        }
    }
}
