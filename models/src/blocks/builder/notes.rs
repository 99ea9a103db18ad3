//! What a builder notes besides the graph, so that the model can be written as GGUF.

use std::collections::BTreeMap;

use crate::graph::WeightId;
use crate::source::Value;

/// What was noted of a network while its graph was built: above all, what GGUF would say of it.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    /// Without the architecture's name before them.
    pub settings: BTreeMap<String, Value>,
    /// Each of the model's own weights, with its name and shape.
    pub tensors: Vec<(WeightId, String, Vec<usize>)>,
    /// Those of the weights that GGUF, too, has with a row for each input.
    pub transposed_in_gguf: Vec<WeightId>,
    /// Vectors that GGUF has in place of settings.
    pub constants: Vec<(String, Vec<f32>)>,
    /// Whether release 0.1.0 built another graph of the same files.
    pub differs_from_0_1_0: bool,
}
