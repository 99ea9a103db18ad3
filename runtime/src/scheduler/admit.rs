//! From the queue to a slot.

use std::cmp::Reverse;
use std::time::Instant;

use super::{End, Job, Scheduler, Stream, Work};
use crate::exec::pages_for;
use crate::kv::saved::Saved;
use crate::kv::{common_len, shift};
use crate::{Result, Slot};

pub(crate) enum SlotAction {
    Save { token_bytes: usize },
    Restore(Saved),
    Erase,
}

/// Something to do to a slot once it is idle.
pub(crate) struct SlotWork {
    pub slot: usize,
    pub action: SlotAction,
    /// Gets what was saved, restored or erased.
    pub reply: flume::Sender<Result<Saved>>,
}

impl Scheduler {
    /// Seats requests in order. One that waits for a certain slot holds up nobody else.
    pub(super) fn admit(&mut self) {
        let mut index = 0;
        while self.streams.iter().any(Option::is_none)
            && let Some(work) = self.queue.get(index)
        {
            let slot = match work {
                Work::Generate(job) => job.slot.or_else(|| self.best_slot(job)),
                Work::Slot(work) => Some(work.slot),
            };
            let Some(slot) = slot.filter(|&slot| self.streams[slot].is_none()) else {
                index += 1;
                continue;
            };
            if let Work::Slot(SlotWork { action: SlotAction::Restore(saved), .. }) = work
                && pages_for(saved.history.tokens.len()) > self.kv.available()
            {
                return;
            }
            match self.queue.remove(index) {
                Some(Work::Generate(job)) => self.seat(slot, *job),
                Some(Work::Slot(work)) => self.act(work),
                None => return,
            }
        }
    }

    /// The idle slot whose last stream this one goes on from, or else the one idle longest. Exact prefixes are shared
    /// whatever the slot, but cache reuse and saving work on a slot's own history.
    fn best_slot(&self, job: &Job) -> Option<usize> {
        let kinship = |slot: usize| {
            let (old, new) = (self.kv.history(slot), &job.tokens);
            let prefix = common_len(old, new);
            let shortest = job.cache_reuse.filter(|&len| len > 0);
            let chunks = shortest.map_or_else(Vec::new, |shortest| shift::chunks(old, new, prefix, shortest));
            let kept = prefix + chunks.iter().map(|chunk| chunk.len).sum::<usize>();
            if job.cache_prompt && 2 * kept >= old.len().min(new.len()) { kept } else { 0 }
        };
        let idle = (0..self.streams.len()).filter(|&slot| self.streams[slot].is_none());
        idle.min_by_key(|&slot| (Reverse(kinship(slot)), self.vacated[slot]))
    }

    fn seat(&mut self, slot: usize, mut job: Job) {
        let (now, window) = (Instant::now(), job.window);
        job.ticket.leave_queue();
        self.stats.queue_time.record(now - job.arrived);
        self.streams[slot] = Some(Stream::new(job, now));
        if let Err(error) = self.executor.prepare_slot(slot, window) {
            self.end(slot, End::Failed(error));
        }
    }

    fn act(&mut self, SlotWork { slot, action, reply }: SlotWork) {
        let blank = Slot { id: slot, ..Slot::default() };
        let result = match action {
            SlotAction::Save { token_bytes } => self.kv.export(&*self.executor, slot, token_bytes),
            SlotAction::Restore(saved) => self.kv.import(&mut *self.executor, slot, &saved).map(|()| {
                self.stats.slots[slot] = Slot { position: saved.history.tokens.len(), ..blank };
                self.vacated[slot] = Some(Instant::now());
                saved
            }),
            SlotAction::Erase => {
                (self.stats.slots[slot], self.vacated[slot]) = (blank, None);
                Ok(self.kv.erase(slot))
            }
        };
        self.report();
        reply.send(result).ok();
    }
}
