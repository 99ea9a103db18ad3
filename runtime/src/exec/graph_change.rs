//! Giving a loaded executor another graph of the same model, such as one with other LoRA adapters.
//!
//! The two graphs have the same KV cache and recurrent state, so running streams go on. The weights that both have stay
//! where they are.

use rayon::ThreadPool;
use tallow_models::Network;
use tallow_models::graph::{Graph, Weight};

use crate::{Error, Options, Result};

/// A weight that has been read ahead, so that the engine's thread reads no file.
pub(crate) struct NewWeight {
    pub weight: Weight,
    pub bytes: Vec<u8>,
}

impl NewWeight {
    pub fn read(network: &Network, weight: &Weight) -> Result<NewWeight> {
        let mut bytes = Vec::new();
        network.read_rows(weight, 0..weight.rows, &mut bytes)?;
        Ok(NewWeight { weight: weight.clone(), bytes })
    }

    pub fn is_finite(&self) -> bool {
        let mut values = vec![0.0; self.weight.rows * self.weight.cols];
        self.weight.format.dequantize(&self.bytes, &mut values);
        values.iter().all(|value| value.is_finite())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct GraphChange<'a> {
    pub graph: &'a Graph,
    /// All of its weights that the executor does not have.
    pub new_weights: &'a [NewWeight],
    pub options: &'a Options,
    pub threads: &'a ThreadPool,
}

impl GraphChange<'_> {
    /// Appends some rows of a new weight to `out`.
    pub(super) fn read(&self, weight: &Weight, rows: std::ops::Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let Some(new) = self.new_weights.iter().find(|new| new.weight == *weight) else {
            return Err(Error::files_changed());
        };
        let row_bytes = weight.format.bytes(weight.cols);
        out.extend_from_slice(&new.bytes[rows.start * row_bytes..rows.end * row_bytes]);
        Ok(())
    }
}

/// How the weights of a new graph relate to those of an old one.
pub(super) struct WeightReuse {
    /// For each new weight, its index among the old ones if it is there.
    old_indices: Vec<Option<usize>>,
    /// The new graph, in which those have no rows. So loading it loads only the others.
    pub missing: Graph,
}

impl WeightReuse {
    pub fn between(old: &Graph, new: &Graph) -> WeightReuse {
        let mut missing = new.clone();
        let mut old_indices = Vec::new();
        for weight in &mut missing.weights {
            let old_index = old.weights.iter().position(|old| old == weight);
            if old_index.is_some() {
                weight.rows = 0;
            }
            old_indices.push(old_index);
        }
        WeightReuse { old_indices, missing }
    }

    /// Where each new weight is, given that for the old graph and for [`WeightReuse::missing`].
    pub fn merge<T: Clone>(&self, old: &[T], loaded: Vec<T>) -> Vec<T> {
        let pairs = self.old_indices.iter().zip(loaded);
        pairs.map(|(old_index, loaded)| old_index.map_or(loaded, |index| old[index].clone())).collect()
    }
}
