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

/// What it is converted to, or the mix that its header names, or the format of most of its weights.
pub(super) fn name(quant: Option<Quant>, header: &Metadata, graph: &Graph) -> String {
    let file_type = header.get::<u32>("general.file_type").ok().flatten();
    let mix = MIXES.iter().find(|mix| Some(mix.0) == file_type).map(|mix| mix.1.to_owned());
    let values = |format: &Format| -> usize {
        graph.weights.iter().filter(|weight| weight.format == *format).map(|weight| weight.rows * weight.cols).sum()
    };
    let commonest = || Some(Format::all().max_by_key(values)?.to_string());
    quant.map(|quant| quant.to_string()).or(mix).or_else(commonest).unwrap_or_default()
}
