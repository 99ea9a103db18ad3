//! A matmul in which each head has a matrix of its own, as one grouped matmul.

use bytemuck::cast_slice_mut;

use super::super::rows::by_rows;
use super::super::{Kernels, Team};
use super::{Layout, Matrix, Product, TokenGroup};

impl Layout {
    /// The floats in each part of the workspace: prepared inputs, inputs and outputs by head, and the groups.
    fn by_head_lens(&self, tokens: usize) -> [usize; 4] {
        let rows = self.parts * tokens;
        let prepared = Layout::prepared_bytes([self], rows).div_ceil(4);
        [prepared, rows * self.cols, rows * self.rows, self.parts * size_of::<TokenGroup>() / 4]
    }

    /// The floats of workspace that [`Kernels::by_head`] needs.
    pub fn by_head_workspace_len(&self, tokens: usize) -> usize {
        self.by_head_lens(tokens).iter().sum()
    }
}

impl Kernels {
    /// Multiplies each of a token's heads by its own part of `weight`, which is a [stack](Kernels::stacked_layout).
    pub fn by_head(&self, team: &Team, x: &[f32], weight: Matrix, mut workspace: &mut [f32], out: &mut [f32]) {
        let Layout { parts: heads, rows, cols, .. } = *weight.layout;
        let tokens = x.len() / (heads * cols);
        let lens = weight.layout.by_head_lens(tokens);
        let [prepared, inputs, outputs, groups] =
            lens.map(|len| workspace.split_off_mut(..len).expect("the workspace holds its parts"));
        let groups: &mut [TokenGroup] = cast_slice_mut(groups);
        for (group, head) in groups.iter_mut().zip(0..) {
            *group = TokenGroup { part: head, first: head * tokens as u32, len: tokens as u32 };
        }

        // The matmul takes its rows head by head, and the graph has them token by token.
        by_rows(team, cols, inputs, |row, input| {
            let head = row / tokens;
            let token = row % tokens;
            input.copy_from_slice(&x[(token * heads + head) * cols..][..cols]);
        });
        self.grouped(team, inputs, cols, cast_slice_mut(prepared), [Product::new(weight, outputs)], groups);
        let outputs = &*outputs;
        by_rows(team, rows, out, |row, output| {
            let token = row / heads;
            let head = row % heads;
            output.copy_from_slice(&outputs[(head * tokens + token) * rows..][..rows]);
        });
    }
}
