//! A graph, and its weights on request.

use std::ops::Range;

use tallow_kernels::formats::quantize;

use crate::convert::Notes;
use crate::error::{Error, Result};
use crate::graph::{Graph, Pairing, Transform, Weight};
use crate::source::{Tensor, Tensors};

/// Values converted at a time: few enough to stay in the cache between reading, decoding and encoding.
const CONVERTED_VALUES: usize = 1 << 15;

/// A graph, and the open files that hold its weights.
#[derive(Debug)]
pub struct Network {
    /// What to compute.
    pub graph: Graph,
    pub(super) tensors: Tensors,
    pub(crate) notes: Notes,
}

impl Network {
    /// Appends `rows` of one of the graph's weights to `out`, in the weight's format. Threads may call it at once.
    ///
    /// # Panics
    /// If the weight is not this graph's, or has no such rows.
    pub fn read_rows(&self, weight: &Weight, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        assert!(rows.end <= weight.rows, "{} has no row {}", weight.name, rows.end - 1);
        let (tensor, cols) = (self.stored(weight), weight.cols);
        if tensor.format == weight.format && weight.transform == Transform::None {
            return tensor.read(rows.start * cols..rows.end * cols, out);
        }
        out.reserve(rows.len() * weight.format.bytes(cols));
        let step = CONVERTED_VALUES.div_ceil(cols);
        for first in rows.clone().step_by(step) {
            let values = values(tensor, weight, first..rows.end.min(first + step))?;
            // Quantizing would turn these into ordinary numbers. No early exit, so that the loop is vectorized.
            if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
                let cause = format_args!("tensor {} holds NaN or infinity", weight.name);
                return Err(Error::corrupt(tensor.path(), cause));
            }
            quantize(weight.format, &values, out).map_err(|cause| Error::Unsupported(cause.to_string()))?;
        }
        Ok(())
    }

    pub(crate) fn stored(&self, weight: &Weight) -> &Tensor {
        self.tensors.get(&weight.name).expect("the builder found each weight of the graph")
    }
}

fn values(tensor: &Tensor, weight: &Weight, rows: Range<usize>) -> Result<Vec<f32>> {
    let whole_rows = || tensor.values(rows.start * weight.cols..rows.end * weight.cols);
    match weight.transform {
        Transform::None => whole_rows(),
        Transform::PlusOne => Ok(whole_rows()?.into_iter().map(|value| value + 1.0).collect()),
        Transform::Scale { by, to } => {
            let stored = |row: usize| match to {
                None => row,
                Some((head, Pairing::Adjacent)) => row / head * head + row % 2 * (head / 2) + row % head / 2,
                Some((head, Pairing::Halves)) => row / head * head + row % (head / 2) * 2 + row % head / (head / 2),
            };
            let rows = rows.map(stored).map(|row| tensor.values(row * weight.cols..(row + 1) * weight.cols));
            Ok(rows.collect::<Result<Vec<_>>>()?.iter().flatten().map(|value| value * by).collect())
        }
        Transform::Transpose => {
            let (mut values, block) = (vec![0.0; rows.len() * weight.cols], tensor.format.block_len());
            let (start, end) = (rows.start / block * block, rows.end.next_multiple_of(block));
            for col in 0..weight.cols {
                let stored = tensor.values(col * weight.rows + start..col * weight.rows + end)?;
                values[col..]
                    .iter_mut()
                    .step_by(weight.cols)
                    .zip(&stored[rows.start - start..])
                    .for_each(|(to, from)| *to = *from);
            }
            Ok(values)
        }
    }
}
