//! Many models by name, loaded on demand onto one engine and under one memory budget.

mod blobs;
mod create;
mod directives;
mod entry;
mod folder;
mod home;
mod loaded;
mod loader;
mod manifest;
mod modelfile;
mod ollama;
#[cfg(feature = "hub")]
mod pull;
mod sources;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

pub use blobs::{Digest, Upload};
pub use create::{Creation, Files};
pub use directives::{Directives, StoredMessage};
pub use entry::Entry;
pub use loaded::Stay;
use loaded::{LoadedModel, LoadedModels, Waiter};
use loader::Loader;
pub use modelfile::Modelfile;
pub use sources::{CatalogOptions, Offer, may_be_ollamas};
use sources::{ModelSources, find_among};
use tallow_models::source::Source;

use crate::engine::Engine;
use crate::{Download, Error, Info, Model, Options, Result, Snapshot, Tokenizer};

/// Models by name. They are loaded when asked for, and unloaded when idle or when another needs their memory.
///
/// A name, its `:latest`, an alias and a digest all lead to one loaded copy. A name is never taken for a path.
pub struct Catalog {
    sources: ModelSources,
    options: Options,
    loaded_models: Arc<LoadedModels>,
    loader: Option<JoinHandle<()>>,
    /// What has been read from each model's header, by [`Entry::key`].
    infos: Mutex<HashMap<String, Info>>,
}

/// A model that is in memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The entry by which it was last asked for.
    pub entry: Arc<Entry>,
    /// A handle for monitoring. Drop it soon: the catalog waits for that before it loads another model in its place.
    pub model: Model,
    /// When it will be unloaded, if no request comes.
    pub expires: Option<SystemTime>,
}

impl Catalog {
    /// Finds or downloads the models that are given, and checks their headers. It loads none.
    pub fn open(settings: CatalogOptions) -> Result<Catalog> {
        settings.options.validate()?;
        let engine = Engine::for_host(&settings.options)?;
        let sources = ModelSources::open(&settings)?;
        let CatalogOptions { options, max_loaded, keep_alive, .. } = settings;
        let loaded_models = Arc::<LoadedModels>::default();
        let loader = Loader {
            loaded_models: loaded_models.clone(),
            engine,
            options: options.clone(),
            max_loaded: max_loaded.max(1),
            keep_alive,
        };
        let thread = std::thread::Builder::new().name("tallow-catalog".into()).spawn(|| loader.run());
        let thread = thread.map_err(|error| Error::Engine(format!("cannot start the catalog's thread: {error}.")))?;
        let catalog = Catalog { sources, options, loaded_models, loader: Some(thread), infos: Mutex::default() };
        // A lone model is about to be loaded, which checks its header anyway.
        if catalog.given().len() > 1 {
            for entry in catalog.given() {
                catalog.info(entry)?;
            }
        }
        Ok(catalog)
    }

    /// The entries of [`CatalogOptions::models`].
    pub fn given(&self) -> &[Arc<Entry>] {
        &self.sources.given
    }

    /// Every entry. Of two with one name, the first hides the second. It reads folders.
    ///
    /// A loaded model that is no longer among them, because its files were replaced or deleted, is unloaded once
    /// it is idle.
    pub fn list(&self) -> Vec<Arc<Entry>> {
        self.rescan()
    }

    /// Reads the entries anew, and drops the loaded models and cached [`Info`]s that belong to none of them.
    fn rescan(&self) -> Vec<Arc<Entry>> {
        // These are noted first, so that a model which appears and is loaded meanwhile is not taken for a missing one.
        let loaded_entries = self.loaded_entries();
        let entries = self.sources.list();
        let keys: HashSet<&String> = entries.iter().map(|entry| &entry.key).collect();
        for entry in &loaded_entries {
            if !keys.contains(&entry.key) {
                self.unload(entry);
            }
        }
        self.infos().retain(|key, _| keys.contains(key));
        entries
    }

    /// The entry with this name, alias or digest. Unless one that was given has the name, it calls [`Catalog::list`].
    pub fn find(&self, name: &str) -> Result<Arc<Entry>> {
        find_among(self.given(), name).or_else(|_| find_among(&self.list(), name))
    }

    /// The entry of the loaded model with this name, alias or digest, even if its files are gone. It reads no folder.
    pub fn find_loaded(&self, name: &str) -> Option<Arc<Entry>> {
        find_among(&self.loaded_entries(), name).ok()
    }

    fn loaded_entries(&self) -> Vec<Arc<Entry>> {
        self.loaded_models.lock().models.iter().map(|loaded| loaded.entry.clone()).collect()
    }

    fn infos(&self) -> MutexGuard<'_, HashMap<String, Info>> {
        self.infos.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The metadata of an entry's model. The first call reads its header.
    pub fn info(&self, entry: &Entry) -> Result<Info> {
        entry.check_runnable()?;
        if let Some(info) = self.infos().get(&entry.key) {
            return Ok(info.clone());
        }
        let spec = entry.read_spec(&self.options).map_err(|error| entry.explain(error))?;
        let info = Info::new(&spec.definition, &entry.options(&self.options));
        Ok(self.infos().entry(entry.key.clone()).or_insert(info).clone())
    }

    /// Reads an entry's tokenizer and chat template.
    pub fn tokenizer(&self, entry: &Entry) -> Result<Tokenizer> {
        entry.check_runnable()?;
        let options = entry.options(&self.options);
        let read = || Tokenizer::read(&Source::open_with(&entry.path, &options.overrides)?, &options);
        read().map_err(|error| entry.explain(error))
    }

    /// The entry's model, once it is loaded. It stays loaded for as long as the handle, or a stream of it, lives.
    pub async fn acquire(&self, entry: &Arc<Entry>, stay: Stay) -> Result<Model> {
        entry.check_runnable()?;
        let (reply, result) = flume::bounded(1);
        {
            let mut state = self.loaded_models.lock();
            if let Some(model) = self.loaded_models.lease(&mut state, entry, stay) {
                return Ok(model);
            }
            if state.waiters.len() >= self.options.max_queue.saturating_add(self.options.parallel) {
                state.totals.refused += 1;
                return Err(Error::Busy);
            }
            state.waiters.push_back(Waiter { entry: entry.clone(), stay, reply });
        }
        self.loaded_models.changed.notify_one();
        result.recv_async().await.map_err(|_| Error::engine_gone())?
    }

    /// Has the entry's model unloaded as soon as it is idle.
    pub fn unload(&self, entry: &Entry) {
        let mut state = self.loaded_models.lock();
        if let Some(loaded) = state.find_mut(entry) {
            loaded.keep_alive = Duration::ZERO;
        }
        self.loaded_models.changed.notify_one();
    }

    /// The models in memory, the most recently used first.
    pub fn loaded(&self) -> Vec<Loaded> {
        let state = self.loaded_models.lock();
        let mut unexpired = Vec::from_iter(state.models.iter().filter(|loaded| !loaded.is_expired()));
        unexpired.sort_by_key(|loaded| Reverse(loaded.last_used));
        let describe = |loaded: &LoadedModel| Loaded {
            entry: loaded.entry.clone(),
            model: loaded.model.clone(),
            expires: SystemTime::now().checked_add(loaded.time_left()),
        };
        unexpired.into_iter().map(describe).collect()
    }

    /// The entry's model, if it is in memory. See [`Loaded::model`].
    pub fn peek(&self, entry: &Entry) -> Option<Model> {
        let state = self.loaded_models.lock();
        state.find(entry).map(|loaded| loaded.model.clone())
    }

    /// The sum over all models, with the totals of those that were unloaded. It has no slots, and never waits for a
    /// step or a load.
    pub fn snapshot(&self) -> Snapshot {
        let state = self.loaded_models.lock();
        let mut sum = Snapshot { queued: state.waiters.len(), ..state.totals.clone() };
        for loaded in &state.models {
            sum.add(&loaded.model.snapshot());
        }
        sum
    }

    /// Downloads a model, and keeps it under its name: `[hf.co/]owner/name[:quant]` from Hugging Face, `name[:tag]` from
    /// Ollama's registry, or `[http://]host/owner/name[:tag]` from another.
    pub fn pull(&self, name: &str, progress: impl Fn(Download)) -> Result<Arc<Entry>> {
        self.sources.pull(name, &progress).map(Arc::new)
    }

    /// Gives an entry's model another name, which is kept across restarts.
    pub fn copy(&self, entry: &Entry, name: &str) -> Result<Arc<Entry>> {
        self.sources.copy(entry, name).map(Arc::new)
    }

    /// Forgets a model that was pulled, created or copied. What was downloaded or copied for it is deleted with the last name that uses it.
    pub fn remove(&self, entry: &Entry) -> Result<()> {
        self.sources.remove(entry)?;
        // This unloads the model, unless another name leads to it.
        self.rescan();
        Ok(())
    }
}

impl Drop for Catalog {
    fn drop(&mut self) {
        self.loaded_models.lock().closing = true;
        self.loaded_models.changed.notify_one();
        if let Some(thread) = self.loader.take() {
            thread.join().ok();
        }
        // The models are taken out first, so that they are dropped after the lock is released.
        let models = std::mem::take(&mut self.loaded_models.lock().models);
        drop(models);
    }
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Catalog").field("given", &self.given()).finish_non_exhaustive()
    }
}
