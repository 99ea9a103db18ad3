//! What a builder records besides the graph, so that the model can be written as GGUF.

use std::collections::BTreeMap;

use crate::graph::WeightId;
use crate::source::Value;

/// What was recorded of a network while its graph was built: above all, its settings and tensors as GGUF has them.
#[derive(Debug, Default)]
pub(crate) struct BuildRecord {
    /// GGUF's settings, by their keys without the architecture's prefix.
    pub settings: BTreeMap<String, Value>,
    /// The model's own weights, which leaves out those of adapters.
    pub tensors: Vec<GgufTensor>,
    /// The weights that GGUF stores transposed, with a row for each input, just as transformers does.
    pub transposed_in_gguf: Vec<WeightId>,
    /// Vectors that GGUF has in place of settings.
    pub constants: Vec<(String, Vec<f32>)>,
    /// Whether release 0.1.0 built another graph of the same files.
    pub differs_from_0_1_0: bool,
}

impl BuildRecord {
    /// The parts of each of GGUF's tensors. Only a fused matrix has more than one.
    pub fn whole_tensors(&self) -> impl Iterator<Item = &[GgufTensor]> {
        self.tensors.chunk_by(|a, b| a.name == b.name)
    }
}

/// The shape of the tensor that these parts make.
pub(crate) fn whole_shape(parts: &[GgufTensor]) -> Vec<usize> {
    let mut shape = parts[0].shape.clone();
    for part in &parts[1..] {
        shape[0] += part.shape[0];
    }
    shape
}

/// A weight of the graph, with the name and shape that it has in GGUF.
#[derive(Debug)]
pub(crate) struct GgufTensor {
    pub weight: WeightId,
    pub name: String,
    pub shape: Vec<usize>,
}
