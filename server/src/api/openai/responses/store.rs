//! Recent responses, kept in memory so that a later request can refer to them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;

/// What an entry takes besides its items' text: its id, and its place in the table.
const ENTRY_BYTES: usize = 256;

/// An item of a conversation, as JSON. The responses of one conversation share theirs.
pub type StoredItem = Arc<str>;

/// By a response's id, all the items of its conversation. By an output item's id, that item alone.
pub struct Store {
    max_bytes: usize,
    entries: Mutex<Entries>,
}

struct Entries {
    by_id: LruCache<String, Vec<StoredItem>>,
    bytes: usize,
}

/// An item counts in each entry that has it, so this is an upper bound.
fn bytes_of(items: &[StoredItem]) -> usize {
    ENTRY_BYTES + items.iter().map(|item| size_of::<StoredItem>() + item.len()).sum::<usize>()
}

impl Store {
    pub fn new(max_bytes: usize) -> Store {
        Store { max_bytes, entries: Mutex::new(Entries { by_id: LruCache::unbounded(), bytes: 0 }) }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> Option<Vec<StoredItem>> {
        self.entries().by_id.get(id).cloned()
    }

    /// Makes room by forgetting what was used least recently. Returns false if the items could never fit.
    pub fn insert(&self, id: &str, items: Vec<StoredItem>) -> bool {
        let bytes = bytes_of(&items);
        if bytes > self.max_bytes {
            return false;
        }
        let mut entries = self.entries();
        while entries.bytes + bytes > self.max_bytes
            && let Some((_, oldest)) = entries.by_id.pop_lru()
        {
            entries.bytes -= bytes_of(&oldest);
        }
        entries.bytes += bytes;
        entries.by_id.put(id.to_owned(), items);
        true
    }
}
