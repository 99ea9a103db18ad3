//! Ollama's manifest: the list of a model's layers, in its store or in a registry.

use serde::Deserialize;

use super::blobs::Digest;
use super::directives::{Directives, StoredMessage};
use crate::{Error, Result};

#[derive(Deserialize)]
pub(super) struct Manifest {
    config: Option<Layer>,
    layers: Option<Vec<Layer>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
    pub size: u64,
}

/// The layer that describes the others.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    /// The architecture of the GGUF layer.
    pub model_family: String,
    renderer: String,
    parser: String,
}

/// Gives a layer's text.
pub(super) type ReadLayer<'a> = &'a dyn Fn(&Layer) -> Result<String>;

impl Layer {
    pub fn digest(&self) -> Result<Digest> {
        self.digest.parse()
    }

    /// Such as `model`, `params` or `template`.
    pub fn kind(&self) -> &str {
        self.media_type.strip_prefix("application/vnd.ollama.image.").unwrap_or("config")
    }
}

impl Manifest {
    pub fn layers(&self, kind: &'static str) -> impl Iterator<Item = &Layer> {
        self.layers.iter().flatten().filter(move |layer| layer.kind() == kind)
    }

    pub fn model(&self) -> Result<&Layer> {
        self.layers("model")
            .next()
            .ok_or(Error::Unsupported("it has no GGUF layer, as with a cloud or MLX model.".into()))
    }

    pub fn config(&self, read: ReadLayer) -> Result<Config> {
        let layer = self.config.as_ref().filter(|layer| !layer.digest.is_empty());
        Ok(serde_json::from_str(&layer.map(read).transpose()?.unwrap_or_default()).unwrap_or_default())
    }

    pub fn directives(&self, config: Config, read: ReadLayer) -> Result<Directives> {
        let text =
            |kind| Ok::<_, Error>(self.layers(kind).last().map(read).transpose()?.filter(|text| !text.is_empty()));
        let corrupt = |cause| Error::Corrupt(format!("one of its layers is corrupt: {cause}."));
        let parameters = text("params")?.map(|json| serde_json::from_str(&json)).transpose().map_err(corrupt)?;
        // Release 0.1.0 did not read this layer, so a fault in it must not keep the model from running.
        let messages = text("messages")?.and_then(|json| serde_json::from_str::<Vec<StoredMessage>>(&json).ok());
        let messages = messages.filter(|messages| messages.iter().all(|message| message.to_message().is_ok()));
        Ok(Directives {
            // `prompt` is the older name.
            template: text("template")?.or(text("prompt")?),
            system: text("system")?,
            parameters: parameters.unwrap_or_default(),
            messages: messages.unwrap_or_default(),
            licenses: self.layers("license").map(read).collect::<Result<_>>()?,
            renderer: Some(config.renderer).filter(|name| !name.is_empty()),
            parser: Some(config.parser).filter(|name| !name.is_empty()),
        })
    }
}
