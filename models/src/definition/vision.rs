//! A model's vision encoder and projector, from its own files or from a GGUF file of their own.

use std::path::Path;

use super::Network;
use crate::Definition;
use crate::arch::encoders;
use crate::blocks::{BuildRecord, Builder, Config};
use crate::error::{Error, Result};
use crate::image::Processor;
use crate::source::{InnerEncoder, Metadata, Source, Tensors};

/// What a model needs to take images.
#[derive(Debug)]
pub struct Vision {
    /// The encoder and the projector, which turn a tile's patches into its tokens' embeddings.
    pub encoder: Network,
    /// The image processor, which cuts an image into tiles.
    pub processor: Processor,
}

impl Definition {
    /// Gives the model the encoder that its own files hold, if any. `json` is a folder's `config.json`, and `tensors`
    /// are those that are not the language model's.
    pub(super) fn add_own_encoder(&mut self, source: &Source, json: Option<&Metadata>, tensors: Tensors) -> Result<()> {
        if tensors.names().next().is_none() {
            return Ok(());
        }
        let inner_header;
        let (config, tensors) = match (json, source.gguf()) {
            (Some(json), _) => (Config::new(json, false)?, tensors),
            (None, Some(header)) if let Some(inner) = InnerEncoder::of(header, tensors) => {
                inner_header = inner.header;
                (Config::new(&inner_header, true)?, inner.tensors)
            }
            _ => {
                tracing::warn!("Tallow cannot run this model's own vision encoder, so that is left out");
                return Ok(());
            }
        };
        match self.read_vision(config, source.path(), tensors) {
            Ok(vision) => self.vision = Some(vision),
            Err(cause) if encoders::find(config).is_ok_and(|encoder| !encoder.is_optional) => return Err(cause),
            Err(cause) => {
                tracing::warn!("the model will take only text, since its own vision encoder is left out: {cause}")
            }
        }
        Ok(())
    }

    /// Gives the model the encoder and projector of a GGUF file.
    pub fn add_projector(&mut self, path: &Path) -> Result<()> {
        self.vision = Some(self.read_projector(path)?);
        Ok(())
    }

    /// Like [`Definition::add_projector`], for a file that was only found near `model`, and so may be another model's.
    /// After an error, the model is as it was.
    pub fn add_found_projector(&mut self, model: &Source, path: &Path) -> Result<()> {
        let vision = self.read_projector(path)?;
        let tokens = model.gguf().map(|header| header.require::<&[String]>("tokenizer.ggml.tokens")).transpose()?;
        let is_missing = |control: &&str| tokens.is_some_and(|tokens| !tokens.iter().any(|token| token == control));
        if let Some(control) = vision.processor.marker().split_inclusive('>').find(is_missing) {
            return Err(self.foreign_projector(path, format_args!("it needs the token {control}")));
        }
        self.vision = Some(vision);
        Ok(())
    }

    /// Makes the model take only text. Its fingerprint stays the same, so its saved slots still serve it.
    pub fn leave_out_vision(&mut self) {
        self.unused_vision = self.vision.take().or(self.unused_vision.take());
    }

    fn read_projector(&self, path: &Path) -> Result<Vision> {
        let source = Source::open(path)?;
        let config = source.gguf().map(|metadata| Config::new(metadata, true)).transpose()?;
        let Some(config) = config.filter(|config| config.architecture == "clip") else {
            let path = path.display();
            return Err(Error::Unsupported(format!("{path} is not a vision projector. Give the model's mmproj file.")));
        };
        let width = self.text.graph.nodes[0].width;
        let projection_dim = config.metadata.get::<usize>("clip.vision.projection_dim")?;
        if let Some(dim) = projection_dim.filter(|&dim| dim != width) {
            return Err(self.foreign_projector(path, format_args!("it gives {dim} values for a token, not {width}")));
        }
        self.read_vision(config, path, source.tensors()?)
    }

    /// `path` is the folder or the GGUF file.
    fn read_vision(&self, config: Config, path: &Path, tensors: Tensors) -> Result<Vision> {
        let text = &self.text.graph;
        let encoder = encoders::find(config)?;
        let tensors = (encoder.prepare)(tensors);
        let mut record = BuildRecord::default();
        let (graph, processor) =
            (encoder.build)(Builder::new(config, path, &tensors, self.quant, &mut record), path, text)?;
        if graph.outputs() != text.image_width() {
            let cause = format_args!("it gives {} values for a token, not {}", graph.outputs(), text.image_width());
            return Err(self.foreign_projector(path, cause));
        }
        if processor.places_tokens_on_a_grid() != text.has_rope_axes() {
            return Err(self.foreign_projector(path, "only one of the two has M-RoPE"));
        }
        Ok(Vision { encoder: Network::new(graph, tensors, record), processor })
    }

    fn foreign_projector(&self, path: &Path, cause: impl std::fmt::Display) -> Error {
        let path = path.display();
        Error::Corrupt(format!("{path} is another model's projector: {cause}. Use the one of {}.", self.name))
    }
}
