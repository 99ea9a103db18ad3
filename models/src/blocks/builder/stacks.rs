//! Stacks of experts that transformers stores in another layout than GGUF.

use tallow_kernels::formats::Format;

use super::weights::transpose;
use super::{Builder, Name};
use crate::error::Result;
use crate::graph::{Transform, Weight, WeightId};
use crate::quant::Role;

/// One of the two projections in a tensor whose outputs take them in turn, as gpt-oss's does.
#[derive(Clone, Copy)]
pub(crate) enum Interleaved {
    Gate,
    Up,
}

impl Interleaved {
    fn of(self, both: Weight) -> Weight {
        let transform = Transform { alternate_rows: Some(self as usize), ..both.transform };
        Weight { rows: both.rows / 2, transform, ..both }
    }
}

impl Builder<'_> {
    /// A stack of experts, of `shape` in GGUF, that transformers has with a row for each input. The stored tensor may
    /// have several projections side by side, and then this one starts at `first_col`.
    pub fn transposed_experts(
        &mut self,
        module: Name,
        role: Role,
        shape: [usize; 3],
        first_col: usize,
    ) -> Result<WeightId> {
        let [count, rows, cols] = shape;
        let stored_cols =
            self.shape(module, "weight").and_then(<[usize]>::last).map_or(0, |&last| last.max(first_col + rows));
        let stored = self.checked_weight(&module.into(), "weight", &[count, cols, stored_cols], 1)?;
        let mut weight = transpose(Weight { cols: rows, ..stored }, count);
        weight.transform.first_col = first_col;
        weight.format = self.running_format(weight.format, role, cols);
        Ok(self.add_model_weight(weight, module, "weight", &shape))
    }

    /// One projection of an interleaved stack, of `shape` in GGUF. `tensor` has whole names. If it is `transposed`, it has a
    /// row for each input.
    pub fn interleaved_experts(
        &mut self,
        tensor: Name,
        half: Interleaved,
        shape: [usize; 3],
        transposed: bool,
    ) -> Result<WeightId> {
        let [count, rows, cols] = shape;
        let both = match transposed {
            true => transpose(self.checked_weight(&tensor.into(), "", &[count, cols, 2 * rows], 1)?, count),
            false => self.checked_weight(&tensor.into(), "", &[count, 2 * rows, cols], 1)?,
        };
        let format = self.running_format(both.format, Role::Other, cols);
        Ok(self.add_model_weight(Weight { format, ..half.of(both) }, tensor, "", &shape))
    }

    /// The biases of that projection, of `shape` in GGUF.
    pub fn interleaved_biases(&mut self, tensor: Name, half: Interleaved, shape: [usize; 2]) -> Result<WeightId> {
        let [count, len] = shape;
        let both = self.checked_weight(&tensor.into(), "", &[count, 2 * len], 0)?;
        Ok(self.add_model_weight(Weight { format: Format::F32, ..half.of(both) }, tensor, "", &shape))
    }
}
