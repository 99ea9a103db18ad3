//! Loading one stream's prefix from the disk into the KV cache.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::Snapshot;
use crate::disk::{Entry, Found, ReadReply, ReadRequest, Search};
use crate::exec::{KvStorage, PAGE_TOKENS};
use crate::kv::disk::{Loaded, chain, identified_pages};
use crate::kv::{KvCache, Salt};
use crate::scheduler::job::Job;

/// Until so many prompt tokens have been computed, the speed of prefill is not known.
const TOKENS_TO_TIME: u64 = 64;

/// Dropping it cancels its requests.
pub(in crate::scheduler) struct Fetch {
    tokens: Vec<u32>,
    salt: Salt,
    sender: flume::Sender<ReadReply>,
    replies: flume::Receiver<ReadReply>,
    /// Whether the disk has yet to say what it has.
    is_searching: bool,
    /// Each entry goes through these three in turn.
    unrequested: VecDeque<Found>,
    requested: VecDeque<Found>,
    arrived_pages: Vec<Vec<u8>>,
    spare_buffers: Vec<Vec<u8>>,
    /// The leading full pages that are in the cache.
    cached_pages: usize,
    /// The tokens that it has added to the cache.
    loaded_tokens: usize,
    /// Whether it has added anything. A checkpoint may come with no tokens of its own.
    is_hit: bool,
    began: Instant,
    /// When it last asked something of the disk, or heard from it.
    last_contact: Instant,
    /// How long the disk took to read all that has arrived.
    read_time: Duration,
}

impl Fetch {
    /// Asks what the disk has of a job's tokens, of which memory spares it `cached_len`.
    pub fn start(job: &Job, cached_len: usize, kv: &KvCache, reads: &flume::Sender<ReadRequest>) -> Fetch {
        let salt = job.salt();
        // The page with the last token that may come from the cache is wanted whole.
        let tokens = job.tokens[..job.tokens.len().min(job.next_output + PAGE_TOKENS - 1)].to_vec();
        let cached_pages = identified_pages(&tokens, kv.exact_prefix(&tokens, salt).len / PAGE_TOKENS);
        let checkpoint_lens = kv.has_states().then_some(cached_len + 1..=job.next_output);
        let search = Search { chain: chain(tokens.clone(), salt), first_page: cached_pages, checkpoint_lens };
        let (sender, replies) = flume::unbounded();
        reads.send(ReadRequest::Search(search, sender.clone())).ok();
        let now = Instant::now();
        Fetch {
            tokens,
            salt,
            sender,
            replies,
            is_searching: true,
            unrequested: VecDeque::new(),
            requested: VecDeque::new(),
            arrived_pages: Vec::new(),
            spare_buffers: Vec::new(),
            cached_pages,
            loaded_tokens: 0,
            is_hit: false,
            began: now,
            last_contact: now,
            read_time: Duration::ZERO,
        }
    }

    /// Puts what has arrived into the cache. It returns whether there is more to wait for.
    pub fn receive(&mut self, kv: &mut KvCache, storage: &mut dyn KvStorage, stats: &mut Snapshot) -> bool {
        let mut has_failed = false;
        while !has_failed && let Ok(reply) = self.replies.try_recv() {
            self.last_contact = Instant::now();
            match reply {
                ReadReply::Found(found) => {
                    self.is_searching = false;
                    self.unrequested = found.into();
                }
                ReadReply::Failed => has_failed = true,
                ReadReply::Loaded(bytes, time) => {
                    let found = self.requested.pop_front().expect("each reply has its request");
                    self.read_time += time;
                    stats.disk_read_bytes += bytes.len() as u64;
                    if let Entry::Checkpoint { .. } = found.entry {
                        self.insert(kv, storage, found.tokens, Some(&bytes));
                        return false;
                    }
                    self.arrived_pages.push(bytes);
                }
            }
        }
        stats.disk_failed_reads += u64::from(has_failed);
        let pages = identified_pages(&self.tokens, self.cached_pages + self.arrived_pages.len());
        let is_inserted = pages == self.cached_pages || self.insert(kv, storage, pages * PAGE_TOKENS, None);
        let awaits_more = self.is_searching || !self.unrequested.is_empty() || !self.requested.is_empty();
        awaits_more && is_inserted && !has_failed
    }

    /// Puts the arrived pages up to `len` tokens into the cache, and returns whether that worked. If it did not, the stream
    /// computes them, and meets any fault of the device itself.
    fn insert(&mut self, kv: &mut KvCache, storage: &mut dyn KvStorage, len: usize, checkpoint: Option<&[u8]>) -> bool {
        let new_pages = (len / PAGE_TOKENS).saturating_sub(self.cached_pages);
        let pages = &self.arrived_pages[..new_pages];
        let loaded = Loaded { tokens: &self.tokens[..len], salt: self.salt, pages, checkpoint };
        if kv.insert_loaded(storage, loaded) != Ok(true) {
            return false;
        }
        self.loaded_tokens += new_pages * PAGE_TOKENS + len % PAGE_TOKENS;
        self.is_hit = true;
        self.cached_pages += new_pages;
        self.spare_buffers.extend(self.arrived_pages.drain(..new_pages));
        true
    }

    /// Whether the disk has fallen silent, or has lost more than `patience` against prefill.
    pub fn is_too_slow(&self, stats: &Snapshot, patience: Duration) -> bool {
        let is_waiting = self.is_searching || !self.requested.is_empty();
        let is_silent = is_waiting && self.last_contact.elapsed() > patience;
        let prefill_time = || stats.prompt_time.mul_f64(self.loaded_tokens as f64 / stats.prompt_tokens as f64);
        is_silent || (stats.prompt_tokens >= TOKENS_TO_TIME && self.read_time > prefill_time() + patience)
    }

    /// Asks for further entries, so that up to `max_bytes` are on their way, and at least one entry.
    pub fn request(&mut self, reads: &flume::Sender<ReadRequest>, max_bytes: usize) {
        let mut bytes: usize = self.requested.iter().map(|found| found.bytes).sum();
        while let Some(found) = self.unrequested.pop_front_if(|next| bytes == 0 || bytes + next.bytes <= max_bytes) {
            let buffer = self.spare_buffers.pop().unwrap_or_default();
            reads.send(ReadRequest::Load(found.entry, buffer, self.sender.clone())).ok();
            bytes += found.bytes;
            self.requested.push_back(found);
            self.last_contact = Instant::now();
        }
    }

    /// Counts it, once it has ended.
    pub fn record(&self, stats: &mut Snapshot) {
        if self.is_hit {
            stats.disk_hits += 1;
            stats.disk_tokens += self.loaded_tokens as u64;
            stats.disk_load_time.record(self.began.elapsed());
        }
    }
}
