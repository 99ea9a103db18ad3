//! Continuous batching for one model: which requests get a slot, which get KV pages, and which tokens are in each step.
//!
//! [`Scheduler::turn`] is the whole cycle, and each of its parts has a file and a type of its own. They deal in counts
//! and ids, and leave tensors to the executor.

mod admission;
mod allocation;
mod batch;
mod chunking;
mod disk;
mod draft;
mod draft_network;
mod job;
mod ngram;
mod outputs;
mod queue;
mod reasoning;
mod slots;
mod step;
mod stream;
#[cfg(test)]
mod tests;
mod tiles;
mod vision;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use admission::AdmissionControl;
use allocation::Allocator;
use chunking::ChunkPolicy;
pub(crate) use chunking::PrefillCost;
use disk::DiskCache;
pub(crate) use draft::Drafter;
pub(crate) use draft_network::{DraftNetwork, NetworkKind};
pub(crate) use job::{Job, Pooled, Vocabulary};
use queue::{Admitted, WaitQueue};
pub(crate) use queue::{SlotAction, SlotTask, Submission};
pub(crate) use reasoning::{ChatReader, ReasoningBudget};
use slots::{Ending, Slots};
use step::Step;
use stream::ActiveStream;
use tallow_kernels::cpu::Team;
pub(crate) use tiles::PromptImages;
pub(crate) use vision::Vision;

use crate::exec::Executor;
use crate::kv::KvCache;
use crate::{Error, Options, Slot, Snapshot};

/// How soon a scheduler wants its next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pace {
    /// Not before there is new work.
    Idle,
    /// Soon, because it is waiting for a reader to catch up.
    Waiting,
    /// Very soon, because it is waiting for the disk.
    AwaitsDisk,
    /// At once.
    Busy,
}

/// What a scheduler is given of its model.
pub(crate) struct ModelParts {
    pub executor: Box<dyn Executor>,
    pub kv: KvCache,
    pub vocabulary: Arc<dyn Vocabulary>,
    pub prefill_cost: PrefillCost,
    /// For a model that takes images.
    pub vision: Option<Vision>,
    /// For speculative decoding.
    pub drafter: Option<Drafter>,
    /// For a prefix cache on disk.
    pub disk: Option<crate::disk::Link>,
}

pub(crate) struct Scheduler {
    executor: Box<dyn Executor>,
    kv: KvCache,
    vocabulary: Arc<dyn Vocabulary>,
    vision: Option<Vision>,
    drafter: Option<Drafter>,
    disk: Option<DiskCache>,
    chunking: ChunkPolicy,
    queue: WaitQueue,
    slots: Slots,
    stall_timeout: Duration,
    /// What is published through `admission` at each [`Scheduler::report`].
    stats: Snapshot,
    admission: Arc<AdmissionControl>,
}

impl Scheduler {
    pub fn new(model: ModelParts, admission: Arc<AdmissionControl>, options: &Options) -> Scheduler {
        let ModelParts { executor, mut kv, vocabulary, prefill_cost, vision, drafter, disk } = model;
        if disk.is_some() {
            kv.start_noting();
        }
        let idle_slots = (0..options.parallel).map(|id| Slot { id, ..Slot::default() }).collect();
        let mut scheduler = Scheduler {
            executor,
            kv,
            vocabulary,
            vision,
            drafter,
            disk: disk.map(DiskCache::new),
            chunking: ChunkPolicy { batch_size: options.batch_size, cost: prefill_cost },
            queue: WaitQueue::default(),
            slots: Slots::new(options.parallel),
            stall_timeout: options.stall_timeout,
            stats: Snapshot { slots: idle_slots, ..Snapshot::default() },
            admission,
        };
        scheduler.report();
        scheduler
    }

    pub fn executor(&mut self) -> &mut dyn Executor {
        &mut *self.executor
    }

    pub fn submit(&mut self, task: Submission) {
        self.queue.push(task);
    }

    /// Runs at most one step, and at most one time slice of the vision encoder.
    pub fn turn(&mut self, team: &Team) -> Pace {
        if !self.has_requests() && self.disk_backlog() == 0 {
            return Pace::Idle;
        }
        if let Some(disk) = &mut self.disk {
            disk.advance(&mut self.kv, &mut *self.executor, &mut self.slots, &mut self.stats);
        }
        self.check_readers();
        self.admit();
        self.shift_contexts();
        self.allocator().open_tables();
        let is_encoding = self.encode_images(team);
        let any_ready = self.chunking.schedule(&mut self.slots);
        self.allocator().reserve_pages();
        self.report();
        if !any_ready {
            let awaits_disk =
                self.disk_backlog() > 0 || self.slots.running().any(|(_, stream)| stream.disk.is_fetching());
            return match (is_encoding, awaits_disk) {
                (true, _) => Pace::Busy,
                (false, true) => Pace::AwaitsDisk,
                (false, false) => Pace::Waiting,
            };
        }
        let mut step = Step {
            team,
            executor: &mut *self.executor,
            kv: &mut self.kv,
            slots: &mut self.slots,
            stats: &mut self.stats,
            vocabulary: &*self.vocabulary,
        };
        if let Some(drafter) = &self.drafter {
            drafter.propose(&mut step, self.chunking.batch_size);
        }
        step.run();
        self.report();
        Pace::Busy
    }

    fn has_requests(&self) -> bool {
        !self.queue.is_empty() || self.slots.running().next().is_some()
    }

    fn disk_backlog(&self) -> usize {
        self.disk.as_ref().map_or(0, |disk| disk.backlog(&self.kv))
    }

    /// Whether dropping it now would lose pages that are meant for the disk.
    pub fn has_unwritten_pages(&self) -> bool {
        self.disk.is_some() && (self.has_requests() || self.disk_backlog() > 0)
    }

    /// Fails every running stream and empties the cache, after a panic that may have left them in any state.
    pub fn reset(&mut self, error: &Error) {
        for slot in 0..self.slots.len() {
            if let Some(stream) = self.slots.get_mut(slot) {
                stream.table = None;
            }
            self.end(slot, Ending::Failed(error.clone()));
        }
        self.kv.clear();
        self.report();
    }

    fn end(&mut self, slot: usize, ending: Ending) {
        self.slots.end(slot, ending, &mut self.kv, &mut self.stats);
    }

    /// Drops the requests whose readers are gone, and pauses those whose readers are behind.
    fn check_readers(&mut self) {
        self.stats.cancelled += self.queue.drop_hung_up() as u64;
        for slot in 0..self.slots.len() {
            let Some(stream) = self.slots.get_mut(slot) else { continue };
            if stream.job.outbox.hung_up() {
                self.end(slot, Ending::HungUp);
            } else if !stream.job.outbox.is_behind() {
                stream.paused_since = None;
            } else if stream.paused_since.get_or_insert_with(Instant::now).elapsed() >= self.stall_timeout {
                self.end(slot, Ending::Stalled);
            }
        }
    }

    /// Takes tasks from the queue for as long as they find idle slots.
    fn admit(&mut self) {
        let mut scan = self.queue.scan();
        while let Some(Admitted { slot, task }) = self.queue.pop_admissible(&mut scan, &self.slots, &self.kv) {
            match task {
                Submission::Generate(job) => self.assign_slot(slot, *job),
                Submission::Slot(task) => self.run_slot_task(task),
            }
        }
    }

    fn assign_slot(&mut self, slot: usize, mut job: Job) {
        let now = Instant::now();
        let window = job.window;
        job.ticket.leave_queue();
        self.stats.queue_time.record(now - job.arrived);
        self.slots.occupy(slot, ActiveStream::new(job, now));
        if let Err(error) = self.executor.prepare_slot(slot, window) {
            self.end(slot, Ending::Failed(error));
        }
    }

    /// Makes room in the streams that have filled their window and may go on. Each then gets a new page table, as after
    /// a preemption.
    fn shift_contexts(&mut self) {
        for (_, stream) in self.slots.running_mut().filter(|(_, stream)| stream.job.needs_context_shift()) {
            if let Some(table) = stream.table.take() {
                self.kv.close(table, &stream.job.tokens);
            }
            stream.job.shift_context();
            stream.drafts.forget_tokens();
        }
    }

    fn run_slot_task(&mut self, SlotTask { slot, action, reply }: SlotTask) {
        let idle = Slot { id: slot, ..Slot::default() };
        let result = match action {
            SlotAction::Save { token_bytes } => self.kv.export(&*self.executor, slot, token_bytes),
            SlotAction::Restore(saved) => self.kv.import(&mut *self.executor, slot, &saved).map(|()| {
                self.stats.slots[slot] = Slot { position: saved.history.tokens.len(), ..idle };
                self.slots.set_last_used(slot, Some(Instant::now()));
                saved
            }),
            SlotAction::Erase => {
                self.stats.slots[slot] = idle;
                self.slots.set_last_used(slot, None);
                Ok(self.kv.erase(slot))
            }
        };
        self.report();
        reply.send(result).ok();
    }

    fn allocator(&mut self) -> Allocator<'_> {
        Allocator {
            kv: &mut self.kv,
            storage: &mut *self.executor,
            slots: &mut self.slots,
            stats: &mut self.stats,
            vocabulary: &*self.vocabulary,
            disk: self.disk.as_ref(),
        }
    }

    /// Runs a time slice of the vision encoder. It returns false if no stream waits for that.
    fn encode_images(&mut self, team: &Team) -> bool {
        let Some(vision) = &mut self.vision else { return false };
        vision.use_cache(&mut self.slots, &mut self.stats);
        let Some(slot) = vision.next_slot(&self.slots) else { return false };
        if let Err(error) = vision.encode(team, slot, &mut self.slots, &mut self.stats) {
            self.end(slot, Ending::Failed(error));
        }
        true
    }

    /// Publishes the snapshot and only then sends events, so that a reader never sees totals that lag its answer.
    fn report(&mut self) {
        self.stats.running = self.slots.running().count();
        for (slot, stream) in self.slots.running() {
            self.stats.slots[slot] = stream.describe(slot);
        }
        let pages = self.kv.page_counts();
        self.stats.pages_used = pages.held;
        self.stats.pages_cached = pages.cached;
        self.stats.pages_free = pages.free;
        self.stats.disk_backlog = self.disk_backlog();
        self.admission.publish(&self.stats);
        self.slots.send_events();
    }
}
