//! From which stage to which each of a graph's values needs its memory.

use tallow_models::graph::Graph;

use super::placement::Lifetime;
use super::{Needs, Stage};

/// A lifetime for each node's value. A value that fusion has done away with takes no memory. `rows_of` gives the most
/// rows that the stage with an index gets.
pub(super) fn lifetimes(
    graph: &Graph,
    stages: &[Stage],
    tail_start: usize,
    needs: &dyn Needs,
    rows_of: impl Fn(usize) -> usize,
) -> Vec<Lifetime> {
    let past_the_end = stages.len();
    let mut lifetimes = vec![Lifetime { len: 0, stages: 0..=0 }; graph.nodes.len()];
    for (index, stage) in stages.iter().enumerate() {
        for output in stage.outputs() {
            // The graph's own output is read after the last stage.
            let last = if output.0 + 1 == graph.nodes.len() { past_the_end } else { index };
            let rows = rows_of(index);
            let len = needs.value_len(output, rows).unwrap_or(rows * graph.nodes[output.0].width);
            lifetimes[output.0] = Lifetime { len, stages: index..=last };
        }
        for input in stage.inputs() {
            let input = needs.folded_input(input).unwrap_or(input);
            let first = *lifetimes[input.0].stages.start();
            // The tail may run many times, so what it takes from the body must outlast all of its stages.
            let enters_tail = first < tail_start && tail_start <= index;
            lifetimes[input.0].stages = first..=if enters_tail { past_the_end } else { index };
        }
    }
    lifetimes
}
