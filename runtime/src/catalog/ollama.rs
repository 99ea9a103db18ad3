//! An Ollama store, read in place and never written:
//!
//! ```text
//! manifests/HOST/OWNER/NAME/TAG    JSON that lists a model's layers
//! blobs/sha256-HEX                 a layer
//! ```

use std::path::Path;

use tallow_models::source::{read_json, read_text};

use super::entry::{Entry, Origin, hash};
use super::folder::children;
use super::manifest::{Layer, Manifest};
use crate::{Error, Lora, Result};

pub(super) fn cannot_run(name: &str, cause: &Error) -> String {
    format!(
        "Tallow cannot run {name:?} of the Ollama store: {cause} You can also pull a model from Hugging Face, as \
         hf.co/owner/name[:quant]."
    )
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
    let manifest: Manifest = read_json(manifest)?;
    let blob = |layer: &Layer| Ok::<_, Error>(store.join("blobs").join(layer.digest()?.file_name()));
    let text = |layer: &Layer| match blob(layer).and_then(|path| Ok(read_text(&path)?)) {
        // A model runs without its other texts.
        Err(_) if !matches!(layer.kind(), "params" | "system") => Ok(String::new()),
        read => read,
    };
    let path = blob(manifest.model()?)?;
    let projector = manifest.layers("projector").next().map(blob).transpose()?;
    let adapters =
        manifest.layers("adapter").map(|layer| Ok(Lora::new(blob(layer)?, 1.0))).collect::<Result<Vec<_>>>()?;
    let directives = manifest.directives(manifest.config(&text)?, &text)?;
    let entry = Entry::new(name.to_owned(), path, projector, None, Origin::Ollama);
    Ok(entry.with_directives(directives)?.with_loras(adapters))
}
