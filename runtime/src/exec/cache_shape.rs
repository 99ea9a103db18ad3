//! How large a model's keys and values are in each cache type, and how one type becomes another.

use tallow_kernels::cpu::attention::{CacheFormat, Shape};
use tallow_models::graph::{Cache, Layers, Pool};

use crate::CacheType;

pub(crate) fn format(cache_type: CacheType) -> CacheFormat {
    match cache_type {
        CacheType::F16 => CacheFormat::F16,
        CacheType::Q8_0 => CacheFormat::Int8,
    }
}

/// The pages of these layers, as the kernels know them.
pub(super) fn shape(layers: &Layers, cache_type: CacheType) -> Shape {
    Shape {
        layers: layers.count,
        heads: layers.heads,
        key_width: layers.key_width,
        value_width: layers.value_width,
        latent: layers.latent,
        format: if layers.latent { CacheFormat::F16 } else { format(cache_type) },
    }
}

/// Bytes in a token of a pool, as [`KvStorage::export`](super::KvStorage::export) writes it.
pub(crate) fn token_bytes(cache: &Cache, pool: Pool, cache_type: CacheType) -> usize {
    cache.pools[pool as usize].as_ref().map_or(0, |layers| shape(layers, cache_type).token_bytes())
}

/// Rewrites exported tokens of one cache type as another would export them.
#[derive(Clone, Copy)]
pub(crate) struct Conversion<'a> {
    pub cache: &'a Cache,
    pub from: CacheType,
    pub to: CacheType,
}

impl Conversion<'_> {
    /// The bytes that `tokens` of this pool become.
    pub fn converted_bytes(&self, pool: Pool, tokens: &[u8]) -> usize {
        let count = tokens.len().checked_div(token_bytes(self.cache, pool, self.from)).unwrap_or(0);
        count * token_bytes(self.cache, pool, self.to)
    }

    /// Appends `tokens` of this pool to `out`, converted.
    pub fn append(&self, pool: Pool, tokens: &[u8], out: &mut Vec<u8>) {
        if let Some(layers) = &self.cache.pools[pool as usize] {
            shape(layers, self.from).convert(tokens, shape(layers, self.to).format, out);
        }
    }
}
