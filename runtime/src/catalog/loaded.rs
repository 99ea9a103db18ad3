//! Which models are loaded, who uses them, and who waits for one.
//!
//! Requests for models that are not loaded are served in order. When the first of them needs room and every model is
//! busy, the least recently used one *drains*: new requests for it wait their turn. So nobody starves.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Entry;
use crate::model::Lease;
use crate::{Model, Preset, Result, Snapshot};

/// How a request wants its model to be loaded and kept in memory.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stay {
    /// How long the model stays loaded once it is idle, from now on. [`Duration::MAX`] means forever.
    pub keep_alive: Option<Duration>,
    /// The context length that the model starts with, if it has to be loaded.
    pub window: Option<usize>,
}

pub(super) struct LoadedModel {
    /// The entry by which it was last asked for.
    pub entry: Arc<Entry>,
    pub model: Model,
    /// How many requests use it. It is unloaded only at 0.
    pub leases: usize,
    pub last_used: Instant,
    pub keep_alive: Duration,
    /// Whether it takes no new requests, so that it becomes idle and can be unloaded for a waiter's model.
    pub draining: bool,
}

impl LoadedModel {
    /// How much longer it stays loaded if no request comes. The time runs only while it is idle.
    pub fn time_left(&self) -> Duration {
        if self.leases > 0 { self.keep_alive } else { self.keep_alive.saturating_sub(self.last_used.elapsed()) }
    }

    /// Whether it has been idle for all of its keep-alive time.
    pub fn is_expired(&self) -> bool {
        self.leases == 0 && self.time_left().is_zero()
    }
}

/// A request for a model that is not loaded, or is draining.
pub(super) struct Waiter {
    pub entry: Arc<Entry>,
    pub stay: Stay,
    pub reply: flume::Sender<Result<Model>>,
}

#[derive(Default)]
pub(super) struct State {
    /// No two of these have the same [`Entry::key`].
    pub models: Vec<LoadedModel>,
    pub waiters: VecDeque<Waiter>,
    /// The totals of the models that were unloaded, and the catalog's own counts of loads and refusals.
    pub totals: Snapshot,
    /// Tells the loader's thread to end.
    pub closing: bool,
}

impl State {
    /// The loaded copy that serves `entry`.
    pub fn find(&self, entry: &Entry) -> Option<&LoadedModel> {
        self.models.iter().find(|loaded| loaded.entry.key == entry.key)
    }

    pub fn find_mut(&mut self, entry: &Entry) -> Option<&mut LoadedModel> {
        self.models.iter_mut().find(|loaded| loaded.entry.key == entry.key)
    }

    /// Lets every model take new requests again.
    pub fn stop_draining(&mut self) {
        for loaded in &mut self.models {
            loaded.draining = false;
        }
    }
}

/// The state that a catalog, its loader and all leases share.
#[derive(Default)]
pub(super) struct LoadedModels {
    state: Mutex<State>,
    /// Wakes the loader.
    pub changed: Condvar,
}

impl LoadedModels {
    /// No lease may be dropped while the guard is held, because dropping one takes this lock.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A handle that keeps the entry's model loaded. None if the model is not loaded, or is draining.
    pub fn lease(self: &Arc<Self>, state: &mut State, entry: &Arc<Entry>, stay: Stay) -> Option<Model> {
        let loaded = state.find_mut(entry).filter(|loaded| !loaded.draining)?;
        loaded.entry = entry.clone();
        loaded.last_used = Instant::now();
        loaded.keep_alive = stay.keep_alive.unwrap_or(loaded.keep_alive);
        loaded.leases += 1;
        Some(loaded.model.leased(EntryLease { loaded_models: self.clone(), entry: entry.clone() }))
    }
}

/// Counts as a use of a model for as long as a handle or a stream holds it.
struct EntryLease {
    loaded_models: Arc<LoadedModels>,
    entry: Arc<Entry>,
}

impl Lease for EntryLease {
    fn preset(&self) -> &Preset {
        &self.entry.preset
    }
}

impl Drop for EntryLease {
    fn drop(&mut self) {
        let mut state = self.loaded_models.lock();
        let has_waiters = !state.waiters.is_empty();
        let Some(loaded) = state.find_mut(&self.entry) else { return };
        loaded.leases -= 1;
        loaded.last_used = Instant::now();
        // The loader has work only if it can now unload the model for a waiter, or must time its expiry.
        if loaded.leases == 0 && (has_waiters || loaded.keep_alive < Duration::MAX) {
            self.loaded_models.changed.notify_one();
        }
    }
}
