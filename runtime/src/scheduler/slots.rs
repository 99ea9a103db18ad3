//! The slots, each idle or running one stream, and how a stream leaves its slot.

use std::time::Instant;

use super::job::Outbox;
use super::stream::ActiveStream;
use crate::kv::KvCache;
use crate::{Error, Event, Finish, Slot, Snapshot};

/// Why a stream leaves its slot.
pub(super) enum Ending {
    Finished(Finish),
    HungUp,
    /// Its reader stayed behind for too long.
    Stalled,
    /// What it computed is not to be trusted.
    Failed(Error),
}

pub(super) struct Slots {
    streams: Vec<Option<ActiveStream>>,
    /// When each slot last became idle. None for one that has no history.
    last_used: Vec<Option<Instant>>,
    /// The unsent last events of streams that have ended.
    final_replies: Vec<Outbox>,
}

impl Slots {
    pub fn new(count: usize) -> Slots {
        Slots { streams: (0..count).map(|_| None).collect(), last_used: vec![None; count], final_replies: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.streams.len()
    }

    pub fn get(&self, slot: usize) -> Option<&ActiveStream> {
        self.streams[slot].as_ref()
    }

    pub fn get_mut(&mut self, slot: usize) -> Option<&mut ActiveStream> {
        self.streams[slot].as_mut()
    }

    /// Each stream with its slot, in the order of the slots.
    pub fn running(&self) -> impl Iterator<Item = (usize, &ActiveStream)> {
        self.streams.iter().enumerate().filter_map(|(slot, stream)| Some((slot, stream.as_ref()?)))
    }

    pub fn running_mut(&mut self) -> impl Iterator<Item = (usize, &mut ActiveStream)> {
        self.streams.iter_mut().enumerate().filter_map(|(slot, stream)| Some((slot, stream.as_mut()?)))
    }

    pub fn idle(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|&slot| self.streams[slot].is_none())
    }

    /// The slots of the streams that `is_wanted` picks, in the order in which their requests arrived.
    pub fn oldest_first(&self, is_wanted: impl Fn(&ActiveStream) -> bool) -> Vec<usize> {
        let mut slots = Vec::from_iter(self.running().filter(|(_, stream)| is_wanted(stream)).map(|(slot, _)| slot));
        slots.sort_unstable_by_key(|&slot| self.get(slot).map(ActiveStream::serial));
        slots
    }

    pub fn last_used(&self, slot: usize) -> Option<Instant> {
        self.last_used[slot]
    }

    pub fn set_last_used(&mut self, slot: usize, time: Option<Instant>) {
        self.last_used[slot] = time;
    }

    pub fn occupy(&mut self, slot: usize, stream: ActiveStream) {
        self.streams[slot] = Some(stream);
    }

    /// Frees a slot, gives its stream's pages back, and counts how it ended. Its last event waits for
    /// [`Slots::send_events`].
    pub fn end(&mut self, slot: usize, ending: Ending, kv: &mut KvCache, stats: &mut Snapshot) {
        let Some(mut stream) = self.streams[slot].take() else { return };
        let now = Instant::now();
        self.last_used[slot] = Some(now);
        stats.slots[slot] = Slot { busy: false, ..stream.describe(slot) };
        if let Some(table) = stream.table.take() {
            // A bidirectional input's keys depend on the tokens after them, so no other input can use them.
            if matches!(ending, Ending::Failed(_)) || stream.job.is_bidirectional() {
                kv.abandon(table);
            } else {
                kv.close(table, &stream.job.tokens);
            }
        }
        let last_event = match ending {
            Ending::Finished(finish) => Some(Ok(Event::Done(stream.summary(slot, finish, now)))),
            Ending::HungUp => None,
            Ending::Stalled => Some(Err(Error::Stalled)),
            Ending::Failed(error) => Some(Err(error)),
        };
        match &last_event {
            None => stats.cancelled += 1,
            Some(Ok(_)) => stats.finished += 1,
            Some(Err(error)) => {
                stats.failed += 1;
                stats.device_lost |= matches!(error, Error::DeviceLost(_));
                tracing::warn!("request {} in slot {slot} failed: {error}", stream.serial());
            }
        }
        stream.job.outbox.unsent.extend(last_event);
        self.final_replies.push(stream.job.outbox);
    }

    /// Sends the events that have gathered. A buffered request gets all of its own when it ends.
    pub fn send_events(&mut self) {
        for stream in self.streams.iter_mut().flatten() {
            if !stream.job.outbox.buffered {
                stream.job.outbox.send();
            }
        }
        for mut outbox in self.final_replies.drain(..) {
            outbox.send();
        }
    }
}
