//! The places where a catalog's entries come from, in the order in which a name is looked for.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tallow_models::source::{RegistryName, after_hub, is_hub_name};

use super::entry::{Entry, Origin, Overrides, normalize_name};
use super::home::Home;
use super::{folder, ollama};
use crate::{Download, Error, Lora, Options, Result, Speculation, files};

const MAX_NAME_LEN: usize = 200;

/// A model that a catalog is given.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Offer {
    /// A path or a hub repository, as [`Model::load`](crate::Model::load) takes it, or `name:tag` in Ollama's registry.
    pub model: String,
    /// Its name and then its aliases. Its file or repository name is added as the last of these.
    pub names: Vec<String>,
    /// Its [`Options::projector`]. The one in [`CatalogOptions::options`] is ignored.
    pub projector: Option<PathBuf>,
    /// Its [`Options::loras`]. Those in [`CatalogOptions::options`] are ignored.
    pub loras: Vec<Lora>,
    /// Its [`Options::chat_template`], in place of the one in [`CatalogOptions::options`].
    pub chat_template: Option<String>,
    /// Its [`Options::speculation`], in place of the one in [`CatalogOptions::options`].
    pub speculation: Option<Speculation>,
    /// Its [`Sampling::logit_bias`](crate::Sampling::logit_bias), in place of the one in [`CatalogOptions::options`].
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
    /// Where pulled, created and copied models are kept. By default `TALLOW_HOME`, or `~/.tallow`.
    pub home: Option<PathBuf>,
    /// An Ollama store, which is only read. By default `OLLAMA_MODELS`, or the one in Ollama's usual places.
    pub ollama: Option<PathBuf>,
    /// The most models in memory at once. Default 3.
    pub max_loaded: usize,
    /// How long an idle model stays loaded. By default those of `models` stay forever, and others five minutes.
    pub keep_alive: Option<Duration>,
    /// How every model is loaded. `kv_memory` caps the pages of all of them together.
    pub options: Options,
}

impl Default for CatalogOptions {
    fn default() -> Self {
        CatalogOptions {
            models: Vec::new(),
            folders: Vec::new(),
            home: files::home(),
            ollama: files::path_from_env("OLLAMA_MODELS").or_else(find_ollama_store),
            max_loaded: 3,
            keep_alive: None,
            options: Options::default(),
        }
    }
}

/// The user's own Ollama store, or else that of Ollama's system service.
fn find_ollama_store() -> Option<PathBuf> {
    let user_store = std::env::home_dir().map(|home| home.join(".ollama/models"));
    let system_store = PathBuf::from("/usr/share/ollama/.ollama/models");
    user_store.into_iter().chain([system_store]).find(|store| store.join("manifests").is_dir())
}

pub(super) struct ModelSources {
    pub given: Vec<Arc<Entry>>,
    folders: Vec<PathBuf>,
    home: Option<Home>,
    ollama: Option<PathBuf>,
    offline: bool,
}

impl ModelSources {
    pub fn open(settings: &CatalogOptions) -> Result<ModelSources> {
        for folder in &settings.folders {
            let unreadable = |cause| Error::Io(format!("cannot read the folder {}: {cause}.", folder.display()));
            folder.read_dir().map_err(unreadable)?;
        }
        let mut sources = ModelSources {
            given: Vec::new(),
            folders: settings.folders.clone(),
            home: settings.home.as_deref().map(Home::new),
            ollama: settings.ollama.clone(),
            offline: settings.options.offline,
        };
        for offer in &settings.models {
            let entry = sources.resolve(offer, &settings.options)?;
            // The file name that is added as a last alias may clash, so that one file can be given under two names.
            let mut chosen_names = std::iter::once(&entry.name).chain(offer.names.iter().skip(1));
            if let Some(name) = chosen_names.find(|name| sources.given.iter().any(|other| other.is_called(name))) {
                return Err(Error::Invalid(format!("two models are called {name:?}. Give one another --alias.")));
            }
            sources.given.push(Arc::new(entry));
        }
        Ok(sources)
    }

    /// Makes the entry of a given model. That is a path if one exists, or else a name in the catalog, or else a model to
    /// download: a hub repository, or one of Ollama's registry. Without a tag, the latter is taken for a mistyped path.
    fn resolve(&self, offer: &Offer, options: &Options) -> Result<Entry> {
        let path = Path::new(&offer.model);
        let file_name = path.file_name().filter(|_| path.exists()).map(|name| name.to_string_lossy().into_owned());
        let listed = if path.exists() { None } else { self.find(&offer.model).ok() };
        let mut entry = match listed {
            Some(entry) => Arc::unwrap_or_clone(entry),
            None if !path.exists() && offer.model.contains(':') && is_in_ollamas_registry(&offer.model) => {
                self.pull(&offer.model, &|download| options.progress.report(download))?
            }
            None => {
                let location = crate::model::find(&offer.model, options)?;
                Entry::new(String::new(), location.path, location.projector, location.quant, Origin::Given)
            }
        };
        if offer.projector.is_some() {
            // The projector is part of the digest and the key, so the entry is made anew.
            let mut remade = Entry::new(String::new(), entry.path, offer.projector.clone(), entry.quant, Origin::Given);
            remade.needs_projector = true;
            entry = remade.with_directives(entry.directives)?.with_loras(entry.loras);
        }
        let mut names = offer.names.clone();
        names.push(file_name.unwrap_or_else(|| offer.model.clone()));
        entry.name = names.remove(0);
        entry.aliases = names;
        entry.origin = Origin::Given;
        let overrides = Overrides {
            chat_template: offer.chat_template.clone(),
            speculation: offer.speculation.clone(),
            logit_bias: offer.logit_bias.clone(),
        };
        Ok(entry.with_loras(offer.loras.clone()).with_overrides(overrides))
    }

    pub fn list(&self) -> Vec<Arc<Entry>> {
        let in_folders = self.folders.iter().flat_map(|folder| folder::entries(folder));
        let in_home = self.home.iter().flat_map(Home::entries);
        let in_ollama = self.ollama.iter().flat_map(|store| ollama::entries(store));
        let mut entries = self.given.clone();
        for entry in in_folders.chain(in_home).chain(in_ollama) {
            if !entries.iter().any(|earlier| earlier.is_called(&entry.name)) {
                entries.push(Arc::new(entry));
            }
        }
        entries
    }

    fn find(&self, name: &str) -> Result<Arc<Entry>> {
        find_among(&self.given, name).or_else(|_| find_among(&self.list(), name))
    }

    pub fn home(&self) -> Result<&Home> {
        self.home.as_ref().ok_or_else(|| Error::Io("there is no home folder to keep names in. Set TALLOW_HOME.".into()))
    }

    /// After `http://`, a registry that the name has gets plain HTTP.
    pub fn pull(&self, name: &str, progress: &dyn Fn(Download)) -> Result<Entry> {
        let insecure = name.starts_with("http://");
        let name = name.strip_prefix("https://").or(name.strip_prefix("http://")).unwrap_or(name);
        check_name(name)?;
        if let Some(parsed) = RegistryName::parse(name) {
            return self.pull_from_registry(name, parsed, insecure, progress);
        }
        if !is_hub_name(name) && after_hub(name).is_none() {
            return Err(Error::Invalid(format!(
                "{name} is not a name to pull. Write name[:tag] for Ollama's registry, or hf.co/owner/name[:quant]."
            )));
        }
        let name = if after_hub(name).is_some() { name.to_owned() } else { format!("hf.co/{name}") };
        self.home()?.pull(&name, self.offline, progress)
    }

    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn pull_from_registry(
        &self,
        name: &str,
        parsed: RegistryName,
        insecure: bool,
        progress: &dyn Fn(Download),
    ) -> Result<Entry> {
        if self.offline {
            return Err(Error::NotFound(format!(
                "{name} is not here, and --offline is set. Leave that out to pull it."
            )));
        }
        #[cfg(feature = "hub")]
        return super::pull::Pull { home: self.home()?, ollama: self.ollama.as_deref(), insecure, progress }
            .run(name, parsed);
        #[cfg(not(feature = "hub"))]
        return Err(Error::NotFound(format!("{name} is not here, and downloads need Tallow's `hub` feature.")));
    }

    /// Fails if a record could not have this name, or would be hidden under it.
    pub fn check_new_name(&self, name: &str) -> Result<()> {
        check_name(name)?;
        if self.find(name).is_ok_and(|taken| matches!(taken.origin, Origin::Given | Origin::Folder)) {
            return Err(Error::Invalid(format!("{name:?} is one of the server's own models. Choose another name.")));
        }
        Ok(())
    }

    pub fn copy(&self, entry: &Entry, name: &str) -> Result<Entry> {
        self.check_new_name(name)?;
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

fn is_in_ollamas_registry(name: &str) -> bool {
    RegistryName::parse(name).is_some_and(|parsed| parsed.is_ollamas())
}

/// Whether a name that is no path in `folder` may be that of a model in Ollama's registry. The start of a file's name,
/// such as `model` beside `model.gguf`, is a mistyped path, unless it has a tag.
pub fn may_be_ollamas(name: &str, folder: &Path) -> bool {
    let begins_a_file = |path: &PathBuf| path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name));
    is_in_ollamas_registry(name) && (name.contains(':') || !folder::children(folder).iter().any(begins_a_file))
}

/// The first entry with this name or alias, or else with this digest.
pub(super) fn find_among(entries: &[Arc<Entry>], name: &str) -> Result<Arc<Entry>> {
    let named = entries.iter().find(|entry| entry.is_called(name));
    let found = named.or_else(|| entries.iter().find(|entry| entry.has_digest(name)));
    found.cloned().ok_or_else(|| {
        let name: String = name.chars().take(MAX_NAME_LEN).collect();
        Error::UnknownModel(format!(
            "model '{}' not found. List the models on offer, or pull one.",
            name.escape_debug()
        ))
    })
}

fn check_name(name: &str) -> Result<()> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-:/".contains(c);
    let parts_begin_well =
        name.split(['/', ':']).all(|part| part.starts_with(|c: char| c.is_alphanumeric() || c == '_'));
    if name.len() <= MAX_NAME_LEN && name.chars().all(allowed) && parts_begin_well && !normalize_name(name).is_empty() {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "a model's name is [owner/]name[:tag], in up to {MAX_NAME_LEN} letters, digits and ._- characters."
    )))
}
