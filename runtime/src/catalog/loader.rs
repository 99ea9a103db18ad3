//! The thread that loads and unloads a catalog's models, one at a time.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::entry::Origin;
use super::loaded::{LoadedModel, LoadedModels, State};
use super::{Entry, Stay};
use crate::engine::Engine;
use crate::error::catch_panic;
use crate::model::Blueprint;
use crate::{Error, Options, Result};

/// How often it looks whether those who wait have hung up.
const POLL: Duration = Duration::from_millis(100);

/// The longest that it sleeps. A longer wait could overflow the clock.
const NAP: Duration = Duration::from_secs(3600);

/// Another model leaves rather than have a new one's default window cut below this.
const USEFUL_WINDOW: usize = 8192;

pub(super) struct Loader {
    pub loaded: Arc<LoadedModels>,
    pub engine: Arc<Engine>,
    pub options: Options,
    pub max_loaded: usize,
    pub keep_alive: Option<Duration>,
}

impl Loader {
    pub fn run(self) {
        // The model that is next, with its header read.
        let mut next: Option<(String, Blueprint)> = None;
        loop {
            let mut state = self.loaded.state();
            state.waiters.retain(|waiter| !waiter.reply.is_disconnected());
            if state.closing {
                return;
            }
            if state.waiters.is_empty() {
                next = None;
                state.models.iter_mut().for_each(|loaded_model| loaded_model.draining = false);
            }
            // These leave before anything is loaded, so that a replaced file's old copy takes no other model's room.
            if let Some(index) = state.models.iter().position(|one| one.leases == 0 && one.time_left().is_zero()) {
                self.unload(state, index);
                continue;
            }
            let Some((entry, stay)) = state.waiters.front().map(|first| (first.entry.clone(), first.stay)) else {
                self.sleep(state);
                continue;
            };
            if state.models.iter().any(|loaded_model| loaded_model.entry.key == entry.key) {
                self.answer(state, &entry, None);
                continue;
            }
            let others = state.models.len();
            drop(state);
            let outcome = catch_panic(|| {
                let blueprint = match next.take().filter(|(key, _)| *key == entry.key) {
                    Some((_, blueprint)) => blueprint,
                    None => entry.read(&self.options)?,
                };
                if others >= self.max_loaded || others > 0 && !blueprint.fits(&self.engine, USEFUL_WINDOW)? {
                    next = Some((entry.key.clone(), blueprint));
                    return Ok(None);
                }
                self.load(blueprint, &entry, stay).map(Some)
            });
            let mut state = self.loaded.state();
            match outcome {
                Ok(None) => self.make_room(state),
                Ok(Some(loaded_model)) => {
                    state.models.push(loaded_model);
                    state.past.loads += 1;
                    self.answer(state, &entry, None);
                }
                Err(error) => self.answer(state, &entry, Some(entry.explain(error))),
            }
        }
    }

    fn load(&self, blueprint: Blueprint, entry: &Arc<Entry>, stay: Stay) -> Result<LoadedModel> {
        let start = Instant::now();
        let model = blueprint.load(self.engine.clone())?;
        // One that does not fit is refused when the request itself comes.
        stay.window.map(|window| model.start_with_window(window));
        tracing::info!(target: "tallow::loads", "plan: {}", model.plan());
        tracing::info!(target: "tallow::loads", "{:?} is ready after {:.2} s", entry.name, start.elapsed().as_secs_f64());
        let usual = if entry.origin == Origin::Given { Duration::MAX } else { Duration::from_secs(300) };
        let keep_alive = self.keep_alive.unwrap_or(usual);
        Ok(LoadedModel {
            entry: entry.clone(),
            model,
            leases: 0,
            last_used: Instant::now(),
            keep_alive,
            draining: false,
        })
    }

    /// Gives all who wait for this entry's model their leases, or else `error`.
    fn answer(&self, mut state: MutexGuard<State>, entry: &Entry, error: Option<Error>) {
        state.models.iter_mut().for_each(|loaded_model| loaded_model.draining = false);
        let waiters = std::mem::take(&mut state.waiters);
        let mut replies = Vec::new();
        for waiter in waiters {
            if waiter.entry.key != entry.key {
                state.waiters.push_back(waiter);
                continue;
            }
            let lease = self.loaded.lease(&mut state, &waiter.entry, waiter.stay);
            replies.push((waiter.reply, lease.ok_or_else(|| error.clone().unwrap_or_else(Error::engine_gone))));
        }
        drop(state);
        replies.into_iter().for_each(|(reply, result)| _ = reply.send(result));
    }

    fn make_room(&self, mut state: MutexGuard<State>) {
        let rank = |(_, one): &(usize, &LoadedModel)| (one.leases > 0, !one.draining, one.last_used);
        match state.models.iter().enumerate().min_by_key(rank) {
            Some((index, loaded_model)) if loaded_model.leases == 0 => self.unload(state, index),
            Some((index, _)) => {
                state.models[index].draining = true;
                self.sleep(state);
            }
            None => {}
        }
    }

    fn unload(&self, mut state: MutexGuard<State>, index: usize) {
        let LoadedModel { entry, model, .. } = state.models.remove(index);
        state.past.add_totals(&model.snapshot());
        drop(state);
        model.unload();
        self.engine.catch_up();
        tracing::info!("{:?} is unloaded", entry.name);
    }

    fn sleep(&self, state: MutexGuard<State>) {
        let idle = state.models.iter().filter(|loaded_model| loaded_model.leases == 0);
        let time =
            idle.map(LoadedModel::time_left).fold(if state.waiters.is_empty() { NAP } else { POLL }, Duration::min);
        drop(self.loaded.changed.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner));
    }
}
