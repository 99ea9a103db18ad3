//! An executor whose logits are a hash of what its pages really hold, and a scheduler around it, turned by hand.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use tallow_kernels::cpu::Team;

use super::disk::SimulatedDisk;
use crate::exec::{
    Batch, Executor, KvPart, KvStorage, LogitsSink, PAGE_TOKENS, PageId, Place, Pool, StateLayout, pages_for,
    take_front,
};
use crate::kv::saved::Saved;
use crate::kv::{AdapterGains, KvCache};
use crate::memory::{Allowance, Budget};
use crate::output::Output;
use crate::sample::{Context, Sampler, logprobs};
use crate::scheduler::{
    AdmissionControl, Job, ModelParts, Pace, PrefillCost, Scheduler, SlotAction, SlotTask, Submission, Vocabulary,
};
use crate::{Error, Event, Options, Prefill, Prompt, Request, Result, Sampling, Snapshot, Summary};

pub const VOCABULARY: u32 = 26;
/// The token that ends a turn. Its logit is low, so it comes only when a test biases it.
pub const END: u32 = 25;

/// A token with its adapter's gain, its position, and a hash of the cells before it.
type Cell = [u64; 3];

/// The cell of the token after `before`. In a shallow model it depends on no other, so shifting it is exact.
fn cell(before: &[Cell], token: u32, adapter_gains: &[f32], deep: bool) -> Cell {
    let adapted = adapter_gains.first().map_or(0, |gain| u64::from(gain.to_bits()) << 32);
    [u64::from(token) | adapted, before.len() as u64, if deep { hash(before) } else { 0 }]
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn logits(cells: &[Cell]) -> Vec<f32> {
    let seed = hash(cells);
    (0..VOCABULARY)
        .map(|token| if token == END { -50.0 } else { (hash((seed, token)) % 4096) as f32 / 1024.0 })
        .collect()
}

/// A hidden state of one element, which tells which cells it came after.
fn hidden_state(cells: &[Cell]) -> f32 {
    (hash(cells) % (1 << 24)) as f32
}

/// What a test sees of the executor, and does to it.
#[derive(Default)]
pub struct Probe {
    /// The slot and length of each run in each step.
    pub steps: Vec<Vec<(usize, usize)>>,
    pub pages: usize,
    /// Makes the next step spoil what it writes and then call this.
    pub fault: Option<Box<dyn FnOnce() -> Result<()> + Send>>,
    /// Makes one call that grows a pool or fills a page fail with [`no_memory`], after this many have succeeded.
    pub refuse_after: Option<usize>,
    /// Whether steps give hidden states too.
    pub has_head: bool,
}

/// The error of a system that refuses memory which the plan counted on.
pub fn no_memory() -> Error {
    Error::OutOfMemory("the system has no memory for another page.".into())
}

struct Fake {
    pages: [Vec<[Cell; PAGE_TOKENS]>; 2],
    /// Each is the last cell of its stream. The ring and the states only have to agree with the pages.
    states: Vec<Cell>,
    layout: StateLayout,
    windows: Vec<usize>,
    deep: bool,
    batch_size: usize,
    probe: Arc<Mutex<Probe>>,
}

impl Fake {
    fn maybe_refuse(&self) -> Result<()> {
        let mut probe = self.probe.lock().unwrap();
        let Some(calls) = probe.refuse_after else { return Ok(()) };
        probe.refuse_after = calls.checked_sub(1);
        if calls == 0 { Err(no_memory()) } else { Ok(()) }
    }
}

impl Executor for Fake {
    fn prepare_slot(&mut self, slot: usize, window: usize) -> Result<()> {
        self.windows[slot] = window;
        Ok(())
    }

    fn step(&mut self, _: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        assert!((1..=self.batch_size).contains(&batch.tokens.len()));
        self.probe.lock().unwrap().steps.push(batch.sequences.iter().map(|run| (run.slot, run.len)).collect());
        let fault = self.probe.lock().unwrap().fault.take();
        let mut tokens = batch.tokens.iter().enumerate();
        let mut rows = Vec::new();
        let mut hidden = Vec::new();
        for run in batch.sequences {
            assert!(run.position + run.len <= self.windows[run.slot]);
            let (page, sliding_window) =
                (|pool: usize, at: usize| run.pages[pool][at / PAGE_TOKENS] as usize, self.layout.sliding_window);
            let mut cells: Vec<Cell> =
                (0..run.position).map(|at| self.pages[0][page(0, at)][at % PAGE_TOKENS]).collect();
            for (at, (index, &token)) in (run.position..).zip(tokens.by_ref().take(run.len)) {
                cells.push(cell(&cells, token + u32::from(fault.is_some()), run.adapter_gains, self.deep));
                (0..1 + usize::from(sliding_window > 0))
                    .for_each(|pool| self.pages[pool][page(pool, at)][at % PAGE_TOKENS] = cells[at]);
                if batch.wanted.contains(&index) {
                    rows.extend(logits(&cells));
                    hidden.push(hidden_state(&cells));
                }
            }
            let mut window =
                ((run.position + 1).saturating_sub(sliding_window)..cells.len()).filter(|_| sliding_window > 0);
            assert!(window.all(|at| self.pages[1][page(1, at)][at % PAGE_TOKENS] == cells[at]), "the ring lacks a key");
            if self.layout.is_recurrent() {
                assert!(
                    run.position == 0 || self.states[run.state] == cells[run.position - 1],
                    "the state is another's"
                );
                self.states[run.state] = cells[cells.len() - 1];
                for (&snapshot, &cell) in run.snapshots.iter().zip(&cells[run.position..]) {
                    self.states[snapshot] = cell;
                }
            }
        }
        if self.probe.lock().unwrap().has_head && !hidden.is_empty() {
            sink.take_hidden(0..hidden.len(), &hidden);
        }
        for (tile, rows) in rows.chunks_mut(3 * VOCABULARY as usize).enumerate() {
            sink.take_rows(3 * tile, rows);
        }
        fault.map_or(Ok(()), |fault| fault())
    }

    /// It drafts for itself, and is wrong about every fourth token.
    fn draft(&mut self, team: &Team, batch: &Batch, sink: &mut dyn LogitsSink) -> Result<()> {
        self.step(team, batch, &mut |first, rows: &mut [f32]| {
            rows.chunks_mut(VOCABULARY as usize).filter(|row| row[0] < 1.0).for_each(|row| row[1] = 99.0);
            sink.take_rows(first, rows);
        })
    }

    /// A head that stores keys, and is wrong as often. It checks its hidden states only in a shallow model, since in a
    /// deep one a preempted stream may get other cells from a shift.
    fn run_head(&mut self, _: &Team, batch: &Batch, hidden: &[f32], sink: &mut dyn LogitsSink) -> Result<()> {
        for (row, run) in batch.sequences.iter().enumerate() {
            let page = |at: usize| run.pages[0][at / PAGE_TOKENS] as usize;
            let mut cells = Vec::from_iter((0..run.position).map(|at| self.pages[0][page(at)][at % PAGE_TOKENS]));
            assert!(self.deep || hidden[row] == hidden_state(&cells), "the hidden state is another token's");
            let own = cell(&cells, batch.tokens[row], &[], self.deep);
            self.pages[0][page(run.position)][run.position % PAGE_TOKENS] = own;
            cells.push(own);
            let mut logits = logits(&cells);
            if logits[0] < 1.0 {
                logits[1] = 99.0;
            }
            sink.take_hidden(row..row + 1, &[hidden_state(&cells)]);
            sink.take_rows(row, &mut logits);
        }
        Ok(())
    }
}

impl KvStorage for Fake {
    fn grow(&mut self, pool: Pool, pages: usize) -> Result<()> {
        self.maybe_refuse()?;
        let own = &mut self.pages[pool as usize];
        own.resize(pages.max(own.len()), [[u64::MAX; 3]; PAGE_TOKENS]);
        self.probe.lock().unwrap().pages = self.pages[0].len();
        Ok(())
    }

    fn copy_tokens(&mut self, pool: Pool, from: Place, to: Place, len: usize, shift: isize) -> Result<()> {
        assert_ne!(from.page, to.page);
        self.maybe_refuse()?;
        for index in 0..len {
            let [token, position, before] = self.pages[pool as usize][from.page as usize][from.offset + index];
            self.pages[pool as usize][to.page as usize][to.offset + index] =
                [token, position.wrapping_add_signed(shift as i64), before];
        }
        Ok(())
    }

    fn export(&self, pool: Pool, page: PageId, len: usize, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(bytemuck::cast_slice(&self.pages[pool as usize][page as usize][..len]));
        Ok(())
    }

    fn import(&mut self, pool: Pool, page: PageId, bytes: &[u8]) -> Result<()> {
        self.maybe_refuse()?;
        bytemuck::cast_slice_mut(&mut self.pages[pool as usize][page as usize])[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.states[to] = self.states[from];
        Ok(())
    }

    fn export_state(&self, state: usize, out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&bytemuck::bytes_of(&self.states[state])[..self.layout.recurrent_bytes]);
        Ok(())
    }

    fn import_state(&mut self, state: usize, bytes: &[u8]) -> Result<()> {
        bytemuck::bytes_of_mut(&mut self.states[state])[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn copy_out(&self, part: KvPart, out: &mut Vec<u8>) -> Result<()> {
        match part {
            KvPart::Page(pool, page) => self.export(pool, page, PAGE_TOKENS, out),
            KvPart::State(state) => self.export_state(state, out),
        }
    }

    fn copy_in(&mut self, part: KvPart, bytes: &mut &[u8]) -> Result<()> {
        match part {
            KvPart::Page(pool, page) => self.import(pool, page, take_front(bytes, PAGE_TOKENS * size_of::<Cell>())?),
            KvPart::State(state) => self.import_state(state, take_front(bytes, self.layout.recurrent_bytes)?),
        }
    }
}

struct Letters;

impl Vocabulary for Letters {
    fn output_width(&self) -> usize {
        VOCABULARY as usize
    }

    fn shown(&self, token: u32, _: &[u32]) -> &[u8] {
        &b"abcdefghijklmnopqrstuvwxyz"[token as usize..][..1]
    }

    fn ends_turn(&self, token: u32) -> bool {
        token == END
    }
}

/// `len` tokens that have nothing in common with those of another `seed`.
pub fn words(seed: u64, len: usize) -> Vec<u32> {
    (0..len).map(|at| if at == 0 { seed } else { hash((seed, at)) } as u32 % END).collect()
}

/// A greedy request that reports logprobs.
pub fn request(tokens: &[u32], max_tokens: usize) -> Request {
    Request { sampling: Sampling::greedy(), max_tokens: Some(max_tokens), logprobs: Some(0), ..Request::tokens(tokens) }
}

/// A request, and what has been read of its answer.
pub struct Reader {
    pub request: Request,
    pub events: flume::Receiver<Result<Event>>,
    /// Each scored or generated token, with its logprob.
    pub tokens: Vec<(u32, f32)>,
    pub text: String,
    pub prefills: Vec<Prefill>,
    pub end: Option<Result<Summary>>,
}

impl Reader {
    pub fn read(&mut self) -> &mut Reader {
        for event in self.events.try_iter() {
            assert!(self.end.is_none(), "an event after the last");
            match event {
                Ok(Event::Scored(token) | Event::Token(token)) => {
                    self.tokens.push((token.id, token.logprob.unwrap()));
                    self.text += &token.text;
                }
                Ok(Event::Prefill(prefill)) => self.prefills.push(prefill),
                Ok(Event::Row(_)) => panic!("no simulated request asks for rows"),
                Ok(Event::Done(summary)) => self.end = Some(Ok(summary)),
                Err(error) => self.end = Some(Err(error)),
            }
        }
        self
    }

    pub fn summary(&mut self) -> Summary {
        self.read().end.clone().expect("the answer has not ended").unwrap()
    }

    pub fn prompt(&self) -> Vec<u32> {
        let Prompt::Tokens(tokens) = &self.request.prompt else { unreachable!() };
        tokens.clone()
    }
}

pub struct Rig {
    pub scheduler: Scheduler,
    pub probe: Arc<Mutex<Probe>>,
    /// It has one byte for each page.
    pub budget: Arc<Budget>,
    pub disk: Option<SimulatedDisk>,
    admission: Arc<AdmissionControl>,
    team: Team,
    window: usize,
    pages: usize,
    deep: bool,
}

impl Rig {
    /// A window as large as the pool, unless the options name one.
    pub fn new(options: Options, pages: usize, deep: bool) -> Rig {
        Rig::with_states(options, pages, deep, (0, false), 0)
    }

    /// With layers that see `sliding_window` keys, unless that is 0, and maybe recurrent ones.
    pub fn with_states(
        options: Options,
        pages: usize,
        deep: bool,
        (sliding_window, recurrent): (usize, bool),
        states: usize,
    ) -> Rig {
        let Options { parallel, batch_size, .. } = options;
        let slides = usize::from(sliding_window > 0);
        let cell = size_of::<Cell>();
        let ring_pages = slides * (pages_for(sliding_window + batch_size) + 1);
        let layout = StateLayout {
            ring_pages,
            sliding_window,
            ring_token_bytes: slides * cell,
            recurrent_bytes: usize::from(recurrent) * cell,
        };
        let probe = Arc::<Mutex<Probe>>::default();
        let admission = AdmissionControl::new(&options);
        let fake = Fake {
            pages: Default::default(),
            states: vec![[0; 3]; states],
            layout,
            windows: vec![0; parallel],
            deep,
            batch_size,
            probe: probe.clone(),
        };
        let budget = Budget::new(crate::memory::Room { memory: pages as u64, ..Default::default() });
        let kv = KvCache::new(Allowance::new(budget.clone(), 0, 1, pages), parallel, layout, states);
        let cost = PrefillCost { per_token: 1000.0, per_key: 1.0 };
        let vocabulary = Arc::new(Letters);
        let parts = ModelParts {
            executor: Box::new(fake),
            kv,
            vocabulary,
            prefill_cost: cost,
            vision: None,
            drafter: None,
            disk: None,
        };
        let scheduler = Scheduler::new(parts, admission.clone(), &options);
        let window = options.window.unwrap_or(pages * PAGE_TOKENS);
        Rig { scheduler, probe, budget, disk: None, admission, team: Team::new(1), window, pages, deep }
    }

    pub fn submit(&mut self, request: Request) -> Reader {
        let (work, reader) = self.prepare(request);
        self.scheduler.submit(work);
        reader
    }

    pub fn prepare(&self, request: Request) -> (Submission, Reader) {
        let Prompt::Tokens(tokens) = &request.prompt else { unreachable!() };
        let output = Output::new(&request.stop, false);
        let ticket = self.admission.admit(0).unwrap();
        let (mut job, events) =
            Job::new(tokens.clone(), request.window.unwrap_or(self.window), &request, output, ticket);
        job.adapters = AdapterGains::new(request.lora_scales.as_deref().unwrap_or_default(), &[]);
        (
            Submission::Generate(Box::new(job)),
            Reader { request, events, tokens: Vec::new(), text: String::new(), prefills: Vec::new(), end: None },
        )
    }

    pub fn submit_action(&mut self, slot: usize, action: SlotAction) -> flume::Receiver<Result<Saved>> {
        let (reply, result) = flume::bounded(1);
        self.scheduler.submit(Submission::Slot(SlotTask { slot, action, reply }));
        result
    }

    pub fn act(&mut self, slot: usize, action: SlotAction) -> Saved {
        let result = self.submit_action(slot, action);
        self.settle();
        result.try_recv().unwrap().unwrap()
    }

    pub fn save(&mut self, slot: usize) -> Saved {
        self.act(slot, SAVE)
    }

    /// One turn, after which every page must be accounted for.
    pub fn turn(&mut self) -> Pace {
        self.disk.iter_mut().for_each(SimulatedDisk::serve);
        let pace = self.scheduler.turn(&self.team);
        self.scheduler.kv.audit(self.scheduler.slots.running().filter_map(|(_, stream)| stream.table.as_ref()));
        let Snapshot { pages_used, pages_cached, pages_free, .. } = self.snapshot();
        assert_eq!(pages_used + pages_cached + pages_free, self.pages);
        pace
    }

    /// Turns until there is nothing to step, and nothing to wait for from the disk.
    pub fn settle(&mut self) {
        assert!((0..100_000).any(|_| self.turn() < Pace::AwaitsDisk), "the scheduler makes no progress");
    }

    /// Runs a request to its end.
    pub fn run(&mut self, request: Request) -> Reader {
        let mut reader = self.submit(request);
        self.settle();
        reader.summary();
        reader
    }

    pub fn snapshot(&self) -> Snapshot {
        self.admission.snapshot()
    }

    /// The runs of the steps since the last call.
    pub fn steps(&self) -> Vec<Vec<(usize, usize)>> {
        std::mem::take(&mut self.probe.lock().unwrap().steps)
    }

    /// What the request gives with no scheduler and no pages.
    pub fn cold(&self, reader: &Reader) -> Vec<(u32, f32)> {
        let request = &reader.request;
        let mut tokens = reader.prompt();
        let prompt_len = tokens.len();
        let mut sampler = Sampler::new(&request.sampling);
        let window = request.window.unwrap_or(self.window);
        let gains = request.lora_scales.as_deref().unwrap_or_default();
        let mut cells = Vec::new();
        let mut reported = Vec::new();
        for next in 1..prompt_len {
            cells.push(cell(&cells, tokens[next - 1], gains, self.deep));
            if next >= request.score_from.unwrap_or(prompt_len) {
                reported.push((tokens[next], logprobs(&logits(&cells), tokens[next], 0).0));
            }
        }
        for _ in 0..request.max_tokens.unwrap() {
            if tokens.len() == window {
                if !request.context_shift || prompt_len == window {
                    break;
                }
                let kept = request.keep.min(prompt_len).min(window / 2);
                sampler.discarded += tokens.drain(kept..kept + (window - kept) / 2).len();
                cells.clear();
            }
            for &token in &tokens[cells.len()..] {
                cells.push(cell(&cells, token, gains, self.deep));
            }
            let mut logits = logits(&cells);
            let token = sampler.pick(&mut logits, Context { tokens: &tokens, drafts: &[], prompt_len });
            tokens.push(token);
            reported.push((token, logprobs(&logits, token, 0).0));
        }
        reported
    }

    /// Asserts that a finished answer is the cold one, and returns how much of its prompt was cached.
    #[track_caller]
    pub fn exact(&self, reader: &mut Reader) -> usize {
        let cached = reader.summary().cached_tokens;
        assert_eq!(reader.tokens, self.cold(reader));
        cached
    }

    #[track_caller]
    pub fn run_exact(&mut self, request: Request) -> usize {
        let mut reader = self.run(request);
        self.exact(&mut reader)
    }
}

pub const SAVE: SlotAction = SlotAction::Save { token_bytes: size_of::<Cell>() };
