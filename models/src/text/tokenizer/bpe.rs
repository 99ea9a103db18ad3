//! Byte-pair encoding of one word, in O(n log n).
//!
//! A word starts as a linked list of bytes or characters. A heap holds each pair of neighbours that could merge; the
//! pair of the lowest rank goes first, and of equals the leftmost.

use std::{cmp::Reverse, collections::BinaryHeap};

use ahash::AHashMap;

use super::vocabulary::{Alphabet, Entry, Kind, Vocabulary, char_of, spelled_byte};

/// The id of a symbol whose character has no token.
const UNKNOWN: u32 = u32::MAX;
/// A longer word is cut into pieces of this size. Merging needs about 40 bytes of memory for each byte of a word, and
/// slows down once that outgrows the CPU's caches.
const MAX_WORD_BYTES: usize = 1 << 20;

/// Which neighbours merge, and how early.
pub enum Ranks {
    /// A list of merges, by the ids of the left and the right token.
    Merges(AHashMap<(u32, u32), Merge>),
    /// SentencePiece's rule: any two neighbours that together spell a token merge. This is each token's rank, by id.
    Scores(Vec<u32>),
}

#[derive(Clone, Copy)]
pub struct Merge {
    /// A lower rank merges earlier.
    rank: u32,
    /// The token that the merge makes.
    id: u32,
}

impl Ranks {
    /// Ranks pairs of spellings by their order. A pair that makes no token of ordinary text never merges.
    pub fn from_merges<'a>(vocabulary: &Vocabulary, merges: impl ExactSizeIterator<Item = (&'a str, &'a str)>) -> Self {
        let mut ranks = AHashMap::with_capacity(merges.len());
        let mut joined = Vec::new();
        for (rank, (left, right)) in (0..).zip(merges) {
            joined.clear();
            joined.extend_from_slice(left.as_bytes());
            joined.extend_from_slice(right.as_bytes());
            let ids = [left.as_bytes(), right.as_bytes(), &joined].map(|spelling| vocabulary.find(spelling));
            if let [Some(left), Some(right), Some(id)] = ids {
                ranks.entry((left, right)).or_insert(Merge { rank, id });
            }
        }
        Self::Merges(ranks)
    }

    /// Ranks tokens by falling score.
    pub fn from_scores(scores: impl Iterator<Item = f32>) -> Self {
        let rank = |score: f32| {
            // Adding zero turns -0.0 into 0.0, so that both have the same rank.
            let bits = (score + 0.0).to_bits();
            let is_negative = bits >> 31 == 1;
            // The bits of a negative float already grow as it falls. Those of a positive one have to be inverted.
            if is_negative { bits } else { bits ^ (u32::MAX >> 1) }
        };
        Self::Scores(scores.map(rank).collect())
    }
}

/// What becomes of a character that has neither a token nor tokens for its bytes.
#[derive(Clone, Copy, Default)]
pub struct Unknown {
    pub id: Option<u32>,
    /// Whether several such characters in a row make one token, as with `fuse_unk`.
    pub fuse: bool,
}

pub struct Bpe {
    alphabet: Alphabet,
    ranks: Ranks,
    /// The token of each single byte.
    byte_tokens: Box<[Option<u32>; 256]>,
    unknown: Unknown,
    /// A word that is itself a token is taken as it is, whatever merging would make of it.
    ignore_merges: bool,
}

/// A node in a word's linked list. `previous` and `next` are indices into the list of symbols.
#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Where it begins in the word. It ends where the next begins.
    offset: u32,
    previous: u32,
    /// Zero once this symbol has merged into the one before it.
    next: u32,
}

/// Two neighbouring symbols that can merge. The order of the fields is the order of the heap.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    left: u32,
    /// The symbol that followed the pair when it was queued. If another follows it now, the pair is stale.
    after: u32,
    /// The token that the pair merges into.
    id: u32,
}

/// Buffers that the words of one text share.
#[derive(Default)]
pub struct Scratch {
    symbols: Vec<Symbol>,
    pairs: BinaryHeap<Reverse<Pair>>,
    spelling: String,
}

impl Bpe {
    pub fn new(
        entries: &[Entry],
        vocabulary: &Vocabulary,
        alphabet: Alphabet,
        ranks: Ranks,
        unknown: Unknown,
        ignore_merges: bool,
    ) -> Self {
        let mut byte_tokens = Box::new([None; 256]);
        if alphabet == Alphabet::Bytes {
            for byte in 0..=u8::MAX {
                byte_tokens[usize::from(byte)] = vocabulary.find(char_of(byte).encode_utf8(&mut [0; 4]).as_bytes());
            }
        }
        for (id, entry) in (0..).zip(entries) {
            if entry.kind == Kind::Byte
                && let Some(byte) = spelled_byte(entry.spelling)
            {
                byte_tokens[usize::from(byte)].get_or_insert(id);
            }
        }
        Self { alphabet, ranks, byte_tokens, unknown, ignore_merges }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, mut word: &str, scratch: &mut Scratch, out: &mut Vec<u32>) {
        while !word.is_empty() {
            let (head, rest) = word.split_at(word.floor_char_boundary(MAX_WORD_BYTES));
            word = rest;
            if let Some(id) = self.whole_word(vocabulary, head, &mut scratch.spelling) {
                out.push(id);
            } else {
                self.init_symbols(vocabulary, head, &mut scratch.symbols);
                self.merge(vocabulary, head.as_bytes(), scratch);
                self.emit(head.as_bytes(), &scratch.symbols, out);
            }
        }
    }

    /// With `ignore_merges`, the token that spells all of `word`, if there is one. `spelling` is a scratch buffer.
    fn whole_word(&self, vocabulary: &Vocabulary, word: &str, spelling: &mut String) -> Option<u32> {
        if !self.ignore_merges {
            return None;
        }
        match self.alphabet {
            Alphabet::Characters => vocabulary.find(word.as_bytes()),
            Alphabet::Bytes => {
                spelling.clear();
                spelling.extend(word.bytes().map(char_of));
                vocabulary.find(spelling.as_bytes())
            }
        }
    }

    /// Makes one symbol for each byte or character, and then a sentinel that marks the end of the word.
    fn init_symbols(&self, vocabulary: &Vocabulary, word: &str, symbols: &mut Vec<Symbol>) {
        symbols.clear();
        let mut push = |offset: usize, id: Option<u32>| {
            let index = symbols.len() as u32;
            let previous = index.saturating_sub(1);
            symbols.push(Symbol { id: id.unwrap_or(UNKNOWN), offset: offset as u32, previous, next: index + 1 });
        };
        match self.alphabet {
            // Some vocabularies lack a few control bytes. As in transformers, those vanish before merging.
            Alphabet::Bytes => {
                for (offset, byte) in word.bytes().enumerate() {
                    let id = self.byte_tokens[usize::from(byte)].or(self.unknown.id);
                    if id.is_some() {
                        push(offset, id);
                    }
                }
            }
            Alphabet::Characters => {
                for (offset, c) in word.char_indices() {
                    let spelling = &word.as_bytes()[offset..offset + c.len_utf8()];
                    push(offset, vocabulary.find(spelling));
                }
            }
        }
        push(word.len(), None);
    }

    /// Merges the best pair of symbols until no pair can merge. Stale pairs stay in the heap until they come up.
    fn merge(&self, vocabulary: &Vocabulary, word: &[u8], scratch: &mut Scratch) {
        let Scratch { symbols, pairs, .. } = scratch;
        let sentinel = symbols.len() as u32 - 1;
        let pair_at = |symbols: &[Symbol], left: u32| {
            let first = symbols[left as usize];
            if first.next == sentinel {
                return None;
            }
            let second = symbols[first.next as usize];
            let Merge { rank, id } = match &self.ranks {
                Ranks::Merges(merges) => *merges.get(&(first.id, second.id))?,
                Ranks::Scores(ranks) => {
                    let end = symbols[second.next as usize].offset;
                    let id = vocabulary.find(&word[first.offset as usize..end as usize])?;
                    Merge { rank: *ranks.get(id as usize)?, id }
                }
            };
            Some(Reverse(Pair { rank, left, after: second.next, id }))
        };
        pairs.extend((0..sentinel).filter_map(|left| pair_at(symbols, left)));
        while let Some(Reverse(Pair { left, after, id, .. })) = pairs.pop() {
            let Symbol { next: right, previous, .. } = symbols[left as usize];
            let is_stale = right == 0 || symbols[right as usize].next != after;
            if is_stale {
                continue;
            }
            // The left symbol becomes the merged token, and the right one leaves the list.
            symbols[right as usize].next = 0;
            symbols[after as usize].previous = left;
            symbols[left as usize].id = id;
            symbols[left as usize].next = after;
            if left > 0
                && let Some(pair) = pair_at(symbols, previous)
            {
                pairs.push(pair);
            }
            if let Some(pair) = pair_at(symbols, left) {
                pairs.push(pair);
            }
        }
    }

    /// Appends each symbol's token. A symbol without one falls back to its bytes, or else to the unknown token.
    fn emit(&self, word: &[u8], symbols: &[Symbol], out: &mut Vec<u32>) {
        let word_start = out.len();
        let mut symbol = symbols[0];
        while let Some(&next) = symbols.get(symbol.next as usize) {
            let bytes = &word[symbol.offset as usize..next.offset as usize];
            let fallback = bytes.iter().map(|&byte| self.byte_tokens[usize::from(byte)]);
            if symbol.id != UNKNOWN {
                out.push(symbol.id);
            } else if fallback.clone().all(|id| id.is_some()) {
                out.extend(fallback.flatten());
            } else {
                let fuses_with_previous = self.unknown.fuse && out[word_start..].last() == self.unknown.id.as_ref();
                if !fuses_with_previous {
                    out.extend(self.unknown.id);
                }
            }
            symbol = next;
        }
    }
}
