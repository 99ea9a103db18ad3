//! The names of pages and checkpoints on disk. Each is a hash of all the tokens up to its end, as vLLM's block hashes are.

use sha2::{Digest, Sha256};
use tallow_kernels::ops::PAGE_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key(pub [u8; 32]);

impl Key {
    pub fn of(bytes: &[u8]) -> Key {
        Key(Sha256::digest(bytes).into())
    }

    /// The key of something of this `kind` that comes after this one's.
    pub(super) fn then(self, kind: &str, bytes: &[u8]) -> Key {
        Key(Sha256::new_with_prefix(self.0).chain_update(kind).chain_update(bytes).finalize().into())
    }

    /// Half of it serves as a file's name. The file itself has the whole.
    pub(super) fn file_name(self) -> String {
        tallow_models::source::hex(&self.0[..16])
    }
}

/// One file of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Page(Key),
    /// A state, together with the partial page that follows the full page `after`.
    Checkpoint {
        after: Key,
        key: Key,
    },
}

/// Some tokens, and the keys of their leading full pages.
#[derive(Clone)]
pub(crate) struct Chain {
    tokens: Vec<u32>,
    /// The first stands before any page.
    keys: Vec<Key>,
}

impl Chain {
    /// `root` stands for whatever else decides the keys and values. `identifying_len` is given a page's end, and tells how
    /// many leading tokens identify that page. The chain ends before a page for which it lacks those.
    pub fn new(root: Key, tokens: Vec<u32>, identifying_len: impl Fn(&[u32], usize) -> usize) -> Chain {
        let mut keys = vec![root];
        for page in 0..tokens.len() / PAGE_TOKENS {
            let start = page * PAGE_TOKENS;
            let Some(own) = tokens.get(start..identifying_len(&tokens, start + PAGE_TOKENS)) else { break };
            keys.push(keys[page].then("page", bytemuck::cast_slice(own)));
        }
        Chain { tokens, keys }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn pages(&self) -> usize {
        self.keys.len() - 1
    }

    pub fn page(&self, index: usize) -> Entry {
        Entry::Page(self.keys[index + 1])
    }

    /// The key of the last of this many pages.
    pub(super) fn key_after(&self, pages: usize) -> Key {
        self.keys[pages]
    }

    /// The checkpoint after the first `len` tokens, unless the chain ends before its full pages do.
    pub fn checkpoint(&self, len: usize) -> Option<Entry> {
        let pages = len / PAGE_TOKENS;
        let after = *self.keys.get(pages)?;
        let key = after.then("checkpoint", bytemuck::cast_slice(self.tokens.get(pages * PAGE_TOKENS..len)?));
        Some(Entry::Checkpoint { after, key })
    }
}
