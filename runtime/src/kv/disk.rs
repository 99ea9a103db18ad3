//! The KV cache's part in the cache on disk: noting what is new, and copying whole pages and checkpoints out and in.
//!
//! Neither way holds a page from one turn to the next. What is evicted before it is written is simply not written, and what
//! has been loaded is ordinary cache. So the disk never competes with streams for pages.

use std::ops::Range;
use std::time::SystemTime;

use super::pages::{IDENTIFYING_IMAGE_TOKENS, is_identified};
use super::{KvCache, Owner, PageTable, Prefix, Salt};
use crate::Result;
use crate::disk::Chain;
use crate::exec::{KvPart, KvStorage, PAGE_TOKENS, Pool};

/// Some exact pages or a checkpoint that a stream has used or computed.
pub(crate) struct Note {
    /// From the first token to their end.
    pub tokens: Vec<u32>,
    pub salt: Salt,
    pub what: Noted,
    /// All of a stream's notes have the same time.
    pub time: SystemTime,
}

pub(crate) enum Noted {
    Pages(Range<usize>),
    /// The one after all the tokens.
    Checkpoint,
}

/// Entries that were read from the disk, and follow each other.
pub(crate) struct Loaded<'a> {
    /// From the first token to their end.
    pub tokens: &'a [u32],
    pub salt: Salt,
    /// The last of the full pages of those tokens. The others have to be in the cache.
    pub pages: &'a [Vec<u8>],
    pub checkpoint: Option<&'a [u8]>,
}

/// How many leading tokens identify the page that ends at `end`.
fn identifying_len(tokens: &[u32], end: usize) -> usize {
    if is_identified(&tokens[end - PAGE_TOKENS..end]) { end } else { end + IDENTIFYING_IMAGE_TOKENS }
}

pub(crate) fn chain(tokens: Vec<u32>, salt: Salt) -> Chain {
    Chain::new(salt.root(), tokens, identifying_len)
}

/// The most of the first `pages` of `tokens` that can be looked up in the prefix tree with no tokens after them.
pub(crate) fn identified_pages(tokens: &[u32], pages: usize) -> usize {
    (1..=pages).rfind(|&pages| is_identified(&tokens[(pages - 1) * PAGE_TOKENS..pages * PAGE_TOKENS])).unwrap_or(0)
}

fn exact(salt: Salt) -> Owner {
    Owner { slot: None, salt }
}

impl KvCache {
    /// Has it make notes from now on.
    pub fn start_noting(&mut self) {
        self.notes = Some(Vec::new());
    }

    pub fn notes(&self) -> usize {
        self.notes.as_ref().map_or(0, Vec::len)
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        self.notes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Notes what has entered the prefix tree of the table's `tokens` since the last call: its exact, full pages, and the
    /// checkpoints whose last page is among the published ones.
    pub(super) fn note(&mut self, table: &mut PageTable, tokens: &[u32]) {
        let Some(notes) = &mut self.notes else { return table.unnoted_checkpoints.clear() };
        let published_len = table.len.min(table.published_pages * PAGE_TOKENS);
        let exact_len = published_len.min(table.shifted_at.unwrap_or(usize::MAX));
        let mut note = |len: usize, what| {
            let time = *table.first_noted_at.get_or_insert_with(SystemTime::now);
            notes.push(Note { tokens: tokens[..len].to_vec(), salt: table.salt, what, time });
        };
        let pages = identified_pages(tokens, exact_len / PAGE_TOKENS);
        if pages > table.noted_pages {
            note(pages * PAGE_TOKENS, Noted::Pages(table.noted_pages..pages));
            table.noted_pages = pages;
        }
        // A shorter prefix than a page is not worth reading.
        for len in table.unnoted_checkpoints.extract_if(.., |len| *len <= exact_len).filter(|&len| len >= PAGE_TOKENS) {
            note(len, Noted::Checkpoint);
        }
    }

    /// The longest exact prefix of `tokens` in the prefix tree.
    pub fn exact_prefix(&self, tokens: &[u32], salt: Salt) -> Prefix {
        self.pages.find(tokens, |_| exact(salt))
    }

    /// The part that holds a full page of `tokens`, if `cached`, their prefix in the tree, reaches so far.
    pub fn page_part(&self, cached: &Prefix, tokens: &[u32], page: usize) -> Option<KvPart> {
        let is_cached = cached.len >= identifying_len(tokens, (page + 1) * PAGE_TOKENS);
        is_cached.then(|| KvPart::Page(Pool::Full, cached.pages[page]))
    }

    /// The parts of the checkpoint after `tokens`: its partial page, and then its state. None if either is not cached.
    pub fn checkpoint_parts(&self, cached: &Prefix, tokens: &[u32], salt: Salt) -> Option<Vec<KvPart>> {
        let point = *self.states.resume_points(tokens, exact(salt), |len| len).first()?;
        if point.len < tokens.len() || cached.len < tokens.len() {
            return None;
        }
        let partial_page = cached.pages.get(tokens.len() / PAGE_TOKENS).map(|&page| KvPart::Page(Pool::Full, page));
        Some(partial_page.into_iter().chain(self.states.needed_parts(point.state, point.len)).collect())
    }

    /// Puts entries into the cache. It returns false if the pages before them have been evicted, or if streams hold all others.
    pub fn insert_loaded(&mut self, storage: &mut dyn KvStorage, loaded: Loaded) -> Result<bool> {
        let Loaded { tokens, salt, pages, checkpoint } = loaded;
        let earlier_pages = tokens.len() / PAGE_TOKENS - pages.len();
        let earlier = self.exact_prefix(&tokens[..earlier_pages * PAGE_TOKENS], salt);
        if earlier.len < earlier_pages * PAGE_TOKENS || identified_pages(tokens, earlier_pages) < earlier_pages {
            return Ok(false);
        }
        for &page in &earlier.pages {
            self.pages.acquire(page);
        }
        // The table only holds the pages while they are filled, so its slot does not matter.
        let mut table = PageTable { pages: earlier.pages, published_pages: earlier_pages, salt, ..PageTable::new(0) };
        let mut fill = || {
            if !self.reserve(storage, &mut table, tokens.len())? {
                return Ok(false);
            }
            let mut rest_of_checkpoint = checkpoint.unwrap_or_default();
            for (index, &page) in table.pages[earlier_pages..].iter().enumerate() {
                match pages.get(index) {
                    Some(bytes) => storage.copy_in(KvPart::Page(Pool::Full, page), &mut &bytes[..])?,
                    None => storage.copy_in(KvPart::Page(Pool::Full, page), &mut rest_of_checkpoint)?,
                }
            }
            self.publish(&mut table, tokens);
            if checkpoint.is_some() {
                self.states.copy_in(storage, &mut rest_of_checkpoint, tokens, exact(salt))?;
            }
            Ok(true)
        };
        let filled = fill();
        self.release(&table);
        filled
    }
}
