//! A graph, and its weights on request.

use std::collections::HashMap;
use std::ops::Range;

use tallow_kernels::formats::quantize;

use crate::blocks::BuildRecord;
use crate::error::{Error, Result};
use crate::graph::{Graph, Map, Transform, Weight};
use crate::source::{Tensor, Tensors};

/// Values converted at a time: few enough to stay in the cache between reading, decoding and encoding.
const CONVERTED_VALUES: usize = 1 << 15;
/// The same for a matrix that is transposed. Each piece of it takes a read from every stored row, so pieces are large.
const TRANSPOSED_VALUES: usize = 1 << 20;

/// A graph, and the open files that hold its weights.
#[derive(Debug)]
pub struct Network {
    /// What to compute.
    pub graph: Graph,
    pub(super) tensors: Tensors,
    pub(crate) record: BuildRecord,
    /// The weights that a quantized copy has ready, by the name of the model's own tensor. One fused tensor can be the
    /// source of several weights.
    pub(crate) copy: HashMap<String, Vec<CopiedWeight>>,
}

/// A weight in a quantized copy of the model.
#[derive(Debug)]
pub(crate) struct CopiedWeight {
    /// What was done to the model's own tensor to get it.
    pub transform: Transform,
    pub tensor: Tensor,
}

impl Network {
    pub(super) fn new(graph: Graph, tensors: Tensors, record: BuildRecord) -> Network {
        Network { graph, tensors, record, copy: HashMap::new() }
    }

    /// Appends `rows` of one of the graph's weights to `out`, in the weight's format. Threads may call it at once.
    ///
    /// # Panics
    /// If the weight is not this graph's, or has no such rows.
    pub fn read_rows(&self, weight: &Weight, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        assert!(rows.end <= weight.rows, "{} has no row {}", weight.name, rows.end - 1);
        let tensor = self.stored(weight);
        let cols = weight.cols;
        if let Some(copy) = self.copied(weight) {
            return copy.read(rows.start * cols..rows.end * cols, out);
        }
        if let Some(first) = weight.transform.alternate_rows {
            let transform = Transform { alternate_rows: None, ..weight.transform.clone() };
            let mut both = Vec::new();
            self.read_rows(
                &Weight { rows: 2 * weight.rows, transform, ..weight.clone() },
                2 * rows.start..2 * rows.end,
                &mut both,
            )?;
            for row in both.chunks_exact(weight.format.bytes(cols)).skip(first).step_by(2) {
                out.extend_from_slice(row);
            }
            return Ok(());
        }
        // If rows are at most picked and reordered, their bytes need no decoding.
        if let Transform { rows: picked, cols: None, transposed: None, map: Map::Same, .. } = &weight.transform
            && tensor.format == weight.format
        {
            for run in stored_runs(picked.as_deref(), rows) {
                tensor.read(run.start * cols..run.end * cols, out)?;
            }
            return Ok(());
        }

        out.reserve(rows.len() * weight.format.bytes(cols));
        let piece = if weight.transform.transposed.is_some() { TRANSPOSED_VALUES } else { CONVERTED_VALUES };
        let step = piece.div_ceil(cols);
        for first in rows.clone().step_by(step) {
            let values = transformed_rows(tensor, weight, first..rows.end.min(first + step))?;
            // Quantizing would turn NaN and infinity into ordinary numbers. The check has no early exit, so that it
            // is vectorized.
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                let cause = format_args!("tensor {} holds NaN or infinity", weight.name);
                return Err(Error::corrupt(tensor.path(), cause));
            }
            quantize(weight.format, &values, out).map_err(|cause| Error::Unsupported(cause.to_string()))?;
        }
        Ok(())
    }

    fn copied(&self, weight: &Weight) -> Option<&Tensor> {
        let copies = self.copy.get(&weight.name)?;
        copies.iter().find(|copy| copy.transform == weight.transform).map(|copy| &copy.tensor)
    }

    /// The tensor in the model's own files that a weight comes from.
    pub(crate) fn stored(&self, weight: &Weight) -> &Tensor {
        self.tensors.get(&weight.name).expect("the builder found each weight of the graph")
    }
}

/// The stored rows that hold `rows` of a weight, in runs that can each be read at once. `picked` is the transform's
/// list of stored rows, if it has one.
fn stored_runs(picked: Option<&[usize]>, rows: Range<usize>) -> Vec<Range<usize>> {
    let Some(picked) = picked else { return vec![rows] };
    let runs = picked[rows].chunk_by(|row, next| row + 1 == *next);
    runs.map(|run| run[0]..run[0] + run.len()).collect()
}

/// Appends `rows` of a weight that is `parts` transposed matrices. Each of those rows is a column of the stored tensor.
fn read_transposed(
    tensor: &Tensor,
    weight: &Weight,
    parts: usize,
    rows: Range<usize>,
    out: &mut Vec<f32>,
) -> Result<()> {
    let part_rows = weight.rows / parts;
    let stored_cols = tensor.cols();
    let first_col = weight.transform.first_col;
    let block = tensor.format.block_len();
    for part in rows.start / part_rows..rows.end.div_ceil(part_rows) {
        let first_row = part * part_rows;
        let wanted_cols =
            first_col + rows.start.saturating_sub(first_row)..first_col + part_rows.min(rows.end - first_row);
        // Only whole blocks can be decoded.
        let start = wanted_cols.start / block * block;
        let end = wanted_cols.end.next_multiple_of(block);

        let mut stored_rows = Vec::new();
        let runs = stored_runs(weight.transform.rows.as_deref(), part * weight.cols..(part + 1) * weight.cols);
        for row in runs.into_iter().flatten() {
            stored_rows.push(tensor.values(row * stored_cols + start..row * stored_cols + end)?);
        }
        for col in wanted_cols {
            out.extend(stored_rows.iter().map(|row| row[col - start]));
        }
    }
    Ok(())
}

/// Decodes `rows` of a weight, with its whole transform applied.
fn transformed_rows(tensor: &Tensor, weight: &Weight, rows: Range<usize>) -> Result<Vec<f32>> {
    let Transform { rows: picked, cols: order, transposed, map, .. } = &weight.transform;
    let cols = weight.cols;
    let mut values = Vec::with_capacity(rows.len() * cols);
    if let Some(parts) = *transposed {
        read_transposed(tensor, weight, parts, rows, &mut values)?;
    } else {
        for run in stored_runs(picked.as_deref(), rows) {
            values.extend(tensor.values(run.start * cols..run.end * cols)?);
        }
    }
    if let Some(order) = order {
        values = values.chunks(cols).flat_map(|row| order.iter().map(|&col| row[col])).collect();
    }
    match *map {
        Map::Same => {}
        Map::PlusOne => values.iter_mut().for_each(|value| *value += 1.0),
        Map::Times(factor) => values.iter_mut().for_each(|value| *value *= factor),
        Map::NegativeExp => values.iter_mut().for_each(|value| *value = -libm::expf(*value)),
    }
    Ok(values)
}
