//! The places where a catalog's entries come from, in the order in which a name is looked for.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tallow_models::source::after_hub;

use super::entry::{Entry, Origin, Overrides, plain};
use super::home::Home;
use super::{folder, ollama};
use crate::{Download, Error, Lora, Options, Result, Speculation, files};

const LONGEST_NAME: usize = 200;

/// A model that a catalog is given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Offer {
    /// What [`Model::load`](crate::Model::load) takes.
    pub model: String,
    /// Its name and then its aliases. Its file or repository name serves after them.
    pub names: Vec<String>,
    /// Its [`Options::projector`]. The one in [`CatalogOptions::options`] does not count.
    pub projector: Option<PathBuf>,
    /// Its [`Options::loras`], likewise.
    pub loras: Vec<Lora>,
    /// Its [`Options::chat_template`], in place of the one in [`CatalogOptions::options`].
    pub chat_template: Option<String>,
    /// Its [`Options::speculation`], likewise.
    pub speculation: Option<Speculation>,
    /// Its [`Sampling::logit_bias`](crate::Sampling::logit_bias), likewise.
    pub logit_bias: Option<Vec<(u32, f32)>>,
}

impl Offer {
    /// An offer under the model's own name.
    pub fn new(model: impl Into<String>) -> Offer {
        Offer {
            model: model.into(),
            names: Vec::new(),
            projector: None,
            loras: Vec::new(),
            chat_template: None,
            speculation: None,
            logit_bias: None,
        }
    }
}

/// What a [`Catalog`](super::Catalog) offers, and how. Start from [`CatalogOptions::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CatalogOptions {
    /// Models that are given one by one.
    pub models: Vec<Offer>,
    /// Folders of models.
    pub folders: Vec<PathBuf>,
    /// Where pulled and copied names are kept. By default `TALLOW_HOME`, or `~/.tallow`.
    pub home: Option<PathBuf>,
    /// An Ollama store, which is only read. By default `OLLAMA_MODELS`, or the one in Ollama's usual places.
    pub ollama: Option<PathBuf>,
    /// The most models in memory at once. Default 3.
    pub max_loaded: usize,
    /// How long an idle model stays. By default one of `models` stays for good, and others five minutes.
    pub keep_alive: Option<Duration>,
    /// How every model is loaded. `kv_memory` caps the pages of all of them together.
    pub options: Options,
}

impl Default for CatalogOptions {
    fn default() -> Self {
        let stores = std::env::home_dir()
            .map(|home| home.join(".ollama/models"))
            .into_iter()
            .chain(["/usr/share/ollama/.ollama/models".into()]);
        CatalogOptions {
            models: Vec::new(),
            folders: Vec::new(),
            home: files::home(),
            ollama: files::path_in("OLLAMA_MODELS")
                .or(stores.into_iter().find(|store| store.join("manifests").is_dir())),
            max_loaded: 3,
            keep_alive: None,
            options: Options::default(),
        }
    }
}

pub(super) struct ModelSources {
    pub given: Vec<Arc<Entry>>,
    folders: Vec<PathBuf>,
    home: Option<Home>,
    ollama: Option<PathBuf>,
}

impl ModelSources {
    pub fn open(settings: &CatalogOptions) -> Result<ModelSources> {
        for folder in &settings.folders {
            let unreadable = |cause| Error::Io(format!("cannot read the folder {}: {cause}.", folder.display()));
            folder.read_dir().map_err(unreadable)?;
        }
        let (folders, home) = (settings.folders.clone(), settings.home.as_deref().map(Home::new));
        let mut sources = ModelSources { given: Vec::new(), folders, home, ollama: settings.ollama.clone() };
        for offer in &settings.models {
            let entry = sources.take(offer, &settings.options)?;
            let own = || std::iter::once(&entry.name).chain(offer.names.iter().skip(1));
            if let Some(name) = own().find(|name| sources.given.iter().any(|other| other.is_called(name))) {
                return Err(Error::Invalid(format!("two models are called {name:?}. Give one another --alias.")));
            }
            sources.given.push(Arc::new(entry));
        }
        Ok(sources)
    }

    fn take(&self, offer: &Offer, options: &Options) -> Result<Entry> {
        let (model, path) = (&offer.model, Path::new(&offer.model));
        let file_name = path.file_name().filter(|_| path.exists()).map(|name| name.to_string_lossy().into_owned());
        let entry = match (!path.exists()).then(|| self.find(model)) {
            Some(Ok(entry)) => Arc::unwrap_or_clone(entry),
            _ => {
                let location = crate::model::find(model, options)?;
                Entry::new(String::new(), location.path, location.projector, location.quant, Origin::Given)
            }
        };
        let entry = match offer.projector.clone() {
            None => entry,
            given => {
                let whole = Entry::new(String::new(), entry.path, given, entry.quant, Origin::Given);
                Entry { needs_projector: true, ..whole }.with_preset(entry.preset).adapted(entry.loras)
            }
        };
        let mut names = offer.names.iter().cloned().chain([file_name.unwrap_or_else(|| model.clone())]);
        let (name, aliases) = (names.next().unwrap_or_default(), names.collect());
        let overrides = Overrides {
            chat_template: offer.chat_template.clone(),
            speculation: offer.speculation.clone(),
            logit_bias: offer.logit_bias.clone(),
        };
        let entry = Entry { name, aliases, origin: Origin::Given, ..entry };
        Ok(entry.adapted(offer.loras.clone()).with_overrides(overrides))
    }

    pub fn list(&self) -> Vec<Arc<Entry>> {
        let folders = self.folders.iter().flat_map(|folder| folder::entries(folder));
        let stored =
            self.home.iter().flat_map(Home::entries).chain(self.ollama.iter().flat_map(|s| ollama::entries(s)));
        let mut entries = self.given.clone();
        for entry in folders.chain(stored) {
            if !entries.iter().any(|earlier| earlier.is_called(&entry.name)) {
                entries.push(Arc::new(entry));
            }
        }
        entries
    }

    fn find(&self, name: &str) -> Result<Arc<Entry>> {
        find_among(&self.given, name).or_else(|_| find_among(&self.list(), name))
    }

    fn home(&self) -> Result<&Home> {
        self.home.as_ref().ok_or_else(|| Error::Io("there is no home folder to keep names in. Set TALLOW_HOME.".into()))
    }

    pub fn pull(&self, name: &str, progress: &dyn Fn(Download)) -> Result<Entry> {
        let name = name.strip_prefix("https://").unwrap_or(name);
        check_name(name)?;
        if after_hub(name).is_none() {
            return Err(Error::Unsupported(format!(
                "Tallow pulls from Hugging Face, not from Ollama's registry. Pull hf.co/owner/name[:quant], or pull \
                 {name} with Ollama itself, whose store (OLLAMA_MODELS) Tallow reads."
            )));
        }
        self.home()?.pull(name, progress)
    }

    pub fn copy(&self, entry: &Entry, name: &str) -> Result<Entry> {
        check_name(name)?;
        if self.find(name).is_ok_and(|taken| matches!(taken.origin, Origin::Given | Origin::Folder)) {
            return Err(Error::Invalid(format!("{name:?} is one of the server's own models. Choose another name.")));
        }
        if !entry.loras.is_empty() && entry.origin == Origin::Given {
            return Err(Error::Invalid(format!(
                "{:?} has adapters from --lora. Give it another --alias instead.",
                entry.name
            )));
        }
        self.home()?.copy(entry, name)
    }

    pub fn remove(&self, entry: &Entry) -> Result<()> {
        let way_out = match entry.origin {
            Origin::Home => return self.home()?.remove(&entry.name),
            Origin::Given => "was given with -m. Start the server without it",
            Origin::Folder => "is in a folder of models. Delete its files there",
            Origin::Ollama => "is in Ollama's store, which Tallow only reads. Remove it with Ollama itself",
        };
        Err(Error::Invalid(format!("{:?} {way_out}.", entry.name)))
    }
}

/// The first entry with this name or alias, or else with this digest.
pub(super) fn find_among(entries: &[Arc<Entry>], name: &str) -> Result<Arc<Entry>> {
    let named = entries.iter().find(|entry| entry.is_called(name));
    let found = named.or_else(|| entries.iter().find(|entry| entry.has_digest(name)));
    found.cloned().ok_or_else(|| {
        let name: String = name.chars().take(LONGEST_NAME).collect();
        Error::UnknownModel(format!(
            "model '{}' not found. List the models on offer, or pull one as hf.co/owner/name[:quant].",
            name.escape_debug()
        ))
    })
}

fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-:/".contains(c);
    let parts_begin_well =
        name.split(['/', ':']).all(|part| part.starts_with(|c: char| c.is_alphanumeric() || c == '_'));
    if name.len() <= LONGEST_NAME && name.chars().all(allowed) && parts_begin_well && !plain(name).is_empty() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a model's name is [owner/]name[:tag], in up to {LONGEST_NAME} letters, digits and ._- characters."
    )))
}
