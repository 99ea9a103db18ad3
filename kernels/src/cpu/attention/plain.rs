//! The simplest variant: one row and one key at a time. It is slow, and is the one to copy for a new variant.
//!
//! It works in floats whatever the cache's format, so it rounds neither queries nor weights.

use super::super::Isa;
use super::{GREATEST, Segment, VALUES, WEIGHT_SUM};

pub(super) fn attend(isa: Isa, segment: &Segment, partials: &mut [f32], scratch: &mut [f32]) {
    let (key, scratch) = scratch.split_at_mut(segment.shape.key_width);
    let (value, scores) = scratch.split_at_mut(segment.shape.value_width);
    for (row, partial) in partials.chunks_mut(segment.partial_len()).take(segment.visible.len()).enumerate() {
        let visible = &segment.visible[row];
        for token in visible.clone() {
            segment.read_key(isa, token, key);
            scores[token] = segment.query(row).zip(&*key).map(|(q, k)| q * k).sum();
        }
        segment.add_biases(row, scores);
        partial.fill(0.0);
        partial[GREATEST] = visible.clone().map(|token| scores[token]).fold(f32::NEG_INFINITY, f32::max);
        for token in visible.clone() {
            let weight = libm::exp2f(scores[token] - partial[GREATEST]);
            partial[WEIGHT_SUM] += weight;
            segment.read_value(isa, token, value);
            for (sum, element) in partial[VALUES..].iter_mut().zip(&*value) {
                *sum += weight * element;
            }
        }
    }
}
