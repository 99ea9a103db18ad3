//! The scheduler's side of the cache on disk. A stream without a page table may have a [`Fetch`], which brings its prefix
//! into the KV cache while the others run. The [`Backup`] takes new pages the other way.

mod backup;
mod fetch;

use std::time::Duration;

use backup::Backup;
use fetch::Fetch;

use super::job::Job;
use super::slots::Slots;
use crate::Snapshot;
use crate::disk::{Link, READ_BUFFER_BYTES, ReadRequest};
use crate::exec::{KvStorage, PAGE_TOKENS};
use crate::kv::{KvCache, common_len};

/// How far a stream without a page table has got with the disk.
#[derive(Default)]
pub(super) enum DiskWait {
    #[default]
    NotAsked,
    Fetching(Box<Fetch>),
    Done,
}

impl DiskWait {
    pub fn is_fetching(&self) -> bool {
        matches!(self, DiskWait::Fetching(_))
    }
}

pub(super) struct DiskCache {
    reads: flume::Sender<ReadRequest>,
    backup: Backup,
    /// How long a stream waits for a disk that says nothing, or is slower than prefill, before it computes its prefix.
    pub patience: Duration,
}

impl DiskCache {
    pub fn new(Link { reads, writes, write_replies }: Link) -> DiskCache {
        DiskCache { reads, backup: Backup::new(writes, write_replies), patience: Duration::from_secs(2) }
    }

    /// Does what the replies since the last turn allow, in both directions.
    pub fn advance(&mut self, kv: &mut KvCache, storage: &mut dyn KvStorage, slots: &mut Slots, stats: &mut Snapshot) {
        self.backup.advance(kv, storage, stats);
        let fetches = slots.running().filter(|(_, stream)| stream.disk.is_fetching()).count();
        for (_, stream) in slots.running_mut() {
            let DiskWait::Fetching(fetch) = &mut stream.disk else { continue };
            if fetch.receive(kv, storage, stats) && !fetch.is_too_slow(stats, self.patience) {
                fetch.request(&self.reads, READ_BUFFER_BYTES / fetches);
            } else {
                fetch.record(stats);
                stream.disk = DiskWait::Done;
            }
        }
    }

    /// The entries that are on their way to the disk.
    pub fn backlog(&self, kv: &KvCache) -> usize {
        kv.notes() + self.backup.backlog()
    }

    /// Tells whether the stream in `slot` has to wait for the disk, and starts its fetch if that may pay. Memory spares it
    /// `cached_len` tokens already.
    pub fn holds_up(&self, slot: usize, cached_len: usize, kv: &KvCache, slots: &mut Slots) -> bool {
        let stream = slots.get(slot).expect("only running streams are opened");
        let job = &stream.job;
        let is_worth_reading = |len: usize| len.min(job.next_output) >= cached_len + PAGE_TOKENS;
        if !matches!(stream.disk, DiskWait::NotAsked) || !stream.takes_from_cache() || !is_worth_reading(usize::MAX) {
            return stream.disk.is_fetching();
        }
        let shares_prefix =
            |other: &Job| other.salt() == job.salt() && is_worth_reading(common_len(&other.tokens, &job.tokens));
        if slots.running().any(|(_, other)| other.disk.is_fetching() && shares_prefix(&other.job)) {
            return true;
        }
        let fetch = Fetch::start(job, cached_len, kv, &self.reads);
        slots.get_mut(slot).expect("it is running").disk = DiskWait::Fetching(Box::new(fetch));
        true
    }
}
