//! The handle to a loaded model.

mod generate;
mod slots;

use std::fmt;
use std::sync::{Arc, Mutex};

pub use slots::SlotFile;
use tallow_kernels::cpu::Team;
use tallow_models::source::{Source, locate};
use tallow_models::{Definition, Generation, Quant};

use crate::engine::{Attached, Engine};
use crate::exec::{self, PAGE_TOKENS};
use crate::kv::{Allowance, Kv, pages_for};
use crate::scheduler::{Cost, Desk, Scheduler, Vocabulary};
use crate::{Error, Options, Plan, Result, Sampling, Snapshot, Tokenizer};

/// A loaded model. Clones share it, and dropping the last clone and [`Stream`](crate::Stream) frees its threads and memory.
#[derive(Clone)]
pub struct Model(Arc<Loaded>);

struct Loaded {
    engine: Attached,
    desk: Arc<Desk>,
    allowance: Arc<Allowance>,
    tokens: Arc<Tokens>,
    definition: Definition,
    info: Info,
    plan: Plan,
    options: Options,
    /// One per slot, held while a copy of its state is in memory, so that copies cannot pile up.
    transfers: Vec<Mutex<()>>,
}

/// The tokenizer, and the model's rows of logits, which may be padded beyond it.
struct Tokens {
    tokenizer: Tokenizer,
    logits: usize,
}

impl Vocabulary for Tokens {
    fn logits(&self) -> usize {
        self.logits
    }

    fn shown(&self, token: u32) -> &[u8] {
        let text = &self.tokenizer.text;
        if text.is_control(token) { &[] } else { text.token_bytes(token) }
    }

    fn ends_turn(&self, token: u32) -> bool {
        self.tokenizer.text.is_end(token)
    }
}

/// What a loaded model is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Info {
    /// The name that its files give it.
    pub name: String,
    /// Its architecture, such as `llama`.
    pub architecture: String,
    /// Values in its weights.
    pub parameters: u64,
    /// Logits per token. Token ids are below this.
    pub vocabulary: usize,
    /// The window that it was trained with.
    pub trained_window: usize,
    /// The sampling of a request that sets none: the options', then the model's own, then Tallow's.
    pub sampling: Sampling,
    /// The token limit of a request that names none.
    pub max_tokens: Option<usize>,
}

/// Finds or downloads a model's files, and tells what to quantize them to.
pub(crate) fn open(model: &str, options: &Options) -> Result<(Source, Option<Quant>)> {
    let location = locate(model, &|download| options.progress.report(download))?;
    Ok((Source::open(&location.path)?, options.quant.or(location.quant)))
}

/// The sampling that a model recommends, if it is usable.
fn recommended(generation: &Generation) -> Sampling {
    let Generation { temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n } = *generation;
    let repeat_last_n = repeat_last_n.map(|count| count.try_into().unwrap_or(usize::MAX));
    let sampling = Sampling { temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n, ..Sampling::default() };
    sampling.validate(0).map(|()| sampling).unwrap_or_else(|cause| {
        tracing::warn!("the model's own sampling settings are ignored: {cause}");
        Sampling::default()
    })
}

impl Model {
    /// Loads a GGUF file, a transformers folder, or `owner/name[:quant]` from the hub. The [`Plan`] is checked against
    /// memory before anything is allocated.
    pub fn load(model: &str, options: Options) -> Result<Model> {
        options.validate()?;
        let (source, quant) = open(model, &options)?;
        let definition = Definition::read(&source, quant)?;
        let (graph, plan) = (&definition.graph, Plan::for_host(&definition, &options)?);
        let tokens = Arc::new(Tokens { tokenizer: Tokenizer::read(&source, &options)?, logits: graph.vocabulary() });
        drop(source);
        options.sampling.validate(tokens.logits).map_err(Error::Invalid)?;
        let info = Info {
            name: definition.name.clone(),
            architecture: definition.architecture.clone(),
            parameters: graph.weights.iter().map(|weight| (weight.rows * weight.cols) as u64).sum(),
            vocabulary: tokens.logits,
            trained_window: definition.trained_window,
            sampling: options.sampling.clone().or(&recommended(&definition.generation)).or(&Sampling::BUILT_IN),
            max_tokens: options.max_tokens,
        };

        let team = Team::new(plan.threads);
        let read_rows = |weight: &_, rows, out: &mut _| Ok(definition.read_rows(weight, rows, out)?);
        let executor = exec::load(graph, &read_rows, &team, &options)?;
        let engine = Engine::start(team, plan.kv_budget)?;
        let pool = (plan.kv_bytes / plan.page_bytes) as usize;
        let (allowance, desk) = (Allowance::new(engine.budget.clone(), plan.page_bytes, pool), Desk::new(&options));
        claim_window(&allowance, plan.window)?;
        let kv = Kv::new(executor, allowance.clone(), plan.parallel);
        let engine = engine.attach(Scheduler::new(kv, tokens.clone(), Cost::of(graph), desk.clone(), &options));
        let transfers = (0..plan.parallel).map(|_| Mutex::new(())).collect();
        Ok(Model(Arc::new(Loaded { engine, desk, allowance, tokens, definition, info, plan, options, transfers })))
    }

    /// Its tokenizer and chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokens.tokenizer
    }

    /// What it is.
    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// The plan that it was loaded by, which also has its window and number of slots.
    pub fn plan(&self) -> &Plan {
        &self.0.plan
    }

    /// Its slots, pages and totals as of the last step. This never waits for a step.
    pub fn snapshot(&self) -> Snapshot {
        self.0.desk.snapshot()
    }
}

fn claim_window(allowance: &Allowance, window: usize) -> Result<()> {
    allowance.claim(pages_for(window)).map_err(|pages| {
        let most = pages * PAGE_TOKENS;
        Error::OutOfMemory(format!("a window of {window} tokens does not fit in memory. Ask for at most {most}."))
    })
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("info", self.info()).field("plan", self.plan()).finish_non_exhaustive()
    }
}
