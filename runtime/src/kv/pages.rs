//! The pool's reference counts, and the prefix tree over the pages whose tokens are final.
//!
//! A page is *free*, *held* by one or more streams, or *cached*: in the tree and held by nobody. A page in the tree is
//! never written again. Its parent is the full page before it, so only leaves are partial.
//!
//! Whoever holds a page of the tree holds its ancestors too, and lets go from the last page to the first. So the page
//! that has been cached longest is always a leaf, and eviction needs no search.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::Salt;
use crate::exec::{PAGE_TOKENS, PageId};

/// Who may use a page or a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Owner {
    /// The slot that alone may, because the contents are approximate. None if they are exact.
    pub slot: Option<usize>,
    /// Only streams with the same salt may.
    pub salt: Salt,
}

#[derive(Default)]
struct Page {
    ref_count: usize,
    /// Its key in `PageAllocator::cached`, while it is there.
    released_at: u64,
    /// Empty unless it is in the tree.
    tokens: Vec<u32>,
    owner: Owner,
    parent: Option<PageId>,
    children: Vec<PageId>,
}

/// Pages that hold the first `len` tokens of some sequence. The last may hold other tokens after them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Prefix {
    pub(super) pages: Vec<PageId>,
    pub len: usize,
}

#[derive(Default)]
pub(super) struct PageAllocator {
    pages: Vec<Page>,
    roots: Vec<PageId>,
    /// Lowest first, so that the memory touched follows the most that was ever in use.
    free: BinaryHeap<Reverse<PageId>>,
    /// The cached pages, by when they were released.
    cached: BTreeMap<u64, PageId>,
    clock: u64,
}

/// The id of one of an image's tokens: 31 bits of its hash, and a bit that no token of a vocabulary has.
pub(crate) fn image_token(word: [u8; 4]) -> u32 {
    u32::from_le_bytes(word) | 1 << 31
}

pub(crate) fn is_image(token: &u32) -> bool {
    token >> 31 == 1
}

/// So many of an image's tokens hold enough of its hash to tell it from any other.
pub(super) const IDENTIFYING_IMAGE_TOKENS: usize = 3;

/// Whether its own tokens tell a page from all others after the same prefix. They do not if they end just inside an image.
pub(super) fn is_identified(page_tokens: &[u32]) -> bool {
    let image_tokens_at_end = page_tokens.iter().rev().take_while(|token| is_image(token)).count();
    !(1..IDENTIFYING_IMAGE_TOKENS).contains(&image_tokens_at_end)
}

/// How many leading tokens are the same.
pub(crate) fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl PageAllocator {
    fn page(&self, id: PageId) -> &Page {
        &self.pages[id as usize]
    }

    fn page_mut(&mut self, id: PageId) -> &mut Page {
        &mut self.pages[id as usize]
    }

    fn children(&self, parent: Option<PageId>) -> &[PageId] {
        parent.map_or(&self.roots, |parent| &self.page(parent).children)
    }

    fn children_mut(&mut self, parent: Option<PageId>) -> &mut Vec<PageId> {
        match parent {
            Some(parent) => &mut self.page_mut(parent).children,
            None => &mut self.roots,
        }
    }

    /// Pages that exist.
    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.cached.len()
    }

    pub fn cached(&self) -> usize {
        self.cached.len()
    }

    pub fn ref_count(&self, id: PageId) -> usize {
        self.page(id).ref_count
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// Adds a free page.
    pub fn grow(&mut self) {
        self.free.push(Reverse(self.pages.len() as PageId));
        self.pages.push(Page::default());
    }

    /// Holds a free page, or else evicts the least recently used one and holds that. No page's contents change.
    pub fn allocate(&mut self) -> Option<PageId> {
        if self.free.is_empty() {
            self.evict(*self.cached.values().next()?);
        }
        let Reverse(id) = self.free.pop()?;
        self.page_mut(id).ref_count = 1;
        Some(id)
    }

    /// Holds a page that is in the tree.
    pub fn acquire(&mut self, id: PageId) {
        if self.ref_count(id) == 0 {
            self.cached.remove(&self.pages[id as usize].released_at);
        }
        self.page_mut(id).ref_count += 1;
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.ref_count -= 1;
        if page.ref_count == 0 && page.tokens.is_empty() {
            self.free.push(Reverse(id));
        } else if page.ref_count == 0 {
            self.clock += 1;
            page.released_at = self.clock;
            self.cached.insert(self.clock, id);
        }
    }

    /// Frees a page if it is a cached leaf.
    fn evict(&mut self, id: PageId) {
        let page = self.page(id);
        if page.ref_count == 0 && !page.tokens.is_empty() && page.children.is_empty() {
            self.acquire(id);
            self.remove(id);
            self.release(id);
        }
    }

    /// Frees what is cached of consecutive pages of a sequence, from its end, as far as nothing else builds on them.
    pub fn evict_chain(&mut self, pages: &[PageId]) {
        for &page in pages.iter().rev() {
            self.evict(page);
        }
    }

    /// Takes a held leaf out of the tree, if it is in it.
    pub fn remove(&mut self, id: PageId) {
        let page = self.page_mut(id);
        if !page.tokens.is_empty() {
            page.tokens.clear();
            let parent = page.parent;
            self.children_mut(parent).retain(|&child| child != id);
        }
    }

    /// Puts a held page into the tree. If the tree has these tokens already, the hold moves to that page instead. It
    /// returns the page that is now held.
    pub fn insert(&mut self, id: PageId, parent: Option<PageId>, tokens: &[u32], owner: Owner) -> PageId {
        let mut siblings = self.children(parent).iter().copied().filter(|&sibling| self.page(sibling).owner == owner);
        let is_identified = is_identified(tokens);
        if let Some(twin) =
            siblings.clone().find(|&sibling| is_identified && self.page(sibling).tokens.starts_with(tokens))
        {
            self.acquire(twin);
            self.release(id);
            return twin;
        }
        if let Some(shorter) = siblings.find(|&sibling| tokens.starts_with(&self.page(sibling).tokens)) {
            self.evict(shorter);
        }
        self.children_mut(parent).push(id);
        let page = self.page_mut(id);
        page.tokens.extend_from_slice(tokens);
        page.parent = parent;
        page.owner = owner;
        id
    }

    /// The longest prefix of `tokens` in the tree. `owner` says whose the page that ends at a position must be.
    pub fn find(&self, tokens: &[u32], owner: impl Fn(usize) -> Owner) -> Prefix {
        let mut found = Prefix::default();
        for wanted in tokens.chunks(PAGE_TOKENS) {
            let owner = owner(found.len + wanted.len());
            let children =
                self.children(found.pages.last().copied()).iter().filter(|&&id| self.page(id).owner == owner);
            let best = children.map(|&id| (common_len(&self.page(id).tokens, wanted), id)).max();
            let Some((len @ 1.., id)) = best else { break };
            found.pages.push(id);
            found.len += len;
            if len < PAGE_TOKENS {
                break;
            }
        }
        found
    }

    /// Checks every invariant, given each hold that there should be.
    #[cfg(test)]
    pub fn audit(&self, holds: impl Iterator<Item = PageId>) {
        let mut users = vec![0; self.len()];
        holds.for_each(|id| users[id as usize] += 1);
        for (id, page) in (0..).zip(&self.pages) {
            let in_tree = !page.tokens.is_empty();
            assert_eq!(page.ref_count, users[id as usize], "holders of page {id}");
            let free = self.free.iter().filter(|free| free.0 == id).count();
            assert_eq!(free, usize::from(page.ref_count == 0 && !in_tree), "page {id} in the free list");
            assert_eq!(
                self.cached.get(&page.released_at) == Some(&id),
                page.ref_count == 0 && in_tree,
                "page {id} cached"
            );
            assert!(page.children.is_empty() || page.tokens.len() == PAGE_TOKENS);
            assert!(page.children.iter().all(|&child| self.page(child).parent == Some(id)));
            assert_eq!(self.children(page.parent).contains(&id), in_tree);
            if let Some(parent) = page.parent.filter(|_| in_tree).map(|parent| self.page(parent)) {
                assert!(parent.ref_count > 0 || (page.ref_count == 0 && parent.released_at > page.released_at));
                assert!(parent.owner == Owner { slot: None, ..page.owner } || parent.owner == page.owner);
            }
        }
        assert_eq!(self.held(), users.iter().filter(|&&count| count > 0).count());
    }
}
