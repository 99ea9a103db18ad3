//! The tiles of a prompt's images, at their places among its tokens.

use std::ops::Range;
use std::sync::Arc;

use tallow_kernels::grid::{Grid, rope_position};
use tallow_models::image::{Bidirectional, Processor, TILE_TOKEN, Tile};

use crate::kv::image_token;

#[derive(Clone)]
pub(crate) struct PromptTile {
    pub(super) positions: Range<usize>,
    /// The choices of a request share the pixels.
    pub(super) content: Arc<Tile>,
    /// Where its tokens see all of each other in the language model.
    pub(super) bidirectional: Bidirectional,
    /// The vision encoder's output, from when it is known until the stream has passed the tile.
    pub(super) embeddings: Option<Arc<[f32]>>,
}

impl PromptTile {
    /// Whether its tokens have to be in one step, because some layers see all of them at once.
    pub(super) fn is_indivisible(&self) -> bool {
        self.bidirectional != Bidirectional::Nowhere
    }
}

/// The tiles of a prompt, in order.
#[derive(Clone, Default)]
pub(crate) struct PromptImages {
    pub(super) tiles: Vec<PromptTile>,
    /// A grid for each tile in a model with M-RoPE, and otherwise none.
    pub(super) grids: Vec<Grid>,
}

impl PromptImages {
    /// Replaces each tile's placeholder tokens with ids made of its hash, so that the prefix cache tells images apart as
    /// it does text.
    pub fn place(tokens: &mut [u32], tiles: Vec<Tile>, processor: &Processor) -> PromptImages {
        let mut placed = PromptImages::default();
        let mut start = 0;
        for tile in tiles {
            start += tokens[start..].iter().position(|&token| token == TILE_TOKEN).expect("each tile has its tokens");
            let positions = start..start + tile.tokens();
            for (id, word) in tokens[positions.clone()].iter_mut().zip(tile.key.as_chunks().0.iter().cycle()) {
                *id = image_token(*word);
            }
            if processor.places_tokens_on_a_grid() {
                let [origin, ..] = rope_position(&placed.grids, start);
                placed.grids.push(Grid { start, origin, rows: tile.rows, columns: tile.columns, square: 1 });
            }
            start = positions.end;
            let bidirectional = processor.bidirectional;
            placed.tiles.push(PromptTile { positions, content: Arc::new(tile), bidirectional, embeddings: None });
        }
        placed
    }
}
