//! The handle to a loaded model.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tallow_kernels::cpu::Team;
use tallow_models::source::{Source, locate};
use tallow_models::{Definition, Generation, Quant};

use crate::engine::{Attached, Engine};
use crate::exec::{self, PAGE_TOKENS};
use crate::kv::saved::{Identity, Saved};
use crate::kv::{Allowance, Kv, pages_for};
use crate::output::Output;
use crate::scheduler::{Cost, Desk, Job, Scheduler, SlotAction, SlotWork, Vocabulary, Work};
use crate::tokenizer::check_ids;
use crate::{Error, Options, Plan, Prompt, Request, Result, Sampling, Snapshot, Stream, Tokenizer};

/// Each stop string looks at every byte of the answer, on the thread that all streams share.
const MOST_STOPS: usize = 256;
/// Alternatives for each token are sorted on that thread too, and kept until they are read.
const MOST_LOGPROBS: usize = 1024;

/// A loaded model. Clones share it, and dropping the last clone and [`Stream`] frees its threads and memory.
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
    /// The sampling of a request that sets none: the options', then the model's own.
    pub sampling: Sampling,
    /// The token limit of a request that names none.
    pub max_tokens: Option<usize>,
}

/// What was written to, or read from, a saved slot's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SlotFile {
    /// Tokens whose state it holds.
    pub tokens: usize,
    /// Its size.
    pub bytes: u64,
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
            sampling: options.sampling.clone().or(&recommended(&definition.generation)),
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
        Ok(Model(Arc::new(Loaded { engine, desk, allowance, tokens, definition, info, plan, options })))
    }

    /// Starts on a request. It is rendered, tokenized and checked on the calling thread, so bad input and a full queue
    /// are errors here, before any event.
    pub fn generate(&self, mut request: Request) -> Result<Stream> {
        let Loaded { info, plan, options, desk, .. } = &*self.0;
        let text = &self.tokenizer().text;
        self.check(&request)?;
        let (tokens, new_turn) = match &mut request.prompt {
            Prompt::Chat(chat) => (self.tokenizer().tokenize_chat(chat)?, !chat.continue_last),
            Prompt::Text(raw) => (text.encode(raw, true, true), false),
            Prompt::Tokens(ids) => (std::mem::take(ids), false),
        };
        let window = request.window.map_or(plan.window, |window| window.min(info.trained_window));
        if tokens.is_empty() {
            return Err(Error::Invalid("the prompt is empty. Give it at least one token.".into()));
        } else if tokens.len() > window {
            return Err(Error::PromptTooLong { tokens: tokens.len(), window });
        }
        check_ids(&tokens, info.vocabulary)?;
        claim_window(&self.0.allowance, window)?;

        request.sampling = request.sampling.or(&info.sampling);
        request.max_tokens = request.max_tokens.or(info.max_tokens);
        request.cache_reuse = request.cache_reuse.or(Some(options.cache_reuse).filter(|&shortest| shortest > 0));
        if request.ignore_eos {
            request.sampling.logit_bias.extend(text.ends().iter().map(|&end| (end, f32::NEG_INFINITY)));
        }
        let stop_bytes: usize = request.stop.iter().map(String::len).sum();
        let ticket = desk.enter(size_of_val(&*tokens) + size_of_val(&*request.sampling.logit_bias) + stop_bytes)?;
        let (output, prompt_tokens) = (Output::new(&request.stop, new_turn && text.marks_first_word()), tokens.len());
        let (job, events) = Job::new(tokens, window, &request, output, ticket);
        self.0.engine.submit(Work::Generate(Box::new(job)));
        Ok(Stream::new(events, prompt_tokens, self.clone()))
    }

    /// Checks all but the prompt.
    fn check(&self, request: &Request) -> Result<()> {
        request.sampling.validate(self.info().vocabulary).map_err(Error::Invalid)?;
        request.slot.map_or(Ok(()), |slot| self.check_slot(slot))?;
        let (stops, logprobs) = (request.stop.len(), request.logprobs.unwrap_or(0));
        if stops > MOST_STOPS {
            return Err(Error::Invalid(format!("there are {stops} stop strings, but the most is {MOST_STOPS}.")));
        } else if logprobs.min(self.info().vocabulary) > MOST_LOGPROBS {
            return Err(Error::Invalid(format!(
                "{logprobs} logprobs were asked for, but the most is {MOST_LOGPROBS}."
            )));
        }
        Ok(())
    }

    fn check_slot(&self, slot: usize) -> Result<()> {
        let last = self.plan().parallel - 1;
        if slot > last {
            return Err(Error::Invalid(format!("there is no slot {slot}. Choose from 0 to {last}.")));
        }
        Ok(())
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

    /// Writes what the cache holds of a slot's last stream to `path`, atomically. It waits until the slot is idle.
    pub fn save_slot(&self, slot: usize, path: impl AsRef<Path>) -> Result<SlotFile> {
        self.check_slot(slot)?;
        let identity = self.identity()?;
        let saved = self.act(slot, SlotAction::Save { token_bytes: identity.token_bytes })?;
        saved.write(path.as_ref(), &identity)?;
        Ok(SlotFile::of(&saved, &identity))
    }

    /// Reads a saved slot into `slot`, once that is idle. A file that is damaged or from another model is
    /// [`Error::Corrupt`], and changes nothing.
    pub fn restore_slot(&self, slot: usize, path: impl AsRef<Path>) -> Result<SlotFile> {
        self.check_slot(slot)?;
        let (identity, window) = (self.identity()?, self.plan().window);
        let saved = Saved::read(path.as_ref(), &identity, |tokens| match tokens <= window {
            true => Ok(()),
            false => Err(Error::Invalid(format!(
                "the saved slot has {tokens} tokens, but the window holds {window}. Use a larger window."
            ))),
        })?;
        Ok(SlotFile::of(&self.act(slot, SlotAction::Restore(saved))?, &identity))
    }

    /// Forgets a slot's last stream, once it is idle, and returns how many tokens that was. Pages that other slots
    /// share stay.
    pub fn erase_slot(&self, slot: usize) -> Result<usize> {
        self.check_slot(slot)?;
        Ok(self.act(slot, SlotAction::Erase)?.history.tokens.len())
    }

    fn act(&self, slot: usize, action: SlotAction) -> Result<Saved> {
        let (reply, result) = flume::bounded(1);
        self.0.engine.submit(Work::Slot(SlotWork { slot, action, reply }));
        result.recv().map_err(|_| Error::engine_gone())?
    }

    fn identity(&self) -> Result<Identity> {
        let Loaded { definition, options, .. } = &*self.0;
        let arithmetic = format!("{} {} {}", env!("CARGO_PKG_VERSION"), options.device, options.kernels.join(" "));
        Ok(Identity::new(definition.fingerprint()?, exec::token_bytes(&definition.graph), &arithmetic))
    }
}

fn claim_window(allowance: &Allowance, window: usize) -> Result<()> {
    allowance.claim(pages_for(window)).map_err(|pages| {
        let most = pages * PAGE_TOKENS;
        Error::OutOfMemory(format!("a window of {window} tokens does not fit in memory. Ask for at most {most}."))
    })
}

impl SlotFile {
    fn of(saved: &Saved, identity: &Identity) -> SlotFile {
        let tokens = saved.history.tokens.len();
        SlotFile { tokens, bytes: identity.file_bytes(tokens) }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("info", self.info()).field("plan", self.plan()).finish_non_exhaustive()
    }
}
