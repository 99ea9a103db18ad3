//! A model's vision encoder and projector, from its folder or from a GGUF file of their own.

use std::path::Path;

use super::Network;
use crate::arch::siglip;
use crate::blocks::BuildRecord;
use crate::blocks::{Builder, Config};
use crate::error::{Error, Result};
use crate::image::Processor;
use crate::source::{Source, Tensors};
use crate::{Definition, Quant};

/// What a model needs to take images.
#[derive(Debug)]
pub struct Vision {
    /// The encoder and the projector, which turn a tile's patches into its tokens' embeddings.
    pub encoder: Network,
    /// The image processor, which cuts an image into tiles.
    pub processor: Processor,
}

impl Vision {
    pub(super) fn read(
        config: Config,
        path: &Path,
        tensors: Tensors,
        quant: Option<Quant>,
        width: usize,
    ) -> Result<Vision> {
        let mut record = BuildRecord::default();
        let (graph, processor) = siglip::build(Builder::new(config, path, &tensors, quant, &mut record), path, width)?;
        Ok(Vision { encoder: Network::new(graph, tensors, record), processor })
    }
}

impl Definition {
    /// Gives the model the encoder and projector of a GGUF file.
    pub fn add_projector(&mut self, path: &Path) -> Result<()> {
        self.vision = Some(self.read_projector(path)?);
        Ok(())
    }

    /// Like [`Definition::add_projector`], for a file that was only found near `model`, and so may be another model's.
    /// After an error, the model is as it was.
    pub fn add_found_projector(&mut self, model: &Source, path: &Path) -> Result<()> {
        let vision = self.read_projector(path)?;
        let marker = vision.processor.marker();
        let tokens = model.gguf().map(|header| header.require::<&[String]>("tokenizer.ggml.tokens")).transpose()?;
        if tokens.is_some_and(|tokens| !tokens.iter().any(|token| token == marker)) {
            return Err(Error::Unsupported(format!(
                "{} is another model's projector: this one has no {marker} token.",
                path.display()
            )));
        }
        self.vision = Some(vision);
        Ok(())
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
        if let Some(dim) = projection_dim
            && dim != width
        {
            return Err(Error::Corrupt(format!(
                "{} is another model's projector: it gives {dim} values for a token, not {width}. Use this model's.",
                path.display()
            )));
        }
        Vision::read(config, path, source.tensors()?, self.quant, width)
    }
}
