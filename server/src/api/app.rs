//! What the handlers share: the model on offer, the server's settings, and threads for work that takes a while.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tallow::Model;
use tokio::sync::Semaphore;

use super::failure::{Failure, Kind};

/// Requests that are parsed or tokenized at once: enough that one huge prompt holds nobody up, and few enough that a
/// burst takes neither the engine's cores nor all memory.
const WORKERS: usize = 4;

/// The settings that belong to the server rather than to a model.
pub struct Policy {
    pub cache_prompt: bool,
    pub ignore_eos: bool,
    pub slot_folder: Option<PathBuf>,
}

/// A loaded model, and what the API calls it.
pub struct Served {
    pub model: Model,
    pub name: String,
    pub aliases: Vec<String>,
    /// The path or repository that it was loaded from.
    pub source: String,
    /// When it was loaded, in Unix time.
    pub created: u64,
}

pub struct App {
    pub policy: Policy,
    served: OnceLock<Arc<Served>>,
    workers: Arc<Semaphore>,
}

impl App {
    pub fn new(policy: Policy) -> App {
        App { policy, served: OnceLock::new(), workers: Arc::new(Semaphore::new(WORKERS)) }
    }

    /// Ends the time in which every route answers that the model is loading.
    pub fn offer(&self, served: Served) {
        self.served.get_or_init(|| Arc::new(served));
    }

    /// The model that answers a request for `name`. A server with one model answers to any name.
    pub async fn resolve(&self, _name: Option<&str>) -> Result<Arc<Served>, Failure> {
        let loading = || Failure::new(Kind::Unavailable, "Loading model");
        self.served.get().cloned().ok_or_else(loading)
    }

    /// Runs CPU-bound work in order of arrival, and off the thread that serves connections.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let permit = Arc::clone(&self.workers).acquire_owned().await;
        off_thread(move || {
            // The work goes on after a hang-up, so the permit goes with it.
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
    tokio::task::spawn_blocking(work).await.map_err(fault)?
}
