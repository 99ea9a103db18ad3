//! Many models by name, loaded on demand onto one engine and under one memory budget.

mod entry;
mod folder;
mod home;
mod loaded;
mod loader;
mod ollama;
mod sources;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

pub use entry::Entry;
pub use loaded::Stay;
use loaded::{LoadedModels, Waiter};
use loader::Loader;
pub use sources::{CatalogOptions, Offer};
use sources::{ModelSources, find_among};
use tallow_models::source::Source;

use crate::engine::Engine;
use crate::{Download, Error, Info, Model, Options, Result, Snapshot, Tokenizer};

/// Models by name. They load when asked for, and leave when idle or when another needs their room.
///
/// A name, its `:latest`, an alias and a digest all lead to one loaded copy. A name is never taken for a path.
pub struct Catalog {
    sources: ModelSources,
    options: Options,
    loaded: Arc<LoadedModels>,
    loader: Option<JoinHandle<()>>,
    infos: Mutex<HashMap<String, Info>>,
}

/// A model that is in memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// The entry by which it was last asked for.
    pub entry: Arc<Entry>,
    /// A handle to look at it with. The catalog waits for this to be dropped before it loads another in its place.
    pub model: Model,
    /// When it will leave, if no request comes.
    pub expires: Option<SystemTime>,
}

impl Catalog {
    /// Finds or downloads the models that are given, and checks their headers. It loads none.
    pub fn open(settings: CatalogOptions) -> Result<Catalog> {
        settings.options.validate()?;
        let (loaded, engine) = (Arc::<LoadedModels>::default(), Engine::for_host(&settings.options)?);
        let sources = ModelSources::open(&settings)?;
        let CatalogOptions { options, max_loaded, keep_alive, .. } = settings;
        let max_loaded = max_loaded.max(1);
        let loader = Loader { loaded: loaded.clone(), engine, options: options.clone(), max_loaded, keep_alive };
        let loader = std::thread::Builder::new().name("tallow-catalog".into()).spawn(|| loader.run());
        let loader = loader.map_err(|error| Error::Engine(format!("cannot start the catalog's thread: {error}.")))?;
        let catalog = Catalog { sources, options, loaded, loader: Some(loader), infos: Mutex::default() };
        // A lone one is about to be loaded, which checks it.
        if let several @ [_, _, ..] = catalog.given() {
            several.iter().try_for_each(|entry| catalog.info(entry).map(drop))?;
        }
        Ok(catalog)
    }

    /// The entries of [`CatalogOptions::models`].
    pub fn given(&self) -> &[Arc<Entry>] {
        &self.sources.given
    }

    /// Every entry. Of two with one name, the first hides the second. It reads folders.
    ///
    /// A loaded model that is no longer among them, because its files were replaced or deleted, leaves once it is idle.
    pub fn list(&self) -> Vec<Arc<Entry>> {
        self.rescan()
    }

    /// Reads the entries anew, and lets go of the models and facts that belong to none of them.
    fn rescan(&self) -> Vec<Arc<Entry>> {
        // These are noted first, so that a model which appears and is loaded meanwhile is not taken for a missing one.
        let loaded = self.loaded_entries();
        let entries = self.sources.list();
        let keys: HashSet<&String> = entries.iter().map(|entry| &entry.key).collect();
        loaded.iter().filter(|entry| !keys.contains(&entry.key)).for_each(|entry| self.unload(entry));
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
        self.loaded.state().models.iter().map(|loaded_model| loaded_model.entry.clone()).collect()
    }

    fn infos(&self) -> MutexGuard<'_, HashMap<String, Info>> {
        self.infos.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What an entry's model is. The first call reads its header.
    pub fn info(&self, entry: &Entry) -> Result<Info> {
        entry.check()?;
        if let Some(info) = self.infos().get(&entry.key) {
            return Ok(info.clone());
        }
        let blueprint = entry.read(&self.options).map_err(|error| entry.explain(error))?;
        let info = Info::new(&blueprint.definition, &entry.options(&self.options));
        Ok(self.infos().entry(entry.key.clone()).or_insert(info).clone())
    }

    /// Reads an entry's tokenizer and chat template.
    pub fn tokenizer(&self, entry: &Entry) -> Result<Tokenizer> {
        entry.check()?;
        let read = || Tokenizer::read(&Source::open(&entry.path)?, &entry.options(&self.options));
        read().map_err(|error| entry.explain(error))
    }

    /// The entry's model, once it is loaded. It stays for as long as the handle, or a stream of it, lives.
    pub async fn acquire(&self, entry: &Arc<Entry>, stay: Stay) -> Result<Model> {
        entry.check()?;
        let (reply, result) = flume::bounded(1);
        {
            let mut state = self.loaded.state();
            if let Some(model) = self.loaded.lease(&mut state, entry, stay) {
                return Ok(model);
            } else if state.waiters.len() >= self.options.max_queue.saturating_add(self.options.parallel) {
                state.past.refused += 1;
                return Err(Error::Busy);
            }
            state.waiters.push_back(Waiter { entry: entry.clone(), stay, reply });
        }
        self.loaded.changed.notify_one();
        result.recv_async().await.map_err(|_| Error::engine_gone())?
    }

    /// Has the entry's model leave as soon as it is idle.
    pub fn unload(&self, entry: &Entry) {
        let mut state = self.loaded.state();
        let loaded = state.models.iter_mut().filter(|loaded_model| loaded_model.entry.key == entry.key);
        loaded.for_each(|loaded_model| loaded_model.keep_alive = Duration::ZERO);
        self.loaded.changed.notify_one();
    }

    /// The models in memory, the most recently used first.
    pub fn loaded(&self) -> Vec<Loaded> {
        let state = self.loaded.state();
        let staying = state.models.iter().filter(|one| one.leases > 0 || !one.time_left().is_zero());
        let mut loaded = Vec::from_iter(staying);
        loaded.sort_by_key(|loaded_model| std::cmp::Reverse(loaded_model.last_used));
        let describe = |loaded_model: &loaded::LoadedModel| Loaded {
            entry: loaded_model.entry.clone(),
            model: loaded_model.model.clone(),
            expires: SystemTime::now().checked_add(loaded_model.time_left()),
        };
        loaded.into_iter().map(describe).collect()
    }

    /// The entry's model, if it is in memory. See [`Loaded::model`].
    pub fn peek(&self, entry: &Entry) -> Option<Model> {
        let state = self.loaded.state();
        state
            .models
            .iter()
            .find(|loaded_model| loaded_model.entry.key == entry.key)
            .map(|loaded_model| loaded_model.model.clone())
    }

    /// The sum over all models, with the totals of those that have left. It has no slots, and never waits for a step
    /// or a load.
    pub fn snapshot(&self) -> Snapshot {
        let state = self.loaded.state();
        let mut sum = Snapshot { queued: state.waiters.len(), ..state.past.clone() };
        state.models.iter().for_each(|loaded_model| sum.add(&loaded_model.model.snapshot()));
        sum
    }

    /// Downloads `hf.co/owner/name[:quant]`, and keeps it under that name.
    pub fn pull(&self, name: &str, progress: impl Fn(Download)) -> Result<Arc<Entry>> {
        self.sources.pull(name, &progress).map(Arc::new)
    }

    /// Gives an entry's model another name, for good.
    pub fn copy(&self, entry: &Entry, name: &str) -> Result<Arc<Entry>> {
        self.sources.copy(entry, name).map(Arc::new)
    }

    /// Forgets a model that was pulled or copied. What its pull downloaded is deleted with the last name that uses it.
    pub fn remove(&self, entry: &Entry) -> Result<()> {
        self.sources.remove(entry)?;
        // This unloads the model, unless another name leads to it.
        self.rescan();
        Ok(())
    }
}

impl Drop for Catalog {
    fn drop(&mut self) {
        self.loaded.state().closing = true;
        self.loaded.changed.notify_one();
        self.loader.take().map(JoinHandle::join);
        let loaded = std::mem::take(&mut self.loaded.state().models);
        drop(loaded);
    }
}

impl std::fmt::Debug for Catalog {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Catalog").field("given", &self.given()).finish_non_exhaustive()
    }
}
