//! A model as an executor needs it: its graph, and its weights on request.

mod embedding;
mod fingerprint;
mod generation;
mod network;
mod precision;
#[cfg(test)]
mod tests;
mod vision;

use std::path::Path;
use std::sync::OnceLock;

use crate::blocks::{Builder, Config, Notes, TRAINED_WINDOW};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::source::{Adapter, Metadata, Source};
use crate::{Quant, arch};
pub use embedding::{Embedding, Pooling};
pub use generation::Generation;
pub use network::Network;
pub use vision::Vision;

/// A checked model. It keeps its files open, but no weight and none of the header's vocabulary.
#[derive(Debug)]
pub struct Definition {
    /// See [`Source::name`].
    pub name: String,
    /// As the model's files spell it.
    pub architecture: String,
    /// What the formats of its weights are called together, such as `Q4_K_M`.
    pub precision: String,
    /// The language model.
    pub text: Network,
    /// How it sees, if it does.
    pub vision: Option<Vision>,
    /// How it embeds, if it does that and generates nothing.
    pub embedding: Option<Embedding>,
    /// The most tokens that the model was trained to see.
    pub trained_window: usize,
    /// The model's own sampling defaults.
    pub generation: Generation,
    /// What its matrices are converted to on load; `None` for a GGUF file that runs as it is.
    pub quant: Option<Quant>,
    /// The graph that release 0.1.0 built of the same weights, if that was wrong.
    former_graph: Option<Graph>,
    fingerprint: OnceLock<[u8; 32]>,
    former_fingerprint: OnceLock<[u8; 32]>,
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
        let json = source.folder().map(|folder| Metadata::read_json(&folder.join("config.json"))).transpose()?;
        let text = json.as_ref().map(arch::text_settings).transpose()?;
        let config = Config::new(source.gguf().or(text.as_ref()).expect("it is a file or a folder"), text.is_none())?;
        let build = arch::find(config)?;
        let (mut tensors, vision_tensors) = source.tensors()?.regular()?.split();
        if tensors.names().next().is_none() {
            let path = source.path().display();
            return Err(Error::Unsupported(format!("{path} has no weights. Give the model's full file.")));
        }
        let embedding = Embedding::read(source, config, &mut tensors)?;
        // An index is only good for vectors like those that it was built with, and encoders are small.
        let usual = if embedding.is_some_and(|own| own.bidirectional) { Quant::F16 } else { Quant::Q8_0 };
        let chosen = quant.or((!config.is_gguf).then_some(usual));
        let longest = embedding.and_then(|own| own.longest).unwrap_or(usize::MAX).max(4);
        let adapters = loras
            .iter()
            .enumerate()
            .map(|(index, &(path, strength))| Adapter::read(path, strength, index, &mut tensors));
        let adapters = adapters.collect::<Result<Vec<_>>>()?;
        let build_graph = |notes: &mut Notes, as_release_0_1_0: bool| {
            let mut builder = Builder::new(config, source.path(), &tensors, chosen, notes);
            builder.note(TRAINED_WINDOW, config.size(TRAINED_WINDOW, None)?);
            builder.embeds = embedding.is_some();
            builder.as_release_0_1_0 = as_release_0_1_0;
            build(builder.with_adapters(&adapters)?)
        };
        let mut notes = Notes::default();
        let graph = build_graph(&mut notes, false)?;
        let former_graph = notes.differs_from_0_1_0.then(|| build_graph(&mut Notes::default(), true)).transpose()?;
        let vision = match json.as_ref().map(|json| Config::new(json, false)).transpose()? {
            _ if vision_tensors.names().next().is_none() => None,
            Some(whole) if arch::siglip::is_in(whole) => {
                Some(Vision::read(whole, source.path(), vision_tensors, chosen, graph.nodes[0].width)?)
            }
            _ => {
                tracing::warn!("Tallow cannot run this model's own vision encoder, so that is left out");
                None
            }
        };
        Ok(Definition {
            name: source.name(),
            architecture: config.architecture.to_owned(),
            precision: precision::name(chosen, config.metadata, &graph),
            text: Network::new(graph, tensors, notes),
            vision,
            embedding,
            trained_window: config.size(TRAINED_WINDOW, None)?.min(longest),
            generation: Generation::read(source)?,
            quant: chosen,
            former_graph,
            fingerprint: OnceLock::new(),
            former_fingerprint: OnceLock::new(),
        })
    }

    /// Tells apart models that differ in a weight, a format or a setting, whatever their paths.
    ///
    /// The first call reads all the weights again, so keep it off the thread that runs the model.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        self.fingerprint_of(&self.text.graph, &self.fingerprint)
    }

    /// The fingerprint that an earlier release gave this model, if its graph has been corrected since. State that was
    /// saved under it has the right layout, but is approximate. The first call reads all the weights again.
    pub fn former_fingerprint(&self) -> Result<Option<[u8; 32]>> {
        self.former_graph.as_ref().map(|graph| self.fingerprint_of(graph, &self.former_fingerprint)).transpose()
    }

    fn fingerprint_of(&self, graph: &Graph, known: &OnceLock<[u8; 32]>) -> Result<[u8; 32]> {
        if let Some(known) = known.get() {
            return Ok(*known);
        }
        let computed = fingerprint::compute(graph, &self.text, self.vision.as_ref())?;
        Ok(*known.get_or_init(|| computed))
    }

    /// Says what loading it will convert. `asked` is whether the user chose that.
    pub fn log_conversion(&self, asked: bool) {
        let matrices = self.text.graph.weights.iter().filter(|weight| weight.rows > 1);
        let changes = matrices.map(|weight| (self.text.stored(weight).format, weight.format));
        let changes: Vec<_> = changes.filter(|(from, to)| from != to).collect();
        let (Some(quant), Some((from, _))) = (self.quant, changes.last()) else { return };
        let verb = if matches!(quant, Quant::F32 | Quant::F16 | Quant::BF16) { "converted" } else { "quantized" };
        let hint = if asked { "" } else { " (--quant chooses another precision)" };
        tracing::info!("{from} weights are {verb} to {quant} on load{hint}");
        if changes.iter().any(|(from, to)| from.block_len() > 1 && to.block_len() > 1) {
            tracing::warn!("this file is already quantized, so its own {quant} release would answer better");
        }
    }
}
