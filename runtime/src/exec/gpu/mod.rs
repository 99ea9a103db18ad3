//! What the executors on a GPU share.

pub(super) mod connection;

use tallow_kernels::cuda::attention::{Heads, MAX_WIDTH};
use tallow_models::graph::Layers;

use crate::{Error, Result};

/// Fails unless the CUDA kernels take the heads of these layers.
pub(super) fn check_heads(layers: &Layers) -> Result<()> {
    let Layers { heads, key_width, value_width, .. } = *layers;
    if (Heads { count: heads, key_width, value_width }).are_supported() {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "the model's keys have {key_width} elements and its values {value_width}, and the CUDA kernels take multiples \
         of 8 up to {MAX_WIDTH}. Use --device cpu."
    )))
}
