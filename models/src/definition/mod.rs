//! A model as an executor needs it: its graph, and its weights on request.

mod fingerprint;
mod generation;
mod precision;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::OnceLock;

use tallow_kernels::formats::quantize;

use crate::blocks::{Builder, Config, Name};
use crate::error::{Error, Result};
use crate::graph::{Graph, Weight};
use crate::source::{Metadata, Source, Tensor, Tensors};
use crate::{Quant, arch};
pub use generation::Generation;

const TRAINED_WINDOW: Name = Name("context_length", "max_position_embeddings");

/// Values converted at a time: few enough to stay in the cache between reading, decoding and encoding.
const CONVERTED_VALUES: usize = 1 << 15;

/// A checked model. It keeps its files open, but no weight and none of the header's vocabulary.
#[derive(Debug)]
pub struct Definition {
    /// See [`Source::name`].
    pub name: String,
    /// As the model's files spell it.
    pub architecture: String,
    /// What the formats of its weights are called together, such as `Q4_K_M`.
    pub precision: String,
    /// What to compute.
    pub graph: Graph,
    /// The most tokens that the model was trained to see.
    pub trained_window: usize,
    /// The model's own sampling defaults.
    pub generation: Generation,
    /// What its matrices are converted to on load; `None` for a GGUF file that runs as it is.
    pub quant: Option<Quant>,
    tensors: Tensors,
    fingerprint: OnceLock<[u8; 32]>,
}

impl Definition {
    /// Builds the graph from the headers, and checks every tensor's place and shape.
    ///
    /// Without a `quant`, a GGUF file runs as it is and safetensors are quantized to Q8_0.
    pub fn read(source: &Source, quant: Option<Quant>) -> Result<Definition> {
        let json;
        let config = match source.gguf() {
            Some(metadata) => Config::new(metadata, true)?,
            None => {
                json = Metadata::read_json(&source.path().join("config.json"))?;
                Config::new(&json, false)?
            }
        };
        let build = arch::find(config)?;
        let tensors = source.tensors()?;
        if tensors.names().next().is_none() {
            let path = source.path().display();
            return Err(Error::Unsupported(format!("{path} has no weights. Give the model's full file.")));
        }
        let chosen = quant.or((!config.is_gguf).then_some(Quant::Q8_0));
        let graph = build(Builder::new(config, source.path(), &tensors, chosen))?;
        Ok(Definition {
            name: source.name(),
            architecture: config.architecture.to_owned(),
            precision: precision::name(chosen, config.metadata, &graph),
            graph,
            trained_window: config.size(TRAINED_WINDOW, None)?,
            generation: Generation::read(source)?,
            quant: chosen,
            tensors,
            fingerprint: OnceLock::new(),
        })
    }

    /// Appends `rows` of one of the graph's weights to `out`, in the weight's format. Threads may call it at once.
    ///
    /// # Panics
    /// If the weight is not this graph's, or has no such rows.
    pub fn read_rows(&self, weight: &Weight, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        assert!(rows.end <= weight.rows, "{} has no row {}", weight.name, rows.end - 1);
        let tensor = self.stored(weight);
        if tensor.format == weight.format {
            return tensor.read_rows(rows, out);
        }
        out.reserve(rows.len() * weight.format.bytes(weight.cols));
        let (mut bytes, mut values, step) = (Vec::new(), Vec::new(), CONVERTED_VALUES.div_ceil(weight.cols));
        for first in rows.clone().step_by(step) {
            let chunk = first..rows.end.min(first + step);
            bytes.clear();
            values.resize(chunk.len() * weight.cols, 0.0);
            tensor.read_rows(chunk, &mut bytes)?;
            tensor.format.dequantize(&bytes, &mut values);
            // Quantizing would turn these into ordinary numbers. No early exit, so that the loop is vectorized.
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                let cause = format_args!("tensor {} holds NaN or infinity", weight.name);
                return Err(Error::corrupt(&tensor.file.path, cause));
            }
            quantize(weight.format, &values, out).map_err(|cause| Error::Unsupported(cause.to_string()))?;
        }
        Ok(())
    }

    /// Tells apart models that differ in a weight, a format or a setting, whatever their paths.
    ///
    /// The first call reads all the weights again, so keep it off the thread that runs the model.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        if let Some(known) = self.fingerprint.get() {
            return Ok(*known);
        }
        let computed = fingerprint::compute(&self.graph, self.graph.weights.iter().map(|weight| self.stored(weight)))?;
        Ok(*self.fingerprint.get_or_init(|| computed))
    }

    fn stored(&self, weight: &Weight) -> &Tensor {
        self.tensors.get(&weight.name).expect("the builder found each weight of the graph")
    }

    /// Says what loading it will convert. `asked` is whether the user chose that.
    pub fn log_conversion(&self, asked: bool) {
        let matrices = self.graph.weights.iter().filter(|weight| weight.rows > 1);
        let changes = matrices.map(|weight| (self.stored(weight).format, weight.format));
        let changes: Vec<_> = changes.filter(|(from, to)| from != to).collect();
        let (Some(quant), Some((from, _))) = (self.quant, changes.last()) else { return };
        let verb = if matches!(quant, Quant::F32 | Quant::F16 | Quant::BF16) { "converted" } else { "quantized" };
        let hint = if asked { "" } else { " (--quant chooses another precision)" };
        tracing::info!("{from} weights are {verb} to {quant} on load{hint}");
        if changes.iter().any(|(from, to)| from.block_len() > 1 && to.block_len() > 1) {
            tracing::warn!("this file is already quantized, so its own {quant} release would answer better");
        }
    }
}
