//! A matmul in which each head has a matrix of its own, as one grouped matmul.

use bytemuck::cast_slice_mut;

use super::super::rows::by_rows;
use super::super::{Kernels, Team};
use super::{Group, Layout, Matrix, Product};

impl Layout {
    /// The floats in each part of the space: prepared inputs, inputs and outputs by head, and the groups.
    fn head_parts(&self, heads: usize, tokens: usize) -> [usize; 4] {
        let prepared = Layout::prepared_bytes([self], heads * tokens).div_ceil(4);
        [prepared, heads * tokens * self.cols, tokens * self.rows, 3 * heads]
    }

    /// The floats of space that [`Kernels::by_head`] needs.
    pub fn head_space(&self, heads: usize, tokens: usize) -> usize {
        self.head_parts(heads, tokens).iter().sum()
    }
}

impl Kernels {
    /// Multiplies each of a token's `heads` by its own part of `weight`'s rows, which are whole strips.
    pub fn by_head(
        &self,
        team: &Team,
        x: &[f32],
        weight: Matrix,
        heads: usize,
        mut space: &mut [f32],
        out: &mut [f32],
    ) {
        let (cols, rows) = (weight.layout.cols, weight.layout.rows / heads);
        let tokens = x.len() / (heads * cols);
        let [prepared, inputs, outputs, groups] = weight
            .layout
            .head_parts(heads, tokens)
            .map(|len| space.split_off_mut(..len).expect("space holds its parts"));
        let (groups, len): (&mut [Group], _) = (cast_slice_mut(groups), tokens as u32);
        groups.iter_mut().zip(0..).for_each(|(group, expert)| *group = Group { expert, first: expert * len, len });
        by_rows(team, cols, inputs, |row, to| {
            to.copy_from_slice(&x[(row % tokens * heads + row / tokens) * cols..][..cols])
        });
        let product = Product { weight, bias: None, activation: None, up: None, residual: None, out: outputs };
        self.grouped(team, (inputs, cols), cast_slice_mut(prepared), [product], (groups, heads));
        let outputs = &*outputs;
        by_rows(team, rows, out, |row, to| {
            to.copy_from_slice(&outputs[(row % heads * tokens + row / heads) * rows..][..rows])
        });
    }
}
