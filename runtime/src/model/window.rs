//! A model's current context length. Changing it counts as a reload, but affects only the streams to come: weights,
//! cached pages and running streams stay as they are.

use std::sync::atomic::Ordering::Relaxed;

use super::Model;
use crate::exec::{PAGE_TOKENS, pages_for};
use crate::memory::Allowance;
use crate::{Error, Result};

const MIN_WINDOW: usize = 4;

impl Model {
    /// The window that was last asked for, or else the plan's.
    pub fn window(&self) -> usize {
        self.inner.window.load(Relaxed)
    }

    /// The window of a request that names none: the larger of [`Model::window`] and the plan's.
    pub fn default_window(&self) -> usize {
        self.window().max(self.plan().window)
    }

    /// Makes `window` the current one, as [`Request::window`](crate::Request::window) does. If memory cannot hold it,
    /// the model stays as it was.
    pub fn set_window(&self, window: usize) -> Result<()> {
        if self.start_with_window(window)? {
            self.inner.reloads.fetch_add(1, Relaxed);
            tracing::info!("{:?} reloaded its plan for a window of {} tokens", self.info().name, self.window());
        }
        Ok(())
    }

    /// Like [`Model::set_window`], but counts no reload. Tells whether the window changed.
    pub(crate) fn start_with_window(&self, window: usize) -> Result<bool> {
        let window = self.window_for(Some(window));
        claim_pages(&self.inner.allowance, window)?;
        Ok(self.inner.window.swap(window, Relaxed) != window)
    }

    /// Whether a stream with this window takes LongRoPE's second set of frequencies.
    pub(super) fn takes_long_rope(&self, window: usize) -> bool {
        self.graph().long_rope_above().is_some_and(|original_window| window > original_window)
    }

    /// The window that a request gets. One that asks for none gets at least the plan's, so that a client who asks for a
    /// small window does not shorten those of other clients.
    pub(super) fn window_for(&self, asked: Option<usize>) -> usize {
        match asked {
            Some(window) => window.max(MIN_WINDOW).min(self.info().trained_window),
            None => self.default_window(),
        }
    }
}

/// Claims one window's pages from the budget, so that a lone stream can always fill it.
pub(super) fn claim_pages(allowance: &Allowance, window: usize) -> Result<()> {
    allowance.claim(pages_for(window)).map_err(|pages| {
        let most = pages * PAGE_TOKENS;
        Error::OutOfMemory(format!("a window of {window} tokens does not fit in memory. Ask for at most {most}."))
    })
}
