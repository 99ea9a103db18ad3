//! What the executors of a vision encoder share: the tile that is being encoded, as a batch of one sequence.

use tallow_kernels::grid::Grid;
use tallow_models::graph::PATCH_LOOKUPS;
use tallow_models::image::Patches;

use super::{Batch, PageId, Sequence, pages_for};

#[derive(Default)]
pub(super) struct TileBatch {
    /// They only give the batch its length.
    tokens: Vec<u32>,
    pages: Vec<PageId>,
    grid: Option<Grid>,
    lookups: Vec<[u32; PATCH_LOOKUPS]>,
    /// One for each row of the output.
    pub rows: Vec<usize>,
}

impl TileBatch {
    pub fn of(patches: &Patches) -> TileBatch {
        let count = patches.grid.tokens();
        TileBatch {
            tokens: vec![0; count],
            pages: Vec::from_iter(0..pages_for(count) as PageId),
            grid: Some(patches.grid),
            lookups: patches.lookups.clone(),
            rows: Vec::from_iter(0..patches.tokens),
        }
    }

    pub fn sequences(&self) -> [Sequence<'_>; 1] {
        let causal = Sequence::new(0, 0, self.tokens.len(), [&self.pages, &[]], 0);
        [Sequence { bidirectional: [true; 2], grids: self.grid.as_slice(), patch_lookups: &self.lookups, ..causal }]
    }

    /// `sequences` are its own.
    pub fn batch<'a>(&'a self, sequences: &'a [Sequence<'a>]) -> Batch<'a> {
        Batch { tokens: &self.tokens, sequences, wanted: &[], images: &[] }
    }
}
