//! The thread that loads and unloads a catalog's models, one at a time.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::entry::Origin;
use super::loaded::{LoadedModel, LoadedModels, State};
use super::{Entry, Stay};
use crate::engine::Engine;
use crate::error::catch_panic;
use crate::model::ModelSpec;
use crate::{Error, Options, Result};

/// How often the loader checks whether waiters have hung up.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The longest that the loader sleeps. A longer wait could overflow the clock.
const MAX_SLEEP: Duration = Duration::from_secs(3600);

/// The loader unloads another model rather than cut a new one's default context length below this.
const MIN_USEFUL_WINDOW: usize = 8192;

/// How long an idle model stays loaded by default, unless it is one of the given models.
const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(300);

pub(super) struct Loader {
    pub loaded_models: Arc<LoadedModels>,
    pub engine: Arc<Engine>,
    pub options: Options,
    pub max_loaded: usize,
    pub keep_alive: Option<Duration>,
}

/// A model that waits for another to be unloaded. It is kept so that its headers are not read again for each try.
struct PendingLoad {
    /// Its [`Entry::key`].
    key: String,
    spec: ModelSpec,
}

impl Loader {
    /// Each round does one thing: it unloads a model, serves the first waiter, or sleeps. Loading and unloading are
    /// done without the lock, so requests for the other models go on meanwhile.
    pub fn run(self) {
        let mut pending: Option<PendingLoad> = None;
        loop {
            let mut state = self.loaded_models.lock();
            state.waiters.retain(|waiter| !waiter.reply.is_disconnected());
            if state.closing {
                return;
            }
            if state.waiters.is_empty() {
                pending = None;
                state.stop_draining();
            }
            // Expired models go before any load, so that a replaced file's old copy does not get another model evicted.
            if let Some(index) = state.models.iter().position(LoadedModel::is_expired) {
                self.unload(state, index);
                continue;
            }
            let Some(first_waiter) = state.waiters.front() else {
                self.sleep(state);
                continue;
            };
            let entry = first_waiter.entry.clone();
            let stay = first_waiter.stay;
            if state.find(&entry).is_some() {
                self.reply_to_waiters(state, &entry, None);
                continue;
            }
            let loaded_count = state.models.len();
            drop(state);

            let outcome = catch_panic(|| self.try_load(&entry, stay, loaded_count, &mut pending));
            let mut state = self.loaded_models.lock();
            match outcome {
                Ok(None) => self.evict_one(state),
                Ok(Some(loaded)) => {
                    state.models.push(loaded);
                    state.totals.loads += 1;
                    self.reply_to_waiters(state, &entry, None);
                }
                Err(error) => self.reply_to_waiters(state, &entry, Some(entry.explain(error))),
            }
        }
    }

    /// Loads the entry's model beside `loaded_count` others. If one of those has to be unloaded first, it leaves the
    /// model in `pending` and returns None.
    fn try_load(
        &self,
        entry: &Arc<Entry>,
        stay: Stay,
        loaded_count: usize,
        pending: &mut Option<PendingLoad>,
    ) -> Result<Option<LoadedModel>> {
        let mut spec = match pending.take().filter(|pending| pending.key == entry.key) {
            Some(pending) => pending.spec,
            None => entry.read_spec(&self.options)?,
        };
        let is_full = loaded_count >= self.max_loaded;
        if is_full || (loaded_count > 0 && !spec.fits(&self.engine, MIN_USEFUL_WINDOW)?) {
            *pending = Some(PendingLoad { key: entry.key.clone(), spec });
            return Ok(None);
        }
        self.load(spec, entry, stay).map(Some)
    }

    fn load(&self, spec: ModelSpec, entry: &Arc<Entry>, stay: Stay) -> Result<LoadedModel> {
        let start = Instant::now();
        let model = spec.load(self.engine.clone())?;
        if let Some(window) = stay.window {
            // A window that does not fit is no reason to fail the load. The request that asked for it gets the error.
            model.start_with_window(window).ok();
        }
        tracing::info!(target: "tallow::loads", "plan: {}", model.plan());
        let seconds = start.elapsed().as_secs_f64();
        tracing::info!(target: "tallow::loads", "{:?} is ready after {seconds:.2} s", entry.name);
        let default_keep_alive = if entry.origin == Origin::Given { Duration::MAX } else { DEFAULT_KEEP_ALIVE };
        Ok(LoadedModel {
            entry: entry.clone(),
            model,
            leases: 0,
            last_used: Instant::now(),
            keep_alive: self.keep_alive.unwrap_or(default_keep_alive),
            draining: false,
        })
    }

    /// Gives each waiter for this entry's model a lease, or `error` if the model is not loaded.
    fn reply_to_waiters(&self, mut state: MutexGuard<State>, entry: &Entry, error: Option<Error>) {
        state.stop_draining();
        let waiters = std::mem::take(&mut state.waiters);
        let mut replies = Vec::new();
        for waiter in waiters {
            if waiter.entry.key != entry.key {
                state.waiters.push_back(waiter);
                continue;
            }
            let lease = self.loaded_models.lease(&mut state, &waiter.entry, waiter.stay);
            let result = lease.ok_or_else(|| error.clone().unwrap_or_else(Error::engine_gone));
            replies.push((waiter.reply, result));
        }
        // Sending to a waiter who has hung up drops the lease, which takes the lock.
        drop(state);
        for (reply, result) in replies {
            reply.send(result).ok();
        }
    }

    /// Unloads an idle model. If all are busy, it drains one and waits. Either way it prefers a model that is draining
    /// already, and then the least recently used.
    fn evict_one(&self, mut state: MutexGuard<State>) {
        let eviction_order = |loaded: &LoadedModel| (loaded.leases > 0, !loaded.draining, loaded.last_used);
        let Some(victim) = (0..state.models.len()).min_by_key(|&index| eviction_order(&state.models[index])) else {
            return;
        };
        if state.models[victim].leases == 0 {
            self.unload(state, victim);
        } else {
            state.models[victim].draining = true;
            self.sleep(state);
        }
    }

    /// Returns once the model's memory is back in the budget.
    fn unload(&self, mut state: MutexGuard<State>, index: usize) {
        let LoadedModel { entry, model, .. } = state.models.remove(index);
        state.totals.add_totals(&model.snapshot());
        drop(state);
        model.unload();
        self.engine.synchronize();
        tracing::info!("{:?} is unloaded", entry.name);
    }

    /// Waits until the state changes, an idle model expires, or it is time to check on the waiters.
    fn sleep(&self, state: MutexGuard<State>) {
        let mut timeout = if state.waiters.is_empty() { MAX_SLEEP } else { POLL_INTERVAL };
        for idle in state.models.iter().filter(|loaded| loaded.leases == 0) {
            timeout = timeout.min(idle.time_left());
        }
        drop(self.loaded_models.changed.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner));
    }
}
