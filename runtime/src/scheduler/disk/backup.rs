//! Writing what the KV cache has noted to the disk.
//!
//! The disk is first told of a note's entries, and answers with those that it lacks. Only those are copied out, a few in each
//! turn, as buffers come back.

use std::collections::VecDeque;

use crate::Snapshot;
use crate::disk::{Chain, Use, WRITE_BUFFER_BYTES, WriteReply, WriteRequest};
use crate::exec::{KvPart, KvStorage, PAGE_TOKENS};
use crate::kv::disk::{Note, Noted, chain};
use crate::kv::{KvCache, Prefix, Salt};

/// A disk that is so many notes behind misses the further ones.
const MAX_NOTES: usize = 256;

/// What an entry counts against the buffers at least, so that empty pages cannot pile up.
const MIN_ENTRY_BYTES: usize = 4096;

/// One entry of a note.
#[derive(Clone, Copy)]
struct Item {
    entry_use: Use,
    /// Its index among the pages, or None for the checkpoint.
    page: Option<usize>,
}

/// A note, with the keys of its entries.
struct Offer {
    chain: Chain,
    salt: Salt,
    items: VecDeque<Item>,
}

impl Offer {
    fn new(Note { tokens, salt, what, time }: Note) -> Offer {
        let len = tokens.len();
        let chain = chain(tokens, salt);
        let item = |entry, depth, page| Item { entry_use: Use::at_depth(entry, time, depth), page };
        let items = match what {
            Noted::Pages(pages) => pages.map(|page| item(chain.page(page), page, Some(page))).collect(),
            Noted::Checkpoint => {
                chain.checkpoint(len).map(|entry| item(entry, len / PAGE_TOKENS, None)).into_iter().collect()
            }
        };
        Offer { chain, salt, items }
    }

    /// The parts that an item is copied from, if the cache still has them.
    fn parts(&self, item: Item, kv: &KvCache, cached: &Prefix) -> Option<Vec<KvPart>> {
        match item.page {
            Some(page) => Some(vec![kv.page_part(cached, self.chain.tokens(), page)?]),
            None => kv.checkpoint_parts(cached, self.chain.tokens(), self.salt),
        }
    }
}

pub(super) struct Backup {
    requests: flume::Sender<WriteRequest>,
    replies: flume::Receiver<WriteReply>,
    /// The offers that the disk has yet to answer.
    unanswered: VecDeque<Offer>,
    /// Those that it has, each with only the items that it lacks.
    accepted: VecDeque<Offer>,
    writing_entries: usize,
    writing_bytes: usize,
    spare_buffers: Vec<Vec<u8>>,
}

impl Backup {
    pub fn new(requests: flume::Sender<WriteRequest>, replies: flume::Receiver<WriteReply>) -> Backup {
        Backup {
            requests,
            replies,
            unanswered: VecDeque::new(),
            accepted: VecDeque::new(),
            writing_entries: 0,
            writing_bytes: 0,
            spare_buffers: Vec::new(),
        }
    }

    pub fn backlog(&self) -> usize {
        self.unanswered.iter().chain(&self.accepted).map(|offer| offer.items.len()).sum::<usize>()
            + self.writing_entries
    }

    pub fn advance(&mut self, kv: &mut KvCache, storage: &dyn KvStorage, stats: &mut Snapshot) {
        self.receive(stats);
        for note in kv.take_notes() {
            self.offer(note);
        }
        self.write(kv, storage);
        if self.backlog() == 0 {
            self.spare_buffers.clear();
        }
    }

    fn receive(&mut self, stats: &mut Snapshot) {
        for reply in self.replies.try_iter() {
            match reply {
                WriteReply::Missing(indices) => {
                    let offer = self.unanswered.pop_front().expect("each reply has its request");
                    let items = indices.into_iter().map(|index| offer.items[index]).collect();
                    self.accepted.push_back(Offer { items, ..offer });
                }
                WriteReply::Written { bytes, is_stored } => {
                    self.writing_entries -= 1;
                    self.writing_bytes -= bytes.len().max(MIN_ENTRY_BYTES);
                    stats.disk_written_bytes += if is_stored { bytes.len() as u64 } else { 0 };
                    self.spare_buffers.push(bytes);
                }
            }
        }
    }

    fn offer(&mut self, note: Note) {
        if self.unanswered.len() + self.accepted.len() >= MAX_NOTES {
            return;
        }
        let offer = Offer::new(note);
        let uses = Vec::from_iter(offer.items.iter().map(|item| item.entry_use));
        if !uses.is_empty() && self.requests.send(WriteRequest::Touch(uses)).is_ok() {
            self.unanswered.push_back(offer);
        }
    }

    /// Copies out accepted items, and sends them to the disk, for as long as there is room for them.
    fn write(&mut self, kv: &KvCache, storage: &dyn KvStorage) {
        while let Some(offer) = self.accepted.front_mut() {
            let cached = kv.exact_prefix(offer.chain.tokens(), offer.salt);
            while let Some(&item) = offer.items.front() {
                if self.writing_bytes >= WRITE_BUFFER_BYTES {
                    return;
                }
                offer.items.pop_front();
                let Some(parts) = offer.parts(item, kv, &cached) else { continue };
                let mut bytes = self.spare_buffers.pop().unwrap_or_default();
                bytes.clear();
                // If the device has failed, the next step reports that.
                if parts.into_iter().try_for_each(|part| storage.copy_out(part, &mut bytes)).is_err() {
                    continue;
                }
                let counted_bytes = bytes.len().max(MIN_ENTRY_BYTES);
                if self.requests.send(WriteRequest::Write(item.entry_use, bytes)).is_ok() {
                    self.writing_entries += 1;
                    self.writing_bytes += counted_bytes;
                }
            }
            self.accepted.pop_front();
        }
    }
}
