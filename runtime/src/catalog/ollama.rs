//! An Ollama store, read in place and never written:
//!
//! ```text
//! manifests/HOST/OWNER/NAME/TAG    JSON that lists a model's layers
//! blobs/sha256-HEX                 a layer
//! ```
//!
//! The template layer is a Go template, so the Jinja template in the GGUF file is used instead.

use std::path::Path;

use serde::Deserialize;
use tallow_models::source::{read_json, read_text};

use super::entry::{Entry, Origin, hash};
use super::folder::children;
use crate::request::ollama::Parameters;
use crate::{Error, Lora, Preset, Result};

pub(super) fn cannot_run(name: &str, cause: &Error) -> String {
    format!(
        "Tallow cannot run {name:?} of the Ollama store: {cause} Or pull a model from Hugging Face, as \
         hf.co/owner/name[:quant]."
    )
}

#[derive(Deserialize)]
struct Manifest {
    layers: Option<Vec<Layer>>,
}

#[derive(Deserialize)]
struct Layer {
    #[serde(rename = "mediaType")]
    media_type: String,
    digest: String,
}

#[derive(Deserialize)]
struct StopStrings {
    stop: Option<Vec<String>>,
}

/// Reads a `params` layer.
fn read_preset(path: &Path) -> Result<Preset> {
    let parameters: Parameters = read_json(path)?;
    let StopStrings { stop } = read_json(path)?;
    Ok(Preset {
        system: None,
        messages: Vec::new(),
        template: None,
        sampling: parameters.sampling(),
        stop: stop.unwrap_or_default(),
        max_tokens: parameters.max_tokens().filter(|&limit| limit < usize::MAX),
        window: parameters.window(),
    })
}

pub(super) fn entries(store: &Path) -> Vec<Entry> {
    let root = store.join("manifests");
    // Manifests lie four levels down: host, owner, name and tag.
    let mut paths = vec![root.clone()];
    for _ in 0..4 {
        paths = paths.iter().flat_map(|path| children(path)).collect();
    }
    let mut entries = Vec::new();
    for manifest in paths {
        if let Some(name) = model_name(&root, &manifest) {
            entries.push(entry(store, &manifest, name));
        }
    }
    entries
}

/// The name that Ollama shows for a manifest under `root`, which leaves out the default host and owner.
fn model_name(root: &Path, manifest: &Path) -> Option<String> {
    let relative = manifest.strip_prefix(root).ok()?;
    let parts = Vec::from_iter(relative.iter().filter_map(|part| part.to_str()));
    match parts[..] {
        ["registry.ollama.ai", "library", name, tag] => Some(format!("{name}:{tag}")),
        ["registry.ollama.ai", owner, name, tag] => Some(format!("{owner}/{name}:{tag}")),
        [host, owner, name, tag] => Some(format!("{host}/{owner}/{name}:{tag}")),
        _ => None,
    }
}

/// A model that cannot run is listed all the same, so that asking for it gets the reason.
pub(super) fn entry(store: &Path, manifest: &Path, name: String) -> Entry {
    let mut entry = read(store, manifest, &name).unwrap_or_else(|cause| {
        let fault = cannot_run(&name, &cause);
        Entry { fault: Some(fault), ..Entry::new(name, manifest.to_owned(), None, None, Origin::Ollama) }
    });
    entry.manifest = Some(manifest.to_owned());
    if let Ok(contents) = std::fs::read(manifest) {
        entry.digest = hash(contents);
    }
    entry.modified = manifest.metadata().and_then(|file| file.modified()).unwrap_or(entry.modified);
    entry
}

fn read(store: &Path, manifest: &Path, name: &str) -> Result<Entry> {
    let layers = read_json::<Manifest>(manifest)?.layers.unwrap_or_default();
    let blob = |kind: &str| {
        let is_kind = |layer: &&Layer| layer.media_type.strip_prefix("application/vnd.ollama.image.") == Some(kind);
        let digits = layers.iter().find(is_kind)?.digest.strip_prefix("sha256:")?;
        // A digest with anything but hex digits could name a path outside the store.
        digits.bytes().all(|digit| digit.is_ascii_hexdigit()).then(|| store.join(format!("blobs/sha256-{digits}")))
    };
    let path = blob("model").ok_or(Error::Unsupported("it has no GGUF layer, as with a cloud or MLX model.".into()))?;
    let preset = blob("params").map(|params| read_preset(&params)).transpose()?;
    let system = blob("system").map(|system| read_text(&system)).transpose()?;
    let preset = Preset { system, ..preset.unwrap_or_default() };
    let adapter = blob("adapter").map(|path| Lora::new(path, 1.0));
    let entry = Entry::new(name.to_owned(), path, blob("projector"), None, Origin::Ollama);
    Ok(entry.with_preset(preset).with_loras(adapter))
}
