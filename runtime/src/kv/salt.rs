//! What decides a stream's keys and values besides its tokens: its LoRA scales, and which frequencies of LongRoPE it has.

use std::sync::Arc;

use sha2::{Digest, Sha256};

/// Streams share cached pages only if they have the same salt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Salt {
    pub adapters: AdapterKey,
    /// Whether its window is long enough for LongRoPE's second set of frequencies.
    pub long_rope: bool,
}

impl Salt {
    /// The key that a chain of pages on disk starts from.
    pub(super) fn root(self) -> crate::disk::Key {
        crate::disk::Key::of(&[&self.adapters.0[..], &[self.long_rope.into()]].concat())
    }
}

/// Stands for one choice of scales. The default is that with which the model was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AdapterKey([u8; 16]);

impl AdapterKey {
    fn of(bytes: &[u8]) -> AdapterKey {
        let digest = Sha256::digest(bytes);
        AdapterKey(std::array::from_fn(|index| digest[index]))
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct AdapterGains {
    /// For each adapter, what [`Op::AdapterGain`](tallow_models::graph::Op::AdapterGain) multiplies by.
    pub gains: Vec<f32>,
    pub key: AdapterKey,
    /// A counted reference to each adapter that it uses. A dropped adapter stays in the graph until the last is gone.
    pub in_use: Vec<Arc<()>>,
}

impl AdapterGains {
    /// `as_loaded` are the gains that give the scales with which the model was loaded.
    pub fn new(gains: &[f32], as_loaded: &[f32]) -> AdapterGains {
        let mut key = AdapterKey::default();
        if gains != as_loaded {
            key = AdapterKey::of(bytemuck::cast_slice(gains));
        }
        AdapterGains { gains: gains.to_vec(), key, in_use: Vec::new() }
    }

    /// Turns on an adapter that the model was not loaded with. Others may have had its index, so the key takes the
    /// `digest` of its weights.
    pub fn add(&mut self, index: usize, gain: f32, digest: &[u8; 32]) {
        self.gains.resize(self.gains.len().max(index + 1), 0.0);
        self.gains[index] = gain;
        self.key = AdapterKey::of(&[&self.key.0[..], digest, &gain.to_le_bytes()].concat());
    }
}
