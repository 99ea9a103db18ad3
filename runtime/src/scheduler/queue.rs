//! The tasks that wait for a slot, and which slot each gets.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::job::Job;
use super::slots::Slots;
use crate::Result;
use crate::exec::pages_for;
use crate::kv::saved::Saved;
use crate::kv::{KvCache, common_len, shift};

/// What waits in the queue.
pub(crate) enum Submission {
    Generate(Box<Job>),
    Slot(SlotTask),
}

/// Something to do to a slot once it is idle.
pub(crate) struct SlotTask {
    pub slot: usize,
    pub action: SlotAction,
    /// Gets what was saved, restored or erased.
    pub reply: flume::Sender<Result<Saved>>,
}

pub(crate) enum SlotAction {
    Save { token_bytes: usize },
    Restore(Saved),
    Erase,
}

/// A task that has left the queue, and its idle slot.
pub(super) struct Admitted {
    pub slot: usize,
    pub task: Submission,
}

/// One pass over the queue.
pub(super) struct Scan {
    /// The leading tasks that were found to wait for a busy slot.
    skipped: usize,
}

/// First come, first served. A task that names a busy slot holds up nobody else.
#[derive(Default)]
pub(super) struct WaitQueue {
    tasks: VecDeque<Submission>,
}

impl WaitQueue {
    pub fn push(&mut self, task: Submission) {
        self.tasks.push_back(task);
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Drops the requests whose readers are gone, and returns how many.
    pub fn drop_hung_up(&mut self) -> usize {
        let before = self.tasks.len();
        self.tasks.retain(|task| !matches!(task, Submission::Generate(job) if job.outbox.hung_up()));
        before - self.tasks.len()
    }

    pub fn scan(&self) -> Scan {
        Scan { skipped: 0 }
    }

    /// Takes the next task that has an idle slot to go to.
    pub fn pop_admissible(&mut self, scan: &mut Scan, slots: &Slots, kv: &KvCache) -> Option<Admitted> {
        slots.idle().next()?;
        loop {
            let task = self.tasks.get(scan.skipped)?;
            let slot = match task {
                Submission::Generate(job) => job.slot.or_else(|| best_slot(job, slots, kv))?,
                Submission::Slot(task) => task.slot,
            };
            if slots.get(slot).is_some() {
                scan.skipped += 1;
                continue;
            }
            // A restore that lacks pages holds up those behind it, or they would keep taking the pages that come free.
            if let Submission::Slot(SlotTask { action: SlotAction::Restore(saved), .. }) = task
                && pages_for(saved.history.tokens.len()) > kv.available()
            {
                return None;
            }
            return self.tasks.remove(scan.skipped).map(|task| Admitted { slot, task });
        }
    }
}

/// The idle slot whose last stream this job continues, or else the least recently used one. Exact prefixes are shared
/// whatever the slot, but cache reuse and saving work on a slot's own history.
fn best_slot(job: &Job, slots: &Slots, kv: &KvCache) -> Option<usize> {
    slots.idle().min_by_key(|&slot| (Reverse(continued_tokens(job, kv.history(slot))), slots.last_used(slot)))
}

/// How many tokens of a slot's history the job could keep. Under half of the shorter sequence counts as none, since
/// conversations that share only a system prompt should not take each other's slots.
fn continued_tokens(job: &Job, history: &[u32]) -> usize {
    if !job.cache_prompt {
        return 0;
    }
    let prefix = common_len(history, &job.tokens);
    let mut kept = prefix;
    if let Some(min_chunk) = job.approximate_reuse.min_chunk() {
        kept += shift::chunks(history, &job.tokens, prefix, min_chunk).iter().map(|chunk| chunk.len).sum::<usize>();
    }
    if 2 * kept >= history.len().min(job.tokens.len()) { kept } else { 0 }
}
