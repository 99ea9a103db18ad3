//! The handle to a loaded model.

mod convert;
mod draft;
mod embed;
mod generate;
mod info;
mod load;
mod prompt;
mod shape;
mod slots;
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
pub(crate) use load::{Blueprint, find};
pub use slots::SlotFile;
pub use stream::Stream;
use tallow_models::Definition;
pub use tokenizer::Tokenizer;

use crate::engine::{Attached, Engine};
use crate::memory::Allowance;
use crate::scheduler::{AdmissionControl, Vocabulary};
use crate::{Options, Plan, Preset, Result, Snapshot};

/// A loaded model. Clones share it, and dropping the last clone and [`Stream`] frees its threads and memory.
#[derive(Clone)]
pub struct Model {
    loaded: Arc<Loaded>,
    /// A handle from a catalog has one.
    lease: Option<Arc<dyn Lease>>,
}

/// A catalog's record that a model is in use, which lasts until it is dropped.
pub(crate) trait Lease: Send + Sync {
    /// The defaults of the entry that the model was asked for by.
    fn preset(&self) -> &Preset;
}

struct Loaded {
    engine: Attached,
    admission: Arc<AdmissionControl>,
    allowance: Arc<Allowance>,
    tokens: Arc<Tokens>,
    definition: Definition,
    info: Info,
    plan: Plan,
    options: Options,
    window: AtomicUsize,
    reloads: AtomicU64,
    /// Whether the log has said that cache reuse is of no use.
    cannot_shift: Once,
    /// Made for the first request with a grammar.
    compiler: OnceLock<Result<crate::constraint::Compiler>>,
    /// One per slot, held while a copy of its state is in memory, so that copies cannot pile up.
    transfers: Vec<Mutex<()>>,
}

/// The tokenizer, and the model's rows of logits, which may be padded beyond it.
struct Tokens {
    tokenizer: Tokenizer,
    logits: usize,
}

impl Vocabulary for Tokens {
    fn output_width(&self) -> usize {
        self.logits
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
    /// Loads a GGUF file, a transformers folder, or `owner/name[:quant]` from the hub. The [`Plan`] is checked against
    /// memory before anything is allocated.
    pub fn load(model: &str, options: Options) -> Result<Model> {
        options.validate()?;
        let engine = Engine::for_host(&options)?;
        Blueprint::read(&find(model, &options)?, options)?.load(engine)
    }

    pub(crate) fn leased(&self, lease: impl Lease + 'static) -> Model {
        Model { loaded: self.loaded.clone(), lease: Some(Arc::new(lease)) }
    }

    /// Drops it once the other handles are gone. Only monitoring holds any, and briefly.
    pub(crate) fn unload(self) {
        while Arc::strong_count(&self.loaded) > 1 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(crate) fn graph(&self) -> &tallow_models::graph::Graph {
        &self.loaded.definition.text.graph
    }

    pub(crate) fn cache_type(&self) -> crate::CacheType {
        self.loaded.options.cache_type
    }

    fn preset(&self) -> Option<&Preset> {
        self.lease.as_ref().map(|lease| lease.preset())
    }

    /// Its tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.loaded.tokens.tokenizer
    }

    /// What it is.
    pub fn info(&self) -> &Info {
        &self.loaded.info
    }

    /// The plan that it was loaded by, which also has its number of slots.
    pub fn plan(&self) -> &Plan {
        &self.loaded.plan
    }

    /// Its slots, pages and totals as of the last step. This never waits for a step.
    pub fn snapshot(&self) -> Snapshot {
        let [merged_chats, folded_chats] = self.tokenizer().repairs();
        let reloads = self.loaded.reloads.load(Relaxed);
        Snapshot { reloads, merged_chats, folded_chats, ..self.loaded.admission.snapshot() }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("info", self.info()).field("plan", self.plan()).finish_non_exhaustive()
    }
}
