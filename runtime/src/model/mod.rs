//! The handle to a loaded model.

mod answer_format;
mod convert;
mod disk_cache;
mod draft;
mod embed;
mod generate;
mod info;
mod load;
mod loras;
mod open;
mod pairs;
mod prompt;
mod slots;
mod speculation;
mod stream;
mod tokenizer;
mod window;

use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::Duration;

pub use convert::convert;
pub use embed::{Embeddings, Inputs};
pub use info::{Info, Task};
pub(crate) use load::{ModelSpec, find};
pub use slots::SlotFile;
pub use stream::Stream;
use tallow_models::Definition;
pub use tokenizer::Tokenizer;

use crate::engine::Attached;
use crate::memory::Allowance;
use crate::scheduler::{AdmissionControl, Vocabulary};
use crate::{Options, Plan, Preset, Result, Snapshot};

/// A loaded model. Clones share it, and dropping the last clone and [`Stream`] frees its threads and memory.
#[derive(Clone)]
pub struct Model {
    inner: Arc<Inner>,
    /// Keeps a catalog from unloading the model. Only a handle that was acquired from a catalog has one.
    lease: Option<Arc<dyn Lease>>,
}

/// A catalog's record that a model is in use, which lasts until it is dropped.
pub(crate) trait Lease: Send + Sync {
    /// The defaults of the entry that the model was asked for by.
    fn preset(&self) -> &Preset;
}

/// What all handles to one model share.
struct Inner {
    engine: Attached,
    admission: Arc<AdmissionControl>,
    allowance: Arc<Allowance>,
    vocabulary: Arc<ModelVocabulary>,
    definition: Arc<Definition>,
    info: Info,
    plan: Plan,
    options: Options,
    loras: loras::Loras,
    /// See [`Model::window`].
    window: AtomicUsize,
    /// How often the window has changed.
    reloads: AtomicU64,
    /// Logs only once that this model's cache cannot be shifted.
    cannot_shift_warning: Once,
    /// Logs only once that a preset's Go template gives way to the model's own.
    own_template_notice: Once,
    /// It is made for the first request with a grammar.
    grammar_compiler: OnceLock<Result<crate::constraint::Compiler>>,
    /// One for each slot. A save or restore holds it while it has a copy of the slot in memory, so that copies cannot
    /// pile up.
    transfer_locks: Vec<Mutex<()>>,
}

/// The tokenizer, as the scheduler sees it.
struct ModelVocabulary {
    tokenizer: Tokenizer,
    /// The length of a row of logits, which may be padded beyond the tokenizer's last token.
    output_width: usize,
}

impl Vocabulary for ModelVocabulary {
    fn output_width(&self) -> usize {
        self.output_width
    }

    fn shown(&self, token: u32, markers: &[u32]) -> &[u8] {
        let text = &self.tokenizer.text;
        if text.is_control(token) && !markers.contains(&token) { &[] } else { text.token_bytes(token) }
    }

    fn ends_turn(&self, token: u32) -> bool {
        self.tokenizer.text.is_end(token)
    }
}

impl Model {
    pub(crate) fn leased(&self, lease: impl Lease + 'static) -> Model {
        Model { inner: self.inner.clone(), lease: Some(Arc::new(lease)) }
    }

    /// Waits until this is the last handle, and drops it. With no lease left, only monitoring holds others, briefly.
    pub(crate) fn unload(self) {
        while Arc::strong_count(&self.inner) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn graph(&self) -> &tallow_models::graph::Graph {
        &self.inner.definition.text.graph
    }

    pub(crate) fn cache_type(&self) -> crate::CacheType {
        self.inner.options.cache_type
    }

    fn preset(&self) -> Option<&Preset> {
        self.lease.as_ref().map(|lease| lease.preset())
    }

    /// Its tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.inner.vocabulary.tokenizer
    }

    /// Its metadata.
    pub fn info(&self) -> &Info {
        &self.inner.info
    }

    /// The plan that it was loaded by, which also has its number of slots.
    pub fn plan(&self) -> &Plan {
        &self.inner.plan
    }

    /// Its slots, pages and totals as of the last step. This never waits for a step.
    pub fn snapshot(&self) -> Snapshot {
        let merged_chats = self.tokenizer().merged_chats();
        let folded_chats = self.tokenizer().folded_chats();
        let reshaped_chats = self.tokenizer().reshaped_chats();
        let reloads = self.inner.reloads.load(Relaxed);
        Snapshot { reloads, merged_chats, folded_chats, reshaped_chats, ..self.inner.admission.snapshot() }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("info", self.info()).field("plan", self.plan()).finish_non_exhaustive()
    }
}
