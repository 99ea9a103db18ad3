//! What an embedding or reranking model has after its last layer.

use super::{Builder, Name};
use crate::error::Result;
use crate::graph::ValueId;

pub(crate) const CLASSIFIER: Name = Name("cls.output", "classifier");

/// One of sentence-transformers' `Dense` modules.
pub(crate) struct Dense {
    /// Its folder in the model's.
    pub folder: &'static str,
    /// Its name among the model's tensors.
    pub name: Name,
    input_size: Name,
    output_size: Name,
}

/// Those that a model may have, in order.
pub(crate) const DENSE: [Dense; 2] = [
    Dense {
        folder: "2_Dense",
        name: Name("dense_2", "dense_2"),
        input_size: Name::gguf_only("dense_2_feat_in"),
        output_size: Name::gguf_only("dense_2_feat_out"),
    },
    Dense {
        folder: "3_Dense",
        name: Name("dense_3", "dense_3"),
        input_size: Name::gguf_only("dense_3_feat_in"),
        output_size: Name::gguf_only("dense_3_feat_out"),
    },
];

/// Adds the model's `Dense` modules, if it has any. They are linear, so they can come before the pooling and not after.
pub(crate) fn dense_modules(b: &mut Builder, mut x: ValueId) -> Result<ValueId> {
    for dense in DENSE {
        if let Some(width) = b.stored_rows(dense.name) {
            b.record_sizes([(dense.input_size, b.width(x)), (dense.output_size, width)]);
            x = b.linear(dense.name, x, width.max(1))?;
        }
    }
    Ok(x)
}

/// Ends a decoder that embeds, or one that ranks by its logits for "yes" and "no".
pub(super) fn end_decoder(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let has_verdicts = b.config.is_gguf && b.shape(CLASSIFIER, "weight").is_some();
    if has_verdicts { b.linear(CLASSIFIER, x, 2) } else { dense_modules(b, x) }
}
