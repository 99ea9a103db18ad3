//! A graph, and its weights on request.

use std::collections::HashMap;
use std::ops::Range;

use tallow_kernels::formats::quantize;

use crate::blocks::Notes;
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
    pub(crate) notes: Notes,
    /// Its weights as they run, if they were converted before: by their tensors' names, and what is done to those.
    pub(crate) copy: HashMap<String, Vec<(Transform, Tensor)>>,
}

impl Network {
    pub(super) fn new(graph: Graph, tensors: Tensors, notes: Notes) -> Network {
        Network { graph, tensors, notes, copy: HashMap::new() }
    }

    /// Appends `rows` of one of the graph's weights to `out`, in the weight's format. Threads may call it at once.
    ///
    /// # Panics
    /// If the weight is not this graph's, or has no such rows.
    pub fn read_rows(&self, weight: &Weight, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        assert!(rows.end <= weight.rows, "{} has no row {}", weight.name, rows.end - 1);
        let (tensor, cols) = (self.stored(weight), weight.cols);
        if let Some((_, copy)) =
            self.copy.get(&weight.name).and_then(|all| all.iter().find(|one| one.0 == weight.transform))
        {
            return copy.read(rows.start * cols..rows.end * cols, out);
        } else if let Transform { rows: taken, cols: None, transposed: None, map: Map::Same } = &weight.transform
            && tensor.format == weight.format
        {
            return runs(taken.as_deref(), rows).try_for_each(|run| tensor.read(run.start * cols..run.end * cols, out));
        }
        out.reserve(rows.len() * weight.format.bytes(cols));
        let piece = if weight.transform.transposed.is_some() { TRANSPOSED_VALUES } else { CONVERTED_VALUES };
        let step = piece.div_ceil(cols);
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

/// The stored rows behind some of those `taken`, in runs.
fn runs(taken: Option<&[usize]>, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let listed = taken.into_iter().flat_map({
        let rows = rows.clone();
        move |taken| taken[rows.clone()].chunk_by(|a, b| a + 1 == *b)
    });
    listed.map(|run| run[0]..run[0] + run.len()).chain(taken.is_none().then_some(rows))
}

fn values(tensor: &Tensor, weight: &Weight, rows: Range<usize>) -> Result<Vec<f32>> {
    let (Transform { rows: taken, cols: order, transposed, map }, cols) = (&weight.transform, weight.cols);
    let mut values = Vec::with_capacity(rows.len() * cols);
    if let Some(parts) = transposed {
        let (len, block) = (weight.rows / parts, tensor.format.block_len());
        for part in rows.start / len..rows.end.div_ceil(len) {
            let own = rows.start.saturating_sub(part * len)..len.min(rows.end - part * len);
            let (start, end) = (own.start / block * block, own.end.next_multiple_of(block));
            let stored = runs(taken.as_deref(), part * cols..(part + 1) * cols).flatten();
            let stored =
                stored.map(|row| tensor.values(row * len + start..row * len + end)).collect::<Result<Vec<_>>>()?;
            own.for_each(|row| values.extend(stored.iter().map(|column| column[row - start])));
        }
    } else {
        for run in runs(taken.as_deref(), rows) {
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
        Map::NegativeExp => values.iter_mut().for_each(|value| *value = -value.exp()),
    }
    Ok(values)
}
