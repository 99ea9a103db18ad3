//! A model on offer, and how names find it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use sha2::{Digest, Sha256};
use tallow_models::source::{Location, after_hub, model_files};

use crate::model::Blueprint;
use crate::{Error, Lora, Options, Preset, Quant, Result, Speculation};

/// The fewest hex digits that name a model by its digest: those that `ollama list` shows.
const SHORTEST_DIGEST: usize = 12;

/// A model that a [`Catalog`](super::Catalog) offers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// What it is called.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// 64 hex digits: those of its manifest in an Ollama store, or else a hash of its files' place, size and time.
    pub digest: String,
    /// Its GGUF file or transformers folder.
    pub path: PathBuf,
    /// The size of its files.
    pub bytes: u64,
    /// When it was pulled, or its files were written.
    pub modified: SystemTime,
    /// What its requests start from.
    pub preset: Preset,
    pub(super) projector: Option<PathBuf>,
    /// Whether the projector was given, rather than found, so that it may not be left out.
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

/// What an [`Offer`](super::Offer) sets in place of the catalog's options.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Overrides {
    pub chat_template: Option<String>,
    pub speculation: Option<Speculation>,
    pub logit_bias: Option<Vec<(u32, f32)>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Given,
    Folder,
    Home,
    Ollama,
}

pub(super) fn hash(bytes: impl AsRef<[u8]>) -> String {
    tallow_models::source::hex(&Sha256::digest(bytes))
}

/// The file that a path leads to, or the path itself if there is none.
pub(super) fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

/// The size of a model's weights, and when they were last written.
fn measure(path: &Path) -> (u64, SystemTime) {
    let files = tallow_models::source::weight_files(path).into_iter().filter_map(|file| file.metadata().ok());
    files.fold((0, SystemTime::UNIX_EPOCH), |(bytes, time), file| {
        (bytes + file.len(), file.modified().map_or(time, |own| own.max(time)))
    })
}

/// A text that changes when any file of a model or of its projector does.
fn file_versions(path: &Path, projector: Option<&Path>) -> String {
    let files = model_files(path).into_iter().chain(projector.map(Path::to_owned));
    let found = files.filter_map(|file| file.metadata().ok());
    Vec::from_iter(found.map(|file| format!("{} {:?}", file.len(), file.modified().ok()))).join(" ")
}

impl Entry {
    pub(super) fn new(
        name: String,
        path: PathBuf,
        projector: Option<PathBuf>,
        quant: Option<Quant>,
        origin: Origin,
    ) -> Entry {
        let (bytes, modified) = measure(&path);
        let digest = hash(format!("{:?}", (real(&path), projector.as_deref().map(real), quant, bytes, modified)));
        let key = hash(format!("{digest} {}", file_versions(&path, projector.as_deref())));
        Entry {
            name,
            aliases: Vec::new(),
            digest,
            bytes: bytes + projector.as_deref().map_or(0, |projector| measure(projector).0),
            path,
            modified,
            preset: Preset::default(),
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

    /// A window is planned for at the load, so with one it shares no copy with those that have another.
    pub(super) fn with_preset(self, preset: Preset) -> Entry {
        let key = preset.window.map_or(self.key.clone(), |window| hash(format!("{} {window}", self.key)));
        Entry { preset, key, ..self }
    }

    /// With adapters, it is another model than its files alone.
    pub(super) fn adapted(self, loras: impl IntoIterator<Item = Lora>) -> Entry {
        loras.into_iter().fold(self, |mut entry, lora| {
            entry.key = hash(format!("{} {lora:?}", entry.key));
            entry.digest = hash(format!("{} {lora:?}", entry.digest));
            entry.loras.push(lora);
            entry
        })
    }

    /// These are fixed at the load, so it shares a copy only with entries that have the same.
    pub(super) fn with_overrides(self, overrides: Overrides) -> Entry {
        if overrides == self.overrides {
            return self;
        }
        Entry { key: hash(format!("{} {overrides:?}", self.key)), overrides, ..self }
    }

    pub(super) fn is_called(&self, name: &str) -> bool {
        let wanted = plain(name);
        std::iter::once(&self.name).chain(&self.aliases).any(|own| plain(own) == wanted)
    }

    pub(super) fn has_digest(&self, name: &str) -> bool {
        let digits = name.rsplit_once("sha256").map_or(name, |(_, rest)| rest.trim_start_matches([':', '-']));
        digits.len() >= SHORTEST_DIGEST && self.digest.starts_with(&digits.to_ascii_lowercase())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.fault.clone().map_or(Ok(()), |fault| Err(Error::Unsupported(fault)))
    }

    /// Adds the model's name to an error that knows only its blob's.
    pub(super) fn explain(&self, error: Error) -> Error {
        match error {
            Error::Unsupported(_) | Error::Corrupt(_) | Error::NotFound(_) if self.manifest.is_some() => {
                Error::Unsupported(super::ollama::cannot_run(&self.name, &error))
            }
            error => error,
        }
    }

    pub(super) fn read(&self, shared: &Options) -> Result<Blueprint> {
        let location = Location { path: self.path.clone(), projector: self.projector.clone(), quant: self.quant };
        Blueprint::read(&location, self.options(shared))
    }

    /// What to load it with.
    pub(super) fn options(&self, shared: &Options) -> Options {
        let mut options = shared.clone();
        options.projector = self.projector.clone().filter(|_| self.needs_projector);
        options.loras.clone_from(&self.loras);
        options.window = shared.window.or(self.preset.window);
        let Overrides { chat_template, speculation, logit_bias } = self.overrides.clone();
        options.chat_template = chat_template.or(options.chat_template);
        options.speculation = speculation.unwrap_or(options.speculation);
        options.sampling.logit_bias = logit_bias.unwrap_or(options.sampling.logit_bias);
        options
    }
}

/// A name without what may be left out of it.
pub(super) fn plain(name: &str) -> String {
    let name = name.trim().to_lowercase();
    let name = name.strip_suffix(":latest").unwrap_or(&name);
    let mut rest = after_hub(name).unwrap_or(name);
    for prefix in ["https://", "registry.ollama.ai/", "library/"] {
        rest = rest.strip_prefix(prefix).unwrap_or(rest);
    }
    rest.strip_suffix(".gguf").unwrap_or(rest).to_owned()
}
