//! One model's streams: who gets a slot, who gets pages, and who is in the next step.
//!
//! Each [`turn`](Scheduler::turn) is one cycle: sweep, admit, open tables, encode, choose a batch, draft, step, report. It deals in
//! counts and ids, and leaves tensors to the executor.

mod admit;
mod batch;
mod desk;
mod draft;
mod job;
mod lookup;
mod pressure;
mod rows;
mod step;
mod stream;
#[cfg(test)]
mod tests;
pub(crate) mod vision;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use admit::{SlotAction, SlotWork};
pub(crate) use batch::Cost;
pub(crate) use desk::Desk;
pub(crate) use draft::Drafting;
use job::Reply;
pub(crate) use job::{Job, Pooled, Vocabulary};
use stream::Stream;
use tallow_kernels::cpu::Team;

use crate::exec::Executor;
use crate::kv::KvCache;
use crate::{Error, Event, Finish, Options, Slot, Snapshot};

/// What waits in the queue.
pub(crate) enum Work {
    Generate(Box<Job>),
    Slot(SlotWork),
}

/// How soon a scheduler wants its next turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pace {
    /// Not before there is new work.
    Idle,
    /// Soon: it is waiting for a reader.
    Waiting,
    Busy,
}

/// Why a stream leaves its slot.
enum End {
    Finished(Finish),
    HungUp,
    Stalled,
    /// What it computed is not to be trusted.
    Failed(Error),
}

pub(crate) struct Scheduler {
    executor: Box<dyn Executor>,
    kv: KvCache,
    /// Set for a model that sees.
    pub vision: Option<vision::Vision>,
    /// Set for one that speculates.
    pub drafting: Option<Drafting>,
    vocabulary: Arc<dyn Vocabulary>,
    cost: Cost,
    batch_size: usize,
    stall_timeout: Duration,
    queue: VecDeque<Work>,
    /// One per slot.
    streams: Vec<Option<Stream>>,
    /// When each slot was last left, or None if it never was used.
    vacated: Vec<Option<Instant>>,
    /// The last events of streams that have ended.
    farewells: Vec<Reply>,
    stats: Snapshot,
    desk: Arc<Desk>,
}

impl Scheduler {
    pub fn new(
        executor: Box<dyn Executor>,
        kv: KvCache,
        vocabulary: Arc<dyn Vocabulary>,
        cost: Cost,
        desk: Arc<Desk>,
        options: &Options,
    ) -> Scheduler {
        let slots = (0..options.parallel).map(|id| Slot { id, ..Slot::default() }).collect();
        let mut scheduler = Scheduler {
            executor,
            kv,
            vision: None,
            drafting: None,
            vocabulary,
            cost,
            batch_size: options.batch_size,
            stall_timeout: options.stall_timeout,
            queue: VecDeque::new(),
            streams: (0..options.parallel).map(|_| None).collect(),
            vacated: vec![None; options.parallel],
            farewells: Vec::new(),
            stats: Snapshot { slots, ..Snapshot::default() },
            desk,
        };
        scheduler.report();
        scheduler
    }

    pub fn submit(&mut self, work: Work) {
        self.queue.push_back(work);
    }

    /// Runs at most one step.
    pub fn turn(&mut self, team: &Team) -> Pace {
        if self.queue.is_empty() && self.running().next().is_none() {
            return Pace::Idle;
        }
        self.sweep();
        self.admit();
        self.open_tables();
        let encoding = self.encode(team);
        let chosen = self.choose();
        self.reserve_pages();
        self.report();
        if !chosen {
            return if encoding { Pace::Busy } else { Pace::Waiting };
        }
        self.draft(team);
        self.step(team);
        self.report();
        Pace::Busy
    }

    /// Fails every running stream and empties the cache, after a panic that may have left them in any state.
    pub fn reset(&mut self, error: &Error) {
        for slot in 0..self.streams.len() {
            if let Some(stream) = &mut self.streams[slot] {
                stream.table = None;
            }
            self.end(slot, End::Failed(error.clone()));
        }
        self.kv.clear();
        self.report();
    }

    fn tiles_are_mutual(&self) -> bool {
        self.vision.as_ref().is_some_and(|vision| vision.processor.is_mutual())
    }

    fn running(&self) -> impl Iterator<Item = (usize, &Stream)> {
        self.streams.iter().enumerate().filter_map(|(slot, stream)| Some((slot, stream.as_ref()?)))
    }

    /// The slots of the streams that `wanted` picks, oldest first.
    fn by_age(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<usize> {
        let mut slots: Vec<usize> = self.running().filter(|(_, stream)| wanted(stream)).map(|(slot, _)| slot).collect();
        slots.sort_unstable_by_key(|&slot| self.streams[slot].as_ref().map(Stream::serial));
        slots
    }

    /// Drops the requests whose readers are gone, and pauses those whose readers are behind.
    fn sweep(&mut self) {
        let queued = self.queue.len();
        self.queue.retain(|work| !matches!(work, Work::Generate(job) if job.reply.hung_up()));
        self.stats.cancelled += (queued - self.queue.len()) as u64;
        for slot in 0..self.streams.len() {
            let Some(stream) = &mut self.streams[slot] else { continue };
            stream.paused = stream.job.reply.behind().then(|| stream.paused.unwrap_or_else(Instant::now));
            if stream.job.reply.hung_up() {
                self.end(slot, End::HungUp);
            } else if stream.paused.is_some_and(|since| since.elapsed() >= self.stall_timeout) {
                self.end(slot, End::Stalled);
            }
        }
    }

    /// Grants each stream its tokens in the next step. False if there is no stream to step.
    fn choose(&mut self) -> bool {
        let mut bids: Vec<_> =
            self.running().filter_map(|(slot, stream)| stream.bid(slot, self.tiles_are_mutual())).collect();
        // Other models' streams wait for an embedder's steps, so those are always kept short.
        let embeds = self.running().any(|(_, stream)| stream.job.pooled.is_some());
        batch::share_out(&mut bids, self.batch_size, &self.cost, embeds);
        for bid in &bids {
            if let Some(stream) = &mut self.streams[bid.slot] {
                stream.granted = bid.granted;
                stream.passed_over = if bid.granted > 0 { 0 } else { bid.passed_over + 1 };
            }
        }
        !bids.is_empty()
    }

    fn end(&mut self, slot: usize, end: End) {
        let Some(mut stream) = self.streams[slot].take() else { return };
        let now = Instant::now();
        self.vacated[slot] = Some(now);
        self.stats.slots[slot] = Slot { busy: false, ..stream.describe(slot) };
        match (stream.table.take(), &end) {
            (Some(table), End::Failed(_)) => self.kv.abandon(table),
            // Its keys depend on the tokens after them, so no other input can use them.
            (Some(table), _) if stream.job.is_mutual() => self.kv.abandon(table),
            (Some(table), _) => self.kv.close(table, &stream.job.tokens),
            (None, _) => {}
        }
        let (count, last) = match end {
            End::Finished(finish) => {
                (&mut self.stats.finished, Some(Ok(Event::Done(stream.summary(slot, finish, now)))))
            }
            End::HungUp => (&mut self.stats.cancelled, None),
            End::Stalled => (&mut self.stats.failed, Some(Err(Error::Stalled))),
            End::Failed(error) => (&mut self.stats.failed, Some(Err(error))),
        };
        *count += 1;
        if let Some(Err(error)) = &last {
            self.stats.device_lost |= matches!(error, Error::DeviceLost(_));
            tracing::warn!("request {} in slot {slot} failed: {error}", stream.serial());
        }
        stream.job.reply.unsent.extend(last);
        self.farewells.push(stream.job.reply);
    }

    /// Publishes the snapshot and only then sends events, so that a reader never sees totals that lag its answer.
    fn report(&mut self) {
        let stats = &mut self.stats;
        stats.running = 0;
        for (slot, stream) in self.streams.iter().enumerate() {
            if let Some(stream) = stream {
                stats.slots[slot] = stream.describe(slot);
                stats.running += 1;
            }
        }
        let pages = self.kv.page_counts();
        stats.pages_used = pages.held;
        stats.pages_cached = pages.cached;
        stats.pages_free = pages.free;
        self.desk.publish(stats);
        let replies = self.streams.iter_mut().flatten().map(|stream| &mut stream.job.reply);
        replies.filter(|reply| !reply.buffered).for_each(Reply::send);
        self.farewells.drain(..).for_each(|mut reply| reply.send());
    }
}
