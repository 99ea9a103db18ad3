//! The memory that steps use on the GPU, beside weights, pages and states. The plan and the allocations both come from
//! here.

use tallow_kernels::cuda::{Gpu, Span, candidates};

use super::attention_shape;
use super::step::Describer;
use crate::exec::pages_for;
use crate::exec::program::Program;

/// The most streams that get room for their partial results at a full window. With more streams than this, attention
/// fills a GPU without splitting their keys.
const MAX_SPLIT_STREAMS: usize = 32;
/// The room beside those for drafts, in tokens at a full window.
const DRAFT_TOKENS: usize = 8;

/// A size in bytes, or an allocation, for each purpose.
pub(super) struct Scratch<T> {
    pub arena: T,
    pub description: T,
    /// Attention's partial results.
    pub partials: T,
    /// The counts by which a kernel finds its last block. They are zeros between kernels, and so are not in the arena.
    pub arrivals: T,
    pub candidates: T,
}

impl Scratch<usize> {
    /// For `streams` of up to `window` tokens each.
    pub fn sizes(program: &Program, streams: usize, window: usize) -> Scratch<usize> {
        let shapes = Vec::from_iter(program.graph.cache.pools.iter().flatten().map(attention_shape));
        let token_partials = shapes.iter().map(|shape| shape.token_partials_bytes(window)).max().unwrap_or(0);
        let rows = program.max_rows.body.max(program.max_rows.tail);
        let arrival_words = shapes.iter().map(|shape| shape.arrival_words(rows)).max().unwrap_or(1);
        // The body and the tail each list the page tables of both pools.
        let table_words = 2 * shapes.len() * streams * pages_for(window);
        Scratch {
            arena: program.arena_bytes(),
            description: size_of::<u32>() * (Describer::max_words(program) + table_words),
            partials: (streams.min(MAX_SPLIT_STREAMS) + DRAFT_TOKENS) * token_partials,
            arrivals: size_of::<u32>() * arrival_words,
            candidates: candidates::workspace_bytes(program.max_rows.tail, program.graph.outputs()),
        }
    }

    pub fn total(&self) -> usize {
        self.arena + self.description + self.partials + self.arrivals + self.candidates
    }

    pub fn allocate(&self, gpu: &Gpu) -> candle_core::Result<Scratch<Span>> {
        Ok(Scratch {
            arena: gpu.allocate(self.arena)?,
            description: gpu.allocate(self.description)?,
            partials: gpu.allocate(self.partials)?,
            arrivals: gpu.allocate(self.arrivals)?,
            candidates: gpu.allocate(self.candidates)?,
        })
    }
}
