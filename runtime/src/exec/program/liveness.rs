//! From which stage to which each of a graph's values needs its memory.

use std::ops::Range;

use tallow_models::graph::Graph;

use super::placement::Lifetime;
use super::{Needs, Stage};

/// A lifetime for each node's value. A value that fusion has done away with takes no memory. `rows_of` gives the most
/// rows that the stage with an index gets.
pub(super) fn lifetimes(
    graph: &Graph,
    stages: &[Stage],
    tail: Range<usize>,
    needs: &dyn Needs,
    rows_of: impl Fn(usize) -> usize,
) -> Vec<Lifetime> {
    let mut lifetimes = vec![Lifetime { len: 0, stages: 0..=0 }; graph.nodes.len()];
    for (index, stage) in stages.iter().enumerate() {
        for output in stage.outputs() {
            let rows = rows_of(index);
            let len = needs.value_len(output, rows).unwrap_or(rows * graph.nodes[output.0].width);
            lifetimes[output.0] = Lifetime { len, stages: index..=index };
        }
        for input in stage.inputs() {
            let input = needs.folded_input(input).unwrap_or(input);
            let first = *lifetimes[input.0].stages.start();
            // The tail may run many times, so what it takes from the body must outlast all of its stages.
            let enters_tail = first < tail.start && tail.contains(&index);
            lifetimes[input.0].stages = first..=if enters_tail { tail.end } else { index };
        }
    }
    // The results of the tail and of the head are read after the last stage of each.
    let mut keep = |value: usize, last| lifetimes[value].stages = *lifetimes[value].stages.start()..=last;
    keep(graph.model_nodes().len() - 1, tail.end);
    if let Some(hidden) = graph.hidden {
        keep(hidden.0, tail.end);
    }
    if let Some(head) = graph.head {
        keep(head.next_hidden.0, stages.len());
        keep(graph.nodes.len() - 1, stages.len());
    }
    lifetimes
}
