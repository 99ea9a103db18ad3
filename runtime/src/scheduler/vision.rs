//! Scheduling the vision encoder. It runs between steps, for a time slice in each turn, so that decoding goes on.
//!
//! A prompt's tiles are encoded in order. One that lies within a cached prefix is never encoded at all.

use std::collections::VecDeque;
use std::sync::Arc;

use tallow_kernels::cpu::Team;
use tallow_models::image::Processor;

use super::slots::Slots;
use super::stream::ActiveStream;
use crate::error::catch_panic;
use crate::exec::{ENCODER_CACHE_BYTES, Encoder};
use crate::{Result, Snapshot};

/// The hash of a tile's content.
type Key = [u8; 32];

struct CachedTile {
    key: Key,
    embeddings: Arc<[f32]>,
}

pub(crate) struct Vision {
    encoder: Box<dyn Encoder>,
    processor: Processor,
    /// The tile that the encoder is in the middle of.
    in_progress: Option<Key>,
    /// From the least to the most recently used.
    cache: VecDeque<CachedTile>,
}

impl Vision {
    pub fn new(encoder: Box<dyn Encoder>, processor: Processor) -> Vision {
        Vision { encoder, processor, in_progress: None, cache: VecDeque::new() }
    }

    /// Gives the streams the embeddings that are cached of their tiles, and takes away those that they have passed.
    pub(super) fn use_cache(&mut self, slots: &mut Slots, stats: &mut Snapshot) {
        for (_, stream) in slots.running_mut().filter(|(_, stream)| stream.ready_table().is_some()) {
            let position = stream.position();
            for tile in &mut stream.job.images.tiles {
                if tile.positions.end <= position {
                    tile.embeddings = None;
                } else if stream.job.cache_prompt && tile.embeddings.is_none() {
                    tile.embeddings = self.cached(tile.content.key);
                    stats.cached_tiles += u64::from(tile.embeddings.is_some());
                }
            }
        }
    }

    /// The slot whose tile is next: the one that is in progress, if anybody still waits for it, or else the oldest
    /// stream's.
    pub(super) fn next_slot(&self, slots: &Slots) -> Option<usize> {
        let rank = |(slot, stream): (usize, &ActiveStream)| {
            let is_new = self.in_progress != Some(stream.awaited_tile()?.content.key);
            Some((is_new, stream.serial(), slot))
        };
        slots.running().filter_map(rank).min().map(|(.., slot)| slot)
    }

    /// Runs a time slice for the tile that `slot` awaits. Once that is done, every stream that has it gets the result.
    pub(super) fn encode(&mut self, team: &Team, slot: usize, slots: &mut Slots, stats: &mut Snapshot) -> Result<()> {
        let Some(tile) = slots.get(slot).and_then(ActiveStream::awaited_tile) else { return Ok(()) };
        let key = tile.content.key;
        let is_begun = self.in_progress.take() == Some(key);
        let finished = catch_panic(|| {
            if !is_begun {
                self.encoder.start(&self.processor.patches(&tile.content))?;
            }
            self.encoder.advance(team)
        })?;
        let Some(embeddings) = finished.map(Arc::<[f32]>::from) else {
            self.in_progress = Some(key);
            return Ok(());
        };
        for (_, stream) in slots.running_mut() {
            for tile in stream.job.images.tiles.iter_mut().filter(|tile| tile.content.key == key) {
                tile.embeddings = Some(Arc::clone(&embeddings));
            }
        }
        self.insert(CachedTile { key, embeddings });
        stats.encoded_tiles += 1;
        Ok(())
    }

    /// Looks a tile up, which counts as a use.
    fn cached(&mut self, key: Key) -> Option<Arc<[f32]>> {
        let index = self.cache.iter().position(|cached| cached.key == key)?;
        let found = self.cache.remove(index)?;
        let embeddings = Arc::clone(&found.embeddings);
        self.cache.push_back(found);
        Some(embeddings)
    }

    fn insert(&mut self, tile: CachedTile) {
        if size_of_val(&*tile.embeddings) > ENCODER_CACHE_BYTES {
            return;
        }
        self.cache.retain(|cached| cached.key != tile.key);
        self.cache.push_back(tile);
        let bytes = |cached: &CachedTile| size_of_val(&*cached.embeddings);
        let mut total: usize = self.cache.iter().map(bytes).sum();
        while let Some(oldest) = self.cache.pop_front_if(|_| total > ENCODER_CACHE_BYTES) {
            total -= bytes(&oldest);
        }
    }
}
