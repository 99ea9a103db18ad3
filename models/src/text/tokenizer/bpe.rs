//! Byte-pair encoding of one word, in O(n log n).
//!
//! A word starts as a linked list of bytes or characters. A heap holds each pair of neighbours that could merge; the
//! pair of the lowest rank goes first, and of equals the leftmost.

use std::{cmp::Reverse, collections::BinaryHeap};

use ahash::AHashMap;

use super::vocabulary::{Alphabet, Entry, Kind, Vocabulary, char_of, spelled_byte};

/// In place of an id: a character that has no token.
const UNKNOWN: u32 = u32::MAX;
/// Merging takes some 40 bytes for each of a word's, and slows as it outgrows the caches. So a word beyond this is cut.
const LONGEST_WORD: usize = 1 << 20;

/// Which neighbours merge, and how early.
pub enum Ranks {
    /// From two ids to their rank and the id that they make.
    Merges(AHashMap<(u32, u32), (u32, u32)>),
    /// Any two merge that together spell a token, by that token's rank.
    Scores(Vec<u32>),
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
                ranks.entry((left, right)).or_insert((rank, id));
            }
        }
        Self::Merges(ranks)
    }

    /// Ranks tokens by falling score.
    pub fn from_scores(scores: impl Iterator<Item = f32>) -> Self {
        // The bits of a negative float already grow as it falls; those of a positive one are turned around.
        let rank = |bits: u32| if bits >> 31 == 1 { bits } else { bits ^ (u32::MAX >> 1) };
        Self::Scores(scores.map(|score| rank((score + 0.0).to_bits())).collect())
    }
}

/// What becomes of a character that has neither a token nor tokens for its bytes.
#[derive(Clone, Copy, Default)]
pub struct Unknown {
    pub id: Option<u32>,
    /// Several in a row make one token.
    pub fuse: bool,
}

pub struct Bpe {
    alphabet: Alphabet,
    ranks: Ranks,
    /// The token of each single byte.
    bytes: Box<[Option<u32>; 256]>,
    unknown: Unknown,
    /// A word that is itself a token is taken as it is, whatever merging would make of it.
    whole_words: bool,
}

#[derive(Clone, Copy)]
struct Symbol {
    id: u32,
    /// Where it begins in the word. It ends where the next begins.
    offset: u32,
    previous: u32,
    /// Zero once this symbol has merged into the one before it.
    next: u32,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    rank: u32,
    left: u32,
    /// The symbol after the pair, by which a pair that other merges have outdated is known.
    after: u32,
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
        whole_words: bool,
    ) -> Self {
        let mut bytes = Box::new([None; 256]);
        if alphabet == Alphabet::Bytes {
            *bytes =
                std::array::from_fn(|byte| vocabulary.find(char_of(byte as u8).encode_utf8(&mut [0; 4]).as_bytes()));
        }
        for (id, entry) in (0..).zip(entries).filter(|(_, entry)| entry.kind == Kind::Byte) {
            if let Some(byte) = spelled_byte(entry.spelling) {
                bytes[usize::from(byte)].get_or_insert(id);
            }
        }
        Self { alphabet, ranks, bytes, unknown, whole_words }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, mut word: &str, scratch: &mut Scratch, out: &mut Vec<u32>) {
        while !word.is_empty() {
            let head;
            (head, word) = word.split_at(word.floor_char_boundary(LONGEST_WORD));
            if let Some(id) = self.whole_word(vocabulary, head, &mut scratch.spelling) {
                out.push(id);
            } else {
                self.start(vocabulary, head, &mut scratch.symbols);
                self.merge(vocabulary, head.as_bytes(), scratch);
                self.emit(head.as_bytes(), &scratch.symbols, out);
            }
        }
    }

    fn whole_word(&self, vocabulary: &Vocabulary, word: &str, spelling: &mut String) -> Option<u32> {
        match self.alphabet {
            _ if !self.whole_words => None,
            Alphabet::Characters => vocabulary.find(word.as_bytes()),
            Alphabet::Bytes => {
                spelling.clear();
                spelling.extend(word.bytes().map(char_of));
                vocabulary.find(spelling.as_bytes())
            }
        }
    }

    /// One symbol for each byte or character, and a last one that marks the end.
    fn start(&self, vocabulary: &Vocabulary, word: &str, symbols: &mut Vec<Symbol>) {
        symbols.clear();
        let mut push = |offset: usize, id: Option<u32>| {
            let index = symbols.len() as u32;
            let previous = index.saturating_sub(1);
            symbols.push(Symbol { id: id.unwrap_or(UNKNOWN), offset: offset as u32, previous, next: index + 1 });
        };
        match self.alphabet {
            // Some vocabularies lack a few control bytes. As in transformers, those vanish before merging.
            Alphabet::Bytes => (0..).zip(word.bytes()).for_each(|(offset, byte)| {
                if let id @ Some(_) = self.bytes[usize::from(byte)].or(self.unknown.id) {
                    push(offset, id);
                }
            }),
            Alphabet::Characters => word.char_indices().for_each(|(offset, c)| {
                push(offset, vocabulary.find(&word.as_bytes()[offset..offset + c.len_utf8()]));
            }),
        }
        push(word.len(), None);
    }

    fn merge(&self, vocabulary: &Vocabulary, word: &[u8], Scratch { symbols, pairs, .. }: &mut Scratch) {
        let end = symbols.len() as u32 - 1;
        let pair_at = |symbols: &[Symbol], left: u32| {
            let first = symbols[left as usize];
            let second = (first.next != end).then(|| symbols[first.next as usize])?;
            let (rank, id) = match &self.ranks {
                Ranks::Merges(merges) => *merges.get(&(first.id, second.id))?,
                Ranks::Scores(ranks) => {
                    let id =
                        vocabulary.find(&word[first.offset as usize..symbols[second.next as usize].offset as usize])?;
                    (*ranks.get(id as usize)?, id)
                }
            };
            Some(Reverse(Pair { rank, left, after: second.next, id }))
        };
        pairs.extend((0..end).filter_map(|left| pair_at(symbols, left)));
        while let Some(Reverse(Pair { left, after, id, .. })) = pairs.pop() {
            let Symbol { next: right, previous, .. } = symbols[left as usize];
            if right == 0 || symbols[right as usize].next != after {
                continue;
            }
            symbols[right as usize].next = 0;
            symbols[after as usize].previous = left;
            (symbols[left as usize].id, symbols[left as usize].next) = (id, after);
            for left in (left > 0).then_some(previous).into_iter().chain([left]) {
                if let Some(pair) = pair_at(symbols, left) {
                    pairs.push(pair);
                }
            }
        }
    }

    fn emit(&self, word: &[u8], symbols: &[Symbol], out: &mut Vec<u32>) {
        let (mut symbol, first) = (symbols[0], out.len());
        while let Some(&next) = symbols.get(symbol.next as usize) {
            let bytes = &word[symbol.offset as usize..next.offset as usize];
            let bytes = bytes.iter().map(|&byte| self.bytes[usize::from(byte)]);
            if symbol.id != UNKNOWN {
                out.push(symbol.id);
            } else if bytes.clone().all(|id| id.is_some()) {
                out.extend(bytes.flatten());
            } else if !(self.unknown.fuse && out[first..].last() == self.unknown.id.as_ref()) {
                out.extend(self.unknown.id);
            }
            symbol = next;
        }
    }
}
