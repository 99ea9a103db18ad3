//! What to call the precision of a model's weights.

use tallow_kernels::formats::Format;

use crate::Quant;
use crate::graph::Graph;
use crate::source::Metadata;

/// The values of GGUF's `general.file_type` that name a mix of formats.
const MIXES: [(u32, &str); 9] = [
    (10, "Q2_K"),
    (11, "Q3_K_S"),
    (12, "Q3_K_M"),
    (13, "Q3_K_L"),
    (14, "Q4_K_S"),
    (15, "Q4_K_M"),
    (16, "Q5_K_S"),
    (17, "Q5_K_M"),
    (21, "Q2_K_S"),
];

/// The precision that the weights are converted to, or else the mix that the header names, or else the format that
/// holds the most values.
pub(super) fn name(quant: Option<Quant>, header: &Metadata, graph: &Graph) -> String {
    if let Some(quant) = quant {
        return quant.to_string();
    }
    if let Ok(Some(file_type)) = header.get::<u32>("general.file_type")
        && let Some((_, mix)) = MIXES.iter().find(|(id, _)| *id == file_type)
    {
        return mix.to_string();
    }
    let values_in = |format: &Format| -> usize {
        graph.weights.iter().filter(|weight| weight.format == *format).map(|weight| weight.rows * weight.cols).sum()
    };
    Format::all().max_by_key(values_in).map(|format| format.to_string()).unwrap_or_default()
}
