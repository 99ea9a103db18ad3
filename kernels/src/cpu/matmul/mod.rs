//! `x · weightᵀ`, a *strip* of 32 weight rows at a time.
//!
//! This file shares the strips out and applies what is fused after the product. A [`Kernel`] packs and multiplies one.

mod experts;
mod float;
mod heads;
mod input;
mod layout;
mod packed;
mod plain;
mod planes;
mod quantized;
mod signs;
#[cfg(test)]
mod tests;
mod tile;

pub use experts::{Experts, Pair, Routing};
pub use input::{CHUNK, Input, Prepared, Spelling};
pub use layout::{Layout, Matrix, PIECES, Strip, StripMut};

use super::isa::{LANES, Simd, vectorized};
use super::math::{Activation, load_some, store_some};
use super::memory::{Disjoint, at};
use super::{Isa, Kernels, Team, Variant};
use crate::formats::Format;

/// Makes a variant's kernel for rows of `cols` values, or declines the format, which then gets the default.
pub type Bind = fn(isa: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>>;

/// The first is the default.
pub const VARIANTS: &[Variant<Bind>] = &[
    Variant { name: "tiled", exact: true, kernel: tiled },
    Variant { name: "direct", exact: true, kernel: quantized::direct },
    Variant { name: "plain", exact: true, kernel: plain::bind },
];

fn tiled(isa: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>> {
    float::bind(isa, format, cols).or_else(|| quantized::bind(isa, format, cols))
}

/// Weight rows in a strip.
pub const STRIP: usize = 32;

/// The most tokens that a kernel gets at once.
const BLOCK: usize = 512;

/// The most products of one input that run together.
pub const MAX_PRODUCTS: usize = 3;

/// How one format is packed and multiplied.
pub trait Kernel: Send + Sync {
    /// Bytes in each piece of a packed strip. A kernel may leave all but one empty.
    fn pieces(&self) -> [usize; PIECES];

    /// Packs up to [`STRIP`] rows, as a GGUF file stores them, into a zeroed strip.
    fn pack(&self, rows: &[u8], strip: &mut StripMut);

    /// Decodes one row of a strip, for a table of embeddings.
    fn row(&self, strip: &Strip, row: usize, out: &mut [f32]);

    /// The form in which it wants the activations of a batch. All of its forms take the same room.
    fn input(&self, tokens: usize) -> Input;

    /// Adds each token's products to its row of `out`, which starts as zeros. `scratch` is 128 KiB.
    fn multiply(&self, strip: &Strip, x: Prepared, out: &mut [[f32; STRIP]], scratch: &mut [f32]);
}

/// `out = x · weightᵀ + bias`; then its activation; then `× (x · upᵀ)`; then `+ residual`.
#[allow(missing_docs)]
pub struct Product<'a> {
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    pub up: Option<Matrix<'a>>,
    pub residual: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

/// Consecutive tokens that all take one expert's part of the rows.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Group {
    expert: u32,
    first: u32,
    len: u32,
}

/// A product as its tasks see it.
struct Shared<'a> {
    weight: Matrix<'a>,
    bias: Option<&'a [f32]>,
    activation: Option<Activation>,
    up: Option<Matrix<'a>>,
    residual: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
    /// Outputs for each token.
    rows: usize,
    tasks: std::ops::Range<usize>,
}

impl Kernels {
    /// How a matrix of this format and shape runs.
    pub fn layout(&self, format: Format, rows: usize, cols: usize) -> Layout {
        assert!(cols > 0 && cols.is_multiple_of(format.block_len()));
        let kernel = (self.matmul.kernel)(self.isa, format, cols).or_else(|| tiled(self.isa, format, cols));
        Layout::new(kernel.expect("the default variant takes every format"), rows, cols)
    }

    /// Writes each token's row of `table`.
    pub fn embed(&self, team: &Team, table: Matrix, tokens: &[u32], out: &mut [f32]) {
        assert_eq!(out.len(), tokens.len() * table.layout.cols);
        team.for_chunks(out, table.layout.cols, |index, out| {
            let row = tokens[index] as usize;
            table.layout.kernel.row(&table.strip(row / STRIP), row % STRIP, out);
        });
    }

    /// Runs up to [`MAX_PRODUCTS`] products of `x`, whose rows are `cols` long. `space` is aligned for `f32`, and
    /// holds [`Layout::prepared_bytes`].
    pub fn matmul<'a>(
        &self,
        team: &Team,
        x: &[f32],
        cols: usize,
        space: &mut [u8],
        products: impl IntoIterator<Item = Product<'a>>,
    ) {
        let all = Group { expert: 0, first: 0, len: (x.len() / cols) as u32 };
        self.grouped(team, (x, cols), space, products, (&[all], 1));
    }

    /// Each matrix is `experts` matrices in turn, and each of the `groups`, which cover the tokens, takes one.
    fn grouped<'a>(
        &self,
        team: &Team,
        (x, cols): (&[f32], usize),
        mut space: &mut [u8],
        products: impl IntoIterator<Item = Product<'a>>,
        (groups, experts): (&[Group], usize),
    ) {
        let tokens = x.len() / cols;
        let batch_len = tokens / groups.len();
        let mut inputs: [Option<(Input, Prepared)>; 2 * MAX_PRODUCTS] = Default::default();
        let mut shared: [Option<Shared>; MAX_PRODUCTS] = Default::default();
        let mut tasks = 0;
        for (index, Product { weight, bias, activation, up, residual, out }) in products.into_iter().enumerate() {
            let rows = weight.layout.rows / experts;
            assert!(out.len() == tokens * rows && (experts == 1 || rows.is_multiple_of(STRIP)));
            for matrix in std::iter::once(weight).chain(up) {
                assert!(matrix.layout.cols == cols && matrix.layout.rows == weight.layout.rows);
                let input = matrix.layout.kernel.input(batch_len);
                if let Some(free @ None) = inputs.iter_mut().find(|seen| seen.is_none_or(|seen| seen.0 == input)) {
                    let bytes = space.split_off_mut(..input.bytes(cols, tokens)).expect("space holds the inputs");
                    *free = Some((input, input.prepare(self.isa, team, (x, cols), batch_len, bytes)));
                }
            }
            let first = tasks;
            tasks += groups.len() * rows.div_ceil(STRIP);
            shared[index] = Some(Shared {
                weight,
                bias,
                activation,
                up,
                residual,
                out: Disjoint::new(out),
                rows,
                tasks: first..tasks,
            });
        }
        team.run_with_scratch(tasks, |task, scratch| {
            let product = shared.iter().flatten().find(|product| product.tasks.contains(&task)).expect("it has one");
            let (index, strips) = (task - product.tasks.start, product.rows.div_ceil(STRIP));
            let (group, strip) = (groups[index / strips], index % strips);
            let (stored, end) = (group.expert as usize * strips + strip, (group.first + group.len) as usize);
            let (sums, scratch) = scratch.split_at_mut(2 * BLOCK * STRIP);
            for first in (group.first as usize..end).step_by(BLOCK) {
                let len = BLOCK.min(end - first);
                let (sums, ups) = sums.as_chunks_mut().0[..2 * len].split_at_mut(len);
                for (matrix, out) in [(Some(product.weight), &mut *sums), (product.up, &mut *ups)] {
                    let Some(matrix) = matrix else { continue };
                    let kernel = &matrix.layout.kernel;
                    let input = kernel.input(batch_len);
                    let (_, x) = inputs.iter().flatten().find(|seen| seen.0 == input).expect("it was prepared");
                    out.fill([0.0; STRIP]);
                    kernel.multiply(&matrix.strip(stored), x.tokens(first, len), out, scratch);
                }
                vectorized!(self.isa, |simd| product.finish(simd, strip, first, sums, ups));
            }
        });
    }
}

impl Shared<'_> {
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, strip: usize, first: usize, sums: &[[f32; STRIP]], ups: &[[f32; STRIP]]) {
        let rows = self.rows;
        for (token, (sums, ups)) in (first..).zip(sums.iter().zip(ups)) {
            for lane in [0, LANES] {
                let row = strip * STRIP + lane;
                if row >= rows {
                    break;
                }
                let (place, len) = (token * rows + row, LANES.min(rows - row));
                let mut value = simd.load(at(sums, lane));
                if let Some(bias) = self.bias {
                    value = simd.add(value, load_some(simd, &bias[row..], 0.0));
                }
                if let Some(activation) = self.activation {
                    value = activation.apply(simd, value);
                }
                if self.up.is_some() {
                    value = simd.mul(value, simd.load(at(ups, lane)));
                }
                if let Some(residual) = self.residual {
                    value = simd.add(value, load_some(simd, &residual[place..], 0.0));
                }
                // SAFETY: these rows of these tokens are one strip of one group, which is one task's.
                store_some(simd, value, unsafe { self.out.part(place, len) });
            }
        }
    }
}
