//! One allocation for a step's activations, in which buffers that are never live together share their place.

use std::ops::{Range, RangeInclusive};

/// Floats in a cache line. Every buffer starts on one.
const LINE: usize = 16;

/// A buffer's size in floats, and the stages from its first use to its last.
#[derive(Clone, Debug)]
pub(super) struct Lifetime {
    pub len: usize,
    pub stages: RangeInclusive<usize>,
}

/// Where each buffer starts, and the floats that they take together.
pub(super) struct Placement {
    pub starts: Vec<usize>,
    pub len: usize,
}

/// Puts the largest buffers first, each in the lowest gap among those that live at the same time.
pub(super) fn place(buffers: &[Lifetime]) -> Placement {
    let mut order: Vec<usize> = (0..buffers.len()).filter(|&index| buffers[index].len > 0).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(buffers[index].len));
    let mut placement = Placement { starts: vec![0; buffers.len()], len: 0 };
    // The range and the stages of each buffer that has its place, sorted by where they start.
    let mut placed: Vec<(Range<usize>, &RangeInclusive<usize>)> = Vec::new();
    for index in order {
        let len = buffers[index].len.next_multiple_of(LINE);
        let stages = &buffers[index].stages;
        let mut start = 0;
        for (taken, other) in &placed {
            let live_together = other.start() <= stages.end() && stages.start() <= other.end();
            if live_together && taken.start < start + len {
                start = start.max(taken.end);
            }
        }
        placed.insert(placed.partition_point(|(taken, _)| taken.start < start), (start..start + len, stages));
        placement.starts[index] = start;
        placement.len = placement.len.max(start + len);
    }
    placement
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
}
