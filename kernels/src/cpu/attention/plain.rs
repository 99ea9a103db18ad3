//! The simplest variant: one row and one key at a time. It is slow, and is the one to copy for a new variant.

use half::f16;

use super::super::Isa;
use super::{PAGE_TOKENS, Segment, VALUES};

pub(super) fn attend(_: Isa, segment: &Segment, partials: &mut [f32], scores: &mut [f32]) {
    let shape = segment.shape;
    let read = |key: usize, place: usize| f16::from_bits(segment.blocks[key / PAGE_TOKENS][place]).to_f32();
    for (row, (visible, partial)) in segment.visible.iter().zip(partials.chunks_mut(segment.partial_len())).enumerate()
    {
        for key in visible.clone() {
            let elements = segment.query(row).enumerate();
            scores[key] = elements.map(|(element, q)| q * read(key, shape.key_at(key % PAGE_TOKENS, element))).sum();
        }
        partial.fill(0.0);
        partial[0] = visible.clone().map(|key| scores[key]).fold(f32::NEG_INFINITY, f32::max);
        for key in visible.clone() {
            let weight = (scores[key] - partial[0]).exp2();
            partial[1] += weight;
            for (element, sum) in partial[VALUES..][..shape.value_width].iter_mut().enumerate() {
                *sum += weight * read(key, shape.value_at(key % PAGE_TOKENS, element));
            }
        }
    }
}
