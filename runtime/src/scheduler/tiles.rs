//! The tiles of a prompt's images, at their places among its tokens.

use std::ops::Range;
use std::sync::Arc;

use tallow_models::image::{Processor, TILE_TOKEN, Tile};

use crate::kv::image_token;

#[derive(Clone)]
pub(crate) struct PromptTile {
    pub(super) positions: Range<usize>,
    /// The choices of a request share the pixels.
    pub(super) content: Arc<Tile>,
    /// Whether its tokens see all of each other in the language model.
    pub(super) bidirectional: bool,
    /// The vision encoder's output, from when it is known until the stream has passed the tile.
    pub(super) embeddings: Option<Arc<[f32]>>,
}

/// Replaces each tile's placeholder tokens with ids made of its hash, so that the prefix cache tells images apart as
/// it does text.
pub(crate) fn place_tiles(tokens: &mut [u32], tiles: Vec<Tile>, processor: &Processor) -> Vec<PromptTile> {
    let mut placed = Vec::new();
    let mut start = 0;
    for tile in tiles {
        start += tokens[start..].iter().position(|&token| token == TILE_TOKEN).expect("each tile has its tokens");
        let positions = start..start + processor.tile_tokens;
        for (id, word) in tokens[positions.clone()].iter_mut().zip(tile.key.as_chunks().0.iter().cycle()) {
            *id = image_token(*word);
        }
        start = positions.end;
        let bidirectional = processor.is_bidirectional();
        placed.push(PromptTile { positions, content: Arc::new(tile), bidirectional, embeddings: None });
    }
    placed
}
