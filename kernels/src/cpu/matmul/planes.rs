//! Vectors of byte-sized codes, stored in as many bits as they have.
//!
//! A code is split into a low and a high *plane* whose widths divide 8: 3 = 2 + 1, 5 = 4 + 1, 6 = 4 + 2. A stored
//! vector of a plane `w` bits wide holds `8 / w` vectors of codes, the first in each byte's lowest bits. So shifts and
//! masks unpack it, and no byte leaves its lane.

use super::super::isa::Simd;
use super::super::memory::{at, at_mut};

/// Bytes in a vector.
pub(super) const VECTOR: usize = 64;

/// `count` vectors of codes of `bits` bits.
#[derive(Clone, Copy)]
pub(super) struct Planes {
    pub bits: usize,
    pub count: usize,
}

/// Where some bits of a vector of codes are.
#[derive(Clone, Copy)]
struct Part {
    /// The stored vector's offset in bytes.
    at: usize,
    /// Their lowest bit there, and in the code.
    stored: usize,
    place: usize,
    /// Their mask in a word of codes; 0 if the plane does not exist.
    mask: u32,
}

impl Planes {
    pub const fn bytes(self) -> usize {
        self.count * self.bits / 8 * VECTOR
    }

    #[inline(always)]
    fn parts(self, index: usize) -> [Part; 2] {
        let low = 1 << self.bits.ilog2();
        let part = |width: usize, place: usize| Part {
            at: (self.count * place + index * width) / 8 * VECTOR,
            stored: index * width % 8,
            place,
            mask: (((1 << width) - 1) << place) * 0x0101_0101,
        };
        [part(low, 0), part(self.bits - low, low)]
    }

    /// Vector `index`. With constant arguments it is a few instructions.
    #[inline(always)]
    pub fn vector<S: Simd>(self, simd: S, bytes: &[u8], index: usize) -> S::I {
        let [low, high] = self.parts(index);
        let codes = low.vector(simd, bytes);
        if high.mask == 0 { codes } else { simd.or(codes, high.vector(simd, bytes)) }
    }

    /// One lane of vector `index`: four codes.
    #[inline(always)]
    pub fn word(self, bytes: &[u8], index: usize, lane: usize) -> [u8; 4] {
        let parts = self.parts(index).into_iter().filter(|part| part.mask != 0);
        let bits =
            |part: Part| (u32::from_le_bytes(*at(bytes, part.at + 4 * lane)) >> part.stored << part.place) & part.mask;
        parts.fold(0, |word, part| word | bits(part)).to_le_bytes()
    }

    /// Writes one lane of every vector.
    #[inline(always)]
    pub fn write(self, codes: &[u8], lane: usize, bytes: &mut [u8]) {
        let mut words = [0; 8];
        for index in 0..self.count {
            let word = u32::from_le_bytes(*at(codes, 4 * index));
            for part in self.parts(index) {
                if part.mask != 0 {
                    words[part.at / VECTOR] |= (word & part.mask) >> part.place << part.stored;
                }
            }
        }
        for (vector, word) in words[..self.bytes() / VECTOR].iter().enumerate() {
            *at_mut(bytes, vector * VECTOR + 4 * lane) = word.to_le_bytes();
        }
    }
}

impl Part {
    #[inline(always)]
    fn vector<S: Simd>(self, simd: S, bytes: &[u8]) -> S::I {
        let stored = simd.load_words(at(bytes, self.at));
        let moved = match self.stored.checked_sub(self.place) {
            Some(down) => simd.shr(stored, down),
            None => simd.shl(stored, self.place - self.stored),
        };
        simd.and(moved, simd.splat_word(self.mask as i32))
    }
}
