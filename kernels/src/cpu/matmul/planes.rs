//! Vectors of byte-sized codes, stored in as many bits as they have.
//!
//! A code is split into a low and a high bit *plane*, whose widths divide 8: 3 = 2 + 1, and 5 = 4 + 1. A stored vector
//! of a plane that is `w` bits wide holds `8 / w` vectors of codes, the first in each byte's lowest bits. So shifts and
//! masks unpack it, and no byte leaves its lane.
//!
//! Six-bit codes have another layout, which unpacks in half as many steps. Four vectors of codes take three stored
//! ones. The first three are the low six bits of those. The top two bits are chosen so that [`fourth`] gives the last.

use super::super::isa::Simd;
use super::super::memory::{at, at_mut};

/// Bytes in a vector.
pub(super) const VECTOR: usize = 64;

/// The low six bits of each byte.
const SIX: u32 = 0x3f3f_3f3f;

/// The fourth word of six-bit codes, from the three words that are stored.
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

/// Where one plane of a vector of codes is stored.
#[derive(Clone, Copy)]
struct Part {
    /// The stored vector's offset in bytes.
    at: usize,
    /// The plane's lowest bit in a stored byte.
    stored_bit: usize,
    /// The plane's lowest bit in a code.
    code_bit: usize,
    /// The plane's mask in a word of codes; 0 if the plane does not exist.
    mask: u32,
}

impl Planes {
    pub const fn bytes(self) -> usize {
        self.count * self.bits / 8 * VECTOR
    }

    /// The low and the high plane of vector `index`.
    #[inline(always)]
    fn parts(self, index: usize) -> [Part; 2] {
        let low = 1 << self.bits.ilog2();
        let part = |width: usize, code_bit: usize| Part {
            at: (self.count * code_bit + index * width) / 8 * VECTOR,
            stored_bit: index * width % 8,
            code_bit,
            mask: (((1 << width) - 1) << code_bit) * 0x0101_0101,
        };
        [part(low, 0), part(self.bits - low, low)]
    }

    /// Unpacks vector `index`. With constant arguments it is a few instructions.
    #[inline(always)]
    pub fn vector<S: Simd>(self, simd: S, bytes: &[u8], index: usize) -> S::I {
        if self.bits == 6 {
            let at = |place: usize| at(bytes, (index / 4 * 3 + place) * VECTOR);
            let mut codes = simd.load_words(at(index % 4 % 3));
            if index % 4 == 3 {
                // This is `fourth`, on whole vectors.
                let b = simd.shr(simd.load_words(at(1)), 4);
                let c = simd.shr(simd.load_words(at(2)), 6);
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
        let bits = |part: Part| {
            let stored = u32::from_le_bytes(*at(bytes, part.at + 4 * lane));
            (stored >> part.stored_bit << part.code_bit) & part.mask
        };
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
                // The top two bits of the three stored words make up the difference, two bits of each code apiece.
                let lacking = word ^ fourth(*stored);
                stored.iter_mut().zip([2, 4, 6]).for_each(|(stored, bits)| *stored |= lacking << bits & !SIX);
                continue;
            }
            for part in self.parts(index) {
                if part.mask != 0 {
                    words[part.at / VECTOR] |= (word & part.mask) >> part.code_bit << part.stored_bit;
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
        let moved = match self.stored_bit.checked_sub(self.code_bit) {
            Some(down) => simd.shr(stored, down),
            None => simd.shl(stored, self.code_bit - self.stored_bit),
        };
        simd.and(moved, simd.splat_word(self.mask as i32))
    }
}
