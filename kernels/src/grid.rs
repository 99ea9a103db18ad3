//! The positions that RoPE gives a stream's tokens, in models that place an image's tokens on a grid (M-RoPE).
//!
//! A position has three axes: time, row and column. Each rotary pair follows one of them. Text has the same number on
//! all three, and after an image it goes on from the greatest number that the image took.

/// A token's position on each axis.
pub type RopePosition = [usize; 3];

/// The tokens of one image, or the patches that a vision encoder takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The index in the stream of its first token.
    pub start: usize,
    /// That token's position, on every axis.
    pub origin: usize,
    /// Its height in squares.
    pub rows: usize,
    /// Its width in squares.
    pub columns: usize,
    /// Tokens on a side of a square. The squares come in reading order, and so do the tokens of each.
    pub square: usize,
}

impl Grid {
    /// How many tokens it has.
    pub fn tokens(&self) -> usize {
        self.rows * self.columns * self.square * self.square
    }

    /// The row and the column of one of its own tokens.
    pub fn cell(&self, token: usize) -> [usize; 2] {
        let square = token / (self.square * self.square);
        let in_square = token % (self.square * self.square);
        let row = square / self.columns * self.square + in_square / self.square;
        let column = square % self.columns * self.square + in_square % self.square;
        [row, column]
    }
}

/// The position of the token with this index in a stream. `grids` are the stream's, in order.
pub fn rope_position(grids: &[Grid], index: usize) -> RopePosition {
    let begun = grids.partition_point(|grid| grid.start <= index);
    let Some(grid) = grids[..begun].last() else { return [index; 3] };
    let token = index - grid.start;
    if let Some(past_end) = token.checked_sub(grid.tokens()) {
        return [grid.origin + grid.rows.max(grid.columns) * grid.square + past_end; 3];
    }
    let [row, column] = grid.cell(token);
    [grid.origin, grid.origin + row, grid.origin + column]
}

/// The axis that a rotary pair follows. A model without M-RoPE lists no `axes`.
pub fn axis_of(axes: &[u8], pair: usize) -> usize {
    axes.get(pair).map_or(0, |&axis| axis.into())
}
