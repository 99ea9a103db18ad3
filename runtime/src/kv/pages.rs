//! Who holds each page, and the prefix tree over those whose tokens are settled.
//!
//! A page is *free*, *held* by one or more users, or *cached*: listed in the tree and held by nobody. A listed page is
//! never written again. Its parent is the full page before it, so only leaves are partial.
//!
//! Whoever holds a listed page holds its ancestors too, and lets go from the last page to the first. So the page that
//! has been cached longest is always a leaf, and eviction needs no search.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use crate::exec::{PAGE_TOKENS, PageId};

/// The slot that alone may use a page, because its contents are approximate. None for an exact page.
pub(super) type Owner = Option<usize>;

#[derive(Default)]
struct Page {
    users: usize,
    /// Its key in `Pages::cached`, while it is there.
    released: u64,
    /// Empty unless it is listed.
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
pub(super) struct Pages {
    pages: Vec<Page>,
    roots: Vec<PageId>,
    /// Lowest first, so that the memory touched follows the most that was ever in use.
    free: BinaryHeap<Reverse<PageId>>,
    cached: BTreeMap<u64, PageId>,
    clock: u64,
}

/// How many leading tokens are the same.
pub(crate) fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Pages {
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

    pub fn users(&self, id: PageId) -> usize {
        self.page(id).users
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    /// Adds a free page.
    pub fn grow(&mut self) {
        self.free.push(Reverse(self.pages.len() as PageId));
        self.pages.push(Page::default());
    }

    /// Holds a free page, or else the one cached longest. No page's contents change.
    pub fn take(&mut self) -> Option<PageId> {
        if self.free.is_empty() {
            self.discard(*self.cached.values().next()?);
        }
        let Reverse(id) = self.free.pop()?;
        self.page_mut(id).users = 1;
        Some(id)
    }

    /// Adds a user to a listed page.
    pub fn hold(&mut self, id: PageId) {
        if self.users(id) == 0 {
            self.cached.remove(&self.pages[id as usize].released);
        }
        self.page_mut(id).users += 1;
    }

    pub fn release(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        page.users -= 1;
        if page.users == 0 && page.tokens.is_empty() {
            self.free.push(Reverse(id));
        } else if page.users == 0 {
            self.clock += 1;
            page.released = self.clock;
            self.cached.insert(self.clock, id);
        }
    }

    /// Frees a page if it is a cached leaf.
    pub fn discard(&mut self, id: PageId) {
        let page = self.page(id);
        if page.users == 0 && !page.tokens.is_empty() && page.children.is_empty() {
            self.hold(id);
            self.unlist(id);
            self.release(id);
        }
    }

    /// Takes a held leaf out of the tree, if it is in it.
    pub fn unlist(&mut self, id: PageId) {
        let page = self.page_mut(id);
        if !page.tokens.is_empty() {
            page.tokens.clear();
            let parent = page.parent;
            self.children_mut(parent).retain(|&child| child != id);
        }
    }

    /// Lists a held page. If the tree has these tokens already, the hold moves to that page, which is returned.
    pub fn list(&mut self, id: PageId, parent: Option<PageId>, tokens: &[u32], owner: Owner) -> PageId {
        let mut siblings = self.children(parent).iter().copied().filter(|&sibling| self.page(sibling).owner == owner);
        // A page that ends on an image's first token or two holds too little of its hash to be told from another's.
        let certain = !(1..3).contains(&tokens.iter().rev().take_while(|token| super::is_image(token)).count());
        if let Some(twin) = siblings.clone().find(|&sibling| certain && self.page(sibling).tokens.starts_with(tokens)) {
            self.hold(twin);
            self.release(id);
            return twin;
        }
        if let Some(shorter) = siblings.find(|&sibling| tokens.starts_with(&self.page(sibling).tokens)) {
            self.discard(shorter);
        }
        self.children_mut(parent).push(id);
        let page = self.page_mut(id);
        page.tokens.extend_from_slice(tokens);
        (page.parent, page.owner) = (parent, owner);
        id
    }

    /// The longest listed prefix of `tokens`. `owner` says whose the page that ends at a position must be.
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
            let listed = !page.tokens.is_empty();
            assert_eq!(page.users, users[id as usize], "users of page {id}");
            let free = self.free.iter().filter(|free| free.0 == id).count();
            assert_eq!(free, usize::from(page.users == 0 && !listed), "page {id} in the free list");
            assert_eq!(self.cached.get(&page.released) == Some(&id), page.users == 0 && listed, "page {id} cached");
            assert!(page.children.is_empty() || page.tokens.len() == PAGE_TOKENS);
            assert!(page.children.iter().all(|&child| self.page(child).parent == Some(id)));
            assert_eq!(self.children(page.parent).contains(&id), listed);
            if let Some(parent) = page.parent.filter(|_| listed).map(|parent| self.page(parent)) {
                assert!(parent.users > 0 || (page.users == 0 && parent.released > page.released));
                assert!(parent.owner.is_none() || parent.owner == page.owner);
            }
        }
        assert_eq!(self.held(), users.iter().filter(|&&users| users > 0).count());
    }
}
