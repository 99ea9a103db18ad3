//! The launches of `matmul.cu` and `embed.cu`.

use super::rows::activation_index;
use super::tiling::Tile;
use super::{Launch, Layout, Span, Tiling, Value, WARP};
use crate::ops::{Activation, MAX_FUSED_MATMULS};

/// Packed weights on the device.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Matrix {
    pub layout: Layout,
    pub bytes: Span,
}

/// `out = x · weightᵀ + bias`; then its activation; then `× (x · upᵀ + up_bias)`; then `+ residual`. With a stack of
/// matrices, a bias has the values of each part in turn.
#[allow(missing_docs)]
pub struct Product {
    pub weight: Matrix,
    pub bias: Option<Span>,
    pub activation: Option<Activation>,
    pub up: Option<Matrix>,
    pub up_bias: Option<Span>,
    pub residual: Option<Span>,
    pub out: Value,
}

impl Product {
    /// A product with nothing fused after it.
    pub fn new(weight: Matrix, out: Value) -> Product {
        Product { weight, bias: None, activation: None, up: None, up_bias: None, residual: None, out }
    }

    fn append_to(&self, launch: Launch, x: &Value, first_block: usize) -> Launch {
        let Product { weight, bias, activation, up, up_bias, residual, out } = self;
        let of_all_parts = |bias: &Span| bias.words(0..weight.layout.parts * out.width);
        assert!(up.iter().chain([weight]).all(|matrix| matrix.layout.rows == out.width));
        out.append_to(launch)
            .reads(bias.as_ref().map(of_all_parts))
            .reads(up_bias.as_ref().map(of_all_parts))
            .reads(residual.as_ref().map(|residual| residual.words(0..out.rows * out.width)))
            .with(|launch| weight.layout.append_to(launch, &weight.bytes, Some(x)))
            .with(|launch| match up {
                Some(up) => up.layout.append_to(launch, &up.bytes, Some(x)),
                None => Layout::append_none(launch),
            })
            .ints([activation_index(*activation), first_block])
    }

    /// Appends a `Product` that no block reaches.
    fn append_none(launch: Launch) -> Launch {
        let without_output = launch.writes(None).writes(None).ints([0; 2]).reads(None).reads(None).reads(None);
        without_output.with(Layout::append_none).with(Layout::append_none).ints([0, i32::MAX as usize])
    }
}

/// A launch of `jobs` for each of `parts`, with its products appended.
pub(super) fn with_products(tile: Tile, jobs: usize, parts: usize, x: &Value, products: &[Product]) -> Launch {
    let blocks = |product: &Product| product.weight.layout.strips().div_ceil(tile.strips);
    let grid = [jobs, products.iter().map(blocks).sum(), parts];
    let mut launch = Launch::new(tile.kernel, grid, WARP * tile.warps).with_shared_bytes(tile.shared_bytes());
    let mut first_block = 0;
    for product in products {
        launch = product.append_to(launch, x, first_block);
        first_block += blocks(product);
    }
    (products.len()..MAX_FUSED_MATMULS).fold(launch, |launch, _| Product::append_none(launch))
}

/// Up to [`MAX_FUSED_MATMULS`] products of `x`. With stacks of matrices, such as one for each head, the rows of `x` and
/// of the outputs take the parts of the stack in turn.
pub fn multiply(tiling: Tiling, x: &Value, products: &[Product]) -> Launch {
    assert!(products.len() <= MAX_FUSED_MATMULS && products.iter().all(|product| product.out.rows == x.rows));
    let layouts = Vec::from_iter(products.iter().map(|product| product.weight.layout));
    let parts = layouts[0].parts;
    let tokens = x.rows / parts;
    let tile = tiling.tile(&layouts, tokens, parts);
    with_products(tile, tokens.div_ceil(tile.tokens), parts, x, products).reads(None).reads(None).ints([tokens, 1])
}

/// Writes the floats of `out`: for each of `rows`, that row of `table` times `scale`.
pub fn embed(table: &Matrix, rows: &Span, scale: f32, out: &Value) -> Launch {
    const THREADS: usize = 128;
    const THREADS_FOR_GROUP: usize = 4;
    assert_eq!(table.layout.cols, out.width);
    let grid = [out.rows, (THREADS_FOR_GROUP * table.layout.groups()).div_ceil(THREADS), 1];
    Launch::new("embed", grid, THREADS)
        .writes(out.all_floats())
        .reads(rows.words(0..out.rows))
        .with(|launch| table.layout.append_to(launch, &table.bytes, None))
        .ints([out.width])
        .float(scale)
}
