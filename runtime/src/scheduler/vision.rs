//! Images: a prompt's tiles are encoded in order, unless the cache is past them, a piece in each turn, between steps.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tallow_kernels::cpu::Team;
use tallow_models::image::{Processor, TILE_TOKEN, Tile};

use super::{End, Scheduler, Stream};
use crate::engine::contain;
use crate::exec::Encoder;
use crate::kv::image_token;

/// The most that is kept of the encoder's outputs for later requests.
pub(crate) const CACHE_BYTES: usize = 64 << 20;

type Key = [u8; 32];

/// A tile in its prompt. The choices of a request share its pixels.
#[derive(Clone)]
pub(crate) struct Placed {
    pub(super) tokens: Range<usize>,
    pub(super) tile: Arc<Tile>,
    /// Its tokens' embeddings, from when they are known until they are used.
    pub(super) encoded: Option<Arc<[f32]>>,
}

/// Gives each tile's tokens the ids that its content makes, so that the cache tells images apart as it does text.
pub(crate) fn place(tokens: &mut [u32], tiles: Vec<Tile>, len: usize) -> Vec<Placed> {
    let mut start = 0;
    let place = |tile: Tile| {
        start += tokens[start..].iter().position(|&token| token == TILE_TOKEN).expect("each tile has its tokens");
        let range = start..start + len;
        tokens[range.clone()]
            .iter_mut()
            .zip(tile.key.as_chunks().0.iter().cycle())
            .for_each(|(id, word)| *id = image_token(*word));
        start = range.end;
        Placed { tokens: range, tile: Arc::new(tile), encoded: None }
    };
    tiles.into_iter().map(place).collect()
}

pub(crate) struct Vision {
    encoder: Box<dyn Encoder>,
    pub(super) processor: Processor,
    /// The tile that the encoder is in the middle of.
    current: Option<Key>,
    /// The most recently used last.
    cache: VecDeque<(Key, Arc<[f32]>)>,
}

impl Vision {
    pub fn new(encoder: Box<dyn Encoder>, processor: Processor) -> Vision {
        Vision { encoder, processor, current: None, cache: VecDeque::new() }
    }

    fn recall(&mut self, key: Key) -> Option<Arc<[f32]>> {
        let found = self.cache.remove(self.cache.iter().position(|kept| kept.0 == key)?)?;
        self.cache.push_back(found.clone());
        Some(found.1)
    }

    fn keep(&mut self, key: Key, encoded: Arc<[f32]>) {
        self.cache.retain(|kept| kept.0 != key);
        let most = CACHE_BYTES / size_of_val(&*encoded);
        self.cache.push_back((key, encoded));
        self.cache.drain(..self.cache.len().saturating_sub(most));
    }
}

impl Stream {
    /// The first tile that it has yet to pass and cannot.
    pub(super) fn awaited_tile(&self) -> Option<&Placed> {
        let position = self.ready()?.position();
        self.job.tiles.iter().find(|placed| placed.tokens.end > position && placed.encoded.is_none())
    }
}

impl Scheduler {
    /// Runs a piece of the encoder. False if no stream waits for it.
    pub(super) fn encode(&mut self, team: &Team) -> bool {
        let Some(vision) = &mut self.vision else { return false };
        for stream in self.streams.iter_mut().flatten().filter(|stream| stream.ready().is_some()) {
            let (position, cached) = (stream.position(), stream.job.cache_prompt);
            for placed in &mut stream.job.tiles {
                if placed.tokens.end <= position {
                    placed.encoded = None;
                } else if cached && placed.encoded.is_none() {
                    placed.encoded = vision.recall(placed.tile.key);
                    self.stats.cached_tiles += u64::from(placed.encoded.is_some());
                }
            }
        }
        // A tile that was begun is finished first, unless all who wanted it have left.
        let waiting = self.streams.iter().enumerate().filter_map(|(slot, stream)| Some((slot, stream.as_ref()?)));
        let awaited = waiting.filter_map(|(slot, stream)| Some((slot, stream.serial(), &stream.awaited_tile()?.tile)));
        let Some((slot, _, tile)) = awaited.min_by_key(|&(_, serial, tile)| (vision.current != Some(tile.key), serial))
        else {
            return false;
        };
        let key = tile.key;
        let outcome = contain(|| {
            if vision.current.take() != Some(key) {
                vision.encoder.start(&vision.processor.input(tile))?;
            }
            vision.encoder.advance(team)
        });
        match outcome {
            Ok(None) => vision.current = Some(key),
            Ok(Some(encoded)) => {
                let encoded = Arc::<[f32]>::from(encoded);
                let tiles = self.streams.iter_mut().flatten().flat_map(|stream| &mut stream.job.tiles);
                tiles.filter(|placed| placed.tile.key == key).for_each(|placed| placed.encoded = Some(encoded.clone()));
                vision.keep(key, encoded);
                self.stats.encoded_tiles += 1;
            }
            Err(error) => self.end(slot, End::Failed(error)),
        }
        true
    }
}
