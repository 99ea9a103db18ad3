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

/// What a request asks of its model's stay in memory.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stay {
    /// How long it stays once idle, from now on. [`Duration::MAX`] is for good.
    pub keep_alive: Option<Duration>,
    /// The window that it starts with, if it has to be loaded.
    pub window: Option<usize>,
}

pub(super) struct LoadedModel {
    pub entry: Arc<Entry>,
    pub model: Model,
    pub leases: usize,
    pub last_used: Instant,
    pub keep_alive: Duration,
    pub draining: bool,
}

impl LoadedModel {
    /// How much longer it would stay, were no request to come.
    pub fn time_left(&self) -> Duration {
        if self.leases > 0 { self.keep_alive } else { self.keep_alive.saturating_sub(self.last_used.elapsed()) }
    }
}

pub(super) struct Waiter {
    pub entry: Arc<Entry>,
    pub stay: Stay,
    pub reply: flume::Sender<Result<Model>>,
}

#[derive(Default)]
pub(super) struct State {
    pub models: Vec<LoadedModel>,
    pub waiters: VecDeque<Waiter>,
    /// The totals of the models that have left.
    pub past: Snapshot,
    pub closing: bool,
}

#[derive(Default)]
pub(super) struct LoadedModels {
    state: Mutex<State>,
    /// Wakes the loader.
    pub changed: Condvar,
}

impl LoadedModels {
    /// No lease may be dropped while this is held.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A handle that keeps the entry's model loaded, if it is and may take new requests.
    pub fn lease(self: &Arc<Self>, state: &mut State, entry: &Arc<Entry>, stay: Stay) -> Option<Model> {
        let loaded_model = state.models.iter_mut().find(|one| one.entry.key == entry.key && !one.draining)?;
        (loaded_model.entry, loaded_model.last_used) = (entry.clone(), Instant::now());
        loaded_model.keep_alive = stay.keep_alive.unwrap_or(loaded_model.keep_alive);
        loaded_model.leases += 1;
        Some(loaded_model.model.leased(EntryLease { loaded: self.clone(), entry: entry.clone() }))
    }
}

/// Counts as a use of a model for as long as a handle or a stream holds it.
struct EntryLease {
    loaded: Arc<LoadedModels>,
    entry: Arc<Entry>,
}

impl Lease for EntryLease {
    fn preset(&self) -> &Preset {
        &self.entry.preset
    }
}

impl Drop for EntryLease {
    fn drop(&mut self) {
        let mut state = self.loaded.state();
        let awaited = !state.waiters.is_empty();
        if let Some(loaded_model) = state.models.iter_mut().find(|one| one.entry.key == self.entry.key) {
            (loaded_model.leases, loaded_model.last_used) = (loaded_model.leases - 1, Instant::now());
            if loaded_model.leases == 0 && (awaited || loaded_model.keep_alive < Duration::MAX) {
                self.loaded.changed.notify_one();
            }
        }
    }
}
