//! One allocation for a step's activations, in which buffers that are never live together share their place.

use std::ops::{Range, RangeInclusive};

/// Floats in a cache line. Every buffer starts on one.
const LINE: usize = 16;

/// A buffer's size in floats, and the stages from its first use to its last.
#[derive(Clone, Debug)]
pub(crate) struct Lifetime {
    pub len: usize,
    pub stages: RangeInclusive<usize>,
}

/// Where each buffer starts, and the floats that they take together.
pub(crate) struct Placement {
    pub starts: Vec<usize>,
    pub len: usize,
}

/// Puts the largest buffers first, each in the lowest gap among those that live at the same time.
pub(crate) fn place(buffers: &[Lifetime]) -> Placement {
    let mut order: Vec<usize> = (0..buffers.len()).filter(|&index| buffers[index].len > 0).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(buffers[index].len));
    let mut placement = Placement { starts: vec![0; buffers.len()], len: 0 };
    // Sorted by where they start.
    let mut placed: Vec<(Range<usize>, &RangeInclusive<usize>)> = Vec::new();
    for index in order {
        let (len, stages) = (buffers[index].len.next_multiple_of(LINE), &buffers[index].stages);
        let mut start = 0;
        for (taken, other) in &placed {
            if other.start() <= stages.end() && stages.start() <= other.end() && taken.start < start + len {
                start = start.max(taken.end);
            }
        }
        placed.insert(placed.partition_point(|(taken, _)| taken.start < start), (start..start + len, stages));
        (placement.starts[index], placement.len) = (start, placement.len.max(start + len));
    }
    placement
}

/// What [`split`] leaves of the arena, to be read.
pub(crate) struct Rest<'a, const N: usize> {
    /// The part before each written range, and where it starts; then the part after the last.
    gaps: [(usize, &'a [f32]); N],
    tail: (usize, &'a [f32]),
}

impl<'a, const N: usize> Rest<'a, N> {
    /// # Panics
    /// If `range` overlaps one that is being written.
    pub fn read(&self, range: Range<usize>) -> &'a [f32] {
        let within = |&(start, gap): &(usize, &'a [f32])| gap.get(range.start.checked_sub(start)?..range.end - start);
        self.gaps.iter().chain([&self.tail]).find_map(within).expect("a stage's inputs lie apart from its outputs")
    }
}

/// Hands out disjoint ranges of the arena to write, and the rest to read.
pub(crate) fn split<const N: usize>(
    mut arena: &mut [f32],
    writes: [Range<usize>; N],
) -> ([&mut [f32]; N], Rest<'_, N>) {
    let mut order: [usize; N] = std::array::from_fn(|index| index);
    order.sort_unstable_by_key(|&index| writes[index].start);
    let (mut parts, mut gaps, mut done) = (std::array::from_fn(|_| &mut [][..]), [(0, &[][..]); N], 0);
    for index in order.into_iter().filter(|&index| !writes[index].is_empty()) {
        let (gap, rest) = arena.split_at_mut(writes[index].start - done);
        (parts[index], arena) = rest.split_at_mut(writes[index].len());
        (gaps[index], done) = ((done, &*gap), writes[index].end);
    }
    (parts, Rest { gaps, tail: (done, arena) })
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn no_two_live_buffers_overlap() {
        for seed in 0..300 {
            let mut rng = StdRng::seed_from_u64(seed);
            let buffers: Vec<Lifetime> = (0..rng.random_range(1..60))
                .map(|_| {
                    let first = rng.random_range(0..30);
                    Lifetime { len: rng.random_range(0..500), stages: first..=first + rng.random_range(0..8) }
                })
                .collect();
            let Placement { starts, len } = place(&buffers);
            for stage in 0..40 {
                let mut taken = vec![false; len];
                for (buffer, &start) in buffers.iter().zip(&starts).filter(|(buffer, _)| buffer.stages.contains(&stage))
                {
                    let place = &mut taken[start..start + buffer.len];
                    assert!(start.is_multiple_of(LINE) && !place.contains(&true), "seed {seed}, stage {stage}");
                    place.fill(true);
                }
            }
        }
    }

    #[test]
    fn a_chain_of_any_length_takes_two_buffers() {
        let chain: Vec<Lifetime> = (0..100).map(|stage| Lifetime { len: 64, stages: stage..=stage + 1 }).collect();
        assert_eq!(place(&chain).len, 128);
    }

    #[test]
    fn a_split_hands_out_the_ranges_that_were_asked_for() {
        let mut arena: Vec<f32> = (0..10).map(|index| index as f32).collect();
        let ([high, none, low], rest) = split(&mut arena, [6..8, 0..0, 2..3]);
        assert_eq!((&*high, &*none, &*low), (&[6.0, 7.0][..], &[][..], &[2.0][..]));
        assert_eq!([rest.read(0..2), rest.read(4..6), rest.read(8..10)], [[0.0, 1.0], [4.0, 5.0], [8.0, 9.0]]);
    }
}
