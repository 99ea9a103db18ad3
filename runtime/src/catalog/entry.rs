//! An entry of the catalog: a model's files and settings, and the names and digest by which it is found.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use tallow_models::source::{Location, after_hub, model_files, weight_files};

use super::{Directives, Modelfile};
use crate::model::ModelSpec;
use crate::{Error, Lora, Options, Preset, Quant, Result, Speculation};

/// The fewest hex digits that name a model by its digest: those that `ollama list` shows.
const MIN_DIGEST_DIGITS: usize = 12;

/// A model that a [`Catalog`](super::Catalog) offers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// What it is called.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// 64 hex digits: those of its manifest in an Ollama store or registry, or else a hash of its files' path, size and time.
    pub digest: String,
    /// Its GGUF file or transformers folder.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
    /// When it was pulled, or its files were written.
    pub modified: SystemTime,
    /// The defaults of its requests.
    pub preset: Preset,
    /// What those were made from.
    #[doc(hidden)]
    pub directives: Directives,
    pub(super) projector: Option<PathBuf>,
    /// Whether the user named the projector. If so, a failure to read it fails the load, and is not just a warning.
    pub(super) needs_projector: bool,
    pub(super) loras: Vec<Lora>,
    pub(super) overrides: Overrides,
    pub(super) quant: Option<Quant>,
    pub(super) origin: Origin,
    /// Its manifest in an Ollama store.
    pub(super) manifest: Option<PathBuf>,
    /// Why it cannot run, if that is known without opening it.
    pub(super) fault: Option<String>,
    /// The same for all entries that can share one loaded copy. It changes when a file is replaced.
    pub(super) key: String,
}

/// What an [`Offer`](super::Offer) sets in place of the catalog's options. Its `Debug` output is hashed into
/// [`Entry::key`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Overrides {
    pub chat_template: Option<String>,
    pub speculation: Option<Speculation>,
    pub logit_bias: Option<Vec<(u32, f32)>>,
}

/// Where an entry was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// In [`CatalogOptions::models`](super::CatalogOptions::models).
    Given,
    /// In one of [`CatalogOptions::folders`](super::CatalogOptions::folders).
    Folder,
    /// Among the pulled, created and copied names in Tallow's home.
    Home,
    /// In an Ollama store.
    Ollama,
}

/// SHA-256, in hex digits.
pub(super) fn hash(bytes: impl AsRef<[u8]>) -> String {
    tallow_models::source::hex(&Sha256::digest(bytes))
}

/// The file that a path leads to, or the path itself if there is none.
pub(super) fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// The total size of a model's weight files, and when the newest was written.
struct WeightStats {
    bytes: u64,
    modified: SystemTime,
}

impl WeightStats {
    /// Files that cannot be read count for nothing.
    fn of(path: &Path) -> WeightStats {
        let mut stats = WeightStats { bytes: 0, modified: SystemTime::UNIX_EPOCH };
        for file in weight_files(path) {
            let Ok(metadata) = file.metadata() else { continue };
            stats.bytes += metadata.len();
            if let Ok(modified) = metadata.modified() {
                stats.modified = stats.modified.max(modified);
            }
        }
        stats
    }
}

/// A text that changes when any file of a model or of its projector does.
fn file_versions(path: &Path, projector: Option<&Path>) -> String {
    let mut files = model_files(path);
    files.extend(projector.map(Path::to_owned));
    let mut versions = Vec::new();
    for metadata in files.iter().filter_map(|file| file.metadata().ok()) {
        versions.push(format!("{} {:?}", metadata.len(), metadata.modified().ok()));
    }
    versions.join(" ")
}

impl Entry {
    pub(super) fn new(
        name: String,
        path: PathBuf,
        projector: Option<PathBuf>,
        quant: Option<Quant>,
        origin: Origin,
    ) -> Entry {
        let WeightStats { bytes, modified } = WeightStats::of(&path);
        // Clients see the digest, and may name a model by it, so the text that is hashed has to stay the same.
        let identity = (real_path(&path), projector.as_deref().map(real_path), quant, bytes, modified);
        let digest = hash(format!("{identity:?}"));
        let key = hash(format!("{digest} {}", file_versions(&path, projector.as_deref())));
        let projector_bytes = projector.as_deref().map_or(0, |projector| WeightStats::of(projector).bytes);
        Entry {
            name,
            aliases: Vec::new(),
            digest,
            bytes: bytes + projector_bytes,
            path,
            modified,
            preset: Preset::default(),
            directives: Directives::default(),
            projector,
            quant,
            origin,
            needs_projector: false,
            loras: Vec::new(),
            overrides: Overrides::default(),
            manifest: None,
            fault: None,
            key,
        }
    }

    /// Memory is planned for a context length at load time, and a renderer chooses a template then. So entries that
    /// differ in either share no loaded copy.
    pub(super) fn with_directives(mut self, directives: Directives) -> Result<Entry> {
        let preset = directives.preset()?;
        if preset.window.is_some() || directives.renderer.is_some() {
            self.key = hash(format!("{} {:?} {:?}", self.key, preset.window, directives.renderer));
        }
        Ok(Entry { preset, directives, ..self })
    }

    /// A Modelfile from which it could be created again, for as long as its files are there.
    #[doc(hidden)]
    pub fn modelfile(&self) -> Modelfile {
        let from = std::iter::once(&self.path).chain(&self.projector).map(|path| path.display().to_string()).collect();
        let adapters = self.loras.iter().map(|lora| lora.path.display().to_string()).collect();
        Modelfile { from, adapters, directives: self.directives.clone() }
    }

    /// LoRA adapters make it a different model, so each changes both its digest and its key.
    pub(super) fn with_loras(mut self, loras: impl IntoIterator<Item = Lora>) -> Entry {
        for lora in loras {
            self.key = hash(format!("{} {lora:?}", self.key));
            self.digest = hash(format!("{} {lora:?}", self.digest));
            self.loras.push(lora);
        }
        self
    }

    /// Overrides are fixed at load time, so only entries with equal ones share a loaded copy.
    pub(super) fn with_overrides(self, overrides: Overrides) -> Entry {
        if overrides == self.overrides {
            return self;
        }
        Entry { key: hash(format!("{} {overrides:?}", self.key)), overrides, ..self }
    }

    pub(super) fn is_called(&self, name: &str) -> bool {
        let wanted = normalize_name(name);
        std::iter::once(&self.name).chain(&self.aliases).any(|own| normalize_name(own) == wanted)
    }

    /// Whether `name` is a long enough prefix of its digest, with or without `sha256:` or `sha256-` before it.
    pub(super) fn has_digest(&self, name: &str) -> bool {
        let digits = name.rsplit_once("sha256").map_or(name, |(_, rest)| rest.trim_start_matches([':', '-']));
        digits.len() >= MIN_DIGEST_DIGITS && self.digest.starts_with(&digits.to_ascii_lowercase())
    }

    pub(super) fn check_runnable(&self) -> Result<()> {
        match &self.fault {
            Some(fault) => Err(Error::Unsupported(fault.clone())),
            None => Ok(()),
        }
    }

    /// Adds the model's name to an error about a file in an Ollama store, where files are named only by their hashes.
    pub(super) fn explain(&self, error: Error) -> Error {
        match error {
            Error::Unsupported(_) | Error::Corrupt(_) | Error::NotFound(_) if self.manifest.is_some() => {
                Error::Unsupported(super::ollama::cannot_run(&self.name, &error))
            }
            error => error,
        }
    }

    /// Reads and checks the model's headers.
    pub(super) fn read_spec(&self, shared: &Options) -> Result<ModelSpec> {
        let location = Location { path: self.path.clone(), projector: self.projector.clone(), quant: self.quant };
        ModelSpec::read(&location, self.options(shared))
    }

    /// The options to load it with: the catalog's `shared` ones, combined with the entry's own.
    pub(super) fn options(&self, shared: &Options) -> Options {
        let mut options = shared.clone();
        options.projector = self.projector.clone().filter(|_| self.needs_projector);
        options.loras.clone_from(&self.loras);
        options.window = shared.window.or(self.preset.window);
        options.overrides.renderer.clone_from(&self.directives.renderer);
        let Overrides { chat_template, speculation, logit_bias } = self.overrides.clone();
        options.chat_template = chat_template.or(options.chat_template);
        options.speculation = speculation.unwrap_or(options.speculation);
        options.sampling.logit_bias = logit_bias.unwrap_or(options.sampling.logit_bias);
        options
    }
}

/// The form in which names are compared: lowercase, and without a default host, owner or tag, or `.gguf`.
pub(super) fn normalize_name(name: &str) -> String {
    let name = name.trim().to_lowercase();
    let name = name.strip_suffix(":latest").unwrap_or(&name);
    let mut rest = after_hub(name).unwrap_or(name);
    for prefix in ["https://", "registry.ollama.ai/", "library/"] {
        rest = rest.strip_prefix(prefix).unwrap_or(rest);
    }
    rest.strip_suffix(".gguf").unwrap_or(rest).to_owned()
}
