//! What the handlers share: the models on offer, the server's settings, and threads for work that takes a while.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tallow::{Catalog, Entry, Model, Request, Stay};
use tokio::sync::Semaphore;

use super::failure::{Failure, Kind};
use super::memory::Budget;
use super::openai::ResponseStore;

/// How many requests each lane parses or tokenizes at once. It is more than one so that a huge prompt does not block
/// the others, and small so that a burst takes neither the engine's cores nor all memory.
const WORKERS: usize = 4;

/// Each lane has workers of its own, so that quick work never waits behind slow work.
#[derive(Clone, Copy)]
pub enum Lane {
    /// Parsing, rendering and tokenizing a body of ordinary size.
    Quick,
    /// Large bodies, and grammars.
    Slow,
    /// Prompts with images.
    Images,
}

/// The settings that belong to the server rather than to a model.
pub struct Policy {
    /// What each request starts from.
    pub defaults: Request,
    /// The tokens around the cursor that `/infill` keeps.
    pub infill_tokens: usize,
    /// Whether `/infill` puts the suffix before the prefix.
    pub suffix_first: bool,
    pub slot_folder: Option<PathBuf>,
    /// The longest pause in a request's body.
    pub idle_timeout: std::time::Duration,
    /// The size of the budget for all that requests make the server hold.
    pub request_memory: usize,
    /// The memory for recent responses of `/v1/responses`.
    pub response_memory: usize,
}

impl Policy {
    /// Gives a request that has no stop strings, or no format, those of the server.
    pub fn fill_in(&self, request: &mut Request) {
        if request.stop.is_empty() {
            request.stop.clone_from(&self.defaults.stop);
        }
        if request.format.is_none() {
            request.format.clone_from(&self.defaults.format);
        }
    }
}

/// A loaded model, and the catalog entry that the request named. The model stays loaded while this lives.
pub struct Served {
    pub model: Model,
    pub entry: Arc<Entry>,
}

pub struct App {
    pub policy: Policy,
    /// When the server started, in seconds of Unix time.
    pub(super) started: u64,
    catalog: OnceLock<Arc<Catalog>>,
    quick_workers: Arc<Semaphore>,
    slow_workers: Arc<Semaphore>,
    image_workers: Arc<Semaphore>,
    pub(super) memory: Arc<Budget>,
    pub(super) responses: Arc<ResponseStore>,
}

impl App {
    pub fn new(policy: Policy) -> App {
        App {
            memory: Budget::new(policy.request_memory),
            responses: Arc::new(ResponseStore::new(policy.response_memory)),
            policy,
            started: super::unix_time(),
            catalog: OnceLock::new(),
            quick_workers: Arc::new(Semaphore::new(WORKERS)),
            slow_workers: Arc::new(Semaphore::new(WORKERS)),
            image_workers: Arc::new(Semaphore::new(WORKERS)),
        }
    }

    /// Makes the server ready. Until this is called, routes that need the catalog answer 503, "Loading model".
    pub fn set_catalog(&self, catalog: Catalog) {
        self.catalog.get_or_init(|| Arc::new(catalog));
    }

    pub fn catalog(&self) -> Result<&Arc<Catalog>, Failure> {
        self.catalog.get().ok_or_else(|| Failure::new(Kind::Unavailable, "Loading model"))
    }

    /// Runs `work` on a blocking thread, because listing or describing models reads files.
    pub async fn with_catalog<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Catalog) -> tallow::Result<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let catalog = Arc::clone(self.catalog()?);
        off_thread(move || Ok(work(&catalog)?)).await
    }

    /// The entry with exactly this name.
    pub async fn find(&self, name: &str) -> Result<Arc<Entry>, Failure> {
        if let Some(entry) = self.catalog()?.given().iter().find(|entry| entry.name == name) {
            return Ok(Arc::clone(entry));
        }
        let name = name.to_owned();
        self.with_catalog(move |catalog| catalog.find(&name)).await
    }

    /// The entry that answers a request for `name`. A server given one model answers to any name with it.
    pub async fn entry(&self, name: Option<&str>) -> Result<Arc<Entry>, Failure> {
        let found = match name.filter(|name| !name.is_empty()) {
            Some(name) => self.find(name).await,
            None => Err(Failure::invalid("this server has several models. Name one in `model`.")),
        };
        match self.catalog()?.given() {
            [only] => Ok(found.unwrap_or_else(|_| Arc::clone(only))),
            _ => found,
        }
    }

    /// Waits until an entry's model is loaded.
    pub async fn load(&self, entry: Arc<Entry>, stay: Stay) -> Result<Arc<Served>, Failure> {
        Ok(Arc::new(Served { model: self.catalog()?.acquire(&entry, stay).await?, entry }))
    }

    /// Finds the entry for `name` as [`App::entry`] does, and waits until its model is loaded.
    pub async fn resolve(&self, name: Option<&str>) -> Result<Arc<Served>, Failure> {
        self.load(self.entry(name).await?, Stay::default()).await
    }

    /// Runs CPU-bound work in order of arrival in its lane, and off the thread that serves connections.
    pub(super) async fn compute<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let workers = match lane {
            Lane::Quick => &self.quick_workers,
            Lane::Slow => &self.slow_workers,
            Lane::Images => &self.image_workers,
        };
        let permit = Arc::clone(workers).acquire_owned().await;
        off_thread(move || {
            // The work continues after the client hangs up, so it must own the permit.
            let _permit = permit;
            work()
        })
        .await
    }
}

/// Runs work that may block on a thread of its own.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let fault = |_| Failure::new(Kind::Internal, "the request met an internal fault. The log says more.");
    let span = tracing::Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work)).await.map_err(fault)?
}
