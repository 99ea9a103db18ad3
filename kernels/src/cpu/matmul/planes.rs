//! Vectors of byte-sized codes, stored in as many bits as they have.
//!
//! A code is split into a low and a high *plane* whose widths divide 8: 3 = 2 + 1, 5 = 4 + 1. A stored vector of a plane
//! `w` bits wide holds `8 / w` vectors of codes, the first in each byte's lowest bits. So shifts and masks unpack it,
//! and no byte leaves its lane.
//!
//! Six bits unpack in half as many steps another way. Three stored vectors hold a vector of codes each, and their top
//! bits are chosen so that [`fourth`] makes one more of them.

use super::super::isa::Simd;
use super::super::memory::{at, at_mut};

/// Bytes in a vector.
pub(super) const VECTOR: usize = 64;

/// The low six bits of each byte.
const SIX: u32 = 0x3f3f_3f3f;

/// The six-bit codes that three stored words hold between them.
#[inline(always)]
fn fourth([a, b, c]: [u32; 3]) -> u32 {
    (a >> 2 ^ b >> 4 ^ c >> 6) & SIX
}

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
        if self.bits == 6 {
            let at = |place: usize| at(bytes, (index / 4 * 3 + place) * VECTOR);
            let mut codes = simd.load_words(at(index % 4 % 3));
            if index % 4 == 3 {
                let (b, c) = (simd.shr(simd.load_words(at(1)), 4), simd.shr(simd.load_words(at(2)), 6));
                codes = simd.xor(simd.xor(simd.shr(codes, 2), b), c);
            }
            return simd.and(codes, simd.splat_word(SIX as i32));
        }
        let [low, high] = self.parts(index);
        let codes = low.vector(simd, bytes);
        if high.mask == 0 { codes } else { simd.or(codes, high.vector(simd, bytes)) }
    }

    /// One lane of vector `index`: four codes.
    #[inline(always)]
    pub fn word(self, bytes: &[u8], index: usize, lane: usize) -> [u8; 4] {
        if self.bits == 6 {
            let stored =
                [0, 1, 2].map(|place| u32::from_le_bytes(*at(bytes, (index / 4 * 3 + place) * VECTOR + 4 * lane)));
            return stored.get(index % 4).map_or(fourth(stored), |word| word & SIX).to_le_bytes();
        }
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
            if self.bits == 6 {
                let stored: &mut [u32; 3] = at_mut(&mut words, index / 4 * 3);
                if index % 4 < 3 {
                    stored[index % 4] = word & SIX;
                    continue;
                }
                let lacking = word ^ fourth(*stored);
                stored.iter_mut().zip([2, 4, 6]).for_each(|(stored, bits)| *stored |= lacking << bits & !SIX);
                continue;
            }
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
