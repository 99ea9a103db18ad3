//! The memory that a model takes, in bytes.

/// What it takes of one device.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprint {
    /// Those that are resident.
    pub weights: usize,
    /// Those in a packed copy, which the system may drop from memory and read again.
    pub mapped: usize,
    /// The activations of one batch.
    pub shared: usize,
    /// One stream's slab of the arena.
    pub per_stream: usize,
    /// A page of each pool.
    pub pages: [usize; 2],
    /// A recurrent state.
    pub state: usize,
}

impl Footprint {
    /// Adds that of a draft model, which has its own part of every page and state.
    pub(super) fn add_draft(&mut self, draft: Footprint) {
        self.weights += draft.weights;
        self.shared += draft.shared;
        self.per_stream += draft.per_stream;
        for (page, draft_page) in self.pages.iter_mut().zip(draft.pages) {
            *page += draft_page;
        }
        self.state += draft.state;
    }

    /// Adds that of a vision encoder, whose tile has `tile_pages`. It runs one tile at a time for all streams, so its
    /// slab and its pages count as shared.
    pub(super) fn add_encoder(&mut self, encoder: Footprint, tile_pages: usize) {
        self.weights += encoder.weights;
        self.shared += encoder.shared + encoder.per_stream + encoder.pages[super::Pool::Full as usize] * tile_pages;
    }
}

/// What it takes of the device that the options name, and, if that is a GPU, of the host beside it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprints {
    pub device: Footprint,
    pub host: Footprint,
}
