//! Lending a stage its outputs to write, and the rest of the arena to read.

use std::ops::Range;

/// A part of the arena that nothing writes.
#[derive(Clone, Copy, Default)]
struct Gap<'a> {
    start: usize,
    floats: &'a [f32],
}

/// What [`split`] leaves of the arena, to be read.
pub(super) struct Readable<'a, const N: usize> {
    before_each_write: [Gap<'a>; N],
    after_last_write: Gap<'a>,
}

impl<'a, const N: usize> Readable<'a, N> {
    /// # Panics
    /// If `range` overlaps one that is being written.
    pub fn read(&self, range: Range<usize>) -> &'a [f32] {
        let within = |gap: &Gap<'a>| gap.floats.get(range.start.checked_sub(gap.start)?..range.end - gap.start);
        let mut gaps = self.before_each_write.iter().chain([&self.after_last_write]);
        gaps.find_map(within).expect("a stage's inputs lie apart from its outputs")
    }
}

/// Hands out disjoint ranges of the arena to write, and the rest to read.
pub(super) fn split<const N: usize>(
    arena: &mut [f32],
    writes: [Range<usize>; N],
) -> ([&mut [f32]; N], Readable<'_, N>) {
    let mut order: [usize; N] = std::array::from_fn(|index| index);
    order.sort_unstable_by_key(|&index| writes[index].start);
    let mut written = std::array::from_fn(|_| &mut [][..]);
    let mut before_each_write = [Gap::default(); N];
    let mut rest = arena;
    let mut start = 0;
    for index in order.into_iter().filter(|&index| !writes[index].is_empty()) {
        let (floats, after_gap) = rest.split_at_mut(writes[index].start - start);
        before_each_write[index] = Gap { start, floats };
        (written[index], rest) = after_gap.split_at_mut(writes[index].len());
        start = writes[index].end;
    }
    (written, Readable { before_each_write, after_last_write: Gap { start, floats: rest } })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_hands_out_the_ranges_that_were_asked_for() {
        let mut arena: Vec<f32> = (0..10).map(|index| index as f32).collect();
        let ([high, none, low], rest) = split(&mut arena, [6..8, 0..0, 2..3]);
        assert_eq!((&*high, &*none, &*low), (&[6.0, 7.0][..], &[][..], &[2.0][..]));
        assert_eq!([rest.read(0..2), rest.read(4..6), rest.read(8..10)], [[0.0, 1.0], [4.0, 5.0], [8.0, 9.0]]);
    }
}
