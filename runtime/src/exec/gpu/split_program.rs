//! A model's program under a split, and the memory that it takes on each side.

use tallow_kernels::cpu::Kernels;
use tallow_models::graph::{Graph, Layers};

use super::forms::Forms;
use super::memory::rope_table;
use super::scratch::Scratch;
use super::split::{self, Part, Segment, Side, Split};
use super::weights;
use crate::Options;
use crate::exec::program::{self, MaxRows, Program};
use crate::exec::{Footprint, Footprints, PAGE_TOKENS, Pool, cache_shape, cpu};

/// A graph as the two sides will run it. It follows from the model's header.
pub(in crate::exec) struct SplitProgram {
    /// The GPU's.
    pub(super) program: Program,
    pub(super) forms: Forms,
    /// None if no stage is on the CPU.
    pub cpu_graph: Option<Graph>,
    pub(super) segments: Vec<Segment>,
    pub(super) split: Split,
}

impl SplitProgram {
    pub fn new(graph: &Graph, split: Split, options: &Options, rows: MaxRows) -> SplitProgram {
        let stages = program::lower(graph, options);
        let sides = split.sides(graph, &stages);
        let forms = Forms::new(Part::of(graph, &stages, &sides, Side::Gpu), &stages, options);
        let program = Program::new(&forms.part.graph, options, rows, &forms);
        SplitProgram {
            cpu_graph: sides.contains(&Side::Cpu).then(|| Part::of(graph, &stages, &sides, Side::Cpu).graph),
            segments: split::segments(&stages, &sides, program.tail()),
            program,
            forms,
            split,
        }
    }

    /// The memory that it takes with `streams` of `window` tokens.
    pub fn footprints(&self, kernels: Kernels, options: &Options, streams: usize, window: usize) -> Footprints {
        let graph = &self.program.graph;
        let rope_bytes = |layers: &Layers| size_of_val(&rope_table(layers)[..]);
        let rope_bytes: usize = graph.cache.pools.iter().flatten().map(rope_bytes).sum();
        let device = Footprint {
            weights: weights::total_bytes(&weights::places(graph)),
            shared: Scratch::sizes(&self.program, streams, window).total() + rope_bytes,
            mapped: 0,
            per_stream: 0,
            pages: Pool::ALL.map(|pool| PAGE_TOKENS * cache_shape::token_bytes(&graph.cache, pool, options.cache_type)),
            state: graph.cache.state_bytes(),
        };
        let of_cpu = |graph| cpu::footprint(graph, kernels, options, self.program.max_rows, window);
        Footprints { device, host: self.cpu_graph.as_ref().map(of_cpu).unwrap_or_default() }
    }
}
