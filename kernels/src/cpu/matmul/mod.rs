//! `x · weightᵀ`, a *strip* of 32 weight rows at a time.
//!
//! This file makes a task of each strip, and applies the ops that are fused after the product. A [`Kernel`] packs and
//! multiplies one strip.
//!
//! | File | What it holds |
//! |---|---|
//! | `layout.rs` | Where a matrix's strips lie in memory |
//! | `input.rs` | Activations in the form that a kernel reads |
//! | `float.rs`, `quantized.rs`, `plain.rs` | The kernels |
//! | `packed.rs`, `planes.rs` | The layout of a quantized strip |
//! | `tile.rs`, `signs.rs` | The inner loop of the quantized kernel |
//! | `matrix_unit.rs`, `amx.rs`, `i8mm.rs` | That loop on instructions that multiply whole matrices |
//! | `experts.rs`, `heads.rs` | Ops that are built on grouped matmuls |

#[cfg(any(test, target_arch = "x86_64"))]
mod amx;
mod experts;
mod float;
mod heads;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod input;
mod layout;
mod matrix_unit;
mod packed;
mod plain;
mod planes;
mod quantized;
mod signs;
#[cfg(test)]
mod tests;
mod tile;

pub use experts::Experts;
pub use input::{CHUNK, Input, InputEncoding, Prepared};
pub use layout::{Layout, Matrix, PIECES, Strip, StripMut};

use super::isa::{LANES, Simd, vectorized};
use super::math::{load_some, store_some};
use super::memory::{Disjoint, at, prefetch_items};
use super::{Isa, Kernels, Team, Variant};
use crate::formats::Format;
use crate::ops::{Activation, MAX_FUSED_MATMULS};

/// Makes a variant's kernel for rows of `cols` values, or declines the format, which then gets the default.
pub type Bind = fn(isa: Isa, format: Format, cols: usize) -> Option<Box<dyn Kernel>>;

/// The variants of matmul. The first is the default.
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
const MAX_TOKENS: usize = 512;

/// How many tokens ahead a strip's outputs are prefetched.
const PREFETCH_TOKENS: usize = 8;

/// How one format is packed and multiplied.
pub trait Kernel: Send + Sync {
    /// Bytes in each piece of a packed strip. A kernel may leave all but one empty.
    fn pieces(&self) -> [usize; PIECES];

    /// Packs up to [`STRIP`] rows, as a GGUF file stores them, into a zeroed strip.
    fn pack(&self, rows: &[u8], strip: &mut StripMut);

    /// Decodes one row of a strip, for a table of embeddings.
    fn row(&self, strip: &Strip, row: usize, out: &mut [f32]);

    /// The form in which it wants the activations of a batch. All of a kernel's forms must be of one size.
    fn input(&self, tokens: usize) -> Input;

    /// Adds each token's products to its row of `out`, which starts as zeros. `scratch` is 128 KiB.
    fn multiply(&self, strip: &Strip, x: Prepared, out: &mut [[f32; STRIP]], scratch: &mut [f32]);
}

/// `out = x · weightᵀ + bias`; then its activation; then `× (x · upᵀ + up_bias)`; then `+ residual`. With a stack of
/// matrices, a bias has the values of each part in turn.
#[allow(missing_docs)]
pub struct Product<'a> {
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    pub up: Option<Matrix<'a>>,
    pub up_bias: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

impl<'a> Product<'a> {
    /// A product with nothing fused after it.
    pub fn new(weight: Matrix<'a>, out: &'a mut [f32]) -> Product<'a> {
        Product { weight, bias: None, activation: None, up: None, up_bias: None, residual: None, out }
    }
}

/// Consecutive tokens that all take the same part of a stack of matrices.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct TokenGroup {
    part: u32,
    first: u32,
    len: u32,
}

/// The input of a matmul in one form, which serves every kernel that wants that form.
#[derive(Clone, Copy)]
struct PreparedInput<'a> {
    form: Input,
    x: Prepared<'a>,
}

/// A [`Product`] as its tasks share it.
struct SharedProduct<'a> {
    weight: Matrix<'a>,
    bias: Option<&'a [f32]>,
    activation: Option<Activation>,
    up: Option<Matrix<'a>>,
    up_bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    out: Disjoint<'a, f32>,
    /// Outputs for each token.
    rows: usize,
    /// Its tasks among those of the run, in the order `[token group][strip]`.
    tasks: std::ops::Range<usize>,
}

impl Kernels {
    /// Chooses the kernel and the packed layout for a matrix of this format and shape.
    pub fn layout(&self, format: Format, rows: usize, cols: usize) -> Layout {
        self.stacked_layout(format, 1, rows, cols)
    }

    /// Like [`Kernels::layout`], for a *stack* of `parts` matrices of `rows` each, such as a layer's experts. Each part
    /// starts a new strip.
    pub fn stacked_layout(&self, format: Format, parts: usize, rows: usize, cols: usize) -> Layout {
        assert!(cols > 0 && cols.is_multiple_of(format.block_len()));
        let kernel = (self.matmul.kernel)(self.isa, format, cols).or_else(|| tiled(self.isa, format, cols));
        Layout::new(kernel.expect("the default variant takes every format"), parts, rows, cols)
    }

    /// Writes each token's row of `table`.
    pub fn embed(&self, team: &Team, table: Matrix, tokens: &[u32], out: &mut [f32]) {
        assert_eq!(out.len(), tokens.len() * table.layout.cols);
        team.for_chunks(out, table.layout.cols, |index, out| {
            let row = tokens[index] as usize;
            table.layout.kernel.row(&table.strip(row / STRIP), row % STRIP, out);
        });
    }

    /// Runs up to [`MAX_FUSED_MATMULS`] products of `x`, whose rows are `cols` long. `workspace` is aligned for `f32`,
    /// and holds [`Layout::prepared_bytes`].
    pub fn matmul<'a>(
        &self,
        team: &Team,
        x: &[f32],
        cols: usize,
        workspace: &mut [u8],
        products: impl IntoIterator<Item = Product<'a>>,
    ) {
        let all = TokenGroup { part: 0, first: 0, len: (x.len() / cols) as u32 };
        self.grouped(team, x, cols, workspace, products, &[all]);
    }

    /// Like [`Kernels::matmul`], for stacks of matrices. The `groups` cover the tokens, and each names its part.
    fn grouped<'a>(
        &self,
        team: &Team,
        x: &[f32],
        cols: usize,
        mut workspace: &mut [u8],
        products: impl IntoIterator<Item = Product<'a>>,
        groups: &[TokenGroup],
    ) {
        let tokens = x.len() / cols;
        let batch_len = tokens / groups.len();
        let mut inputs: [Option<PreparedInput>; 2 * MAX_FUSED_MATMULS] = Default::default();
        let mut shared: [Option<SharedProduct>; MAX_FUSED_MATMULS] = Default::default();
        let mut tasks = 0;
        for (index, product) in products.into_iter().enumerate() {
            let Product { weight, bias, activation, up, up_bias, residual, out } = product;
            let rows = weight.layout.rows;
            assert_eq!(out.len(), tokens * rows);
            for matrix in std::iter::once(weight).chain(up) {
                assert!(matrix.layout.cols == cols && matrix.layout.rows == weight.layout.rows);
                let form = matrix.layout.kernel.input(batch_len);
                // The entries fill up in order, so the search reaches a free one only if this form is new.
                if let Some(free @ None) = inputs.iter_mut().find(|seen| seen.is_none_or(|seen| seen.form == form)) {
                    let len = form.bytes(cols, tokens);
                    let bytes = workspace.split_off_mut(..len).expect("workspace holds the inputs");
                    let x = form.prepare(self.isa, team, x, cols, batch_len, bytes);
                    *free = Some(PreparedInput { form, x });
                }
            }
            let first = tasks;
            tasks += groups.len() * rows.div_ceil(STRIP);
            shared[index] = Some(SharedProduct {
                weight,
                bias,
                activation,
                up,
                up_bias,
                residual,
                out: Disjoint::new(out),
                rows,
                tasks: first..tasks,
            });
        }
        team.run_with_scratch(tasks, |task, scratch| {
            let product = shared.iter().flatten().find(|product| product.tasks.contains(&task)).expect("it has one");
            let strips = product.rows.div_ceil(STRIP);
            let group = groups[(task - product.tasks.start) / strips];
            let strip = (task - product.tasks.start) % strips;
            let strip_in_stack = group.part as usize * strips + strip;
            let end = (group.first + group.len) as usize;
            let (sums, scratch) = scratch.split_at_mut(2 * MAX_TOKENS * STRIP);
            for first in (group.first as usize..end).step_by(MAX_TOKENS) {
                let len = MAX_TOKENS.min(end - first);
                let (sums, ups) = sums.as_chunks_mut().0[..2 * len].split_at_mut(len);
                for (matrix, out) in [(Some(product.weight), &mut *sums), (product.up, &mut *ups)] {
                    let Some(matrix) = matrix else { continue };
                    let kernel = &matrix.layout.kernel;
                    let form = kernel.input(batch_len);
                    let input = inputs.iter().flatten().find(|input| input.form == form).expect("it was prepared");
                    out.fill([0.0; STRIP]);
                    kernel.multiply(&matrix.strip(strip_in_stack), input.x.tokens(first, len), out, scratch);
                }
                vectorized!(self.isa, |simd| product.finish(simd, group.part as usize, strip, first, sums, ups));
            }
        });
    }
}

impl SharedProduct<'_> {
    /// Applies the fused ops to one strip's `sums`, and writes the outputs of the tokens from `first` on. `ups` has the
    /// products with `up`, if there is one.
    #[inline(always)]
    fn finish<S: Simd>(
        &self,
        simd: S,
        part: usize,
        strip: usize,
        first: usize,
        sums: &[[f32; STRIP]],
        ups: &[[f32; STRIP]],
    ) {
        let rows = self.rows;
        let end = first + sums.len();
        for (token, (sums, ups)) in (first..).zip(sums.iter().zip(ups)) {
            // Successive tokens are a whole row apart, which is too far for the hardware's prefetcher.
            if token + PREFETCH_TOKENS < end {
                let ahead = (token + PREFETCH_TOKENS) * rows + strip * STRIP;
                prefetch_items(self.out.as_ptr(), ahead, STRIP);
                if let Some(residual) = self.residual {
                    prefetch_items(residual.as_ptr(), ahead, STRIP);
                }
            }
            for lane in [0, LANES] {
                let row = strip * STRIP + lane;
                if row >= rows {
                    break;
                }
                let place = token * rows + row;
                let len = LANES.min(rows - row);
                let mut value = simd.load(at(sums, lane));
                if let Some(bias) = self.bias {
                    value = simd.add(value, load_some(simd, &bias[part * rows + row..], 0.0));
                }
                if let Some(activation) = self.activation {
                    value = activation.apply(simd, value);
                    if self.up.is_some() {
                        let mut up = simd.load(at(ups, lane));
                        if let Some(bias) = self.up_bias {
                            up = simd.add(up, load_some(simd, &bias[part * rows + row..], 0.0));
                        }
                        value = simd.mul(value, activation.gated(simd, up));
                    }
                }
                if let Some(residual) = self.residual {
                    value = simd.add(value, load_some(simd, &residual[place..], 0.0));
                }
                // SAFETY: these rows of these tokens are one strip of one group, which only this task computes.
                store_some(simd, value, unsafe { self.out.part(place, len) });
            }
        }
    }
}
